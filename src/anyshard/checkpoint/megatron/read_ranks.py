"""Checkpoints with a file per rank: Megatron-LM's legacy format, Megatron-Core's `torch`, and epfLLM's."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from anyshard.checkpoint.megatron import arguments
from anyshard.checkpoint.megatron.archive import Archive, StoredTensor, damaged, reading
from anyshard.checkpoint.megatron.model import StoredModel, UnreadableStateError
from anyshard.checkpoint.megatron.names import count_layers, flatten
from anyshard.checkpoint.megatron.optimizer import (
    RankParameter,
    count_steps,
    inner_state,
    read_flat_buffers,
    read_groups,
)
from anyshard.checkpoint.stored import Checkpoint
from anyshard.errors import DamagedCheckpointError
from anyshard.store.paths import AnyPath, entries_in

MODEL_FILE = "model_optim_rng.pt"
DISTRIBUTED_OPTIMIZER_FILE = "distrib_optim.pt"
_MODEL_FILE_OF_2022 = "model_rng.pt"
_SAME_IN_EVERY_FILE = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "num_layers", "seed")
_EMBEDDINGS = ("language_model.embedding.word_embeddings.weight", "embedding.word_embeddings.weight")


def rank_folder(tp_rank: int, pp_rank: int, pp: int) -> str:
    return f"mp_rank_{tp_rank:02d}" + (f"_{pp_rank:03d}" if pp > 1 else "")


def find_rank_file(folder: AnyPath) -> AnyPath | None:
    found = (path for name in (MODEL_FILE, _MODEL_FILE_OF_2022) for path in entries_in(folder, f"mp_rank_*/{name}"))
    return next(found, None)


def check_same_save(path: AnyPath, saved: Any, first_path: AnyPath, first: Any) -> None:
    """Refuse files that were not written together."""
    with reading(path):
        ours, theirs = (
            arguments.read_args(file, at)[0] | {"iteration": _iteration(file)}
            for file, at in ((saved, path), (first, first_path))
        )
    for name in ("iteration", *_SAME_IN_EVERY_FILE):
        if ours.get(name) != theirs.get(name):
            raise DamagedCheckpointError(
                f"{path} has {name} {ours.get(name)!s:.40}, but {first_path} has {theirs.get(name)!s:.40}. "
                "The files come from different saves; put back the one that does not belong."
            )


def _iteration(saved: Mapping[str, Any]) -> int | str:
    value = saved.get("iteration", 0)
    return value if isinstance(value, str) else int(value)


def shapes_of(*models: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {key: value.shape for model in models for key, value in model.items() if isinstance(value, StoredTensor)}


def open_ranks(folder: AnyPath) -> Checkpoint:
    some_path = find_rank_file(folder)
    if some_path is None:
        raise damaged(folder, f"it has no mp_rank_*/{MODEL_FILE}")
    some = Archive(some_path).load()
    with reading(some_path):
        args = arguments.read_args(some, some_path)[0]
        arguments.check_supported(args, some_path)
        tp, pp = arguments.parallel_sizes(args)
    paths, files, chunks = {}, {}, {}
    for rank in ((t, p) for p in range(pp) for t in range(tp)):
        path = paths[rank] = folder / rank_folder(*rank, pp) / some_path.name
        files[rank] = some if path == some_path else Archive(path).load()
        check_same_save(path, files[rank], some_path, some)
        with reading(path):
            chunks[rank] = _chunks(files[rank])
            if len(chunks[rank]) != len(chunks[0, 0]):
                raise damaged(path, f"it has another number of virtual stages than {paths[0, 0]}")
    with reading(paths[0, 0]):
        shapes = shapes_of(chunks[0, 0][0], chunks[0, pp - 1][-1])
        core = _EMBEDDINGS[1] in shapes
        model = StoredModel(paths[0, 0], files[0, 0], core, shapes, shapes[_EMBEDDINGS[core]][0] * tp)
    split = [count_layers(chunks[0, p][c]) for c in range(len(chunks[0, 0])) for p in range(pp)]
    if sum(split) != model.architecture.num_layers:
        raise damaged(folder, f"its stages have {split} layers, but its arguments say {model.architecture.num_layers}")
    for (t, p), path in paths.items():
        with reading(path):
            starts = [sum(split[: c * pp + p]) for c in range(len(chunks[t, p]))]
            held = [_add_weights(model, chunk, start, t, path) for chunk, start in zip(chunks[t, p], starts)]
            model.read_optimizer(partial(_add_optimizer, model, files[t, p], held, p, path))
    name = "megatron-core" if core else "epfllm" if model.dialect == "epfllm" else "megatron-legacy"
    with reading(paths[0, 0]):
        return model.checkpoint(name, folder, split)


def _chunks(saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "model0" not in saved:
        return [flatten(saved["model"])]
    return [flatten(saved[f"model{index}"]) for index in range(64) if f"model{index}" in saved]


def _add_weights(
    model: StoredModel, chunk: Mapping[str, Any], first_layer: int, tp_rank: int, path: AnyPath
) -> list[RankParameter]:
    parameters = [model.parse(key, path, first_layer) for key in chunk]
    for parameter, (key, tensor) in zip(parameters, chunk.items()):
        model.add_weight(parameter, tp_rank, key, tensor, path)
    return [RankParameter(each, model.sharding.shard(each, tp_rank)) for each in model.naming.registered(parameters)]


def _add_optimizer(
    model: StoredModel, saved: Any, held: list[list[RankParameter]], pp_rank: int, path: AnyPath
) -> None:
    if path.name == _MODEL_FILE_OF_2022:
        if any(path.parent.parent.glob("mp_rank_*/optim.pt")):
            raise UnreadableStateError("its optim.pt files are shards of the distributed optimizer of 2022")
    elif saved.get("optimizer") is None:
        return
    elif model.args.get("use_distributed_optimizer"):
        inner, flat_path = inner_state(saved["optimizer"]), path.with_name(DISTRIBUTED_OPTIMIZER_FILE)
        if not flat_path.exists():
            raise UnreadableStateError(f"{flat_path} is missing")
        with reading(flat_path):
            read_flat_buffers(model, Archive(flat_path).load(), held, pp_rank)
        model.steps = count_steps(inner)
    else:
        read_groups(model, saved["optimizer"], [member for chunk in held for member in chunk])
