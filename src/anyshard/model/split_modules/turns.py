"""Several ranks in one process, for trying a split before any process group exists."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class _Abandoned(BaseException):
    """Another rank has failed."""


class _Table:
    """Only the rank whose turn it is runs, so they may share the random generators and all other state."""

    def __init__(self, size: int) -> None:
        self.size, self.turn, self.changed = size, 0, threading.Condition()
        self.offers: list[Tensor | None] = []
        self.last_round: list[Tensor | None] = []
        self.failure: BaseException | None = None

    def await_turn(self, rank: int) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.turn == rank or self.failure)
        if self.failure:
            raise _Abandoned

    def offer(self, tensor: Tensor | None) -> None:
        """None says that the rank has finished."""
        self.offers.append(tensor)
        if len(self.offers) == self.size:
            self.last_round, self.offers = self.offers, []
            if len(shapes := {None if each is None else tuple(each.shape) for each in self.last_round}) > 1:
                raise ValueError(f"the ranks meet with different tensors: {', '.join(sorted(map(str, shapes)))}")
        with self.changed:
            self.turn = len(self.offers)
            self.changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()


class Seat:
    """A `Team`, as one of its threads sees it."""

    def __init__(self, table: _Table, rank: int) -> None:
        self._table, self.size, self.rank = table, table.size, rank

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], None]:
        tensor.copy_(self.stack(tensor).sum(0))
        return lambda: None

    def stack(self, tensor: Tensor) -> Tensor:
        self._table.offer(tensor.detach().clone())
        self._table.await_turn(self.rank)
        return torch.stack([each for each in self._table.last_round if each is not None])


def in_turns(ranks: int, work: Callable[[Seat], T]) -> list[T]:
    """Return what `work` gives on each rank, or raise the first error of any."""
    table, results = _Table(ranks), dict[int, T]()

    def run(rank: int) -> None:
        try:
            table.await_turn(rank)
            results[rank] = work(Seat(table, rank))
            table.offer(None)
        except BaseException as error:
            table.fail(error)

    threads = [threading.Thread(target=run, args=(rank,), name="anyshard-split", daemon=True) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if table.failure:
        raise table.failure
    return [results[rank] for rank in range(ranks)]
