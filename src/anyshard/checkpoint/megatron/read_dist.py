"""Megatron-Core's `torch_dist` checkpoints: whole tensors in chunks, the layers stacked on a first axis."""

import bisect
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from torch import Tensor

from anyshard.checkpoint.megatron.archive import Archive, reading
from anyshard.checkpoint.megatron.chunks import INDEX_FILE, Chunk, ChunkedTensor, Index, read_index
from anyshard.checkpoint.megatron.layer_names import LATENT_DOWN
from anyshard.checkpoint.megatron.model import MASTER, StoredModel, UnreadableStateError
from anyshard.checkpoint.megatron.names import STACKED, Parameter, is_parameter
from anyshard.checkpoint.megatron.optimizer import BufferRange, count_steps, data_groups, flat_states
from anyshard.checkpoint.megatron.run_state import chain_of
from anyshard.checkpoint.megatron.shards import Sharding
from anyshard.checkpoint.megatron.stages import depth_stage, layer_split
from anyshard.checkpoint.stored import Checkpoint
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box
from anyshard.store.paths import AnyPath

COMMON_FILE = "common.pt"
BACKEND_FILE = "metadata.json"
_COMMON_OBJECT = "common_state/shard_0_1"
_BUCKET_KEY = re.compile(r"(.*optimizer\.distributed\.dp_group_idx_\d+)\.gbuf_idx_(\d+)\..*\.bucket_idx_(\d+)\.(\w+)")
_STATE_KEY = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(\w+)\.(.*)")
_HALVES = ("_w", "_v")
"""With `singleton_local_shards`, the gate's and the other rows of a matrix have keys of their own, which end so."""
Buffers = dict[tuple[str, int, int, str], ChunkedTensor]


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
        whole = model.sharding.whole
        parameters = {
            key: model.parse(key[:-2] if key.endswith(_HALVES) else key, folder / INDEX_FILE) for key in weights
        }
        for key, tensor in weights.items():
            _add_tensor(model, whole, parameters[key], key, tensor, None)
        model.weights(folder)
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
    a, shape = model.architecture, list(whole.shard(parameter, 0).shape)
    sizes = {"layer": a.num_layers, "expert": a.experts.count if a.experts else 0}
    leading = {axis: size for axis, size in sizes.items() if getattr(parameter, axis) == STACKED}
    first_row, lead = 0, len(leading)
    if key.endswith(_HALVES):
        shape[0] //= 2
        first_row = shape[0] * _HALVES.index(key[-2:])
    if (found := list(tensor.unflattened_shape or tensor.shape)) != (expected := [*leading.values(), *shape]):
        raise ValueError(f"{key} has the shape {found}, but the arguments ask for {expected}")
    for chunk in tensor.chunks:
        for box, load in _boxes(tensor, chunk):
            inner = Box((first_row + box.offset[lead], *box.offset[lead + 1 :]), box.size[lead:])
            for position in product(*map(range, box.size[:lead])):
                numbers = {axis: start + at for axis, start, at in zip(leading, box.offset, position)}
                view = whole.shard(parameter._replace(**numbers), 0).view(inner)  # type: ignore[arg-type]
                model.add(parameter, view, partial(_load_at, load, position), chunk.dtype, state)


def _load_at(load: Callable[[], Tensor], position: tuple[int, ...]) -> Tensor:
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
    chain = chain_of(model.saved.get("optimizer") or {})
    for link, optimizer in enumerate(chain):
        prefix = f"chained_{link}." if len(chain) > 1 else ""
        for name in ("optimizer", "grad_scaler"):
            # Beside flat buffers, what is common to all ranks is stored once for each.
            if archive := index.objects.get(f"{prefix}optimizer.distributed.dp_group_idx_0.{name}/shard_0_1"):
                with reading(archive.path):
                    optimizer[name] = archive.load()[0]
    model.steps = count_steps(chain)
    buffers = {
        (match[1], int(match[2]), int(match[3]), match[4]): tensor
        for key, tensor in index.tensors.items()
        if (match := _BUCKET_KEY.fullmatch(key))
    }
    if buffers:
        # Transformer Engine's spec used to split latent attention's down projections too, as their chunks then show.
        downs = (tensor for key, tensor in index.tensors.items() if key.endswith(LATENT_DOWN))
        are_whole = all(tensor.chunks[0].box.size[-2] == tensor.shape[-2] for tensor in downs)
        _add_buffers(model, buffers, whole_latents=are_whole and model.naming.style == "transformer_engine")
        return
    states = {name: kind for kind, name in flat_states(model.states).items()} | {"fp32_param": MASTER}
    for key, tensor in index.tensors.items():
        if (match := _STATE_KEY.fullmatch(key)) and match[1] in states and match[2] in parameters:
            _add_tensor(model, whole, parameters[match[2]], key, tensor, states[match[1]])


def _add_buffers(model: StoredModel, buffers: Buffers, whole_latents: bool) -> None:
    """Add the flat buckets of `dp_reshardable`, whose order only the arguments can tell."""
    split, sharding = layer_split(model.args), dataclasses.replace(model.sharding, whole_latents=whole_latents)
    if not split or len(split) % model.pp or min(split) < 0 or sum(split) != model.architecture.num_layers:
        raise UnreadableStateError("its flat buffers follow a custom pipeline layout")
    for group in data_groups(model.naming, sharding, model.args, split, model.pp, depth_stage(model.args)):
        for number, buckets in enumerate(group.buffers):
            for position, bucket in enumerate(buckets):
                for kind, name in flat_states(model.states).items():
                    tensor = buffers.get((group.prefix, number, position, name))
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
