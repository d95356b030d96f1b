"""Megatron-Core's `torch_dist` checkpoints: whole tensors in chunks, the layers stacked on a first axis."""

import bisect
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from anyshard.checkpoint.megatron.archive import Archive, reading
from anyshard.checkpoint.megatron.arguments import layer_split
from anyshard.checkpoint.megatron.chunks import INDEX_FILE, Chunk, ChunkedTensor, Index, read_index
from anyshard.checkpoint.megatron.model import MASTER, StoredModel, UnreadableStateError
from anyshard.checkpoint.megatron.names import STACKED, Parameter, is_parameter
from anyshard.checkpoint.megatron.optimizer import (
    BufferRange,
    buckets_of,
    count_steps,
    flat_states,
    inner_state,
    rank_parameters,
)
from anyshard.checkpoint.megatron.shards import Sharding
from anyshard.checkpoint.stored import Checkpoint
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box
from anyshard.store.paths import AnyPath

COMMON_FILE = "common.pt"
BACKEND_FILE = "metadata.json"
_COMMON_OBJECT = "common_state/shard_0_1"
_BUCKET_KEY = re.compile(r"optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)")


def open_dist(folder: AnyPath) -> Checkpoint:
    _check_backend(folder / BACKEND_FILE)
    index, path = read_index(folder), folder / COMMON_FILE
    if _COMMON_OBJECT in index.objects:
        path = index.objects[_COMMON_OBJECT].path
    with reading(path):
        saved = index.objects[_COMMON_OBJECT].load()[0] if _COMMON_OBJECT in index.objects else Archive(path).load()
    with reading(folder / INDEX_FILE):
        weights = {key: t for key, t in index.tensors.items() if is_parameter(key) and "optimizer." not in key}
        vocab_size = weights["embedding.word_embeddings.weight"].shape[0]
    with reading(path):
        model = StoredModel(path, saved, True, {key: tensor.shape for key, tensor in weights.items()}, vocab_size)
        written = re.fullmatch(r"iter_(\d{1,18})", index.written_to)
        if written and not model.release and int(written[1]) != int(saved["iteration"]):
            raise DamagedCheckpointError(
                f"{path} has iteration {int(saved['iteration'])}, but {folder / INDEX_FILE} has {int(written[1])}. "
                "The files come from different saves; put back the one that does not belong."
            )
    with reading(folder / INDEX_FILE):
        whole = dataclasses.replace(model.sharding, tp=1)
        parameters = {key: model.parse(key, folder / INDEX_FILE) for key in weights}
        for key, tensor in weights.items():
            _add_tensor(model, whole, parameters[key], key, tensor, None)
        model.read_optimizer(partial(_add_optimizer, model, whole, index, parameters))
    with reading(path):
        return model.checkpoint("megatron-dist", folder)


def _check_backend(path: AnyPath) -> None:
    if path.exists():
        with reading(path), path.open("rb") as file:
            backend = json.loads(file.read(512))["sharded_backend"]
        if backend != "torch_dist":
            raise InputError(f"{path} names the backend {backend}; have Megatron convert it to torch_dist first.")


def _add_tensor(
    model: StoredModel, whole: Sharding, parameter: Parameter, key: str, tensor: ChunkedTensor, state: str | None
) -> None:
    stacked = parameter.layer == STACKED
    expected = (model.architecture.num_layers,) * stacked + whole.shard(parameter, 0).shape
    if (shape := tensor.unflattened_shape or tensor.shape) != expected:
        raise ValueError(f"{key} has the shape {list(shape)}, but the arguments ask for {list(expected)}")
    for chunk in tensor.chunks:
        for box, load in _boxes(tensor, chunk):
            if not stacked:
                model.add(parameter, whole.shard(parameter, 0).view(box), load, chunk.dtype, state)
            for position, layer in enumerate(box.along(0) if stacked else ()):
                view = whole.shard(Parameter(parameter.role, layer), 0).view(Box(box.offset[1:], box.size[1:]))
                model.add(parameter, view, partial(_load_layer, load, position), chunk.dtype, state)


def _load_layer(load: Callable[[], Tensor], position: int) -> Tensor:
    return load()[position]


