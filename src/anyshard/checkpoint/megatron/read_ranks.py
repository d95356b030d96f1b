"""Checkpoints with a file per rank: Megatron-LM's legacy format, Megatron-Core's `torch`, and epfLLM's."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from anyshard.checkpoint.megatron import arguments
from anyshard.checkpoint.megatron.archive import Archive, StoredTensor, damaged, reading
from anyshard.checkpoint.megatron.layer_names import LATENT_DOWN
from anyshard.checkpoint.megatron.model import StoredModel, UnreadableStateError
from anyshard.checkpoint.megatron.names import count_layers, flatten
from anyshard.checkpoint.megatron.optimizer import (
    RankParameter,
    count_steps,
    read_flat_buffers,
    read_groups,
)
from anyshard.checkpoint.megatron.variants import expert_parallel_sizes
from anyshard.checkpoint.stored import Checkpoint
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.store.paths import AnyPath, entries_in

MODEL_FILE = "model_optim_rng.pt"
DISTRIBUTED_OPTIMIZER_FILE = "distrib_optim.pt"
_MODEL_FILE_OF_2022 = "model_rng.pt"
_SAME_IN_EVERY_FILE = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "num_layers", "seed"),
    *("expert_model_parallel_size", "expert_tensor_parallel_size"),
)
_FIRST = (0, 0, 0)
_EMBEDDINGS = ("language_model.embedding.word_embeddings.weight", "embedding.word_embeddings.weight")


def rank_folder(tp_rank: int, pp_rank: int, pp: int, ep_rank: int = 0, ep: int = 1) -> str:
    return f"mp_rank_{tp_rank:02d}" + (f"_{pp_rank:03d}" if pp > 1 else "") + (f"_{ep_rank:03d}" if ep > 1 else "")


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
        (tp, pp), (ep, etp) = arguments.parallel_sizes(args), expert_parallel_sizes(args)
    if tp % etp:
        raise InputError(
            f"{folder} has expert_tensor_parallel_size {etp} with {tp} tensor-parallel ranks, so several ranks wrote "
            "different experts to one file; save it from Megatron again with --ckpt-format torch_dist."
        )
    # Only the pairs of a tensor rank and an expert rank that some process has are there.
    pairs = dict.fromkeys((rank % tp, rank // etp % ep) for rank in range(math.lcm(tp, etp * ep) if ep > 1 else tp))
    paths, files, chunks = {}, {}, {}
    for p in range(pp):
        for number, (t, e) in enumerate(pairs):
            path = folder / rank_folder(t, p, pp, e, ep) / some_path.name
            if number >= max(tp, etp * ep) and not path.exists():
                continue  # It would only repeat others.
            rank = t, p, e
            paths[rank], files[rank] = path, some if path == some_path else Archive(path).load()
            check_same_save(path, files[rank], some_path, some)
            with reading(path):
                chunks[rank] = _chunks(files[rank])
                if len(chunks[rank]) != len(chunks[_FIRST]):
                    raise damaged(path, f"it has another number of virtual stages than {paths[_FIRST]}")
    with reading(paths[_FIRST]):
        shapes = shapes_of(chunks[_FIRST][0], chunks[0, pp - 1, 0][-1])
        core = _EMBEDDINGS[1] in shapes
        model = StoredModel(paths[_FIRST], files[_FIRST], core, shapes, shapes[_EMBEDDINGS[core]][0] * tp)
        _settle_latents(model, shapes_of(*(chunk for p in range(pp) for chunk in chunks[0, p, 0])))
    split = [count_layers(chunks[0, p, 0][c]) for c in range(len(chunks[_FIRST])) for p in range(pp)]
    if sum(split) != model.architecture.num_layers:
        raise damaged(folder, f"its stages have {split} layers, but its arguments say {model.architecture.num_layers}")
    for (t, p, e), path in paths.items():
        with reading(path):
            starts = [sum(split[: c * pp + p]) for c in range(len(chunks[t, p, e]))]
            held = [_add_weights(model, chunk, start, t, e, path) for chunk, start in zip(chunks[t, p, e], starts)]
            model.read_optimizer(partial(_add_optimizer, model, files[t, p, e], held, p, path))
    name = "megatron-core" if core else "epfllm" if model.dialect == "epfllm" else "megatron-legacy"
    with reading(paths[_FIRST]):
        return model.checkpoint(name, folder, split)


def _settle_latents(model: StoredModel, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Only their size tells whether latent attention's down projections are split."""
    if latent := model.architecture.latent:
        rows = {shape[0] for key, shape in shapes.items() if key.endswith(LATENT_DOWN)}
        whole = latent.key_value_rank + latent.rotated_dim in rows
        model.sharding = dataclasses.replace(model.sharding, whole_latents=whole)


def _chunks(saved: Mapping[str, Any]) -> list[dict[str, Any]]:
    if "model0" not in saved:
        return [flatten(saved["model"])]
    return [flatten(saved[f"model{index}"]) for index in range(64) if f"model{index}" in saved]


def _add_weights(
    model: StoredModel, chunk: Mapping[str, Any], first_layer: int, tp_rank: int, ep_rank: int, path: AnyPath
) -> list[RankParameter]:
    parameters = [model.parse(key, path, first_layer, ep_rank) for key in chunk]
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
        steps, flat_path = count_steps(saved["optimizer"]), path.with_name(DISTRIBUTED_OPTIMIZER_FILE)
        if not flat_path.exists():
            raise UnreadableStateError(f"{flat_path} is missing")
        with reading(flat_path):
            read_flat_buffers(model, Archive(flat_path).load(), held, pp_rank)
        model.steps = steps
    else:
        read_groups(model, saved["optimizer"], [member for chunk in held for member in chunk])
