"""A live model's weights under their Hugging Face names, for engines such as vLLM."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from anyshard.checkpoint.huggingface.choice import choose_family
from anyshard.checkpoint.huggingface.experts import indexed_by_expert
from anyshard.checkpoint.huggingface.wrapper import wrapped_name
from anyshard.checkpoint.huggingface.write import export_dtype, export_tensor, exported, huggingface_views
from anyshard.checkpoint.live import read_on_first_rank
from anyshard.checkpoint.lora import merged
from anyshard.checkpoint.stored import Checkpoint
from anyshard.checkpoint.views import View
from anyshard.config.architecture import Architecture
from anyshard.errors import InputError
from anyshard.inference.sync import LiveModel
from anyshard.layout.codes import matrix_name
from anyshard.model.tensors import model_tensors


def stream_weights(
    source: LiveModel, receive: Callable[[Iterator[tuple[str, Tensor]]], object], dtype: torch.dtype | None = None
) -> None:
    """Call `receive` on the source's first rank with an iterator of (Hugging Face name, whole tensor on the CPU).

    All ranks of the source call this together. Each tensor is put together when it is asked for, and is the caller's
    to keep. Adapters are merged in. A text model inside a vision wrapper has the wrapper's names, and comes without
    the tower; if a class of transformers runs it, it has the names of that class. The iterator ends with the call.
    """
    architecture = source.architecture
    if architecture is None:
        raise InputError("a user's own model has no Hugging Face names; stream a transformer.")
    plain, weights = dataclasses.replace(architecture, lora=None), source.weights()
    views = None if plain.hosted else _views(plain, getattr(source, "wrapper_prefix", None))
    dtype = dtype or next(box.tensor.dtype for box in weights if box.tensor.is_floating_point())
    serving = True

    def tensors(live: Checkpoint) -> Iterator[tuple[str, Tensor]]:
        for name, read in _readers(live, views, dtype).items():
            if not serving:
                raise InputError("the stream of weights was read after `receive` had returned; read it within.")
            yield name, read()

    about = Checkpoint("live", Path("the running model"), architecture, {})
    specs, mesh = model_tensors(architecture), source.mesh
    held = [
        box for box in weights if (mesh.experts if specs[matrix_name(box.name)].per_expert else mesh.dense).is_first
    ]
    try:
        read_on_first_rank(source.mesh.host, held, about, lambda live: receive(tensors(live)))
    finally:
        serving = False


def _views(plain: Architecture, wrapper_prefix: str | None) -> dict[str, View]:
    family, views = choose_family(plain)[0], huggingface_views(plain)
    if wrapper_prefix and family.model_type == plain.family:
        return {wrapped_name(family, name, wrapper_prefix): view for name, view in views.items()}
    return views


def _readers(live: Checkpoint, views: dict[str, View] | None, dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
    """views: None for a class of transformers."""
    if views is None:
        return {name: lazy.read for name, lazy in exported(live, dtype)[0].items()}
    live = merged(indexed_by_expert(live))
    return {name: partial(export_tensor, live, view, export_dtype(name, dtype)) for name, view in views.items()}
