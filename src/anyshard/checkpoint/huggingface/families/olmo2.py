"""OLMo 2: each branch has its norm on the output, and the norms of queries and keys span all heads."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.llama import LLAMA, read_llama_like
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.rope import write_rope


def _read(config: Json) -> Json:
    bias = config["attention_bias"]
    norms = {"input_norms": False, "output_norms": True, "qk_norm": True, "qk_norm_whole": True}
    return read_llama_like(config, qkv_bias=bias, attention_output_bias=bias) | norms


OLMO2 = replace(
    LLAMA,
    model_type="olmo2",
    class_name="Olmo2",
    keys={**LLAMA.keys, "vocab_size": ("vocab_size", 50304), "rms_norm_eps": ("norm_eps", 1e-5)},
    read=_read,
    write=lambda a: {"attention_bias": a.qkv_bias} | write_rope(a),
    layer={
        **LLAMA.layer,
        "self_attn.q_norm": "query_norm",
        "self_attn.k_norm": "key_norm",
        "post_attention_layernorm": "attention_output_norm",
        "post_feedforward_layernorm": "mlp_output_norm",
    },
)
