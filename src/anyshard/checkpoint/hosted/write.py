"""The tensors and the config.json that `from_pretrained` loads as a hosted model."""

import inspect
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyshard.checkpoint.hosted.conversions import saved
from anyshard.checkpoint.hosted.frame import current, frame_of
from anyshard.checkpoint.hosted.identify import OF_THE_FILES, Json, wrapper_module
from anyshard.checkpoint.hosted.lazy import Lazy
from anyshard.checkpoint.hosted.read import SCORE
from anyshard.checkpoint.huggingface.carrying import warn_of_loss
from anyshard.checkpoint.huggingface.wrapper import TEXT_CONFIG
from anyshard.checkpoint.stored import CARRIED, Checkpoint
from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.model.hosted.anatomy import EMBEDDING, anatomy_of
from anyshard.model.hosted.classes import build_on_meta, config_of, model_class
from anyshard.model.tensors import model_tensors


def check_hosted_exportable(a: Architecture) -> None:
    if a.score_head == "mlp":
        raise InputError("transformers has no class for --score-head mlp; use linear, or keep it in anyshard's format.")
    hosted, specs = current(a), model_tensors(a)
    for name, weight in anatomy_of(hosted).weights.items():
        if name in specs and specs[name].shape != weight.shape:
            raise InputError(
                f"with {a.vocab_size} ids, {anatomy_of(hosted).class_name} needs a {name} of {list(weight.shape)}, "
                f"not {list(specs[name].shape)}; keep the size of the model's vocabulary."
            )


def hosted_export(
    source: Checkpoint, original: Json, special_ids: Json, dtype: torch.dtype | None
) -> tuple[dict[str, Lazy], Json]:
    """Return the tensors by their stored names, and the config. original: the config that the model came with."""
    a = source.transformer
    check_hosted_exportable(a)
    hosted = current(a)
    precision = dict.fromkeys(("dtype", "torch_dtype"), str(dtype or source.dtype(EMBEDDING)).removeprefix("torch."))
    config = {**hosted.config, **_task(a, hosted), **special_ids, **precision}
    carried = {name.removeprefix(CARRIED): _lazy(source, name, None) for name in source.carried_names}
    whole = _around(original, config) if TEXT_CONFIG in original and not hosted.remote_code else {}
    wrapper = wrapper_module(whole)
    frame = frame_of(hosted, wrapper or build_on_meta(hosted), wraps=wrapper is not None)
    has_towers = len(frame.module.state_dict()) > sum(map(len, frame.keys.values()))
    if wrapper is not None and (not a.lm_head or (has_towers and not carried)):
        warn_of_loss(source, f"this model is exported as a plain {hosted.model_type}")
        wrapper, carried, frame = None, {}, frame_of(hosted, build_on_meta(hosted), wraps=False)
    state = {
        keys[0]: _lazy(source, name, _precision(frame.module, hosted, name, dtype))
        for name, keys in frame.keys.items()
        if name in source.pieces
    }
    tensors = saved(frame.module, state, carried)
    if a.score_head:
        tensors[SCORE] = _lazy(source, SCORE, dtype)
    return carried | tensors, config if wrapper is None else whole


def code_files(hosted: Hosted) -> dict[str, bytes]:
    """Return the Python files that define a class which transformers does not have."""
    from transformers.dynamic_module_utils import get_relative_import_files

    if not hosted.remote_code:
        return {}
    own = [inspect.getfile(kind) for kind in (model_class(hosted), type(config_of(hosted)))]
    own = [file for file in own if "transformers_modules" in Path(file).parts]
    files = [Path(file) for first in own for file in (first, *get_relative_import_files(first))]
    return {file.name: file.read_bytes() for file in files}


def _lazy(source: Checkpoint, name: str, dtype: torch.dtype | None) -> Lazy:
    narrows = dtype == torch.float16 and source.dtype(name) != dtype

    def copy_to(box: Box, out: Tensor) -> None:
        source.read_into(name, box, out)
        if narrows and out.isinf().any():
            raise InputError(f"{name} has values beyond the range of float16; export in bfloat16 or float32.")

    return Lazy(source.shape(name), dtype or source.dtype(name), copy_to)


def _precision(module: Any, hosted: Hosted, name: str, wanted: torch.dtype | None) -> torch.dtype | None:
    """Buffers such as an expert bias, and what the class insists on, stay in float32."""
    weight = anatomy_of(hosted).weights[name]
    exact = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    if not weight.dtype.is_floating_point:
        return weight.dtype
    if wanted and (weight.role == "buffer" or any(part in weight.paths[0] for part in exact)):
        return torch.float32
    return wanted


def _task(a: Architecture, hosted: Hosted) -> Json:
    """Return the keys that name the class and its labels."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    name = anatomy_of(hosted).class_name
    if not a.score_head:
        return {"architectures": [name]}
    found = None if hosted.remote_code else MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(hosted.model_type)
    if not found:
        logging.getLogger(__name__).warning(
            f"warning: transformers has no class for a {hosted.model_type} reward model; only anyshard loads this one."
        )
    name = found or name.removesuffix("ForCausalLM") + "ForSequenceClassification"
    return {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def _around(original: Mapping[str, Any], text: Json) -> Json:
    """Return the wrapper's config around that of the exported text model."""
    outer = {key: value for key, value in original.items() if key not in (*OF_THE_FILES, "auto_map")}
    shared = [key for key in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id") if key in original]
    outer |= {key: text[key] for key in (*shared, "tie_word_embeddings", "dtype", "torch_dtype") if key in text}
    return outer | {TEXT_CONFIG: {key: value for key, value in text.items() if key != "architectures"}}
