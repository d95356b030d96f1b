"""A checkpoint of any format, as boxes of logical tensors that can be read on demand."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.config.progress import Progress
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.extension.bundle import Extensions
from anyshard.layout.boxes import Box, Shape
from anyshard.layout.grid import Layout
from anyshard.layout.reshard import UncoveredError, cover
from anyshard.layout.specs import weight_name
from anyshard.model.tensors import model_tensors
from anyshard.store.paths import AnyPath
from anyshard.store.threads import for_each

CARRIED = "carried/"
"""Begins the name of a tensor that is no part of the model, such as a vision tower's; its Hugging Face name follows.

It passes through runs and checkpoints unchanged, into the export.
"""


@dataclass(frozen=True)
class Piece:
    """A box of a logical tensor that lies in some file."""

    name: str
    box: Box
    dtype: torch.dtype
    copy_to: Callable[[Box, Tensor], object]
    """Copies a part of `box`, given in the logical tensor's coordinates, into a tensor of that part's size."""


@dataclass(frozen=True)
class Base:
    """Another model, in which a checkpoint's frozen tensors lie."""

    path: AnyPath
    hub_name: str | None
    """NAME@REVISION, if it came from the Hugging Face hub."""
    tensors: Mapping[str, tuple[Shape, tuple[str, ...]]]
    """Each one's shape, and the checksums of its blocks of rows."""
    moved_path: AnyPath | None = None
    """Where it is if it has moved along with the checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    """Opening one reads no tensor data. Where a format stores master weights, those are the weights."""

    format: str
    path: AnyPath
    architecture: Architecture | None
    """None for a user's own model."""
    pieces: Mapping[str, list[Piece]]
    """By logical name; replicas may overlap. See `by_name`."""
    progress: Progress | None = None
    """None if there are only weights, as in a Hugging Face model or a Megatron release."""
    layout: Layout = field(default_factory=Layout)
    compute_dtype: torch.dtype | None = None
    """The precision that the run trained in, where it differs from that of the master weights."""
    assets: Mapping[str, bytes] = field(default_factory=dict)
    """Tokenizer, chat template, generation config and the like, by their Hugging Face file names."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The flags of the run that wrote it, as JSON under anyshard's flat names, as far as they are known."""
    unreadable_state: str | None = None
    """Why optimizer state that the files do hold cannot be read. Resuming then needs --no-load-optim."""
    unknown_arguments: tuple[str, ...] = ()
    """Those of a Megatron checkpoint that may make it another model than `architecture`."""
    unmatched_arguments: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    unmatched_updates: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Those of its model, and of its optimizer, that are known and have no equal here, each with the reason."""
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    """What a user should know of how it was read."""
    base: Base | None = None
    companions: Mapping[str, "Checkpoint"] = field(default_factory=dict)
    """The run's other models by role, such as PPO's value model. `formats.open_companion` makes one readable."""
    attachments: Mapping[str, Callable[[], bytes]] = field(default_factory=dict, kw_only=True)
    """By file name, the function that reads it: what a resume needs beside tensors, such as rollouts drawn ahead."""
    check_files: Callable[[int, int], None] = lambda rank, ranks: None
    """Checks the sizes of one rank's share of the files, where opening has not. Raises DamagedCheckpointError."""

    @property
    def weight_names(self) -> list[str]:
        return [name for name in self.pieces if weight_name(name) == name]

    @property
    def carried_names(self) -> list[str]:
        return [name for name in self.pieces if name.startswith(CARRIED)]

    @property
    def carried(self) -> dict[str, list[Piece]]:
        return {name: self.pieces[name] for name in self.carried_names}

    @property
    def transformer(self) -> Architecture:
        """Its architecture, for all that works on the built-in transformer only."""
        if self.architecture is None:
            raise InputError(f"{self.path} holds a user's own model; load it from the script that wrote it.")
        return self.architecture

    @property
    def has_optimizer(self) -> bool:
        return self.progress is not None and self.progress.optimizer is not None

    def check_understood(self, ignored: Collection[str], with_optimizer: bool = False) -> None:
        ignored = {name.replace("-", "_") for name in ignored}
        reasons = {**self.unmatched_arguments, **(self.unmatched_updates if with_optimizer else {})}
        if unmatched := [name for name in reasons if name not in ignored]:
            listed = " and ".join(f"{name} ({reasons[name]})" for name in unmatched)
            raise InputError(
                f"{self.path} was trained with {listed}, which anyshard cannot reproduce. "
                f"To go on without, add --ignore-checkpoint-args {' '.join(unmatched)}."
            )
        if unknown := [name for name in self.unknown_arguments if name not in ignored]:
            raise InputError(
                f"{self.path} was trained with {', '.join(unknown)}, which anyshard does not know, and which by the "
                "name changes what the model computes. "
                f"If it does not, add --ignore-checkpoint-args {' '.join(unknown)}."
            )

    def shape(self, name: str) -> Shape:
        boxes = [piece.box for piece in self.pieces[name]]
        return tuple(max(box.along(axis).stop for box in boxes) for axis in range(len(boxes[0].size)))

    def dtype(self, name: str) -> torch.dtype:
        return self.pieces[name][0].dtype

    def read_into(self, name: str, box: Box, out: Tensor) -> None:
        """Fill `out` with a box of a logical tensor, casting on the way. Only the pieces that it needs are read."""
        copy_from_pieces(self.path, name, self.pieces.get(name, []), box, out)

    def read_all(self, wanted: Iterable[tuple[str, Box, Tensor]]) -> None:
        for_each(self.path, lambda place: self.read_into(*place), wanted)

    def read(self, name: str, box: Box | None = None, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self.pieces:
            raise DamagedCheckpointError(f"{self.path} is incomplete: it has no tensor {name}.")
        box = box or Box.whole(self.shape(name))
        out = torch.empty(box.size, dtype=dtype or self.dtype(name))
        self.read_into(name, box, out)
        return out

    def with_extensions(self, extensions: Extensions) -> "Checkpoint":
        """Return it with the users' classes that the names in its architecture stand for."""
        if self.architecture is None:
            return self
        return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, extensions=extensions))

    def with_vocab_size(self, vocab_size: int) -> "Checkpoint":
        """Return the same checkpoint without the vocabulary rows from `vocab_size` on."""
        assert vocab_size <= self.transformer.vocab_size
        architecture = dataclasses.replace(self.transformer, vocab_size=vocab_size)
        kept = {spec.name: Box.whole(spec.shape) for spec in model_tensors(architecture).values()}
        pieces = (
            dataclasses.replace(piece, box=box)
            for name, pieces in self.pieces.items()
            for piece in pieces
            if (box := piece.box.intersect(kept.get(weight_name(name), piece.box)))
        )
        return dataclasses.replace(self, architecture=architecture, pieces=by_name(pieces))


def copy_from_pieces(place: AnyPath, name: str, pieces: list[Piece], box: Box, out: Tensor) -> None:
    try:
        parts = [(pieces[index], part) for index, part in cover(name, box, (piece.box for piece in pieces))]
    except UncoveredError as error:
        raise DamagedCheckpointError(f"{place} is incomplete: {error}.") from None
    for_each(place, lambda found: found[0].copy_to(found[1], out[found[1].within(box)]), parts)


def by_name(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    grouped: dict[str, list[Piece]] = {}
    for piece in pieces:
        grouped.setdefault(piece.name, []).append(piece)
    return grouped


def piece_in_memory(name: str, box: Box, tensor: Tensor) -> Piece:
    """tensor: [*box.size]."""
    return Piece(name, box, tensor.dtype, lambda part, out: out.copy_(tensor[part.within(box)]))
