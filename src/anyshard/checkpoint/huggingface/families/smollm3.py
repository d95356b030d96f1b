"""SmolLM3: Llama without rotary positions in every fourth layer."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.llama import LLAMA
from anyshard.checkpoint.huggingface.family import Json, positive, unsupported
from anyshard.checkpoint.huggingface.layer_types import SLIDING, read_layer_types, write_layer_types
from anyshard.checkpoint.huggingface.rope import write_rope
from anyshard.config.architecture import Architecture


def _read(config: Json) -> Json:
    layers = range(config["num_hidden_layers"])
    # Despite the key's name, 1 is a layer that rotates.
    rotates = config.get("no_rope_layers")
    if rotates is None:
        rotates = [(layer + 1) % positive(config, "no_rope_layer_interval") != 0 for layer in layers]
    if len(rotates) < len(layers) or set(rotates) - {0, 1}:
        raise unsupported("no_rope_layers", rotates)
    windows = read_layer_types(config, lambda layer: config["use_sliding_window"] and not rotates[layer])
    return LLAMA.read(config) | windows | {"unrotated_layers": tuple(layer for layer in layers if not rotates[layer])}


def _write(a: Architecture) -> Json:
    kinds = write_layer_types(a)["layer_types"]
    return write_rope(a) | {
        "attention_bias": a.qkv_bias,
        "mlp_bias": a.mlp_bias,
        "no_rope_layers": [int(layer not in a.unrotated_layers) for layer in range(a.num_layers)],
        "layer_types": kinds,
        "use_sliding_window": SLIDING in kinds,
        "sliding_window": a.sliding_window,
    }


SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    class_name="SmolLM3",
    keys={
        **LLAMA.keys,
        "vocab_size": ("vocab_size", 128256),
        "hidden_size": ("hidden_size", 2048),
        "num_hidden_layers": ("num_layers", 36),
        "num_attention_heads": ("num_heads", 16),
        "num_key_value_heads": ("num_kv_heads", 4),
        "max_position_embeddings": ("max_positions", 32768),
        "tie_word_embeddings": ("tied", True),
        "rope_theta": (None, 2e6),
        "no_rope_layer_interval": (None, 4),
        "use_sliding_window": (None, False),
        "sliding_window": (None, None),
    },
    read=_read,
    write=_write,
)
