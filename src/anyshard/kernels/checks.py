"""Trying a kernel against its plain twin, on the run's device, at the model's widths and on a few tokens."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard.data.microbatch import Segments
from anyshard.kernels import fp8, reference
from anyshard.kernels.decoding_trials import DECODING_TRIALS
from anyshard.kernels.demands import Demands
from anyshard.kernels.interface import (
    AttentionKernel,
    GroupedFp8,
)
from anyshard.kernels.mask import AttentionMask, Packing, ScoreDropout, Tree
from anyshard.kernels.reference_experts import EmulatedFp8
from anyshard.kernels.strips import balanced_strips
from anyshard.kernels.trials import CAP, TRIALS, Inputs, attention_trial, fp8_trial, grouped_fp8_trial

WHOLE_ROW = 128
"""The length that stands in for the run's own."""
# Float32's bound leaves room for a user who has allowed TF32. A fault in a kernel is far larger.
_TIGHTEST_TOLERANCE = 2e-3


@dataclasses.dataclass(frozen=True)
class Checker:
    """Each method returns what is wrong with a kernel, or None."""

    demands: Demands
    device: torch.device

    def operation(self, name: str, kernel: Any) -> str | None:
        return self._compare((TRIALS | DECODING_TRIALS)[name], kernel, getattr(reference.REFERENCE, name))

    def attention(self, kernel: AttentionKernel, masks: Sequence[AttentionMask]) -> str | None:
        return self._compare(partial(attention_trial, masks), kernel, reference.attention)

    def fp8(self, kernel: fp8.Fp8) -> str | None:
        twin = dataclasses.replace(kernel, cast=fp8.cast, multiply=fp8.emulated_multiply, storage=torch.float32)
        return self._compare(fp8_trial, kernel, twin)

    def grouped_fp8(self, kernel: GroupedFp8, gradient_format: torch.dtype) -> str | None:
        twin = EmulatedFp8(reference.REFERENCE.grouped, torch.float32)
        return self._compare(partial(grouped_fp8_trial, gradient_format), kernel, twin)

    def _compare(self, trial: Callable[[Any, Inputs], list[Tensor]], kernel: Any, twin: Any) -> str | None:
        if self.device.type == "meta":
            return None
        with torch.inference_mode(False), torch.enable_grad():
            expected = trial(twin, Inputs(self.demands, self.device, twin=True))
            try:
                return _disagreement(trial(kernel, Inputs(self.demands, self.device, twin=False)), expected)
            except Exception as error:
                last_line = str(error).strip().rpartition("\n")[2]
                return f"fails with {type(error).__name__}: {last_line:.200}"


@torch.no_grad()
def _disagreement(results: Iterable[Tensor], expected: Iterable[Tensor]) -> str | None:
    for result, wanted in zip(results, expected, strict=True):
        error = float((result.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-3))
        if not error <= max(2 * torch.finfo(result.dtype).eps, _TIGHTEST_TOLERANCE):
            return f"differs from plain PyTorch by {error:.2g}"
    return None


def trial_masks(demands: Demands, device: torch.device) -> dict[str, AttentionMask]:
    """Return a small mask of each kind that the run can meet, by a name for people."""
    a = demands.architecture
    assert a is not None
    packings = {
        "whole rows": packing_of([Segments(2, WHOLE_ROW, 0)], device),
        "packed rows": packing_of([Segments(1, 3, 0), Segments(1, 203, 0), Segments(2, 21, 0)], device),
    }
    if demands.prefixes:
        packings["prefixes"] = packing_of([Segments(1, 170, 90), Segments(1, 40, 9)], device)
    if demands.trees:
        # A prompt of 60 tokens with two completions of 50.
        depths = torch.tensor([*range(110), *range(60, 110)], dtype=torch.int32, device=device)
        seen_until = torch.tensor([160] * 60 + [110] * 50 + [160] * 50, dtype=torch.int32, device=device)
        packings["trees"] = packing_of([Segments(1, 160, 0)], device)._replace(tree=Tree(depths, seen_until))
    slopes = torch.linspace(0.01, 0.5, a.num_heads, device=device) if a.positions == "alibi" else None
    masks = {name: AttentionMask(packing, a.causal, None, slopes) for name, packing in packings.items()}
    if a.sliding_window and a.sliding_window < (demands.row_length or 0):
        masks["windows"] = AttentionMask(packings["packed rows"], a.causal, 33, slopes)
    if a.attention_dropout and not demands.trees:
        packing = packings["packed rows"]
        keys = torch.arange(len(packing.spans), dtype=torch.int32, device=device)
        dropout = ScoreDropout(0.25, keys, -12345, range(a.num_heads))
        masks["dropout"] = AttentionMask(packing, a.causal, None, slopes, dropout)
    sinks = torch.zeros(a.num_heads, dtype=torch.float32, device=device) if a.sinks else None
    # The trial's scores would stay far below the model's cap, and a kernel that ignored it would pass.
    cap = CAP if a.score_cap else None
    masks = {name: mask._replace(scale=a.score_scale, cap=cap, sinks=sinks) for name, mask in masks.items()}
    if demands.strips:
        for name, mask in list(masks.items()):
            masks[f"strips of {name}"] = mask._replace(strip=balanced_strips(mask, 3)[1])
    return masks


def packing_of(runs: Sequence[Segments], device: torch.device) -> Packing:
    shapes = [(run.length, run.prefix) for run in runs for _ in range(run.number)]
    bounds = [0, *itertools.accumulate(length for length, _ in shapes)]
    spans = [[start, start + prefix, start + n] for start, (n, prefix) in zip(bounds, shapes) for _ in range(n)]
    on_device = partial(torch.tensor, dtype=torch.int32, device=device)
    return Packing.from_runs(tuple(runs), on_device(bounds), on_device(spans))
