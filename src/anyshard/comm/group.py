"""A group of ranks and the collectives on it. A group of one needs no torch.distributed at all."""

import contextlib
import dataclasses
import json
import secrets
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard import errors
from anyshard.comm.peers import Peers, Wait
from anyshard.comm.transports import gloo, nccl
from anyshard.comm.transports.shared_memory import SLOT_BYTES, SharedMemory, map_shared, unlink_shared

T = TypeVar("T")
_SHARED = "anyshard_on_all_ranks"
_SECONDS_TO_SHARE = 30


def _done() -> None:
    pass


@dataclass(frozen=True)
class Group(Peers):
    """Operations work in place, and `start_*` return the function that completes them."""

    shared_memory: SharedMemory | None = None

    def with_shared_memory(self) -> "Group":
        """Return this gloo group with its collectives going through shared memory, if all its ranks share a host.

        Each of them must then be completed before the next is started. All ranks call this together.
        """
        if not 1 < self.size <= gloo.LARGEST_DIRECT_GROUP:
            return self
        name = f"anyshard-{secrets.token_hex(8)}"
        try:
            memory = map_shared(name, self.size, create=True) if self.rank == 0 else None
            first_name = self.broadcast_json(name, 0)
            memory = memory or map_shared(first_name, self.size, create=False)
            everywhere = all(self.gather_json(memory is not None))
            return dataclasses.replace(self, shared_memory=memory) if everywhere else self
        finally:
            unlink_shared(name)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        in_parts = self.shared_memory is not None and tensor.nbytes > SLOT_BYTES
        for part in tensor.view(-1).split(SLOT_BYTES // tensor.itemsize) if in_parts else [tensor]:
            self.start_all_reduce(part)()
        return tensor

    def start_all_reduce(self, tensor: Tensor) -> Wait:
        return self._transport(tensor).start_all_reduce(self, tensor) if self.size > 1 else _done

    def start_reduce_scatter(self, tensor: Tensor) -> Wait:
        """Leave in each rank's span of dimension 0 (see `spans`) the sum over all ranks."""
        return self._transport(tensor).start_reduce_scatter(self, tensor) if self.size > 1 else _done

    def start_all_gather(self, tensor: Tensor) -> Wait:
        """Fill the other ranks' spans of dimension 0 from their owners."""
        return self._transport(tensor).start_all_gather(self, tensor) if self.size > 1 else _done

    def start_all_to_all(self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]) -> Wait:
        """Send each rank its run of dimension 0, and fill its run of `incoming`. The lists have the runs' lengths."""
        transport = nccl if self.backend == "nccl" else gloo
        # An alias, so that autograd does not see a view of its tensors being written to.
        return transport.start_all_to_all(self, outgoing.detach(), sent, incoming.detach(), received)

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
        sends = [(encoded, peer) for peer in self.others if to is None]
        self.start_exchange(sends, [(buffers[peer], peer) for peer in self.others])()
        return [json.loads(buffer.numpy().tobytes()) for buffer in buffers]

    def deal_json(self, values: Sequence[Any]) -> list[Any]:
        """Send a JSON value to each of the first ranks, which return what all have sent them. For a gloo group."""
        encoded = [torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8) for value in values]
        lengths = torch.zeros(len(values), self.size, dtype=torch.int64)
        lengths[:, self.rank] = torch.tensor([len(each) for each in encoded])
        self.all_reduce(lengths)
        own = lengths[self.rank].tolist() if self.rank < len(values) else []
        buffers = [encoded[at] if at == self.rank else torch.empty(n, dtype=torch.uint8) for at, n in enumerate(own)]
        sends, receives = ([(t, at) for at, t in enumerate(side) if at != self.rank] for side in (encoded, buffers))
        self.start_exchange(sends, receives)()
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

    def _transport(self, tensor: Tensor) -> Any:
        if self.shared_memory and tensor.is_cpu and 0 < tensor.nbytes <= SLOT_BYTES:
            return self.shared_memory
        return nccl if self.backend == "nccl" and not self.ordered else gloo


def is_shared(error: BaseException) -> bool:
    """Whether `Group.together` has raised an error on every rank, so that they can still act together."""
    return bool(vars(error).get(_SHARED))
