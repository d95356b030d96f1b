"""The flags of latent attention and of attention's other variants, with Megatron's names and defaults."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from anyshard.config.architecture import Architecture, pattern_of
from anyshard.config.fields import Section, dashed, flag
from anyshard.config.layer_pattern import check_length, read_layer_pattern
from anyshard.config.layers import Latent
from anyshard.errors import InputError

Stated = dict[str, tuple[Any, str]]
"""Fields of an Architecture, each with its value and the flag that states it."""

_SINKS = {"vanilla": None, "learnable": "learned", "off-by-one": "zero"}
_LATENT_FIELDS = {
    "q_lora_rank": "query_rank",
    "kv_lora_rank": "key_value_rank",
    "qk_pos_emb_head_dim": "rotated_dim",
    "v_head_dim": "value_dim",
}
_DEFAULT_LATENT, _DEFAULT_PLAIN_CHANNELS = Latent(0, 32, 64, 128, norm_eps=None), 128
_LATENT = "--multi-latent-attention"


@dataclass(frozen=True)
class AttentionConfig(Section):
    """Variants of attention"""

    multi_latent_attention: bool = flag(
        False, "Expand keys and values from a narrow latent, as DeepSeek does. --qk-layernorm then norms the latents."
    )
    q_lora_rank: int | None = flag(None, "Width of the queries' latent. Default: they have none.", low=1)
    kv_lora_rank: int | None = flag(None, "Width of the latent of keys and values. Default: 32.", low=1)
    qk_head_dim: int | None = flag(None, "Channels of a latent head's query and key that stay. Default: 128.", low=1)
    qk_pos_emb_head_dim: int | None = flag(None, "Further channels, which rotate. Default: 64.", low=2)
    v_head_dim: int | None = flag(None, "Channels of a latent head's value. Default: 128.", low=1)
    softmax_type: Literal["vanilla", "learnable", "off-by-one"] | None = flag(
        None, "Attention sinks: a learned logit for each head, or a logit of 0, joins the softmax's denominator."
    )
    softmax_scale: float | None = flag(None, "Multiplies the scores. Default: 1 / sqrt(--kv-channels).", low=1e-9)
    attention_output_gate: bool = flag(False, "Multiply the heads' output by the sigmoid of one more projection.")
    window_attn_skip_freq: str | None = flag(
        None, "N: every Nth layer ignores --window-size. Or a list such as '[1,0]*12', in which 1 has the window."
    )
    no_rope_freq: str | None = flag(
        None, "N: every Nth layer has no rotary positions. Or a list such as '[0,0,0,1]*9', in which 1 has none."
    )

    def check(self) -> None:
        self.at_most_one("multi_latent_attention", "attention_output_gate")
        # Megatron would drop the second in silence.
        self.at_most_one("multi_latent_attention", "softmax_scale")
        for name in ("window_attn_skip_freq", "no_rope_freq"):
            if getattr(self, name) is not None:
                read_layer_pattern(dashed(name), getattr(self, name))

    def restated(self, others: Stated, stored: Architecture | None, score_growth: float | None) -> Stated:
        """Add what these flags state to what the model's other flags do, some of which latent attention reads anew.

        score_growth: YaRN's factor on the scores of latent attention, if the flags say anything about YaRN.
        """
        stated, layers = dict(others), stored.num_layers if stored else others.get("num_layers", (0,))[0]
        if self.softmax_type:
            stated["sinks"] = _SINKS[self.softmax_type], "--softmax-type"
        if self.softmax_scale:
            stated["score_scale"] = self.softmax_scale, "--softmax-scale"
        if self.attention_output_gate:
            stated["attention_gate"] = True, "--attention-output-gate"
        if self.window_attn_skip_freq and ("sliding_window" in stated or (stored and stored.sliding_window)):
            stated["full_attention_layers"] = self._skipping("window_attn_skip_freq", 0, layers)
        if self.no_rope_freq:
            stated["unrotated_layers"] = self._skipping("no_rope_freq", 1, layers)
        if self.multi_latent_attention or (stored and stored.latent):
            self._state_latent(stated, stored, score_growth)
        return stated

    def without_effect(self, a: Architecture) -> list[str]:
        """Return a warning for each flag that is given and does nothing to this model."""
        reasons = dict.fromkeys([*_LATENT_FIELDS, "qk_head_dim"], not a.latent and "the model has no latent attention")
        reasons["window_attn_skip_freq"] = not a.sliding_window and "the model has no window"
        reasons["no_rope_freq"] = a.positions != "rope" and "the model has no rotary positions"
        return [f"{dashed(name)} has no effect: {why}." for name, why in reasons.items() if why and getattr(self, name)]

    def _skipping(self, name: str, skips: int, layers: int) -> tuple[tuple[int, ...], str]:
        """Return the layers that a pattern leaves out, and its flag. skips: their entry in a list."""
        pattern = read_layer_pattern(dashed(name), getattr(self, name))
        if isinstance(pattern, int):
            return tuple(range(pattern - 1, layers, pattern)), dashed(name)
        check_length(dashed(name), pattern, layers)
        return tuple(layer for layer, entry in enumerate(pattern) if entry == skips), dashed(name)

    def _state_latent(self, stated: Stated, stored: Architecture | None, score_growth: float | None) -> None:
        before, plain = _DEFAULT_LATENT, _DEFAULT_PLAIN_CHANNELS
        if stored and stored.latent:
            before, plain = stored.latent, stored.head_dim - stored.latent.rotated_dim
        changes = {field: getattr(self, name) for name, field in _LATENT_FIELDS.items() if getattr(self, name)}
        if stated.pop("qk_norm", None) and before.norm_eps is None:
            changes["norm_eps"] = stated.get("norm_eps", (Architecture.norm_eps,))[0]
        latent = dataclasses.replace(before, **changes)
        head_dim = (self.qk_head_dim or plain) + latent.rotated_dim
        stated["latent"], stated["head_dim"] = (latent, _LATENT), (head_dim, "--qk-head-dim")
        # Megatron's layer rotates whatever the type is, and the default type would add a table of positions to that.
        if stated.get("positions", ("rope" if stored else "learned",))[0] not in ("rope", "none"):
            raise InputError("latent attention has rotary positions and no others; set --position-embedding-type rope.")
        stated["positions"] = "rope", _LATENT
        for field in ("rotary_fraction", "rotary_interleaved"):
            if field in stated and stated[field][0] != getattr(Architecture, field):
                raise InputError(f"{stated[field][1]} cannot change how latent attention rotates; drop it.")
        if score_growth is not None:
            scale = score_growth / math.sqrt(stored.head_dim if stored else head_dim)
            stated["score_scale"] = None if score_growth == 1 else scale, "--mscale-all-dim"
        if stored is None:
            if "qkv_bias" in stated and stated["qkv_bias"][0]:
                raise InputError("Megatron's latent attention has no biases on its inputs; drop --add-qkv-bias.")
            stated["qkv_bias"], stated["block_pattern"] = (False, _LATENT), (pattern_of(["latent"], ["mlp"]), _LATENT)
