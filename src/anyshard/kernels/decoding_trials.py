"""The trials of the kernels that only a generator uses."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard.kernels.drawing import Draw
from anyshard.kernels.paging import BLOCK, PagedAttention, Pages, Scoring
from anyshard.kernels.trials import CAP, Inputs

_BLOCKS = 6
_WINDOW = 33


def _paged_attention(kernel: PagedAttention, inputs: Inputs) -> list[Tensor]:
    """Two rows that share their first block: a token of each, then several, as a part of a prompt has."""
    a, device, slots = inputs.model, inputs.device, 2 * _BLOCKS * BLOCK
    if a.latent:
        keys = inputs.values(slots, 1, a.latent.key_value_rank + a.latent.rotated_dim)
        values = keys[..., : a.latent.key_value_rank]
    else:
        keys, values = inputs.values(2, slots, a.num_kv_heads, a.head_dim)
    table = torch.arange(2 * _BLOCKS, dtype=torch.int32, device=device).flip(0).view(_BLOCKS, 2).T.contiguous()
    table[1, 0] = table[0, 0]
    bounds = torch.tensor([0, 21, 23], dtype=torch.int32, device=device)
    decoding = Pages(table, torch.tensor([_BLOCKS * BLOCK - 1, 4], device=device))
    prompts = Pages(table, torch.tensor([*range(60, 81), 0, 1], device=device), bounds, 21)
    scale = a.score_scale or a.head_dim**-0.5
    slopes = torch.linspace(0.01, 0.5, a.num_heads, device=device) if a.positions == "alibi" else None
    sinks = inputs.values(a.num_heads).float() + 2 if a.sinks else None
    scoring = Scoring(scale, _WINDOW if a.sliding_window else None, slopes, CAP if a.score_cap else None, sinks)
    # Scores stay near 1, where the tolerance holds. A power of two rounds nothing.
    factor = 2.0 ** -round(math.log2(scale * keys.shape[2] ** 0.5))
    return [
        kernel(inputs.values(len(pages.positions), a.num_heads, keys.shape[2]) * factor, keys, values, pages, scoring)
        for pages in (decoding, prompts)
    ]


def _draw(kernel: Draw, inputs: Inputs) -> list[Tensor]:
    results: list[Tensor] = []
    for settings in ((0.0, 0, 1.0), (0.7, 50, 0.5)):
        logits = inputs.values(3, inputs.model.vocab_size).float()
        tokens, log_probs = kernel(logits, inputs.integers(3, 2**31, torch.int32), *settings).unbind(dim=1)
        # A wrong id is to differ by much, however near it lies.
        results += [tokens.sin(), log_probs]
    return results


DECODING_TRIALS: dict[str, Callable[[Any, Inputs], list[Tensor]]] = {"paged_attention": _paged_attention, "draw": _draw}
