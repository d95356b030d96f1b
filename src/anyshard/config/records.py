"""Storing dataclasses as JSON objects, in formats that can grow, and reading them back without trusting a value."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from anyshard.errors import InputError

T = TypeVar("T")


class LaterFormatError(ValueError):
    """A record has a field or a choice that this release does not know."""


def later_field(default: T, version: int, tags: tuple[str, ...] = ()) -> T:
    """Declare a field that came with that version of the formats. At its default it is not stored."""
    return dataclasses.field(default=default, metadata={"version": version, "tags": tags})


def unstored_field(default: T) -> T:
    """Declare a field that travels with a record in memory, and is neither stored nor compared."""
    return dataclasses.field(default=default, compare=False, repr=False, metadata={"tags": ("unstored",)})


def write_record(record: Any) -> Any:
    if dataclasses.is_dataclass(record):
        return {field.name: write_record(getattr(record, field.name)) for field in _stored_fields(record)}
    return tuple(map(write_record, record)) if type(record) is tuple else record


def version_needed(*records: Any) -> int:
    """Return the earliest version of the formats that can hold the records."""
    versions = [1]
    for record in records:
        if isinstance(record, tuple):
            versions.append(version_needed(*record))
        elif dataclasses.is_dataclass(record):
            for field in _stored_fields(record):
                versions += [field.metadata.get("version", 1), version_needed(getattr(record, field.name))]
    return max(versions)


def _stored_fields(record: Any) -> list[dataclasses.Field[Any]]:
    fields = (f for f in dataclasses.fields(record) if "unstored" not in f.metadata.get("tags", ()))
    return [f for f in fields if "version" not in f.metadata or getattr(record, f.name) != f.default]


def read_record(kind: type[T], values: Any) -> T:
    """Raise ValueError, naming the field, unless every value has its field's type. No number may be negative."""
    return typing.cast(T, _read(kind, values, kind.__name__))


def fits(kind: Any, value: Any) -> bool:
    """Whether `value` is a scalar of the type `kind`."""
    if typing.get_origin(kind) is Literal:
        return isinstance(value, str) and value in typing.get_args(kind)
    if kind in (int, float):
        return isinstance(value, kind | int) and not isinstance(value, bool) and 0 <= value < math.inf
    return kind is Any or (isinstance(kind, type) and isinstance(value, kind))


def _read(kind: Any, value: Any, name: str) -> Any:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _read(inner[0], value, name)
    if origin in (tuple, list) and isinstance(value, list | tuple):
        return origin(_read(inner[0], item, name) for item in value)
    if origin in (dict, Mapping) and isinstance(value, dict):
        return {inner[0](key): _read(inner[1], item, f"{name}.{key}") for key, item in value.items()}
    if (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")) and isinstance(value, dict):
        fields = typing.get_type_hints(kind)
        if unknown := [key for key in value if key not in fields]:
            raise LaterFormatError(f"{name} has the field {unknown[0]!r:.60}")
        try:
            return kind(**{key: _read(fields[key], item, key) for key, item in value.items()})
        except TypeError as error:
            raise ValueError(f"{name} has other fields than it should: {error}") from None
    if origin is Literal and isinstance(value, str) and value not in inner:
        raise LaterFormatError(f"{name} is {value!r:.60}")
    if not fits(kind, value):
        raise ValueError(f"{name} cannot be {value!r:.60}")
    return value


def check_version(found: Any, newest: int, what: object) -> None:
    """Every version up to `newest` stays readable."""
    if type(found) is not int or not 1 <= found <= newest:
        raise InputError(f"{what} has format version {found!r:.20}; upgrade anyshard to read it.")
