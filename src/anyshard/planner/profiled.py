"""Planning from a profile alone, with no flags for the model."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import STATE_KINDS
from anyshard.config.train import TrainConfig
from anyshard.cost.layers import ModelCost
from anyshard.cost.machine import Speeds
from anyshard.errors import InputError
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.choice import model_kind
from anyshard.model.protocol import PricedModel
from anyshard.model.transformer import RUN_SETTINGS, Transformer
from anyshard.planner.job import Job
from anyshard.planner.profile import Profile

_MOST_MATRICES = 100


def profiled_job(config: TrainConfig, profile: Profile) -> Job:
    """What the flags ask for and the profile lacks is refused later, not ignored."""
    stored = dict(profile.model)
    optimizer, fixed = stored.pop("optimizer", None), stored.pop("fixed_micro_batch_size", None)
    try:
        model: PricedModel = _Measured(profile) if profile.needs_script else _transformer(config, stored)
        sizes = (model.seq_length, fixed, 1 + stored.get("tied", 0))
        sound = optimizer in STATE_KINDS and all(n is None or (type(n) is int and n > 0) for n in sizes)
    except (KeyError, TypeError, ValueError, InputError):
        sound = False
    if not sound:
        raise InputError(f"{profile.path} is damaged, or is not the profile of a transformer that anyshard builds.")
    config = config.replace(optimizer=optimizer) if config.optimizer.name == "adam" else config
    return Job(config, model, config.run.global_batch_size or profile.global_batch_size, fixed)


def _transformer(config: TrainConfig, stored: dict[str, Any]) -> Transformer:
    settings = {name: stored.pop(name) for name in RUN_SETTINGS}
    architecture = Architecture.from_json(stored)
    profiled = model_kind(architecture)(architecture, **settings)
    plain = Transformer(profiled.architecture, profiled.seq_length)
    given = Transformer.of(config, profiled.architecture, config.data.seq_length or profiled.seq_length)
    return dataclasses.replace(profiled, **{n: v for n, v in vars(given).items() if v != getattr(plain, n)})


@dataclass(frozen=True)
class _Measured:
    """A model that only its script can build. Its first measurement stands in for an estimate."""

    profile: Profile
    seq_length, largest_tp, largest_cp, largest_ep, largest_zero = None, 1, 1, 1, 1
    survey_free_size = 1

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def dtype(self) -> str:
        return str(self.profile.model.get("dtype"))

    def identity(self) -> dict[str, Any]:
        return dict(self.profile.model)

    def tensors(self) -> dict[str, TensorSpec]:
        """A profile has no shapes, so each section stands as square matrices of the size of its largest tensor."""
        specs = []
        for place, section in enumerate(self.profile.measurements[0].sections):
            side = Dim(max(1, math.isqrt(int(max(section.largest, section.trainable / _MOST_MATRICES)))))
            names = (f"{place}.{number}" for number in range(round(section.trainable / side.size**2)))
            specs += [TensorSpec(name, (side, side), "matrix", used_in=(place,)) for name in names]
        return {spec.name: spec for spec in specs}

    def with_length(self, seq_length: int | None) -> Self:
        return self

    def micro_batch_sizes(self, global_batch_size: int, on_cpu: bool) -> list[int]:
        return [1]

    def costs(
        self,
        speeds: Speeds,
        on_cpu: bool,
        tp: int,
        sequence_parallel: bool,
        sizes: Sequence[int],
        cp: int = 1,
        ep: int = 1,
    ) -> ModelCost:
        return ModelCost(self.profile.measurements[0].sections, tied=self.profile.model.get("tied", 0))
