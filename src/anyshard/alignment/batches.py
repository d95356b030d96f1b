"""Dealing completions out to a model's replicas and micro-batches. A prompt's tokens are computed once per row."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.alignment.rollouts import Rollouts
from anyshard.comm.mesh import Mesh
from anyshard.data.microbatch import MicroBatch
from anyshard.inference.trees import TREE_TOKENS, Episode, Tree, collate_trees, fill_batches, grow_trees
from anyshard.layout.deal import deal


@dataclass(frozen=True)
class EpisodeBatch(MicroBatch):
    """The scored tokens are those of some consecutive episodes' completions, in order."""

    episodes: range = range(0)
    rollouts: Rollouts | None = None
    """Those of `episodes`."""
    places: Tensor | None = None
    """[scored]: where each lies in the flattened [n, T] of `rollouts`."""
    count: float = 0.0
    learned_tokens: float = 0.0
    """The scored tokens that are not masked."""

    def padded(self, values: Tensor) -> Tensor:
        """[scored] -> [n, T]"""
        assert self.rollouts is not None and self.places is not None
        shape = self.rollouts.mask.shape
        return values.new_zeros(shape.numel()).index_copy(0, self.places, values).view(shape) * self.rollouts.mask


@dataclass(frozen=True)
class Dealer:
    most_tokens: int
    """In a micro-batch, unless one episode or group alone has more."""
    most_episodes: int | None = None
    """In place of `most_tokens`."""
    group: int = 1
    """This many consecutive episodes always share a micro-batch."""
    longest_short: tuple[int, ...] = ()
    """Each model's `Architecture.longest_short_sequence`. A row has no episodes on both sides of one."""
    branches: bool = True
    """Whether episodes may share their prompt's tokens. Recurrent layers and routers' counts need a row for each."""

    def batches(self, episodes: Sequence[Episode], numbers: range, mesh: Mesh) -> list[EpisodeBatch]:
        """Return this replica's share of the numbered episodes, on the device."""

        def cut(own: range) -> list[list[Tree]]:
            return list(self._micro_batches(episodes, numbers[own.start : own.stop], mesh.layout.pp))

        filler = cut(range(self.group))[0] if mesh.in_step else None
        dealt = deal(len(numbers), mesh.batch.size, mesh.batch.rank, cut, self.group, filler)
        return [
            dataclasses.replace(
                _collate(trees, mesh.device),
                filler=trees is filler,
                first_sample=trees[0].episodes.start - numbers.start,
            )
            for trees in dealt
        ]

    def _micro_batches(self, episodes: Sequence[Episode], own: range, pp: int) -> Iterator[list[Tree]]:
        if self.most_episodes:
            size = max(1, self.most_episodes // self.group) * self.group
            yield from (
                self._trees(episodes, own[start : start + size], TREE_TOKENS) for start in range(0, len(own), size)
            )
            return
        limit = min(self.most_tokens, TREE_TOKENS)
        if self.group > 1:
            units = [self._trees(episodes, own[at : at + self.group], limit) for at in range(0, len(own), self.group)]
        else:
            units = [[tree] for tree in self._trees(episodes, own, limit)]
        yield from fill_batches(units, self.most_tokens, pp)

    def _trees(self, episodes: Sequence[Episode], numbers: range, limit: int) -> list[Tree]:
        return grow_trees(episodes, numbers, limit, self.longest_short, self.branches)


def _collate(trees: Sequence[Tree], device: torch.device) -> EpisodeBatch:
    batch = collate_trees(trees).to(device)
    fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return EpisodeBatch(**fields, episodes=range(trees[0].episodes.start, trees[-1].episodes.stop))
