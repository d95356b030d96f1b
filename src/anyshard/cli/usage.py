"""Which flags a command honours, and its --help."""

import dataclasses
import itertools
import os
import shutil
import textwrap
from collections.abc import Iterator, Sequence, Set
from typing import Any

from anyshard.config.environment import seat_from_environment
from anyshard.config.fields import Section, Setting, dashed, defaults_tagged, flag, settings_of
from anyshard.config.flags import argv_layers, normalize
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.terminal import warn

ONLY_FOR_TRAINING = set(defaults_tagged(ParallelConfig, "training"))
"""Of the layout's flags."""


@dataclasses.dataclass(frozen=True)
class JsonFlag(Section):
    """Output"""

    json: bool = flag(False, "Print the result as JSON.")


def wants_help(argv: Sequence[str]) -> bool:
    return "--help" in argv or "-h" in argv


def sections_of(config: Any) -> Iterator[tuple[str, list[Setting]]]:
    """Yield the title and flags of each section; a section's title is its docstring."""
    nested = [field.type for field in dataclasses.fields(config) if dataclasses.is_dataclass(field.type)]
    for section in nested:
        yield from sections_of(section)
    own = {field.name for field in dataclasses.fields(config) if "help" in field.metadata}
    if own:
        yield (config.__doc__ or "Flags").splitlines()[0], [s for s in settings_of(config) if s.name in own]


def describe(setting: Setting) -> str:
    text = setting.help + (f" One of: {', '.join(setting.choices)}." if setting.choices else "")
    if setting.default is True:
        return f"{text} On unless given `false`."
    if setting.default is None or setting.default is False or setting.default == ():
        return text
    return f"{text} Default: {' '.join(map(str, setting.default)) if setting.is_list else setting.default}."


def names_of(*configs: Any) -> set[str]:
    return {setting.name for config in configs for setting in settings_of(config)}


@dataclasses.dataclass(frozen=True)
class Usage:
    """A command's line, and the flags that it honours."""

    line: str
    own: tuple[Any, ...] = ()
    """Config classes, whose flags are listed first."""
    borrowed: Set[str] = frozenset()
    """The flags of `train` that it honours too."""
    idle: Set[str] = frozenset()
    """Flags of `own` that are not to be listed with them."""

    @property
    def command(self) -> str:
        return " ".join(itertools.takewhile(lambda word: word[0].islower(), self.line.split()))

    def own_sections(self) -> Iterator[tuple[str, list[Setting]]]:
        for title, settings in (section for config in self.own for section in sections_of(config)):
            if kept := [setting for setting in settings if setting.name not in self.idle]:
                yield title, kept

    def borrowed_sections(self) -> Iterator[tuple[str, list[Setting]]]:
        for title, settings in sections_of(TrainConfig):
            if kept := [setting for setting in settings if setting.name in self.borrowed]:
                yield title, kept

    def warn_of_idle_flags(self, argv: Sequence[str]) -> None:
        """A command takes the whole line of `train`, so that one line serves all. Name what it does not act on."""
        every = [setting for config in (TrainConfig, *self.own) for setting in settings_of(config)]
        names = {spelling: setting.name for setting in every for spelling in (setting.name, *setting.aliases)}
        given = dict.fromkeys(names.get(normalize(spelling)) for layer in argv_layers(argv, []) for spelling in layer)
        honoured = names_of(*self.own) - self.idle | self.borrowed
        seat = seat_from_environment(os.environ)
        if (idle := [dashed(name) for name in given if name and name not in honoured]) and not (seat and seat.rank):
            warn(f"{' '.join(idle)}: no effect on `anyshard {self.command}`.")


def print_help(usage: Usage) -> int:
    """Print a command's usage and flags, and return its exit status."""
    width = min(shutil.get_terminal_size().columns, 120)
    print(f"usage: anyshard {usage.line}")
    for title, settings in (*usage.own_sections(), *usage.borrowed_sections()):
        print(f"\n{title}")
        for setting in settings:
            value = "" if setting.kind is bool else " VALUE..." if setting.is_list else " VALUE"
            print("  " + ", ".join(map(dashed, (setting.name, *setting.aliases))) + value)
            print(textwrap.fill(describe(setting), width, initial_indent=" " * 6, subsequent_indent=" " * 6))
    return 0
