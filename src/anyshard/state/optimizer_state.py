"""Where master weights and the optimizer's state live, and how an update gets at them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.comm.peers import Wait
from anyshard.layout.specs import AVERAGE, TensorSpec, state_name
from anyshard.state.buckets import ALIGNMENT, Bucket, overlap
from anyshard.state.param import Held
from anyshard.state.pinned import CopyLane, host_copies

OFFLOAD_PIECE = 1 << 24
"""Elements of offloaded state that come to the device at once. Three such pieces are there at a time."""
Needed = Literal["master", "state", "both"]


class Treatment(NamedTuple):
    """How the optimizer treats a logical tensor."""

    kinds: tuple[str, ...]
    """Of its state."""
    muon: bool = False
    lr_mult: float = 1.0
    wd_mult: float | None = None
    """None leaves it to the tensor's role."""
    weight_decay: float | None = None
    """In place of the schedule's."""
    missed_steps: int = 0
    """The run's updates during which it was frozen. They do not count in Adam's bias correction."""


class Updated(NamedTuple):
    """A run of the elements that a rank updates, all treated alike. Its tensors are flat."""

    bucket: Bucket
    treatment: Treatment
    elements: range
    """Counted as in `Bucket.updated`."""
    master: Tensor
    gradients: Tensor
    weights: Tensor | None
    """The 16-bit weights that `master` stands behind; None if it is the weights."""
    state: dict[str, Tensor]

    def round_weights(self) -> None:
        if self.weights is not None:
            self.weights.copy_(self.master)

    def part(self, start: int, stop: int) -> "Updated":
        return self.mapped(lambda tensor: tensor[start:stop])._replace(elements=self.elements[start:stop])

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Updated":
        return self._replace(
            master=change(self.master),
            gradients=change(self.gradients),
            weights=None if self.weights is None else change(self.weights),
            state={kind: change(values) for kind, values in self.state.items()},
        )

    def tensors(self) -> list[Tensor]:
        return [t for t in (self.master, self.gradients, self.weights, *self.state.values()) if t is not None]


