"""The model's output: the final norm, and the heads that objectives read."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyshard.comm.collectives import summed
from anyshard.kernels.hashing import site_key
from anyshard.model.builder import StageBuilder
from anyshard.model.context_parallel import TokenShare
from anyshard.model.divergence import Target, distillation_losses
from anyshard.model.linear import Linear
from anyshard.model.norm import optional_norm
from anyshard.model.tensors import EMBEDDING
from anyshard.model.token_rows import token_rows
from anyshard.model.vocabulary import Logits, VocabParallelHead


class Heads(nn.Module):
    """Only the vocabulary is split; every tensor-parallel rank computes the small heads whole."""

    def __init__(self, builder: StageBuilder) -> None:
        super().__init__()
        a, self.unit = builder.architecture, builder.begin_unit()
        self.architecture, self.kernels = a, builder.kernels
        self.final_norm = optional_norm(builder, "final_norm")
        self.head_norm = optional_norm(builder, "head_norm")
        names = ("head_transform", "pooler", "sentence_head", "classifier", "score_hidden", "score")
        self.dense = nn.ModuleDict({n: Linear(builder, [n]) for n in names if f"{n}.weight" in builder.specs})
        matrix = builder.optional(EMBEDDING if a.tied else "head.weight") if a.lm_head else None
        self.vocabulary = None
        if matrix:
            bias, new_words = builder.optional("head.bias"), token_rows(builder, matrix)
            self.vocabulary = VocabParallelHead(
                matrix, bias, builder.mesh.tp, self.kernels, new_words, a.logit_scale, a.logit_cap
            )


class TokenStatistics(NamedTuple):
    """Of each scored token's predicted distribution: [scored], float32, differentiable."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor


@dataclass
class _Readings:
    """What has been computed of one output, so that no pass over the logits is made twice."""

    logits: dict[bool, Logits] = field(default_factory=dict)
    """By whether gradients were enabled."""
    statistics: dict[tuple[float, bool], Tensor] = field(default_factory=dict)
    """By the temperature and the same: [2 or 3, own scored]."""
    z_loss_is_in_gradient: bool = False


