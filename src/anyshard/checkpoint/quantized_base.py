"""Between a LoRA base's matrices and their codes, box by box as they are read.

An open checkpoint always has the matrices. Codes exist on devices, and in the files of a run that saves its base.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.config.architecture import Architecture
from anyshard.kernels.quantized_base import dequantize, quantize
from anyshard.layout.boxes import Box
from anyshard.layout.codes import BLOCK, block_bytes, block_width, codes_name, held_form, is_codes, is_turned
from anyshard.layout.specs import TensorSpec
from anyshard.model.tensors import model_tensors

_ELEMENTS_AT_ONCE = 1 << 20


def with_codes(source: Checkpoint, architecture: Architecture | None) -> Checkpoint:
    """Return the checkpoint with the codes that a model of this architecture holds, quantised as they are read."""
    pieces = {}
    for spec in _quantized(architecture):
        held = held_form(spec)
        if held.name not in source.pieces:
            copy_to = functools.partial(_copy_codes, source, spec)
            pieces[held.name] = [Piece(held.name, Box.whole(held.shape), torch.uint8, copy_to)]
    return dataclasses.replace(source, pieces={**source.pieces, **pieces}) if pieces else source


def without_codes(source: Checkpoint) -> Checkpoint:
    """Return the checkpoint with matrices in the place of the codes that it has."""
    if not any(map(is_codes, source.pieces)):
        return source
    pieces = dict(source.pieces)
    for spec in _quantized(source.architecture):
        if pieces.pop(codes_name(spec.name), None):
            copy_to = functools.partial(_copy_values, source, spec)
            pieces[spec.name] = [Piece(spec.name, Box.whole(spec.shape), torch.float32, copy_to)]
    return dataclasses.replace(source, pieces=pieces)


def as_computed(source: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the rounded matrices that its model multiplies by."""
    return without_codes(with_codes(source, source.architecture))


def _quantized(architecture: Architecture | None) -> list[TensorSpec]:
    if not (architecture and architecture.lora and architecture.lora.base_bits):
        return []
    return [spec for spec in model_tensors(architecture).values() if spec.bits]


def _copy_codes(source: Checkpoint, spec: TensorSpec, box: Box, out: Tensor) -> None:
    assert spec.bits
    size, last = block_bytes(spec.bits), len(box.size) - 1
    blocks = _covering(box.along(last), size)
    weights = range(blocks.start * BLOCK, min(blocks.stop * BLOCK, block_width(spec)))
    skipped = box.offset[last] - blocks.start * size
    for place, matrix in _matrices(box.narrow(last, weights)):
        values = source.read(spec.name, turned(matrix) if is_turned(spec) else matrix).flatten(0, -2)
        values = (values.T if is_turned(spec) else values).to(out.device)
        rows = max(1, _ELEMENTS_AT_ONCE // len(weights))
        for part, target in zip(values.split(rows), out[place].split(rows)):
            target.copy_(quantize(part, spec.bits)[:, skipped : skipped + box.size[last]])


def _copy_values(source: Checkpoint, spec: TensorSpec, box: Box, out: Tensor) -> None:
    assert spec.bits
    if is_turned(spec):
        box, out = turned(box), out.mT
    size, last = block_bytes(spec.bits), len(box.size) - 1
    blocks = _covering(box.along(last), BLOCK)
    skipped = box.offset[last] - blocks.start * BLOCK
    for place, matrix in _matrices(box.narrow(last, range(blocks.start * size, blocks.stop * size))):
        codes = source.read(codes_name(spec.name), matrix).flatten(0, -2)
        out[place].copy_(dequantize(codes, spec.bits, skipped + box.size[last], torch.float32)[:, skipped:])


def _covering(span: range, size: int) -> range:
    return range(span.start // size, -(-span.stop // size))


def turned(box: Box) -> Box:
    return Box((*box.offset[:-2], box.offset[-1], box.offset[-2]), (*box.size[:-2], box.size[-1], box.size[-2]))


def _matrices(box: Box) -> Iterator[tuple[tuple[int, ...], Box]]:
    """Yield each expert's matrix in turn, with its index in the box."""
    if not box.numel:
        return
    for place in itertools.product(*map(range, box.size[:-2])):
        offset = (*(start + index for start, index in zip(box.offset, place)), *box.offset[-2:])
        yield place, Box(offset, (*(1 for _ in place), *box.size[-2:]))
