"""Checking users' objectives and update rule against a run, and against the checkpoint that it resumes."""

import dataclasses
from collections.abc import Iterable

from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.progress import Progress
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.extension.bundle import missing
from anyshard.layout.specs import TensorSpec, state_name
from anyshard.objectives.causal import NEXT_TOKEN_OBJECTIVES
from anyshard.optim.groups import muon_tensors, treatment_of
from anyshard.run.extensions.trials import try_objective, try_rule

_REPORTED = {
    *("loss", "lm_loss", "grad_norm", "learning_rate", "loss_scale", "tokens", "perplexity", "skipped", "event", "set"),
    *("iteration", "consumed_samples", "step_seconds", "tp", "pp", "dp", "cp", "ep", "params_norm", "num_zeros"),
    *("reward", "kl"),
}


def check_objectives(config: TrainConfig, architecture: Architecture, objective: str) -> None:
    taken = set(_REPORTED)
    for own in config.extensions.loaded.objectives:
        name = type(own).__name__
        if not architecture.lm_head:
            raise InputError(f"{name} works on predicted tokens, and --objective {objective} has none; drop one.")
        if clashes := sorted(taken & set(own.coefficients)):
            raise InputError(f"the run reports {clashes[0]} already; give that term of {name} another name.")
        taken |= set(own.coefficients)
        beside = architecture.prediction_loss or config.to_dict().get("z_loss_coeff")
        if own.replaces_loss and (objective not in NEXT_TOKEN_OBJECTIVES or beside):
            raise InputError(
                f"{name} can replace only plain next-token prediction, without --z-loss-coeff or prediction depths; "
                "drop replaces_loss to add its terms to this run's loss."
            )
        try_objective(own, architecture.hidden_size)


def with_objectives(config: TrainConfig, before: Progress | None, progress: Progress) -> Progress:
    """Record their names, so that a resume cannot lose one unnoticed."""
    objectives = config.extensions.loaded.objectives
    names = [type(own).__name__ for own in objectives]
    for name in before.run.get("objectives", []) if before else []:
        if name not in names:
            raise missing("the run being resumed has the objective", name, ", or start a new run with --finetune")
    trained = [name for name, own in zip(names, objectives) if any(own.coefficients.values())]
    return dataclasses.replace(progress, run=progress.run | {"objectives": trained}) if trained else progress


def check_rule(config: OptimizerConfig, trained: Iterable[TensorSpec], resumed: Checkpoint | None) -> None:
    """resumed: the checkpoint whose optimizer state is to be loaded, if any."""
    name, specs = type(config.rule).__name__, list(trained)
    if config.rule is None:
        return
    if config.name != "adam":
        raise InputError(f"the update rule {name} and --optimizer {config.optimizer} exclude each other; keep one.")
    if not muon_tensors(config, specs):
        raise InputError(f"the update rule {name} finds no tensor to update; see --param-groups, or drop the rule.")
    try_rule(config.rule)
    wanted = [state_name(kind, spec.name) for spec in specs for kind in treatment_of(config, spec).kinds]
    if resumed and (lacking := [each for each in wanted if each not in resumed.pieces]):
        raise InputError(
            f"{resumed.path} lacks {lacking[0]}, so {name} or --param-groups has changed since; "
            "undo that, or add --no-load-optim."
        )


def describe_extensions(config: TrainConfig) -> list[str]:
    loaded, parts = config.extensions.loaded, []
    for own in loaded.objectives:
        terms = ", ".join(f"{coefficient:g} x {name}" for name, coefficient in own.coefficients.items())
        parts.append(f"{type(own).__name__} ({'the loss is' if own.replaces_loss else 'adds'} {terms})")
    parts += [f"{type(loaded.rule).__name__} (update rule)"] if loaded.rule else []
    parts += [f"{kind.__name__} (replaces {kind.replaces})" for kind in loaded.layers]
    parts += [f"{type(own).__name__} (family {own.model_type})" for own in loaded.families]
    return [f"extensions: {'; '.join(parts)}."] if parts else []


def check_own_model(config: TrainConfig, architecture: Architecture | None) -> None:
    loaded = config.extensions.loaded
    if architecture is None and (loaded.objectives or loaded.layers or loaded.families):
        raise InputError(
            "a task has its own model and loss, so of the extensions it takes only an update rule and callbacks; "
            "drop the others."
        )
