"""Keeping what blocks save for the backward pass in host memory.

A block's tensors leave while the next block runs, and return while that one's backward pass runs. So the device holds
those of two blocks, and the last block of a stage never leaves.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.comm.peers import Wait
from anyshard.state.pinned import CopyLane, host_copies


class ActivationOffload:
    def __init__(self, device: torch.device, weights: Sequence[Tensor]) -> None:
        self._weights, self._out, self._back = weights, CopyLane(device), CopyLane(device)

    def begin(self) -> Callable[[], AbstractContextManager[None]]:
        """Return, for one forward pass, a context to run each of its blocks in."""
        weights, blocks = {weight.untyped_storage() for weight in self._weights}, list[_Block]()

        @contextlib.contextmanager
        def block() -> Iterator[None]:
            earlier = blocks.pop() if blocks else None
            blocks.append(own := _Block(weights, earlier, self._back))
            left = earlier.leave(self._out) if earlier else None
            with torch.autograd.graph.saved_tensors_hooks(own.pack, own.unpack):
                yield
            if left:
                left()

        return block


@dataclass(eq=False)
class _Memory:
    """A whole storage, so that all the views of it travel once."""

    values: Tensor
    """[bytes], on the host or the device."""


@dataclass(eq=False)
class _Saved:
    tensor: Tensor
    """Once it has left, a `meta` tensor that keeps its shape and place."""
    memory: _Memory | None = None


class _Block:
    def __init__(self, weights: set[torch.UntypedStorage], earlier: "_Block | None", back: CopyLane) -> None:
        self._weights, self._earlier, self._back = weights, earlier, back
        self._saved: list[_Saved] | None = []
        self._away: list[tuple[_Memory, torch.device]] = []
        self._arrival: Wait | None = None

    def pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor.detach())
        if self._saved is not None and tensor.untyped_storage() not in self._weights:
            self._saved.append(saved)
        return saved

    def leave(self, out: CopyLane) -> Wait:
        # One that is empty now is filled by selective recomputation.
        leaving = [saved for saved in self._saved or [] if saved.tensor.untyped_storage().nbytes()]
        storages = {saved.tensor.untyped_storage(): saved.tensor for saved in leaving}
        sources = [tensor.new_empty(0, dtype=torch.uint8).set_(storage) for storage, tensor in storages.items()]
        targets = host_copies(sources, pinned=any(source.is_cuda for source in sources))
        memories = {storage: _Memory(target) for storage, target in zip(storages, targets)}
        self._away += [(memories[storage], tensor.device) for storage, tensor in storages.items()]
        for saved in leaving:
            saved.memory = memories[storage := saved.tensor.untyped_storage()]
            saved.tensor = _view(torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta"), saved.tensor)
        self._saved = None
        return out.start(list(zip(targets, sources)))

    def unpack(self, saved: _Saved) -> Tensor:
        self._saved = None
        self._start_return()
        if self._earlier:
            self._earlier._start_return()
        if self._arrival:
            self._arrival()
        self._arrival = None
        return _view(saved.memory.values, saved.tensor) if saved.memory else saved.tensor

    def _start_return(self) -> None:
        copies = []
        while self._away:
            memory, device = self._away.pop()
            copies.append((torch.empty_like(memory.values, device=device), memory.values))
            memory.values = copies[-1][0]
        if copies:
            self._arrival = self._back.start(copies)


def _view(memory: Tensor, like: Tensor) -> Tensor:
    """memory: [bytes]"""
    return memory.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())
