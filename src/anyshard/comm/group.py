"""A group of ranks and the collectives on it. A group of one needs no torch.distributed at all."""

import contextlib
import dataclasses
import json
import os
import secrets
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from anyshard import errors
from anyshard.comm.board import SLOT_BYTES, Board, map_board, unlink_board
from anyshard.layout.boxes import share

T = TypeVar("T")
Wait = Callable[[], object]
"""Completes an operation that was started."""
_LARGEST_DIRECT_GROUP = 16
_SMALL_BYTES = 1 << 16
_PIECE_BYTES = 1 << 24
"""The allocator reuses blocks of this size. A larger one comes fresh from the kernel, which costs more than the sum."""
_SHARED = "anyshard_on_all_ranks"
_SECONDS_TO_SHARE = 30
# PyTorch 2.13 warns at the names that earlier versions have for these.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def _done() -> None:
    pass


@dataclass(frozen=True)
class Group:
    """Operations work in place, and `start_*` return the function that completes them.

    On gloo, sums are built from direct sends, which move bytes over twice as fast as its collectives. They add in
    rank order, so copies of a tensor stay identical wherever they lie in a buffer.
    """

    ranks: tuple[int, ...] = (0,)
    """The members' ranks in the default process group."""
    rank: int = 0
    """This process's index in `ranks`."""
    handle: dist.ProcessGroup | None = None
    backend: str = "gloo"
    board: Board | None = None
    """See `with_board`."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]

    @property
    def _direct(self) -> bool:
        return self.backend == "gloo" and self.size <= _LARGEST_DIRECT_GROUP

    def with_board(self) -> "Group":
        """Return this gloo group with its collectives going through shared memory, if all its ranks share a host.

        Each of them must then be completed before the next is started. All ranks call this together.
        """
        if not 1 < self.size <= _LARGEST_DIRECT_GROUP:
            return self
        name = f"anyshard-{secrets.token_hex(8)}"
        try:
            board = map_board(name, self.size, create=True) if self.rank == 0 else None
            first_name = self.broadcast_json(name, 0)
            board = board or map_board(first_name, self.size, create=False)
            return dataclasses.replace(self, board=board) if all(self.gather_json(board is not None)) else self
        finally:
            unlink_board(name)

    def spans(self, length: int) -> list[range]:
        return [share(length, self.size, index) for index in range(self.size)]

    def start_send(self, tensor: Tensor, peer: int) -> Wait:
        return self.start_exchange([(tensor, peer)], [], batched=False)

    def start_receive(self, tensor: Tensor, peer: int) -> Wait:
        return self.start_exchange([], [(tensor, peer)], batched=False)

    def start_exchange(
        self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]], batched: bool = True
    ) -> Wait:
        """Start sending and receiving contiguous tensors, each with a peer. Between two ranks, order pairs them."""
        # gloo sends host memory only, which still lets several ranks share one GPU.
        staged = self.backend == "gloo"
        inbound = [(torch.empty_like(t, device="cpu") if staged and not t.is_cpu else t, t, p) for t, p in receives]
        operations: list[tuple[Any, Tensor, int]] = [(dist.irecv, buffer, peer) for buffer, _, peer in inbound]
        operations += [(dist.isend, tensor.cpu() if staged else tensor, peer) for tensor, peer in sends]
        operations = [(call, tensor, self.ranks[peer]) for call, tensor, peer in operations if tensor.numel()]
        if batched and operations and self.backend == "nccl":
            # Unbatched, two ranks that both receive first would wait for each other.
            works = dist.batch_isend_irecv([dist.P2POp(*operation, self.handle) for operation in operations])
        else:
            works = [call(tensor, peer, self.handle) for call, tensor, peer in operations]

        def wait() -> None:
            with record_function("anyshard.communication"):
                while works:
                    works.pop().wait()
            operations.clear()
            for buffer, tensor, _ in inbound:
                if buffer is not tensor:
                    tensor.copy_(buffer)

        return wait

    def all_reduce(self, tensor: Tensor) -> Tensor:
        in_parts = self.board is not None and tensor.nbytes > SLOT_BYTES
        for part in tensor.view(-1).split(SLOT_BYTES // tensor.itemsize) if in_parts else [tensor]:
            self.start_all_reduce(part)()
        return tensor

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        if self.size == 1:
            return _done
        if self._fits_board(tensor):
            return self._start_on_board(tensor, slice(None), lambda slots: self._add_up(tensor, slots))
        if not self._direct:
            return dist.all_reduce(tensor, group=self.handle, async_op=True).wait
        if self.size == 2 or tensor.nbytes <= _SMALL_BYTES:
            return self._start_sum(tensor, [tensor] * self.size)
        flat = tensor.view(-1)
        scattered = self.start_reduce_scatter(flat)

        def wait() -> None:
            scattered()
            self.start_all_gather(flat)()

        return wait

    def start_reduce_scatter(self, tensor: Tensor) -> Wait:
        """Leave in each rank's span of dimension 0 (see `spans`) the sum over all ranks."""
        if self.size == 1:
            return _done
        parts = self._parts(tensor)
        if self._fits_board(tensor):
            own = parts[self.rank]
            return self._start_on_board(
                tensor, slice(None), lambda slots: self._add_up(own, [self._parts(slot)[self.rank] for slot in slots])
            )
        if self.backend == "nccl" and len(tensor) % self.size == 0:
            return _reduce_scatter(parts[self.rank], tensor, group=self.handle, async_op=True).wait
        if self.backend == "nccl":
            padded, own = self._padded(parts, range(self.size)), parts[self.rank]
            work = _reduce_scatter(padded[self.rank], padded.flatten(0, 1), group=self.handle, async_op=True)
            return lambda: (work.wait(), own.copy_(padded[self.rank, : len(own)]))
        return self._start_sum(parts[self.rank], parts)

    def start_all_gather(self, tensor: Tensor) -> Wait:
        """Fill the other ranks' spans of dimension 0 from their owners."""
        if self.size == 1:
            return _done
        parts = self._parts(tensor)
        if self._fits_board(tensor):
            span = self.spans(len(tensor))[self.rank]
            return self._start_on_board(
                tensor,
                slice(span.start, span.stop),
                lambda slots: [parts[p].copy_(self._parts(slots[p])[p]) for p in self._peers],
            )
        if self.backend == "nccl" and len(tensor) % self.size == 0:
            return _all_gather(tensor, parts[self.rank], group=self.handle, async_op=True).wait
        if self.backend == "nccl":
            padded = self._padded(parts, [self.rank])
            work = _all_gather(padded.flatten(0, 1), padded[self.rank], group=self.handle, async_op=True)
            return lambda: (work.wait(), [parts[p].copy_(padded[p, : len(parts[p])]) for p in self._peers])
        return self.start_exchange([(parts[self.rank], p) for p in self._peers], [(parts[p], p) for p in self._peers])

    def stack(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`: [...] as [size, ...]."""
        stacked = tensor.new_empty((self.size, *tensor.shape))
        stacked[self.rank] = tensor
        self.start_all_gather(stacked)()
        return stacked

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, self.ranks[source], self.handle)
        return tensor

    def gather_json(self, value: Any, to: int | None = None) -> list[Any]:
        """Return every rank's JSON value, on all ranks or only on `to`. For a gloo group."""
        if self.size == 1:
            return [value]
        encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(encoded)
        self.all_reduce(lengths)
        if to not in (None, self.rank):
            self.start_send(encoded, to or 0)()
            return []
        buffers = [torch.empty(length, dtype=torch.uint8) for length in lengths.tolist()]
        buffers[self.rank] = encoded
        sends = [(encoded, peer) for peer in self._peers if to is None]
        self.start_exchange(sends, [(buffers[peer], peer) for peer in self._peers])()
        return [json.loads(buffer.numpy().tobytes()) for buffer in buffers]

    def broadcast_json(self, value: Any, source: int) -> Any:
        """Return the JSON value of rank `source`. For a gloo group."""
        encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        length = int(self.broadcast(torch.tensor([len(encoded)]), source))
        buffer = encoded if self.rank == source else torch.empty(length, dtype=torch.uint8)
        return json.loads(self.broadcast(buffer, source).numpy().tobytes())

    def together(self, action: Callable[[], T], users_code: bool = False) -> T:
        """Run `action` on every rank. If it raises an AnyshardError on any, all raise the first one.

        With `users_code`, so does any other error; a rank that has such an error of its own raises that one.
        """
        caught = (Exception, SystemExit) if users_code else (errors.AnyshardError,)
        try:
            result = action()
        except caught as error:
            if self.size == 1 or is_shared(error):
                raise
            if isinstance(error, errors.AnyshardError):
                raise self._first_failure([type(error).__name__, str(error)]) or error from None
            self._share_soon(error)
            raise
        if failure := self._first_failure(None):
            raise failure
        return result

    def _first_failure(self, own: list[str] | None) -> Exception | None:
        if not self.all_reduce(torch.tensor([own is not None], dtype=torch.int64)).any():
            return None
        kind, message = next(filter(None, self.gather_json(own)))
        error = getattr(errors, kind, errors.AnyshardError)(message)
        vars(error)[_SHARED] = True
        return error

    def _share_soon(self, error: BaseException) -> None:
        """The others may be stuck in a collective of the user's own, which this rank will now never reach."""
        message = f"rank {self.ranks[self.rank]} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"

        def tell() -> None:
            with contextlib.suppress(RuntimeError):
                vars(error)[_SHARED] = bool(self._first_failure([errors.TrainingError.__name__, message]))

        thread = threading.Thread(target=tell, name="anyshard-failure", daemon=True)
        thread.start()
        thread.join(_SECONDS_TO_SHARE)

    def on_first(self, action: Callable[[], object]) -> None:
        """Run `action` on rank 0 while the others wait for its outcome."""
        self.together(action if self.rank == 0 else _done)

    def _parts(self, tensor: Tensor) -> list[Tensor]:
        return [tensor[span.start : span.stop] for span in self.spans(len(tensor))]

    def _padded(self, parts: Sequence[Tensor], filled: Sequence[int]) -> Tensor:
        """-> [size, longest part, ...]. NCCL's collectives take equal parts only, and are faster than sends."""
        padded = parts[0].new_zeros((self.size, max(map(len, parts)), *parts[0].shape[1:]))
        for index in filled:
            padded[index, : len(parts[index])] = parts[index]
        return padded

    def _start_sum(self, own: Tensor, outgoing: Sequence[Tensor]) -> Wait:
        step = _PIECE_BYTES // own.element_size()
        pieces = [
            [piece if peer == self.rank else torch.empty_like(piece) for peer in range(self.size)]
            for piece in own.view(-1).split(step)
        ]
        sends = [(piece, peer) for peer in self._peers for piece in outgoing[peer].view(-1).split(step)]
        exchanged = self.start_exchange(sends, [(terms[peer], peer) for terms in pieces for peer in self._peers])

        def wait() -> None:
            exchanged()
            for terms in pieces:
                self._add_up(terms[self.rank], terms)

        return wait

    def _add_up(self, own: Tensor, terms: Sequence[Tensor]) -> None:
        """Add the other ranks' terms to this rank's, with the rounding of a sum in rank order."""
        earlier = terms[0] if self.rank < 2 else terms[0] + terms[1]
        for term in terms[2 : self.rank]:
            earlier.add_(term)
        for term in [earlier] * bool(self.rank) + list(terms[self.rank + 1 :]):
            own.add_(term)

    def _fits_board(self, tensor: Tensor) -> bool:
        return self.board is not None and tensor.is_cpu and 0 < tensor.nbytes <= SLOT_BYTES

    def _start_on_board(self, tensor: Tensor, shown: slice, read: Callable[[list[Tensor]], object]) -> Wait:
        own = torch.atleast_1d(tensor)[shown]
        return self.start_on_board(tensor, lambda slot: torch.atleast_1d(slot)[shown].copy_(own), read)

    def start_on_board(
        self, like: Tensor, write: Callable[[Tensor], object], read: Callable[[list[Tensor]], object]
    ) -> Wait:
        """Let `write` fill this rank's slot, shaped as `like`. Once all ranks have, `read` gets everyone's."""
        assert self.board is not None
        slots, signals = self.board.next_slots(like), torch.zeros(self.size, 1)
        write(slots[self.rank])
        peers = self._peers
        signalled = self.start_exchange([(signals[self.rank], p) for p in peers], [(signals[p], p) for p in peers])
        return lambda: (signalled(), read(slots))


def is_shared(error: BaseException) -> bool:
    """Whether `Group.together` has raised an error on every rank, so that they can still act together."""
    return bool(vars(error).get(_SHARED))


def can_destroy_handles(backend: str) -> bool:
    """Destroying an NCCL group waits for its other ranks, so a rank that is failing alone would never tell why."""
    # All ranks learn of a damaged checkpoint together, and then go on with an earlier one.
    failing = not isinstance(sys.exception(), errors.DamagedCheckpointError | None)
    return dist.is_initialized() and not (failing and backend == "nccl")


def new_handle(ranks: Sequence[int] | None, timeout: timedelta, backend: str) -> dist.ProcessGroup:
    """Make a process group, as every rank of the default group must together."""
    if backend != "gloo":
        return dist.new_group(ranks, timeout, backend)
    # With a default group that is bound to a GPU, those outside this group would split its NCCL communicator, and
    # wait for ever for the members to do the same.
    default = dist.group.WORLD
    assert default is not None
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        return _new_gloo_handle(ranks, timeout)
    finally:
        default.bound_device_id = bound


def _new_gloo_handle(ranks: Sequence[int] | None, timeout: timedelta) -> dist.ProcessGroup:
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return dist.new_group(ranks, timeout, "gloo")
    # gloo's socket thread spins on a lock that the caller holds. If waking lets it take the caller's core, each
    # message costs a scheduler tick. It inherits this policy, under which it waits its turn.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        return dist.new_group(ranks, timeout, "gloo")
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
