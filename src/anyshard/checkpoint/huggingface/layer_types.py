"""Models whose layers alternate between a sliding window and full attention, perhaps with a rotary base for each."""

from collections.abc import Callable

from anyshard.checkpoint.huggingface.family import Json, unsupported
from anyshard.checkpoint.huggingface.rope import read_rope, write_rope
from anyshard.config.architecture import Architecture

FULL, SLIDING = "full_attention", "sliding_attention"


def read_layer_types(config: Json, slides: Callable[[int], bool]) -> Json:
    """slides: whether a layer has the window in a config that lists no `layer_types`."""
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types") or [SLIDING if slides(layer) else FULL for layer in layers]
    if len(kinds) != len(layers) or set(kinds) - {FULL, SLIDING}:
        raise unsupported("layer_types", kinds)
    if config["sliding_window"] is None or SLIDING not in kinds:
        return {}
    full = tuple(layer for layer in layers if kinds[layer] == FULL)
    return {"sliding_window": config["sliding_window"], "full_attention_layers": full}


def write_layer_types(a: Architecture) -> Json:
    # transformers builds a window's mask even where no layer uses it.
    kinds = [SLIDING if a.window(layer) else FULL for layer in range(a.num_layers)]
    return {"layer_types": kinds, "sliding_window": a.sliding_window or a.max_positions}


def read_rope_by_type(config: Json, window_base: float) -> Json:
    """Older files give `rope_theta` and `rope_scaling` for full layers, and leave the others at `window_base`."""
    nested = config.get("rope_parameters") or {}
    if not set(nested) <= {FULL, SLIDING}:
        raise unsupported("rope_parameters", nested)
    full = (nested.get(FULL) or {}) | (config.get("rope_scaling") or {})
    windowed = read_rope(config | {"rope_scaling": None, "rope_parameters": nested.get(SLIDING)}, base=window_base)
    if windowed["rope_scaling"]:
        raise unsupported(f"rope_parameters.{SLIDING}", nested[SLIDING])
    fields = read_rope(config | {"rope_scaling": None, "rope_parameters": full})
    return fields | {"window_rope_base": windowed["rope_base"]}


def write_rope_by_type(a: Architecture) -> Json:
    """Return both spellings: transformers 4 reads only the older, in which some families have no base for windows."""
    older = write_rope(a)
    full = {"rope_type": a.rope_scaling.kind if a.rope_scaling else "default", "rope_theta": older["rope_theta"]}
    full |= older["rope_scaling"] or {}
    full |= {key: value for key, value in older.items() if key == "original_max_position_embeddings"}
    windowed = {"rope_type": "default", "rope_theta": float(a.window_rope_base or a.rope_base)}
    return older | {"rope_parameters": {FULL: full, SLIDING: windowed}}
