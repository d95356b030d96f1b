"""What every objective's samples are made with."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from anyshard.config.data import DataConfig
from anyshard.data.files.cache import Cache
from anyshard.data.sample import Row, Sample
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError


class Pool(Protocol):
    """One epoch of one source's share, in a fixed order."""

    def __len__(self) -> int: ...

    def sample(self, index: int, epoch: int) -> Sample:
        """`epoch` changes only what is drawn at random, such as the masked tokens."""


@dataclass(frozen=True)
class Recipe:
    """All that decides a sample, besides the data."""

    config: DataConfig
    tokenizer: Tokenizer | None
    objective: str
    length: int
    seed: int
    vocab_size: int | None
    encoder: bool

    @property
    def pad_id(self) -> int:
        return self.tokenizer.pad_id if self.tokenizer else 0

    @property
    def padding_label(self) -> int | None:
        """The pad id, unless it is also another special token. Megatron's datasets never score it."""
        if (tokenizer := self.tokenizer) is None:
            return None
        others = {*tokenizer.stop_ids, *map(tokenizer.id_for, ("bos", "unk", "sep", "cls", "mask"))}
        return None if tokenizer.pad_id in others else tokenizer.pad_id

    @property
    def cache(self) -> Cache:
        return Cache.at(self.config.data_cache_path)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{purpose} needs a tokenizer's special tokens; give --tokenizer-type or --tokenizer-model."
            )
        return self.tokenizer

    def random(self, *place: int) -> np.random.RandomState:
        """Return a generator that depends only on the seed and `place`, and that NumPy promises never to change."""
        return np.random.RandomState(
            [word for n in (self.seed, *place) for word in (n & 0xFFFFFFFF, n >> 32 & 0xFFFFFFFF)]
        )


def padded(values: np.ndarray, length: int, filler: int = 0, dtype: type = np.int64) -> np.ndarray:
    """Return the first `length` values, filled up to that length."""
    result: np.ndarray = np.full(length, filler, dtype)
    result[: len(values)] = values[:length]
    return result


def unshifted_row(
    recipe: Recipe, tokens: np.ndarray, labels: np.ndarray, weights: np.ndarray, types: np.ndarray
) -> Row:
    """Return the row of one text whose positions predict something other than the next token."""
    length, real = recipe.length, np.ones(len(tokens))
    return Row(
        tokens=padded(tokens, length, recipe.pad_id),
        labels=padded(labels, length, recipe.pad_id),
        loss_weights=padded(weights, length, dtype=np.float32),
        segment_ids=padded(real, length),
        position_ids=padded(np.arange(len(tokens)), length),
        prefix=padded(real * recipe.encoder, length),
        extras={"token_types": padded(types, length)} if recipe.encoder else {},
    )
