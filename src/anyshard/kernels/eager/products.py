"""Matrix products on a CPU, by the fastest route for the processor.

The route follows from the hardware and never from a timing, so that runs repeat exactly.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SMALLEST_FOR_ONEDNN = 1 << 20
_ROWS_PACKED_FOR = 32
_FEWEST_ROWS_TO_WIDEN = 8


@functools.cache
def prefers_onednn() -> bool:
    """On AMD's AVX-512 processors, PyTorch's oneDNN multiplies float32 over twice as fast as the MKL behind `mm`."""
    return _has_onednn_on_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def cpu_lacks(dtype: torch.dtype) -> bool:
    """Whether PyTorch would multiply this 16-bit type in plain loops here, up to 25 times slower than float32."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return name is not None and not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", lambda: False)()


@functools.cache
def _has_onednn_on_amd() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as cpuinfo:
            if "AuthenticAMD" not in cpuinfo.read(512):
                return False
        # The operator is private, so trust it only if it still does what it did.
        a, b = torch.arange(6.0, device="cpu").view(2, 3), torch.arange(12.0, device="cpu").view(3, 4)
        return torch.equal(_onednn(a, b.T, None), a @ b)
    except (OSError, AttributeError, RuntimeError, TypeError):
        return False


@contextmanager
def fast_products() -> Iterator[None]:
    """Within this, `addmm` and `bmm` go to oneDNN where that is faster. They alone take a transposed first factor."""
    with _bfloat16_allowed() if _onednn_stays_exact() else nullcontext():
        yield


class CpuProducts:
    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        if _is_widened(a):
            return self.multiply(a.float(), b.float(), None if bias is None else bias.float()).to(a.dtype)
        return _onednn(a, b, bias) if b.is_mkldnn or _goes_to_onednn(a, b) else F.linear(a, b, bias)

    def multiply_wide(self, a: Tensor, b: Tensor) -> Tensor:
        return self.multiply(a.float(), b.float())

    def add_weight_gradient(self, out: Tensor, gradient: Tensor, x: Tensor, overwrite: bool) -> None:
        if _is_widened(x):
            gradient, x = gradient.float(), x.float()
        onednn = _goes_to_onednn(gradient.T, x.T)
        if out.dtype == x.dtype and (not onednn or _onednn_stays_exact()):
            with fast_products() if onednn else nullcontext():
                out.addmm_(gradient.T, x, beta=0 if overwrite else 1)
        else:
            (out.copy_ if overwrite else out.add_)(self.multiply(gradient.T, x.T))


def can_pack(dtype: torch.dtype) -> bool:
    """Packed weights beat MKL's products of a few rows also on those AMD processors where larger ones do not."""
    onednn = dtype == torch.float32 and _has_onednn_on_amd()
    return onednn and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def packed(weight: Tensor) -> Any:
    if weight.ndim == 3:
        return [packed(matrix) for matrix in weight]
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _ROWS_PACKED_FOR)


@contextmanager
def _bfloat16_allowed() -> Iterator[None]:
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


@functools.cache
def _onednn_stays_exact() -> bool:
    """Allowing bfloat16 is what makes PyTorch call oneDNN, which uses the allowance only on Intel's AMX units."""
    if not prefers_onednn():
        return False
    fine = torch.full((256, 256), 1 + 2**-20, device="cpu")
    with _bfloat16_allowed():
        return torch.equal(fine @ torch.eye(256, device="cpu"), fine)


def _is_widened(a: Tensor) -> bool:
    """For a very few rows, converting the other factor would cost more than it saves."""
    return len(a) >= _FEWEST_ROWS_TO_WIDEN and cpu_lacks(a.dtype)


def _goes_to_onednn(a: Tensor, b: Tensor) -> bool:
    large = a.numel() * len(b) >= _SMALLEST_FOR_ONEDNN
    return large and a.dtype == torch.float32 and prefers_onednn()


def _onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN falls back to a scalar loop for strides other than those of a plain or transposed matrix.
    b = b if b.is_mkldnn or b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")
