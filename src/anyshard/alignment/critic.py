"""The value model, which trains beside the policy and is saved with it."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from anyshard.alignment.batches import EpisodeBatch
from anyshard.alignment.objectives import ValueObjective
from anyshard.alignment.rewards.model import open_scorer
from anyshard.checkpoint.formats import open_companion
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.world import World
from anyshard.config.alignment import RlConfig
from anyshard.config.data import TokenizerConfig
from anyshard.config.progress import Progress
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.engine.updates import Updater
from anyshard.errors import InputError
from anyshard.optim.loss_scale import starting_scale
from anyshard.run.plan import RunPlan
from anyshard.training.companions import Companion, base_for, load_model

ROLE = "value"


class Critic:
    def __init__(
        self, plan: RunPlan, config: RlConfig, objective: ValueObjective, world: World, resources: ExitStack
    ) -> None:
        stored, source = world.host.together(lambda: find_value_model(plan, config))
        self.engine = load_model(plan, source, config.parallel_of(ROLE), world, resources, trains=plan.trains)
        self.engine.dropout = False
        base = base_for(plan, stored, source.transformer, world)
        self.companion = Companion(self.engine, source.transformer, base, _progress(plan, config, source.progress))
        self._objective, self._updater = objective, Updater(config)

    def update(self, batches: Sequence[EpisodeBatch], policy: Progress) -> dict[str, Any]:
        """Take a step at the point of the schedule where the policy stands."""
        assert self.companion.progress is not None
        progress = dataclasses.replace(self.companion.progress, schedule_clock=policy.schedule_clock)
        self.companion.progress, record = self._updater.update(self.engine, progress, batches, self._objective, 0)
        self._updater.check_health()
        return {"value_loss": record["loss"], "value_grad_norm": record["grad_norm"]}


def find_value_model(plan: RunPlan, config: RlConfig) -> tuple[Checkpoint | None, Checkpoint]:
    """Return the model as it is stored, and as it is to be loaded."""
    origin, policy = plan.origin.checkpoint, plan.architecture
    if origin and plan.origin.progress and ROLE in origin.companions:
        stored = open_companion(origin, ROLE)
        return stored, stored if plan.load_optimizer else dataclasses.replace(stored, progress=None)
    start, source = origin, plan.source
    if path := config.value.value_model or next(iter(config.rl.reward_models), None):
        flag = "--value-model" if config.value.value_model else "--reward-model"
        start = source = open_scorer(flag, path, implementation=config.model.implementation)
        _check_reads_the_policy(source, plan)
    a = source.transformer.trunk
    architecture = dataclasses.replace(
        a, lm_head=False, score_head=a.score_head or "linear", lora=a.lora or policy.lora
    )
    source = Initializer(plan.progress.seed or 0, config.model.init_method_std).extend(source, architecture)
    return start, dataclasses.replace(source, progress=None)


def _check_reads_the_policy(model: Checkpoint, plan: RunPlan) -> None:
    a, ours, theirs = model.architecture, plan.tokenizer, load_tokenizer(TokenizerConfig(), model.assets)
    assert a is not None and ours is not None
    some_ids = range(0, ours.vocab_size, 1 + ours.vocab_size // 1000)
    if a.vocab_size < plan.architecture.vocab_size or (
        theirs and (theirs.vocab_size < ours.vocab_size or theirs.decode(some_ids) != ours.decode(some_ids))
    ):
        raise InputError(
            f"the value model reads the policy's tokens, but {model.path} has another vocabulary; "
            "give --value-model a model with the policy's tokenizer, such as the policy itself."
        )
    if a.positions == "learned" and a.max_positions < (plan.progress.seq_length or 0):
        raise InputError(f"the value model {model.path} has only {a.max_positions} positions; lower --seq-length.")


def _progress(plan: RunPlan, config: RlConfig, stored: Progress | None) -> Progress:
    """The schedule is the policy's, scaled to its own peak."""
    stored = stored if stored and stored.optimizer else Progress()
    schedule = plan.progress.schedule
    if schedule and (peak := config.value.value_lr) is not None:
        scale = peak / schedule.lr if schedule.lr else 0.0
        floor, start = schedule.min_lr * scale, schedule.warmup_init * scale
        schedule = dataclasses.replace(schedule, lr=peak, min_lr=floor, warmup_init=start)
    return Progress(
        optimizer=plan.progress.optimizer,
        optimizer_steps=stored.optimizer_steps,
        schedule=schedule,
        loss_scale=starting_scale(config.precision, stored.loss_scale),
    )
