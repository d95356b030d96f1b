"""A user's dataset as micro-batches. A sample, with any randomness in loading it, is a function of its number."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_map_only

from anyshard.errors import InputError
from anyshard.own.task import Task


def seed_of(*parts: object) -> int:
    """Return 31 well-mixed bits."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 33


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_generators() -> Iterator[None]:
    python, numpy, state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(state)


@dataclass(frozen=True)
class Batch:
    inputs: Any
    """What the task's collate function made."""
    weight: float
    step_seed: int
    sample_seeds: tuple[int, ...]
    keys: Tensor
    """[samples], int32: `sample_seeds` on the device."""
    filler: bool = False

    @property
    def real_tokens(self) -> int:
        return round(self.weight)

    @property
    def scored(self) -> range:
        return range(self.real_tokens)

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: Tensor) -> Tensor:
            return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

        return dataclasses.replace(self, inputs=tree_map_only(Tensor, move, self.inputs), keys=move(self.keys))


class Examples:
    """A dataset repeated without end, each epoch in an order of its own if it is shuffled."""

    def __init__(self, task: Task, dataset: Any, seed: int, shuffle: bool) -> None:
        self._collate, self._weigh = task.collate, task.loss_weight
        self._dataset, self._seed, self._shuffle = dataset, seed, shuffle
        self._orders: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, numbers: Sequence[int], dropout_seed: int = 0, step: int = 0) -> Batch:
        with keeping_generators():
            samples = []
            for number in numbers:
                seed_generators(seed_of(self._seed, number))
                samples.append(self._dataset[self._index(number)])
            inputs = self._collate(samples)
            weight = float(self._weigh(inputs) if self._weigh else len(numbers))
        if not 0 <= weight < float("inf"):
            raise InputError(f"the task's loss_weight gave {weight} for sample {numbers[0]}; it must be 0 or more.")
        # Other mappings, such as a tokenizer's, would hide their tensors from `Batch.to`.
        inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        seeds = tuple(seed_of(dropout_seed, step, number) for number in numbers)
        return Batch(inputs, weight, seed_of(dropout_seed, step), seeds, torch.tensor(seeds, dtype=torch.int32))

    def _index(self, number: int) -> int:
        epoch, place = divmod(number, len(self))
        if not self._shuffle:
            return place
        if epoch not in self._orders:
            self._orders = {epoch: np.random.default_rng([self._seed, epoch]).permutation(len(self))}
        return int(self._orders[epoch][place])
