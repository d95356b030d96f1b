"""Rank 0 alone runs the harness, with its data sets and its metrics. The other ranks follow its requests."""

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from anyshard.comm.group import Group
from anyshard.errors import AnyshardError, TrainingError
from anyshard.inference.requests import Completion, Request, Sampling, Score

T = TypeVar("T")
Work = Callable[[str, list[Any], dict[str, Any]], list[Any]]
"""What all ranks do with a round: its kind, its requests and their settings."""
_HEARTBEAT_SECONDS = 2.0
_REQUESTS_PER_RANK = 512
"""In a round. Between rounds a run may stop."""


def work_of(generator: Any, before_round: Callable[[], object]) -> Work:
    def work(kind: str, requests: list[Any], settings: dict[str, Any]) -> list[Any]:
        before_round()
        if kind == "score":
            return list(generator.score(requests))
        return list(generator.generate([Request(*request) for request in requests], Sampling(**settings)))

    return work


class Leader:
    """Stands for a generator on rank 0."""

    def __init__(self, ranks: Group, work: Work) -> None:
        self._ranks, self._work, self._speaking = ranks, work, threading.Lock()
        self.in_step = True
        """False once this rank has left a round that the others may still be in."""

    def score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Score]:
        return self._in_rounds("score", pairs, {})

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        plain = [(list(request.tokens), request.seed, request.max_new_tokens) for request in requests]
        return self._in_rounds("generate", plain, dataclasses.asdict(sampling))

    def _in_rounds(self, kind: str, requests: Sequence[Any], settings: dict[str, Any]) -> list[Any]:
        order = sorted(range(len(requests)), key=lambda index: requests[index][0])
        results: dict[int, Any] = {}
        size = _REQUESTS_PER_RANK * self._ranks.size
        for part in (order[start : start + size] for start in range(0, len(order), size)):
            with self._speaking:
                message = self._ranks.broadcast_json([kind, [requests[index] for index in part], settings], 0)
                try:
                    results.update(zip(part, self._work(*message)))
                except Exception as error:
                    self.in_step = isinstance(error, AnyshardError) or self._ranks.size == 1
                    raise
        return [results[index] for index in range(len(requests))]

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """A download or a metric may take longer than ranks wait for each other, so they get signs of life."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                with self._speaking, contextlib.suppress(RuntimeError):
                    if self.in_step:
                        self._ranks.broadcast_json([], 0)

        thread = threading.Thread(target=beat, name="anyshard-harness", daemon=True)
        thread.start()
        try:
            yield
        except (KeyboardInterrupt, GeneratorExit):
            self.in_step = False
            raise
        finally:
            done.set()
            thread.join()
            if self.in_step:
                self._ranks.broadcast_json(None, 0)


def lead(ranks: Group, action: Callable[[Leader], T], work: Work = lambda *_: []) -> T:
    """Call `action` on rank 0, and return its result, a JSON value, on all. Its failure is an AnyshardError on all."""

    def first() -> T:
        leader = Leader(ranks, work)
        try:
            with leader.leading():
                return action(leader)
        except (Exception, SystemExit) as error:
            if not leader.in_step:
                raise
            if isinstance(error, AnyshardError):
                # A new one, since the others have dropped theirs and wait to hear how it ended.
                raise type(error)(str(error)) from None
            raise TrainingError(f"lm-evaluation-harness failed:\n{traceback.format_exc().rstrip()}") from None

    def follow() -> None:
        while (message := ranks.broadcast_json(None, 0)) is not None:
            # The generator raises these on all ranks, and rank 0 decides what follows.
            with contextlib.suppress(AnyshardError):
                if message:
                    work(*message)

    result: T = ranks.broadcast_json(ranks.together(follow if ranks.rank else first), 0)
    return result
