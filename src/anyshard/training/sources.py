"""The loss of each source of a blend, taken from the terms that the step's own loss is made of."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard.data.microbatch import MicroBatch
from anyshard.engine.objective import Objective, Preparing
from anyshard.model.heads import Output
from anyshard.objectives.causal import NEXT_TOKEN_OBJECTIVES
from anyshard.run.plan import RunPlan

MOST_SOURCES_UNASKED = 32
_CROSS_ENTROPY_AS = dict.fromkeys(NEXT_TOKEN_OBJECTIVES, "loss") | {"masked-lm": "lm_loss", "distill": "lm_loss"}
_SUM, _WEIGHT = "sum of source/", "weight of source/"


class BySource:
    """Adds two metrics for each source: its part of the first loss, and of that loss's count. See `by_source`.

    A mean over samples gives its terms as the further share "by_sample": [samples]. Those of a cross-entropy are read
    from the output, which has kept them.
    """

    def __init__(self, objective: Objective, sources: Sequence[str], cross_entropy_as: str | None) -> None:
        """cross_entropy_as: the name for the tokens' cross-entropy, if the objective has computed that."""
        self._objective, self._is_cross_entropy, self.losses = objective, bool(cross_entropy_as), objective.losses
        name = cross_entropy_as or self.losses[0]
        labels = short_names(sources)
        self._places = {source: place for place, source in enumerate(labels)}
        self._added = [f"{kind}{name}/{label}" for kind in (_SUM, _WEIGHT) for label in labels.values()]
        self.metrics = (*objective.metrics, *self._added)

    def prepare(self, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        return self._objective.prepare(batches) if isinstance(self._objective, Preparing) else batches

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        counts = self._objective.counts(batch)
        return {**counts, **dict.fromkeys(self._added, counts[self.losses[0]])}

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        shares, device = self._objective.shares(output, batch, per, loss_scale), batch.weights.device
        places = np.array([self._places[source] for source in batch.sources])
        with torch.no_grad():
            if "by_sample" in shares:
                terms = shares["by_sample"].float()
                weights = torch.ones_like(terms)
                source = torch.from_numpy(places).to(device, non_blocking=True)
            elif self._is_cross_entropy:
                terms, weights = -output.log_probs(), batch.weights
                of_row = torch.from_numpy(np.repeat(places, batch.rows_per_sample)).to(device, non_blocking=True)
                source = of_row[batch.scored_rows]
            else:
                return {**shares, **dict.fromkeys(self._added, torch.zeros((), device=device))}
            # A GPU would add scattered terms in an order of its own.
            own = source == torch.arange(len(self._places), device=device)[:, None]
            sums = [torch.where(own, values, 0).sum(dim=1) for values in (terms * weights, weights)]
            return {**shares, **dict(zip(self._added, torch.cat(sums) * per[self.losses[0]]))}


def with_sources(objective: Objective, plan: RunPlan, samples: Any) -> Objective:
    """Return what to run on these samples. `by_source` makes its metrics fit to report."""
    sources, asked = tuple(dict.fromkeys(getattr(samples, "sources", ()))), plan.config.log.loss_per_source
    if len(sources) < 2 or not (len(sources) <= MOST_SOURCES_UNASKED if asked is None else asked):
        return objective
    return BySource(objective, sources, _CROSS_ENTROPY_AS.get(plan.data.objective))


def by_source(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics with "loss/SOURCE" for each source that had anything scored."""
    result = {name: value for name, value in metrics.items() if not name.startswith((_SUM, _WEIGHT))}
    for name in (name.removeprefix(_SUM) for name in metrics if name.startswith(_SUM)):
        if weight := metrics[_WEIGHT + name]:
            result[name] = metrics[_SUM + name] / weight
    return result


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Return each path without the folders that all of them lie in."""
    parts = [path.rstrip("/").split("/") for path in paths]
    levels = zip(*(own[:-1] for own in parts))
    shared = len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)))
    names = {path: "/".join(own[shared:]) for path, own in zip(paths, parts)}
    return names if len(set(names.values())) == len(names) else {path: path for path in paths}
