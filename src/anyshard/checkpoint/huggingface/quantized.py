"""Quantized releases, seen as the plain tensors that they stand for. A box is expanded when it is read.

Every scheme here is small codes, each multiplied by the scale of the block that it lies in.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anyshard.checkpoint.huggingface.experts import swap_last
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.tensors import Stored
from anyshard.config.records import fits
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box, Shape

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MXFP4_BLOCK = 32
_VALUES_AT_ONCE = 1 << 20
# They say how an engine would round activations, which stay as they are here.
_OF_ACTIVATIONS = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")


@dataclass(frozen=True)
class Scheme:
    packing: str
    """fp8, mxfp4 or int4."""
    block: tuple[int, int] | None
    """The rows and columns that share a scale. None if each row has one, or the whole matrix."""
    dtype: torch.dtype
    """Of the model. The expanded values are rounded to it, so that they are the same whoever reads them."""


def scheme_of(config: Json) -> Scheme | None:
    """Return how a config.json says that the weights are quantized. Raises InputError if they cannot be expanded."""
    if not (given := config.get("quantization_config")):
        return None
    named = {"float32": torch.float32, "float16": torch.float16}
    dtype = named.get(str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16)
    method = given.get("quant_method") if isinstance(given, dict) else None
    if method == "fp8":
        return Scheme("fp8", _block("weight_block_size", given.get("weight_block_size")), dtype)
    if method == "mxfp4":
        return Scheme("mxfp4", (1, _MXFP4_BLOCK), dtype)
    if method == "compressed-tensors":
        return _compressed_tensors(given, dtype)
    raise _refused("quant_method", method)


def expanded(stored: Mapping[str, Stored], scheme: Scheme | None) -> dict[str, Stored]:
    """Return the tensors with each group of codes and scales replaced by the one that it stands for."""
    if scheme is None:
        return dict(stored)
    plain = {name: tensor for name, tensor in stored.items() if not name.endswith(_OF_ACTIVATIONS)}
    find = {"fp8": _float8_tensors, "mxfp4": _mxfp4_tensors, "int4": _int4_tensors}[scheme.packing]
    for name, sources, tensor in find(stored, scheme):
        if name in stored and name not in sources:
            raise DamagedCheckpointError(f"{tensor.file.parent} has both {name} and {sources[0]}; keep one of them.")
        for source in sources:
            del plain[source]
        plain[name] = tensor
    return plain


def _refused(key: str, value: object) -> InputError:
    return InputError(
        f"quantization_config has {key} {value!r:.80}, which anyshard cannot expand; it reads FP8, MXFP4 and the "
        "symmetric INT4 of compressed-tensors. Use the release that this one was quantized from."
    )


def _block(key: str, sizes: object) -> tuple[int, int] | None:
    if sizes is None:
        return None
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(fits(int, size) and size for size in sizes)):
        raise _refused(key, sizes)
    return sizes[0], sizes[1]


def _compressed_tensors(given: Json, dtype: torch.dtype) -> Scheme:
    for key in ("transform_config", "sparsity_config"):
        if given.get(key):
            raise _refused(key, given[key])
    groups, schemes = given.get("config_groups"), set()
    if not (isinstance(groups, dict) and groups and all(isinstance(group, dict) for group in groups.values())):
        raise _refused("config_groups", groups)
    for group in groups.values():
        if not isinstance(weights := group.get("weights"), dict):
            raise _refused("weights", weights)
        kind = group.get("format") or given.get("format"), weights.get("type", "int"), weights.get("num_bits")
        packings = [("fp8", ("float-quantized", "float", 8)), ("int4", ("pack-quantized", "int", 4))]
        if not (packing := next((name for name, known in packings if kind == known), None)):
            raise _refused("the format, type and num_bits", kind)
        if not weights.get("symmetric", True):
            raise _refused("symmetric", False)
        if weights.get("actorder") in ("group", "dynamic", True):
            raise _refused("actorder", weights["actorder"])
        size = weights.get("group_size")
        block = weights.get("block_structure") or (None if size in (None, -1) else [1, size])
        schemes.add(Scheme(packing, _block("blocks of", block), dtype))
    if len(schemes) > 1:
        raise _refused("several kinds of weights in config_groups", list(groups))
    return schemes.pop()


Found = Iterator[tuple[str, tuple[str, ...], Stored]]
"""A plain tensor's name, the stored tensors that it is made from, and itself."""


def _float8_tensors(stored: Mapping[str, Stored], scheme: Scheme) -> Found:
    for name, codes in stored.items():
        if codes.dtype in _FLOAT8:
            # Despite its name, the first is multiplied by too.
            scales = _beside(stored, name, name + "_scale_inv", name + "_scale")
            yield name, (name, scales), _scaled(name, codes.shape, codes.read, stored[scales], scheme)


