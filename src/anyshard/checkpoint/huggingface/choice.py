"""Choosing the family that computes a given model: the one whose config.json reads back as that model."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families import FAMILIES
from anyshard.checkpoint.huggingface.family import Family, Json
from anyshard.config.architecture import Architecture
from anyshard.errors import InputError


def choose_family(architecture: Architecture) -> tuple[Family, Architecture]:
    """Return a family and the model as it states it, perhaps with added biases or token types that are all zero."""
    if architecture.lora:
        raise InputError("a model with LoRA adapters has no Hugging Face family; merge the adapters first.")
    families = sorted(FAMILIES.values(), key=lambda family: family.model_type != architecture.family)
    families = [family for family in families if bool(family.experts) == bool(architecture.experts)]
    if not (architecture.causal or architecture.token_types):
        # transformers always looks a type up; a table of zeros changes nothing.
        architecture = replace(architecture, token_types=2)
    attention_biased = replace(architecture, qkv_bias=True, attention_output_bias=True)
    misses = []
    for candidate in (architecture, attention_biased, replace(attention_biased, mlp_bias=True)):
        for family in families:
            stated = _as_stated_by(family, candidate)
            if not (differences := _differences(candidate, stated)):
                return family, replace(candidate, head_transform=stated.head_transform)
            misses.append((family, differences))
    family, differences = min(misses, key=lambda miss: len(miss[1]))
    raise InputError(
        f"no Hugging Face family computes this model. The nearest is {family.class_name}, which cannot have "
        f"{', '.join(f'{name} = {value}' for name, value in differences.items())}. Keep it in another format."
    )


def _as_stated_by(family: Family, architecture: Architecture) -> Architecture:
    a, fields = architecture, family.read_config(family.write_config(architecture))
    heads: Json = {"lm_head": a.lm_head}
    if fields.get("causal", True):
        heads["score_head"] = "linear" if a.score_head else None
    else:
        heads |= {"pooler": a.pooler, "sentence_head": a.sentence_head, "num_labels": a.num_labels}
        heads["head_transform"] = a.activation if a.lm_head else None
    try:
        return Architecture(**fields, **heads)
    except InputError:
        # The family's own head width or rotary share may be impossible at these sizes.
        return Architecture(**{**fields, **heads, "positions": "none"})


def _differences(wanted: Architecture, stated: Architecture) -> Json:
    ignored = wanted.idle_fields(stated) | {"norm_plus_one"}
    # Megatron's default BERT has the two forms of GELU side by side. The writer warns of the difference.
    if {wanted.head_transform, stated.head_transform} == {"gelu", "gelu_tanh"}:
        ignored.add("head_transform")
    if set(range(wanted.num_layers)) <= set(wanted.expert_layers):
        ignored.add("ffn_hidden_size")
    others = vars(stated)
    return {name: value for name, value in vars(wanted).items() if name not in ignored and value != others[name]}
