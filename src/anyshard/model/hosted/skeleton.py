"""A class of `transformers` that can run as soon as its tensors are put in."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anyshard.config.hosted import Hosted
from anyshard.model.hosted.anatomy import anatomy_of, stored_tensors
from anyshard.model.hosted.classes import building, config_of, model_class

_PLAIN_OUTPUTS = {"return_dict": True} | dict.fromkeys(
    ("output_attentions", "output_hidden_states", "output_router_logits"), False
)
_FIXED_WEIGHTS = {"rescale_every": 0}
"""RWKV would divide its weights in place whenever it stops training, to fit float16."""


class Skeleton:
    """Until they are given, its weights are hollow: zeros of the right shape that take no memory."""

    def __init__(self, hosted: Hosted, attention: str, dtype: torch.dtype, device: torch.device) -> None:
        """attention: the class's own, "eager" or "sdpa". Some classes choose their layers by it."""
        self.anatomy, config = anatomy_of(hosted), config_of(hosted)
        config._attn_implementation = attention
        for name, value in (_PLAIN_OUTPUTS | _FIXED_WEIGHTS).items():
            if hasattr(config, name):
                setattr(config, name, value)
        with building(hosted.model_type):
            with torch.device("meta"):
                self.module: Any = model_class(hosted)._from_config(config, dtype=dtype)
            _compute_buffers(self.module, device)
        self._places: dict[str, list[tuple[dict[str, Any], str]]] = {}
        self.hollow: dict[str, Tensor] = {}
        """By logical name, each in the precision that `from_pretrained` would give it."""
        wide = [re.compile(pattern.replace("*", ".*")) for pattern in self.module._get_dtype_plan(dtype)]
        for path, part, key, tensor in stored_tensors(self.module):
            name = self.anatomy.logical_names[path]
            self._places.setdefault(name, []).append(
                (part._parameters if key in part._parameters else part._buffers, key)
            )
            is_wide = tensor.is_floating_point() and any(pattern.search(path) for pattern in wide)
            zero = torch.zeros((), dtype=torch.float32 if is_wide else tensor.dtype, device=device)
            self.hollow.setdefault(name, zero.expand(tensor.shape))
        self.put(self.hollow)

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        """tensors: by logical name."""
        for name, tensor in tensors.items():
            for holder, key in self._places[name]:
                holder[key] = tensor

    def use(self, *, attention: str | None = None, experts: str | None = None) -> None:
        """Name the functions that the layers look up at each call."""
        configs = {id(part.config): part.config for part in self.module.modules() if hasattr(part, "config")}
        for config in configs.values():
            if attention and hasattr(config, "_attn_implementation"):
                config._attn_implementation = attention
            if experts and hasattr(config, "_experts_implementation"):
                config._experts_implementation = experts


def _compute_buffers(module: Any, device: torch.device) -> None:
    """Fill the buffers that no file stores, such as rotary frequencies, in the way of `from_pretrained`."""
    places = [
        (part._buffers, key)
        for part in module.modules()
        for key in part._non_persistent_buffers_set
        if part._buffers.get(key) is not None
    ]
    for holder, key in places:
        if holder[key].is_meta:
            holder[key] = torch.zeros_like(holder[key], device="cpu")
    for part in module.modules():
        part._is_hf_initialized = False
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        module.initialize_weights()
    for holder, key in places:
        holder[key] = holder[key].to(device)
