"""Rotary settings in config.json. Both spellings are read; that of transformers 4 is written, since 5 reads it too."""

import math
from typing import Any

from anyshard.checkpoint.huggingface.family import Json, unsupported
from anyshard.config.architecture import Architecture, RopeScaling
from anyshard.config.records import fits

ROPE_KEYS = (
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
_OWN_KEYS = {
    "linear": (),
    "dynamic": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_fast", "beta_slow", "attention_factor"),
    "longrope": ("attention_factor",),
}


def read_rope(config: Json, base: float | None = None, fraction: float | None = None) -> Json:
    """Return the rotary fields. Only a family that passes its default `fraction` can rotate part of a head."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise unsupported(key, given)
    rope: Json = {name: value for name, value in given.items() if value is not None}
    rotated = rope.get("partial_rotary_factor") or fraction or config.get("partial_rotary_factor") or 1.0
    if fraction is None and rotated != 1:
        raise unsupported("partial_rotary_factor", rotated)
    return {
        "positions": "rope",
        "rope_base": float(rope.get("rope_theta") or base or config.get("rope_theta") or 10000),
        "rotary_fraction": float(rotated),
        "rope_scaling": _read_scaling(config, key, rope),
    }


def write_rope(architecture: Architecture) -> Json:
    scaling, written = architecture.rope_scaling, None
    if scaling and scaling.kind == "longrope":
        return {"rope_theta": float(architecture.rope_base), **_write_longrope(scaling, architecture.max_positions)}
    if scaling:
        own = {name: float(getattr(scaling, name)) for name in _OWN_KEYS[scaling.kind] if getattr(scaling, name)}
        written = {"rope_type": scaling.kind, "factor": float(scaling.factor), **own}
        if _OWN_KEYS[scaling.kind]:
            written["original_max_position_embeddings"] = scaling.original_positions
        if not scaling.truncate:
            written["truncate"] = False
    return {"rope_theta": float(architecture.rope_base), "rope_scaling": written}


def with_mrope(written: Json, original: Json) -> Json:
    """Keep how the original shares the channels among an image's axes. Text does not depend on it, but images do."""
    rope = original.get("rope_scaling") or original.get("rope_parameters") or {}
    if not (axes := {key: value for key, value in rope.items() if key.startswith("mrope_")}):
        return written
    own = {key: written[key] for key in ("rope_theta", "partial_rotary_factor") if key in written}
    parameters = (written.get("rope_scaling") or {"rope_type": "default"}) | own | axes
    return {key: value for key, value in written.items() if key not in (*own, "rope_scaling")} | {
        "rope_parameters": parameters
    }


def _write_longrope(scaling: RopeScaling, longest: int) -> Json:
    """Phi-3's config in transformers 4 refuses any key beyond the first three, so others are written only if needed."""
    written: Json = {
        "type": "longrope",
        "short_factor": list(scaling.short_factors),
        "long_factor": list(scaling.long_factors),
    }
    if scaling.factor != longest / scaling.original_positions:
        written["factor"] = scaling.factor
    if scaling.attention_factor:
        written["attention_factor"] = scaling.attention_factor
    return {"rope_scaling": written, "original_max_position_embeddings": scaling.original_positions}


def _read_factors(key: str, rope: Json, name: str) -> tuple[float, ...]:
    factors = rope.get(name)
    if not isinstance(factors, list) or not all(fits(float, factor) for factor in factors):
        raise unsupported(f"{key}.{name}", factors)
    return tuple(map(float, factors))


def _read_scaling(config: Json, key: str, rope: Json) -> RopeScaling | None:
    kind: Any = rope.get("rope_type", rope.get("type", "default"))
    if kind == "su":  # LongRoPE's name in the first releases of Phi-3.
        kind = "longrope"
    if kind == "default":
        return None
    if kind not in _OWN_KEYS:
        raise unsupported(f"the type of {key}", kind)
    longest = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings", longest)
    if not isinstance(original, int) or original < 1:
        raise unsupported("original_max_position_embeddings", original)
    factor = rope.get("factor", longest / original if kind in ("yarn", "longrope") else None)
    if not isinstance(factor, int | float) or not 0 < factor < math.inf:
        raise unsupported(f"{key}.factor", factor)
    fields: Json = {name: float(rope[name]) for name in _OWN_KEYS[kind] if name in rope}
    if _OWN_KEYS[kind]:
        fields["original_positions"] = original
    if kind == "longrope":
        fields |= {f"{name}s": _read_factors(key, rope, name) for name in ("short_factor", "long_factor")}
    if kind == "yarn":
        fields["truncate"] = bool(rope.get("truncate", True))
    if kind == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(factor, 1))
        fields.setdefault("attention_factor", (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return RopeScaling(kind, float(factor), **fields)
