"""What a model is, whatever its layout or file format."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from anyshard.config.records import fits, read_record
from anyshard.errors import InputError

MAX_LAYERS = 10_000
Activation = Literal["gelu", "gelu_tanh", "silu", "relu", "squared_relu", "identity"]


@dataclass(frozen=True)
class RopeScaling:
    """How rotary frequencies are stretched. The names and formulas are those of `transformers`."""

    kind: Literal["linear", "llama3", "yarn", "dynamic"]
    factor: float
    original_positions: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters on the named projections of every layer. All other block weights are frozen."""

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = ("query", "key", "value", "attention_output", "gate", "up", "down")
    tokens: tuple[int, ...] = ()
    """The ids whose rows of the embedding and the output matrix train too, since the base has never seen them."""


@dataclass(frozen=True)
class Architecture:
    """The settings of the one transformer. The defaults describe GPT-2."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    """Rows of the embedding. All of them take part in the softmax."""
    max_positions: int
    family: str | None = None
    """The Hugging Face `model_type` that the model came from, which an export prefers."""

    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_eps: float = 1e-5
    norm_plus_one: bool = False
    """The stored gain is the applied gain minus one."""
    qk_norm: bool = False
    embedding_norm: bool = False
    final_norm: bool = True
    block: Literal["pre_norm", "post_norm", "parallel", "parallel_shared_norm"] = "pre_norm"
    """post_norm: x = attention_norm(x + attention(x)), then x = mlp_norm(x + mlp(x))."""
    residual_after_norm: bool = False

    activation: Activation = "gelu_tanh"
    gated: bool = False
    qkv_bias: bool = True
    attention_output_bias: bool = True
    mlp_bias: bool = True

    positions: Literal["learned", "rope", "alibi", "none"] = "learned"
    rope_base: float = 10000.0
    rotary_fraction: float = 1.0
    rotary_interleaved: bool = False
    """Megatron files pair neighbouring channels. The logical tensors always pair j with j + rotary_dim / 2."""
    rope_scaling: RopeScaling | None = None
    causal: bool = True
    sliding_window: int | None = None
    """Positions that a token sees, itself included."""
    full_attention_layers: tuple[int, ...] = ()
    """Layers that the sliding window does not apply to."""
    token_types: int = 0

    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    lima_dropout: bool = False
    """Hidden dropout rises linearly from 0 in the first layer."""

    lm_head: bool = True
    tied: bool = True
    head_transform: Activation | None = None
    """BERT's head: a dense layer, this activation and a norm before the output matrix, and a bias after it."""
    pooler: bool = False
    sentence_head: bool = False
    num_labels: int = 0
    """Outputs of the classifier on the pooler; 1 for multiple choice."""
    score_head: Literal["linear", "mlp"] | None = None
    """A scalar per token, for reward and value models. mlp is ChatLearn's two layers with a ReLU."""
    lora: Lora | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, is_size = getattr(self, field.name), field.default is dataclasses.MISSING
            scalar = field.type in (int, float, bool) or typing.get_origin(field.type) is Literal
            most = MAX_LAYERS if field.name == "num_layers" else 2**31
            if (scalar and not fits(field.type, value)) or (is_size and not 1 <= value <= most):
                raise InputError(f"the model's {field.name} is {value!r:.80}, which no model can have.")
        if max(self.embedding_dropout, self.attention_dropout, self.hidden_dropout) >= 1:
            raise InputError("the model's dropout is 1 or more, which would drop everything.")
        if self.num_heads % self.num_kv_heads:
            raise InputError(
                f"{self.num_heads} attention heads cannot share {self.num_kv_heads} key-value heads; "
                "set --num-query-groups to a divisor of --num-attention-heads."
            )
        if self.positions == "rope" and (self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim):
            raise InputError(
                f"rotary positions would turn {self.rotary_dim} of a head's {self.head_dim} channels; "
                "choose --kv-channels and --rotary-percent so that the number is even."
            )

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_fraction)

    @property
    def ties_head(self) -> bool:
        return self.lm_head and self.tied

    def window(self, layer: int) -> int | None:
        return None if layer in self.full_attention_layers else self.sliding_window

    def to_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        if self.lora and not self.lora.tokens:
            del values["lora"]["tokens"]
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Architecture":
        return read_record(cls, dict(values))
