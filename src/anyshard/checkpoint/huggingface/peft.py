"""Writing LoRA adapters as a folder that PEFT loads."""

import dataclasses
import logging
import re
from typing import cast

import torch
from torch import Tensor

from anyshard.checkpoint.destination import new_folder
from anyshard.checkpoint.huggingface.carrying import usable_wrapper
from anyshard.checkpoint.huggingface.choice import choose_family
from anyshard.checkpoint.huggingface.experts import DOWN, GATE_UP, AllExperts, Fused, OneExpert
from anyshard.checkpoint.huggingface.family import Json, Rows
from anyshard.checkpoint.huggingface.files import CONFIG
from anyshard.checkpoint.huggingface.wrapper import NEW, wrapped_name
from anyshard.checkpoint.huggingface.write import export_tensor, huggingface_views, json_asset, write_assets, write_json
from anyshard.checkpoint.lora import merged
from anyshard.checkpoint.stored import Checkpoint
from anyshard.checkpoint.tensorfile import TensorFileWriter
from anyshard.checkpoint.views import View
from anyshard.config.architecture import Architecture
from anyshard.errors import InputError
from anyshard.model.tensors import model_tensors
from anyshard.model.token_rows import rows_name
from anyshard.store.paths import AnyPath

_PREFIX = "base_model.model."


def check_peft_exportable(architecture: Architecture | None) -> None:
    if architecture is None or architecture.lora is None:
        raise InputError("PEFT's format holds LoRA adapters, and this model has none; export it whole, as hf.")
    choose_family(dataclasses.replace(architecture, lora=None))


def write_peft(source: Checkpoint, destination: AnyPath, dtype: torch.dtype | None = None) -> None:
    """Write the adapters, the trained heads, and an embedding that has new tokens."""
    check_peft_exportable(a := source.architecture)
    assert a is not None and a.lora is not None
    specs, dtype = model_tensors(a), dtype or torch.float32
    tensors, parameters = _expert_adapters(source)
    ranks: dict[str, int] = {}
    heads, transposed = set(), False
    for name, view in huggingface_views(dataclasses.replace(a.trunk, lora=None)).items():
        module, parts = name.rpartition(".")[0], cast(tuple[Rows, ...], view.parts)
        if view.parts and isinstance(view.parts[0], OneExpert | AllExperts):
            continue
        if pair := _adapter(source, view):
            tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = pair
            # What follows the layer's number, since GPT-2 has two modules called c_proj.
            ranks[module.split(f".{parts[0].name.split('.')[1]}.", 1)[1]] = len(pair[0])
            transposed |= parts[0].transposed
        elif parts and specs[parts[0].name].trainable:
            tensors[name] = export_tensor(source, view, dtype)
            heads.add(module)
        elif parts and (
            rows_name(parts[0].name) in specs or (source.base and parts[0].name not in source.base.tensors)
        ):
            tensors[name] = export_tensor(merged(source), view, dtype)
    config = _config(source, ranks, parameters, sorted(heads), transposed)
    family, _ = choose_family(dataclasses.replace(a, lora=None))
    if usable_wrapper(a, family, json_asset(source, CONFIG)):
        tensors = {wrapped_name(family, name, NEW): tensor for name, tensor in tensors.items()}
        # The vision tower has modules of the same names.
        config["exclude_modules"] = f"(?!{re.escape(NEW)}).*"
    with new_folder(destination) as folder:
        write_assets(folder, source)
        declared = {_PREFIX + name: (tuple(tensor.shape), dtype) for name, tensor in tensors.items()}
        with TensorFileWriter(folder / "adapter_model.safetensors", declared) as file:
            for name, tensor in tensors.items():
                file.write(_PREFIX + name, tensor.to(dtype))
        write_json(folder / "adapter_config.json", config)


