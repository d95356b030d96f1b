"""Where each training source stands: the record that a checkpoint keeps, and how a run goes on from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard.config.records import check_version, read_record
from anyshard.errors import InputError

VERSION = 1


@dataclass(frozen=True)
class Standing:
    """What identifies a training source across runs."""

    name: str
    content: str
    weight: float
    samples: int
    """In one epoch."""


@dataclass(frozen=True)
class Start:
    origin: int
    """The global sample at which the present blend began."""
    counts: list[int]
    """Each source's samples before that."""
    resting: list[dict[str, Any]]
    """The records of sources that have left the blend, in case they return."""
    notes: list[str]
    consumed: list[int] | None = None
    """In Megatron's order: each source's samples so far, if the blend is as it was."""


@dataclass(frozen=True)
class _StoredSource(Standing):
    start: int
    consumed: int


@dataclass(frozen=True)
class _Stored:
    version: int
    order: str
    origin: int
    sources: list[_StoredSource]
    resting: list[_StoredSource]


def record_position(order: str, sources: Sequence[Standing], start: Start, consumed: Sequence[int]) -> dict[str, Any]:
    entries = [
        vars(s) | {"start": first, "consumed": count} for s, first, count in zip(sources, start.counts, consumed)
    ]
    return {"version": VERSION, "order": order, "origin": start.origin, "sources": entries, "resting": start.resting}


def resume(stored: Mapping[str, Any] | None, order: str, sources: Sequence[Standing], consumed: int) -> Start:
    """`order` names the order and whatever else decides it. Megatron's is a function of the global number alone."""
    fresh = Start(0, [0] * len(sources), [], [])
    if stored is None or not consumed:
        return fresh
    check_version(stored.get("version"), VERSION, "the checkpoint's data position")
    try:
        read_record(_Stored, dict(stored))
    except ValueError as error:
        raise InputError(f"the checkpoint's data position is malformed ({error}); add --reset-progress.") from None
    before, notes = list(stored["sources"]), []
    if stored["order"] != order:
        notes.append(f"the sample order changed ({stored['order']}; now {order}), so samples may repeat or be missed.")
    if [(old["content"], old["weight"], old["samples"]) for old in before] == [
        (s.content, s.weight, s.samples) for s in sources
    ]:
        if not order.startswith("megatron") and not stored["order"].startswith("megatron"):
            return Start(stored["origin"], [old["start"] for old in before], stored["resting"], notes)
        counts = [old["consumed"] for old in before]
        if stored["order"] == order and sum(counts) == consumed:
            return Start(0, fresh.counts, [], notes, counts)
    elif order.startswith("megatron"):
        notes.append("the data changed since the checkpoint; Megatron's order goes on by count, not source by source.")
    if order.startswith("megatron"):
        return Start(0, fresh.counts, [], notes)
    unclaimed = before + list(stored["resting"])
    matches = [_claim(unclaimed, "content", source.content) for source in sources]
    matches = [old or _claim(unclaimed, "name", source.name) for source, old in zip(sources, matches)]
    counts = [_continued(source, old, notes) for source, old in zip(sources, matches)]
    left = set(map(id, unclaimed))
    notes += [f"{old['name']} has left the blend." for old in before if id(old) in left]
    if len(sources) > 1 or len(before) > 1:
        notes.append("the blend changed; each source goes on where it stood.")
    return Start(consumed, counts, unclaimed, notes)


def _claim(unclaimed: list[dict[str, Any]], key: str, value: str) -> dict[str, Any] | None:
    return next((unclaimed.pop(place) for place, old in enumerate(unclaimed) if old[key] == value), None)


def _continued(source: Standing, old: dict[str, Any] | None, notes: list[str]) -> int:
    if old is None:
        notes.append(f"{source.name} is new since the checkpoint, and starts from its beginning.")
        return 0
    if old["content"] != source.content:
        notes.append(
            f"the tokens of {source.name} changed since the checkpoint "
            "(its files, tokenizer, template or split, or how anyshard reads it); "
            f"it goes on at its sample {old['consumed']:,}, so some may repeat or be missed."
        )
    elif old["samples"] != source.samples:
        notes.append(
            f"{source.name} now makes {source.samples:,} samples an epoch, not {old['samples']:,}; "
            "it goes on at the same fraction of an epoch, so some tokens may repeat or be missed."
        )
        return int(old["consumed"] * source.samples // old["samples"])
    return int(old["consumed"])
