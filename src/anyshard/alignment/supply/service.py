"""The generator's side of a job with --rollout-ranks: it draws all the time, and answers the trainer in between."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from anyshard.alignment.plan import plan_rl
from anyshard.alignment.supply.letters import WISHES, read_error, write_error
from anyshard.alignment.supply.places import local_queue
from anyshard.alignment.supply.proxy import answer
from anyshard.alignment.supply.queue import LocalQueue, on_all
from anyshard.alignment.supply.samplers import Generators, Syncs
from anyshard.comm.line import LineClosedError
from anyshard.comm.sides import Sides
from anyshard.config.alignment import RlConfig
from anyshard.errors import InputError
from anyshard.run.execution import Hardware
from anyshard.run.kernel_choice import with_kernels
from anyshard.run.origin import candidate_origins
from anyshard.run.plan import RunPlan
from anyshard.training.stopping import Stopper

_IDLE_SECONDS = 0.25
_PAUSE_SECONDS = 0.005
"""The longest that a request waits while only users' code is at work."""


class Service:
    """All ranks of the side make the same calls."""

    def __init__(self, sides: Sides, config: RlConfig, stopper: Stopper, wants_pause: Callable[[], bool]) -> None:
        self._sides, self._ranks, self._stopper = sides, sides.world.host, stopper
        self.config, self.iteration, self.finished = config, 0, False
        """The trainer's, as its last call left them."""
        self._questions = stopper.questions | {"launcher": wants_pause}
        self._resources = contextlib.ExitStack()
        self._flags: dict[str, Any] = {}
        self._queue: LocalQueue | None = None
        self._more_follows = False
        """The trainer is in the middle of starting a collection, and should not wait behind a pass."""

    def serve(self, call: str) -> Any:
        """Work until the trainer's side has ended that call. Return its result, or raise its error."""
        try:
            letter = self._work_until_end_of(call)
        except BaseException as error:
            self.tell_failure(error)
            raise
        if "error" in letter:
            raise read_error(letter["error"])
        if letter["ended"] != call:
            raise InputError(f"rank 0 has closed its trainer without calling `{call}`; make the same calls on all.")
        return letter.get("result")

    def tell_failure(self, error: BaseException) -> None:
        """This rank is leaving. The trainer learns why at its next request, and can still save."""
        with contextlib.suppress(LineClosedError):
            self._send({"number": None, "error": write_error(error, self._sides.job.rank)})

    def close(self) -> None:
        self._queue = None
        self._resources.close()

    def _work_until_end_of(self, call: str) -> dict[str, Any]:
        while True:
            working = None if self._queue is None or self._queue.idle or self._more_follows else self._queue
            if (letter := self._next_letter(0 if working else _IDLE_SECONDS)) is None:
                self._more_follows = False
                if working:
                    working.work_or_wait(_PAUSE_SECONDS)
                continue
            self._sides.catch_up(letter["groups"])
            if state := letter.get("state"):
                self.iteration, self.finished = state["iteration"], state["finished"]
                self._take_flags(state["flags"])
            if "ask" in letter:
                self._reply_to(letter)
            elif "error" in letter or letter["ended"] in (call, "close"):
                return letter

    def _take_flags(self, flags: dict[str, Any]) -> None:
        if flags != self._flags:
            self.config, self._flags = self.config.replace(**flags), flags

    def _next_letter(self, seconds: float) -> dict[str, Any] | None:
        letter: dict[str, Any] | None = self._sides.line.receive(seconds) if self._sides.line else None
        if self._ranks.size > 1 and self._ranks.broadcast(torch.tensor([int(letter is not None)]), 0).item():
            letter = self._ranks.broadcast_json(letter, 0)
        return letter

    def _reply_to(self, letter: Mapping[str, Any]) -> None:
        name, arguments, outcome = letter["ask"], letter["arguments"], dict[str, Any](result=None)
        try:
            if name == "open":
                self._open(*arguments)
            elif name != "sync":
                outcome["result"] = answer(cast(LocalQueue, self._queue), name, arguments)
        except Exception as error:
            if not on_all(self._ranks, error):
                raise
            outcome = {"error": write_error(error, self._sides.job.rank)}
        self._send({"number": letter["number"], "wishes": self._wishes(), **outcome})
        if name == "sync":
            # The reply has brought the trainer's ranks to the same transfer.
            answer(cast(LocalQueue, self._queue), name, arguments)
        self._more_follows = name == "sync" or (name == "reserve" and outcome.get("result") is not None)

    def _wishes(self) -> list[str]:
        own = [bool(self._questions[wish]()) for wish in WISHES]
        self._stopper.requested = False
        votes = self._ranks.all_reduce(torch.tensor(own, dtype=torch.int64)).tolist()
        return [wish for wish, count in zip(WISHES, votes) if count]

    def _send(self, letter: dict[str, Any]) -> None:
        if self._sides.line:
            self._sides.line.send(letter | {"groups": self._sides.groups_made})

    def _open(self, flags: dict[str, Any], start: str | None, hardware: dict[str, Any]) -> None:
        """It comes again if the trainer goes back to an earlier checkpoint."""
        self.close()
        self._take_flags(flags)
        world, config = self._sides.world, self.config
        plan = self._ranks.together(lambda: self._plan(config, start, Hardware(**hardware)))
        plan = with_kernels(plan, world.device, world.host)
        samplers = Generators(plan, config, world, Syncs(None, self._sides.job), self._resources)
        self._queue = local_queue(plan, config, world, samplers, self._resources, self._stopper)

    def _plan(self, config: RlConfig, start: str | None, hardware: Hardware) -> RunPlan:
        for origin in candidate_origins(config, lambda warning: None):
            if (origin.checkpoint and str(origin.checkpoint.path)) == start:
                return plan_rl(config, origin, dataclasses.replace(hardware, must_fit=False))
        raise InputError(
            f"rank 0 starts from {start or 'new weights'}, which rank {self._sides.job.rank} does not find; "
            "put the model, --save and --load on a disk that all hosts share."
        )
