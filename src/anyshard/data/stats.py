"""What a run's data amounts to."""

from typing import Any

import numpy as np

from anyshard.data.dataset import TrainingData
from anyshard.data.mixture.order import permuted
from anyshard.data.mixture.portions import Portion

MEASURED_SAMPLES = 2000
_MEASURED_LENGTHS = 1 << 24


def statistics(data: TrainingData, run_samples: int | None) -> list[dict[str, Any]]:
    """Describe each source's part in each set. `run_samples` is the length of the run, if it has one."""
    described = []
    for (name, group), portions in data.portions.items():
        seen = data.train.consumed(run_samples) if data.train and name == "train" and run_samples is not None else None
        for place, portion in enumerate(portions):
            epochs = None if seen is None else seen[place] / portion.samples_per_epoch
            described.append({"set": name, "group": group, **_describe(portion), "epochs": epochs})
    return described


def _describe(portion: Portion) -> dict[str, Any]:
    lengths, size = portion.lengths(_MEASURED_LENGTHS), len(portion.pool)
    lengths = lengths[lengths > 0]
    numbers = (permuted(index, size, 0, 0) for index in range(min(size, MEASURED_SAMPLES)))
    filled = scored = positions = 0
    for row in (row for number in numbers for row in portion.pool.sample(number, 0).rows):
        filled += int(np.count_nonzero(row.segment_ids))
        scored += int(np.count_nonzero(row.loss_weights))
        positions += len(row.tokens)
    sampled = len(portion.span) > _MEASURED_LENGTHS // 2
    tokens = int(lengths.mean() * len(portion.span) if sampled else lengths.sum())
    counts = np.bincount(np.ceil(np.log2(lengths)).astype(np.int64))
    return {
        "source": portion.source.name,
        "documents": len(portion.span) if sampled or portion.tokens is None else len(lengths),
        "tokens": tokens if portion.tokens is None else len(portion.tokens),
        "samples": portion.samples_per_epoch,
        "median_length": int(np.median(lengths)),
        "longest": int(lengths.max()),
        "histogram": [{"up_to": 1 << power, "count": int(count)} for power, count in enumerate(counts) if count],
        "packing_efficiency": filled / positions,
        "scored_share": scored / filled,
        "estimated": size > MEASURED_SAMPLES or sampled,
    }
