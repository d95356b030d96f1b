"""The time and memory of one way to run a model."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from anyshard.cost.layers import Elements, LayerCost, ModelCost, PassCost
from anyshard.cost.machine import Link, Machine
from anyshard.layout.grid import Layout
from anyshard.pipeline.schedules import Action, build_schedule
from anyshard.pipeline.simulate import Span, simulate
from anyshard.planner.choice import HOST_BANDWIDTH, Choice, Recompute, StageCost, stages_of
from anyshard.planner.memory import Memory, rank_elements, rank_memory, routed_elements
from anyshard.planner.muon_time import muon_seconds

_MOST_ACTIONS = 4_000
"""A longer schedule is simulated until it is steady, and extended from there."""
_schedule = functools.lru_cache(maxsize=4)(build_schedule)


class Timeline(NamedTuple):
    schedule: list[list[Action]]
    spans: list[list[Span]]
    updates: list[float]
    """A step is drawn from the moment that all ranks know the last one's gradient norm, so each begins by updating."""
    seconds: float


class _Durations(NamedTuple):
    actions: dict[str, list[float]]
    transfers: list[float]
    busy: list[float]
    """Each rank's time per micro-batch."""
    starts: list[float]
    """Each rank's update."""
    tails: list[float]
    """From each rank's last action until it has its part of the gradient norm."""
    tied: float


def sum_seconds(
    section: LayerCost, cost: PassCost, link: Link, tp: int, on_cpu: bool, scattered: bool
) -> tuple[float, float]:
    """Return what the sums over tensor-parallel ranks add to a section's forward and backward pass."""
    each = link.all_reduce(cost.summed, tp)
    if scattered:
        each = link.reduce_scatter(cost.summed, tp) + link.all_gather(cost.summed, tp)
    forward, backward = (count * each for count in section.sums)
    # The sums of input gradients run beside about half of the weight gradients. On a CPU, both need the same cores.
    return forward, backward - (0.0 if on_cpu else min(backward / (1 + scattered), cost.weights / 2))


def with_sums(model: ModelCost, link: Link, on_cpu: bool, sign: int = 1) -> ModelCost:
    """Return the chain with the time of its tensor-parallel sums added to its passes, or with sign -1 taken out."""

    def changed(section: LayerCost, cost: PassCost) -> PassCost:
        forward, backward = sum_seconds(section, cost, link, model.tp, on_cpu, model.sequence_parallel)
        return cost._replace(
            forward=max(cost.forward + sign * forward, 0.0),
            recompute=max(cost.recompute + sign * forward, 0.0),
            backward=max(cost.backward + sign * backward, cost.weights),
            selective=cost.selective + (sign * forward / 2 if model.sequence_parallel and cost.freed else 0.0),
        )

    return model.mapped(
        lambda s: dataclasses.replace(s, passes={size: changed(s, cost) for size, cost in s.passes.items()})
    )


def _with_exchanges(model: ModelCost, machine: Machine, devices: int) -> ModelCost:
    """Return the chain with the two exchanges that context and expert parallelism each add to a block's pass."""
    link, peers = machine.group_link(model.cp, model.tp, devices), Layout(model.tp, ep=model.ep).ep_copies

    def changed(cost: PassCost) -> PassCost:
        seconds = 2 * link.send(cost.traded / 2) if cost.traded else 0.0
        if cost.dispatched and peers > 1:
            seconds += 2 * machine.all_to_all(cost.dispatched, peers, model.tp, devices)
        return cost._replace(
            forward=cost.forward + seconds, recompute=cost.recompute + seconds, backward=cost.backward + seconds
        )

    return model.mapped(lambda s: dataclasses.replace(s, passes={n: changed(cost) for n, cost in s.passes.items()}))


class _StateSeconds(NamedTuple):
    """What a rank's state costs in a step, whatever its passes are."""

    update: float
    gather: float
    reduce: float
    rest: float
    """The sums across groups of shards, and the norm."""
    overlaps: bool
    """Whether the gather and the reduction can run beside passes."""


