"""Finding the best plan of every layout, for any model that is described as chains of sections."""

import bisect
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from anyshard.config.parallel import largest_divisor
from anyshard.cost.layers import ModelCost
from anyshard.cost.machine import Machine
from anyshard.errors import InputError
from anyshard.layout.grid import Layout
from anyshard.planner.candidates import (
    NOTHING_FIXED,
    Fixed,
    candidate_splits,
    divisors,
    micro_batch_sizes,
    neighbouring_splits,
    whole_blocks,
)
from anyshard.planner.choice import Choice, Recompute
from anyshard.planner.memory import Memory
from anyshard.planner.timing import Predictor, Timeline

Variants = Callable[[int, int, int], Sequence[ModelCost]]
"""From TP, CP and the number of devices to the model's variants under them; none if it cannot be split that way."""

_SCHEDULES = {"1f1b": (1,), "interleaved": (2, 4), "zero-bubble": (1,), "varuna": (1,), "gpipe": (1,)}
_WORTHWHILE = 1.01
"""Each departure from the plainest way to run must gain this much, since no prediction is exact."""
_REFINABLE = 1.1
"""A plan that is slower by more than this factor does not catch up by moving single layers."""
_SIMULATED_ACTIONS, _REFINING_ACTIONS = 60_000, 2_000
"""Per layout, about the most that is spent on its choices, and on each round of moving layers in the best."""
_WORTHWHILE_SHARE, _LEAST_SHARE = 8192, 256
"""The fewest tokens of a row that CP leaves a rank: as a rule, and where nothing else fits."""
_NEW = -1
"""Marks a choice that has only its coarsest bound so far."""
_SMALLER_JOBS = 8
"""How many smaller numbers of devices are tried when no layout of all of them fits in memory."""


class NothingFitsError(InputError):
    """No layout on that many devices stays within the memory limit."""


_SAVING_MEMORY: dict[str, Any] = {
    "shard_size": None,
    "optimizer_offload": False,
    "activation_offload": False,
    "may_offload": True,
    "granule": 1,
}


@dataclass(frozen=True)
class Plan:
    choice: Choice
    step_seconds: float
    memory: Memory
    """Of the fullest rank."""
    predictor: Predictor = field(repr=False, compare=False)

    def timeline(self) -> Timeline:
        return self.predictor.timeline(self.choice)


