"""Granite 3: Llama with constant factors on the embedding, the branches, the scores and the logits."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.llama import LLAMA
from anyshard.checkpoint.huggingface.family import Json, positive
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.config.architecture import Architecture

_FACTORS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


def _read(config: Json) -> Json:
    embedding, branch, score, logits = (float(positive(config, key)) for key in _FACTORS)
    head_dim = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
    return LLAMA.read(config) | {
        "embedding_scale": embedding,
        "branch_scale": branch,
        "score_scale": None if score == head_dim**-0.5 else score,
        "logit_scale": 1 / logits,
    }


def _write(a: Architecture) -> Json:
    # The reciprocal of a reciprocal can be off in its last digit.
    rounded = float(f"{1 / a.logit_scale:.15g}")
    divisor = rounded if 1 / rounded == a.logit_scale else 1 / a.logit_scale
    factors = a.embedding_scale, a.branch_scale, a.score_scale or a.head_dim**-0.5, divisor
    return {"attention_bias": a.qkv_bias, "mlp_bias": a.mlp_bias, **write_rope(a), **dict(zip(_FACTORS, factors))}


GRANITE = replace(
    LLAMA,
    model_type="granite",
    class_name="Granite",
    keys={**LLAMA.keys, **dict.fromkeys(_FACTORS, (None, 1.0))},
    read=_read,
    write=_write,
    scores=False,
)
