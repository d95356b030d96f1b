"""Llama 2 and 3, Code Llama, SmolLM and the many models that share their classes."""

from anyshard.checkpoint.huggingface.family import Family, Json
from anyshard.checkpoint.huggingface.rope import read_rope, write_rope
from anyshard.config.architecture import Architecture


def read_llama_like(
    config: Json, *, qkv_bias: bool = False, attention_output_bias: bool = False, rotary_fraction: float | None = None
) -> Json:
    biases = {"qkv_bias": qkv_bias, "attention_output_bias": attention_output_bias, "mlp_bias": False}
    return {"norm": "rmsnorm", "gated": True, **biases, **read_rope(config, fraction=rotary_fraction)}


def _read(config: Json) -> Json:
    bias = config["attention_bias"]
    return read_llama_like(config, qkv_bias=bias, attention_output_bias=bias) | {"mlp_bias": config["mlp_bias"]}


def _write(architecture: Architecture) -> Json:
    config = {"attention_bias": architecture.qkv_bias, "mlp_bias": architecture.mlp_bias, **write_rope(architecture)}
    # LlamaConfig rejects such a width whatever head_dim says; without the key, the model falls to Mistral.
    return config | ({"head_dim": None} if architecture.hidden_size % architecture.num_heads else {})


LLAMA = Family(
    model_type="llama",
    class_name="Llama",
    keys={
        "vocab_size": ("vocab_size", 32000),
        "hidden_size": ("hidden_size", 4096),
        "intermediate_size": ("ffn_hidden_size", 11008),
        "num_hidden_layers": ("num_layers", 32),
        "num_attention_heads": ("num_heads", 32),
        "num_key_value_heads": ("num_kv_heads", None),
        "head_dim": ("head_dim", None),
        "hidden_act": ("activation", "silu"),
        "max_position_embeddings": ("max_positions", 2048),
        "rms_norm_eps": ("norm_eps", 1e-6),
        "tie_word_embeddings": ("tied", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "attention_bias": (None, False),
        "mlp_bias": (None, False),
    },
    read=_read,
    write=_write,
    required={"rope_interleaved": False, "is_causal": True},
    base="model.",
    trunk={"embed_tokens": "embedding", "norm": "final_norm"},
    layer_prefix="layers",
    layer={
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "query",
        "self_attn.k_proj": "key",
        "self_attn.v_proj": "value",
        "self_attn.o_proj": "attention_output",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_proj": "gate",
        "mlp.up_proj": "up",
        "mlp.down_proj": "down",
    },
    derived=("rotary_emb.inv_freq",),
)
