"""ZeRO stages 2 and 3, at which a unit's whole gradients, and its whole weights, exist only while it runs.

Every gather and reduction follows from the order of the units alone. So the ranks that share the state make the same
calls in the same order, as long as they run the same number of micro-batches.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.config.parallel import ParallelConfig
from anyshard.state.buckets import Bucket, BucketKind, kind_of
from anyshard.state.gradients import reduce_over_tp
from anyshard.state.param import Param, Unit, WeightGradients

_STREAMED_ROLES = ("matrix", "embedding", "table")
"""Norms, biases and adapters are too small to be worth a collective for each use."""


class StreamedBucket(Bucket):
    def __init__(self, params: Sequence[Param], kind: BucketKind, dtype: torch.dtype, mesh: Mesh) -> None:
        self._mesh, self.shards_weights = mesh, kind.sharing(mesh).zero == 3
        self._open: Tensor | None = None
        self._arrival: Wait | None = None
        self.reduced = False
        """Whether `own_sums` holds anything of this step."""
        super().__init__(params, kind, dtype, mesh)

    def _hold_weights(self) -> tuple[range, Tensor]:
        if not self.shards_weights:
            return super()._hold_weights()
        self.weights.untyped_storage().resize_(0)
        return self.updated, self.weights.new_zeros(len(self.updated))

    def _hold_gradients(self) -> Tensor:
        for param in self.params:
            param.open_buffer = self._open_gradients
        return torch.zeros(len(self.updated), dtype=self._sum_type, device=self._device)

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def start_gather(self) -> None:
        """The parameters, and the tensors that autograd has saved, are views of this storage and return with it."""
        self.weights.untyped_storage().resize_(self.weights.nbytes)
        self.weights[self.updated.start : self.updated.stop] = self.held_weights
        self._arrival = self.sharing.gathers.start_all_gather(self.weights)

    def await_weights(self) -> None:
        if self._arrival:
            self._arrival()
        self._arrival = None

    def release_weights(self) -> None:
        self.await_weights()
        self.weights.untyped_storage().resize_(0)
        for param in self.params:
            param.quantized = None

    def start_reduce(self) -> Wait:
        """Add the gradients so far to their owners' `own_sums`. Later ones go to a new buffer."""
        reduce_over_tp(self.params, self._mesh)
        whole, self._open = self._open, None
        assert whole is not None
        for param in self.params:
            param.buffer, param.written = None, False
        scattered = self.sharing.shards.start_reduce_scatter(whole)

        def wait() -> None:
            scattered()
            own = whole[self.updated.start : self.updated.stop]
            (self.own_sums.add_ if self.reduced else self.own_sums.copy_)(own)
            self.reduced = True

        return wait

    def _open_gradients(self) -> None:
        self._open = (torch.zeros if self._mesh.bitwise else torch.empty)(
            self.size, dtype=self._sum_type, device=self._device
        )
        for (param, view), offset, end in zip(self.views(self._open), self.offsets, [*self.offsets[1:], self.size]):
            param.buffer = view
            if offset + view.numel() < end:
                self._open[offset + view.numel() : end] = 0


def streamed_buckets(units: Sequence[Unit], dtype: torch.dtype, mesh: Mesh, trainable: bool) -> list[StreamedBucket]:
    """Return a bucket for each kind of large parameter in each unit. A tied one has its own."""
    groups: dict[tuple[object, BucketKind], list[Param]] = {}
    seen: set[Param] = set()
    for unit in units:
        for param in unit.params:
            kind = kind_of(param, trainable)
            zero = kind.sharing(mesh).zero
            sharded = zero == 3 or (zero == 2 and kind.trainable)
            if sharded and param not in seen and param.slots[0].spec.role in _STREAMED_ROLES:
                groups.setdefault((param if kind.tied_ranks else unit, kind), []).append(param)
            seen.add(param)
    return [StreamedBucket(params, kind, dtype, mesh) for (_, kind), params in groups.items()]


class Streamer:
    """Keeps the weights of the unit in use and of the next one, and one unit's gradients on their way."""

    def __init__(
        self, units: Sequence[Unit], buckets: Sequence[StreamedBucket], queue: WeightGradients, config: ParallelConfig
    ) -> None:
        bucket_of = {param: bucket for bucket in buckets for param in bucket.params}
        self._units, self._buckets, self._queue, self._config = units, buckets, queue, config
        self._keep = bool(config.keep_gathered)
        """Hold what is gathered, and reduce nothing, until the step's last use."""
        self._of_unit = [list(dict.fromkeys(bucket_of[p] for p in unit.params if p in bucket_of)) for unit in units]
        self._gathered: list[StreamedBucket] = []
        self._in_flight: list[Wait] = []
        self._passes_left = [0] * len(units)
        self._in_backward: int | None = None

    def begin_step(self, micro_batches: int) -> None:
        self._passes_left = [micro_batches] * len(self._units)
        for bucket in self._buckets:
            bucket.reduced = False

    def use(self, unit: int) -> None:
        if self._in_backward is not None:
            # A recomputation, after which the backward pass goes on.
            self._gather([unit], self._needed_after(self._in_backward))
        elif unit + 1 < len(self._units):
            following = unit + 1
            while self._units[following].training_only and not torch.is_grad_enabled():
                following += 1
            self._gather([unit], [following])
        else:
            # Memory is about to peak, and the last backward pass's final sum has had a forward pass to end in.
            self._await_sums()
            self._gather([unit], self._needed_after(unit) if torch.is_grad_enabled() else [])

    def begin_backward(self, unit: int) -> None:
        """Autograd runs later nodes first, so the unit that it was in is done."""
        self.end_backward()
        self._in_backward = unit
        self._gather([unit] if self._units[unit].read_in_backward else [], self._needed_after(unit))

    def end_backward(self) -> None:
        if (unit := self._in_backward) is None:
            return
        self._in_backward = None
        self._passes_left[unit] -= 1
        if not (self._keep and self._passes_left[unit]):
            # It takes its turn behind the unit's weight gradients, which a schedule may have put off.
            self._queue.submit(partial(self._reduce, self._of_unit[unit]), beside_communication=True)
            self._queue.run()

    def finish_step(self) -> None:
        self._reduce([bucket for bucket in self._buckets if bucket.is_open])
        self._await_sums()
        for bucket in self._buckets:
            if not bucket.reduced:
                bucket.own_sums.zero_()

    def release(self) -> None:
        self._in_backward = None
        while self._gathered:
            self._gathered.pop().release_weights()

    def _needed_after(self, unit: int) -> list[int]:
        return [unit - 1] if unit and self._units[unit - 1].read_in_backward else []

    @torch.no_grad()
    def _gather(self, now: list[int], soon: list[int]) -> None:
        units = now + soon if self._config.overlap_param_gather else now
        wanted = [bucket for unit in units for bucket in self._of_unit[unit] if bucket.shards_weights]
        if not self._keep:
            for bucket in [bucket for bucket in self._gathered if bucket not in wanted]:
                self._gathered.remove(bucket)
                bucket.release_weights()
        for bucket in wanted:
            if bucket not in self._gathered:
                self._gathered.append(bucket)
                bucket.start_gather()
        for unit in now:
            for bucket in self._of_unit[unit]:
                bucket.await_weights()

    def _reduce(self, buckets: Sequence[StreamedBucket]) -> None:
        self._await_sums()
        self._in_flight = [bucket.start_reduce() for bucket in buckets if bucket.kind.trainable]
        if not self._config.overlap_grad_reduce:
            self._await_sums()

    def _await_sums(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0)()
