"""The trainer's side of a job with --rollout-ranks."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection
from typing import Any

from anyshard.alignment.supply.letters import read_error, write_error
from anyshard.alignment.supply.proxy import Proxy, from_first_rank
from anyshard.alignment.supply.samplers import Syncs
from anyshard.comm.line import LineClosedError
from anyshard.comm.sides import Sides
from anyshard.errors import AnyshardError, StoppedError, TrainingError
from anyshard.inference.sync import LiveModel
from anyshard.run.execution import Hardware
from anyshard.run.plan import RunPlan

_LOOK_UP_SECONDS = 0.25
_SECONDS_TO_EXPLAIN = 2.0
"""How much longer than the grace of a stop signal the other side gets, to say what it had to interrupt."""


class RemoteQueue(Proxy):
    """The queue on the generator's ranks. It lives as long as the trainer does."""

    def __init__(
        self, sides: Sides, hear: Callable[[Collection[str]], None], must_stop_at: Callable[[], float]
    ) -> None:
        """hear: gets the other side's reasons to stop. must_stop_at: gives the time when no more waiting is allowed."""
        self._sides, self._hear, self._must_stop_at = sides, hear, must_stop_at
        self._syncs = Syncs(None, sides.job)
        self._asked = 0
        self._lost: str | None = None

    def open(self, plan: RunPlan, hardware: Hardware, source: LiveModel) -> None:
        """Have the other side plan the same run, and make its generator and rewards."""
        stored = plan.origin.checkpoint
        self._syncs = Syncs(source, self._sides.job)
        self._ask("open", plan.config.to_dict(), stored and str(stored.path), dataclasses.asdict(hardware))

    def sync(self, slot: int) -> None:
        self._ask("sync", slot)
        self._syncs.run(slot)

    def while_training(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def moved(self) -> None:
        self._syncs.forget()
        self._ask("moved")

    def tell_end(self, call: str, outcome: dict[str, Any] | BaseException) -> None:
        """Let the other side return from the same call. This involves no other rank of this side."""
        if isinstance(outcome, BaseException):
            outcome = {"error": write_error(outcome, self._sides.job.rank)}
        if self._sides.line:
            with contextlib.suppress(LineClosedError):
                self._sides.line.send({"ended": call, "groups": self._sides.groups_made, **outcome})

    def _ask(self, name: str, *arguments: Any) -> Any:
        ranks = self._sides.world.host
        reply = from_first_rank(ranks, lambda: self._exchange(name, arguments))
        self._sides.catch_up(reply["groups"])
        self._hear(reply["wishes"])
        return reply["result"] if "result" in reply else ranks.together(lambda: _raise(reply["error"]))

    def _exchange(self, name: str, arguments: Any) -> dict[str, Any]:
        line = self._sides.line
        assert line is not None
        if self._lost is None:
            self._asked += 1
            # Its last words may be waiting.
            with contextlib.suppress(LineClosedError):
                line.send(
                    {"ask": name, "number": self._asked, "arguments": arguments, "groups": self._sides.groups_made}
                )
            try:
                return self._reply(name)
            except LineClosedError as error:
                self._lost = f"rank {self._sides.world.size}, the first of --rollout-ranks, is gone: {error}."
        raise TrainingError(self._lost)

    def _reply(self, name: str) -> dict[str, Any]:
        line, timeout = self._sides.line, self._sides.job.timeout.total_seconds()
        assert line is not None
        # After a reward function's own limit, and before the trainer's other ranks give up on this one.
        limit, started = max(0.9 * timeout, timeout - 15), time.monotonic()
        while (now := time.monotonic()) < started + limit:
            reply: dict[str, Any] | None = line.receive(_LOOK_UP_SECONDS)
            if reply and reply["number"] == self._asked:
                return reply
            if reply and reply["number"] is None:
                self._lost = reply["error"][1]
                raise TrainingError(self._lost)
            # Once asked to sync, the other side will wait for this one.
            if name != "sync" and now > max(self._must_stop_at(), started) + _SECONDS_TO_EXPLAIN:
                raise StoppedError("a stop signal has cut the wait for --rollout-ranks short.")
        self._lost = (
            f"the ranks of --rollout-ranks have not answered for {limit:.0f} s. "
            "If they are only slow, raise --distributed-timeout-minutes."
        )
        raise TrainingError(self._lost)


def _raise(written: list[str]) -> None:
    error = read_error(written)
    raise error if isinstance(error, AnyshardError) else TrainingError(str(error))
