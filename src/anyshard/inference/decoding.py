"""Running a replica's rows through its pipeline."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.config.architecture import Architecture
from anyshard.inference.batching import Scheduler, Step
from anyshard.inference.blocks import blocks_for
from anyshard.inference.cache import KeyValueCache
from anyshard.inference.capacity import Budget
from anyshard.inference.graphs import Graphs, Recorder, bucket_for, warn_of_graphs
from anyshard.inference.passes import Inputs, StaticInputs, inputs_of
from anyshard.inference.recurrent import RecurrentCache
from anyshard.inference.requests import Sampling
from anyshard.inference.routing import RoutingRecord
from anyshard.inference.rows import Row
from anyshard.inference.sampler import draw_key, sample_split
from anyshard.inference.stops import Stops
from anyshard.kernels.choice import TRITON
from anyshard.kernels.interface import Kernels
from anyshard.model.heads import Output
from anyshard.model.stages import TransformerStages

OnToken = Callable[[int, int], object]
"""Gets a request's index and its next token."""

_PROMPT_TOKENS_PER_PASS = {"cpu": 1024, "cuda": 8192}
_MOST_REPEATS = 8
"""The tokens that a row draws before the host looks at any. After a stop, the rest of them are wasted."""


class Setup(NamedTuple):
    """What all of a generator's decoders have in common."""

    model: TransformerStages
    architecture: Architecture
    mesh: Mesh
    kernels: Kernels
    budget: Budget
    static: bool
    """Whether plain passes use `StaticInputs`."""
    recorder: Recorder | None
    """Makes graphs of those."""


@dataclass
class _InFlight:
    """A batch, and its pass that is under way."""

    states: RecurrentCache | None
    graphs: Graphs
    by_rows: dict[int, StaticInputs] = field(default_factory=dict)
    sizes: tuple[int, ...] = ()
    """Those of the tensors that the graphs read. When one changes, it has moved."""
    step: Step | None = None
    static: StaticInputs | None = None
    hidden: Tensor | None = None
    """What one stage hands to the next on the same rank."""
    drawn: Tensor = field(default_factory=lambda: torch.empty(0, 0, 2))
    """[repeats, drawing rows, 2]: ids and log-probabilities, once `waits` have been called."""
    waits: list[Wait] = field(default_factory=list)


