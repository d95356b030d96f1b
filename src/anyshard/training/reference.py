"""The frozen model that DPO and RL hold the policy to: the one that the run began with, however often it resumes."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from anyshard.checkpoint.formats import open_checkpoint, open_companion
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.world import World
from anyshard.config.parallel import ParallelConfig
from anyshard.engine.engine import Engine
from anyshard.errors import InputError
from anyshard.run.plan import RunPlan
from anyshard.training.companions import Companion, base_for, load_model

ROLE = "reference"
_IS_BASE = "is_frozen_base"


class Reference:
    def __init__(
        self, plan: RunPlan, policy: Engine, world: World, resources: ExitStack, parallel: ParallelConfig | None = None
    ) -> None:
        """parallel: a layout of its own. Without one, the frozen base of a LoRA policy serves where it can."""
        stored, source, is_base = world.host.together(lambda: find_reference(plan))
        self._borrowed = is_base and parallel is None
        self.engine = policy
        if not self._borrowed:
            self.engine = load_model(plan, source, parallel or plan.config.parallel, world, resources)
        base = base_for(plan, stored, source.transformer, world, frozen=True)
        self.companion = Companion(self.engine, source.transformer, base, settings={_IS_BASE: is_base})

    def forward(self, batches: Sequence[Any], finish: Callable[[Any, Any], None]) -> None:
        """As `Engine.forward`."""
        with self.engine.staged.without_adapters() if self._borrowed else nullcontext():
            self.engine.forward(batches, finish)

    def move_to(self, engine: Engine) -> None:
        self.engine = self.companion.engine = engine


def find_reference(plan: RunPlan) -> tuple[Checkpoint | None, Checkpoint, bool]:
    """Return the model as it is stored, as it is to be loaded, and whether it is the policy without its adapters."""
    origin, policy, named = plan.origin.checkpoint, plan.architecture, plan.config.preference.reference_model
    resumes = origin and plan.origin.progress and ROLE in origin.companions
    if origin and resumes and named in (None, origin.settings.get("reference_model")):
        stored = open_companion(origin, ROLE)
        is_base = bool(stored.settings.get(_IS_BASE))
    elif named:
        stored, is_base = open_checkpoint(named, implementation=plan.config.model.implementation), False
    else:
        lora, came_with_adapters = policy.lora, bool(origin and origin.architecture and origin.architecture.lora)
        is_base = lora is not None and not (lora.trained or came_with_adapters)
        plain = dataclasses.replace(policy, lora=lora.base) if lora and is_base else policy
        return origin, dataclasses.replace(plan.source, architecture=plain), is_base
    found = stored.architecture
    if not (found and stored.pieces and found.causal and found.lm_head):
        raise InputError(f"--reference-model {stored.path} is no language model with weights; name one that is.")
    if found.vocab_size != policy.vocab_size:
        raise InputError(
            f"the reference model {stored.path} has {found.vocab_size} token ids but the policy has "
            f"{policy.vocab_size}; give --reference-model a model with the same tokenizer."
        )
    if found.positions == "learned" and found.max_positions < (plan.progress.seq_length or 0):
        raise InputError(
            f"the reference model {stored.path} has only {found.max_positions} positions; lower --seq-length."
        )
    return stored, Initializer(0).extend(stored, dataclasses.replace(found.trunk, score_head=None)), is_base
