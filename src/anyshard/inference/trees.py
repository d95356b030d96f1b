"""Packing prompts and their continuations into rows, so that what prompts share is computed once."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from anyshard.config.architecture import Architecture
from anyshard.config.layers import Balancing
from anyshard.data.microbatch import ROUTING, VISIBLE_UNTIL, MicroBatch, collate
from anyshard.data.sample import Row, Sample

TREE_TOKENS = 512
"""Attention scores a tree's hidden branches too, which costs little beside the layers up to about this length."""


class Episode(NamedTuple):
    prompt: Sequence[int]
    completion: Sequence[int]
    scored: Sequence[bool] | None = None
    """Which of the completion's tokens are; None for all."""
    routing: np.ndarray | None = None
    """[all tokens but the last, layers with experts, k], int16: the experts that each must take."""


class Tree:
    """One row. An episode branches off where its prompt leaves the one before, and at its last token at latest."""

    def __init__(self, first: int) -> None:
        self.episodes = range(first, first)
        self.tokens: list[int] = []
        self._labels: list[int] = []
        self._positions: list[int] = []
        self._until: list[int] = []
        self._path: list[int] = []
        """The places in the row of the last prompt's tokens, but for its final one."""
        self.routing: list[np.ndarray] = []
        """That of the row's tokens, in pieces."""
        self._last: Episode | None = None

    def shared(self, episode: Episode) -> int:
        pairs = zip(self._path, episode.prompt[:-1])
        shared = sum(1 for _ in itertools.takewhile(lambda pair: self.tokens[pair[0]] == pair[1], pairs))
        if episode.routing is None or self._last is None or self._last.routing is None:
            return shared
        # A generator that computed a prompt twice may have broken a router's near-tie both ways.
        differs = (episode.routing[:shared] != self._last.routing[:shared]).any(axis=(1, 2))
        return int(differs.argmax()) if differs.any() else shared

    def add(self, episode: Episode) -> None:
        shared, start, trunk = self.shared(episode), len(self.tokens), len(episode.prompt) - 1
        new = [*episode.prompt[shared:], *episode.completion[:-1]]
        self.tokens += new
        self._labels += [-1] * (trunk - shared)
        scored = itertools.repeat(True) if episode.scored is None else episode.scored
        self._labels += [token if is_scored else -1 for token, is_scored in zip(episode.completion, scored)]
        if episode.routing is not None:
            self.routing.append(episode.routing[shared:])
        self._last = episode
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


def can_branch(architecture: Architecture) -> bool:
    """Recurrent layers, routers' counts and the attention of a class of transformers need a row for each episode."""
    return not (architecture.delta or architecture.balancing != Balancing() or architecture.hosted)


def grow_trees(
    episodes: Sequence[Episode], numbers: range, limit: int, longest_short: Sequence[int], branches: bool
) -> list[Tree]:
    """Put the numbered episodes, in order, into rows of about `limit` tokens. A row has one unless `branches`.

    longest_short: lengths of which a row has no episodes on both sides; see `Architecture.longest_short_sequence`.
    """
    trees: list[Tree] = []
    was_long: list[bool] = []
    for number in numbers:
        episode = episodes[number]
        length = len(episode.prompt) + len(episode.completion) - 1
        long = [length > most for most in longest_short]
        shared = trees[-1].shared(episode) if branches and trees and long == was_long else 0
        # A long shared prompt is worth a longer row: that takes less memory than two rows would.
        if not shared or len(trees[-1].tokens) + length - shared > max(limit, 2 * shared):
            trees.append(Tree(number))
        trees[-1].add(episode)
        was_long = long
    return trees


def fill_batches(units: Sequence[list[Tree]], most_tokens: int, pp: int) -> Iterator[list[Tree]]:
    """Join consecutive units into micro-batches of `most_tokens`, unless one alone has more."""
    sizes = [sum(len(tree.tokens) for tree in unit) for unit in units]
    # A pipeline needs several micro-batches to keep its stages busy.
    most = most_tokens if pp == 1 else min(most_tokens, sum(sizes) // (2 * pp))
    batch: list[Tree] = []
    filled = 0
    for unit, size in zip(units, sizes):
        if batch and filled + size > most:
            yield batch
            batch, filled = [], 0
        batch, filled = batch + unit, filled + size
    if batch:
        yield batch


def collate_trees(trees: Sequence[Tree]) -> MicroBatch:
    """The scored tokens are those of the episodes' completions, in order."""
    branches = any(len(tree.episodes) > 1 for tree in trees)
    batch = collate([Sample((tree.row(branches),)) for tree in trees], range(len(trees)))
    if pieces := [piece for tree in trees for piece in tree.routing]:
        return dataclasses.replace(batch, extras={**batch.extras, ROUTING: torch.from_numpy(np.concatenate(pieces))})
    return batch