def search(
    variants_of: Variants,
    machine: Machine,
    global_batch_size: int,
    devices: int,
    fixed: Fixed = NOTHING_FIXED,
    top: int | None = None,
    row_length: int = 1,
) -> list[Plan]:
    """Return the best plan of each layout that fits, best first; or, in far less time, only the `top` best.

    The plans use all the devices or, only if no layout can, as many as one can. Raises NothingFitsError.
    """
    tried: list[_Search] = []
    # Offloading and short shares of a row are slow, and offloading takes host memory that no figure here describes.
    for share, offloads in ((_WORTHWHILE_SHARE, False), (_LEAST_SHARE, fixed.may_offload and not machine.on_cpu)):
        searches = (
            _Search(variants_of, machine, global_batch_size, count, fixed, max(1, row_length // share), offloads)
            for count in range(devices, 0, -1)
        )
        tried.clear()
        for attempt in itertools.islice((each for each in searches if each.layouts), 1 + _SMALLER_JOBS):
            if plans := attempt.plans(top):
                return plans
            tried.append(attempt)
    if not tried:
        raise InputError(
            f"the model has no layout on {devices} devices or fewer with the flags that were given; drop some of "
            "--tp, --cp, --ep, --pp, --micro-batch-size and --pipeline-schedule."
        )
    raise NothingFitsError(tried[0].why_nothing_fits())


class _Search:
    """Best first: a choice is ranked by a bound on its time, then made to fit, and only then simulated."""

    def __init__(
        self,
        variants_of: Variants,
        machine: Machine,
        global_batch_size: int,
        devices: int,
        fixed: Fixed,
        largest_cp: int,
        offloads: bool,
    ) -> None:
        """offloads: whether to try what `fixed` does not ask for."""
        self._offloads = offloads
        self._batch, self._devices, self._fixed = global_batch_size, devices, fixed
        self._limit = machine.memory_limit(devices)
        self.layouts: dict[Layout, list[Predictor]] = {}
        grids = [(tp, cp) for tp in divisors(devices, fixed.tp) for cp in divisors(devices // tp, fixed.cp)]
        for tp, cp in (grid for grid in grids if fixed.cp or grid[1] <= largest_cp):
            variants = [
                c
                for c in variants_of(tp, cp, devices)
                if tp == 1 or fixed.sequence_parallel in (None, c.sequence_parallel)
            ]
            predictors = [Predictor(c, machine, devices, global_batch_size) for c in variants if c.largest_micro_batch]
            if predictors:
                for pp in divisors(devices // (tp * cp), fixed.pp):
                    layout = Layout(tp, pp, devices // (tp * cp * pp), cp=cp)
                    possible = [each for each in predictors if devices // pp % each.model.ep == 0]
                    if possible and layout.dp <= global_batch_size and any(self._schedules(possible[0].model, pp)):
                        self.layouts[layout] = possible

    def plans(self, top: int | None) -> list[Plan]:
        plans: list[Plan] = []
        # Short pipelines are quick to plan, and give a time that the others must beat.
        for layout in sorted(self.layouts, key=lambda layout: layout.pp):
            to_beat = plans[top - 1].step_seconds * _REFINABLE if top and len(plans) >= top else math.inf
            if plan := self._best(layout, to_beat):
                bisect.insort(plans, plan, key=lambda plan: (plan.step_seconds, plan.choice.layout.tp))
        return plans[:top]

    def why_nothing_fits(self) -> str:
        every = [(predictor, layout) for layout, predictors in self.layouts.items() for predictor in predictors]
        leanest = (
            (predictor.memory(lean), lean)
            for predictor, layout in heapq.nsmallest(6, every, key=lambda pair: self._least_bytes(*pair))
            for choice in self._choices(predictor, layout, smallest=True)
            for lean in [dataclasses.replace(choice, recompute=self._recomputations(predictor.model, choice)[-1])]
        )
        memory, choice = min(leanest, key=lambda pair: pair[0].total)
        parts = ", ".join(f"{name} {size / 2**30:.3g}" for name, size in memory._asdict().items() if size)
        offloaded = ", offloaded" if choice.optimizer_offload else ""
        fixes = ["use more devices or more memory"]
        if memory.activations > memory.total / 4:
            fixes.append("shorten --seq-length")
        if memory.gradients + memory.optimizer > memory.total / 4:
            fixes.append("train fewer weights with --lora-rank")
        if dataclasses.replace(self._fixed, **_SAVING_MEMORY) != NOTHING_FIXED:
            fixes.append("leave more of the layout to the planner")
        return (
            f"nothing fits in {self._limit / 2**30:.3g} GiB of memory per device on {self._devices}. The leanest plan, "
            f"{choice.layout} with micro-batch {choice.micro_batch_size} and recomputation {choice.recompute}"
            f"{offloaded}, needs {memory.total / 2**30:.3g} GiB ({parts}); {', or '.join(fixes)}."
        )

    def _least_bytes(self, predictor: Predictor, layout: Layout, zero: int | None = None) -> float:
        """Return a bound on a rank's memory: its layers' state, spread as thinly as that ZeRO stage, or any, allows."""
        model, machine = predictor.model, predictor.machine
        zero = self._stages(model, layout)[-1] if zero is None else zero
        shards = self._shards(layout) if zero else 1
        on_device = 0 if self._offloads or self._fixed.optimizer_offload else model.optimizer_bytes

        def state(parameters: float, trainable: float, shards: float) -> float:
            per_trainable = model.gradient_bytes / (shards if zero >= 2 else 1) + on_device / shards
            return parameters * model.layer_bytes / (shards if zero == 3 else 1) + trainable * per_trainable

        expert_shards = max(shards / dataclasses.replace(layout, ep=model.ep).ep_copies, 1)
        total = 0.0
        for layer, count in model.kinds.items():
            others = state(layer.parameters - layer.routed.parameters, layer.trainable - layer.routed.trainable, shards)
            total += count * (others + state(*layer.routed, expert_shards))
        return total / layout.pp + machine.runtime_bytes

    def _best(self, layout: Layout, to_beat: float) -> Plan | None:
        order = itertools.count()

        def entry(predictor: Predictor, choice: Choice, fitted: int) -> tuple[float, int, int, Predictor, Choice]:
            """fitted: how many pipeline ranks the choice is known to fit, or _NEW."""
            bound = predictor.least_work(choice) if fitted == _NEW else predictor.least_seconds(choice)
            return bound * _handicap(choice), next(order), fitted, predictor, choice

        # A variant's choices are made only once its own bound is the least.
        per_stage, queue = -(-self._batch // layout.dp) / layout.pp, list[tuple[float, int, int, Predictor, Choice]]()
        waiting = [each for each in self.layouts[layout] if self._least_bytes(each, layout) <= self._limit]
        waiting.sort(key=lambda each: -each.least_per_sample)
        best, least, effort = None, to_beat, 0
        tried: set[tuple[ModelCost, Choice]] = set()
        while effort < _SIMULATED_ACTIONS:
            while waiting and waiting[-1].least_per_sample * per_stage < min(least, queue[0][0] if queue else least):
                each = waiting.pop()
                for choice in self._choices(each, layout):
                    heapq.heappush(queue, entry(each, choice, _NEW))
            if not queue or queue[0][0] >= least:
                break
            bound, _, fitted, predictor, choice = heapq.heappop(queue)
            if fitted == _NEW:
                heapq.heappush(queue, entry(predictor, choice, 0))
                continue
            if fitted == layout.pp:
                seconds, effort = predictor.seconds(choice), effort + predictor.effort(choice)
                if seconds * _handicap(choice) < least:
                    best, least = (predictor, choice, seconds), seconds * _handicap(choice)
                continue
            # The first rank is mostly the fullest, and rules out most choices at a fraction of the cost.
            ranks = layout.pp if fitted else 1
            leaner = self._fitted(predictor, choice, ranks)
            if leaner is not choice and choice.zero and choice.zero + 1 in self._stages(predictor.model, layout):
                # More sharding only costs time, unless it saves recomputation or makes the choice fit at all.
                for shards in self._shard_sizes(predictor.machine, layout):
                    further = dataclasses.replace(
                        choice, zero=choice.zero + 1, recompute=self._plain, shard_size=shards
                    )
                    if (predictor.model, further) not in tried:
                        tried.add((predictor.model, further))
                        heapq.heappush(queue, entry(predictor, further, _NEW))
            if leaner:
                same = (bound, next(order), ranks, predictor, choice)
                heapq.heappush(queue, same if leaner is choice else entry(predictor, leaner, ranks))
        return self._refined(*best) if best else None

    def _choices(self, predictor: Predictor, layout: Layout, smallest: bool = False) -> Iterator[Choice]:
        model, fixed, samples = predictor.model, self._fixed, -(-self._batch // layout.dp)
        sizes = sorted({n - n % fixed.granule or n for n in micro_batch_sizes(samples, model.largest_micro_batch)})
        sizes = [fixed.micro_batch_size] if fixed.micro_batch_size else sizes
        stages = self._stages(model, layout)
        sharing = [(stages[-1], self._shards(layout))]
        if not smallest:
            stages = [stage for stage in stages if self._least_bytes(predictor, layout, stage) <= self._limit]
            sharing = [(stage, self._shards(layout)) for stage in stages if stage <= 1]
            sharing = sharing or [(stages[0], shards) for shards in self._shard_sizes(predictor.machine, layout)]
        offloading = [True] if fixed.optimizer_offload else [self._offloads] if smallest else {False, self._offloads}
        splits: dict[int, list[tuple[int, ...]]] = {}
        for schedule, virtual in self._schedules(model, layout.pp):
            if virtual not in splits:
                splits[virtual] = candidate_splits(model, layout.pp, virtual, sizes[len(sizes) // 3])
            for split, size, (shared, shards) in itertools.product(
                splits[virtual], sizes[:1] if smallest else sizes, sharing
            ):
                dealt = dataclasses.replace(layout, layer_split=split, ep=model.ep)
                choice = Choice(dealt, size, schedule, shared, model.sequence_parallel, self._plain, shards)
                yield from (dataclasses.replace(choice, optimizer_offload=offload) for offload in offloading)

    @functools.cached_property
    def _plain(self) -> Recompute:
        return (self._fixed.recompute or Recompute())._replace(offload=self._fixed.activation_offload)

    def _shards(self, layout: Layout) -> int:
        return largest_divisor(layout.copies, self._fixed.shard_size)

    def _shard_sizes(self, machine: Machine, layout: Layout) -> list[int]:
        """Return the widest sharding, and that within a host, whose traffic for each block stays on the fast links."""
        local = largest_divisor(layout.copies, max(1, machine.local_ranks(self._devices) // layout.tp))
        within_host = [local] if 1 < local < layout.copies and not self._fixed.shard_size else []
        return [self._shards(layout), *within_host]

    def _stages(self, model: ModelCost, layout: Layout) -> list[int]:
        """Return the ZeRO stages to choose from."""
        if layout.copies == 1 or self._fixed.shard_size == 1:
            return [0]
        return sorted({min(stage, model.largest_zero) for stage in self._fixed.zero})

    def _schedules(self, model: ModelCost, pp: int) -> Iterator[tuple[str, int]]:
        most = len(model.layers) if model.cuts is None else len({0, *model.cuts, len(model.layers)}) - 1
        for name in ["1f1b"] if pp == 1 else [self._fixed.schedule] if self._fixed.schedule else _SCHEDULES:
            yield from ((name, virtual) for virtual in _SCHEDULES[name] if pp * virtual <= most)

    def _recomputations(self, model: ModelCost, choice: Choice) -> list[Recompute]:
        """Return the choices, from the fastest to the leanest."""
        options, layers, cost = [self._plain], max(choice.layout.layer_split), model.usual_sample
        if not self._fixed.recompute:
            # Selective recomputation costs less than a single whole block, so only those that free more are of use.
            matched = int(layers * cost.freed / (cost.kept - cost.output)) if cost.freed else 0
            options += [Recompute("selective", offload=self._plain.offload)] if cost.freed else []
            options += whole_blocks(matched + 1, layers, self._plain.offload)
        if self._offloads and not self._plain.offload:
            options.append(options[-1]._replace(offload=True))
        return options

    def _fitted(self, predictor: Predictor, choice: Choice, ranks: int) -> Choice | None:
        """Return the choice with the least further recomputation that makes it fit that many of the first ranks."""
        options = self._recomputations(predictor.model, choice)
        options = options[options.index(choice.recompute) :]

        def fits(recompute: Recompute) -> bool:
            return self._fits(predictor, dataclasses.replace(choice, recompute=recompute), ranks)

        if fits(options[0]):
            return choice
        if not fits(options[-1]):
            return None
        return dataclasses.replace(choice, recompute=options[bisect.bisect_left(options, True, 1, key=fits)])

    def _refined(self, predictor: Predictor, choice: Choice, seconds: float) -> Plan:
        """Move single layers while that helps: with few micro-batches, the balanced split need not be the best."""
        stages = choice.layout.num_stages
        improving = 2 * choice.micro_batches(self._batch)[0] * stages**3 <= _REFINING_ACTIONS
        while improving:
            improving = False
            for split in neighbouring_splits(predictor.model, choice.layout.layer_split):
                other = dataclasses.replace(choice, layout=dataclasses.replace(choice.layout, layer_split=split))
                if (time := predictor.seconds(other)) * _WORTHWHILE < seconds and self._fits(predictor, other):
                    choice, seconds, improving = other, time, True
        return Plan(choice, seconds, predictor.memory(choice), predictor)

    def _fits(self, predictor: Predictor, choice: Choice, ranks: int | None = None) -> bool:
        return all(rank.total <= self._limit for rank in itertools.islice(predictor.memory_by_rank(choice), ranks))


def _handicap(choice: Choice) -> float:
    return _WORTHWHILE ** (
        (choice.schedule != "1f1b")
        + choice.sequence_parallel
        + (choice.layout.ep > 1)
        + max(choice.zero - 1, 0)
        + (choice.shards < choice.layout.copies and choice.zero > 1)
    )
