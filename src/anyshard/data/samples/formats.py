"""Choosing the objective, and refusing the flags that it would ignore."""

from collections.abc import Sequence, Set

from anyshard.config.data import PAIRWISE, DataConfig
from anyshard.config.fields import dashed
from anyshard.data.text.sources import Source
from anyshard.errors import InputError

_HOLDS = {
    "documents": "plain documents",
    "examples": "pairs or chats",
    "preferences": "chosen and rejected answers",
    "verdicts": "answers marked as good or bad",
    "classes": "labelled texts",
    "choices": "multiple choices",
}
_TAKES = {
    "causal": {"documents", "examples"},
    "sft": {"documents", "examples"},
    "prefix-lm": {"documents", "examples"},
    "span-corruption": {"documents"},
    "masked-lm": {"documents"},
    "classification": {"classes", "choices"},
    **{objective: {"preferences"} for objective in PAIRWISE},
    "kto": {"verdicts", "preferences"},
    "distill": {"documents", "examples"},
}
_NEXT_TOKEN = ("causal", "sft", "prefix-lm", "distill")
# The kind of data that a flag acts on, and the objectives that heed it.
_APPLIES = {
    "norm_target_loss": ("examples", _NEXT_TOKEN),
    "scalar_loss_mask": ("examples", ("sft", "prefix-lm", "distill")),
    "reweight_loss_based_on_position_frequency": ("documents", _NEXT_TOKEN),
    "noise_density": ("documents", ("span-corruption",)),
    "mean_noise_span_length": ("documents", ("span-corruption",)),
}


def resolve_objective(config: DataConfig, sources: Sequence[Source], encoder: bool) -> str:
    kinds = {source.kind for source in sources}
    objective = config.objective or _default(config, kinds, encoder)
    for source in sources:
        if source.kind not in _TAKES[objective] or (objective == "sft" and "examples" not in kinds):
            wanted = " or ".join(_HOLDS[kind] for kind in sorted(_TAKES[objective] - {"documents"} or {"documents"}))
            raise InputError(
                f"{source.name} holds {_HOLDS[source.kind]}, but the objective {objective} needs {wanted}; "
                "check --objective, --input-key and --target-key."
            )
    if {"classes", "choices"} <= kinds:
        raise InputError("labelled texts and multiple choices need different heads; train on one kind at a time.")
    if encoder and objective not in ("masked-lm", "classification", "reward"):
        raise InputError(
            f"an encoder sees the tokens that {objective} asks it to predict; use masked-lm or classification."
        )
    for name, (kind, objectives) in _APPLIES.items():
        if getattr(config, name) and not (kind in kinds and objective in objectives):
            raise InputError(
                f"{dashed(name)} has no effect on {_HOLDS[sources[0].kind]} under {objective}; leave it out."
            )
    if config.prefixlm and config.objective == "causal":
        raise InputError("--prefixlm and --objective causal exclude each other; keep one.")
    return objective


def _default(config: DataConfig, kinds: Set[str], encoder: bool) -> str:
    if kinds & {"classes", "choices"}:
        return "classification"
    if "preferences" in kinds:
        return "dpo"
    if "examples" in kinds:
        return "sft"
    if encoder:
        return "masked-lm"
    if config.noise_density is not None or config.mean_noise_span_length is not None:
        return "span-corruption"
    return "prefix-lm" if config.prefixlm or config.loss_on_targets_only else "causal"


def objective_notes(config: DataConfig, sources: Sequence[Source], objective: str) -> list[str]:
    kinds = {source.kind for source in sources}
    notes = []
    if objective == "prefix-lm" and "documents" in kinds and not config.loss_on_targets_only:
        notes.append("the prefix is scored although it sees its own labels; --loss-on-targets-only leaves it out.")
    streamed = "documents" in kinds and objective in _NEXT_TOKEN
    idle = [] if streamed else ["eod_mask_loss", "reset_attention_mask", "reset_position_ids"]
    if kinds == {"documents"}:
        idle += ["prompt_template", "apply_chat_template", "system_prompt", "no_packing"]
    if "examples" not in kinds:
        idle.append("split_turns")
    if objective == "classification":
        idle.append("prefixlm")
    if given := [dashed(name) for name in idle if getattr(config, name)]:
        notes.append(f"{' and '.join(given)}: no effect on {_HOLDS[sources[0].kind]} under {objective}.")
    return notes
