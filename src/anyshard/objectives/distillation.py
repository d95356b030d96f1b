"""Learning a teacher's whole distribution of each next token."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.config.losses import DistillationConfig
from anyshard.data.microbatch import MicroBatch
from anyshard.model.divergence import Target, TeacherHead
from anyshard.model.heads import Output


class Teaching(Protocol):
    @property
    def head(self) -> TeacherHead:
        """On the ranks of the student's last stage."""

    def annotate(self, batches: Sequence[MicroBatch], deal: Callable[[Mesh], Sequence[MicroBatch]]) -> list[MicroBatch]:
        """Return the student's micro-batches with their `teacher_states`. All ranks call it together.

        deal: makes this rank's micro-batches of the same samples, under another mesh.
        """


class Distillation:
    """A mean over the scored tokens, with the weights that their cross-entropy has. It takes annotated batches."""

    metrics, losses = ("loss", "divergence", "lm_loss"), ("loss",)

    def __init__(self, teacher: Teaching, config: DistillationConfig) -> None:
        self.teacher, self._config = teacher, config

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return dict.fromkeys(self.metrics, batch.weight_sum)

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        assert batch.teacher_states is not None, "the teacher has not seen this micro-batch"
        states, flags = batch.teacher_states.to(batch.weights.device, non_blocking=True), self._config
        target = Target(self.teacher.head, states, flags.beta, flags.distill_temperature, flags.distill_ce_weight)
        weights = batch.weights * per["loss"]
        loss, divergences = output.distillation(target, weights, loss_scale)
        with torch.no_grad():
            cross_entropies = -output.log_probs()
        return {
            "loss": loss,
            "divergence": (weights * divergences).sum(),
            "lm_loss": (weights * cross_entropies).sum(),
            "by_token": torch.lerp(divergences, cross_entropies, target.ce_weight),
        }
