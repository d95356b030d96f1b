"""The divergence between a student's and a teacher's softmax, on one block of the vocabulary, in plain PyTorch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_LOG2_E = math.log2(math.e)


class Shaping(NamedTuple):
    """What turns products into logits: the soft cap, if there is one, and then the temperature."""

    temperature: float
    cap: float | None


class PlainDivergence:
    """With p the teacher's and q the student's probabilities, each divergence has the gradient q x (g - mean of g).

    The mean is under q. For KL(p, q), g is -p/q, and for KL(q, p) it is log q/p. For the Jensen-Shannon divergence
    with the mixture m, it is (1 - beta) x log q/m.
    """

    def __init__(self, student: Tensor, teacher: Tensor, shapings: tuple[Shaping, Shaping], beta: float) -> None:
        self._dtype, self._beta, (self._temperature, cap) = student.dtype, beta, shapings[0]
        self._logits = [_shaped(student, shapings[0]), _shaped(teacher, shapings[1])]
        self._slope = 1 - (self._logits[0] * (self._temperature / cap)).square() if cap else None
        self.log_sums = torch.stack([_log_sum(logits) for logits in self._logits])

    def terms(self, log_sums: Tensor) -> Tensor:
        log_q, log_p = (self._logits.pop(0).sub_(log_sum[:, None]) for log_sum in log_sums)
        beta, q = self._beta, _exp(log_q)
        if beta == 0:
            p = _exp(log_p)
            divergence = log_p.sub_(log_q).mul_(p).sum(dim=1)
            weighted = p.neg_()
        elif beta == 1:
            weighted = log_q.sub_(log_p).mul_(q)
            divergence = weighted.sum(dim=1)
        else:
            log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
            weighted = log_q.sub_(log_m).mul_(q).mul_(1 - beta)
            divergence = weighted.sum(dim=1) + beta * _exp(log_p).mul_(log_p.sub_(log_m)).sum(dim=1)
        self._q, self._weighted = q, weighted
        return torch.stack([divergence, weighted.sum(dim=1)])

    def gradient(self, means: Tensor, weights: Tensor) -> Tensor:
        gradient = self._weighted.addcmul_(self._q, means[:, None], value=-1).mul_(weights[:, None] / self._temperature)
        return (gradient if self._slope is None else gradient.mul_(self._slope)).to(self._dtype)


def _shaped(products: Tensor, shaping: Shaping) -> Tensor:
    logits = products.float()
    if shaping.cap:
        return logits.div_(shaping.cap).tanh_().mul_(shaping.cap / shaping.temperature)
    return logits if shaping.temperature == 1 else logits.div_(shaping.temperature)


def _exp(x: Tensor) -> Tensor:
    # exp2 is PyTorch's own vector code; exp goes to MKL, which is three times slower on AMD processors.
    return (x * _LOG2_E).exp2_()


def _log_sum(logits: Tensor) -> Tensor:
    peak = logits.amax(dim=1, keepdim=True)
    return (logits - peak).mul_(_LOG2_E).exp2_().sum(dim=1).log_().add_(peak[:, 0])
