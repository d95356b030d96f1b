"""What a model is, whatever its layout or file format."""

import dataclasses
import typing
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from anyshard.config.fields import defaults_tagged, tagged
from anyshard.config.hosted import Hosted
from anyshard.config.layers import Balancing, Delta, Experts, Latent
from anyshard.config.lora import Lora as Lora
from anyshard.config.records import fits, later_field, read_record, unstored_field, write_record
from anyshard.errors import InputError
from anyshard.extension.bundle import NO_EXTENSIONS, Extensions

MAX_LAYERS = 10_000
Activation = Literal["gelu", "gelu_tanh", "silu", "relu", "squared_relu", "identity", "quick_gelu"]


@dataclass(frozen=True)
class RopeScaling:
    """How rotary frequencies are stretched. The names and formulas are those of `transformers`."""

    kind: Literal["linear", "llama3", "yarn", "dynamic", "longrope"]
    factor: float
    original_positions: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    _: KW_ONLY
    truncate: bool = later_field(True, version=4)
    """Whether YaRN's ramp begins and ends at whole channels."""
    short_factors: tuple[float, ...] = later_field((), version=4)
    long_factors: tuple[float, ...] = later_field((), version=4)
    """LongRoPE's divisors of each frequency, in sequences within `original_positions` and in longer ones."""


@dataclass(frozen=True)
class SublayerSpec:
    name: str
    """Of a file in `model/sublayers`."""
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """That file's own, as JSON."""


@dataclass(frozen=True)
class BlockSpec:
    """A kind of block: what mixes the tokens, and what then works on each."""

    mixer: SublayerSpec = SublayerSpec("attention")
    feed_forward: SublayerSpec = SublayerSpec("mlp")


def pattern_of(mixers: Sequence[str], feed_forwards: Sequence[str]) -> tuple[BlockSpec, ...]:
    """Return the shortest `block_pattern` with these kinds of sublayer, given for every layer."""
    blocks = [BlockSpec(SublayerSpec(a), SublayerSpec(b)) for a, b in zip(mixers, feed_forwards, strict=True)]
    period = next(size for size in range(1, len(blocks) + 1) if blocks[size:] == blocks[:-size])
    return () if blocks[:period] == [BlockSpec()] else tuple(blocks[:period])


