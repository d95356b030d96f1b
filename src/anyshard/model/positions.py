"""Rotary positions with their scaling variants, and ALiBi's slopes."""

import math

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture, RopeScaling
from anyshard.kernels.interface import Rotation


class Rotary:
    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        width, scaling = architecture.rotary_dim, architecture.rope_scaling
        frequencies = 1.0 / architecture.rope_base ** (torch.arange(0, width, 2, device="cpu").float() / width)
        self._magnitude, self._unrotated = 1.0, architecture.head_dim - width
        # Dynamic scaling acts only beyond the model's context length, which no row may exceed.
        if scaling and scaling.kind != "dynamic":
            kept = _share_kept(scaling, frequencies, architecture.rope_base)
            frequencies = frequencies / scaling.factor * (1 - kept) + frequencies * kept
            if scaling.kind == "yarn":
                self._magnitude = scaling.attention_factor or 0.1 * math.log(max(scaling.factor, 1.0)) + 1
        self._frequencies = frequencies.to(device)

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        """positions: [tokens]"""
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = angles.cos() * self._magnitude, angles.sin() * self._magnitude
        cos = torch.cat([cos, cos, cos.new_ones(len(cos), 1, self._unrotated)], dim=-1)
        return Rotation(cos.to(dtype), sin.to(dtype))


def _share_kept(scaling: RopeScaling, frequencies: Tensor, base: float) -> Tensor:
    """Return, for each frequency, 1 where it stays as it is and 0 where it is slowed by the whole factor."""
    if scaling.kind == "linear":
        return torch.zeros_like(frequencies)
    if scaling.kind == "llama3":
        turns = scaling.original_positions * frequencies / (2 * math.pi)
        return ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(scaling.original_positions / (times * 2 * math.pi)) / math.log(base)

    first = max(math.floor(pair_that_turns(scaling.beta_fast)), 0)
    last = min(math.ceil(pair_that_turns(scaling.beta_slow)), 2 * pairs - 1)
    return 1 - ((torch.arange(pairs, device="cpu") - first) / ((last - first) or 0.001)).clamp(0, 1)


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two, then every other term of the next one's."""
    power = 2 ** math.floor(math.log2(heads))
    rest = [2 ** (-4 * (2 * index + 1) / power) for index in range(heads - power)]
    return [2 ** (-8 * (index + 1) / power) for index in range(power)] + rest
