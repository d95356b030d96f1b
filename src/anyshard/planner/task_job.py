"""The training job of a user's own model as the search takes it, estimated or from a profile."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard.config.train import TrainConfig
from anyshard.cost.machine import Machine, Speeds
from anyshard.cost.sections import Chain, Section
from anyshard.errors import InputError
from anyshard.planner.profile import Profile
from anyshard.planner.search import NOTHING_FIXED, Fixed, Plan, search

_BYTES_MOVED_PER_UPDATE = 28


@dataclass(frozen=True)
class TaskJob:
    config: TrainConfig
    name: str
    global_batch_size: int
    identity: dict[str, Any]
    """All that a profile depends on. "task" lists each section's parameters and the bytes that a sample hands on."""
    fixed_micro_batch_size: int | None
    """Set if the result depends on it."""
    estimate: Callable[[Speeds, Sequence[int]], tuple[Section, ...]] | None = None
    """Without it, only a profile tells the sections."""

    @classmethod
    def of_profile(cls, config: TrainConfig, profile: Profile) -> "TaskJob":
        model, size = dict(profile.model), profile.model.get("fixed_micro_batch_size")
        if type(model.get("tied")) is not int or not (size is None or (type(size) is int and size > 0)):
            raise InputError(f"{profile.path} is damaged; run the script with --profiling again.")
        config = config.replace(optimizer=model.get("optimizer"))
        return cls(config, profile.name, config.run.global_batch_size or profile.global_batch_size, model, size)

    @property
    def dtype(self) -> str:
        return str(self.identity.get("dtype"))

    @property
    def micro_batch_sizes(self) -> list[int]:
        if self.fixed_micro_batch_size:
            return [self.fixed_micro_batch_size]
        return sorted({*(1 << power for power in range(self.global_batch_size.bit_length())), self.global_batch_size})

    def plans(
        self,
        machine: Machine,
        devices: int,
        profile: Profile | None,
        fixed: Fixed = NOTHING_FIXED,
        top: int | None = None,
    ) -> list[Plan]:
        if profile:
            profile.check_model(self.name, self.identity, ("fixed_micro_batch_size",))
        fixed = dataclasses.replace(fixed, micro_batch_size=fixed.micro_batch_size or self.fixed_micro_batch_size)

        def chains(tp: int, count: int) -> list[Chain]:
            return [self.chain(machine, count, profile)] if tp == 1 else []

        plans = search(chains, machine, self.global_batch_size, devices, fixed)
        return sorted(map(self._with_whole_micro_batches, plans), key=lambda plan: plan.step_seconds)[:top]

    def chain(self, machine: Machine, devices: int, profile: Profile | None = None) -> Chain:
        if profile:
            measured = profile.nearest(1, machine.local_ranks(devices))[0]
            sections, update, norm = measured.sections, measured.update_seconds, measured.norm_seconds
        else:
            assert self.estimate is not None
            speeds = machine.speeds.times(min(machine.threads(devices), machine.cores))
            sections = self.estimate(speeds, self.micro_batch_sizes)
            update, norm = _BYTES_MOVED_PER_UPDATE / speeds.memory_bandwidth, 4 / speeds.memory_bandwidth
        state = 4 if self.config.optimizer.name == "sgd" else 8
        return Chain(
            sections, tied=self.identity["tied"], optimizer_bytes=state, update_seconds=update, norm_seconds=norm
        )

    def _with_whole_micro_batches(self, plan: Plan) -> Plan:
        """The search shares samples out evenly, but micro-batches that are fixed go to the replicas whole."""
        if not self.fixed_micro_batch_size:
            return plan
        size, dp = plan.choice.micro_batch_size, plan.choice.layout.dp
        fullest = min(self.global_batch_size, -(-self.global_batch_size // (size * dp)) * size)
        return dataclasses.replace(plan, step_seconds=plan.step_seconds * fullest / -(-self.global_batch_size // dp))
