"""Gemma 3: Gemma 2 with norms on queries and keys in place of the cap on scores, and a rotary base for its windows."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.gemma2 import GEMMA2, read_gemma_like, write_gemma_like
from anyshard.checkpoint.huggingface.family import Json, positive
from anyshard.checkpoint.huggingface.layer_types import read_layer_types, read_rope_by_type, write_rope_by_type
from anyshard.config.architecture import Architecture


def _read(config: Json) -> Json:
    return {
        **read_gemma_like(config | {"rope_parameters": None, "rope_scaling": None}),
        **read_rope_by_type(config, config["rope_local_base_freq"]),
        **read_layer_types(config, lambda layer: (layer + 1) % positive(config, "sliding_window_pattern") != 0),
        "qk_norm": True,
    }


def _write(a: Architecture) -> Json:
    own = {"rope_local_base_freq": float(a.window_rope_base or a.rope_base), "attn_logit_softcapping": None}
    return write_gemma_like(a) | write_rope_by_type(a) | own


GEMMA3_TEXT = replace(
    GEMMA2,
    model_type="gemma3_text",
    class_name="Gemma3",
    class_infix="Text",
    keys={
        **GEMMA2.keys,
        "vocab_size": ("vocab_size", 262208),
        "max_position_embeddings": ("max_positions", 131072),
        "attn_logit_softcapping": (None, None),
        "final_logit_softcapping": (None, None),
        "rope_theta": (None, 1e6),
        "rope_local_base_freq": (None, 1e4),
        "sliding_window_pattern": (None, 6),
    },
    read=_read,
    write=_write,
    # Its class in transformers takes a cap on scores and never applies it.
    required={**GEMMA2.required, "attn_logit_softcapping": None},
    layer={**GEMMA2.layer, "self_attn.q_norm": "query_norm", "self_attn.k_norm": "key_norm"},
)
