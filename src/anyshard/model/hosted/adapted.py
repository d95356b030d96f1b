"""Running a class's own modules with adapters, or on a quantised base."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from anyshard.model.builder import StageBuilder
from anyshard.model.hosted.layers import context_of
from anyshard.model.hosted.probes.matrices import Site, sites_of
from anyshard.model.hosted.runner import Runner
from anyshard.model.hosted.sections import StagePass
from anyshard.model.lora import Adapters
from anyshard.model.quantized_base import QuantizedMatrix
from anyshard.model.recompute import recomputed


def adapt(runner: Runner, builder: StageBuilder, weight: str, swapped: bool) -> None:
    """Add a tensor's adapter, if it has one, to the unit that is being built, and make its module use it.

    swapped: whether the module runs as anyshard's `Linear`, which has adapters and a quantised base of its own.
    """
    a, name = builder.architecture, weight.removesuffix(".weight")
    site = sites_of(a.hosted).get(name) if a.lora and a.hosted else None
    if site is None or not (builder.specs[weight].bits or f"{name}.lora_b" in builder.specs):
        return
    matrix, owner = _Matrix(runner, builder, name, site), runner.skeleton.module.get_submodule(site.owner)
    if isinstance(getattr(type(owner), matrix.key, None), _Matrix):
        return
    owner.__class__ = type(type(owner).__name__, (type(owner),), {matrix.key: matrix})
    if len(site.shape) == 3:
        # All matrices of a module share one wrapper, so that it is computed again only once.
        if not (isinstance(owner.forward, partial) and owner.forward.func is _run_experts):
            owner.forward = partial(_run_experts, runner, owner, owner.forward, [])
        cast(partial[Tensor], owner.forward).args[-1].append(matrix)
    elif not swapped:
        outputs = builder.specs[weight].box(builder.mesh.layout, builder.mesh.at).size[site.transposed]
        adapters = Adapters(builder, [name], [outputs]) if matrix.up else None
        owner.forward = partial(_run_linear, runner, owner, owner.forward, matrix, adapters)


class _Matrix:
    """Stands in the module's class, so that code which reads the weight, such as a fused kernel, gets all of it."""

    def __init__(self, runner: Runner, builder: StageBuilder, name: str, site: Site) -> None:
        spec, lora = builder.specs[site.weight], builder.architecture.lora
        assert lora is not None
        self.key, self._runner, self._transposed = site.path.rpartition(".")[2], runner, site.transposed
        self._base, self._dtype = builder.param(site.weight), runner.skeleton.hollow[site.weight].dtype
        self.quantized = QuantizedMatrix(self._base, spec, builder.kernels) if spec.bits else None
        self.down, self.up = builder.optional(f"{name}.lora_a"), builder.optional(f"{name}.lora_b")
        self._scale = lora.scale(adapter) if (adapter := lora.adapter(name)) else 0.0

    def __get__(self, owner: nn.Module | None, kind: type) -> Any:
        return self if owner is None else self.values(getattr(self._runner.current, "adapters", False))

    def values(self, adapters: bool) -> Tensor:
        """-> [..., out, in], or its transpose if the class holds it so."""
        base = self.quantized.values(self._dtype) if self.quantized else self._base.parameter
        if not (adapters and self.down and self.up):
            return base
        left, right = self.up.parameter.to(base.dtype), self.down.parameter.to(base.dtype)
        if self._transposed:
            left, right = right.mT, left.mT
        return (torch.baddbmm if base.ndim == 3 else torch.addmm)(base, left, right, alpha=self._scale)


def _run_linear(
    runner: Runner,
    owner: nn.Module,
    forward: Callable[..., Tensor],
    matrix: _Matrix,
    adapters: Adapters | None,
    x: Tensor,
) -> Tensor:
    """x: [..., in] -> [..., out]."""
    product = partial(_with_matrices, owner, forward, [matrix], False, {})
    # The backward pass would otherwise keep the expanded matrix.
    y = recomputed(product, x) if matrix.quantized else product(x)
    context = context_of(cast(StagePass, runner.current))
    if not (adapters and context.adapters):
        return y
    return adapters.add(x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1]).clone(), context).view(y.shape)


def _run_experts(
    runner: Runner,
    owner: nn.Module,
    forward: Callable[..., Tensor],
    matrices: list[_Matrix],
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The class sorts the tokens itself, so it gets matrices with the adapters added, which no pass keeps."""
    adapters = cast(StagePass, runner.current).adapters
    return recomputed(partial(_with_matrices, owner, forward, matrices, adapters, kwargs), *args)


def _with_matrices(
    owner: nn.Module, forward: Callable[..., Tensor], matrices: list[_Matrix], adapters: bool, kwargs: Any, *args: Any
) -> Tensor:
    """Work each matrix out once, however often the module reads it."""
    vars(owner).update({matrix.key: matrix.values(adapters) for matrix in matrices})
    try:
        return forward(*args, **kwargs)
    finally:
        for matrix in matrices:
            del vars(owner)[matrix.key]
