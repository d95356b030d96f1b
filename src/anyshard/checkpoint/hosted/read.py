"""The stored tensors of a class of `transformers`, as pieces of logical tensors."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch

from anyshard.checkpoint.hosted.conversions import loaded
from anyshard.checkpoint.hosted.frame import Frame, check_same_logits, frame_of
from anyshard.checkpoint.hosted.identify import Json, wrapper_module
from anyshard.checkpoint.hosted.initial import ClassValues
from anyshard.checkpoint.hosted.lazy import Lazy
from anyshard.checkpoint.huggingface.tensors import Stored
from anyshard.checkpoint.stored import CARRIED, Checkpoint, Piece
from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box
from anyshard.model.hosted.anatomy import EMBEDDING, HEAD, HEAD_BIAS, anatomy_of
from anyshard.model.hosted.classes import build_on_meta
from anyshard.model.hosted.describe import architecture_of
from anyshard.store.paths import AnyPath

SCORE = "score.weight"
_DERIVED = (".inv_freq", ".position_ids", ".masked_bias", ".causal_mask", ".attn.bias", ".attention.bias")
"""Tables and masks that older files hold, and that a class works out for itself."""


def untrained(config: Json, hosted: Hosted) -> Architecture:
    """Return the model with the heads that its config names."""
    _check_task(config)
    if not _class_named(config).endswith("ForSequenceClassification"):
        return architecture_of(hosted)
    _check_labels(len(config.get("id2label") or ()) or config.get("num_labels", 2))
    return dataclasses.replace(architecture_of(hosted), lm_head=False, score_head="linear")


def read_hosted(folder: AnyPath, config: Json, hosted: Hosted, stored: Mapping[str, Stored]) -> Checkpoint:
    """config: the whole config.json. hosted: its text model."""
    _check_task(config)
    wrapper = None if hosted.remote_code else wrapper_module(config)
    frame = frame_of(hosted, wrapper or build_on_meta(hosted), wraps=wrapper is not None)
    lazy = {name: Lazy(tensor.shape, tensor.dtype, tensor.copy_to) for name, tensor in stored.items()}
    score = lazy.pop(SCORE) if SCORE in lazy and SCORE not in frame.module.state_dict() else None
    try:
        found = loaded(frame.module, lazy, wanted := {key for keys in frame.keys.values() for key in keys})
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"{folder} does not fit its config.json: {error}.") from None
    hosted, tensors = _logical(hosted, frame, found.tensors)
    a = architecture_of(hosted)
    if wrapper is not None:
        check_same_logits(wrapper, a)
    if score is not None:
        _check_labels(score.shape[0])
        tensors[SCORE] = score
    a = dataclasses.replace(
        a, lm_head=HEAD in tensors or (a.tied and score is None), score_head=None if score is None else "linear"
    )
    notes = _complete(folder, a, frame, tensors)
    # What the module has beside the text model is a tower; what it has no place for may be a mistake.
    beside = [name for name, key in found.keys.items() if key not in wanted]
    beside = [name for name in beside if found.keys[name] or not name.endswith(_DERIVED)]
    ignored = frame.module._keys_to_ignore_on_load_unexpected
    if strange := [name for name in beside if not (found.keys[name] or _matches(ignored, name))]:
        notes.append(
            f"{folder} has {len(strange)} tensors, such as {strange[0]}, that are no part of the model in its "
            "config.json. They do not train, and go unchanged into the export."
        )
    tensors |= {CARRIED + name: lazy[name] for name in beside}
    pieces = {name: [Piece(name, Box.whole(own.shape), own.dtype, own.copy_to)] for name, own in tensors.items()}
    return Checkpoint("hf", folder, a, pieces, notes=tuple(notes))


def _logical(hosted: Hosted, frame: Frame, state: Mapping[str, Lazy]) -> tuple[Hosted, dict[str, Lazy]]:
    """Drop the second copy of a tied embedding. If it is no copy, untie the two, as transformers does."""
    copies = {name: [state[key] for key in keys if key in state] for name, keys in frame.keys.items()}
    tensors = {name: own[0] for name, own in copies.items() if own}
    tables = copies[EMBEDDING]
    if anatomy_of(hosted).tied and len(tables) > 1 and not _same_end(tables[0], tables[-1]):
        untied = dataclasses.replace(hosted, config={**hosted.config, "tie_word_embeddings": False})
        return untied, tensors | {HEAD: tables[-1]}
    return hosted, tensors


def _same_end(first: Lazy, second: Lazy) -> bool:
    if first.shape != second.shape or not first.ndim:
        return False
    rows = Box.whole(first.shape).narrow(0, range(first.shape[0])[-64:])
    return torch.equal(first.read(rows).float(), second.read(rows).float())


def _complete(folder: AnyPath, a: Architecture, frame: Frame, tensors: dict[str, Lazy]) -> list[str]:
    """Check every tensor, add those that files may lack, and return a note of them."""
    assert a.hosted is not None
    added, values = [], ClassValues(a.hosted, seed=0)
    for name, weight in anatomy_of(a.hosted).weights.items():
        key, tensor = frame.keys.get(name, (name,))[0], tensors.get(name)
        if name in (HEAD, HEAD_BIAS) and not a.lm_head:
            tensors.pop(name, None)
        elif tensor is None:
            if weight.role != "buffer" and not _matches(frame.module._keys_to_ignore_on_load_missing, key):
                raise DamagedCheckpointError(f"{folder} lacks the tensor {key}, which its config.json calls for.")
            tensors[name] = Lazy(weight.shape, weight.dtype, values.piece(name, weight.shape).copy_to)
            added.append(key)
        elif tensor.shape != weight.shape:
            raise DamagedCheckpointError(
                f"{folder}: {key} has shape {list(tensor.shape)}, but config.json calls for {list(weight.shape)}."
            )
        elif weight.dtype.is_floating_point and (not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1):
            raise InputError(
                f"{folder}: {key} is quantized ({tensor.dtype}), but no quantization_config says how; "
                "use the model's original weights."
            )
    return [f"{folder} lacks {len(added)} tensors, such as {added[0]}; the class supplies them."] if added else []


def _matches(patterns: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _class_named(config: Json) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _check_task(config: Json) -> None:
    if (name := _class_named(config)).endswith(("ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM")):
        raise InputError(
            f"a {name:.80} is no causal language model or reward model; "
            "train it as a module of your own (docs/own-models.md)."
        )


def _check_labels(count: int) -> None:
    if count != 1:
        raise InputError(
            f"this decoder has num_labels {count}, and a reward model has 1; "
            "train it as a module of your own (docs/own-models.md)."
        )
