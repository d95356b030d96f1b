"""Norms on queries and keys that span all heads of a projection, and so all tensor-parallel ranks."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from anyshard.comm.collectives import summed_for_all
from anyshard.config.architecture import Architecture
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.norm import Norm, norm_tensors


def projection_norm_tensors(a: Architecture, name: str, channels: Dim) -> list[TensorSpec]:
    return [dataclasses.replace(spec, dims=(channels,)) for spec in norm_tensors(a, name, channels.size, partial=None)]


class ProjectionNorms:
    """Several such norms, whose sums cross the ranks together."""

    def __init__(self, builder: StageBuilder, names: Sequence[str]) -> None:
        self._norms, self._group = [Norm(builder, name) for name in names], builder.mesh.tp
        dims, rank = [builder.specs[f"{name}.weight"].dims[0] for name in names], self._group.rank
        self._widths, self._centred = [dim.size for dim in dims], builder.architecture.norm == "layernorm"
        # A key-value head that lives on several ranks is counted by the first.
        before = [dim.span(self._group.size, rank - 1).stop if rank else 0 for dim in dims]
        self._counted_from = [stop - dim.span(self._group.size, rank).start for dim, stop in zip(dims, before)]

    def __call__(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Each part is [tokens, this rank's channels of one projection]."""
        if self._group.size == 1:
            return [norm(x) for norm, x in zip(self._norms, parts)]
        if self._centred:
            means = self._means([x.sum(1, dtype=torch.float32) for x in self._counted(parts)])
            parts = [(x - mean).to(x.dtype) for x, mean in zip(parts, means)]
        lengths = [torch.linalg.vector_norm(x, dim=1, dtype=torch.float32) for x in self._counted(parts)]
        results = []
        for norm, x, variance in zip(self._norms, parts, self._means([length.square() for length in lengths])):
            gain, bias, eps = norm.weights()
            normed = (x * (variance + eps).rsqrt()).to(x.dtype) * gain
            results.append(normed if bias is None else normed + bias)
        return results

    def _counted(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return [x[:, start:] if start else x for x, start in zip(parts, self._counted_from)]

    def _means(self, sums: list[Tensor]) -> list[Tensor]:
        """This rank's sums: [tokens] each -> the means over whole projections: [tokens, 1] each."""
        totals = summed_for_all(self._group, torch.stack(sums))
        return [total[:, None] / width for total, width in zip(totals, self._widths)]
