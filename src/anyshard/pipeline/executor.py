"""The one executor, which runs a rank's list of actions."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.profiler import record_function

from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.pipeline.schedules import Action, sends_in_flight
from anyshard.state.param import WeightGradients

Key = tuple[int, int]
"""A stage and a micro-batch."""


class Stage(Protocol):
    """Any module that maps one tensor to another. The first stage gets None, and reads the batch."""

    def __call__(self, hidden: Tensor | None, batch: Any, /) -> Any: ...

    def empty_input(self, batch: Any, /) -> Tensor: ...

    def empty_output(self, batch: Any, /) -> Tensor: ...


class _Link:
    """One direction of a rank's traffic: `step` is 1 for activations and -1 for gradients."""

    def __init__(self, mesh: Mesh, step: int, expected: list[Key], empty: Callable[[Key], Tensor], early: bool) -> None:
        self._mesh, self._step, self._expected, self._empty, self._early = mesh, step, deque(expected), empty, early
        self._local: dict[Key, Tensor] = {}
        self._posted: deque[tuple[Tensor, Wait]] = deque()
        self.sending: dict[Key, Wait] = {}
        if early:
            self.post()

    def send(self, key: Key, tensor: Tensor, bounded: bool) -> None:
        layout, rank = self._mesh.layout, self._mesh.at.pp
        if layout.pp == 1:
            self._local[key[0] + self._step, key[1]] = tensor
            return
        link = self._mesh.link(rank, self._step)
        self.sending[key] = link.start_send(tensor.contiguous(), (rank + self._step) % layout.pp)
        if bounded and len(self.sending) > sends_in_flight(layout.pp, layout.virtual):
            self.confirm(next(iter(self.sending)))

    def confirm(self, key: Key) -> None:
        if wait := self.sending.pop(key, None):
            with record_function("anyshard.bubble"):
                wait()

    def receive(self, key: Key) -> Tensor:
        if self._mesh.layout.pp == 1:
            return self._local.pop(key)
        if not self._posted:
            self.post()
        tensor, wait = self._posted.popleft()
        with record_function("anyshard.bubble"):
            wait()
        if self._early:
            self.post()
        return tensor

    def post(self) -> None:
        if self._expected and self._mesh.layout.pp > 1:
            tensor, sender = (
                self._empty(self._expected.popleft()),
                (self._mesh.at.pp - self._step) % self._mesh.layout.pp,
            )
            self._posted.append((tensor, self._mesh.link(sender, self._step).start_receive(tensor, sender)))


class Executor:
    """Runs one list of actions over one list of micro-batches.

    `finish` gets the last stage's output and the micro-batch, and returns the scalar to backpropagate, if any.
    A receive is posted as soon as the last has arrived (`receive_early`), where `posts` says (see `receives_before`),
    or else when it is needed. The stages before `first_trained` have no backward pass. In place of a gradient they get
    one element, so that the transfers keep the order that the schedule was proved with.
    """

    def __init__(
        self,
        mesh: Mesh,
        stages: Mapping[int, Stage],
        weight_gradients: WeightGradients,
        actions: Sequence[Action],
        batches: Sequence[Any],
        finish: Callable[[Any, Any], Tensor | None],
        receive_early: bool = True,
        posts: Sequence[Sequence[int]] = (),
        after_backward: Callable[[], None] = lambda: None,
        first_trained: int = 0,
    ) -> None:
        self._stages, self._queue, self._actions, self._batches = stages, weight_gradients, actions, batches
        self._finish, self._last, self._posts = finish, mesh.layout.num_stages - 1, posts
        self._after_backward, self._first_trained, self._device = after_backward, first_trained, mesh.device
        self._kinds = {action.kind for action in actions}
        self._inputs: dict[Key, Tensor | None] = {}
        self._outputs: dict[Key, Tensor | None] = {}
        self._owed: dict[Key, WeightGradients] = {}
        forwards = [(stage, index) for kind, stage, index in actions if kind == "F" and stage > 0]
        backwards = [(stage, index) for kind, stage, index in actions if kind == "B" and stage < self._last]
        self._onward = _Link(mesh, 1, forwards, lambda key: stages[key[0]].empty_input(batches[key[1]]), receive_early)
        self._back = _Link(mesh, -1, backwards, self._empty_gradient, receive_early)

    def run(self) -> None:
        handlers = {"F": self._forward, "R": self._recompute, "B": self._backward, "W": self._weights}
        for (kind, stage, index), steps in zip(self._actions, chain(self._posts, repeat(()))):
            for step in steps:
                (self._onward if step > 0 else self._back).post()
            with record_function(f"anyshard.compute.{kind}"):
                handlers[kind]((stage, index))
        for link in (self._onward, self._back):
            for key in list(link.sending):
                link.confirm(key)

    def _empty_gradient(self, key: Key) -> Tensor:
        if key[0] < self._first_trained:
            return torch.zeros(1, device=self._device)
        return self._stages[key[0]].empty_output(self._batches[key[1]])

    def _forward(self, key: Key) -> None:
        stage, batch, training = key[0], self._batches[key[1]], "B" in self._kinds
        hidden = (
            self._onward.receive(key).requires_grad_(training and stage > self._first_trained) if stage > 0 else None
        )
        with torch.set_grad_enabled(training and "R" not in self._kinds):
            output = self._stages[stage](hidden, batch)
            if stage == self._last:
                output = self._finish(output, batch)
        if stage < self._last:
            self._onward.send(key, output.detach(), bounded=not training)
        if training:
            self._inputs[key], self._outputs[key] = hidden, None if "R" in self._kinds else output

    def _recompute(self, key: Key) -> None:
        if key[0] < self._first_trained:
            return
        with torch.enable_grad():
            self._outputs[key] = self._stages[key[0]](self._inputs[key], self._batches[key[1]])

    def _backward(self, key: Key) -> None:
        hidden, output = self._inputs.pop(key), self._outputs.pop(key)
        gradient = self._back.receive(key) if key[0] < self._last else None
        self._onward.confirm(key)
        self._queue.deferring = "W" in self._kinds
        try:
            if output is not None and output.requires_grad:
                output.backward(gradient)
            if 0 < key[0] <= self._first_trained:
                self._back.send(key, torch.zeros(1, device=self._device), bounded=True)
            elif hidden is not None:
                self._back.send(key, torch.zeros_like(hidden) if hidden.grad is None else hidden.grad, bounded=True)
            self._after_backward()
        finally:
            self._queue.deferring = False
        if "W" in self._kinds:
            self._owed[key] = self._queue.take()
        self._queue.run()

    def _weights(self, key: Key) -> None:
        self._owed.pop(key).run()
