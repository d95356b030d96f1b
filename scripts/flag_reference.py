"""Rewrite docs/flags.md from the settings: `python -m scripts.flag_reference`."""

import importlib
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from anyshard.cli.main import COMMANDS
from anyshard.cli.usage import Usage, describe, names_of, sections_of
from anyshard.config.advice import FROM_TRANSFORMERS
from anyshard.config.fields import dashed, settings_of
from anyshard.config.megatron.execution import ALWAYS_ON, REMARKED, SWITCHES, WITH_VALUES
from anyshard.config.megatron.spellings import SPELLINGS
from anyshard.config.megatron.unsupported import UNSUPPORTED
from anyshard.config.train import TrainConfig

PAGE = Path(__file__).resolve().parents[1] / "docs" / "flags.md"
_INTRODUCTION = """\
<!-- Generated from src/anyshard/config by `python -m scripts.flag_reference`. -->
# Flags

The flags of `anyshard train` come first, then [those of the other commands](#other-commands); `anyshard COMMAND --help`
prints the same. Dashes and underscores are interchangeable, and `--flag=value` works. The last of a repeated flag wins,
with a warning. A switch also takes `true` or `false`. `--config FILE` takes the same names as flat YAML, whose values
mean what they mean on a command line, and the command line overrides it.
[Coming from Megatron](megatron.md) explains the dialects."""


def render() -> str:
    return "\n".join(_lines()) + "\n"


def _lines() -> Iterator[str]:
    own = {setting.name for setting in settings_of(TrainConfig)}
    yield _INTRODUCTION
    for title, settings in sections_of(TrainConfig):
        rows = [(_names((setting.name, *setting.aliases)), describe(setting)) for setting in settings]
        yield from _table(title, "Meaning", rows)
    spellings = [(_names([name]), spelling.meaning) for name, spelling in SPELLINGS.items() if name not in own]
    yield from _table("Other spellings in Megatron's forks", "Read as", spellings)
    idle = [(_names([name]), why) for name, why in (ALWAYS_ON | REMARKED).items() if name not in own]
    yield from _table("Accepted without effect", "Why", idle)
    yield "\nThese change only how Megatron executes a step. Those on a line are listed once at start-up.\n"
    yield textwrap.fill(_names(sorted((SWITCHES | WITH_VALUES) - own)), 120, break_on_hyphens=False)
    yield from _table("Refused", "Why", [(_names(names.split()), why) for why, names in UNSUPPORTED.items()])
    yield "\nA value that asks for nothing, such as `--expert-model-parallel-size 1` or `false`, is accepted."
    rows = [(_names(names.split()), advice) for names, advice in FROM_TRANSFORMERS.items()]
    yield from _table("Names in transformers and TRL, which are not flags here", "Here", rows)
    yield "\n## Other commands"
    for command in (name for name in COMMANDS if name != "train"):
        module = importlib.import_module(f"anyshard.cli.{command}")
        for usage in module.USAGES.values() if hasattr(module, "USAGES") else [module.USAGE]:
            yield from _command(usage)


def _command(usage: Usage) -> Iterator[str]:
    yield f"\n### `anyshard {usage.command}`\n\n```\nanyshard {usage.line.splitlines()[0]}\n```"
    settings = [setting for _, section in usage.own_sections() for setting in section]
    yield "\n| Flag | Meaning |\n|---|---|"
    yield from _rows((_names((setting.name, *setting.aliases)), describe(setting)) for setting in settings)
    whole = {title: len(section) for title, section in sections_of(TrainConfig)}
    parts = [
        f'all under "{title}"' if len(section) == whole[title] else _names(setting.name for setting in section)
        for title, section in usage.borrowed_sections()
    ]
    if parts:
        text = "all the flags" if usage.borrowed == names_of(TrainConfig) else "these flags"
        listed = "" if usage.borrowed == names_of(TrainConfig) else f": {'; '.join(parts)}"
        yield "\n" + textwrap.fill(f"It also takes {text} of `train`{listed}.", 120, break_on_hyphens=False)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{dashed(name)}`" for name in names)


def _table(title: str, heading: str, rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    yield f"\n## {title}\n\n| Flag | {heading} |\n|---|---|"
    yield from _rows(rows)


def _rows(rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    for names, text in rows:
        marked = re.sub(r"`[^`]*`|--\w[\w-]*|<\w+>", lambda match: f"`{match[0].strip('`')}`", text)
        yield f"| {names} | " + marked.replace("|", "\\|") + " |"


if __name__ == "__main__":
    PAGE.write_text(render())
