"""Writing any checkpoint as a folder that transformers loads."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anyshard.checkpoint.destination import new_folder
from anyshard.checkpoint.hosted.lazy import Assembled, Lazy
from anyshard.checkpoint.hosted.write import check_hosted_exportable, code_files, hosted_export
from anyshard.checkpoint.huggingface.carrying import carrying, text_prefix
from anyshard.checkpoint.huggingface.choice import caveats, choose_family
from anyshard.checkpoint.huggingface.depths import copy_views, depth_config, depth_views, why_not_held
from anyshard.checkpoint.huggingface.experts import indexed_by_expert, slabs
from anyshard.checkpoint.huggingface.families import FAMILIES
from anyshard.checkpoint.huggingface.family import Family, Json
from anyshard.checkpoint.huggingface.files import CONFIG, INDEX_SUFFIX, SAFETENSORS
from anyshard.checkpoint.huggingface.heads import write_heads
from anyshard.checkpoint.huggingface.rope import ROPE_KEYS, with_mrope
from anyshard.checkpoint.huggingface.wrapper import text_config
from anyshard.checkpoint.lora import merged
from anyshard.checkpoint.stored import Checkpoint
from anyshard.checkpoint.tensorfile import TensorFileWriter
from anyshard.checkpoint.views import View
from anyshard.config.architecture import Architecture
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box, Shape
from anyshard.model.tensors import EMBEDDING, model_tensors
from anyshard.store.paths import AnyPath, lies_in

MAX_SHARD_BYTES = 5_000_000_000
_SLAB_ELEMENTS = 1 << 22
_STALE_KEYS = (
    "auto_map",
    "quantization_config",
    "_name_or_path",
    "transformers_version",
    "num_labels",
    "_num_labels",
    *ROPE_KEYS,
)


@dataclass(frozen=True)
class _ShiftedGain(View):
    """Only one of the model and the family stores this gain minus one."""

    added: int


def check_exportable(architecture: Architecture) -> None:
    """Raise InputError, naming the setting, if no family of transformers computes this model."""
    if architecture.hosted:
        check_hosted_exportable(replace(architecture, lora=None))
    else:
        choose_family(replace(architecture, lora=None))


def lost_depths(architecture: Architecture) -> str | None:
    """Return a warning if the export has no place for the model's extra prediction depths."""
    reason = why_not_held(choose_family(replace(architecture, lora=None))[0], architecture)
    return reason and f"{reason}, so the export leaves the prediction depths out; checkpoints keep them."


def huggingface_views(architecture: Architecture) -> dict[str, View]:
    """Return the tensors of the export by their Hugging Face names. `export_tensor` builds one."""
    family, exported = choose_family(architecture)
    exported = replace(exported, prediction_depths=architecture.prediction_depths)
    present, wanted, views = model_tensors(architecture), model_tensors(exported), {}
    stored = family.views(exported) | depth_views(family, exported)
    for name, view in (stored | copy_views(family, exported, exported.prediction_depths)).items():
        parts = tuple(part for part in view.parts if part.name in present)
        views[name] = replace(view, parts=parts)
        if parts and (ours := present[parts[0].name]).role == "gain" and ours.init != wanted[ours.name].init:
            views[name] = _ShiftedGain(view.shape, parts, 1 if ours.init == "zeros" else -1)
    return views


def wrapper_prefix(source: Checkpoint) -> str | None:
    """Return `text_prefix` for an export in the family that the model came from."""
    family = FAMILIES.get(source.transformer.family or "") if source.carried_names else None
    return text_prefix(source, family, json_asset(source, CONFIG)) if family else None


def export_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """An expert bias stays in float32: its values lie closer together than 16 bits can tell."""
    return torch.float32 if name.endswith("e_score_correction_bias") else dtype


def export_tensor(source: Checkpoint, view: View, dtype: torch.dtype) -> Tensor:
    """Return one tensor of the export, [*view.shape]."""
    name = view.parts[0].name if view.parts else ""
    if isinstance(view, _ShiftedGain):
        return view.assemble(source, torch.float32).add_(view.added).to(dtype)
    tensor = view.assemble(source, dtype)
    if dtype == torch.float16 and name and source.dtype(name) != dtype and tensor.isinf().any():
        raise InputError(f"{name} has values beyond the range of float16; export in bfloat16 or float32.")
    return tensor


