"""A block of the softmax, held as float32 exponentials in the memory of its logits."""

import math

import torch
from torch import Tensor

_LOG2_E = math.log2(math.e)
_TINY = torch.finfo(torch.float32).tiny


class Softmax:
    def __init__(
        self, logits: Tensor, labels: Tensor, first_id: int, temperature: float, cap: float | None = None
    ) -> None:
        self._dtype, self._temperature = logits.dtype, temperature
        logits, self._slope = logits.float(), None
        if cap:
            squashed = logits.div_(cap).tanh_()
            self._slope = torch.addcmul(squashed.new_ones(()), squashed, squashed, value=-1)
            temperature /= cap
        if temperature != 1:
            logits.div_(temperature)
        column = labels[:, None] - first_id
        self._column = column.clamp(0, logits.shape[1] - 1)
        self._has_label = column == self._column
        label_logit = logits.gather(1, self._column) * self._has_label
        self._peak = logits.amax(dim=1, keepdim=True)
        # exp2 is PyTorch's own vector code; exp goes to MKL, which is three times slower on AMD processors.
        self._exponentials = torch.add(self._peak * -_LOG2_E, logits, alpha=_LOG2_E, out=logits).exp2_()
        self._total = self._exponentials.sum(dim=1, keepdim=True)
        self.sums = torch.stack([self._total.log().add_(self._peak), label_logit])[..., 0]

    def entropy(self) -> Tensor:
        return self._total.log()[:, 0] - self._exponents().mul_(self._exponentials).sum(dim=1) / self._total[:, 0]

    def gradient(
        self, log_sums: Tensor, weights: Tensor, mass: Tensor | None = None, tilt: Tensor | None = None
    ) -> Tensor:
        weights, shift = weights[:, None] / self._temperature, self._peak - log_sums[:, None]
        factor = weights if mass is None else mass[:, None] / self._temperature
        if tilt is None:
            factor = shift.exp_().mul_(factor)
        else:
            tilt, part = tilt[:, None] / self._temperature, shift.exp()
            factor = self._exponents().mul_(part * tilt).add_(part * (factor + tilt * shift))
        gradient = self._exponentials.mul_(factor)
        gradient.scatter_add_(1, self._column, -weights * self._has_label)
        return (gradient if self._slope is None else gradient.mul_(self._slope)).to(self._dtype)

    def _exponents(self) -> Tensor:
        """The logits less their peak, which are gone. An exponential that has underflowed counts for nothing anyway."""
        return self._exponentials.clamp(min=_TINY).log_()
