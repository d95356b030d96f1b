"""The tensors of the paged cache, and the attention of a pass that writes and reads them."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from anyshard.inference.attend import absorbed_query, expanded_result
from anyshard.kernels.mask import evenly_shared
from anyshard.kernels.paging import BLOCK, PagedAttention, Pages, Scoring
from anyshard.model.context import HeadLayout


class KeyValueCache:
    """For each layer, tensors [slots, ...] such as keys and values. Block n is the slots from n * BLOCK on."""

    def __init__(self) -> None:
        self.slots = 0
        self.tensors: dict[tuple[str, int], Tensor] = {}
        """By their kind and their layer."""
        self.expansions: dict[int, Tensor] = {}
        """The matrix that expands each layer's latents. Adapters are merged into it once."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def grow(self, blocks: int) -> None:
        """Make room for that many blocks, beside block 0."""
        if (blocks + 1) * BLOCK > self.slots:
            self.slots = (blocks + 1) * BLOCK
            for name in self.tensors:
                self.tensors[name] = grown(self.tensors[name], self.slots)

    def tensor(self, kind: str, layer: int, like: Tensor) -> Tensor:
        if (kind, layer) not in self.tensors:
            self.tensors[kind, layer] = grown(like[:0], self.slots)
        return self.tensors[kind, layer]


def grown(old: Tensor, length: int) -> Tensor:
    new = old.new_empty(length, *old.shape[1:])
    new[: len(old)] = old
    # Hidden positions get the weight 0, which a stray NaN would survive.
    new[len(old) :] = 0
    return new


class Reader(Protocol):
    """Attention of a pass's queries to what the cache has of their rows. Keys and values are [slots, kv heads, d]."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layout: HeadLayout) -> Tensor: ...

    def attend_to_latents(self, query: Tensor, latents: Tensor, up: Tensor, layout: HeadLayout) -> Tensor: ...


class CachedAttention:
    """The `Attend` of one pass."""

    def __init__(self, cache: KeyValueCache, reader: Reader, slots: Tensor, copies: Tensor | None = None) -> None:
        """slots: [tokens], where each is written. copies: [2, n], the targets and sources of `Step.copies`."""
        self._cache, self._reader, self._slots, self._copies = cache, reader, slots, copies

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layout: HeadLayout) -> Tensor:
        """query: [tokens, heads, d], key and value: [tokens, kv heads, d] -> [tokens, heads, d]."""
        keys = self.store("keys", layout.layer, evenly_shared(key, layout.kv_of_head))
        values = self.store("values", layout.layer, evenly_shared(value, layout.kv_of_head))
        return self._reader.attend(query, keys, values, layout)

    def over_latents(self, query: Tensor, latents: Tensor, up: Callable[[], Tensor], layout: HeadLayout) -> Tensor:
        """See `LatentCache`."""
        if layout.layer not in self._cache.expansions:
            self._cache.expansions[layout.layer] = up()
        stored = self.store("latents", layout.layer, latents)
        return self._reader.attend_to_latents(query, stored, self._cache.expansions[layout.layer], layout)

    def store(self, kind: str, layer: int, part: Tensor) -> Tensor:
        """Write part: [tokens, ...] to the cache, and return all of its kind: [slots, ...]."""
        whole = self._cache.tensor(kind, layer, part)
        whole[self._slots] = part
        if self._copies is not None:
            whole[self._copies[0]] = whole.index_select(0, self._copies[1])
        return whole


class KernelReader:
    """Reads the blocks where they lie, through a kernel."""

    def __init__(self, kernel: PagedAttention, parts: Sequence[Pages]) -> None:
        """parts: those of consecutive tokens of the pass."""
        self._kernel, self._parts = kernel, parts

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, layout: HeadLayout) -> Tensor:
        return self._attend(query, keys, values, layout, query.shape[2])

    def attend_to_latents(self, query: Tensor, latents: Tensor, up: Tensor, layout: HeadLayout) -> Tensor:
        rank = up.shape[2]
        plain = query.shape[2] - (latents.shape[2] - rank)
        mixed = self._attend(absorbed_query(query, up, plain), latents, latents[..., :rank], layout, query.shape[2])
        return expanded_result(mixed, up, plain)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, layout: HeadLayout, head_dim: int) -> Tensor:
        scoring = Scoring(layout.scale or head_dim**-0.5, layout.window, layout.slopes, layout.cap, layout.sinks)
        queries = query.split([len(pages.positions) for pages in self._parts])
        mixed = [self._kernel(own, keys, values, pages, scoring) for own, pages in zip(queries, self._parts)]
        return mixed[0] if len(mixed) == 1 else torch.cat(mixed)
