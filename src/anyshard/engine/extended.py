"""A run's objective with the terms of users' objectives."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard.data.microbatch import MicroBatch
from anyshard.engine.objective import Objective, Preparing
from anyshard.errors import InputError
from anyshard.extension import kinds
from anyshard.extension.faults import Faults, Guarded, shaped
from anyshard.model.heads import Output

# Once the entropy is known, the next two cost nothing.
_OF_THE_MODEL = ("entropy", "log_probs", "logsumexp", "hidden")


class Extended:
    """Added terms are in the gradient and are reported beside "loss". Terms that replace the loss are "loss"."""

    def __init__(self, base: Objective, own: Sequence[kinds.Objective], faults: Faults) -> None:
        self._base, self._faults = base, faults
        self._own = [(each, kinds.arguments_of(type(each), "terms", kinds.OBJECTIVE_ARGUMENTS)) for each in own]
        self._replaces = any(each.replaces_loss for each in own)
        self._labels = {
            name: f"{type(each).__name__}/{name}" if name in base.metrics else name
            for each in own
            for name in each.coefficients
        }
        # The loss is the sum of metrics with different counts, so each term comes again with its coefficient.
        self.parts = {
            f"{name} in the loss": (self._labels[name], coefficient)
            for each in own
            if each.replaces_loss
            for name, coefficient in each.coefficients.items()
        }
        self._renamed = {name: "lm_loss" if self._replaces and name == "loss" else name for name in base.metrics}
        self.metrics = (*self._renamed.values(), *self._labels.values(), *self.parts)
        self.losses = tuple(self.parts) or base.losses

    def prepare(self, batches: Sequence[Any]) -> Sequence[Any]:
        return self._base.prepare(batches) if isinstance(self._base, Preparing) else batches

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        base = self._base.counts(batch)
        counts, segments = {new: base[old] for old, new in self._renamed.items()}, _segments(batch)[1]
        for each, _ in self._own:
            for name in each.coefficients:
                counts[self._labels[name]] = segments if name in each.per_segment else batch.weight_sum
        return counts | {part: counts[name] for part, (name, _) in self.parts.items()}

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        # These take collectives, so they come before any code that may fail on one rank.
        asked = [name for name in _OF_THE_MODEL if any(name in arguments for _, arguments in self._own)]
        of_model = {name: _hidden(output) if name == "hidden" else getattr(output, name)() for name in asked}
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._replaces):
            base = self._base.shares(output, batch, {old: per[new] for old, new in self._renamed.items()}, loss_scale)
        shares, added = {new: base[old] for old, new in self._renamed.items()}, []
        for each, arguments in self._own:
            totals = self._totals(each, arguments, of_model, batch)
            for (name, coefficient), total in zip(each.coefficients.items(), totals):
                share = shares[self._labels[name]] = total * per[self._labels[name]]
                if not each.replaces_loss:
                    added.append(share * coefficient)
        shares |= {part: shares[name] * coefficient for part, (name, coefficient) in self.parts.items()}
        if added:
            total = torch.stack(added).sum()
            shares[self.losses[0]] = shares[self.losses[0]] + (total - total.detach())
        return shares

    def _totals(
        self, own: kinds.Objective, arguments: Sequence[str], of_model: Mapping[str, Tensor], batch: MicroBatch
    ) -> Tensor:
        """-> [terms]: their sums over the micro-batch."""
        names, (segments, count) = [name for name in of_model if name in arguments], _segments(batch)
        data = {"labels": batch.labels, "weights": batch.weights, "positions": batch.positions[batch.scored]}
        data["segments"] = torch.from_numpy(segments).to(batch.weights.device, non_blocking=True)
        given: dict[str, Any] = {name: values.clone() for name, values in data.items() if name in arguments}
        given |= {"segment_count": count} if "segment_count" in arguments else {}
        zeros = partial(batch.weights.new_zeros, len(own.coefficients))

        def totals(*values: Tensor) -> Tensor:
            if not count:
                return zeros()
            return _summed(own, own.terms(**given, **dict(zip(names, values))), batch.weights, count)

        guarded = Guarded(self._faults, f"{type(own).__name__}.terms", totals, zeros, len(names))
        return guarded(*(of_model[name] for name in names))


def reported(objective: Objective, metrics: dict[str, float]) -> dict[str, float]:
    """Return the metrics without those that only add up to the loss."""
    parts = objective.parts if isinstance(objective, Extended) else {}
    return {name: value for name, value in metrics.items() if name not in parts}


def _summed(own: kinds.Objective, terms: object, weights: Tensor, segments: int) -> Tensor:
    method = f"{type(own).__name__}.terms"
    if not isinstance(terms, Mapping) or set(terms) != set(own.coefficients):
        found = f"the keys {list(terms)}" if isinstance(terms, Mapping) else f"a {type(terms).__name__}"
        raise InputError(f"{method} returned {found}; return a dict with the keys {list(own.coefficients)}.")
    totals = []
    for name, coefficient in own.coefficients.items():
        what = f"the term {name!r} of {method}"
        if name in own.per_segment:
            total = shaped(what, terms[name], [segments], "with a value for each segment").float().sum()
        else:
            values = shaped(what, terms[name], weights.shape, "with a value for each token (anyshard takes the mean)")
            total = (values.float() * weights).sum()
        if coefficient and torch.is_grad_enabled() and not total.requires_grad:
            raise InputError(f"{what} has no gradient, so it trains nothing; to only report it, give it coefficient 0.")
        totals.append(total if coefficient else total.detach())
    return torch.stack(totals)


def _hidden(output: Output) -> Tensor:
    """-> [scored, h], float32, on every context-parallel rank."""
    return output.share.join_scored(output.share.scored_rows(output.hidden).float().T).T


def _segments(batch: MicroBatch) -> tuple[np.ndarray, int]:
    """Number the segments that have scored tokens. Returns each scored token's, and how many there are."""
    ends = np.cumsum([run.length for run in batch.segments for _ in range(run.number)])
    distinct, numbers = np.unique(ends.searchsorted(batch.scored_on_host, side="right"), return_inverse=True)
    return numbers.astype(np.int64), len(distinct)
