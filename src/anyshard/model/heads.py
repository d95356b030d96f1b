"""The model's output: the final norm, and the heads that objectives read."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from anyshard.kernels.hashing import site_key
from anyshard.model.builder import StageBuilder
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
            self.vocabulary = VocabParallelHead(matrix, bias, builder.mesh.tp, self.kernels, new_words)


@dataclass(frozen=True)
class Output:
    """What the last stage returns. Each method takes `at`: [n], the indices of the tokens to read."""

    hidden: Tensor
    """[tokens, h], after the final norm; the same on every tensor-parallel rank."""
    heads: Heads
    dropout_keys: Tensor
    adapters: bool = True

    @property
    def vocabulary(self) -> VocabParallelHead:
        assert self.heads.vocabulary is not None, "the model has no language-model head"
        return self.heads.vocabulary if self.adapters else replace(self.heads.vocabulary, new_words=None)

    def features(self, at: Tensor) -> Tensor:
        """-> [n, h]: what the output matrix multiplies."""
        hidden, heads = self.hidden.index_select(0, at), self.heads
        if heads.head_norm and (activation := heads.architecture.head_transform):
            transformed = heads.dense["head_transform"](hidden)
            hidden = heads.head_norm(heads.kernels.activate(transformed, None, activation, False))
        return hidden

    def log_probs(self, at: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
        """-> [n], float32."""
        return self.vocabulary.log_probs(self.features(at), labels, temperature)

    def scores(self, at: Tensor) -> Tensor:
        """-> [n], float32: rewards or values."""
        hidden, dense = self.hidden.index_select(0, at), self.heads.dense
        if "score_hidden" in dense:
            hidden = dense["score_hidden"](hidden).relu()
        return dense["score"](hidden)[:, 0].float()

    def pooled_logits(self, at: Tensor, head: str) -> Tensor:
        """-> [n, classes], float32, from the "sentence_head" or the "classifier" on the pooler."""
        pooled = torch.tanh(self.heads.dense["pooler"](self.hidden.index_select(0, at)))
        if head == "classifier" and self.heads.training and (probability := self.heads.architecture.hidden_dropout):
            pooled = self.heads.kernels.dropout(pooled, probability, self.dropout_keys[at], site_key(head), 0)
        return self.heads.dense[head](pooled).float()
