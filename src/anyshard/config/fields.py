"""Declaring a setting once, and turning loosely typed values into it."""

import dataclasses
import json
import math
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, TypeVar

from anyshard.errors import InputError
from anyshard.store.paths import is_url
from anyshard.store.url import Url

T = TypeVar("T")
Form = Literal["path", "local", "json"]
"""What a text flag holds, where that changes how it is read. `local` is a path that cannot be a URL."""
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def flag(
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    low: float | None = None,
    high: float | None = None,
    form: Form | None = None,
    words: tuple[str, ...] = (),
    tags: tuple[str, ...] = (),
) -> Any:
    """Declare a dataclass field as a flag. `low` and `high` are inclusive bounds; `words` may stand for a number."""
    metadata = {"help": help, "aliases": aliases, "low": low, "high": high, "form": form, "words": words}
    return dataclasses.field(default=default, metadata=metadata | {"tags": tags})


def tagged(default: T, *tags: str) -> T:
    """Declare a dataclass field that is no flag."""
    return dataclasses.field(default=default, metadata={"tags": tags})


def defaults_tagged(record: Any, *tags: str) -> dict[str, Any]:
    """Return the default of each field of a dataclass that has one of the tags. Its docstring says what they mean."""
    return {f.name: f.default for f in dataclasses.fields(record) if set(tags) & set(f.metadata.get("tags", ()))}


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Setting:
    """One field of a section, as the flag parser and the flag reference see it."""

    name: str
    kind: Any
    optional: bool
    default: Any
    help: str
    aliases: tuple[str, ...]
    low: float | None
    high: float | None
    form: Form | None = None
    words: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.kind) is tuple

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    def coerce(self, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if not self.is_list:
            return self._coerce_one(self.kind, value)
        element = typing.get_args(self.kind)[0]
        items = value if isinstance(value, list | tuple) else [value]
        if element in (int, float):
            items = [part for item in items for part in str(item).replace(",", " ").split()]
        return tuple(self._coerce_one(element, item) for item in items)

    def _coerce_one(self, kind: Any, value: Any) -> Any:
        if self.choices:
            for choice in self.choices:
                if str(value).lower().replace("_", "-") == choice.lower().replace("_", "-"):
                    return choice
            raise self._error(value, f"choose one of {', '.join(self.choices)}")
        if kind is bool:
            if str(value).lower() not in _TRUTH:
                raise self._error(value, "give true or false")
            return _TRUTH[str(value).lower()]
        if self.form == "json":
            return self._coerce_object(value)
        if kind is str:
            if isinstance(value, bool) or not isinstance(value, str | int | float | PathLike | Url):
                raise self._error(value, "give one piece of text")
            if self.form == "local" and is_url(str(value)):
                raise self._error(str(value), "it takes no URL, so give a local path")
            # A shell expands ~ at the start of a word, but not in a file or after --flag=.
            return os.path.expanduser(str(value)) if self.form else str(value)
        return value if value in self.words else self._coerce_number(kind, value)

    def _coerce_object(self, value: Any) -> str:
        try:
            parsed = json.loads(value) if isinstance(value, str) else value
            if isinstance(parsed, Mapping):
                return json.dumps(dict(parsed))
        except (ValueError, TypeError, RecursionError):
            pass
        raise self._error(value, """give a JSON object in quotes, such as '{"enable_thinking": false}'""")

    def _coerce_number(self, kind: type, value: Any) -> int | float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise self._error(
                value, " or ".join(["give a whole number" if kind is int else "give a number", *self.words])
            )
        if self.low is not None and number < self.low:
            raise self._error(value, f"set it to {self.low} or more")
        if self.high is not None and number > self.high:
            raise self._error(value, f"set it to {self.high} or less")
        # Going through a float would round integers above 2**53.
        return int(value) if kind is int and re.fullmatch(r"-?\d{1,300}", str(value)) else kind(number)

    def _error(self, value: Any, fix: str) -> InputError:
        return InputError(f"{dashed(self.name)} is {value!r:.200}; {fix}.")


class Section:
    """A frozen dataclass of flags. Values are coerced and range-checked, then `check` runs."""

    def __post_init__(self) -> None:
        for setting in settings_of(type(self)):
            # A nested section has seen to its own.
            if setting.name in vars(self):
                object.__setattr__(self, setting.name, setting.coerce(getattr(self, setting.name)))
        self.check()

    def check(self) -> None:
        """Raise InputError if the section's values contradict each other."""

    def at_most_one(self, *names: str) -> None:
        given = [dashed(name) for name in names if getattr(self, name) not in (None, False, ())]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} exclude each other; keep one.")


def settings_of(config: Any) -> Iterator[Setting]:
    """Yield the flags of a section, or of all the sections that a config class nests."""
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(field.type):
            yield from settings_of(field.type)
        elif "help" in field.metadata:
            union = typing.get_origin(field.type) in (types.UnionType, typing.Union)
            kind = typing.get_args(field.type)[0] if union else field.type
            yield Setting(field.name, kind, union, field.default, **field.metadata)


def build(config: type[T], values: Mapping[str, Any], problems: list[str]) -> T | None:
    """Make a config from flat canonical names. Every problem is appended to `problems`, not just the first."""
    arguments: dict[str, Any] = {}
    before = len(problems)
    for field in dataclasses.fields(typing.cast(Any, config)):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            arguments[field.name] = build(field.type, values, problems)
    own = {field.name for field in dataclasses.fields(typing.cast(Any, config))} - set(arguments)
    for setting in settings_of(config):
        if setting.name in own and setting.name in values:
            try:
                arguments[setting.name] = setting.coerce(values[setting.name])
            except InputError as error:
                problems.append(str(error))
    if len(problems) > before:
        return None
    try:
        return config(**arguments)
    except InputError as error:
        problems.append(str(error))
        return None


def flatten(config: Any) -> dict[str, Any]:
    """Return every setting of a config under its flat name."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            flat.update(flatten(value))
        elif "help" in field.metadata:
            flat[field.name] = value
    return flat
