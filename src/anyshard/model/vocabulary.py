"""Log-probabilities over a vocabulary that is split across ranks, in chunks, so that full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyshard.comm.group import Group
from anyshard.kernels.interface import Kernels, Softmax
from anyshard.model.token_rows import TokenRows
from anyshard.state.param import Param


@dataclass(frozen=True)
class VocabParallelHead:
    """This rank's rows of the output matrix."""

    weight: Param
    bias: Param | None
    group: Group
    kernels: Kernels
    new_words: TokenRows | None = None
    scale: float = 1.0
    cap: float | None = None
    """A logit is the product times the scale, under this soft cap."""

    @property
    def rows(self) -> range:
        return self.weight.slots[0].box.along(0)

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden: [n, h] -> [n, this rank's rows], float32, without a gradient."""
        if self.weight.packed is None:
            logits = self.block_of_logits(hidden, slice(None)).float()
        else:
            bias = self.bias.parameter.detach() if self.bias else None
            logits = self.kernels.products.multiply(hidden.detach(), self.weight.packed, bias)
            if self.new_words:
                logits = self.new_words.add_logits(logits, hidden.detach(), slice(None))
        if self.cap:
            return logits.float().mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.float().mul_(self.scale)

    def block_of_logits(self, hidden: Tensor, rows: slice) -> Tensor:
        """-> [n, rows], in the precision of `hidden`, before the scale and the cap."""
        bias = self.bias.parameter.detach()[rows] if self.bias else None
        logits = self.kernels.products.multiply(hidden.detach(), self.weight.parameter.detach()[rows], bias)
        return self.new_words.add_logits(logits, hidden.detach(), rows) if self.new_words else logits

    def log_probs(self, hidden: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
        """hidden: [n, h], labels: [n] -> [n], differentiable. The backward pass computes the logits again."""
        return _LogProbs.apply(hidden, self.weight.parameter, labels, temperature, self)

    def cross_entropy(self, hidden: Tensor, labels: Tensor, weights: Tensor, loss_scale: float = 1.0) -> Tensor:
        """Return the sum of weights: [n] times cross-entropies, with one product fewer than through `log_probs`.

        The output matrix gets its gradient at once. So the result must reach the backward pass as a plain term of
        the loss, which is then multiplied by `loss_scale` and by nothing else.
        """
        return self.cross_entropies(hidden, labels, weights, loss_scale).sum()

    def cross_entropies(self, hidden: Tensor, labels: Tensor, weights: Tensor, loss_scale: float) -> Tensor:
        """-> [n]: the terms of `cross_entropy`. A backward pass through any of them gives the gradient of their sum."""
        if not torch.is_grad_enabled():
            return -self.log_probs(hidden, labels) * weights
        return _CrossEntropy.apply(hidden, self.weight.parameter, labels, weights, loss_scale, self)

    def most_likely(self, hidden: Tensor) -> Tensor:
        """hidden: [n, h] -> [n]: the ids with the largest logits."""
        best = []
        for tokens in self.chunks(hidden):
            value, row = self.block_of_logits(hidden[tokens], slice(None)).max(dim=1)
            values, ids = self.group.stack(value.float()), self.group.stack(row + self.rows.start)
            best.append(ids.gather(0, values.argmax(dim=0, keepdim=True))[0])
        return torch.cat(best) if best else hidden.new_zeros(0, dtype=torch.long)

    def chunks(self, hidden: Tensor) -> list[slice]:
        """Cut the tokens evenly, and alike on every rank."""
        return self.kernels.logit_blocks.chunks(len(hidden), -(-self.size // self.group.size), hidden.element_size())

    @property
    def size(self) -> int:
        return self.weight.slots[0].spec.shape[0]


class _Chunk:
    """The softmax of one chunk of tokens, held in blocks of the vocabulary."""

    def __init__(
        self, vocabulary: VocabParallelHead, hidden: Tensor, labels: Tensor, temperature: float, keep: bool
    ) -> None:
        self._vocabulary, self._hidden, kernels = vocabulary, hidden, vocabulary.kernels
        self._blocks: list[tuple[slice, Softmax]] = []
        # The scale costs no pass of its own: it moves into the temperature and the cap.
        temperature /= vocabulary.scale
        cap = vocabulary.cap / vocabulary.scale if vocabulary.cap else None
        sums = []
        for rows in kernels.logit_blocks.blocks(len(vocabulary.rows)):
            first_id = vocabulary.rows.start + rows.start
            softmax = kernels.softmax(vocabulary.block_of_logits(hidden, rows), labels, first_id, temperature, cap)
            sums.append(softmax.sums)
            if keep:
                self._blocks.append((rows, softmax))
        self._log_sums, label_logits = _joined(vocabulary.group.stack(_joined(torch.stack(sums))))
        self.log_probs = label_logits - self._log_sums

    def backpropagate(self, weights: Tensor) -> Tensor:
        """Take the gradient of the sum of weights: [n] times cross-entropies. Returns this rank's part: [n, h]."""
        weight, bias, products = self._vocabulary.weight, self._vocabulary.bias, self._vocabulary.kernels.products
        total = None
        while self._blocks:
            rows, softmax = self._blocks.pop()
            gradient = softmax.gradient(self._log_sums, weights)
            part = products.multiply(gradient, weight.parameter.detach()[rows].T)
            if new_words := self._vocabulary.new_words:
                new_words.backpropagate(gradient, self._hidden, rows, part)
            total = part if total is None else total.float().add_(part)
            if weight.gradient is not None:
                products.add_weight_gradient(weight.gradient[rows], gradient, self._hidden, not weight.written)
            if bias and bias.gradient is not None:
                bias.zeroed_gradient()[rows] += gradient.sum(dim=0, dtype=torch.float32)
        weight.written = True
        assert total is not None
        return total


def _joined(sums: Tensor) -> Tensor:
    """[parts of the vocabulary, 2, n] -> [2, n]; see `Softmax.sums`."""
    return sums[0] if len(sums) == 1 else torch.stack([sums[:, 0].logsumexp(dim=0), sums[:, 1].sum(dim=0)])


def _backpropagate(
    vocabulary: VocabParallelHead, hidden: Tensor, labels: Tensor, weights: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities: [n] and the gradient of `hidden`, having added the output matrix's own."""
    log_probs, hidden_gradient = torch.empty_like(weights), torch.empty_like(hidden)
    for tokens in vocabulary.chunks(hidden):
        chunk = _Chunk(vocabulary, hidden[tokens], labels[tokens], temperature, keep=True)
        log_probs[tokens], hidden_gradient[tokens] = chunk.log_probs, chunk.backpropagate(weights[tokens])
    for param in (vocabulary.weight, vocabulary.bias, vocabulary.new_words and vocabulary.new_words.param):
        if param and param.gradient is not None:
            param.zeroed_gradient()
            param.gradient_added()
    return log_probs, vocabulary.group.all_reduce(hidden_gradient)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, _: Tensor, labels: Tensor, temperature: float, vocabulary: VocabParallelHead
    ) -> Tensor:
        ctx.save_for_backward(hidden, labels)
        ctx.temperature, ctx.vocabulary = temperature, vocabulary
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for tokens in vocabulary.chunks(hidden):
            log_probs[tokens] = _Chunk(vocabulary, hidden[tokens], labels[tokens], temperature, keep=False).log_probs
        return log_probs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, labels = ctx.saved_tensors
        return _backpropagate(ctx.vocabulary, hidden, labels, -gradient, ctx.temperature)[1], None, None, None, None


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        _: Tensor,
        labels: Tensor,
        weights: Tensor,
        loss_scale: float,
        vocabulary: VocabParallelHead,
    ) -> Tensor:
        log_probs, hidden_gradient = _backpropagate(vocabulary, hidden, labels, weights * loss_scale, 1.0)
        ctx.save_for_backward(hidden_gradient)
        return -log_probs * weights

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.saved_tensors[0], None, None, None, None, None
