"""A session on all ranks of a generator: the replicas share its requests out, and every rank gets every completion."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.errors import InputError, TrainingError
from anyshard.inference.requests import Completion, Request, Sampling, final_length
from anyshard.inference.routing import routing_shape
from anyshard.inference.rows import Row

_PASSES_PER_ADVANCE = {"cpu": 8, "cuda": 32}
"""A count and not a time, so that the batches, and with them the rounding, repeat from run to run."""


class Replica(Protocol):
    """Decodes one replica's rows. Its ranks all make the same calls."""

    def add(self, row: Row) -> None: ...

    def remove(self, row: Row) -> None:
        """Take out a row that `run` has not returned."""

    def room(self) -> int:
        """Return the bytes that this rank's cache may take."""

    def run(self, room: int, passes: float) -> list[Row]:
        """Draw for about that many passes, which may be infinity, and return the rows that have finished.

        room: the least of all ranks.
        """

    def release(self) -> None:
        """Free the cache. Unfinished rows go on at the next `run`."""


class ReplicatedSession:
    """A `Session`. The ranks meet in `advance`, and in no other call."""

    def __init__(
        self,
        replica: Callable[[], Replica],
        mesh: Mesh,
        architecture: Architecture,
        sampling: Sampling,
        prepare: Callable[[Sequence[Row]], object],
    ) -> None:
        """prepare: all ranks call it before each round of passes, with their replica's new rows.

        replica: makes this rank's, after the first such call.
        """
        self._make_replica, self._prepare, self._mesh = replica, prepare, mesh
        self._architecture, self._sampling = architecture, sampling
        self._replica: Replica | None = None
        self._tickets, self._closed = 0, False
        self._rows: dict[int, Row] = {}
        """All that are pending. Those of other replicas stay as they were submitted."""
        self._owners: dict[int, int] = {}
        """The replica of each, from the first `advance` after it was submitted."""
        self._homes: dict[int, list[int]] = {}
        """By the hash of what finished rows had fed: the replicas whose caches may still have that."""
        self._calls = hashlib.blake2b(repr(sampling).encode(), digest_size=7)

    @property
    def pending(self) -> int:
        return len(self._rows)

    def submit(self, request: Request) -> int:
        if self._closed:
            raise InputError("this session is closed; open another one for new requests.")
        ticket = self._tickets
        length = final_length(self._architecture, request, self._sampling, ticket + 1)
        self._rows[ticket] = row = Row(ticket, int(request.seed), list(map(int, request.tokens)), length)
        self._tickets += 1
        self._note(row.seed, length, row.tokens)
        return ticket

    def cancel(self, ticket: int) -> None:
        """A request that is no longer pending stays as it is."""
        self._note(ticket)
        row, owner = self._rows.pop(ticket, None), self._owners.pop(ticket, None)
        if row and self._replica and owner == self._mesh.batch.rank:
            self._replica.remove(row)

    def advance(self) -> dict[int, Completion]:
        return self._work(_PASSES_PER_ADVANCE[self._mesh.device.type])

    def finish(self) -> dict[int, Completion]:
        """Return all that is pending. The replicas do not wait for each other on the way."""
        return self._work(math.inf)

    def release(self) -> None:
        self._homes.clear()
        if self._replica:
            self._replica.release()

    def close(self) -> None:
        self.release()
        self._rows, self._owners, self._replica, self._closed = {}, {}, None, True

    def _note(self, *call: object) -> None:
        if self._mesh.host.size > 1:
            self._calls.update(repr(call).encode())

    def _work(self, passes: float) -> dict[int, Completion]:
        self._check_same_calls()
        if not self._rows:
            return {}
        new = self._share_out()
        own = [self._rows[ticket] for ticket, owner in new.items() if owner == self._mesh.batch.rank]
        self._prepare(own)
        self._replica = replica = self._replica or self._make_replica()
        self._owners |= new
        for row in own:
            replica.add(row)
        room = int(self._mesh.host.stack(torch.tensor([replica.room()])).min())
        completions = self._from_all_replicas(replica.run(room, passes))
        if not all(math.isfinite(completion.log_probs[-1]) for completion in completions.values()):
            self.release()
            raise TrainingError("the model's logits are not finite; check its weights, or use a wider precision.")
        return completions

    def _check_same_calls(self) -> None:
        """Ranks that were asked different things would wait for each other for ever."""
        digests = self._mesh.host.stack(torch.tensor([int.from_bytes(self._calls.digest())]))
        if digests.min() != digests.max():
            raise InputError("the ranks of a generator were given different requests; pass the same on all.")

    def _share_out(self) -> dict[int, int]:
        """Return the replica of each new request, in the order of their tokens, in which neighbours share the most.

        One that goes on from a finished one goes where that ran. The others fill the replicas up, one after another.
        """
        new = sorted((row for row in self._rows.values() if row.ticket not in self._owners), key=lambda row: row.tokens)
        homes, replicas = {row.ticket: self._home(row) for row in new}, self._mesh.batch.size
        loads = [0] * replicas
        for owner in (*self._owners.values(), *homes.values()):
            if owner is not None:
                loads[owner] += 1
        shares = [0] * replicas
        for _ in range(list(homes.values()).count(None)):
            shares[min(range(replicas), key=lambda replica: loads[replica] + shares[replica])] += 1
        places = (replica for replica, share in enumerate(shares) for _ in range(share))
        return {ticket: next(places) if home is None else home for ticket, home in homes.items()}

    def _home(self, row: Row) -> int | None:
        for key in reversed(list(_prefix_hashes(row.tokens))) if self._homes else ():
            if self._homes.get(key):
                return self._homes[key].pop()
        return None

    def _from_all_replicas(self, finished: Sequence[Row]) -> dict[int, Completion]:
        mesh, found = self._mesh, []
        if mesh.at.tp == 0 and mesh.at.pp == 0:
            found = [(row.ticket, row.tokens[-len(row.log_probs) :], row.log_probs, row.stopped) for row in finished]
        found = sorted(itertools.chain.from_iterable(mesh.host.gather_json(found)))
        fed = {}
        for ticket, tokens, _, _ in found:
            row, owner = self._rows.pop(ticket), self._owners.pop(ticket)
            sequence = row.tokens if row.finished else row.tokens + tokens
            fed[ticket] = len(sequence) - 1
            if mesh.batch.size > 1:
                *_, key = _prefix_hashes(sequence[:-1])
                self._homes.setdefault(key, []).append(owner)
        routings = self._routings(fed, finished)
        return {
            ticket: Completion(tokens, log_probs, "stop" if stopped else "length", routing=routings.get(ticket))
            for ticket, tokens, log_probs, stopped in found
        }

    def _routings(self, fed: dict[int, int], own: Sequence[Row]) -> dict[int, np.ndarray]:
        """fed: the positions of each finished request, by ticket."""
        shape = routing_shape(self._architecture) if self._sampling.record_routing and fed else None
        if shape is None:
            return {}
        joined = np.zeros((sum(fed.values()), *shape), np.int16)
        routings = dict(zip(fed, np.split(joined, np.cumsum(list(fed.values()))[:-1])))
        for row in own:
            if row.routing is not None:
                routings[row.ticket][:] = row.routing
        # Each byte comes from one rank, so the sum is exact. gloo adds no 16-bit integers.
        self._mesh.host.all_reduce(torch.from_numpy(joined.reshape(-1).view(np.uint8)))
        return routings


def _prefix_hashes(tokens: Sequence[int]) -> Iterator[int]:
    """Python's hash of integers is the same in every process."""
    return itertools.accumulate(tokens, lambda before, token: hash((before, token)), initial=0)