class Decoder:
    """A session's `Replica`. Batches take turns, so with as many as pipeline ranks each rank has one to work on.

    Only hidden states go forward and drawn tokens back: from those every rank works out the next pass itself.
    """

    def __init__(self, setup: Setup, sampling: Sampling, stops: Stops, on_token: OnToken | None, keeps: bool) -> None:
        """keeps: whether later requests may go on from finished ones."""
        self._setup, self._sampling, self._stops, self._on_token = setup, sampling, stops, on_token
        mesh, a = setup.mesh, setup.architecture
        self._pipeline = [mesh.layout.rank(mesh.at._replace(pp=pp)) for pp in range(mesh.layout.pp)]
        tokens, first = _PROMPT_TOKENS_PER_PASS[mesh.device.type], setup.budget.first_blocks
        self._scheduler = Scheduler(mesh.layout.pp, tokens, first, keeps, bool(a.delta), a.longest_short_sequence)
        self._routing = RoutingRecord(setup.model, a, mesh.layout) if sampling.record_routing and a.experts else None
        self._most_rows = 1
        self.cache, self._flights = KeyValueCache(), self._new_flights()

    @property
    def nbytes(self) -> int:
        """The memory of its keys, values and recurrent states."""
        states = sum(flight.states.nbytes for flight in self._flights if flight.states)
        return self.cache.nbytes + states + len(self._scheduler.snapshots) * self._setup.budget.state_bytes

    @property
    def graph_problem(self) -> str | None:
        return next((flight.graphs.problem for flight in self._flights if flight.graphs.problem), None)

    def add(self, row: Row) -> None:
        self._scheduler.add(row)

    def remove(self, row: Row) -> None:
        self._scheduler.remove(row)

    def room(self) -> int:
        return self._setup.budget.room(self.nbytes)

    def release(self) -> None:
        used = bool(self.cache.slots)
        if problem := self.graph_problem:
            warn_of_graphs(problem)
        self._scheduler.forget()
        self.cache, self._flights = KeyValueCache(), self._new_flights()
        if used and self._setup.mesh.device.type == "cuda":
            # PyTorch would cut the cache's large segments up for others, and keep the graphs' memory apart.
            torch.cuda.empty_cache()

    @torch.inference_mode()
    def run(self, room: int, passes: float) -> list[Row]:
        scheduler, capacity, finished = self._scheduler, self._setup.budget.capacity(room), list[Row]()
        scheduler.fit(capacity)
        self._most_rows = capacity.rows
        repeats = _MOST_REPEATS if self._setup.static and self._setup.mesh.layout.num_stages == 1 else 1
        first_stage, *later_stages = self._setup.model.stages
        while scheduler.unfinished and passes > 0:
            started = []
            for number, flight in enumerate(self._flights):
                finished += self._land(flight)
                flight.step = scheduler.next_step(number, repeats)
                if flight.step:
                    started.append((flight, self._inputs(flight, flight.step)))
                    self._run_stage(first_stage, *started[-1])
            for stage in later_stages:
                for flight, inputs in started:
                    self._run_stage(stage, flight, inputs)
            passes -= max((flight.step.repeats for flight in self._flights if flight.step), default=0)
        return finished + [row for flight in self._flights for row in self._land(flight)]

    def _new_flights(self) -> list[_InFlight]:
        delta, mesh = self._setup.architecture.delta, self._setup.mesh
        return [
            _InFlight(RecurrentCache(delta.taps, mesh.device) if delta else None, Graphs(self._setup.recorder, mesh))
            for _ in self._pipeline
        ]

    def _land(self, flight: _InFlight) -> list[Row]:
        """Give the rows what their pass has drawn, and return those that are finished."""
        while flight.waits:
            flight.waits.pop(0)()
        step, flight.step = flight.step, None
        if step is None:
            return []
        rows = [step.rows[place] for place in step.drawing]
        for drawn in flight.drawn.tolist():
            for row, (token, log_prob) in zip(rows, drawn):
                if not row.finished:
                    row.add(int(token), log_prob, self._stops)
                    if self._on_token:
                        self._on_token(row.ticket, int(token))
        finished = [row for row in rows if row.finished]
        for row in finished:
            if self._routing and self._setup.mesh.at.tp == 0:
                row.routing = self._routing.of(row, self.cache)
            self._scheduler.remove(row)
        return finished

    def _inputs(self, flight: _InFlight, step: Step) -> Inputs:
        kernels, device = self._setup.kernels, self._setup.mesh.device
        rows, flight.static = bucket_for(len(step.rows), self._most_rows), None
        self.cache.grow(self._scheduler.pool.size)
        if flight.states:
            flight.states.prepare(rows, step.moves)
        if not (self._setup.static and step.is_plain):
            kernel = kernels.paged_attention if kernels.names["paged_attention"] == TRITON else None
            return inputs_of(step, self.cache, flight.states, kernel, device)
        blocks = 1 << blocks_for(self._scheduler.longest).bit_length()
        sizes = self.cache.slots, blocks, flight.states.places if flight.states else 0
        if sizes != flight.sizes:
            flight.sizes, flight.by_rows = sizes, {}
            flight.graphs.clear()
        if rows not in flight.by_rows:
            flight.by_rows[rows] = StaticInputs(
                rows, blocks, self.cache, flight.states, kernels.paged_attention, device
            )
        flight.static = flight.by_rows[rows]
        flight.static.load(step)
        return flight.static.inputs

    def _run_stage(self, number: int, flight: _InFlight, inputs: Inputs) -> None:
        assert flight.step is not None
        mesh, hidden = self._setup.mesh, flight.hidden if number else None
        before, after = (mesh.at.pp - 1) % mesh.layout.pp, (mesh.at.pp + 1) % mesh.layout.pp
        if number and mesh.layout.pp > 1:
            hidden = self._setup.model.stages[number].empty_input(inputs.batch)
            mesh.link(before, 1).start_receive(hidden, before)()
        forward = partial(self._forward, number, inputs)
        if flight.static:
            forward = partial(flight.graphs.run, (number, len(inputs.batch.tokens)), forward)
        output = forward() if hidden is None else forward(hidden)
        if isinstance(output, Output):
            flight.drawn = self._draw(output, flight.step, flight.static, forward)
            flight.waits.append(mesh.host.start_exchange([(flight.drawn, rank) for rank in self._pipeline[:-1]], []))
            return
        # The next graph may overwrite what this one has returned.
        output = output.clone(memory_format=torch.contiguous_format) if flight.static else output.contiguous()
        if mesh.layout.pp == 1:
            flight.hidden = output
            return
        flight.waits.append(mesh.link(mesh.at.pp, 1).start_send(output, after))
        if number + mesh.layout.pp >= mesh.layout.num_stages:
            flight.drawn = torch.empty(1, len(flight.step.drawing), 2, dtype=torch.float64)
            flight.waits.append(mesh.host.start_receive(flight.drawn, self._pipeline[-1]))

    def _forward(self, number: int, inputs: Inputs, hidden: Tensor | None = None) -> Tensor | Output:
        with self._routing.recording(number, inputs.attention) if self._routing else contextlib.nullcontext():
            return self._setup.model.stages[number](hidden, *inputs)

    def _draw(self, output: Output, step: Step, static: StaticInputs | None, again: Callable[[], Any]) -> Tensor:
        """Return `_InFlight.drawn`. The step's further passes are launched before the host has seen any token."""
        if not step.drawing:
            return torch.empty(1, 0, 2, dtype=torch.float64)
        rows, vocabulary, drawn = [step.rows[place] for place in step.drawing], output.vocabulary, list[Tensor]()
        keys = [[draw_key(row.seed, len(row.log_probs) + repeat) for row in rows] for repeat in range(step.repeats)]
        numbers = torch.tensor([step.drawing, *keys], dtype=torch.int32)
        places, *own_keys = numbers.to(self._setup.mesh.device, non_blocking=True)
        for repeat, own in enumerate(own_keys):
            if static and repeat:
                static.feed(repeat, drawn[-1][:, 0])
                output = again()
            logits, kernel = output.logits(places), self._setup.kernels.draw
            drawn.append(sample_split(logits, vocabulary.size, vocabulary.group, own, self._sampling, kernel))
        return torch.stack(drawn).cpu()
