"""A student's divergence from a teacher, from the hidden states of both. Their logits exist only in chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.kernels.divergence import Shaping
from anyshard.kernels.interface import Divergence, Softmax
from anyshard.model.vocabulary import Logits, VocabParallelHead, joined_statistics

_SETS_OF_LOGITS = 3
"""The teacher's, and the student's for the divergence and for the cross-entropy."""


@dataclass(frozen=True)
class TeacherHead:
    """The teacher's output matrix, for those of a student's rank's rows that both models have."""

    weight: Tensor
    """[rows, the teacher's h]"""
    bias: Tensor | None
    scale: float
    cap: float | None


class Target(NamedTuple):
    """What a student's n tokens are held to."""

    head: TeacherHead
    hidden: Tensor
    """[n, the teacher's h]: what its output matrix multiplies."""
    beta: float
    """0: KL(teacher, student). 1: KL(student, teacher). Between: the teacher's share in Jensen-Shannon's mixture."""
    temperature: float
    ce_weight: float
    """The cross-entropy's share of the loss. The divergence has the rest."""


def distillation_losses(
    logits: Logits, target: Target, weights: Tensor, loss_scale: float, z_weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return weights: [n] times the losses, the divergences: [n], and `Logits.statistics`.

    Only the first has a gradient, under the rules of `Logits.cross_entropies`.
    """
    head, hidden, learns = logits.head, logits.hidden, torch.is_grad_enabled()
    divergences, statistics = torch.empty_like(weights), weights.new_empty(2, len(weights))
    hidden_gradient, labels_count = torch.empty_like(hidden), target.ce_weight > 0 or z_weights is not None
    with torch.no_grad():
        scaled = weights * loss_scale
        for tokens in head.chunks(hidden, _SETS_OF_LOGITS):
            own = target._replace(hidden=target.hidden[tokens])
            chunk = _Chunk(head, hidden[tokens], logits.labels[tokens], own, learns and labels_count)
            divergences[tokens], statistics[:, tokens] = chunk.divergences, chunk.statistics
            if learns:
                of_labels = mass = scaled[tokens] * target.ce_weight
                if z_weights is not None:
                    mass = of_labels + 2 * loss_scale * z_weights[tokens] * chunk.statistics[1]
                gradients = chunk.gradients(scaled[tokens] * (1 - target.ce_weight), of_labels, mass)
                hidden_gradient[tokens] = head.backpropagate(hidden[tokens], gradients)
    losses = weights * ((1 - target.ce_weight) * divergences - target.ce_weight * statistics[0])
    if learns:
        losses = logits.with_gradient(losses, head.finish_backward(hidden_gradient))
    return losses, divergences, statistics


class _Chunk:
    """Both models' softmaxes for one chunk of tokens, held in blocks of the vocabulary."""

    def __init__(self, head: VocabParallelHead, hidden: Tensor, labels: Tensor, target: Target, keep: bool) -> None:
        """keep: whether the cross-entropy's softmax will be needed for the gradient."""
        self._hidden, teacher, kernels = hidden, target.head, head.kernels
        self._blocks: list[tuple[slice, Divergence | None, Softmax | None]] = []
        shapings = _shaping(head, target.temperature), _shaping(teacher, target.temperature)
        # A rank may have only padding, and then no block of its own to compare.
        nothing = hidden.new_zeros(2, len(hidden), dtype=torch.float32)
        sums, log_sums = [], [nothing - torch.inf]
        for rows in kernels.logit_blocks.blocks(len(head.rows)):
            products, matrix, divergence = head.block_of_logits(hidden, rows), teacher.weight[rows], None
            softmax = head.softmax(products.clone(), labels, rows)
            sums.append(softmax.sums)
            if len(matrix):
                bias = None if teacher.bias is None else teacher.bias[rows]
                theirs = kernels.products.multiply(target.hidden, matrix, bias)
                divergence = kernels.divergence(products[:, : len(matrix)], theirs, shapings, target.beta)
                log_sums.append(divergence.log_sums)
            self._blocks.append((rows, divergence, softmax if keep else None))
        self.statistics = joined_statistics(sums, head.group)
        whole = head.group.stack(torch.stack(log_sums).logsumexp(dim=0)).logsumexp(dim=0)
        terms = [divergence.terms(whole) for _, divergence, _ in self._blocks if divergence]
        self.divergences, self._means = head.group.stack(torch.stack([nothing, *terms]).sum(dim=0)).sum(dim=0)

    def gradients(self, weights: Tensor, of_labels: Tensor, mass: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield each block's rows and its logits' gradient. The last two are as `Softmax.gradient` takes them: [n]."""
        while self._blocks:
            rows, divergence, softmax = self._blocks.pop()
            gradient = divergence.gradient(self._means, weights) if divergence else self._hidden[:, :0]
            if missing := rows.stop - rows.start - gradient.shape[1]:
                gradient = F.pad(gradient, (0, missing))
            if softmax:
                gradient += softmax.gradient(self.statistics[1], of_labels, mass)
            yield rows, gradient


def _shaping(head: VocabParallelHead | TeacherHead, temperature: float) -> Shaping:
    return Shaping(temperature / head.scale, head.cap / head.scale if head.cap else None)
