"""Dealing completions out to a model's replicas and micro-batches. A prompt's tokens are computed once per row."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anyshard.alignment.rollouts import Rollouts
from anyshard.comm.mesh import Mesh
from anyshard.data.microbatch import VISIBLE_UNTIL, MicroBatch, collate
from anyshard.data.sample import Row, Sample
from anyshard.layout.deal import deal

# Attention scores a tree's hidden branches too, which costs little beside the layers up to about this length.
_TREE_TOKENS = 512


class Episode(NamedTuple):
    prompt: Sequence[int]
    completion: Sequence[int]


@dataclass(frozen=True)
class EpisodeBatch(MicroBatch):
    """The scored tokens are those of some consecutive episodes' completions, in order."""

    episodes: range = range(0)
    rollouts: Rollouts | None = None
    """Those of `episodes`."""
    places: Tensor | None = None
    """[scored]: where each lies in the flattened [n, T] of `rollouts`."""
    count: float = 0.0

    def padded(self, values: Tensor) -> Tensor:
        """[scored] -> [n, T]"""
        assert self.rollouts is not None and self.places is not None
        shape = self.rollouts.mask.shape
        return values.new_zeros(shape.numel()).index_copy(0, self.places, values).view(shape)


class _Tree:
    """One row. An episode branches off where its prompt leaves the one before, and at its last token at latest."""

    def __init__(self, first: int) -> None:
        self.episodes = range(first, first)
        self.tokens: list[int] = []
        self._labels: list[int] = []
        self._positions: list[int] = []
        self._until: list[int] = []
        self._path: list[int] = []
        """The places in the row of the last prompt's tokens, but for its final one."""

    def shared(self, episode: Episode) -> int:
        pairs = zip(self._path, episode.prompt[:-1])
        return sum(1 for _ in itertools.takewhile(lambda pair: self.tokens[pair[0]] == pair[1], pairs))

    def add(self, episode: Episode) -> None:
        shared, start, trunk = self.shared(episode), len(self.tokens), len(episode.prompt) - 1
        new = [*episode.prompt[shared:], *episode.completion[:-1]]
        self.tokens += new
        self._labels += [-1] * (trunk - shared) + list(episode.completion)
        self._positions += range(shared, shared + len(new))
        self._until += [len(self.tokens)] * len(new)
        self._path[shared:] = range(start, start + trunk - shared)
        for place in self._path:
            self._until[place] = len(self.tokens)
        self.episodes = range(self.episodes.start, self.episodes.stop + 1)

    def row(self, as_tree: bool) -> Row:
        labels, ones = np.array(self._labels), np.ones(len(self.tokens), dtype=np.int64)
        extras = {VISIBLE_UNTIL: np.array(self._until)} if as_tree else {}
        return Row(np.array(self.tokens), labels, labels >= 0, ones, np.array(self._positions), 0 * ones, extras)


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

        def cut(own: range) -> list[list[_Tree]]:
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

    def _micro_batches(self, episodes: Sequence[Episode], own: range, pp: int) -> Iterator[list[_Tree]]:
        if self.most_episodes:
            size = max(1, self.most_episodes // self.group) * self.group
            yield from (
                self._trees(episodes, own[start : start + size], _TREE_TOKENS) for start in range(0, len(own), size)
            )
            return
        limit = min(self.most_tokens, _TREE_TOKENS)
        if self.group > 1:
            units = [self._trees(episodes, own[at : at + self.group], limit) for at in range(0, len(own), self.group)]
        else:
            units = [[tree] for tree in self._trees(episodes, own, limit)]
        sizes = [sum(len(tree.tokens) for tree in unit) for unit in units]
        # A pipeline needs several micro-batches to keep its stages busy.
        most = self.most_tokens if pp == 1 else min(self.most_tokens, sum(sizes) // (2 * pp))
        batch: list[_Tree] = []
        filled = 0
        for unit, size in zip(units, sizes):
            if batch and filled + size > most:
                yield batch
                batch, filled = [], 0
            batch, filled = batch + unit, filled + size
        if batch:
            yield batch

    def _trees(self, episodes: Sequence[Episode], numbers: range, limit: int) -> list[_Tree]:
        trees: list[_Tree] = []
        was_long: list[bool] = []
        for number in numbers:
            episode = episodes[number]
            length = len(episode.prompt) + len(episode.completion) - 1
            long = [length > most for most in self.longest_short]
            shared = trees[-1].shared(episode) if self.branches and trees and long == was_long else 0
            # A long shared prompt is worth a longer row: that takes less memory than two rows would.
            if not shared or len(trees[-1].tokens) + length - shared > max(limit, 2 * shared):
                trees.append(_Tree(number))
            trees[-1].add(episode)
            was_long = long
        return trees


def _collate(trees: Sequence[_Tree], device: torch.device) -> EpisodeBatch:
    branches = any(len(tree.episodes) > 1 for tree in trees)
    batch = collate([Sample((tree.row(branches),)) for tree in trees], range(len(trees))).to(device)
    fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return EpisodeBatch(**fields, episodes=range(trees[0].episodes.start, trees[-1].episodes.stop))