def _mxfp4_tensors(stored: Mapping[str, Stored], scheme: Scheme) -> Found:
    """Blocks are [experts, out, in / 32, 16], two codes a byte. The plain tensor is [experts, in, out]."""
    values = torch.tensor([*_FP4, *(-value for value in _FP4)])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)
    for source, blocks in stored.items():
        if not source.endswith("_blocks"):
            continue
        name = source.removesuffix("_blocks")
        scales = _beside(stored, source, name + "_scales")
        if blocks.dtype != torch.uint8 or blocks.shape[3:] != (_MXFP4_BLOCK // 2,):
            raise _malformed(source, blocks, "uint8 [experts, rows, blocks, 16]")

        def codes(box: Box, blocks: Stored = blocks) -> Tensor:
            packed, columns = _words(box, _MXFP4_BLOCK)
            packed = Box((*packed.offset, 0), (*packed.size, _MXFP4_BLOCK // 2))
            return torch.nn.functional.embedding(blocks.read(packed).int(), pairs).flatten(2)[..., columns]

        shape = (*blocks.shape[:2], blocks.shape[2] * _MXFP4_BLOCK)
        yield name, (source, scales), _transposed(_scaled(source, shape, codes, stored[scales], scheme))


def _int4_tensors(stored: Mapping[str, Stored], scheme: Scheme) -> Found:
    """A 32-bit word holds eight codes, the lowest bits first, each with 8 added."""
    for source, words in stored.items():
        if not source.endswith(".weight_packed"):
            continue
        name = source.removesuffix("_packed")
        scales, sizes = _beside(stored, source, name + "_scale"), name + "_shape"
        if words.dtype != torch.int32 or len(words.shape) != 2:
            raise _malformed(source, words, "a matrix of int32")

        def codes(box: Box, words: Stored = words) -> Tensor:
            packed, columns = _words(box, 8)
            shifts = torch.arange(0, 32, 4, dtype=torch.int32)
            return (((words.read(packed)[..., None] >> shifts) & 15) - 8).flatten(1)[:, columns]

        columns = 8 * words.shape[1]
        # A row is whole groups, so groups of whole words leave no doubt. Reading 70,000 shapes would take long.
        if sizes in stored and not (scheme.block and scheme.block[1] % 8 == 0):
            if stored[sizes].shape != (2,):
                raise _malformed(sizes, stored[sizes], "two sizes")
            columns = min(columns, int(stored[sizes].read(Box.whole((2,)))[1]))
        tensor = _scaled(source, (words.shape[0], columns), codes, stored[scales], scheme)
        yield name, (source, scales, *([sizes] if sizes in stored else [])), tensor


def _beside(stored: Mapping[str, Stored], source: str, *names: str) -> str:
    for name in names:
        if name in stored:
            return name
    raise DamagedCheckpointError(f"{stored[source].file.parent} lacks {names[0]}, the scales of {source}.")


def _malformed(name: str, tensor: Stored, expected: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{tensor.file}: {name} is {tensor.dtype} {list(tensor.shape)}, not {expected}.")


def _words(box: Box, size: int) -> tuple[Box, slice]:
    """Return the box of the words of `size` columns that `box` touches, and where its columns lie in them."""
    axis, (first, skipped) = len(box.size) - 1, divmod(box.offset[-1], size)
    stop = math.ceil(box.along(axis).stop / size)
    return box.narrow(axis, range(first, stop)), slice(skipped, skipped + box.size[-1])


def _scaled(name: str, shape: Shape, codes: Callable[[Box], Tensor], scales: Stored, scheme: Scheme) -> Stored:
    """Return [..., rows, columns]: the `codes` of each box, times the scales of their blocks."""
    if len(shape) < 2 or not math.prod(shape):
        raise DamagedCheckpointError(f"{scales.file.parent}: {name} has scales, but is no matrix.")
    matrices, one_scale = shape[:-2], math.prod(scales.shape) == math.prod(shape[:-2])
    height, width = scheme.block or (shape[-2] if one_scale else 1, shape[-1])
    grid = (*matrices, math.ceil(shape[-2] / height), math.ceil(shape[-1] / width))
    # Writers differ in the dimensions of size 1 that they keep.
    if [size for size in scales.shape if size != 1] != [size for size in grid if size != 1]:
        raise _malformed(f"the tensor of scales for {name}", scales, f"{list(grid)}, as quantization_config implies")

    def scales_of(blocks: Box) -> Tensor:
        if scales.shape == grid:
            found = scales.read(blocks)
        else:
            found = scales.read(Box.whole(scales.shape)).view(grid)[blocks.within(Box.whole(grid))]
        return (found.view(torch.float8_e8m0fnu) if found.dtype == torch.uint8 else found).float()

    def copy_to(box: Box, out: Tensor) -> None:
        for part in _strips(box):
            rows = part.along(len(matrices))
            blocks, place = _words(part, width)
            blocks = blocks.narrow(len(matrices), range(rows.start // height, math.ceil(rows.stop / height)))
            factors = scales_of(blocks).repeat_interleave(width, -1)[..., place]
            factors = factors[..., torch.arange(rows.start, rows.stop) // height - rows.start // height, :]
            out[part.within(box)].copy_(factors.mul_(codes(part).float()).to(scheme.dtype))

    return Stored(scales.file, shape, scheme.dtype, copy_to)


def _strips(box: Box) -> Iterator[Box]:
    """Cut a box into runs of one matrix's rows, so that their float32 values need little memory."""
    *matrices, rows = (box.along(axis) for axis in range(len(box.size) - 1))
    step = max(1, _VALUES_AT_ONCE // max(1, box.size[-1]))
    for *matrix, start in itertools.product(*matrices, rows[::step] if box.numel else ()):
        size = (*(1 for _ in matrix), min(step, rows.stop - start), box.size[-1])
        yield Box((*matrix, start, box.offset[-1]), size)


def _transposed(tensor: Stored) -> Stored:
    def copy_to(box: Box, out: Tensor) -> None:
        tensor.copy_to(Box(swap_last(box.offset), swap_last(box.size)), out.mT)

    return replace(tensor, shape=swap_last(tensor.shape), copy_to=copy_to)