class OptimizerState:
    """Iterating gives, on the device, all that the rank updates element by element, to be changed in place.

    Offloaded state is updated on the device, by the same kernels: one piece arrives and another leaves meanwhile.
    """

    def __init__(self, buckets: Sequence[Bucket], device: torch.device, offloaded: bool) -> None:
        self.buckets, self._device, self._offloaded = buckets, device, offloaded
        self._in, self._out = CopyLane(device), CopyLane(device)
        self.runs: list[Updated] = []
        """Where they lie, which may be on the host. A bucket has one, unless its tensors are treated differently."""
        self.averages: list[Updated] = []
        """The same runs with their moving average as the only state, if one is kept."""
        self.unfrozen_at: Mapping[str, int] = {}
        """`Treatment.missed_steps` by name. Set it before `allocate`."""
        mastered = [bucket for bucket in buckets if bucket.has_master]
        for bucket, master in zip(mastered, self._zeros([len(bucket.updated) for bucket in mastered])):
            bucket.master = master

    def allocate(self, treat: Callable[[TensorSpec], Treatment]) -> None:
        """Give each tensor the state that its treatment asks for, all zeros."""

        def treated(spec: TensorSpec) -> Treatment | None:
            return treat(spec)._replace(missed_steps=self.unfrozen_at.get(spec.name, 0)) if spec.trainable else None

        self.runs = [run for bucket in self.buckets for run in _runs(bucket, treated)]
        zeros = iter(self._zeros([len(run.elements) for run in self.runs for _ in run.treatment.kinds]))
        for run in self.runs:
            run.state.update({kind: next(zeros) for kind in run.treatment.kinds})

    def allocate_averages(self) -> None:
        zeros = self._zeros([len(run.elements) for run in self.runs])
        self.averages = [run._replace(state={AVERAGE: values}) for run, values in zip(self.runs, zeros)]

    def settle(self) -> None:
        """Call it before the host reads or writes the state."""
        if self._offloaded:
            self._out.synchronize()

    def boxes(self, counted_only: bool) -> list[Held]:
        """Return the state under its logical names. `counted_only` leaves out all copies."""
        return _state_boxes(self.runs, counted_only)

    def average_boxes(self, counted_only: bool) -> list[Held]:
        return _state_boxes(self.averages, counted_only)

    def with_averages(self) -> Iterator[Updated]:
        """Yield all that the rank updates, with its moving average as its only state."""
        return self._on_device(self.averages, "both")

    def muon_gradients(self) -> list[Held]:
        return [held for run in self.runs if run.treatment.muon for held in run.bucket.cut(run.gradients, run.elements)]

    def of_muon(self, needed: Needed) -> Iterator[Updated]:
        """Yield the elements of Muon's matrices. Only what is `needed` may be touched, beside the gradients."""
        return self._on_device([run for run in self.runs if run.treatment.muon], needed)

    def __iter__(self) -> Iterator[Updated]:
        for run in self._on_device([run for run in self.runs if not run.treatment.muon], "both"):
            yield from _in_whole_rows(run)

    def _on_device(self, runs: Sequence[Updated], needed: Needed) -> Iterator[Updated]:
        if not self._offloaded:
            yield from runs
            return
        pieces = (
            self._fetch(run.part(start, start + OFFLOAD_PIECE), needed)
            for run in runs
            for start in range(0, len(run.elements), OFFLOAD_PIECE)
        )
        left: Wait | None = None
        for current, _ in itertools.pairwise(itertools.chain(pieces, [None])):
            assert current is not None
            piece, copies, arrived = current
            arrived()
            yield piece
            if left:
                left()
            left = self._out.start([(host, on_device) for on_device, host in copies])
        if left:
            left()

    def _fetch(self, piece: Updated, needed: Needed) -> tuple[Updated, list[tuple[Tensor, Tensor]], Wait]:
        copies = []

        def fetched(host: Tensor) -> Tensor:
            copies.append((torch.empty_like(host, device=self._device), host))
            return copies[-1][0]

        if needed != "state" and piece.weights is not None:
            piece = piece._replace(master=fetched(piece.master))
        if needed != "master":
            piece = piece._replace(state={kind: fetched(host) for kind, host in piece.state.items()})
        return piece, copies, self._in.start(copies)

    def _zeros(self, sizes: Iterable[int]) -> list[Tensor]:
        if not self._offloaded or self._device.type == "meta":
            return [torch.zeros(size, device=self._device) for size in sizes]
        shapes = [torch.empty(size, device="meta") for size in sizes]
        return [tensor.zero_() for tensor in host_copies(shapes, pinned=self._device.type == "cuda")]


def _state_boxes(runs: Sequence[Updated], counted_only: bool) -> list[Held]:
    return [
        held._replace(name=state_name(kind, held.name))
        for run in runs
        for kind, values in run.state.items()
        for held in run.bucket.cut(values, run.elements, counted_only)
    ]


def _runs(bucket: Bucket, treat: Callable[[TensorSpec], Treatment | None]) -> Iterator[Updated]:
    """Cut what a rank updates of a bucket wherever the treatment changes, and leave out what has none."""
    treated = ((treat(slot.spec), offset) for slot, offset in bucket.slots())
    starts = [next(alike) for _, alike in itertools.groupby(treated, key=lambda pair: pair[0])]
    stops = [*(offset for _, offset in starts[1:]), bucket.size]
    for (treatment, start), stop in zip(starts, stops):
        if treatment and (span := overlap(range(len(bucket.updated)), range(start, stop), bucket.updated.start)):
            whole = Updated(
                bucket, treatment, bucket.updated, bucket.master, bucket.own_gradients, bucket.own_weights, {}
            )
            yield whole.part(span.start, span.stop)


def _in_whole_rows(run: Updated) -> Iterator[Updated]:
    """Yield a run so that its tensors are multiples of ALIGNMENT long, with the last elements in padded copies.

    Only a run that ends or starts between the slots of one parameter, such as after the queries, needs those.
    """
    extra = len(run.elements) % ALIGNMENT
    if not extra:
        yield run
        return
    body = len(run.elements) - extra
    if body:
        yield run.part(0, body)
    tail = run.part(body, body + extra)
    padded = tail.mapped(lambda tensor: F.pad(tensor, (0, ALIGNMENT - extra)))
    yield padded
    for target, source in zip(tail.tensors(), padded.tensors()):
        target.copy_(source[:extra])
