"""Checking --freeze against a model's tensors, and following a change of its patterns at a resume."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence

import torch

from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.param_groups import pattern_matches
from anyshard.config.progress import Progress
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.layout.specs import TensorSpec, state_name
from anyshard.model.protocol import Model
from anyshard.optim.freezing import is_frozen, with_frozen
from anyshard.optim.groups import treatment_of
from anyshard.run.origin import Origin
from anyshard.run.param_groups import list_names


def with_freezing(
    config: TrainConfig,
    origin: Origin,
    model: Model,
    source: Checkpoint,
    progress: Progress,
    load_optimizer: bool,
    notes: list[str],
) -> tuple[Checkpoint, Progress]:
    """Check the patterns. Returns the start with new optimizer state for the tensors that only now begin to train."""
    patterns, specs, stored = config.optimizer.frozen, model.tensors(), origin.checkpoint
    check_patterns(patterns, specs)
    trainable = [spec for spec in specs.values() if spec.trainable]
    frozen = {spec.name for spec in trainable if is_frozen(patterns, spec)}
    if (
        stored
        and stored.pieces
        and (new := [name for name in specs if name in frozen and _is_new(specs[name], stored)])
    ):
        notes.append(f"--freeze keeps {list_names(new)} from learning, though {stored.path} lacks some or all of it.")
    if not (stored and load_optimizer):
        return source, dataclasses.replace(progress, unfrozen_at=None)

    earlier = OptimizerConfig(freeze=tuple(stored.settings.get("freeze") or ())).frozen
    before = {spec.name for spec in trainable if is_frozen(earlier, spec)}
    thawed = [spec for spec in trainable if spec.name in before - frozen]
    if patterns and not config.was_given("freeze") and patterns == earlier:
        notes.append(f"--freeze {' '.join(patterns)} holds as in the checkpoint; --freeze none trains everything.")
    if thawed:
        notes.append(f"no longer frozen, and starting with new optimizer state: {list_names(s.name for s in thawed)}.")
    if stopped := [spec.name for spec in trainable if spec.name in frozen - before]:
        notes.append(f"frozen from here on, and losing their optimizer state: {list_names(stopped)}.")
    since = {name: steps for name, steps in (progress.unfrozen_at or {}).items() if name not in frozen}
    since |= {spec.name: progress.optimizer_steps for spec in thawed}
    zeros = {
        name: [Piece(name, Box.whole(spec.shape), torch.float32, lambda _, out: out.zero_())]
        for spec in thawed
        for name in (state_name(kind, spec.name) for kind in treatment_of(config.optimizer, spec).kinds)
    }
    source = dataclasses.replace(source, pieces={**source.pieces, **zeros})
    return source, dataclasses.replace(progress, unfrozen_at=since or None)


def check_patterns(patterns: Sequence[str], specs: Mapping[str, TensorSpec]) -> None:
    for pattern in patterns:
        if not any(pattern_matches(pattern.removeprefix("!"), spec.name, spec.role) for spec in specs.values()):
            raise InputError(
                f"--freeze has the pattern {pattern!r:.100}, which matches no tensor. "
                f"{_hint(pattern.removeprefix('!'), specs)} The names are {list_names(specs, most=60)}."
            )
    if not patterns:
        return
    if not any(is_frozen(patterns, spec) for spec in specs.values()):
        raise InputError("--freeze takes no tensor, since a pattern with ! only spares some; add one such as '*'.")
    if not any(spec.trainable for spec in with_frozen(patterns, specs)):
        names = list_names((spec.name for spec in specs.values() if spec.trainable), most=60)
        raise InputError(
            f"--freeze {' '.join(patterns):.200} leaves nothing to train. Narrow the patterns, or spare some tensors "
            f"with '!PATTERN'. Those that can train are {names}."
        )


def describe_frozen(patterns: Sequence[str], specs: Mapping[str, TensorSpec]) -> str:
    """Return the summary's line."""
    taken = [spec for spec in specs.values() if is_frozen(patterns, spec)]
    trained = sum(spec.numel for spec in with_frozen(patterns, specs) if spec.trainable)
    tied = "".join(f"; {spec.name} is tied, and frozen in all its uses" for spec in taken if len(spec.used_in) > 1)
    sizes = f"{sum(spec.numel for spec in taken):,} parameters; {trained:,} train"
    return f"{list_names(spec.name for spec in taken)} ({sizes}){tied:.200}"


def _is_new(spec: TensorSpec, stored: Checkpoint) -> bool:
    return spec.name not in stored.pieces or stored.shape(spec.name)[:1] < spec.shape[:1]


def _hint(pattern: str, specs: Mapping[str, TensorSpec]) -> str:
    if "head" in pattern and "embedding.weight" in specs and "head.weight" not in specs:
        return "This model has no head.weight of its own: a tied head is embedding.weight."
    if pattern.startswith("@"):
        return f"The roles are {', '.join(dict.fromkeys(f'@{spec.role}' for spec in specs.values()))}."
    for wider in (f"{pattern}.*", f"*.{pattern}", f"*.{pattern}.*", f"*{pattern}*"):
        if any(pattern_matches(wider, spec.name, spec.role) for spec in specs.values()):
            return f"A pattern must match a whole name; did you mean {wider!r:.100}?"
    near = difflib.get_close_matches(pattern.replace("*", ""), specs, n=3, cutoff=0.4)
    return f"The nearest are {', '.join(near)}." if near else "A pattern must match a whole name."
