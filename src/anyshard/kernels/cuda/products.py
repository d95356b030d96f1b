"""Matrix products on a GPU. Tensor cores want aligned widths, so other ones are padded here and nowhere else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels.fp8 import Quantized

_ALIGNMENT = 8
# Below this, copying the factors costs more than the slower kernel does.
_SHORTEST_SIDE_TO_PAD = 256


class CudaProducts:
    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        (m, k), n = a.shape, b.shape[0]
        if not _is_worth_padding(a, m, n, k):
            return F.linear(a, b, bias)
        more_n, more_k = -n % _ALIGNMENT, -k % _ALIGNMENT
        bias = None if bias is None else F.pad(bias, (0, more_n))
        product = F.linear(_widened(a), F.pad(b, (0, more_k, 0, more_n)), bias)
        return product[:, :n].contiguous() if more_n else product

    def multiply_wide(self, a: Tensor, b: Tensor) -> Tensor:
        return F.linear(a, b) if a.dtype == torch.float32 else torch.mm(a, b.T, out_dtype=torch.float32)

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, overwrite: bool) -> None:
        (n, k), beta = out.shape, 0 if overwrite else 1
        if x.dtype == out.dtype:
            out.addmm_(gradient.T, x, beta=beta)
        elif _is_worth_padding(x, x.shape[0], n, k):
            padded = torch.mm(_widened(gradient).T, _widened(x), out_dtype=out.dtype)
            (out.copy_ if overwrite else out.add_)(padded[:n, :k])
        else:
            torch.addmm(out, gradient.T, x, out_dtype=out.dtype, beta=beta, out=out)


def fp8_multiply(a: Quantized, b: Quantized, bias: Tensor | None, dtype: torch.dtype, coarse: bool) -> Tensor:
    # cuBLAS adds a bias only into 16-bit results.
    fused_bias = bias if dtype != torch.float32 and b.rows == b.values.shape[0] else None
    product = torch._scaled_mm(
        a.values[: a.rows], b.values.T, a.scale, b.scale, fused_bias, out_dtype=dtype, use_fast_accum=coarse
    )
    if b.rows < b.values.shape[0]:
        product = product[:, : b.rows].clone()
    return product.add_(bias) if bias is not None and fused_bias is None else product


def _is_worth_padding(a: Tensor, m: int, n: int, k: int) -> bool:
    unaligned = n % _ALIGNMENT != 0 or k % _ALIGNMENT != 0
    return unaligned and a.dtype != torch.float32 and min(m, n, k) >= _SHORTEST_SIDE_TO_PAD


def _widened(x: Tensor) -> Tensor:
    more = -x.shape[1] % _ALIGNMENT
    return F.pad(x, (0, more)) if more else x
