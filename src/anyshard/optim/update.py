"""What an update rule is given."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from anyshard.state.optimizer_state import OptimizerState, Updated


@dataclass(frozen=True)
class Rates:
    lr: float
    decoupled_lr: float
    weight_decay: float

    def of(self, own: Updated) -> tuple[float, float]:
        """Return the learning rate and the weight decay of some elements."""
        kind, treatment = own.bucket.kind, own.treatment
        lr = (self.decoupled_lr if kind.decoupled else self.lr) * treatment.lr_mult
        if treatment.weight_decay is not None:
            return lr, treatment.weight_decay
        return lr, self.weight_decay * (kind.decays if treatment.wd_mult is None else treatment.wd_mult)


@dataclass(frozen=True)
class Update:
    """The scalars stay on the device, so that the host need not wait for the gradient norm."""

    number: int
    """1 for the first update."""
    rates: Rates
    divisor: Tensor
    """Undoes the loss scale and clips."""
    skip: Tensor
    """1.0 to leave weights and state as they are."""

    def number_for(self, own: Updated) -> int:
        """Return the number of this update for some elements, which may have been frozen at first."""
        return self.number - own.treatment.missed_steps


class Rule(Protocol):
    def __call__(self, state: OptimizerState, update: Update) -> None:
        """Update the master weights, and the 16-bit weights that they stand behind. May spoil the gradients."""
