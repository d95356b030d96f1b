"""Recording which experts each position chose. The record lies in the paged cache, so shared prefixes have theirs."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.inference.cache import CachedAttention, KeyValueCache
from anyshard.inference.rows import Row
from anyshard.kernels.paging import BLOCK
from anyshard.layout.grid import Layout
from anyshard.model.stages import TransformerStages
from anyshard.model.sublayer import sublayers_of
from anyshard.model.sublayers.experts import MixtureOfExperts

_KIND = "routing"


def routing_shape(a: Architecture) -> tuple[int, int] | None:
    """Return the shape of one position's record, if the model has experts."""
    return (len(_expert_layers(a)), a.experts.top_k) if a.experts else None


class RoutingRecord:
    def __init__(self, model: TransformerStages, a: Architecture, layout: Layout) -> None:
        self._layers, self._shape = _expert_layers(a), routing_shape(a) or (0, 0)
        self._routers = {
            number: {
                layer: block.feed_forward.router
                for layer, block in zip(layout.layers_of(number), stage.blocks)
                if isinstance(block.feed_forward, MixtureOfExperts)
            }
            for number, stage in model.stages.items()
        }

    @contextlib.contextmanager
    def recording(self, stage: int, attention: CachedAttention) -> Iterator[None]:
        def record(layer: int, router: Any, arguments: Any, result: tuple[Tensor, Tensor]) -> None:
            attention.store(_KIND, layer, result[0].to(torch.int16))

        with contextlib.ExitStack() as hooks:
            for layer, router in self._routers[stage].items():
                hooks.enter_context(router.register_forward_hook(partial(record, layer)))
            yield

    def of(self, row: Row, cache: KeyValueCache) -> np.ndarray:
        """Return `Row.routing`, while the row still holds its blocks."""
        routing = np.zeros((row.cached, *self._shape), np.int16)
        own = {place: cache.tensors.get((_KIND, layer)) for place, layer in enumerate(self._layers)}
        if stored := {place: tensor for place, tensor in own.items() if tensor is not None}:
            slots = (torch.tensor(row.blocks)[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[: row.cached]
            slots = slots.to(next(iter(stored.values())).device)
            routing[:, list(stored)] = torch.stack([tensor[slots] for tensor in stored.values()], dim=1).cpu().numpy()
        return routing


def _expert_layers(a: Architecture) -> list[int]:
    return [layer for layer in range(a.num_layers) if issubclass(sublayers_of(a, layer)[1], MixtureOfExperts)]
