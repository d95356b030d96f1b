"""Cutting a micro-batch's attention into strips of equal work, for context-parallel ranks that share the same heads."""

import itertools

import numpy as np

from anyshard.kernels.mask import AttentionMask, Strip


def balanced_strips(mask: AttentionMask, count: int) -> list[Strip]:
    """Return consecutive strips that cover all queries. With fewer tokens than strips, some have no query."""
    runs = mask.packing.segments
    numbers = [run.number for run in runs]
    lengths = np.repeat([run.length for run in runs], numbers)
    prefixes = np.repeat([run.prefix for run in runs], numbers) if mask.causal else lengths
    segment = np.repeat(np.arange(len(lengths)), lengths)
    starts, tokens = (np.cumsum(lengths) - lengths)[segment], np.arange(len(segment))
    low, high = starts, np.maximum(tokens + 1, starts + prefixes[segment])
    if mask.window and not mask.packing.tree:
        low = np.maximum(starts, tokens - mask.window + 1)
    work = np.cumsum(high - low)
    cuts = np.searchsorted(work, work[-1] * np.arange(count + 1) // count, side="right").tolist()

    def strip(start: int, stop: int) -> Strip:
        if start == stop:
            return Strip(range(0), range(0), range(0))
        return Strip(
            range(start, stop), range(low[start], high[stop - 1]), range(segment[start], segment[stop - 1] + 1)
        )

    return [strip(start, stop) for start, stop in itertools.pairwise(cuts)]
