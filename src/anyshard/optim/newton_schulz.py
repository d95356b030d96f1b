"""The Newton-Schulz iteration, which brings all singular values of a matrix near 1 by products alone."""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from anyshard.config.optimizer import OptimizerConfig
from anyshard.kernels.eager.products import cpu_lacks, fast_products

Coefficients = tuple[float, float, float]
"""A step takes each singular value s to a s + b s^3 + c s^5."""
_SMALLEST_NORM = 1e-7
_COEFFICIENTS: dict[str, tuple[Coefficients, ...]] = {
    "simple": ((3.4445, -4.7750, 2.0315),),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ),
}


def steps_of(config: OptimizerConfig) -> list[Coefficients]:
    """Polar Express ends in a step that converges, and repeats that one. The others start over."""
    listed = _COEFFICIENTS[config.muon_coefficient_type]
    later = itertools.repeat(listed[-1]) if config.muon_coefficient_type == "polar_express" else itertools.cycle(listed)
    return list(itertools.islice(itertools.chain(listed, later), config.muon_num_ns_steps))


def scale_of(config: OptimizerConfig, rows: int, columns: int) -> float:
    squared = {
        "spectral": max(rows, columns),
        "unit_rms_norm": rows / columns,
        "shape_scaling": max(1, rows / columns),
    }
    return math.sqrt(squared[config.muon_scale_mode]) * config.muon_extra_scale_factor


def iteration_dtype(config: OptimizerConfig, weights: torch.dtype) -> torch.dtype:
    """Float16 has too little range for an unscaled gradient, so such a run iterates in bfloat16 too."""
    precision = config.muon_fp32_matmul_prec
    wide = weights == torch.float32 if precision is None else precision != "medium"
    return torch.float32 if wide else torch.bfloat16


def orthogonalize(matrices: Tensor, steps: Sequence[Coefficients], scale: float) -> None:
    """Replace each of matrices: [n, rows, columns] by `scale` times the nearly orthogonal one. Zeros stay zeros."""
    # One float32 sum over millions of elements would be off by more than 1e-4.
    row_norms = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=torch.float32)
    norms = torch.linalg.vector_norm(row_norms, dim=1, keepdim=True).to(matrices.dtype)
    x, tall = matrices.div_(norms.clamp_(min=_SMALLEST_NORM)), matrices.shape[1] > matrices.shape[2]
    with fast_products() if matrices.is_cpu else nullcontext():
        for number, (a, b, c) in enumerate(steps, start=1):
            gram = _product(x.mT, x) if tall else _product(x, x.mT)
            polynomial = _product(gram, gram, gram, beta=b, alpha=c)
            # Scaling within the last product spares a pass, and a rounding.
            factor = scale if number == len(steps) else 1.0
            left, right = (x, polynomial) if tall else (polynomial, x)
            x = _product(left, right, x, beta=a * factor, alpha=factor)
    matrices.copy_(x)


def _product(left: Tensor, right: Tensor, added: Tensor | None = None, beta: float = 0, alpha: float = 1) -> Tensor:
    """Return beta * added + alpha * left @ right, for batches of matrices."""
    if left.is_cpu and cpu_lacks(left.dtype):
        wide = None if added is None else added.float()
        return _product(left.float(), right.float(), wide, beta, alpha).to(left.dtype)
    return torch.bmm(left, right) if added is None else torch.baddbmm(added, left, right, beta=beta, alpha=alpha)
