"""Running a replica's rows through its pipeline until all have finished."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.config.architecture import Architecture
from anyshard.inference.batching import DecodeBatch, DecodeStep, Decoding
from anyshard.inference.cache import CachedAttention, KeyValueCache
from anyshard.inference.recurrent import CachedRecurrence, RecurrentCache
from anyshard.inference.requests import Sampling
from anyshard.inference.sampler import draw_key, sample_split
from anyshard.inference.stops import Stops
from anyshard.model.heads import Output
from anyshard.model.stages import TransformerStages

OnToken = Callable[[int, int], object]
"""Gets a request's index and its next token."""


@dataclass
class _InFlight:
    """A batch, and its pass that is under way."""

    decode_batch: DecodeBatch
    cache: KeyValueCache
    states: RecurrentCache
    step: DecodeStep | None = None
    recurrence: CachedRecurrence | None = None
    hidden: Tensor | None = None
    """What one stage hands to the next on the same rank."""
    drawn: Tensor = field(default_factory=lambda: torch.empty(0, 2))
    """[drawing rows, 2]: ids and log-probabilities, once `waits` have been called."""
    waits: list[Wait] = field(default_factory=list)


class Decoder:
    """Lanes take turns, so with as many batches as pipeline ranks each rank has one to work on.

    Only hidden states go forward and drawn tokens back: from those every rank works out the next pass itself.
    """

    def __init__(
        self, model: TransformerStages, mesh: Mesh, sampling: Sampling, stops: Stops, on_token: OnToken | None
    ) -> None:
        self._model, self._mesh, self._sampling, self._stops, self._on_token = model, mesh, sampling, stops, on_token
        self._pipeline = [mesh.layout.rank(mesh.at._replace(pp=pp)) for pp in range(mesh.layout.pp)]

    def run(self, rows: Sequence[Decoding], slots: int, prompt_tokens: int, architecture: Architecture) -> None:
        """Finish the rows, with at most `slots` of them in each batch."""
        waiting, longest, delta = deque(rows), max(row.final_length for row in rows), architecture.delta
        batch = partial(DecodeBatch, waiting, slots, prompt_tokens, architecture.longest_short_sequence, bool(delta))
        flights = [_InFlight(batch(), KeyValueCache(slots, longest), RecurrentCache(slots)) for _ in self._pipeline]
        first_stage, *later_stages = self._model.stages
        while flights:
            passes = []
            for flight in flights:
                self._land(flight)
                flight.step = flight.decode_batch.next_step()
                if flight.step and delta:
                    flight.recurrence = CachedRecurrence(flight.states, flight.step, delta.taps, self._mesh.device)
                if flight.step:
                    passes.append((flight, CachedAttention(flight.cache, flight.step, self._mesh.device)))
                    self._run_stage(first_stage, *passes[-1])
            for stage in later_stages:
                for flight, attention in passes:
                    self._run_stage(stage, flight, attention)
            flights = [flight for flight, _ in passes]

    def _land(self, flight: _InFlight) -> None:
        while flight.waits:
            flight.waits.pop(0)()
        if step := flight.step:
            for slot, (token, log_prob) in zip(step.drawing, flight.drawn.tolist()):
                row = step.rows[slot]
                row.add(int(token), log_prob, self._stops.ids)
                row.finished |= self._stops.end(row.tokens, len(row.log_probs))
                if self._on_token:
                    self._on_token(row.index, int(token))

    def _run_stage(self, number: int, flight: _InFlight, attention: CachedAttention) -> None:
        assert flight.step is not None
        mesh, stage, hidden = self._mesh, self._model.stages[number], flight.hidden
        before, after = (mesh.at.pp - 1) % mesh.layout.pp, (mesh.at.pp + 1) % mesh.layout.pp
        if number and mesh.layout.pp > 1:
            mesh.link(before, 1).start_receive(hidden := stage.empty_input(attention.batch), before)()
        output = stage(hidden, attention.batch, attention, flight.recurrence)
        if isinstance(output, Output):
            flight.drawn = self._draw(output, flight.step)
            flight.waits.append(mesh.host.start_exchange([(flight.drawn, rank) for rank in self._pipeline[:-1]], []))
        elif mesh.layout.pp == 1:
            flight.hidden = output
        else:
            flight.waits.append(mesh.link(mesh.at.pp, 1).start_send(output.contiguous(), after))
            if number + mesh.layout.pp >= mesh.layout.num_stages:
                flight.drawn = torch.empty(len(flight.step.drawing), 2, dtype=torch.float64)
                flight.waits.append(mesh.host.start_receive(flight.drawn, self._pipeline[-1]))

    def _draw(self, output: Output, step: DecodeStep) -> Tensor:
        if not step.drawing:
            return torch.empty(0, 2, dtype=torch.float64)
        keys = [draw_key(step.rows[slot].seed, len(step.rows[slot].log_probs)) for slot in step.drawing]
        slots, draw_keys = torch.tensor([step.drawing, keys], dtype=torch.int32, device=self._mesh.device)
        vocabulary = output.vocabulary
        logits = output.logits(slots)
        return sample_split(logits, vocabulary.size, vocabulary.group, draw_keys, self._sampling).cpu()