@dataclass(frozen=True)
class Output:
    """What the last stage returns. Its methods give the same on every tensor- and context-parallel rank.

    `at`: [n] is always the indices of some of the micro-batch's tokens.
    """

    hidden: Tensor
    """[this context-parallel rank's tokens, h], after the final norm."""
    heads: Heads
    share: TokenShare
    adapters: bool = True
    ahead: tuple[Tensor, ...] = ()
    """Like `hidden`, of each extra prediction depth. Only a training step has them."""
    z_weights: Tensor | None = None
    """[scored]: see `z_loss`."""
    _readings: _Readings = field(default_factory=_Readings, init=False, repr=False, compare=False)

    @property
    def vocabulary(self) -> VocabParallelHead:
        assert self.heads.vocabulary is not None, "the model has no language-model head"
        return self.heads.vocabulary if self.adapters else replace(self.heads.vocabulary, new_words=None)

    def logits(self, at: Tensor) -> Tensor:
        """-> [n, this rank's rows of the vocabulary]. For generation, which has no context parallelism."""
        return self.vocabulary.logits(self._features(self.hidden.index_select(0, at)))

    def cross_entropy(self, weights: Tensor, loss_scale: float = 1.0) -> Tensor:
        """Return the sum over the scored tokens, as `Logits.cross_entropies` allows. weights: [scored]."""
        own, z_weights = weights[self.share.scored], self._take_z_weights()
        terms, self._readings.statistics[1.0, False] = self._logits.cross_entropies(own, loss_scale, z_weights)
        return summed(self.share.group, terms.sum())

    def distillation(self, target: Target, weights: Tensor, loss_scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the loss, as `cross_entropy` does, and the divergences: [scored], which have no gradient."""
        own, z_weights = weights[self.share.scored], self._take_z_weights()
        terms, divergences, statistics = distillation_losses(self._logits, target, own, loss_scale, z_weights)
        self._readings.statistics[1.0, False] = statistics
        return summed(self.share.group, terms.sum()), self.share.join_scored(divergences)

    def features(self) -> Tensor:
        """-> [own scored, h]: what the output matrix multiplies, on this context-parallel rank."""
        return self._logits.hidden

    def cross_entropy_by_depth(self, weights: Tensor, loss_scale: float = 1.0) -> Tensor:
        """weights: [1 + depths, scored] -> [1 + depths]: `cross_entropy`, and the same of each extra depth.

        The output matrix is used once for all, so a backward pass through any of them gives the gradient of their sum.
        """
        states = enumerate((self.hidden, *self.ahead))
        rows, scored = zip(*(self.share.rows_before_scored(hidden, depth) for depth, hidden in states))
        labels = torch.cat([self.share.whole.labels[own] for own in scored])
        own_weights = torch.cat([weights[depth, own] for depth, own in enumerate(scored)])
        if (z_weights := self._take_z_weights()) is not None:
            z_weights = nn.functional.pad(z_weights, (0, len(labels) - len(z_weights)))
        logits = Logits(self.vocabulary, self._features(torch.cat(rows)), labels)
        terms, statistics = logits.cross_entropies(own_weights, loss_scale, z_weights)
        self._readings.statistics[1.0, False] = statistics[:, : len(rows[0])]
        return summed(self.share.group, torch.stack([part.sum() for part in terms.split([len(r) for r in rows])]))

    def log_probs(self, temperature: float = 1.0) -> Tensor:
        """-> [scored], float32: those of the labels."""
        return self.share.join_scored(self._statistics(temperature, entropy=False)[0])

    def logsumexp(self, temperature: float = 1.0) -> Tensor:
        """-> [scored], float32: of the logits over the temperature. It shares a pass over them with `log_probs`."""
        return self.share.join_scored(self._statistics(temperature, entropy=False)[1])

    def entropy(self, temperature: float = 1.0) -> Tensor:
        """-> [scored], float32, in nats. After it, `log_probs` and `logsumexp` cost nothing."""
        return self.share.join_scored(self._statistics(temperature, entropy=True)[2])

    def statistics(self, temperature: float = 1.0) -> TokenStatistics:
        """Return all three, from one pass over the logits."""
        return TokenStatistics(*self.share.join_scored(self._statistics(temperature, entropy=True)))

    def z_loss(self) -> Tensor:
        """Return the sum of `z_weights` times the squared log-sums, to be added to the loss. Call it last.

        It has no gradient if a fused loss, such as `cross_entropy`, has taken that along with its own.
        """
        assert self.z_weights is not None
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._readings.z_loss_is_in_gradient):
            log_sums = self._statistics(1.0, entropy=False)[1]
            return summed(self.share.group, (self.z_weights[self.share.scored] * log_sums.square()).sum())

    def most_likely(self) -> Tensor:
        """-> [scored]: ids."""
        return self.share.join_scored(self.vocabulary.most_likely(self._logits.hidden))

    def scores(self, at: Tensor) -> Tensor:
        """-> [n], float32: rewards or values."""

        def score(hidden: Tensor) -> Tensor:
            if "score_hidden" in self.heads.dense:
                hidden = self.heads.dense["score_hidden"](hidden).relu()
            return self.heads.dense["score"](hidden).float()

        return self.share.read(self.hidden, at, score)[:, 0]

    def pooled_logits(self, at: Tensor, head: str) -> Tensor:
        """-> [n, classes], float32, from the "sentence_head" or the "classifier" on the pooler."""

        def classify(hidden: Tensor) -> Tensor:
            pooled, probability = torch.tanh(self.heads.dense["pooler"](hidden)), self.heads.architecture.hidden_dropout
            if head == "classifier" and self.heads.training and probability:
                keys = self.share.whole.dropout_keys[at]
                pooled = self.heads.kernels.dropout(pooled, probability, keys, site_key(head), 0)
            return self.heads.dense[head](pooled).float()

        return self.share.read(self.hidden, at, classify)

    @property
    def _logits(self) -> Logits:
        """Of this rank's scored tokens."""
        known, tracked = self._readings.logits, torch.is_grad_enabled()
        if tracked not in known:
            features = self._features(self.share.scored_rows(self.hidden))
            known[tracked] = Logits(self.vocabulary, features, self.share.whole.labels[self.share.scored])
        return known[tracked]

    def _statistics(self, temperature: float, entropy: bool) -> Tensor:
        known, tracked = self._readings.statistics, torch.is_grad_enabled()
        for key in ((temperature, True), (temperature, tracked)):
            if key in known and len(known[key]) >= 2 + entropy:
                return known[key] if tracked else known[key].detach()
        known[temperature, tracked] = self._logits.statistics(temperature, entropy)
        return known[temperature, tracked]

    def _take_z_weights(self) -> Tensor | None:
        """-> [own scored], for the one fused loss that is to carry the gradient of `z_loss`."""
        if self.z_weights is None or self._readings.z_loss_is_in_gradient or not torch.is_grad_enabled():
            return None
        self._readings.z_loss_is_in_gradient = True
        return self.z_weights[self.share.scored]

    def _features(self, hidden: Tensor) -> Tensor:
        """[n, h] -> [n, h]: what the output matrix multiplies."""
        heads = self.heads
        if heads.head_norm and (activation := heads.architecture.head_transform):
            transformed = heads.dense["head_transform"](hidden)
            hidden = heads.head_norm(heads.kernels.activate(transformed, None, activation, False))
        return hidden
