"""A model with LoRA adapters, seen as the plain model that computes the same."""

import dataclasses

import torch
from torch import Tensor

from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.layout.boxes import Box
from anyshard.model.tensors import EMBEDDING
from anyshard.model.token_rows import rows_name


def merged(source: Checkpoint) -> Checkpoint:
    """Return the weights with the adapters added in, box by box as they are read. Optimizer state is left out."""
    if source.architecture is None or (lora := source.architecture.lora) is None:
        return source
    pieces = {name: source.pieces[name] for name in source.weight_names if ".lora_" not in name}
    for module in (name.removesuffix(".lora_a") for name in source.weight_names if name.endswith(".lora_a")):
        pieces[f"{module}.weight"] = [_merged_piece(source, module, lora.rank, lora.alpha / lora.rank)]
    for table in (name for name in (EMBEDDING, "head.weight") if rows_name(name) in source.pieces):
        pieces[table] = [_table_with_rows(source, table, lora.tokens)]
    return dataclasses.replace(
        source,
        architecture=dataclasses.replace(source.architecture, lora=None),
        pieces=pieces,
        progress=source.progress and dataclasses.replace(source.progress, optimizer=None, optimizer_steps=0),
        settings={name: value for name, value in source.settings.items() if not name.startswith("lora_")},
        base=None,
        companions={},
    )


def _merged_piece(source: Checkpoint, module: str, rank: int, scale: float) -> Piece:
    name = f"{module}.weight"

    def copy_to(part: Box, out: Tensor) -> None:
        (row, column), (rows, columns) = part.offset, part.size
        up = source.read(f"{module}.lora_b", Box((row, 0), (rows, rank)), torch.float64)
        down = source.read(f"{module}.lora_a", Box((0, column), (rank, columns)), torch.float64)
        # In float64, so that the rounded sum does not depend on how the reader cuts its boxes.
        out.copy_(source.read(name, part, torch.float64).addmm_(up, down, alpha=scale).float())

    return Piece(name, Box.whole(source.shape(name)), torch.float32, copy_to)


def _table_with_rows(source: Checkpoint, name: str, tokens: tuple[int, ...]) -> Piece:
    def copy_to(part: Box, out: Tensor) -> None:
        values, rows = source.read(name, part, torch.float32), part.along(0)
        added = source.read(rows_name(name), dtype=torch.float32)[:, part.offset[1] :][:, : part.size[1]]
        for place, token in enumerate(tokens):
            if token in rows:
                values[token - rows.start] += added[place]
        out.copy_(values)

    return Piece(name, Box.whole(source.shape(name)), torch.float32, copy_to)
