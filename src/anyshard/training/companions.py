"""The models that a run holds beside the one that it trains, and which of any model's tensors need no saving."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anyshard.checkpoint.base import pin
from anyshard.checkpoint.native.read import FORMAT
from anyshard.checkpoint.stored import Base, Checkpoint
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.config.progress import Progress
from anyshard.engine.engine import Engine, build_engine
from anyshard.layout.codes import matrix_name
from anyshard.layout.specs import weight_name
from anyshard.model.choice import model_of
from anyshard.model.tensors import model_tensors
from anyshard.run.plan import RunPlan
from anyshard.state.param import Held
from anyshard.store.paths import lies_in


@dataclass
class Companion:
    """A model that is saved in the run's checkpoints, in a folder named for its role."""

    engine: Engine
    architecture: Architecture
    base: Base | None
    progress: Progress | None = None
    """That of its optimizer; None if it is frozen."""
    settings: dict[str, Any] = field(default_factory=dict)

    def describe(self, plan: RunPlan, optimizer: bool) -> Checkpoint:
        progress = self.progress if optimizer or not self.progress else replace(self.progress, optimizer=None)
        return Checkpoint(
            FORMAT, Path("a running model"), self.architecture, {}, progress, self.engine.mesh.layout, plan.dtype,
            settings=self.settings, base=self.base,
        )  # fmt: skip

    def held(self, optimizer: bool) -> list[Held]:
        own = model_tensors(self.architecture)
        return [
            held
            for held in outside(self.base, self.engine.parameters.owned(optimizer))
            if matrix_name(weight_name(held.name)) in own
        ]


def outside(base: Base | None, held: list[Held]) -> list[Held]:
    return [box for box in held if base is None or matrix_name(box.name) not in base.tensors]


def base_for(
    plan: RunPlan, stored: Checkpoint | None, architecture: Architecture, world: World, frozen: bool = False
) -> Base | None:
    """Pin the tensors that a model takes from `stored` and never changes: all of them, if it is `frozen`."""
    flags = plan.config.checkpoint
    if not (stored and stored.architecture and (plan.trains or flags.export_peft)):
        return None
    # The run's own checkpoints come and go, so none may depend on another.
    if not stored.base and flags.save and lies_in(stored.path, flags.save):
        return None
    # An expert bias is not trainable either, but only LoRA keeps it from moving.
    names = [
        name
        for name, spec in model_tensors(architecture).items()
        if (frozen or (architecture.lora and not spec.trainable))
        and name in stored.pieces
        and stored.shape(name) == spec.shape
    ]
    if architecture.lora and architecture is plan.architecture and not frozen:
        # Carried tensors would be most of a checkpoint of adapters. A base has only those with rows.
        kept = [name for name in plan.kept_names if name in stored.pieces and ".lora_" not in name]
        names += [name for name in kept if min(stored.shape(name), default=0)]
    return pin(stored, names, world.host) if names else None


def load_model(
    plan: RunPlan,
    source: Checkpoint,
    parallel: ParallelConfig,
    world: World,
    resources: ExitStack,
    trains: bool = False,
) -> Engine:
    """Return another model on all the run's ranks, with the optimizer state of `source` if it `trains`."""
    engine = empty_model(plan, source.transformer, parallel, world, resources, trains)
    world.host.together(lambda: engine.load(source, trains and source.has_optimizer))
    return engine


def empty_model(
    plan: RunPlan,
    architecture: Architecture,
    parallel: ParallelConfig,
    world: World,
    resources: ExitStack,
    trains: bool = False,
) -> Engine:
    model, optimizer = model_of(plan.config, architecture, plan.model.seq_length or 1), plan.config.optimizer
    # Both are said of the model that the run is about, and not of a value model beside it.
    optimizer = replace(optimizer, freeze=(), ema_decay=None)
    layout = model.layout(parallel, world.size)
    engine = build_engine(model, layout, world, parallel, optimizer if trains else None, plan.kernels)
    resources.callback(engine.mesh.close)
    return engine
