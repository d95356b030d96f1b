"""The collections that are open on the ranks that draw, each with the weights that it started with."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from anyshard.alignment.collected import Collected
from anyshard.alignment.collecting import Collection, Collector
from anyshard.alignment.plan import PromptStream
from anyshard.alignment.supply.samplers import Samplers
from anyshard.comm.group import Group, is_shared

VALIDATION = 0
"""The key of a validation's collection. A step's is its number."""
_TURNS_PER_CALL = 32
_PAUSE_SECONDS = 0.05


class Drawn(NamedTuple):
    collected: Collected
    seconds: float
    """From the collection's start to its end."""

    def to_json(self) -> dict[str, Any]:
        return {"collected": self.collected.to_json(), "seconds": self.seconds}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Drawn":
        return cls(Collected.from_json(value["collected"]), float(value["seconds"]))


class RolloutQueue(Protocol):
    """What the trainer's ranks see of the drawing, wherever it is done. They all make the same calls."""

    def reserve(self) -> int | None:
        """Return a slot for new weights. If all are in use, work for a moment and return None."""

    def sync(self, slot: int) -> None: ...

    def begin(self, key: int, slot: int, prompts: str, numbers: Sequence[int], iteration: int) -> None:
        """prompts: the name of their set. iteration: the steps before the one that they are for."""

    def poll(self, key: int) -> Drawn | None:
        """Hand over a finished collection, or raise what it failed with. Else work for a moment and return None."""

    def drop(self, key: int) -> None: ...

    def work_ahead(self) -> bool:
        """Do for a moment what cannot be done while the trainer computes. Return whether there may be more."""

    def while_training(self) -> contextlib.AbstractContextManager[None]: ...

    def moved(self) -> None: ...


@dataclass
class _Open:
    collection: Collection
    slot: int
    started: float
    outcome: Drawn | Exception | None = None


class LocalQueue:
    """On the ranks that draw. A collection's failure waits until it is asked for, so timing does not move it."""

    def __init__(
        self, collector: Collector, samplers: Samplers, prompts: Mapping[str, PromptStream], ranks: Group
    ) -> None:
        self._collector, self._samplers, self._prompts, self._ranks = collector, samplers, prompts, ranks
        self._open: dict[int, _Open] = {}

    @property
    def idle(self) -> bool:
        return not self._unfinished()

    def reserve(self) -> int | None:
        busy = {each.slot for each in self._unfinished() if each.collection.draws_more}
        slot = next((slot for slot in range(self._samplers.slots) if slot not in busy), None)
        if slot is None:
            self.work_or_wait()
        else:
            self._samplers.sampler(slot)
        return slot

    def sync(self, slot: int) -> None:
        self._samplers.sync(slot)

    def begin(self, key: int, slot: int, prompts: str, numbers: Sequence[int], iteration: int) -> None:
        self.drop(key)
        start = self._collector.start_validation if key == VALIDATION else self._collector.start
        collection = start(self._samplers.sampler(slot), self._prompts[prompts], numbers, iteration)
        self._open[key] = _Open(collection, slot, time.perf_counter())

    def poll(self, key: int) -> Drawn | None:
        wanted = self._open[key]
        # A count, since the ranks' clocks would not agree.
        for _ in range(_TURNS_PER_CALL):
            if wanted.outcome is not None or not self.work_or_wait():
                break
        if wanted.outcome is not None:
            del self._open[key]
        if isinstance(wanted.outcome, Exception):
            raise wanted.outcome
        return wanted.outcome

    def drop(self, key: int) -> None:
        if dropped := self._open.pop(key, None):
            dropped.collection.close()

    def work_ahead(self) -> bool:
        """Only users' code can go on beside a trainer on the same devices, so that is given all the work there is."""
        return self._samplers.on_devices and all(self.work() for _ in range(_TURNS_PER_CALL))

    @contextlib.contextmanager
    def while_training(self) -> Iterator[None]:
        for each in self._unfinished():
            each.collection.release()
        yield

    def moved(self) -> None:
        self._samplers.moved()

    def work(self, scores: bool = True) -> bool:
        """Advance the most urgent collection that has anything to do. Return False if all wait for users' code."""
        return any(self._advance(each, scores) for each in self._unfinished())

    def work_or_wait(self, seconds: float = _PAUSE_SECONDS, scores: bool = True) -> bool:
        if not (worked := self.work(scores)):
            self._collector.wait(seconds)
        return worked

    def _unfinished(self) -> list[_Open]:
        return [self._open[key] for key in sorted(self._open) if self._open[key].outcome is None]

    def _advance(self, each: _Open, scores: bool) -> bool:
        try:
            worked = each.collection.advance(scores)
        except Exception as error:
            if not on_all(self._ranks, error):
                raise
            each.outcome = error
            each.collection.close()
            return True
        if each.collection.done:
            each.outcome = Drawn(each.collection.result(), time.perf_counter() - each.started)
        return worked or each.collection.done


def on_all(ranks: Group, error: BaseException) -> bool:
    """Whether all the ranks have this error, so that they can go on together."""
    return ranks.size == 1 or is_shared(error)
