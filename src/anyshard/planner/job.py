"""A transformer's training job as the search takes it: chains of sections, estimated or fitted to a profile."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.cost.choice import Choice
from anyshard.cost.machine import Machine
from anyshard.cost.sections import Chain, Pass, Section
from anyshard.cost.transformer import Workload, estimate_chain
from anyshard.errors import InputError
from anyshard.layout.grid import Layout
from anyshard.layout.tensors import STATE_KINDS
from anyshard.planner.profile import Measurement, Profile
from anyshard.planner.search import NOTHING_FIXED, Fixed, Plan, search
from anyshard.planner.timing import with_sums

_FREE_SETTINGS = (
    *("family", "norm_eps", "norm_plus_one", "rope_base", "rope_scaling", "rotary_interleaved"),
    *("pooler", "sentence_head", "num_labels", "score_head", "lm_head"),
)
"""What costs nothing, and the heads, which follow from data that the profiler never sees."""
_RUN_SETTINGS = ("seq_length", "dtype", "optimizer", "deterministic")


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    workload: Workload
    global_batch_size: int

    @classmethod
    def of_profile(cls, config: TrainConfig, profile: Profile) -> "Job":
        """Return the job that was profiled, with the global batch size of `config` if it has one."""
        stored = dict(profile.model)
        try:
            settings = {name: stored.pop(name) for name in _RUN_SETTINGS}
            workload = Workload(Architecture.from_json(stored), **settings)
            sound = type(workload.seq_length) is int and workload.seq_length > 0 and workload.optimizer in STATE_KINDS
        except (KeyError, ValueError, InputError):
            sound = False
        if not sound:
            raise InputError(f"{profile.path} is not the profile of a transformer that anyshard builds.")
        given = Workload.of(config, workload.architecture, config.data.seq_length or workload.seq_length)
        plain = Workload(workload.architecture, workload.seq_length)
        # What the flags ask for and the profile lacks is refused later, not ignored.
        asked = {name: getattr(given, name) for name in _RUN_SETTINGS if getattr(given, name) != getattr(plain, name)}
        workload = dataclasses.replace(workload, **asked, fp8=given.fp8)
        return cls(config, workload, config.run.global_batch_size or profile.global_batch_size)

    @property
    def name(self) -> str:
        a, given = self.workload.architecture, self.config.model.hf_model or self.config.checkpoint.load
        return given or f"a {a.family or 'transformer'} with {a.num_layers} layers of {a.hidden_size}"

    @property
    def dtype(self) -> str:
        return self.workload.dtype

    def identity(self) -> dict[str, Any]:
        return self.workload.architecture.to_json() | {name: getattr(self.workload, name) for name in _RUN_SETTINGS}

    def plans(
        self,
        machine: Machine,
        devices: int,
        profile: Profile | None,
        fixed: Fixed = NOTHING_FIXED,
        top: int | None = None,
    ) -> list[Plan]:
        if profile:
            # A setting that is newer than the profile was at its default.
            a = self.workload.architecture
            newer = [
                f.name for f in dataclasses.fields(a) if f.name not in profile.model and getattr(a, f.name) == f.default
            ]
            profile.check_model(self.name, self.identity(), (*_FREE_SETTINGS, *newer))
        chains = functools.partial(self._chains, machine, profile)
        return search(chains, machine, self.global_batch_size, devices, fixed, top)

    def _chains(self, machine: Machine, profile: Profile | None, tp: int, devices: int) -> list[Chain]:
        if tp > self.workload.largest_tp:
            return []
        sizes = micro_batch_sizes(self.workload, self.global_batch_size, machine.on_cpu)
        speeds = machine.speeds.times(min(machine.threads(devices), machine.cores))
        variants = (False, True) if tp > 1 else (False,)
        chains = [estimate_chain(self.workload, speeds, machine.on_cpu, tp, each, sizes) for each in variants]
        if profile is None:
            return chains
        nearest = profile.nearest(tp, machine.local_ranks(devices))
        corrections = [_Correction(self.workload, profile.machine, measured) for measured in nearest]
        return [_corrected(chain, corrections) for chain in chains]


def given_layout_flags(given: ParallelConfig) -> tuple[str, ...]:
    """Return the names of the layout flags that are not at their defaults."""
    plain = ParallelConfig()
    return tuple(name for name in Choice(Layout(), 1).settings() if getattr(given, name) != getattr(plain, name))


def micro_batch_sizes(workload: Workload, global_batch_size: int, on_cpu: bool) -> list[int]:
    """Return the powers of two, up to the size beyond which a device gains nothing."""
    most = min(global_batch_size, max(1, (2048 if on_cpu else 32768) // workload.seq_length))
    return sorted({*(1 << power for power in range(most.bit_length())), most})


class _Correction:
    """How a measurement differs from the estimate of the same thing.

    A size, a TP or a number of threads that was measured gets its measured figures. Any other gets its estimate,
    corrected by the same ratios as the nearest that was.
    """

    def __init__(self, workload: Workload, machine: Machine, measured: Measurement) -> None:
        self._length_ratio = workload.seq_length / (measured.seq_length or workload.seq_length)
        workload = dataclasses.replace(workload, seq_length=measured.seq_length or workload.seq_length)
        sizes = sorted({1, *(size for section in measured.sections for size in section.passes)})
        speeds = machine.speeds.times(min(measured.threads, machine.cores))
        chain = estimate_chain(workload, speeds, machine.on_cpu, measured.tp, False, sizes)
        self._expected = {section.name: section for section in chain.sections}
        found = {section.name: section.passes for section in measured.sections}

        def as_measured(section: Section) -> Section:
            passes = found.get(section.name, {})
            sized = {size: cost._replace(summed=section.at(size).summed) for size, cost in passes.items()}
            return dataclasses.replace(section, passes=sized)

        without_sums = with_sums(chain.mapped(as_measured), machine.within, machine.on_cpu, sign=-1)
        self.sections = {section.name: section for section in without_sums.sections if section.passes}
        self.update = measured.update_seconds / chain.update_seconds
        self.norm = measured.norm_seconds / chain.norm_seconds

    def apply(self, name: str, size: int, estimate: Pass) -> Pass:
        passes = self.sections[name].passes
        nearest = min(passes, key=lambda known: abs(math.log(known / (size * self._length_ratio))))
        expected, found = self._expected[name].at(nearest), passes[nearest]
        cost = Pass(
            *(value * real / guess if guess else value for value, guess, real in zip(estimate, expected, found))
        )
        # Selective recomputation is not measured, so it keeps its estimated share.
        return cost._replace(selective=estimate.selective / estimate.forward * cost.forward)


def _corrected(chain: Chain, corrections: list[_Correction]) -> Chain:
    def corrected(section: Section) -> Section:
        correction = next((each for each in corrections if section.name in each.sections), None)
        if correction is None:
            return section
        passes = {size: correction.apply(section.name, size, cost) for size, cost in section.passes.items()}
        return dataclasses.replace(section, passes=passes)

    update, norm = chain.update_seconds * corrections[0].update, chain.norm_seconds * corrections[0].norm
    return dataclasses.replace(chain.mapped(corrected), update_seconds=update, norm_seconds=norm)
