"""Log-probabilities over a vocabulary that is split across ranks, in chunks, so that full logits never exist."""

from collections.abc import Iterable, Iterator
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
        return Logits(self, hidden, labels).statistics(temperature)[0]

    def cross_entropy(self, hidden: Tensor, labels: Tensor, weights: Tensor, loss_scale: float = 1.0) -> Tensor:
        """Return the sum of weights: [n] times cross-entropies; see `Logits.cross_entropies`."""
        return Logits(self, hidden, labels).cross_entropies(weights, loss_scale)[0].sum()

    def most_likely(self, hidden: Tensor) -> Tensor:
        """hidden: [n, h] -> [n]: the ids with the largest logits."""
        best = []
        for tokens in self.chunks(hidden):
            value, row = self.block_of_logits(hidden[tokens], slice(None)).max(dim=1)
            values, ids = self.group.stack(value.float()), self.group.stack(row + self.rows.start)
            best.append(ids.gather(0, values.argmax(dim=0, keepdim=True))[0])
        return torch.cat(best) if best else hidden.new_zeros(0, dtype=torch.long)

    def chunks(self, hidden: Tensor, sets: int = 1) -> list[slice]:
        """Cut the tokens evenly, and alike on every rank. sets: how many sets of logits exist at once."""
        rows = -(-self.size // self.group.size)
        return self.kernels.logit_blocks.chunks(len(hidden), rows, sets * hidden.element_size())

    @property
    def size(self) -> int:
        return self.weight.slots[0].spec.shape[0]

    @property
    def params(self) -> list[Param]:
        return [param for param in (self.weight, self.bias, self.new_words and self.new_words.param) if param]

    def softmax(self, logits: Tensor, labels: Tensor, rows: slice, temperature: float = 1.0) -> Softmax:
        """logits: from `block_of_logits`. The scale costs no pass of its own: it moves into the temperature and cap."""
        cap = self.cap / self.scale if self.cap else None
        return self.kernels.softmax(logits, labels, self.rows.start + rows.start, temperature / self.scale, cap)

    def backpropagate(self, hidden: Tensor, gradients: Iterable[tuple[slice, Tensor]]) -> Tensor:
        """gradients: every block's rows, and that of its logits: [n, rows]. Returns this rank's part of hidden's."""
        weight, bias, products, total = self.weight, self.bias, self.kernels.products, None
        for rows, gradient in gradients:
            part = products.multiply(gradient, weight.parameter.detach()[rows].T)
            if self.new_words:
                self.new_words.backpropagate(gradient, hidden, rows, part)
            total = part if total is None else total.float().add_(part)
            if weight.gradient is not None:
                products.add_weight_gradient(weight.gradient[rows], gradient, hidden, not weight.written)
            if bias and bias.gradient is not None:
                bias.zeroed_gradient()[rows] += gradient.sum(dim=0, dtype=torch.float32)
        weight.written = True
        assert total is not None
        return total

    def finish_backward(self, hidden_gradient: Tensor) -> Tensor:
        """Call it once all chunks have been through `backpropagate`. Returns the sum of the ranks' parts: [n, h]."""
        for param in self.params:
            if param.gradient is not None:
                param.zeroed_gradient()
                param.gradient_added(announce=False)
        return self.group.all_reduce(hidden_gradient)


class Logits:
    """The logits of n tokens, which are only ever computed in chunks. A loss may read them any number of times."""

    def __init__(self, head: VocabParallelHead, hidden: Tensor, labels: Tensor) -> None:
        """hidden: [n, h], labels: [n]"""
        self.head, self.labels = head, labels
        self.hidden: Tensor = _OneUse.apply(hidden, head, *(param.parameter for param in head.params))

    def statistics(self, temperature: float = 1.0, entropy: bool = False) -> Tensor:
        """-> [2 or 3, n], float32: the labels' log-probabilities, the log-sums and, if asked for, the entropies.

        They are differentiable. The backward pass computes the logits again, once for all of them.
        """
        return _Statistics.apply(self.hidden, self.labels, temperature, entropy, self.head)

    def cross_entropies(
        self, weights: Tensor, loss_scale: float, z_weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return weights: [n] times cross-entropies, with one product fewer than through `statistics`; and those.

        The output matrix gets its gradient at once, and a backward pass through any of the terms gives that of their
        sum. So they must reach it as plain terms of the loss, which is multiplied by `loss_scale` and by nothing else.
        The gradient also holds that of z_weights: [n] times the squared log-sums. The statistics have none.
        """
        if not torch.is_grad_enabled():
            statistics = self.statistics()
            return -statistics[0] * weights, statistics
        statistics, hidden_gradient = weights.new_empty(2, len(weights)), torch.empty_like(self.hidden)
        with torch.no_grad():
            scaled = weights * loss_scale
            for tokens in self.head.chunks(self.hidden):
                chunk = _Chunk(self.head, self.hidden[tokens], self.labels[tokens], 1.0, keep=True)
                statistics[:, tokens], mass = chunk.statistics, None
                if z_weights is not None:
                    mass = scaled[tokens] + 2 * loss_scale * z_weights[tokens] * chunk.statistics[1]
                hidden_gradient[tokens] = chunk.backpropagate(scaled[tokens], mass)
            hidden_gradient = self.head.finish_backward(hidden_gradient)
        return self.with_gradient(-statistics[0] * weights, hidden_gradient), statistics

    def with_gradient(self, terms: Tensor, hidden_gradient: Tensor) -> Tensor:
        """Return `terms`, such that a backward pass through any of them sends on hidden_gradient: [n, h]."""
        return _KnownGradient.apply(self.hidden, terms, hidden_gradient)


class _Chunk:
    """The softmax of one chunk of tokens, held in blocks of the vocabulary."""

    def __init__(
        self,
        head: VocabParallelHead,
        hidden: Tensor,
        labels: Tensor,
        temperature: float,
        keep: bool,
        entropy: bool = False,
    ) -> None:
        self._head, self._hidden = head, hidden
        self._blocks: list[tuple[slice, Softmax]] = []
        sums = []
        for rows in head.kernels.logit_blocks.blocks(len(head.rows)):
            softmax = head.softmax(head.block_of_logits(hidden, rows), labels, rows, temperature)
            sums.append(torch.cat([softmax.sums, softmax.entropy()[None]]) if entropy else softmax.sums)
            if keep:
                self._blocks.append((rows, softmax))
        self.statistics = joined_statistics(sums, head.group)

    def backpropagate(self, weights: Tensor, mass: Tensor | None = None, tilt: Tensor | None = None) -> Tensor:
        """Takes the arguments of `Softmax.gradient`. Returns this rank's part of hidden's gradient: [n, h]."""

        def gradients() -> Iterator[tuple[slice, Tensor]]:
            while self._blocks:
                rows, softmax = self._blocks.pop()
                yield rows, softmax.gradient(self.statistics[1], weights, mass, tilt)

        return self._head.backpropagate(self._hidden, gradients())


def joined_statistics(sums: list[Tensor], group: Group) -> Tensor:
    """sums: each block's `Softmax.sums`, with its entropy or without -> `Logits.statistics`, over all ranks."""
    log_sums, label_logits, *entropy = _joined(group.stack(_joined(torch.stack(sums))))
    return torch.stack([label_logits - log_sums, log_sums, *entropy])


def _joined(sums: Tensor) -> Tensor:
    """[parts of the vocabulary, 2 or 3, n] -> [2 or 3, n]"""
    if len(sums) == 1:
        return sums[0]
    joined = [sums[:, 0].logsumexp(dim=0), sums[:, 1].sum(dim=0)]
    if sums.shape[1] == 3:
        # The entropy of choosing a part, and then that of choosing within it.
        log_shares = sums[:, 0].log_softmax(dim=0)
        joined.append((log_shares.exp() * (sums[:, 2] - log_shares)).sum(dim=0))
    return torch.stack(joined)


class _OneUse(torch.autograd.Function):
    """A gradient's reduction starts after one use for each micro-batch, so all readings must count as one."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: VocabParallelHead, *parameters: Tensor) -> Tensor:
        ctx.params = head.params
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        for param in ctx.params:
            if param.on_gradient:
                param.on_gradient()
        return gradient, None, *[None] * len(ctx.params)


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, labels: Tensor, temperature: float, entropy: bool, head: VocabParallelHead
    ) -> Tensor:
        statistics = hidden.new_empty(2 + entropy, len(hidden), dtype=torch.float32)
        for tokens in head.chunks(hidden):
            statistics[:, tokens] = _Chunk(head, hidden[tokens], labels[tokens], temperature, False, entropy).statistics
        ctx.save_for_backward(hidden, labels, statistics[2].clone() if entropy else None)
        ctx.temperature, ctx.head = temperature, head
        return statistics

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        hidden, labels, entropies = ctx.saved_tensors
        factors = [-gradient[0], gradient[1] - gradient[0]]
        if entropies is not None:
            # An entropy H has the gradient -p x (H + log p).
            factors = [factors[0], factors[1] - gradient[2] * entropies, -gradient[2]]
        hidden_gradient = torch.empty_like(hidden)
        for tokens in ctx.head.chunks(hidden):
            chunk = _Chunk(ctx.head, hidden[tokens], labels[tokens], ctx.temperature, keep=True)
            hidden_gradient[tokens] = chunk.backpropagate(*(factor[tokens] for factor in factors))
        return ctx.head.finish_backward(hidden_gradient), None, None, None, None


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, terms: Tensor, hidden_gradient: Tensor) -> Tensor:
        ctx.save_for_backward(hidden_gradient)
        return terms.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.saved_tensors[0], None, None
