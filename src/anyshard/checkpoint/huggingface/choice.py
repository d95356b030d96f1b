"""Choosing the family that computes a given model: the one whose config.json reads back as that model."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from anyshard.checkpoint.huggingface.family import Family, Json
from anyshard.checkpoint.huggingface.users_families import families_with
from anyshard.config.architecture import Architecture
from anyshard.errors import InputError


def choose_family(architecture: Architecture) -> tuple[Family, Architecture]:
    """Return a family and the model as it states it, perhaps with added biases or token types that are all zero.

    Extra prediction depths play no part in the choice, and the model comes back without them.
    """
    if architecture.lora:
        raise InputError("a model with LoRA adapters has no Hugging Face family; merge the adapters first.")
    known = families_with(architecture.extensions).values()
    families = sorted(known, key=lambda family: family.model_type != architecture.family)
    families = [f for f in families if (f.experts if architecture.experts else f.experts_optional or not f.experts)]
    architecture = _with_idle_zeros(architecture.trunk)
    attention_biased = replace(architecture, qkv_bias=True, attention_output_bias=True)
    misses = []
    for candidate in (architecture, attention_biased, replace(attention_biased, mlp_bias=True)):
        for family in families:
            try:
                stated = _as_stated_by(family, candidate)
            except InputError:  # The family has no model of these sizes at all.
                continue
            if not (differences := _differences(candidate, stated)):
                return family, replace(
                    candidate,
                    head_transform=stated.head_transform,
                    latent=stated.latent,
                    norm_plus_one=stated.norm_plus_one,
                )
            misses.append((family, differences))
    family, differences = min(misses, key=lambda miss: len(miss[1]))
    raise InputError(
        f"no Hugging Face family computes this model. The nearest is {family.class_name}, which cannot have "
        f"{', '.join(f'{name} = {value}' for name, value in differences.items())}. Keep it in another format."
    )


def caveats(family: Family, wanted: Architecture, exported: Architecture) -> Iterator[str]:
    """Yield what a user should know of the export that `choose_family` has settled on."""
    if wanted.family and wanted.family not in families_with(wanted.extensions):
        yield f"the export is a {family.model_type}; for a {wanted.family:.80}, give the --extension that defines it."
    if exported.head_transform != wanted.head_transform:
        yield (
            "transformers uses one activation throughout BERT, so the masked-LM head of the export has "
            f"{exported.head_transform} in place of {wanted.head_transform}; its logits differ slightly."
        )
    if exported.latent and wanted.latent and exported.latent != wanted.latent:
        yield (
            f"transformers gives the latent norms an epsilon of {exported.latent.norm_eps} in place of "
            f"{wanted.latent.norm_eps}, so the export's logits differ slightly."
        )
    if wanted.score_head and not family.scores:
        yield f"transformers has no class for a {family.class_name} reward model; only anyshard loads this one."


def _with_idle_zeros(a: Architecture) -> Architecture:
    """Add the tensors that every family of this kind has, where zeros change nothing."""
    if not (a.causal or a.token_types):
        a = replace(a, token_types=2)
    if a.experts and a.experts.scores == "sigmoid":
        a = replace(a, experts=replace(a.experts, bias=True))
    return replace(a, sinks="learned") if a.sinks else a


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
    # transformers has one epsilon for the latent norms, and Megatron uses the model's. The writer warns of that too.
    if wanted.latent and wanted.latent.norm_eps is not None:
        ignored.add("latent.norm_eps")
    ours, theirs = _settings(wanted), _settings(stated)
    return {name: value for name, value in ours.items() if name not in ignored and not _same(value, theirs.get(name))}


def _settings(a: Architecture) -> Json:
    """Return the fields one by one, as a message would name them."""
    settings = dict(vars(a))
    for name in ("experts", "latent", "delta"):
        if settings[name]:
            settings |= {f"{name}.{inner}": value for inner, value in vars(settings[name]).items()}
        del settings[name]
    blocks = [a.block_spec(layer) for layer in range(len(a.block_pattern) or 1)]
    kinds = (" + ".join(f"{s.name}{s.settings or ''}" for s in (b.mixer, b.feed_forward)) for b in blocks)
    return settings | {"block_pattern": f"({', '.join(kinds)})"}


def _same(first: Any, second: Any) -> bool:
    """A scale that a config holds as another number, such as its root, comes back rounded."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-10)
    return bool(first == second)
