"""A model with LoRA adapters, seen as the plain model that computes the same."""

import dataclasses

import torch
from torch import Tensor

from anyshard.checkpoint.quantized_base import as_computed, turned
from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.config.lora import Adapter
from anyshard.layout.boxes import Box
from anyshard.model.hosted.probes.matrices import sites_of
from anyshard.model.tensors import EMBEDDING
from anyshard.model.token_rows import rows_name


def merged(source: Checkpoint) -> Checkpoint:
    """Return the weights with the adapters added in, box by box as they are read. Optimizer state is left out.

    A quantised base has the rounded values that the adapters were trained on.
    """
    if source.architecture is None or (lora := source.architecture.lora) is None:
        return source
    source = as_computed(source)
    pieces = {name: source.pieces[name] for name in source.weight_names if ".lora_" not in name}
    for adapter in adapters_in(source):
        piece = _merged_piece(source, adapter, lora.scale(adapter))
        pieces[piece.name] = [piece]
    for table in (name for name in (EMBEDDING, "head.weight") if rows_name(name) in source.pieces):
        pieces[table] = [_table_with_rows(source, table, lora.tokens)]
    return dataclasses.replace(
        source,
        architecture=dataclasses.replace(source.transformer, lora=None),
        pieces=pieces | source.carried,
        progress=source.progress and dataclasses.replace(source.progress, optimizer=None, optimizer_steps=0),
        settings={name: value for name, value in source.settings.items() if not name.startswith("lora_")},
        base=None,
        companions={},
    )


def adapters_in(source: Checkpoint) -> list[Adapter]:
    lora = source.transformer.lora
    modules = (name.removesuffix(".lora_b") for name in source.weight_names if name.endswith(".lora_b"))
    return [adapter for module in modules if lora and (adapter := lora.adapter(module))]


def _merged_piece(source: Checkpoint, adapter: Adapter, scale: float) -> Piece:
    hosted = source.transformer.hosted
    site = sites_of(hosted)[adapter.module] if hosted else None
    name, rank = site.weight if site else f"{adapter.module}.weight", adapter.rank

    def copy_to(part: Box, out: Tensor) -> None:
        if len(part.size) == 2:
            merge(part, (), out)
            return
        for place, expert in enumerate(part.along(0)):
            merge(part.narrow(0, range(expert, expert + 1)), (expert,), out[place : place + 1])

    def merge(part: Box, expert: tuple[int, ...], out: Tensor) -> None:
        """part: of [out, in], or of one expert's [1, ..., out, in]."""
        weight = source.read(name, part, torch.float64)
        if site and site.transposed:
            part, weight, out = turned(part), weight.mT, out.mT
        up = source.read(adapter.up, part.narrow(len(part.size) - 1, range(rank)), torch.float64)
        columns = Box((*expert, 0, part.offset[-1]), (*part.size[: len(expert)], rank, part.size[-1]))
        down = source.read(adapter.down, columns, torch.float64)
        # In float64, so that the rounded sum does not depend on how the reader cuts its boxes.
        weight.flatten(0, -2).addmm_(up.flatten(0, -2), down.flatten(0, -2), alpha=scale)
        out.copy_(weight.float())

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
