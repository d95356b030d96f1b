"""How files name a model's extra prediction depths. The causal classes of transformers pass over them."""

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from itertools import count, takewhile

from anyshard.checkpoint.huggingface.family import Family, Json, module_views
from anyshard.checkpoint.views import View
from anyshard.config.architecture import Architecture
from anyshard.model.tensors import model_tensors


@dataclass(frozen=True)
class DepthNames:
    count_key: str
    """Of config.json. transformers saves it without the tensors, so it proves nothing."""
    around: Mapping[str, str]
    """Stored module to logical module, for all but the block."""
    apart: str | None = None
    """The prefix of a single depth that lies outside the model. Otherwise depths follow its layers."""

    def starts(self, family: Family, layers: int, index: int) -> tuple[str, str]:
        """Return how the names begin in `around`, and in the block."""
        if self.apart:
            return self.apart, f"{self.apart}{family.layer_prefix}.{index}."
        start = f"{family.base}{family.layer_prefix}.{layers + index}."
        return start, start


_AFTER_THE_LAYERS = DepthNames(
    "num_nextn_predict_layers",
    {"enorm": "embedding_norm", "hnorm": "hidden_norm", "eh_proj": "merge", "shared_head.norm": "final_norm"},
)
_APART = DepthNames(
    "mtp_num_hidden_layers",
    {
        "pre_fc_norm_embedding": "embedding_norm",
        "pre_fc_norm_hidden": "hidden_norm",
        "fc": "merge",
        "norm": "final_norm",
    },
    apart="mtp.",
)
_NAMES = {
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite"), _AFTER_THE_LAYERS),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _APART),
}


def stored_depths(family: Family, layers: int, stored: Collection[str]) -> tuple[int, list[str]]:
    """Return how many depths there are among the stored names, and the names of their tensors."""
    if (names := _NAMES.get(family.model_type)) is None:
        return 0, []
    if names.apart:
        own = [name for name in stored if name.startswith(names.apart)]
        return min(len(own), 1), own
    every_start = (names.starts(family, layers, index)[0] for index in count())
    starts = tuple(takewhile(lambda start: start + "eh_proj.weight" in stored, every_start))
    return len(starts), [name for name in stored if name.startswith(starts)]


def why_not_held(family: Family, a: Architecture) -> str | None:
    """Return why the family's files have no place for the model's depths, if it has some."""
    names = _NAMES.get(family.model_type)
    if a.prediction_depths and names is None:
        return f"{family.model_type} has no prediction layers"
    one_with_attention = a.prediction_depths == 1 and a.block_spec(a.num_layers).mixer.name == "attention"
    if a.prediction_depths and names and names.apart and not one_with_attention:
        return f"{family.model_type} has one prediction layer, with full attention"
    return None


def depth_views(family: Family, a: Architecture, stored: Container[str] = ()) -> dict[str, View]:
    """Return the depths' own tensors by their stored names, as `Family.views` does the model's."""
    if not a.prediction_depths or why_not_held(family, a):
        return {}
    names, specs, views = _NAMES[family.model_type], model_tensors(a), dict[str, View]()
    for index, layer in enumerate(a.depth_layers):
        around, block = names.starts(family, a.num_layers, index)
        views |= module_views(a, specs, names.around, around, f"layers.{layer}.")
        views |= family.layer_views(a, specs, layer, block, stored)
    return views


def copy_views(family: Family, a: Architecture, depths: int) -> dict[str, View]:
    """Return the copies of the embedding and the output matrix that files keep in each of that many depths."""
    names = _NAMES.get(family.model_type)
    if names is None or names.apart or not depths:
        return {}
    specs, views = model_tensors(a), dict[str, View]()
    modules = {"embed_tokens": "embedding", "shared_head.head": "embedding" if a.tied else "head"}
    for index in range(depths):
        views |= module_views(a, specs, modules, names.starts(family, a.num_layers, index)[0], "")
    return views


def depth_config(family: Family, a: Architecture, original: Json) -> Json:
    """Return the key that counts the depths. original: the config that the model came with, if of this family."""
    names = _NAMES.get(family.model_type)
    if names is None or (not a.prediction_depths and (original or names.apart)):
        return {}
    return {names.count_key: 0 if why_not_held(family, a) else a.prediction_depths}