def write_huggingface(
    source: Checkpoint,
    destination: AnyPath,
    dtype: torch.dtype | None = None,
    progress: Callable[[int], None] | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """Write tensor by tensor, calling `progress` with the size of each. Without `dtype`, each keeps its own."""
    tensors, config = exported(source, dtype)
    sizes = {name: tensor.numel() * tensor.dtype.itemsize for name, tensor in tensors.items()}
    shards, hosted = _shards(sizes, max_shard_bytes), source.transformer.hosted
    with new_folder(destination) as folder:
        write_assets(folder, replace(source, assets={**source.assets, **code_files(hosted)}) if hosted else source)
        for shard, names in shards.items():
            declared = {name: (tuple(tensors[name].shape), tensors[name].dtype) for name in names}
            with TensorFileWriter(folder / shard, declared) as file:
                for name in file.entries:
                    file.write_slabs(name, map(tensors[name].read, _slabs(declared[name][0])))
                    if progress:
                        progress(sizes[name])
        if len(shards) > 1:
            places = {name: shard for shard, names in shards.items() for name in names}
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
            write_json(folder / (SAFETENSORS + INDEX_SUFFIX), index)
        write_json(folder / CONFIG, config)


def exported(source: Checkpoint, dtype: torch.dtype | None) -> tuple[dict[str, Lazy], Json]:
    """Return the tensors of the export by their stored names, and its config.json. Nothing is read."""
    source = merged(indexed_by_expert(source))
    architecture, original = source.architecture, json_asset(source, CONFIG)
    if architecture is None:
        raise InputError(f"{source.path} holds a model that is not anyshard's transformer, so it has no family.")
    if missing := [name for name in model_tensors(architecture) if name not in source.pieces]:
        raise DamagedCheckpointError(f"{source.path} has no weights to export for {missing[0]}.")
    if architecture.hosted:
        return hosted_export(source, original, _hosted_ids(source, original), dtype)
    family, stated = choose_family(architecture)
    for caveat in caveats(family, architecture, stated):
        logging.getLogger(__name__).warning(f"warning: {caveat}")
    if warning := lost_depths(architecture):
        logging.getLogger(__name__).warning(f"warning: {warning}")
    beside = carrying(source, family, original)
    tensors = {
        beside.name(name): _lazy(source, view, _dtype(source, name, view, dtype))
        for name, view in huggingface_views(architecture).items()
    }
    for name, view in beside.views.items():
        tensors.setdefault(beside.name(name), _lazy(source, view, source.dtype(view.parts[0].name)))
    config = _config(family, stated, source, dtype or source.dtype(EMBEDDING))
    if beside.wrapper:
        outer = {key: value for key, value in original.items() if key not in _STALE_KEYS}
        config = beside.wrapper.outer_config(outer, config, stated)
    return tensors, config


def _lazy(source: Checkpoint, view: View, dtype: torch.dtype) -> Lazy:
    parts, whole = slabs(view), Box.whole(view.shape)

    def read(box: Box) -> Tensor:
        if len(parts) == 1:
            return export_tensor(source, view, dtype)[box.within(whole)]
        inside = box.narrow(0, range(1)).within(whole)
        experts = [export_tensor(source, parts[index], dtype)[inside] for index in box.along(0)]
        return torch.cat(experts) if len(experts) > 1 else experts[0]

    return Assembled.of(view.shape, dtype, read)


def _slabs(shape: Shape) -> list[Box]:
    """A stack of large matrices, such as a layer's experts, is written one by one."""
    whole = Box.whole(shape)
    if len(shape) < 3 or whole.numel < _SLAB_ELEMENTS:
        return [whole]
    return [whole.narrow(0, range(index, index + 1)) for index in range(shape[0])]


def _dtype(source: Checkpoint, name: str, view: View, wanted: torch.dtype | None) -> torch.dtype:
    if view.parts and not wanted:
        return source.dtype(view.parts[0].name)
    return export_dtype(name, wanted or source.dtype(EMBEDDING))


def _shards(sizes: Mapping[str, int], limit: int) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not groups or filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {SAFETENSORS: groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": names for number, names in enumerate(groups, 1)}


def _config(family: Family, architecture: Architecture, source: Checkpoint, dtype: torch.dtype) -> Json:
    original = text_config(json_asset(source, CONFIG))
    kept = original if original.get("model_type") == family.model_type else {}
    return {
        **{key: value for key, value in kept.items() if key not in (*_STALE_KEYS, *family.aliases)},
        **_special_ids(source, original, architecture.vocab_size),
        **with_mrope(family.write_config(architecture), kept),
        **depth_config(family, source.transformer, kept),
        **write_heads(family, architecture, original),
        **dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch.")),
    }


def exported_pad_id(source: Checkpoint) -> int | None:
    return _special_ids(source, text_config(json_asset(source, CONFIG)), source.transformer.vocab_size)["pad_token_id"]


def _hosted_ids(source: Checkpoint, original: Json) -> Json:
    """Return the end token, which a run may have changed. A class may compute with the other ids, so they stay."""
    end = original.get("eos_token_id")
    return {} if end is None else {"eos_token_id": end}


def _special_ids(source: Checkpoint, original: Json, vocab_size: int) -> Json:
    """Name every special id, if only as null: a missing key would stand for the id in the family's own tokenizer."""
    tokenizer, generation = json_asset(source, "tokenizer_config.json"), json_asset(source, "generation_config.json")
    added = {token["content"]: token["id"] for token in json_asset(source, "tokenizer.json").get("added_tokens", ())}
    ids = {}
    for token in ("bos_token", "eos_token", "pad_token"):
        key, text = token + "_id", tokenizer.get(token)
        from_tokenizer = added.get(text.get("content") if isinstance(text, dict) else text)
        value = original.get(key, generation.get(key, from_tokenizer))
        ids[key] = None if isinstance(value, int) and value >= vocab_size else value
    return ids


def json_asset(source: Checkpoint, name: str) -> Json:
    try:
        return dict(json.loads(source.assets.get(name, b"{}")))
    except (ValueError, TypeError):
        raise DamagedCheckpointError(f"the {name} of {source.path} is not a JSON object.") from None


def write_assets(folder: AnyPath, source: Checkpoint) -> None:
    """Write all but the model's config."""
    for name, content in source.assets.items():
        if (path := (folder / name).resolve()) == folder / CONFIG:
            continue
        if not lies_in(path.parent, folder):
            raise DamagedCheckpointError(f"{source.path} lists a file {name!r}, which lies outside its folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def write_json(path: AnyPath, values: Json) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
