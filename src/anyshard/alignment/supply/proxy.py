"""The queue as the trainer's ranks see it when they do not all draw: the first of them asks, and tells the others."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anyshard.alignment.supply.queue import Drawn, LocalQueue
from anyshard.alignment.supply.samplers import Samplers
from anyshard.comm.group import Group

_PAUSE_SECONDS = 0.005


def answer(queue: LocalQueue, name: str, arguments: Sequence[Any]) -> Any:
    """Call one of the queue's methods, and return its result as JSON."""
    result = getattr(queue, name)(*arguments)
    return result.to_json() if isinstance(result, Drawn) else result


class Proxy:
    """The calls of a `RolloutQueue` that are only passed on."""

    def reserve(self) -> int | None:
        slot: int | None = self._ask("reserve")
        return slot

    def begin(self, key: int, slot: int, prompts: str, numbers: Sequence[int], iteration: int) -> None:
        self._ask("begin", key, slot, prompts, list(numbers), iteration)

    def poll(self, key: int) -> Drawn | None:
        drawn = self._ask("poll", key)
        return None if drawn is None else Drawn.from_json(drawn)

    def drop(self, key: int) -> None:
        self._ask("drop", key)

    def work_ahead(self) -> bool:
        return False

    def _ask(self, name: str, *arguments: Any) -> Any:
        raise NotImplementedError


class FirstRankQueue(Proxy):
    """For samplers that take no device of the job, such as a server. A thread keeps them busy during the training."""

    def __init__(self, own: LocalQueue | None, samplers: Samplers, ranks: Group) -> None:
        """own: the first rank's queue; None on the others."""
        self._own, self._samplers, self._ranks = own, samplers, ranks

    def sync(self, slot: int) -> None:
        self._samplers.sync(slot)

    def moved(self) -> None:
        self._samplers.moved()

    @contextlib.contextmanager
    def while_training(self) -> Iterator[None]:
        own, trained = self._own, threading.Event()

        def draw() -> None:
            # Rewards wait for the main thread, where answer checkers can set their alarms.
            while own and not (trained.is_set() or own.idle):
                own.work_or_wait(_PAUSE_SECONDS, scores=False)

        thread = threading.Thread(target=draw, name="anyshard-rollouts", daemon=True)
        thread.start()
        try:
            yield
        finally:
            trained.set()
            thread.join()

    def _ask(self, name: str, *arguments: Any) -> Any:
        return from_first_rank(self._ranks, lambda: self._own and answer(self._own, name, arguments))


def from_first_rank(ranks: Group, action: Callable[[], Any]) -> Any:
    """Return, on all ranks, the JSON value that `action` gives on the first; or raise its error on all."""
    value = ranks.together(lambda: None if ranks.rank else action(), users_code=True)
    return ranks.broadcast_json(value, 0) if ranks.size > 1 else value
