"""Live weight sync: from a model under one layout to the same model under another, rank to rank."""

import contextlib
import dataclasses
from typing import Any, Protocol

import torch

from anyshard.comm.mesh import Mesh
from anyshard.comm.transfer import Transfer
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture
from anyshard.config.fields import defaults_tagged
from anyshard.errors import InputError
from anyshard.inference.generator import Generator
from anyshard.layout.codes import matrix_name
from anyshard.model.tensors import model_tensors
from anyshard.state.param import Held

# What leaves the hidden states alone outside training. Heads are compared by their tensors.
_MAY_DIFFER = {*defaults_tagged(Architecture, "stored", "unstored", "dropout", "heads"), "max_positions"}


class LiveModel(Protocol):
    """A rank's part of a model: a trainer, its engine or a generator."""

    @property
    def architecture(self) -> Architecture | None: ...

    @property
    def mesh(self) -> Mesh: ...

    def weights(self) -> list[Held]: ...


class WeightSync:
    """Copies the source's weights to the target at each `run`, cast to the target's precision.

    All ranks of the job make it and run it together, passing None for a model that they hold no part of. The
    source may have heads that the target lacks. Beside the weights, a rank needs memory for at most four buckets.
    """

    def __init__(
        self,
        source: LiveModel | None,
        target: LiveModel | None,
        world: World | None = None,
        bucket_bytes: int | None = None,
    ) -> None:
        world = world or getattr(source, "world", None) or getattr(target, "world", None)
        if world is None:
            raise InputError("a weight sync goes from a trainer's `live_model` or a generator; pass one of those.")
        self._source, self._target, self._world, self._bucket_bytes = source, target, world, bucket_bytes
        self._meshes: list[Mesh | None] = []
        self._frozen: Transfer | None = None
        self.sent_bytes = 0
        """What this rank sent to others in the last run."""
        self._plan()

    def run(self) -> None:
        """Send the weights. Frozen ones, such as the base of a LoRA model, go only the first time."""
        updating = self._target.updating() if isinstance(self._target, Generator) else contextlib.nullcontext()
        with updating:
            moved = self._meshes != self._current_meshes()
            if self._world.host.all_reduce(torch.tensor([int(moved)])).item():
                self._plan()
            for model in (self._source, self._target):
                # Asking for them waits for updated values that are still on their way from other replicas.
                if model and model.mesh.copies.size > 1:
                    model.weights()
            transfers = [self._trained] if self._frozen is None else [self._frozen, self._trained]
            for transfer in transfers:
                transfer.run()
            self.sent_bytes, self._frozen = sum(transfer.sent_bytes for transfer in transfers), None

    def _plan(self) -> None:
        source, target = self._agreed_architectures()
        check_compatible(source, target)
        specs = model_tensors(source)
        models = (self._source, self._target)
        sides = [
            [box for box in model.weights() if matrix_name(box.name) in specs] if model else [] for model in models
        ]

        # Without LoRA all of them change: an expert bias does so without a gradient.
        changing = {name for name, spec in specs.items() if spec.trainable or not source.lora}

        def transfer(changes: bool) -> Transfer:
            held, wanted = ([box for box in side if (box.name in changing) == changes] for side in sides)
            return Transfer(self._world, held, wanted, self._bucket_bytes)

        self._trained, self._frozen = transfer(True), transfer(False) if source.lora else None
        self._meshes = self._current_meshes()

    def _current_meshes(self) -> list[Mesh | None]:
        return [model.mesh if model else None for model in (self._source, self._target)]

    def _agreed_architectures(self) -> list[Architecture]:
        host, agreed = self._world.host, []
        for role, model in (("source", self._source), ("target", self._target)):
            leads = model is not None and model.mesh.rank == 0
            own = [1, host.rank, model.mesh.layout.world_size] if model and leads else [0, 0, 0]
            leaders, leader, expected, given = host.all_reduce(torch.tensor([*own, model is not None])).tolist()
            if leaders != 1 or expected != given:
                raise InputError(f"a weight sync needs one {role}, passed on all of its ranks and as None on others.")
            described = model.architecture.to_json() if model and model.architecture else None
            if (described := host.broadcast_json(described, leader)) is None:
                raise InputError(f"the {role} of a weight sync must be a transformer, not a user's own model.")
            agreed.append(Architecture.from_json(described).trunk)
        return agreed


def check_compatible(source: Architecture, target: Architecture) -> None:
    """Raise InputError unless the target, given the source's weights, computes what the source does."""
    ours, theirs = _settings(source), _settings(target)
    problems = [f"{name} is {ours[name]} against {theirs[name]}" for name in ours if ours[name] != theirs[name]]
    held = {name: spec.shape for name, spec in model_tensors(source).items()}
    if not problems:
        for name, spec in model_tensors(target).items():
            if held.get(name) != spec.shape:
                problems.append(
                    f"{name} is {list(held[name]) if name in held else 'absent'} against {list(spec.shape)}"
                )
    if problems:
        raise InputError(
            f"the source and the target of the weight sync are different models: {'; '.join(problems[:5])}. "
            "Build both from the same architecture."
        )


def _settings(architecture: Architecture) -> dict[str, Any]:
    lora = architecture.lora and dataclasses.replace(architecture.lora, dropout=0.0)
    return {name: value for name, value in vars(architecture).items() if name not in _MAY_DIFFER} | {"lora": lora}
