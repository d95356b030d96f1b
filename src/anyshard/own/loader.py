"""Dealing a user's samples out to replicas and micro-batches."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from anyshard.comm.mesh import Mesh
from anyshard.layout.deal import deal, even_runs, full_runs
from anyshard.own.batches import Batch, Examples

Step = tuple[int, range]
"""How many steps came before, and the numbers of the samples."""


class Loader:
    def __init__(
        self, examples: Examples, mesh: Mesh, size: int, fixed_groups: bool, seed: int = 0, filler: Batch | None = None
    ) -> None:
        """fixed_groups: keep the same samples together under every layout, for a model that mixes them.

        filler: runs in place of a missing or empty micro-batch, where sharding keeps the replicas in step.
        """
        self._filler = filler if mesh.in_step else None
        self._examples, self._size, self._fixed_groups, self._seed = examples, size, fixed_groups, seed
        self._ranks, self._rank, self._device = mesh.batch.size, mesh.batch.rank, mesh.device

    def batches(self, numbers: Sequence[int]) -> list[Batch]:
        return self._ready(self[0, numbers])

    def stream(self, steps: Iterable[Step], workers: int) -> Generator[tuple[Step, list[Batch]], None, None]:
        """Yield each step with its micro-batches. With workers, they are loaded ahead in other processes."""
        steps, asked = iter(steps), []

        def asking() -> Iterator[Step]:
            for step in steps:
                asked.append(step)
                yield step

        source: Any = self
        loader = DataLoader(
            source, None, sampler=asking(), num_workers=workers, collate_fn=list, generator=torch.Generator(),
            multiprocessing_context="fork" if workers else None,
        )  # fmt: skip
        for batches in loader:
            yield asked.pop(0), self._ready(batches)

    def __getitem__(self, step: tuple[int, Sequence[int]]) -> list[Batch]:
        batches = [self._examples.batch(g, self._seed, step[0]) if g else None for g in self._groups(step[1])]
        # A mean over nothing is NaN, and adds nothing to the step.
        kept = (batch if batch and batch.weight else self._filler for batch in batches)
        return [batch for batch in kept if batch]

    def _groups(self, numbers: Sequence[int]) -> list[Sequence[int]]:
        cut, granule = (full_runs, self._size) if self._fixed_groups else (even_runs, 1)
        empty = range(0) if self._filler else None
        runs = deal(len(numbers), self._ranks, self._rank, partial(cut, size=self._size), granule, empty)
        return [numbers[run.start : run.stop] for run in runs]

    def _ready(self, batches: list[Batch]) -> list[Batch]:
        return [batch.to(self._device) for batch in batches]
