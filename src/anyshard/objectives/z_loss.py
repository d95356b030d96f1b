"""The z-loss, which keeps the logits of any objective from drifting together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from anyshard.data.microbatch import MicroBatch
from anyshard.engine.objective import Objective, Preparing
from anyshard.model.heads import Output


class WithZLoss:
    """The mean of logsumexp(logits) squared is reported as it is. Times the coefficient it joins the gradient only."""

    def __init__(self, objective: Objective, coefficient: float) -> None:
        self._objective, self._coefficient = objective, coefficient
        self.metrics, self.losses = (*objective.metrics, "z_loss"), objective.losses

    def prepare(self, batches: Sequence[Any]) -> Sequence[Any]:
        return self._objective.prepare(batches) if isinstance(self._objective, Preparing) else batches

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return {**self._objective.counts(batch), "z_loss": batch.weight_sum}

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        output = replace(output, z_weights=batch.weights * (per["z_loss"] * self._coefficient))
        shares, first = self._objective.shares(output, batch, per, loss_scale), self.losses[0]
        term = output.z_loss()
        return {**shares, first: shares[first] + (term - term.detach()), "z_loss": term.detach() / self._coefficient}


def with_z_loss(objective: Objective, coefficient: float) -> Objective:
    return WithZLoss(objective, coefficient) if coefficient else objective
