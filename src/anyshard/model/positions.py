"""Rotary positions with their scaling variants, and ALiBi's slopes."""

import math

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture, RopeScaling
from anyshard.data.microbatch import MicroBatch
from anyshard.kernels.interface import Rotation

RotaryKind = tuple[float, RopeScaling | None]
"""A base and a scaling; see `Architecture.rotary`."""
SEQUENCE_LENGTHS = "sequence_lengths"
"""The extra that gives the length of each token's sequence, in a batch that holds only parts of sequences."""


class Rotary:
    """The rotations of a model's layers. Layers of one kind share theirs."""

    def __init__(self, a: Architecture, device: torch.device) -> None:
        kinds = {kind for layer in range(a.num_layers + a.prediction_depths) if (kind := a.rotary(layer))}
        self._frequencies = {kind: _frequencies(a.rotary_dim, *kind).to(device) for kind in kinds}
        self._unrotated = a.head_dim - a.rotary_dim

    def at(self, own: MicroBatch, whole: MicroBatch, dtype: torch.dtype) -> dict[RotaryKind, Rotation]:
        """own: this context-parallel rank's part of `whole`."""
        rotations = {}
        for (base, scaling), frequencies in self._frequencies.items():
            if scaling and scaling.kind == "longrope":
                long = _sequence_lengths(own, whole) > scaling.original_positions
                frequencies = torch.where(long[:, None, None], frequencies[1], frequencies[0])
            angles, magnitude = own.positions[:, None, None].float() * frequencies, _magnitude(scaling)
            cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
            cos = torch.cat([cos, cos, cos.new_ones(len(cos), 1, self._unrotated)], dim=-1)
            rotations[base, scaling] = Rotation(cos.to(dtype), sin.to(dtype))
        return rotations


def _sequence_lengths(own: MicroBatch, whole: MicroBatch) -> Tensor:
    """-> [own tokens]: one more than the last position in each token's segment.

    `transformers` takes the last position of the batch. Then a sequence's result would depend on its neighbours.
    """
    if SEQUENCE_LENGTHS in own.extras:
        return own.extras[SEQUENCE_LENGTHS]
    starts = whole.segment_spans[:, 0].long()
    last = torch.zeros_like(whole.positions).scatter_reduce_(0, starts, whole.positions, "amax")
    return last[own.segment_spans[:, 0].long()] + 1


def _frequencies(width: int, base: float, scaling: RopeScaling | None) -> Tensor:
    """-> [width / 2]; for LongRoPE [2, width / 2], those of short and of long sequences."""
    periods = base ** (torch.arange(0, width, 2, device="cpu").float() / width)
    frequencies = 1.0 / periods
    # Dynamic scaling acts only beyond the model's context length, which no row may exceed.
    if not scaling or scaling.kind == "dynamic":
        return frequencies
    if scaling.kind == "longrope":
        return 1.0 / (periods.new_tensor([scaling.short_factors, scaling.long_factors]) * periods)
    kept = _share_kept(scaling, frequencies, base)
    return frequencies / scaling.factor * (1 - kept) + frequencies * kept


def _magnitude(scaling: RopeScaling | None) -> float:
    """Return what multiplies the rotated channels."""
    if not scaling or scaling.kind not in ("yarn", "longrope"):
        return 1.0
    growth = math.log(max(scaling.factor, 1.0))
    if scaling.kind == "yarn":
        return scaling.attention_factor or 0.1 * growth + 1
    return scaling.attention_factor or math.sqrt(1 + growth / math.log(max(scaling.original_positions, 2)))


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

    first, last = pair_that_turns(scaling.beta_fast), pair_that_turns(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return 1 - ((torch.arange(pairs, device="cpu") - first) / ((last - first) or 0.001)).clamp(0, 1)


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two, then every other term of the next one's."""
    power = 2 ** math.floor(math.log2(heads))
    rest = [2 ** (-4 * (2 * index + 1) / power) for index in range(heads - power)]
    return [2 ** (-8 * (index + 1) / power) for index in range(power)] + rest
