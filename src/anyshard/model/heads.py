"""The model's output: the final norm, and the heads that objectives read."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from anyshard.comm.collectives import summed
from anyshard.kernels.hashing import site_key
from anyshard.model.builder import StageBuilder
from anyshard.model.context_parallel import TokenShare
from anyshard.model.linear import Linear
from anyshard.model.norm import optional_norm
from anyshard.model.tensors import EMBEDDING
from anyshard.model.token_rows import token_rows
from anyshard.model.vocabulary import VocabParallelHead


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

    @property
    def vocabulary(self) -> VocabParallelHead:
        assert self.heads.vocabulary is not None, "the model has no language-model head"
        return self.heads.vocabulary if self.adapters else replace(self.heads.vocabulary, new_words=None)

    def logits(self, at: Tensor) -> Tensor:
        """-> [n, this rank's rows of the vocabulary]. For generation, which has no context parallelism."""
        return self.vocabulary.logits(self._features(self.hidden.index_select(0, at)))

    def cross_entropy(self, weights: Tensor, loss_scale: float = 1.0) -> Tensor:
        """Return the sum over the scored tokens, as `VocabParallelHead.cross_entropy` does. weights: [scored]."""
        own = self.vocabulary.cross_entropy(self._scored, self._labels, weights[self.share.scored], loss_scale)
        return summed(self.share.group, own)

    def cross_entropy_by_depth(self, weights: Tensor, loss_scale: float = 1.0) -> Tensor:
        """weights: [1 + depths, scored] -> [1 + depths]: `cross_entropy`, and the same of each extra depth.

        The output matrix is used once for all, so a backward pass through any of them gives the gradient of their sum.
        """
        states = enumerate((self.hidden, *self.ahead))
        rows, scored = zip(*(self.share.rows_before_scored(hidden, depth) for depth, hidden in states))
        labels = torch.cat([self.share.whole.labels[own] for own in scored])
        own_weights = torch.cat([weights[depth, own] for depth, own in enumerate(scored)])
        terms = self.vocabulary.cross_entropies(self._features(torch.cat(rows)), labels, own_weights, loss_scale)
        return summed(self.share.group, torch.stack([part.sum() for part in terms.split([len(r) for r in rows])]))

    def log_probs(self, temperature: float = 1.0) -> Tensor:
        """-> [scored], float32: those of the labels."""
        return self.share.join_scored(self.vocabulary.log_probs(self._scored, self._labels, temperature))

    def most_likely(self) -> Tensor:
        """-> [scored]: ids."""
        return self.share.join_scored(self.vocabulary.most_likely(self._scored))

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

    @cached_property
    def _scored(self) -> Tensor:
        return self._features(self.share.scored_rows(self.hidden))

    @property
    def _labels(self) -> Tensor:
        return self.share.whole.labels[self.share.scored]

    def _features(self, hidden: Tensor) -> Tensor:
        """[n, h] -> [n, h]: what the output matrix multiplies."""
        heads = self.heads
        if heads.head_norm and (activation := heads.architecture.head_transform):
            transformed = heads.dense["head_transform"](hidden)
            hidden = heads.head_norm(heads.kernels.activate(transformed, None, activation, False))
        return hidden
