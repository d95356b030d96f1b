"""Requests that join and leave a running batch."""

from typing import Protocol

from anyshard.comm.group import Group
from anyshard.inference.requests import Completion, Request, Sampling


class Session(Protocol):
    """All ranks of its generator make the same calls in the same order, and all get every completion."""

    @property
    def pending(self) -> int:
        """The requests that have neither been returned nor cancelled."""

    def submit(self, request: Request) -> int:
        """Return the request's ticket. Tickets count from 0."""

    def advance(self) -> dict[int, Completion]:
        """Work for a moment, and return what has finished, by ticket."""

    def cancel(self, ticket: int) -> None: ...

    def release(self) -> None:
        """Give the cache's memory back. Pending requests go on at the next `advance`, which computes it again."""

    def close(self) -> None: ...


class Sampler(Protocol):
    """Something that draws tokens from one set of weights: a `Generator`, or a server."""

    @property
    def ranks(self) -> Group:
        """The hosts that call it together."""

    def session(self, sampling: Sampling) -> Session: ...