@dataclass(frozen=True)
class Architecture:
    """The settings of the one transformer. The defaults describe GPT-2.

    Tags: `stored` settings only say how files hold the model, and `free` ones cost no time or memory. `dropout` and
    `heads` leave the hidden states of an evaluation alone. `rope` needs rotary positions, and `context` stretches them.
    `training` settings only add to the gradient.
    """

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    """Rows of the embedding. All of them take part in the softmax."""
    max_positions: int = field(metadata={"tags": ("context",)})
    family: str | None = tagged(None, "stored")
    """The Hugging Face `model_type` that the model came from, which an export prefers."""

    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_eps: float = tagged(1e-5, "free")
    norm_plus_one: bool = tagged(False, "free")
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
    rope_base: float = tagged(10000.0, "context", "rope", "free")
    rotary_fraction: float = tagged(1.0, "rope")
    rotary_interleaved: bool = tagged(False, "stored")
    """Megatron files pair neighbouring channels. The logical tensors always pair j with j + rotary_dim / 2."""
    rope_scaling: RopeScaling | None = tagged(None, "context", "rope", "free")
    causal: bool = True
    sliding_window: int | None = None
    """Positions that a token sees, itself included."""
    full_attention_layers: tuple[int, ...] = ()
    """Layers that the sliding window does not apply to."""
    token_types: int = 0

    embedding_dropout: float = tagged(0.0, "dropout")
    attention_dropout: float = tagged(0.0, "dropout")
    hidden_dropout: float = tagged(0.0, "dropout")
    lima_dropout: bool = tagged(False, "dropout")
    """Hidden dropout rises linearly from 0 in the first layer."""

    lm_head: bool = tagged(True, "heads")
    tied: bool = True
    head_transform: Activation | None = None
    """BERT's head: a dense layer, this activation and a norm before the output matrix, and a bias after it."""
    pooler: bool = tagged(False, "heads")
    sentence_head: bool = tagged(False, "heads")
    num_labels: int = tagged(0, "heads")
    """Outputs of the classifier on the pooler; 1 for multiple choice."""
    score_head: Literal["linear", "mlp"] | None = tagged(None, "heads")
    """A scalar per token, for reward and value models. mlp is ChatLearn's two layers with a ReLU."""
    lora: Lora | None = None

    _: KW_ONLY
    block_pattern: tuple[BlockSpec, ...] = later_field((), version=2)
    """The kinds of block, repeated through the layers. Without one, each is attention and an MLP."""
    norm_before_positions: bool = later_field(False, version=2)
    """The embedding's norm sees the words alone, as in BigScience's fork. BERT's sees their sum with the positions."""

    experts: Experts | None = later_field(None, version=4)
    """Of the sublayers that `block_pattern` calls "experts", as the next two are of "latent" and "delta"."""
    latent: Latent | None = later_field(None, version=4)
    delta: Delta | None = later_field(None, version=4)
    balancing: Balancing = later_field(Balancing(), version=4, tags=("training",))
    prediction_depths: int = later_field(0, version=4)
    """Multi-token prediction: further blocks after the final norm, each predicting one token further ahead."""
    prediction_loss: float = later_field(0.0, version=4, tags=("training",))
    """The coefficient of their mean cross-entropy. At 0 they are only kept, and take no memory on a device."""

    score_scale: float | None = later_field(None, version=4, tags=("free",))
    """Multiplies attention scores in place of 1 / sqrt(head_dim)."""
    score_cap: float | None = later_field(None, version=4)
    """A soft cap c turns each attention score x into c tanh(x / c)."""
    sinks: Literal["learned", "zero"] | None = later_field(None, version=4)
    """A logit for each head that joins only the denominator of the softmax."""
    attention_gate: bool = later_field(False, version=4)
    """The heads' output is multiplied by the sigmoid of one more projection."""
    qk_norm_whole: bool = later_field(False, version=4)
    """`qk_norm` spans all heads of a projection."""
    clip_qkv: float | None = later_field(None, version=4)
    """Clamps queries, keys and values, after their norms."""

    unrotated_layers: tuple[int, ...] = later_field((), version=4, tags=("rope",))
    window_rope_base: float | None = later_field(None, version=4, tags=("rope", "free"))
    """If given, layers with a window rotate by this base, and without `rope_scaling`."""
    input_norms: bool = later_field(True, version=4)
    output_norms: bool = later_field(False, version=4)
    """Whether each branch of a block has a norm on its input, and on its output."""
    embedding_scale: float = later_field(1.0, version=4, tags=("free",))
    branch_scale: float = later_field(1.0, version=4, tags=("free",))
    logit_scale: float = later_field(1.0, version=4, tags=("free",))
    """These three multiply the embedded tokens, each branch's output and the logits."""
    logit_cap: float | None = later_field(None, version=4)
    """A soft cap on the logits, after their scale."""
    activation_clamp: float | None = later_field(None, version=4)
    """In a gated MLP, the gate is clamped from above and the other half both ways."""
    glu_offset: float = later_field(0.0, version=4)
    """Is then added to that other half."""

    hosted: Hosted | None = later_field(None, version=5)
    """Set if the layers are those of a class of `transformers`."""
    extensions: Extensions = unstored_field(NO_EXTENSIONS)
    """Where the classes of users' layers and families are found."""

    def __post_init__(self) -> None:
        for each in dataclasses.fields(self):
            value, is_size = getattr(self, each.name), each.default is dataclasses.MISSING
            scalar = each.type in (int, float, bool) or typing.get_origin(each.type) is Literal
            most = MAX_LAYERS if each.name == "num_layers" else 2**31
            if (scalar and not fits(each.type, value)) or (is_size and not 1 <= value <= most):
                raise InputError(f"the model's {each.name} is {value!r:.80}, which no model can have.")
        if max(self.embedding_dropout, self.attention_dropout, self.hidden_dropout) >= 1:
            raise InputError("the model's dropout is 1 or more, which would drop everything.")
        if not 0 <= self.prediction_depths <= MAX_LAYERS or not self.prediction_loss >= 0:
            raise InputError("the model's prediction depths, or the weight of their loss, are out of any range.")
        if self.prediction_depths and not self.causal:
            raise InputError(
                "multi-token prediction needs a decoder, but this model attends both ways; drop --mtp-num-layers."
            )
        if self.num_heads % self.num_kv_heads:
            raise InputError(
                f"{self.num_heads} attention heads cannot share {self.num_kv_heads} key-value heads; "
                "set --num-query-groups to a divisor of --num-attention-heads."
            )
        kinds = {spec.name for block in self.block_pattern for spec in (block.mixer, block.feed_forward)}
        for name in ("experts", "latent", "delta"):
            if (name in kinds) != (getattr(self, name) is not None):
                raise InputError(f"the model's layers and its settings disagree on whether it has {name} sublayers.")
        self._check_attention()
        if self.positions == "rope" and (self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim):
            raise InputError(
                f"rotary positions would turn {self.rotary_dim} of a head's {self.head_dim} channels; "
                "choose --kv-channels and --rotary-percent so that the number is even."
            )
        self._check_block()
        if self.positions == "rope" and (scaling := self.rope_scaling) and scaling.kind == "longrope":
            factors, pairs = (scaling.short_factors, scaling.long_factors), self.rotary_dim // 2
            if any(len(own) != pairs or not all(factor > 0 for factor in own) for own in factors):
                raise InputError(f"longrope needs {pairs} positive numbers as short_factor, and as long_factor.")

    def _check_block(self) -> None:
        if (self.output_norms or not self.input_norms) and (self.block != "pre_norm" or self.residual_after_norm):
            raise InputError("norms on a branch's output, or none on its input, need the usual sequential block.")
        if (self.activation_clamp is not None or self.glu_offset) and not self.gated:
            raise InputError(
                "--activation-func-clamp-value and --glu-linear-offset act on a gated MLP; "
                "add --quick-geglu or --swiglu, or drop them."
            )
        for name in ("logit_scale", "logit_cap", "activation_clamp", "window_rope_base"):
            if (value := getattr(self, name)) is not None and not (fits(float, value) and value > 0):
                raise InputError(f"the model's {name} is {value!r:.80}; it must be a positive number.")

    def _check_attention(self) -> None:
        for name in ("score_scale", "score_cap", "clip_qkv"):
            if (value := getattr(self, name)) is not None and not (fits(float, value) and value > 0):
                raise InputError(f"the model's {name} is {value!r:.80}, which no model can have; it must be above 0.")
        if self.delta and not self.causal:
            raise InputError("gated-delta layers read in one direction, so an encoder cannot have them; use a decoder.")
        if self.latent:
            for name in ("qk_norm", "attention_gate", "clip_qkv"):
                if getattr(self, name):
                    raise InputError(f"latent attention cannot have {name}; drop one of the two.")
            if self.num_kv_heads != self.num_heads:
                raise InputError("latent attention has a key and a value for every head; drop --group-query-attention.")
            if self.latent.rotated_dim > self.head_dim:
                raise InputError(f"a head of {self.head_dim} channels cannot have {self.latent.rotated_dim} rotated.")

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def rotary_dim(self) -> int:
        return self.latent.rotated_dim if self.latent else int(self.head_dim * self.rotary_fraction)

    @property
    def depth_layers(self) -> range:
        """The numbers of the extra prediction depths, as layers."""
        return range(self.num_layers, self.num_layers + self.prediction_depths)

    @property
    def trunk(self) -> "Architecture":
        """The same model without extra prediction depths."""
        return dataclasses.replace(self, prediction_depths=0, prediction_loss=0.0)

    @property
    def expert_layers(self) -> list[int]:
        """The extra prediction depths count on from the last layer."""
        layers = range(self.num_layers + self.prediction_depths)
        return [layer for layer in layers if self.block_spec(layer).feed_forward.name == "experts"]

    @property
    def longest_short_sequence(self) -> int | None:
        """Under LongRoPE, all tokens of a longer sequence rotate otherwise, so it shares nothing with a short one."""
        scaling = self.rope_scaling if self.positions == "rope" else None
        return scaling.original_positions if scaling and scaling.kind == "longrope" else None

    @property
    def ties_head(self) -> bool:
        return self.lm_head and self.tied

    def block_spec(self, layer: int) -> BlockSpec:
        """An extra prediction depth has the last layer's kind."""
        layer = min(layer, self.num_layers - 1)
        return self.block_pattern[layer % len(self.block_pattern)] if self.block_pattern else BlockSpec()

    def idle_fields(self, other: "Architecture") -> set[str]:
        """Return the fields in which the two may differ and still give the same logits."""
        names = set(defaults_tagged(self, "stored", "unstored", "dropout", "training"))
        if self.positions != "rope" or other.positions != "rope":
            names.update(defaults_tagged(self, "rope"))
        if not self.lm_head:
            names |= {"tied", "head_transform", "logit_scale", "logit_cap"}
        if all(self.rotary(layer) == other.rotary(layer) for layer in range(self.num_layers)):
            names |= {"rope_base", "rope_scaling", "window_rope_base", "unrotated_layers"}
        if all(self.window(layer) == other.window(layer) for layer in range(self.num_layers)):
            names |= {"sliding_window", "full_attention_layers"}
        return names

    def window(self, layer: int) -> int | None:
        return None if min(layer, self.num_layers - 1) in self.full_attention_layers else self.sliding_window

    def rotary(self, layer: int) -> tuple[float, RopeScaling | None] | None:
        """Return the base and the scaling of a layer's rotary positions, if it has any."""
        if self.positions != "rope" or min(layer, self.num_layers - 1) in self.unrotated_layers:
            return None
        if self.window_rope_base and self.window(layer):
            return self.window_rope_base, None
        return self.rope_base, self.rope_scaling

    def to_json(self) -> dict[str, Any]:
        return write_record(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Architecture":
        return read_record(cls, dict(values))
