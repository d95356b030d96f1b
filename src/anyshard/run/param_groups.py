"""Checking what the optimizer's flags say about a model's tensors, and telling what they come to."""

import itertools
import re
from collections.abc import Iterable, Sequence

from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.fields import dashed, settings_of
from anyshard.config.optimizer import STATE_KINDS, OptimizerConfig
from anyshard.config.param_groups import pattern_matches
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.layout.specs import TensorSpec, state_name
from anyshard.optim.freezing import is_frozen
from anyshard.optim.groups import group_of, is_qk_norm, muon_tensors, treatment_of
from anyshard.run.extensions.learning import check_rule

_NUMBERED = re.compile(r"(|.*?\.)(\d{1,9})(\..*)")


def check_optimizer(config: TrainConfig, specs: Iterable[TensorSpec], resumed: Checkpoint | None) -> list[str]:
    """Return warnings. resumed: the checkpoint whose optimizer state is to be loaded, if any."""
    optimizer, specs = config.optimizer, [spec for spec in specs if spec.trainable]
    # A group may wait for tensors that a later stage of the run unfreezes.
    _check_groups(optimizer, specs)
    trained, warnings = [spec for spec in specs if not is_frozen(optimizer.frozen, spec)], []
    averaging = [dashed(name) for name in ("ema_start", "ema_interval", "ema_warmup") if config.was_given(name)]
    if averaging and not optimizer.ema_decay:
        warnings.append(f"without --ema-decay, nothing follows from {', '.join(averaging)}.")
    check_rule(optimizer, trained, resumed)
    if optimizer.apply_wd_to_qk_layernorm and not any(map(is_qk_norm, trained)):
        warnings.append("--apply-wd-to-qk-layernorm has no effect: the model trains no norm of queries or keys.")
    if optimizer.name != "muon":
        names = (name for setting in settings_of(optimizer) for name in (setting.name, *setting.aliases))
        if idle := [dashed(name) for name in names if name.startswith("muon_") and config.was_given(name)]:
            warnings.append(f"without --optimizer muon, nothing follows from {', '.join(idle)}.")
    elif not muon_tensors(optimizer, trained):
        raise InputError(
            "--optimizer muon finds nothing to update: it takes two-dimensional weights other than embeddings and "
            "heads, and none of those trains outside a group with optimizer=adam. Use --optimizer adam."
        )
    elif resumed:
        _check_state(optimizer, trained, resumed)
    return warnings


def describe_groups(optimizer: OptimizerConfig, specs: Iterable[TensorSpec]) -> list[str]:
    """Return the summary's lines on which tensors Muon and each group take."""
    trained, lines = [spec for spec in specs if spec.trainable], []
    if optimizer.name == "muon" or optimizer.rule:
        rule = type(optimizer.rule).__name__ if optimizer.rule else "Muon"
        lines.append(f"{rule} for {list_names(spec.name for spec in muon_tensors(optimizer, trained))}")
        if rest := [spec.name for spec in trained if not treatment_of(optimizer, spec).muon]:
            lines.append(f"AdamW for {list_names(rest)}")
    for group in optimizer.groups:
        taken = [spec for spec in trained if group_of(optimizer, spec) is group]
        size = sum(spec.numel for spec in taken)
        lines.append(f"{group.text} takes {list_names(spec.name for spec in taken)} ({size:,} parameters)")
    return lines


def list_names(names: Iterable[str], most: int = 24) -> str:
    """Such as "embedding.weight, layers.0-3.{key.weight, value.weight}"."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name in names:
        if found := _NUMBERED.fullmatch(name):
            numbers.setdefault((found[1], found[3]), []).append(int(found[2]))
        else:
            numbers[name, ""] = []
    endings: dict[str, list[str]] = {}
    for (start, end), own in itertools.islice(numbers.items(), most):
        endings.setdefault(start + _ranges(own), []).append(end)
    texts = [
        start + (ends[0] if len(ends) == 1 else f".{{{', '.join(end[1:] for end in ends)}}}")
        for start, ends in endings.items()
    ]
    left = sum(len(own) or 1 for own in list(numbers.values())[most:])
    return ", ".join(texts) + (f" and {left} more" if left else "")


def _ranges(numbers: Sequence[int]) -> str:
    texts = []
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        texts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(texts)


def _check_groups(optimizer: OptimizerConfig, trained: Sequence[TensorSpec]) -> None:
    for group in optimizer.groups:
        for pattern in group.patterns:
            if not any(pattern_matches(pattern, spec.name, spec.role) for spec in trained):
                roles = ", ".join(dict.fromkeys(f"@{spec.role}" for spec in trained))
                raise InputError(
                    f"--param-groups has the pattern {pattern!r:.100}, which matches no tensor that trains. A pattern "
                    f"must match a whole name, and * stands for anything. The roles are {roles}, and the names "
                    f"{list_names((spec.name for spec in trained), most=60)}."
                )
        if not any(group_of(optimizer, spec) is group for spec in trained):
            raise InputError(
                f"--param-groups has {group.text!r:.200}, but earlier groups take all of its tensors; the first match "
                "counts, so put it before them, or drop it."
            )
        if group.adam and optimizer.name not in ("adam", "muon"):
            raise InputError(
                f"--param-groups has {group.text!r:.200}, but {optimizer.name} cannot be mixed with adam; "
                "drop optimizer=adam, or use --optimizer muon."
            )


def _check_state(optimizer: OptimizerConfig, trained: Sequence[TensorSpec], stored: Checkpoint) -> None:
    """A tensor that has changed hands between Muon and AdamW has state, but of the wrong kind."""

    def has(kinds: Sequence[str], spec: TensorSpec) -> bool:
        return any(state_name(kind, spec.name) in stored.pieces for kind in kinds)

    moved = [s.name for s in trained if has(STATE_KINDS["muon"], s) and not has(treatment_of(optimizer, s).kinds, s)]
    if moved:
        raise InputError(
            f"{stored.path} shares the tensors out between Muon and AdamW differently, so it lacks the state of "
            f"{list_names(moved)}. Keep its --param-groups with optimizer=adam, or add --no-load-optim."
        )
