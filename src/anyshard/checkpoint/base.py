"""Frozen weights that a checkpoint leaves in the model they came from, and checks as it reads them from there."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from anyshard.checkpoint.stored import Base, Checkpoint, Piece, by_name
from anyshard.checkpoint.tensorfile import checksum, raw_bytes
from anyshard.comm.group import Group
from anyshard.errors import InputError
from anyshard.layout.boxes import Box, Shape
from anyshard.store.paths import AnyPath
from anyshard.store.url import Url

LINK = "base"
_BLOCK_ELEMENTS = 1 << 22
_IN_HUB_CACHE = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})")


def pin(source: Checkpoint, names: Sequence[str], group: Group) -> Base:
    """Record where the named tensors lie and what they hold. The ranks of a host group share the reading."""
    base = unchecked(source, names)
    names = [name for name, (_, checksums) in base.tensors.items() if not checksums]
    if not names:
        return base

    def own_checksums() -> dict[str, list[str]]:
        own = names[group.rank :: group.size]
        return {
            name: [checksum(raw_bytes(source.read(name, block))) for block in _blocks(source.shape(name))]
            for name in own
        }

    sums = {name: blocks for part in group.gather_json(group.together(own_checksums)) for name, blocks in part.items()}
    checked = {name: (source.shape(name), tuple(sums[name])) for name in names}
    return dataclasses.replace(base, tensors={**base.tensors, **checked})


def unchecked(source: Checkpoint, names: Sequence[str]) -> Base:
    """Say where the named tensors lie, with no checksums for those that have none yet."""
    if source.base:
        # What `source` holds itself is saved again, so that no checkpoint needs a chain of others.
        known = source.base.tensors
        return dataclasses.replace(source.base, tensors={name: known[name] for name in names if name in known})
    path = source.path.resolve()
    return Base(path, hub_name_of(str(path)), {name: (source.shape(name), ()) for name in names})


def hub_name_of(path: str) -> str | None:
    """Return NAME@REVISION of a folder in the hub's cache."""
    cached = _IN_HUB_CACHE.fullmatch(path.rstrip("/"))
    return f"{cached['name'].replace('--', '/')}@{cached['revision']}" if cached else None


def with_base(checkpoint: Checkpoint, open_other: Callable[[str | AnyPath], Checkpoint]) -> Checkpoint:
    """Return the checkpoint with the pieces that lie in its base, if it has one."""
    if (base := checkpoint.base) is None:
        return checkpoint
    places = (checkpoint.path / LINK, base.path, base.moved_path)
    place = next((path for path in places if path and path.exists()), base.hub_name)
    if place is None:
        raise _unusable(checkpoint, base.path, "is gone")
    try:
        other = open_other(place)
    except InputError as error:
        raise _unusable(checkpoint, place, f"cannot be opened ({str(error).rstrip('.')})") from None
    pieces = by_name(_checked_pieces(checkpoint, base, other))
    found = dataclasses.replace(base, path=other.path.resolve())
    return dataclasses.replace(checkpoint, pieces={**pieces, **checkpoint.pieces}, base=found)


def _checked_pieces(owner: Checkpoint, base: Base, other: Checkpoint) -> Iterator[Piece]:
    def piece(name: str, block: Box, expected: str) -> Piece:
        def copy_to(part: Box, out: Tensor) -> None:
            values = other.read(name, block)
            if checksum(raw_bytes(values)) != expected:
                raise _unusable(owner, other.path, f"has changed since ({name} differs)")
            out.copy_(values[part.within(block)])

        return Piece(name, block, other.dtype(name), copy_to)

    for name, (shape, checksums) in base.tensors.items():
        found = other.shape(name) if name in other.pieces else None
        # A base may have more rows than were used: the padding of a Megatron vocabulary.
        if found is None or len(found) != len(shape) or found[1:] != shape[1:] or found[:1] < shape[:1]:
            raise _unusable(owner, other.path, f"has changed since (it has no {name} of shape {list(shape)})")
        yield from (piece(name, block, expected) for block, expected in zip(_blocks(shape), checksums))


def _blocks(shape: Shape) -> Iterator[Box]:
    if not shape:
        yield Box.whole(shape)
        return
    rows = max(1, _BLOCK_ELEMENTS // max(1, math.prod(shape[1:])))
    for start in range(0, shape[0], rows):
        yield Box.whole(shape).narrow(0, range(start, min(shape[0], start + rows)))


def _unusable(owner: Checkpoint, place: str | AnyPath, problem: str) -> InputError:
    stand_in = "a copy of" if isinstance(owner.path, Url) else "a symbolic link to"
    return InputError(
        f"{owner.path} takes its frozen weights from the base model {place}, which {problem}. "
        f"Put the original back, or make {owner.path / LINK} {stand_in} it."
    )
