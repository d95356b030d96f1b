"""What the --lora flags make of a model, which may have adapters already."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from anyshard.config.architecture import Architecture
from anyshard.config.lora import ALL_LINEAR, Lora
from anyshard.errors import InputError

PEFT_TARGETS = {
    f"{theirs}_proj": ours for theirs, ours in zip(("q", "k", "v", "o", "gate", "up", "down"), Lora.targets)
}
_TABLES = {"embedding": "embedding", "embed_tokens": "embedding", "head": "head", "lm_head": "head"}


def check_modules_to_save(names: Sequence[str]) -> None:
    if strange := [name for name in names if name not in _TABLES]:
        raise InputError(f"--lora-modules-to-save has {strange[0]!r}; choose from {', '.join(_TABLES)}.")


def with_lora_flags(
    a: Architecture,
    rank: int | None,
    alpha: float | None,
    dropout: float | None,
    targets: Sequence[str],
    modules_to_save: Sequence[str],
    base_bits: int | None,
) -> Architecture:
    """What the flags leave open stays as in the stored adapters."""
    flags = {"rank": rank, "alpha": alpha, "dropout": dropout, "targets": targets or None, "base_bits": base_bits}
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    before = a.lora or (Lora(rank, 2.0 * rank, targets=_targets(a, ())) if rank else None)
    if before is None:
        if idle := [*given, *(["modules_to_save"] if modules_to_save else [])]:
            name = min(idle).replace("_", "-")
            raise InputError(f"--lora-{name} has no effect without adapters; add --lora-rank, or drop it.")
        return a
    if targets:
        given["targets"] = _targets(a, targets)
    if base_bits == 16:
        given["base_bits"] = None
    trained = tuple(sorted({*before.trained, *(_table(a, name) for name in modules_to_save)}))
    lora = dataclasses.replace(before, **given, trained=trained)
    if a.lora and (before.rank, before.targets) != (lora.rank, lora.targets):
        stored = f"rank {before.rank} on {' '.join(before.targets)}"
        raise InputError(
            f"--lora-rank and --lora-targets differ from the stored adapters, of {stored}; drop them. "
            "For new adapters, first merge those with `anyshard checkpoint convert --to hf`."
        )
    return dataclasses.replace(a, lora=lora)


def check_precision(a: Architecture, fp8: bool) -> None:
    if fp8 and a.lora and a.lora.base_bits:
        raise InputError(
            "FP8 keeps two 8-bit copies of every matrix, which would undo a quantised base; "
            "drop the FP8 flags, or set --lora-base-bits 16."
        )


def all_targets(a: Architecture) -> tuple[str, ...]:
    """Return every kind of projection in the built-in model's blocks."""
    gates = ("attention_gate",) if a.attention_gate or a.delta else ()
    return (*Lora.targets, *gates, *(("write", "decay") if a.delta else ()))


def _targets(a: Architecture, given: Sequence[str]) -> tuple[str, ...]:
    if a.hosted:
        # They name modules of the class, and are checked when it is built.
        return (ALL_LINEAR,) if ALL_LINEAR in given or not given else tuple(sorted(set(given)))
    known, names = all_targets(a), {PEFT_TARGETS.get(name, name) for name in given}
    if strange := sorted(names - {*known, ALL_LINEAR}):
        if strange[0] in _TABLES:
            raise InputError(f"--lora-targets has {strange[0]!r}; train it whole, with --lora-modules-to-save.")
        raise InputError(f"--lora-targets has {strange[0]!r}; choose from {', '.join(known)}, or {ALL_LINEAR}.")
    if ALL_LINEAR in names:
        return known
    return tuple(name for name in known if name in names) or Lora.targets


def _table(a: Architecture, name: str) -> str:
    """A tied model has one table for both."""
    return "embedding.weight" if a.tied else f"{_TABLES[name]}.weight"
