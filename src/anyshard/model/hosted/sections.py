"""A pass through some of a model's sections.

The class's forward method runs from its start, but a block of another stage returns its input at once. At the first
wanted section the hidden state is replaced by the one that was sent, and after the last an exception ends the call.
"""

import contextlib
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anyshard.errors import TrainingError
from anyshard.kernels.interface import AttentionKernel
from anyshard.model.hosted.attention import attend
from anyshard.model.hosted.draws import Form, KeyedDraws
from anyshard.model.hosted.probes.manner import Manner
from anyshard.model.hosted.probes.trace import Trace
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import BEFORE, BlockCall, Pass, Reached, Runner, Site, hidden_of, with_hidden
from anyshard.model.recompute import recomputed
from anyshard.state.param import Unit


@dataclass(frozen=True)
class Sections:
    """What all the passes of one stage have in common."""

    runner: Runner
    trace: Trace
    manner: Manner
    own: range
    attention: AttentionKernel
    outer: Mapping[str, Tensor] = field(default_factory=dict)
    """This rank's weights that are read outside the blocks. They are hollow while earlier sections are passed by."""
    units: Mapping[int, Unit] = field(default_factory=dict)
    again: Container[int] = ()
    """The blocks that are computed again in the backward pass."""
    draws: Mapping[Site, Form] = field(default_factory=dict)
    first_head: Callable[[int], int] = lambda heads: 0


class StagePass(Pass):
    def __init__(
        self,
        sections: Sections,
        rows: Rows | None,
        incoming: Tensor | None,
        training: bool = False,
        adapters: bool = True,
        around_blocks: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        around_recomputing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        """rows: None if the class's own attention runs, on inputs that are no micro-batch."""
        super().__init__()
        self.sections, self.rows, self.training, self.adapters = sections, rows, training, adapters
        self._incoming, self._around_blocks, self._around_recomputing = incoming, around_blocks, around_recomputing
        self._result: Tensor | None = None

    def run(self, inputs: Mapping[str, Any]) -> Tensor:
        """Return the hidden state for the next stage, or what the head reads: [rows, length, h]."""
        sections, skeleton = self.sections, self.sections.runner.skeleton
        if BEFORE in sections.own:
            self._gather()
        else:
            skeleton.put({name: skeleton.hollow[name] for name in sections.outer})
        try:
            with self._draws():
                return sections.runner.run(self, inputs)
        finally:
            skeleton.put(sections.outer)
            self._incoming = self._result = None

    def block(self, call: BlockCall) -> Any:
        trace, section = self.sections.trace, self.section + 1
        if trace.calls[section : section + 1] != (call.layer,):
            raise TrainingError("the model calls its layers in an order that depends on its input; train it as a Task.")
        call = call.with_hidden(self._cross(call.hidden))
        if section not in self.sections.own:
            result = trace.passed_by(section, call.hidden)
        else:
            with self._around_blocks():
                result = self._recomputed(call) if section in self.sections.again else call.run()
            self._result = hidden_of(result)
        return with_hidden(result, self._cross(hidden_of(result))) if section + 1 == len(trace.calls) else result

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
        sections, site = self.sections, self.site("attention")
        assert self.rows is not None
        reach = sections.manner.calls[site].reach
        if reach.longest and self.rows.packing.longest > reach.longest:
            raise TrainingError(f"an example is longer than the model's chunks of {reach.longest}; raise --seq-length.")
        return attend(sections.attention, self.rows, site, reach, (query, key, value), options, sections.first_head)

    def _cross(self, hidden: Tensor) -> Tensor:
        """Go from one section into the next."""
        own, unit = self.sections.own, self.sections.units.get(self.section)
        if unit and unit.begin_backward:
            if hidden.requires_grad and torch.is_grad_enabled():
                # As the section's newest tensor, it is the first that the backward pass reaches.
                hidden = hidden.clone()
                unit.ends_with(hidden)
            elif self._result is not None:
                # A looped model may run its next block without gradients, and read this one's result again later.
                unit.ends_with(self._result)
        self.enter(self.section + 1)
        if self.section == own.stop:
            raise Reached(hidden)
        if self.section == own.start:
            assert self._incoming is not None
            self.sections.runner.skeleton.put(self.sections.outer)
            # A block may write into its input.
            hidden = self._incoming.clone()
        self._gather()
        return hidden

    def _gather(self) -> None:
        if unit := self.sections.units.get(self.section):
            unit.gather()

    def _draws(self) -> contextlib.AbstractContextManager[Any]:
        if self.training and self.sections.draws and self.rows:
            return KeyedDraws(self, self.rows, self.sections.draws, self.sections.own)
        return contextlib.nullcontext()

    def _recomputed(self, call: BlockCall) -> Any:
        section, hidden = self.section, call.hidden
        # Only `recomputed` keeps the hidden state, so that it can be offloaded.
        waiting = [call.with_hidden(hidden.new_empty(0))]
        repeat = waiting[0].with_copied_containers()

        def run(hidden: Tensor) -> Any:
            if waiting:
                return waiting.pop().with_hidden(hidden.clone()).run()
            self.enter(section)
            self._gather()
            with self.sections.runner.within(self), self._around_recomputing(), self._draws():
                return repeat.with_copied_containers().with_hidden(hidden.clone()).run()

        return recomputed(run, hidden)