class _Copied(NamedTuple):
    """Some of a rank's elements, and the ranks that have them too."""

    elements: Elements
    copies: int
    shards: int
    stride: int


def _by_copies(choice: Choice, whole: Elements, routed: Elements) -> list[_Copied]:
    layout, apart = choice.layout, choice.layout.ep_copies
    if apart == 1 or not routed.parameters:
        return [_Copied(whole, layout.copies, choice.shards, layout.tp)]
    others = Elements(whole.parameters - routed.parameters, whole.trainable - routed.trainable)
    return [
        _Copied(others, layout.copies, choice.shards, layout.tp),
        _Copied(routed, layout.copies // apart, choice.expert_shards, layout.tp * apart),
    ]


@dataclass
class Predictor:
    """Predictions for one chain on a number of devices. It remembers the parts that choices have in common."""

    model: ModelCost
    machine: Machine
    devices: int
    global_batch_size: int

    def __post_init__(self) -> None:
        link = self.machine.group_link(self.model.tp, 1, self.devices)
        self.model = with_sums(self.model, link, self.machine.on_cpu)
        self.model = _with_exchanges(self.model, self.machine, self.devices)
        self._links = functools.cache(self._links_to_next)
        self._link = functools.cache(functools.partial(self.machine.group_link, devices=self.devices))
        self._least_work: dict[object, float] = {}
        self._of_state: dict[object, _StateSeconds] = {}
        self._stages: dict[tuple[tuple[int, ...], float, Recompute], list[StageCost]] = {}

    def memory(self, choice: Choice) -> Memory:
        """Return the peak of the fullest rank."""
        return max(self.memory_by_rank(choice), key=sum)

    def memory_by_rank(self, choice: Choice) -> Iterator[Memory]:
        count, samples = choice.micro_batches(self.global_batch_size)
        stages, machine = self._stages_at(choice, math.ceil(samples)), self.machine
        return rank_memory(self.model, choice, stages, count, machine.on_cpu, machine.runtime_bytes)

    @functools.cached_property
    def least_per_sample(self) -> float:
        """A bound on the time that all stages together take for a sample."""
        model = self.model
        uses = Counter(section for section in (model.first, *model.layers, model.last) if section)
        return sum(
            count * min((cost.forward + cost.backward) / size for size, cost in section.passes.items())
            for section, count in uses.items()
        )

    def least_work(self, choice: Choice) -> float:
        """Return a bound that holds for every schedule, split and recomputation: the mean work of the stages."""
        key = choice.layout.pp, choice.micro_batch_size, choice.zero, choice.shard_size, choice.keep_gathered
        if key not in self._least_work:
            count, samples = choice.micro_batches(self.global_batch_size)
            (whole,) = stages_of(self.model, (len(self.model.layers),), samples, Recompute())
            cost = self._streamed(choice, whole) if choice.zero >= 2 and not choice.keep_gathered else whole.cost
            self._least_work[key] = count * (cost.forward + cost.backward) / choice.layout.pp
        return self._least_work[key]

    def least_seconds(self, choice: Choice) -> float:
        """Return a cheap bound on `seconds`: a rank awaits its first input, works, and sends its last gradient."""
        count, durations = choice.micro_batches(self.global_batch_size)[0], self._durations(choice)
        filling, draining, least = durations.starts[0], durations.tails[0], 0.0
        for rank, busy in enumerate(durations.busy):
            after = durations.tails[rank] if choice.schedule == "zero-bubble" else max(draining, durations.tails[rank])
            least = max(least, filling + count * busy + after)
            transfer = durations.transfers[rank] if rank < len(durations.transfers) else 0.0
            filling += durations.actions["F"][rank] + transfer
            draining += durations.actions["B"][rank] + transfer
            # A slow link carries the micro-batches one after another.
            least = max(least, filling + (count - 1) * transfer + draining)
        return self._crowded(least, durations, count)

    def seconds(self, choice: Choice) -> float:
        pp, count = choice.layout.pp, choice.micro_batches(self.global_batch_size)[0]
        durations, lengths = self._durations(choice), self._lengths(choice)
        if pp == 1:
            seconds = durations.starts[0] + count * durations.busy[0] + durations.tails[0]
        else:
            times = [self._simulate(choice, durations, length).seconds for length in lengths]
            seconds = times[-1] + (count - lengths[-1]) * max((times[-1] - times[0]) / pp, *durations.busy)
        return self._crowded(seconds, durations, count)

    def effort(self, choice: Choice) -> int:
        """Return about how many actions `seconds` simulates."""
        return 2 * sum(self._lengths(choice)) * choice.layout.num_stages * (choice.layout.pp > 1)

    def _lengths(self, choice: Choice) -> tuple[int, ...]:
        """Return the numbers of micro-batches to simulate: all, or two that are a round of the pipeline apart."""
        layout, count = choice.layout, choice.micro_batches(self.global_batch_size)[0]
        short = max(2 * layout.pp, 16 // layout.pp * layout.pp) + count % layout.pp
        whole = 2 * count * layout.num_stages <= _MOST_ACTIONS or count <= 2 * short
        return (count,) if whole else (short, short + layout.pp)

    def timeline(self, choice: Choice) -> Timeline:
        return self._simulate(choice, self._durations(choice), choice.micro_batches(self.global_batch_size)[0])

    def _stages_at(self, choice: Choice, samples: float) -> list[StageCost]:
        key = (choice.layout.layer_split, samples, choice.recompute)
        if key not in self._stages:
            self._stages[key] = stages_of(self.model, *key)
        return self._stages[key]

    def _links_to_next(self, pp: int) -> list[Link]:
        return [self.machine.stage_link(rank, (rank + 1) % pp, self.devices // pp, self.devices) for rank in range(pp)]

    def _simulate(self, choice: Choice, durations: _Durations, count: int) -> Timeline:
        schedule = _schedule(choice.schedule, choice.layout.pp, choice.layout.virtual, count)
        spans = simulate(schedule, durations.actions, durations.transfers, durations.starts)
        ends = [rank[-1][1] for rank in spans]
        if durations.tied:
            ends[0] = ends[-1] = max(ends[0], ends[-1]) + durations.tied
        return Timeline(schedule, spans, durations.starts, max(end + tail for end, tail in zip(ends, durations.tails)))

    def _crowded(self, seconds: float, durations: _Durations, count: int) -> float:
        """With more threads than cores, a rank that waits lends its core to the others."""
        crowding = self.machine.crowding(self.devices)
        work = (count * sum(durations.busy) + sum(durations.starts) + sum(durations.tails)) / len(durations.busy)
        return seconds + (crowding - 1) * work

    def _durations(self, choice: Choice) -> _Durations:
        pp = choice.layout.pp
        stages = self._stages_at(choice, choice.micro_batches(self.global_batch_size)[1])
        costs, nothing = [stage.cost for stage in stages], [0.0] * len(stages)
        if choice.zero >= 2 and not choice.keep_gathered:
            streamed = {stage: self._streamed(choice, stage) for stage in set(stages)}
            costs = [streamed[stage] for stage in stages]
        actions = {"F": [c.forward for c in costs], "B": [c.backward for c in costs], "R": nothing, "W": nothing}
        if choice.schedule == "zero-bubble":
            actions |= {"B": [c.backward - c.weights for c in costs], "W": [c.weights for c in costs]}
        elif choice.schedule == "varuna":
            actions |= {"F": [c.recompute for c in costs[:-1]] + actions["F"][-1:], "R": [*actions["F"][:-1], 0.0]}
        totals = [sum(kinds) for kinds in zip(*actions.values())]

        links = self._links(pp)
        transfers = [links[stage % pp].send(cost.output) for stage, cost in enumerate(costs[:-1])]
        tied = (
            links[-1].all_reduce(self.model.gradient_bytes * self.model.tied_trainable, 2)
            if self.model.tied_trainable
            else 0.0
        )
        known: dict[tuple[StageCost, ...], tuple[float, float]] = {}
        for own in (ranks := [tuple(stages[rank::pp]) for rank in range(pp)]):
            if own not in known:
                known[own] = self._around_step(choice, own)
        starts, tails = map(list, zip(*(known[own] for own in ranks)))
        if self.model.muon:
            starts = [start + muon_seconds(self.model, choice, self.machine, rank) for rank, start in enumerate(starts)]
        busy = [sum(totals[rank::pp]) for rank in range(pp)]
        return _Durations(actions, transfers, busy, starts, tails, tied * (pp > 1))

    def _streamed(self, choice: Choice, stage: StageCost) -> PassCost:
        """Return a stage's cost with the gathers and the reduction that each micro-batch takes at stages 2 and 3."""
        cost, gather, reduce = stage.cost, 0.0, 0.0
        for elements, _, shards, stride in _by_copies(
            choice, Elements(stage.parameters, stage.trainable), stage.routed
        ):
            link = self._link(shards, stride)
            gather += link.all_gather(self.model.layer_bytes * elements.parameters, shards) if choice.zero == 3 else 0.0
            reduce += link.reduce_scatter(self.model.gradient_bytes * elements.trainable, shards)
        link = self._link(choice.shards, choice.layout.tp)

        def beside(compute: float, traffic: float) -> float:
            if self.machine.on_cpu and link is self.machine.within:
                return compute + traffic
            # The first section's traffic has nothing to hide behind.
            return max(compute + traffic * stage.largest_section / max(stage.parameters, 1), traffic)

        forward, recompute = beside(cost.forward, gather), beside(cost.recompute, gather)
        return cost._replace(forward=forward, recompute=recompute, backward=beside(cost.backward, gather + reduce))

    def _around_step(self, choice: Choice, own: tuple[StageCost, ...]) -> tuple[float, float]:
        """Return a rank's time for its update, and for the sum and the norm of its gradients."""
        whole, routed = Elements(*rank_elements(self.model, own, choice.layout.pp)), routed_elements(own)
        key = choice.layout.pp, choice.zero, choice.shard_size, choice.keep_gathered, choice.optimizer_offload
        if (key, whole, routed) not in self._of_state:
            self._of_state[key, whole, routed] = self._state_seconds(choice, whole, routed)
        update, gather, reduce, rest, overlaps = self._of_state[key, whole, routed]
        if overlaps:
            # All but the bucket at the model's start overlaps with the last backward, or the first forward, pass.
            exposed = min(1.0, max(stage.largest for stage in own) / max(whole.trainable, 1))
            reduce = max(reduce * exposed, reduce - sum(stage.cost.backward for stage in own))
            gather = max(gather * exposed, gather - sum(stage.cost.forward for stage in own))
        return update + gather, reduce + rest

    def _state_seconds(self, choice: Choice, whole: Elements, routed: Elements) -> _StateSeconds:
        model, copies, each = self.model, choice.layout.copies, self.model.update_seconds
        if choice.optimizer_offload:
            each = max(each, model.optimizer_bytes / HOST_BANDWIDTH)
        link, once = self._link(copies, model.tp), choice.zero == 1 or choice.keep_gathered
        update = reduce = gather = 0.0
        rest = link.all_reduce(0, copies) + self._link(self.devices, 1).all_reduce(0, self.devices)
        for (_, trainable), copies, shards, stride in _by_copies(choice, whole, routed):
            gradients = model.gradient_bytes * trainable
            update, rest = update + trainable * each / shards, rest + trainable * model.norm_seconds / copies
            if shards == 1:
                reduce += self._link(copies, stride).all_reduce(gradients, copies)
                continue
            within = self._link(shards, stride)
            reduce += within.reduce_scatter(gradients, shards) if once else 0.0
            gather += within.all_gather(model.weight_bytes * trainable, shards) if once or choice.zero == 2 else 0.0
            rest += self._link(copies // shards, stride * shards).all_reduce(gradients / shards, copies // shards)
        return _StateSeconds(update, gather, reduce, rest, not self.machine.on_cpu or link is not self.machine.within)
