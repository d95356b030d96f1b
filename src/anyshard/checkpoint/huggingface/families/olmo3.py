"""OLMo 3: OLMo 2 with a window in three layers of four. Only the others stretch their rotary positions."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.olmo2 import OLMO2
from anyshard.checkpoint.huggingface.family import Json
from anyshard.checkpoint.huggingface.layer_types import (
    read_layer_types,
    read_rope_by_type,
    write_layer_types,
    write_rope_by_type,
)

_BASE = 500000.0


def _read(config: Json) -> Json:
    return {
        **OLMO2.read(config | {"rope_parameters": None, "rope_scaling": None}),
        # As in transformers 5, `rope_theta` does not reach the layers with a window.
        **read_rope_by_type(config, _BASE),
        **read_layer_types(config, lambda layer: (layer + 1) % 4 != 0),
    }


OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    class_name="Olmo3",
    keys={**OLMO2.keys, "sliding_window": (None, 4096), "rope_theta": (None, _BASE)},
    read=_read,
    write=lambda a: OLMO2.write(a) | write_rope_by_type(a) | write_layer_types(a),
)
