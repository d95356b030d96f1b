"""The flags of gated-delta layers, with Megatron's names and defaults, and what they make of an Architecture."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from anyshard.config.architecture import Architecture, pattern_of
from anyshard.config.fields import Section, dashed, flag
from anyshard.config.layer_pattern import check_length, read_layer_pattern
from anyshard.config.layers import Delta
from anyshard.errors import InputError

_VARIANT = "--experimental-attention-variant gated_delta_net"
_DEFAULTS = Delta(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
_FIELDS = {
    "linear_conv_kernel_dim": "taps",
    "linear_key_head_dim": "key_dim",
    "linear_value_head_dim": "value_dim",
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
}
"""The field of `Delta` that each flag states."""


@dataclass(frozen=True)
class DeltaConfig(Section):
    """Linear attention"""

    experimental_attention_variant: Literal["gated_delta_net"] | None = flag(
        None, "Gated-delta layers in place of attention, where --linear-attention-freq says."
    )
    linear_attention_freq: str | None = flag(
        None, "N: every Nth layer keeps full attention. Or a list such as '([1]*3+[0])*12', with 1 for gated delta."
    )
    linear_conv_kernel_dim: int | None = flag(None, "Taps of their causal convolution. Default: 4.", low=1)
    linear_key_head_dim: int | None = flag(None, "Width of their queries and keys. Default: 128.", low=1)
    linear_value_head_dim: int | None = flag(None, "Width of their values. Default: 128.", low=1)
    linear_num_key_heads: int | None = flag(None, "Their heads of queries and keys. Default: 16.", low=1)
    linear_num_value_heads: int | None = flag(None, "Their value heads, a multiple of those. Default: 32.", low=1)

    def check(self) -> None:
        if self.linear_attention_freq is not None:
            read_layer_pattern("--linear-attention-freq", self.linear_attention_freq)

    def with_delta(self, a: Architecture) -> Architecture:
        """Return a new model with the gated-delta layers that the flags ask for, if any."""
        if not self.experimental_attention_variant:
            return a
        if self.linear_attention_freq is None:
            raise InputError(f"{_VARIANT} needs --linear-attention-freq; 4 keeps attention in every fourth layer.")
        if a.norm != "rmsnorm" or a.activation != "silu":
            # Megatron would put the model's own norm and activation inside the layers.
            raise InputError("gated-delta layers have only RMSNorm and SiLU; add --normalization RMSNorm --swiglu.")
        blocks, linear = [a.block_spec(layer) for layer in range(a.num_layers)], self._layers(a.num_layers)
        if not any(linear):
            raise InputError(f"--linear-attention-freq leaves no gated-delta layer; change it, or drop {_VARIANT}.")
        mixers = ["delta" if is_linear else block.mixer.name for block, is_linear in zip(blocks, linear)]
        pattern = pattern_of(mixers, [block.feed_forward.name for block in blocks])
        delta, latent = dataclasses.replace(_DEFAULTS, **self._stated()), a.latent if "latent" in mixers else None
        return dataclasses.replace(a, delta=delta, latent=latent, block_pattern=pattern)

    def conflicts(self, stored: Architecture) -> list[str]:
        """Return what the flags say against a stored model's layers."""
        if stored.delta is None:
            return [f"{_VARIANT} asks for such layers, but it has none"] if self.experimental_attention_variant else []
        found = [
            f"{dashed(name)} asks for {getattr(self, name)}, but it has {getattr(stored.delta, field)}"
            for name, field in _FIELDS.items()
            if getattr(self, name) not in (None, getattr(stored.delta, field))
        ]
        linear = [stored.block_spec(layer).mixer.name == "delta" for layer in range(stored.num_layers)]
        if self.linear_attention_freq is not None and self._layers(stored.num_layers) != linear:
            found.append(f"--linear-attention-freq asks for other layers than its {list(map(int, linear))!r:.160}")
        return found

    def without_effect(self, a: Architecture) -> list[str]:
        given = [dashed(name) for name in ("linear_attention_freq", *_FIELDS) if getattr(self, name) is not None]
        return [f"without {_VARIANT}, {' '.join(given)} has no effect."] if given and a.delta is None else []

    def _stated(self) -> dict[str, int]:
        return {field: getattr(self, name) for name, field in _FIELDS.items() if getattr(self, name) is not None}

    def _layers(self, count: int) -> list[bool]:
        pattern = read_layer_pattern("--linear-attention-freq", self.linear_attention_freq or "1")
        if isinstance(pattern, int):
            return [(layer + 1) % pattern != 0 for layer in range(count)]
        check_length("--linear-attention-freq", pattern, count)
        return [bool(entry) for entry in pattern]
