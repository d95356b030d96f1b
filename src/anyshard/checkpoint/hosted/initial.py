"""The initial values of a class of `transformers`, drawn one tensor at a time from the seed and the tensor's name."""

import math
import threading
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyshard.checkpoint.hosted.frame import current
from anyshard.checkpoint.stored import Piece
from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.layout.boxes import Box, Shape
from anyshard.model.hosted.anatomy import anatomy_of
from anyshard.model.hosted.classes import build_on_meta, building, config_of, model_class
from anyshard.model.tensors import model_tensors

_SMALL = 1 << 16
"""A tensor's small neighbours get memory with it, since its values may be computed from theirs."""


def class_pieces(a: Architecture, seed: int) -> dict[str, list[Piece]]:
    """Return the tensors that the class knows, which leaves out score heads and adapters."""
    hosted, specs = current(a), model_tensors(a)
    values, weights = ClassValues(hosted, seed), anatomy_of(hosted).weights
    return {name: [values.piece(name, spec.shape)] for name, spec in specs.items() if name in weights}


class ClassValues:
    """Runs the class's own `_init_weights` on a module that is on `meta` but for the tensor that is wanted."""

    def __init__(self, hosted: Hosted, seed: int) -> None:
        self._hosted, self._seed = hosted, seed
        self._module: Any = None
        self._small: dict[str, Tensor] | None = None
        self._last: tuple[str, Tensor] | None = None
        self._lock = threading.Lock()

    def piece(self, name: str, shape: Shape) -> Piece:
        whole = Box.whole(shape)

        def copy_to(box: Box, out: Tensor) -> None:
            with self._lock:
                if self._last is None or self._last[0] != name:
                    self._last = None
                    self._last = name, self._drawn(name)
                out.copy_(self._last[1][box.within(whole)])

        return Piece(name, whole, anatomy_of(self._hosted).weights[name].dtype, copy_to)

    def _drawn(self, name: str) -> Tensor:
        from transformers import PreTrainedModel, initialization

        if self._module is None:
            self._module = build_on_meta(self._hosted)
        *words, key = anatomy_of(self._hosted).weights[name].paths[0].split(".")
        chain = [self._module.get_submodule(".".join(words[:depth])) for depth in range(len(words) + 1)]
        owner = chain[-1]
        before = {**dict(owner.named_parameters(recurse=False)), **dict(owner.named_buffers(recurse=False))}
        with building(self._hosted.model_type), torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed_of(name))
            for own, tensor in before.items():
                if own == key or tensor.numel() <= _SMALL:
                    setattr(owner, own, _unset_like(tensor))
            try:
                with initialization.guard_torch_init_functions():
                    # As in transformers: from the inside out, each module by the nearest model around it.
                    for depth in reversed(range(len(chain))):
                        model = next(part for part in chain[depth::-1] if isinstance(part, PreTrainedModel))
                        model._init_weights(chain[depth])
                values: Tensor = getattr(owner, key).detach()
            finally:
                for own, tensor in before.items():
                    setattr(owner, own, tensor)
        return self._constructed(name, values) if _is_unset(values) else values

    def _constructed(self, name: str, unset: Tensor) -> Tensor:
        """Some classes leave a tensor as its constructor made it."""
        if unset.ndim > 1 and unset.numel() > _SMALL:
            generator = torch.Generator().manual_seed(self._seed_of(name))
            return unset.normal_(std=getattr(self._module.config, "initializer_range", 0.02), generator=generator)
        if self._small is None:
            with building(self._hosted.model_type), torch.random.fork_rng(devices=[]), _LargeOnMeta():
                torch.default_generator.manual_seed(self._seed_of(""))
                module = model_class(self._hosted)._from_config(config_of(self._hosted), dtype=torch.float32)
            self._small = module.state_dict()
        values = self._small[anatomy_of(self._hosted).weights[name].paths[0]]
        if values.is_meta or _is_unset(values):
            raise InputError(
                f"{type(self._module).__name__} has no rule for the initial values of {name}; "
                "build the model with transformers, and give the folder that save_pretrained writes."
            )
        return values

    def _seed_of(self, name: str) -> int:
        return zlib.crc32(f"{self._seed} {name}".encode())


class _LargeOnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn):
            bare = func(*args, **(kwargs or {}) | {"device": "meta"})
            if bare.numel() > _SMALL:
                return bare
        return func(*args, **(kwargs or {}))


def _unset_like(tensor: Tensor) -> Tensor:
    values = torch.full(tensor.shape, math.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _is_unset(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() and tensor.sum().isnan() and tensor.isnan().any())
