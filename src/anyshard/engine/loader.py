"""Making a rank's micro-batches, one step ahead of the model."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from anyshard.comm.mesh import Mesh
from anyshard.data.microbatch import MicroBatch, collate
from anyshard.data.sample import Samples
from anyshard.layout.deal import deal, even_runs, full_runs


def micro_batches(
    samples: Samples, numbers: Sequence[int], mesh: Mesh, size: int, seed: int = 0, step: int = 0, granule: int = 1
) -> list[MicroBatch]:
    """Return this rank's share of the numbered samples, in micro-batches of at most `size`, on the device.

    granule: a divisor of `size`. That many consecutive samples always share a micro-batch.
    """
    filler, batches = range(0) if mesh.in_step else None, []
    # Under --bitwise, the same samples must share a micro-batch however many replicas there are.
    cut, granule = (full_runs, size) if mesh.bitwise else (partial(even_runs, granule=granule), granule)
    for run in deal(len(numbers), mesh.batch.size, mesh.batch.rank, partial(cut, size=size), granule, filler):
        group = numbers[run.start : run.stop] or numbers[:1]
        batch = collate([samples[number] for number in group], group, seed, step)
        batches.append(replace(batch, filler=not run, first_sample=run.start).to(mesh.device))
    return batches


class Prefetcher:
    def __init__(self, samples: Samples, mesh: Mesh, size: int, seed: int, granule: int = 1) -> None:
        self._load = partial(micro_batches, samples, mesh=mesh, size=size, seed=seed, granule=granule)
        self._thread = ThreadPoolExecutor(1, "anyshard-data")
        self._ahead: tuple[range, int, Future[list[MicroBatch]]] | None = None

    def holds(self, numbers: range, step: int) -> bool:
        return self._ahead is not None and self._ahead[:2] == (numbers, step)

    def failed(self) -> bool:
        """Wait for the next step's micro-batches, and return whether they could not be made."""
        return self._ahead is not None and self._ahead[2].exception() is not None

    def get(self, numbers: range, step: int, then: range | None) -> list[MicroBatch]:
        """Return a step's micro-batches, and start on `then`, the numbers of the next step."""
        ready = self._ahead if self.holds(numbers, step) and not self.failed() else None
        self._ahead = None
        batches = (ready[2] if ready else self._start(numbers, step)).result()
        if then:
            self._ahead = then, step + 1, self._start(then, step + 1)
        return batches

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _start(self, numbers: range, step: int) -> Future[list[MicroBatch]]:
        return self._thread.submit(self._load, numbers, step=step)
