"""Some ranks, and the sends between them that the transports build on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from anyshard.layout.boxes import share

Wait = Callable[[], object]
"""Completes an operation that was started."""


@dataclass(frozen=True)
class Peers:
    ranks: tuple[int, ...] = (0,)
    """The members' ranks in the default process group."""
    rank: int = 0
    """This process's index in `ranks`."""
    handle: dist.ProcessGroup | None = None
    backend: str = "gloo"
    ordered: bool = False
    """Whether sums must add in rank order, whichever hosts and links the ranks have."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def others(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]

    def parts(self, tensor: Tensor) -> list[Tensor]:
        """Return each rank's span of dimension 0."""
        return [tensor[span.start : span.stop] for span in self.spans(len(tensor))]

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