def _boxes(tensor: ChunkedTensor, chunk: Chunk) -> Iterator[tuple[Box, Callable[[], Tensor]]]:
    if tensor.unflattened_shape is None:
        yield chunk.box, chunk.load
        return
    size = tuple(total // shards for total, shards in zip(tensor.unflattened_shape, tensor.shape[:-1], strict=True))
    shard, span = Box(tuple(i * n for i, n in zip(chunk.box.offset, size)), size), chunk.box.along(len(size))
    if chunk.box.numel != len(span) or tensor.shape[-1] != shard.numel:
        raise UnreadableStateError("one of its flattened chunks spans several shards")
    yield from _flat_boxes(shard, span.start, span.stop, chunk)


def _add_optimizer(model: StoredModel, whole: Sharding, index: Index, parameters: dict[str, Parameter]) -> None:
    if not any("optimizer." in key for key in (*index.tensors, *index.objects)):
        return
    optimizer = model.saved.get("optimizer") or {}
    if isinstance(optimizer, dict):
        for name in ("optimizer", "grad_scaler"):
            # Beside flat buffers, what is common to all ranks is stored once for each.
            if archive := index.objects.get(f"optimizer.distributed.dp_group_idx_0.{name}/shard_0_1"):
                with reading(archive.path):
                    optimizer[name] = archive.load()[0]
    model.steps = count_steps(inner_state(optimizer))
    buffers = {
        (*map(int, match.groups()[:3]), match[4]): tensor
        for key, tensor in index.tensors.items()
        if (match := _BUCKET_KEY.fullmatch(key))
    }
    if buffers:
        _add_buffers(model, buffers)
        return
    for name, state in (
        {name: kind for kind, name in flat_states(model.states).items()} | {"fp32_param": MASTER}
    ).items():
        for key, parameter in parameters.items():
            if tensor := index.tensors.get(state_key := f"optimizer.state.{name}.{key}"):
                _add_tensor(model, whole, parameter, state_key, tensor, state)


def _add_buffers(model: StoredModel, buffers: dict[tuple[Any, ...], ChunkedTensor]) -> None:
    """Add the flat buckets of `dp_reshardable`, whose order only the arguments can tell."""
    split = layer_split(model.args)
    if (
        model.args.get("pipeline_model_parallel_layout")
        or min(split) < 0
        or sum(split) != model.architecture.num_layers
    ):
        raise UnreadableStateError("its flat buffers follow a custom pipeline layout")
    for pp_rank in range(model.pp):
        for tp_rank in range(model.tp):
            chunks = rank_parameters(model.naming, model.sharding, split, model.pp, tp_rank, pp_rank)
            for chunk, buckets in enumerate(buckets_of(chunks, model.args, pp_rank)):
                for position, bucket in enumerate(buckets):
                    for kind, name in flat_states(model.states).items():
                        tensor = buffers.get((pp_rank * model.tp + tp_rank, chunk, position, name))
                        if tensor is None or tensor.shape != (bucket.numel,):
                            raise UnreadableStateError("its flat buffers do not fit the parameters")
                        _add_bucket(model, bucket, tensor, kind)


def _add_bucket(model: StoredModel, bucket: BufferRange, tensor: ChunkedTensor, kind: str) -> None:
    starts = [start for start, _ in bucket.members]
    for chunk in tensor.chunks:
        span = chunk.box.along(0)
        member = bisect.bisect_right(starts, span.start) - 1
        # Megatron starts a chunk at each parameter, which shows whether the order is the right one.
        if bisect.bisect_left(starts, span.stop) != member + 1:
            raise UnreadableStateError("its flat buffers have the parameters in an unknown order")
        start, (parameter, shard) = bucket.members[member]
        stop = min(span.stop - start, shard.numel)
        for box, load in _flat_boxes(Box.whole(shard.shape), span.start - start, stop, chunk):
            model.add(parameter, shard.view(box), load, chunk.dtype, kind)


def _flat_boxes(box: Box, start: int, stop: int, chunk: Chunk) -> Iterator[tuple[Box, Callable[[], Tensor]]]:
    """Cut elements `start` to `stop` of a box, with which a chunk begins, into boxes, each with its loader."""
    offset = 0
    for part in box.cut_flat(start, stop):

        def load(part: Box = part, offset: int = offset) -> Tensor:
            return chunk.load().reshape(-1)[offset : offset + part.numel].view(part.size)

        yield part, load
        offset += part.numel