def _adapter(source: Checkpoint, view: View) -> tuple[Tensor, Tensor] | None:
    """Return A: [rank, in] and B: [out, rank] of a stored matrix. Those of fused projections add up their ranks."""
    parts = [
        (part.name.removesuffix(".weight"), part)
        for part in cast(tuple[Rows, ...], view.parts)
        if part.name.removesuffix(".weight") + ".lora_a" in source.pieces
    ]
    if not parts:
        return None
    modules = list(dict.fromkeys(module for module, _ in parts))
    down = torch.cat([source.read(f"{module}.lora_a", dtype=torch.float32) for module in modules])
    ups = {module: source.read(f"{module}.lora_b") for module in modules}
    up = torch.zeros(view.shape[parts[0][1].transposed], len(modules), len(down) // len(modules))
    for module, part in parts:
        rows = part.box.along(0)
        up[part.start : part.start + len(rows), modules.index(module)] = ups[module][rows.start : rows.stop]
    return down, up.flatten(1)


def _expert_adapters(source: Checkpoint) -> tuple[dict[str, Tensor], list[str]]:
    """Return the adapters of the routed experts, and the fused parameters of transformers that they go with.

    PEFT has one pair for all experts of a parameter: A is [experts x rank, in], and B is [out, rank x experts].
    """
    a = source.transformer
    if not a.experts:
        return {}, []
    family, _ = choose_family(dataclasses.replace(a, lora=None))
    form = [form for form in family.experts if isinstance(form, Fused)][-1]
    tensors, parameters = {}, set()
    for layer in (layer for layer in a.expert_layers if layer < a.num_layers):
        module = f"{family.base}{family.layer_prefix}.{layer}.{form.down.rpartition('.')[0]}"
        for parameter, projection in ((form.down, DOWN), (form.gate_up, GATE_UP)):
            if (name := f"layers.{layer}.{projection}") + ".lora_a" not in source.pieces:
                continue
            up = source.read(f"{name}.lora_b")
            up = up.transpose(1, 2) if form.interleaved and projection == GATE_UP else up
            tensors[f"{module}.lora_A.weight"] = source.read(f"{name}.lora_a").flatten(0, 1)
            tensors[f"{module}.lora_B.weight"] = up.flatten(1, -2).permute(1, 2, 0).flatten(1)
            parameters.add(parameter)
            # The wrapper of a module's later parameter goes around that of its earlier one.
            module += ".base_layer"
    return tensors, sorted(parameters)


def _config(
    source: Checkpoint, ranks: dict[str, int], parameters: list[str], heads: list[str], transposed: bool
) -> Json:
    a, base = source.architecture, source.base
    assert a is not None and a.lora is not None
    name, _, revision = (base.hub_name or "").partition("@") if base else ("", "", "")
    # vLLM sizes its buffers by r and reads no pattern, so r is the largest. The scale, alpha / rank, is one for all.
    largest = max(ranks.values(), default=a.lora.rank)
    others = {
        target: rank for target, rank in (ranks | dict.fromkeys(parameters, a.lora.rank)).items() if rank != largest
    }
    if parameters and a.lora.dropout:
        logging.getLogger(__name__).warning(
            "note: PEFT has no dropout for adapters on experts, so the export says lora_dropout 0. No logit changes."
        )
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if a.score_head or a.num_labels else "CAUSAL_LM" if a.causal else None,
        "base_model_name_or_path": name or (str(base.path) if base else None),
        "revision": revision or None,
        "r": largest,
        "lora_alpha": a.lora.alpha * largest / a.lora.rank,
        "lora_dropout": 0.0 if parameters else a.lora.dropout,
        "target_modules": sorted(ranks),
        **({"target_parameters": parameters} if parameters else {}),
        "rank_pattern": others,
        "alpha_pattern": {module: a.lora.alpha * rank / a.lora.rank for module, rank in others.items()},
        "modules_to_save": heads or None,
        "fan_in_fan_out": transposed,
        "bias": "none",
        "inference_mode": True,
    }
