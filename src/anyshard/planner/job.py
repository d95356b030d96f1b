"""A training job as the search takes it: a model's costs, estimated or fitted to a profile."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anyshard.config.architecture import Architecture
from anyshard.config.fields import defaults_tagged
from anyshard.config.optimizer import STATE_KINDS
from anyshard.config.parallel import PLANNED, ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.cost.layers import LayerCost, ModelCost, PassCost
from anyshard.cost.machine import Machine, Speeds
from anyshard.cost.muon import MuonCost
from anyshard.layout.specs import TensorSpec
from anyshard.model.protocol import PricedModel
from anyshard.optim.freezing import with_frozen
from anyshard.planner.candidates import NOTHING_FIXED, Fixed
from anyshard.planner.choice import Choice, stages_of
from anyshard.planner.freezing import frozen_costs
from anyshard.planner.memory import CPU_RUNTIME_BYTES, GPU_RUNTIME_BYTES, host_bytes, rank_memory
from anyshard.planner.muon import muon_cost
from anyshard.planner.profile import Measurement, Profile
from anyshard.planner.quantized import quantized_cost, quantized_layers
from anyshard.planner.search import Plan, search
from anyshard.planner.timing import with_sums

_FREE_SETTINGS = (*defaults_tagged(Architecture, "stored", "free", "heads", "training"), "fixed_micro_batch_size")
"""What costs nothing, and the heads, which follow from data that the profiler never sees."""
_EXACT_SUM_BYTES = 36
"""What --bitwise moves for each element of each micro-batch's gradient."""


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    model: PricedModel
    global_batch_size: int
    fixed_micro_batch_size: int | None = None
    """Set if the result depends on it."""

    def __post_init__(self) -> None:
        if self.config.parallel.bitwise and not self.fixed_micro_batch_size:
            # No fact of the layout may enter. This leaves micro-batches for 16 replicas.
            usual = max(1, min(2048 // (self.model.seq_length or 1), self.global_batch_size // 16))
            object.__setattr__(self, "fixed_micro_batch_size", self.config.parallel.micro_batch_size or usual)

    @property
    def name(self) -> str:
        return self.config.model.hf_model or self.config.checkpoint.load or self.model.name

    @property
    def kept_flags(self) -> dict[str, int]:
        """Those whose defaults follow the micro-batch size. Given with a plan, they keep it from changing the run."""
        flags, a = {"global_batch_size": self.global_batch_size}, getattr(self.model, "architecture", None)
        return flags | ({"moe_aux_loss_samples": a.balancing.samples} if a and a.balancing.has_sets else {})

    def identity(self) -> dict[str, Any]:
        fixed = {"fixed_micro_batch_size": self.fixed_micro_batch_size} if self.fixed_micro_batch_size else {}
        return self.model.identity() | {"optimizer": self.config.optimizer.name} | fixed

    def with_length(self, seq_length: int | None) -> "Job":
        return dataclasses.replace(self, model=self.model.with_length(seq_length))

    def micro_batch_sizes(self, on_cpu: bool) -> list[int]:
        if self.fixed_micro_batch_size:
            return [self.fixed_micro_batch_size]
        return self.model.micro_batch_sizes(self.global_batch_size, on_cpu)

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
        """Return the model's estimated costs, with the optimizer's."""
        costs = self.model.costs(speeds, on_cpu, tp, sequence_parallel, sizes, cp, ep)
        optimizer, rule = self.config.optimizer.name, self.config.optimizer.rule
        kinds = rule.state if rule else STATE_KINDS[optimizer]
        state = self._muon.layer_state_bytes if self._muon else 4 * len(kinds)
        state += 4 if self.config.optimizer.ema_decay else 0
        state += 4 if costs.weight_bytes < 4 else 0
        moved = (6 if optimizer == "lamb" else 1) * (4 + 2 * (state + costs.weight_bytes))
        per_byte = 1 / speeds.memory_bandwidth
        return dataclasses.replace(
            costs,
            largest_zero=self.model.largest_zero,
            gradient_bytes=8 if self.config.parallel.bitwise else 4,
            optimizer_bytes=state,
            update_seconds=moved * per_byte,
            norm_seconds=4 * per_byte,
            muon=self._muon,
            quantized=quantized_cost(self._quantized_layers, costs, on_cpu),
        )

    @functools.cached_property
    def _quantized_layers(self) -> list[TensorSpec]:
        return quantized_layers(self.model.tensors().values())

    def memory(self, choice: Choice, on_cpu: bool) -> tuple[int, int]:
        """Return the estimated peak of the fullest rank in bytes, and the most that a rank offloads."""
        count, samples = choice.micro_batches(self.global_batch_size)
        size, runtime = math.ceil(samples), CPU_RUNTIME_BYTES if on_cpu else GPU_RUNTIME_BYTES
        size, layout = min(self.fixed_micro_batch_size or size, self.global_batch_size), choice.layout
        if on_cpu:
            recompute = choice.recompute._replace(offload=False)
            choice = dataclasses.replace(choice, optimizer_offload=False, recompute=recompute)
        speeds = Speeds(1.0, 1.0, 0.0)
        costs = self.costs(speeds, on_cpu, layout.tp, choice.sequence_parallel, [size], layout.cp, layout.ep)
        costs = self._frozen(costs)
        stages = stages_of(costs, layout.layer_split, size, choice.recompute)
        peak = max(rank.total for rank in rank_memory(costs, choice, stages, count, on_cpu, runtime))
        return peak, host_bytes(costs, choice, stages, count)

    def plans(
        self,
        machine: Machine,
        devices: int,
        profile: Profile | None,
        fixed: Fixed = NOTHING_FIXED,
        top: int | None = None,
    ) -> list[Plan]:
        if profile:
            profile.check_model(self.name, self.identity(), _FREE_SETTINGS)
        given = self.config.parallel
        fixed = dataclasses.replace(
            fixed,
            shard_size=given.shard_size,
            granule=self.model.survey_free_size or 1,
            optimizer_offload=given.optimizer_cpu_offload and not machine.on_cpu,
            activation_offload=given.activation_cpu_offload and not machine.on_cpu,
            micro_batch_size=fixed.micro_batch_size or self.fixed_micro_batch_size,
        )
        if given.bitwise:
            fixed = dataclasses.replace(
                fixed, tp=given.tp, cp=given.cp, ep=given.ep, sequence_parallel=given.sequence_parallel
            )
        variants = functools.partial(self._variants, machine, profile, fixed.ep)
        length, whole = self.model.seq_length or 1, bool(self.fixed_micro_batch_size)
        plans = search(variants, machine, self.global_batch_size, devices, fixed, None if whole else top, length)
        if whole:
            plans = sorted(map(self._with_whole_micro_batches, plans), key=lambda plan: plan.step_seconds)
        return plans[:top]

    def _variants(
        self, machine: Machine, profile: Profile | None, only_ep: int | None, tp: int, cp: int, devices: int
    ) -> list[ModelCost]:
        if tp > self._largest_tp or (cp > 1 and cp > (self.model.largest_cp or cp)):
            return []
        sizes = self.micro_batch_sizes(machine.on_cpu)
        speeds = machine.speeds.times(min(machine.threads(devices), machine.cores))
        variants = [
            self.costs(speeds, machine.on_cpu, tp, scattered, sizes, cp, ep)
            for ep in _expert_sizes(self.model.largest_ep, devices, only_ep)
            for scattered in dict.fromkeys((False, tp > 1))
        ]
        if profile:
            nearest = profile.nearest(tp, machine.local_ranks(devices))
            corrections = [_Correction(self, profile.machine, measured) for measured in nearest]
            variants = [_corrected(costs, corrections) for costs in variants]
        # A profile measures the model with nothing frozen.
        variants = [self._frozen(costs) for costs in variants]
        if (size := self.model.survey_free_size) != 1:
            variants = [costs.mapped(functools.partial(_with_survey, size)) for costs in variants]
        if self.config.parallel.bitwise:
            variants = [costs.mapped(functools.partial(_with_exact_sums, speeds)) for costs in variants]
        return variants

    def _frozen(self, costs: ModelCost) -> ModelCost:
        patterns = self.config.optimizer.frozen
        return frozen_costs(costs, patterns, self.model.tensors()) if patterns else costs

    @functools.cached_property
    def _muon(self) -> MuonCost | None:
        optimizer = self.config.optimizer
        if optimizer.name != "muon":
            return None
        specs = with_frozen(optimizer.frozen, self.model.tensors())
        return muon_cost(dataclasses.replace(optimizer, ema_decay=None), specs, self.model.dtype)

    @functools.cached_property
    def _largest_tp(self) -> int:
        return self.model.largest_tp

    def _with_whole_micro_batches(self, plan: Plan) -> Plan:
        """The search shares samples out evenly, but micro-batches that are fixed go to the DP ranks whole."""
        size, dp = plan.choice.micro_batch_size, plan.choice.layout.dp
        fullest = min(self.global_batch_size, -(-self.global_batch_size // (size * dp)) * size)
        return dataclasses.replace(plan, step_seconds=plan.step_seconds * fullest / -(-self.global_batch_size // dp))


def given_layout_flags(given: ParallelConfig) -> tuple[str, ...]:
    """Return the names of the layout flags that are not at their defaults."""
    return tuple(name for name, default in PLANNED.items() if getattr(given, name) != default)


def _expert_sizes(experts: int, devices: int, only: int | None) -> list[int]:
    """Return those that waste at most a quarter of the experts' room by dealing them out unevenly."""
    if only:
        return [min(only, experts)]
    return [ep for ep in range(1, min(experts, devices) + 1) if devices % ep == 0 and -experts % ep <= experts / 3]


def _with_survey(free_size: int | None, section: LayerCost) -> LayerCost:
    """The search takes no size above `free_size` but its multiples."""
    passes = {
        size: cost._replace(backward=cost.backward + cost.recompute) if size < (free_size or math.inf) else cost
        for size, cost in section.passes.items()
    }
    return dataclasses.replace(section, passes=passes)


def _with_exact_sums(speeds: Speeds, section: LayerCost) -> LayerCost:
    seconds = section.trainable * _EXACT_SUM_BYTES / speeds.memory_bandwidth
    passes = {size: cost._replace(backward=cost.backward + seconds) for size, cost in section.passes.items()}
    return dataclasses.replace(section, passes=passes)


class _Correction:
    """How a measurement differs from the estimate of the same thing.

    A size, a TP or a number of threads that was measured gets its measured figures. Any other gets its estimate,
    corrected by the same ratios as the nearest that was.
    """

    def __init__(self, job: Job, machine: Machine, measured: Measurement) -> None:
        length = job.model.seq_length
        self._length_ratio = length / measured.seq_length if length and measured.seq_length else 1.0
        sizes = sorted({1, *(size for section in measured.sections for size in section.passes)})
        speeds = machine.speeds.times(min(measured.threads, machine.cores))
        model = job.with_length(measured.seq_length).costs(speeds, machine.on_cpu, measured.tp, False, sizes)
        self._expected = {section.name: section for section in model.sections}
        found = {section.name: section.passes for section in measured.sections}

        def as_measured(section: LayerCost) -> LayerCost:
            passes = found.get(section.name, {})
            sized = {size: cost._replace(summed=section.at(size).summed) for size, cost in passes.items()}
            return dataclasses.replace(section, passes=sized)

        without_sums = with_sums(model.mapped(as_measured), machine.within, machine.on_cpu, sign=-1)
        self.sections = {section.name: section for section in without_sums.sections if section.passes}
        self.update = measured.update_seconds / model.update_seconds
        self.norm = measured.norm_seconds / model.norm_seconds

    def apply(self, name: str, size: int, estimate: PassCost) -> PassCost:
        passes = self.sections[name].passes
        nearest = min(passes, key=lambda known: abs(math.log(known / (size * self._length_ratio))))
        expected, found = self._expected[name].at(nearest), passes[nearest]
        cost = PassCost(
            *(value * real / guess if guess else value for value, guess, real in zip(estimate, expected, found))
        )
        # Selective recomputation is not measured, so it keeps its estimated shares.
        return cost._replace(
            selective=estimate.selective and estimate.selective / estimate.forward * cost.forward,
            freed=estimate.freed and estimate.freed / estimate.kept * cost.kept,
            traded=estimate.traded,
            dispatched=estimate.dispatched,
        )


def _corrected(model: ModelCost, corrections: list[_Correction]) -> ModelCost:
    def corrected(section: LayerCost) -> LayerCost:
        correction = next((each for each in corrections if section.name in each.sections), None)
        if correction is None:
            return section
        passes = {size: correction.apply(section.name, size, cost) for size, cost in section.passes.items()}
        return dataclasses.replace(section, passes=passes)

    update, norm = model.update_seconds * corrections[0].update, model.norm_seconds * corrections[0].norm
    return dataclasses.replace(model.mapped(corrected), update_seconds=update, norm_seconds=norm)
