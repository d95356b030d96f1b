"""A live model's weights under their Hugging Face names, for engines such as vLLM."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from anyshard.checkpoint.huggingface.choice import choose_family
from anyshard.checkpoint.huggingface.experts import indexed_by_expert
from anyshard.checkpoint.huggingface.wrapper import wrapped_name
from anyshard.checkpoint.huggingface.write import export_dtype, export_tensor, huggingface_views
from anyshard.checkpoint.live import read_on_first_rank
from anyshard.checkpoint.lora import merged
from anyshard.checkpoint.stored import Checkpoint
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
    the tower. The iterator ends with the call.
    """
    architecture = source.architecture
    if architecture is None:
        raise InputError("a user's own model has no Hugging Face names; stream a transformer.")
    plain = dataclasses.replace(architecture, lora=None)
    family, views, weights = choose_family(plain)[0], huggingface_views(plain), source.weights()
    if (prefix := getattr(source, "wrapper_prefix", None)) and family.model_type == architecture.family:
        views = {wrapped_name(family, name, prefix): view for name, view in views.items()}
    dtype = dtype or next(box.tensor.dtype for box in weights if box.tensor.is_floating_point())
    serving = True

    def tensors(live: Checkpoint) -> Iterator[tuple[str, Tensor]]:
        for name, view in views.items():
            if not serving:
                raise InputError("the stream of weights was read after `receive` had returned; read it within.")
            yield name, export_tensor(live, view, export_dtype(name, dtype))

    about = Checkpoint("live", Path("the running model"), architecture, {})
    specs, mesh = model_tensors(architecture), source.mesh
    held = [
        box for box in weights if (mesh.experts if specs[matrix_name(box.name)].per_expert else mesh.dense).is_first
    ]
    try:
        read_on_first_rank(
            source.mesh.host, held, about, lambda live: receive(tensors(merged(indexed_by_expert(live))))
        )
    finally:
        serving = False
