"""The flags that describe a model, and how they become an Architecture."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from anyshard.config.architecture import Architecture, Lora, RopeScaling
from anyshard.config.attention import AttentionConfig
from anyshard.config.delta import DeltaConfig
from anyshard.config.experts import ExpertConfig
from anyshard.config.fields import Section, dashed, defaults_tagged, flag
from anyshard.config.hosted import Implementation
from anyshard.config.lora_flags import check_modules_to_save, with_lora_flags
from anyshard.config.prediction import PredictionConfig
from anyshard.config.upcycling import UpcyclingConfig
from anyshard.errors import InputError

_GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "liglu": "identity"}
_POSITIONS = {"learned_absolute": "learned", "absolute": "learned", "rotary": "rope", "yarn": "rope"}
_SAME_VALUE = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "ffn_hidden_size",
    "num_attention_heads": "num_heads",
    "kv_channels": "head_dim",
    "max_position_embeddings": "max_positions",
    "norm_epsilon": "norm_eps",
    "rotary_base": "rope_base",
    "rotary_percent": "rotary_fraction",
    "attention_dropout": "attention_dropout",
    "score_head": "score_head",
    "activation_func_clamp_value": "activation_clamp",
    "glu_linear_offset": "glu_offset",
}
_SWITCHES: dict[str, dict[str, Any]] = {
    "swiglu": {"gated": True, "activation": "silu"},
    "quick_geglu": {"gated": True, "activation": "quick_gelu"},
    "squared_relu": {"activation": "squared_relu"},
    "openai_gelu": {"activation": "gelu_tanh"},
    "apply_layernorm_1p": {"norm_plus_one": True},
    "qk_layernorm": {"qk_norm": True},
    "embed_layernorm": {"embedding_norm": True},
    "add_qkv_bias": {"qkv_bias": True},
    "untie_embeddings_and_output_weights": {"tied": False},
    "rotary_interleaved": {"rotary_interleaved": True},
    "apply_residual_connection_post_layernorm": {"residual_after_norm": True},
    "use_post_ln": {"block": "post_norm", "final_norm": False},
    "lima_dropout": {"lima_dropout": True},
}
_OF_YARN = (
    *("rotary_scaling_factor", "yarn_original_max_position_embeddings", "yarn_beta_fast", "yarn_beta_slow"),
    *("mscale", "mscale_all_dim", "no_yarn_correction_range_round_to_int"),
)
_ADJUSTABLE = {*defaults_tagged(Architecture, "dropout"), "score_head"}
_ADJUSTABLE_WITHOUT_TABLE = set(defaults_tagged(Architecture, "context"))


@dataclass(frozen=True)
class ModelConfig(Section):
    """Model"""

    hf_model: str | None = flag(
        None, "Hugging Face model (name or folder): architecture, tokenizer and weights.", form="path"
    )
    num_layers: int | None = flag(None, "Transformer blocks.", low=1)
    hidden_size: int | None = flag(None, "Width of the residual stream.", low=1)
    ffn_hidden_size: int | None = flag(None, "MLP width. Default: 4h, or 8h/3 with --swiglu.", low=1)
    num_attention_heads: int | None = flag(None, "Query heads.", low=1)
    kv_channels: int | None = flag(
        None, "Width of a head, except under latent attention. Default: hidden size / heads.", low=1
    )
    group_query_attention: bool = flag(False, "Share key-value heads; see --num-query-groups.")
    num_query_groups: int | None = flag(None, "Key-value heads, with --group-query-attention.", low=1)
    max_position_embeddings: int | None = flag(None, "Longest context. Default: --seq-length.", low=1)
    swiglu: bool = flag(False, "Gated MLP with SiLU.")
    glu_activation: Literal["swiglu", "geglu", "reglu", "liglu"] | None = flag(None, "Gated MLP of this kind.")
    quick_geglu: bool = flag(False, "Gated MLP with x sigmoid(1.702 x), as in GPT-OSS.")
    activation_func_clamp_value: float | None = flag(
        None, "In a gated MLP, clamp the gate from above and the other half both ways.", low=1e-9
    )
    glu_linear_offset: float | None = flag(None, "Then add this to that other half. Default: 0.", low=0)
    squared_relu: bool = flag(False, "Squared ReLU in place of GELU.")
    openai_gelu: bool = flag(False, "The tanh form of GELU, which is also the default with biases.")
    no_bias_gelu_fusion: bool = flag(False, "The exact form of GELU, as Megatron's unfused kernel computes.")
    normalization: Literal["LayerNorm", "RMSNorm"] | None = flag(None, "Default: LayerNorm.")
    norm_epsilon: float | None = flag(None, "Default: 1e-5.", aliases=("layernorm_epsilon",), low=0)
    apply_layernorm_1p: bool = flag(False, "Store each norm's gain minus one.")
    qk_layernorm: bool = flag(False, "Normalise queries and keys per head.")
    embed_layernorm: bool = flag(
        False, "A norm on the words' embedding; with --use-post-ln, on its sum with the positions."
    )
    disable_bias_linear: bool = flag(False, "No biases in linear layers.")
    add_qkv_bias: bool = flag(False, "Keep the query, key and value biases.")
    untie_embeddings_and_output_weights: bool = flag(False, "A separate output matrix.")
    position_embedding_type: (
        Literal["learned_absolute", "absolute", "rope", "rotary", "yarn", "alibi", "none"] | None
    ) = flag(None, "Default: learned_absolute.")
    rotary_base: float | None = flag(None, "Default: 10000.", aliases=("rope_theta",), low=1)
    rotary_percent: float | None = flag(None, "Share of a head that is rotated. Default: 1.", low=0, high=1)
    rotary_interleaved: bool = flag(False, "Megatron files of this model pair neighbouring channels.")
    rotary_seq_len_interpolation_factor: float | None = flag(None, "Divide positions by this.", low=1)
    use_rope_scaling: bool = flag(False, "Llama 3's frequency scaling.")
    rope_scaling_factor: float = flag(8.0, "The factor of --use-rope-scaling.", low=1)
    rope_type: Literal["rope", "yarn"] | None = flag(
        None, "yarn stretches rotary positions by YaRN's rule. It is the default under latent attention."
    )
    rotary_scaling_factor: float = flag(1.0, "YaRN: how many times longer the context becomes.", low=1)
    yarn_original_max_position_embeddings: int = flag(4096, "YaRN: the context before it was stretched.", low=1)
    yarn_beta_fast: float = flag(32.0, "YaRN: channels that turn this often in that context stay.", low=1e-9)
    yarn_beta_slow: float = flag(1.0, "YaRN: channels that turn this seldom are stretched in full.", low=1e-9)
    no_yarn_correction_range_round_to_int: bool = flag(False, "YaRN: do not round those two bounds to whole channels.")
    mscale: float = flag(1.0, "YaRN: queries and keys grow by 1 + 0.1 x this x ln(factor).", low=0)
    mscale_all_dim: float = flag(
        0.0,
        "YaRN: they shrink by the same formula with this value, and latent attention's scores grow by its square.",
        low=0,
    )
    window_size: tuple[int, ...] = flag((), "W,0: attend to W earlier tokens and the token itself.", low=0)
    apply_residual_connection_post_layernorm: bool = flag(False, "Take the residual from the norm's output.")
    parallel_attn: bool = flag(False, "Attention and MLP side by side.")
    parallel_layernorm: bool = flag(False, "With --parallel-attn, a norm for each branch.")
    use_post_ln: bool = flag(False, "Norms after the residual sums; needs the residual flag above.")
    attention_dropout: float | None = flag(None, "Default: the model's own; 0.1 for a new one.", low=0, high=0.999)
    hidden_dropout: float | None = flag(None, "Default: the model's own; 0.1 for a new one.", low=0, high=0.999)
    lima_dropout: bool = flag(False, "Raise hidden dropout linearly from 0 in the first layer.")
    init_method_std: float = flag(0.02, "Standard deviation of new weights.", low=0)
    init_method_xavier_uniform: bool = flag(False, "Xavier-uniform matrices in the blocks.")
    make_vocab_size_divisible_by: int = flag(128, "Padding of Megatron exports; training needs none.", low=1)
    score_head: Literal["linear", "mlp"] | None = flag(
        None, "Of a reward model: linear as in transformers, mlp as in ChatLearn. Default: the stored one, or linear."
    )
    lora_rank: int | None = flag(None, "Freeze the model and train low-rank adapters of this rank.", low=1)
    lora_alpha: float | None = flag(None, "Scale adapters by alpha / rank. Default: stored, or 2 x rank.", low=0)
    lora_dropout: float | None = flag(None, "Dropout on the adapters' input. Default: stored, or 0.", low=0, high=0.999)
    lora_targets: tuple[str, ...] = flag(
        (), f"all-linear, or any of {', '.join(Lora.targets)}, or their names in PEFT. Default: stored, or those seven."
    )
    implementation: Implementation = dataclasses.field(default_factory=Implementation, kw_only=True)
    attention: AttentionConfig = dataclasses.field(default_factory=AttentionConfig, kw_only=True)
    delta: DeltaConfig = dataclasses.field(default_factory=DeltaConfig, kw_only=True)
    experts: ExpertConfig = dataclasses.field(default_factory=ExpertConfig, kw_only=True)
    upcycling: UpcyclingConfig = dataclasses.field(default_factory=UpcyclingConfig, kw_only=True)
    prediction: PredictionConfig = dataclasses.field(default_factory=PredictionConfig, kw_only=True)
    _: dataclasses.KW_ONLY
    lora_modules_to_save: tuple[str, ...] = flag((), "Train these whole beside the adapters: embedding, head.")
    lora_base_bits: int | None = flag(
        None, "QLoRA: hold the blocks' frozen matrices in 4 (NF4) or 8 bits; 16 for not. Default: stored, or 16.", low=4
    )

    def check(self) -> None:
        self.at_most_one("swiglu", "quick_geglu", "squared_relu", "openai_gelu")
        self.at_most_one("quick_geglu", "glu_activation")
        self.at_most_one("use_rope_scaling", "rotary_seq_len_interpolation_factor")
        self.at_most_one("parallel_attn", "use_post_ln")
        if self.use_post_ln and not self.apply_residual_connection_post_layernorm:
            raise InputError(
                "--use-post-ln alone is unsupported: epfLLM then takes the MLP's residual from before its norm. "
                "Add --apply-residual-connection-post-layernorm for the usual post-norm block."
            )
        if self.window_size and (len(self.window_size) != 2 or self.window_size[1]):
            raise InputError(f"--window-size is {self.window_size}; write W,0, since a decoder cannot look ahead.")
        if (self.num_query_groups or 1) > 1 and not self.group_query_attention:
            raise InputError("--num-query-groups counts only with --group-query-attention; add it, or drop both.")
        check_modules_to_save(self.lora_modules_to_save)
        if self.lora_base_bits not in (None, 4, 8, 16):
            raise InputError(f"--lora-base-bits is {self.lora_base_bits}; choose 4 or 8, or 16 for no quantisation.")
        if self._yarn and (self.use_rope_scaling or self.rotary_seq_len_interpolation_factor not in (None, 1)):
            raise InputError("YaRN and another scaling of rotary positions exclude each other; keep one.")
        latent = self.attention.multi_latent_attention
        idle = [name for name in _OF_YARN if getattr(self, name) != getattr(ModelConfig, name)]
        # Latent attention has YaRN by default, and scales its scores by these two under either type.
        if latent and (self.rope_type is None or self.mscale_all_dim):
            idle = [name for name in idle if self.rope_type and name not in ("rotary_scaling_factor", "mscale_all_dim")]
        if idle and not self._yarn:
            raise InputError(f"{dashed(idle[0])} has no effect without --rope-type yarn; add that, or drop it.")

    def _yarn_growth(self, scale: float) -> float:
        return 1 + 0.1 * scale * math.log(self.rotary_scaling_factor)

    @property
    def _yarn(self) -> RopeScaling | None:
        by_default = self.attention.multi_latent_attention and not self.rope_type and self.rotary_scaling_factor > 1
        if not (by_default or "yarn" in (self.rope_type, self.position_embedding_type)):
            return None
        factor, original = self.rotary_scaling_factor, self.yarn_original_max_position_embeddings
        grows, shrinks = self._yarn_growth(self.mscale), self._yarn_growth(self.mscale_all_dim)
        fast, slow = self.yarn_beta_fast, self.yarn_beta_slow
        yarn = RopeScaling("yarn", factor, original, beta_fast=fast, beta_slow=slow, attention_factor=grows / shrinks)
        return dataclasses.replace(yarn, truncate=not self.no_yarn_correction_range_round_to_int)

    def stated(self, stored: Architecture | None = None) -> dict[str, tuple[Any, str]]:
        """Return the Architecture fields that the flags state outright, each with the flag that states it."""
        by_flag = {name: {field: getattr(self, name)} for name, field in _SAME_VALUE.items()}
        by_flag["hidden_dropout"] = dict.fromkeys(("hidden_dropout", "embedding_dropout"), self.hidden_dropout)
        if self.disable_bias_linear:
            by_flag["disable_bias_linear"] = dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias"), False)
        by_flag |= {name: fields for name, fields in _SWITCHES.items() if getattr(self, name)}
        if self.group_query_attention:
            by_flag["num_query_groups"] = {"num_kv_heads": self.num_query_groups or 1}
        if self.glu_activation:
            by_flag["glu_activation"] = {"gated": True, "activation": _GATES[self.glu_activation]}
        if self.normalization:
            by_flag["normalization"] = {"norm": self.normalization.lower()}
        if kind := self.position_embedding_type:
            by_flag["position_embedding_type"] = {"positions": _POSITIONS.get(kind, kind)}
        if (factor := self.rotary_seq_len_interpolation_factor) and factor != 1:
            by_flag["rotary_seq_len_interpolation_factor"] = {"rope_scaling": RopeScaling("linear", factor)}
        if self.use_rope_scaling:
            by_flag["use_rope_scaling"] = {"rope_scaling": RopeScaling("llama3", self.rope_scaling_factor)}
        if self._yarn:
            by_flag["rope_type"] = {"positions": "rope", "rope_scaling": self._yarn}
        if self.window_size:
            by_flag["window_size"] = {"sliding_window": self.window_size[0] + 1}
        if self.parallel_attn:
            by_flag["parallel_attn"] = {"block": "parallel" if self.parallel_layernorm else "parallel_shared_norm"}
        stated = {
            field: (value, dashed(name))
            for name, fields in by_flag.items()
            for field, value in fields.items()
            if value is not None
        }
        growth = self._yarn_growth(self.mscale_all_dim) ** 2
        return self.attention.restated(stated, stored, growth if self._yarn or growth != 1 else None)

    def new_architecture(self, vocab_size: int, seq_length: int | None) -> Architecture:
        """Describe a model trained from scratch, with Megatron's defaults for what the flags leave open."""
        if not (self.num_layers and self.hidden_size and self.num_attention_heads):
            raise InputError(
                "no model is given; use --hf-model, --load, or --num-layers, --hidden-size and --num-attention-heads."
            )
        width, heads = self.hidden_size, self.num_attention_heads
        if width % heads and not (self.kv_channels or self.attention.multi_latent_attention):
            raise InputError(f"--hidden-size {width} is no multiple of {heads} heads; change it, or set --kv-channels.")
        if not (positions := self.max_position_embeddings or seq_length):
            raise InputError("a new model needs a context length; set --seq-length.")
        fused_gelu = not (self.no_bias_gelu_fusion or self.disable_bias_linear)
        defaults: dict[str, Any] = {
            "ffn_hidden_size": max(64, 8 * width // 3 // 64 * 64) if self.swiglu else 4 * width,
            "num_kv_heads": heads,
            "head_dim": width // heads,
            "vocab_size": vocab_size,
            "max_positions": positions,
            "activation": "gelu_tanh" if fused_gelu else "gelu",
            **dict.fromkeys(("attention_dropout", "hidden_dropout", "embedding_dropout"), 0.1),
        }
        stated = {field: value for field, (value, _) in self.stated().items()}
        a = self.experts.with_experts(Architecture(**(defaults | stated)))
        a = self.delta.with_delta(a)
        norm_first = a.embedding_norm and a.positions == "learned" and a.block != "post_norm"
        return self.with_adapters(dataclasses.replace(a, norm_before_positions=norm_first))

    def adapt_architecture(self, stored: Architecture, source: str, stored_wins: bool) -> Architecture:
        """Apply the flags to a stored model. Only dropout, the reach of positions and upcycling may change it."""
        adjustable = _ADJUSTABLE | (_ADJUSTABLE_WITHOUT_TABLE if stored.positions != "learned" else set())
        if stored.latent and not self.attention.softmax_scale:
            adjustable = adjustable | {"score_scale"}
        stored = self.upcycling.applied_to(stored, self.experts, adapters=bool(stored.lora or self.lora_rank))
        changes, conflicts = {}, [] if stored_wins else self.experts.conflicts(stored) + self.delta.conflicts(stored)
        for field, (value, name) in self.stated(stored).items():
            if field in adjustable:
                changes[field] = value
            elif field == "ffn_hidden_size" and self.upcycling.means_an_expert(value, stored):
                continue
            elif getattr(stored, field) != value and field != "rotary_interleaved" and not stored_wins:
                conflicts.append(f"{name} asks for {field} = {value}, but it has {getattr(stored, field)}")
        if conflicts:
            raise InputError(
                f"the flags contradict the model in {source}: {'; '.join(conflicts)}. "
                "Drop them, or add --use-checkpoint-args."
            )
        return self.with_adapters(dataclasses.replace(stored, **changes))

    def with_adapters(self, architecture: Architecture) -> Architecture:
        sizes = self.lora_rank, self.lora_alpha, self.lora_dropout
        return with_lora_flags(architecture, *sizes, self.lora_targets, self.lora_modules_to_save, self.lora_base_bits)
