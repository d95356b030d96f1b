"""The update rules, applied to flat buckets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from anyshard.comm.mesh import Mesh
from anyshard.config.optimizer import STATE_KINDS, OptimizerConfig
from anyshard.kernels.interface import AdamStep, Kernels
from anyshard.state.buckets import Bucket, overlap


@dataclass(frozen=True)
class Rates:
    lr: float
    decoupled_lr: float
    weight_decay: float

    def of(self, bucket: Bucket) -> tuple[float, float]:
        """Return a bucket's learning rate and weight decay."""
        return self.decoupled_lr if bucket.kind.decoupled else self.lr, self.weight_decay * bucket.kind.decays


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


class Rule(Protocol):
    def __call__(self, buckets: Sequence[Bucket], update: Update) -> None:
        """Update the master weights, and the 16-bit weights that they stand behind."""


@dataclass(frozen=True)
class AdamW:
    config: OptimizerConfig
    kernels: Kernels

    def __call__(self, buckets: Sequence[Bucket], update: Update) -> None:
        settings = self.config.adam_beta1, self.config.adam_beta2, self.config.adam_eps
        for bucket in buckets:
            step = AdamStep(update.number, *update.rates.of(bucket), *settings, update.divisor, update.skip)
            mean, square = bucket.state["exp_avg"], bucket.state["exp_avg_sq"]
            self.kernels.adamw(bucket.master, bucket.own_gradients, mean, square, bucket.own_weights, step)


@dataclass(frozen=True)
class Sgd:
    config: OptimizerConfig

    def __call__(self, buckets: Sequence[Bucket], update: Update) -> None:
        for bucket in buckets:
            lr, weight_decay = update.rates.of(bucket)
            sgd(
                [bucket.master],
                [bucket.own_gradients],
                [bucket.state["momentum"]],
                weight_decay=weight_decay,
                momentum=self.config.sgd_momentum,
                lr=lr,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                fused=True,
                grad_scale=update.divisor,
                found_inf=update.skip,
            )
            bucket.round_weights()


class Lamb:
    """Adam's direction, scaled for each logical tensor by |weight| / |direction|, taken over all of its holders."""

    def __init__(self, config: OptimizerConfig, mesh: Mesh, buckets: Sequence[Bucket]) -> None:
        self._config, self._mesh = config, mesh
        own = [slot.name for bucket in buckets for slot, _ in bucket.slots()]
        names = sorted({name for held in mesh.host.gather_json(own if mesh.copies.rank == 0 else []) for name in held})
        self._index = {name: index for index, name in enumerate(names)}

    def __call__(self, buckets: Sequence[Bucket], update: Update) -> None:
        go = 1 - update.skip
        squares = torch.zeros(len(self._index), 2, dtype=torch.float64, device=self._mesh.device)
        for bucket in buckets:
            direction = self._direction(bucket, update, go)
            for slot, offset in bucket.slots():
                span = _local(bucket, overlap(slot.owned, bucket.part, offset), offset)
                for column, values in enumerate((bucket.master[span], direction[span])):
                    squares[self._index[slot.name], column] += values.square().sum()
        norms = self._mesh.world.all_reduce(squares).sqrt().float()
        trust = torch.where((norms > 0).all(dim=1), norms[:, 0] / norms[:, 1], 1.0)
        for bucket in buckets:
            lr, weight_decay = update.rates.of(bucket)
            direction = bucket.own_gradients
            if weight_decay:
                for slot, offset in bucket.slots():
                    span = _local(bucket, overlap(range(slot.box.numel), bucket.updated, offset), offset)
                    direction[span] *= trust[self._index[slot.name]]
            bucket.master.sub_(direction.mul_(go * lr))
            bucket.round_weights()

    def _direction(self, bucket: Bucket, update: Update, go: Tensor) -> Tensor:
        """Update the moments, and overwrite the gradients with the direction of the step."""
        beta1, beta2 = self._config.adam_beta1, self._config.adam_beta2
        gradient = bucket.own_gradients.div_(update.divisor).masked_fill_(update.skip.bool(), 0)
        mean = bucket.state["exp_avg"].lerp_(gradient, go * (1 - beta1))
        square = bucket.state["exp_avg_sq"].lerp_(gradient.square_(), go * (1 - beta2))
        root = torch.div(square, 1 - beta2**update.number, out=gradient).sqrt_().add_(self._config.adam_eps)
        direction = torch.div(mean, root, out=root).div_(1 - beta1**update.number)
        return direction.add_(bucket.master, alpha=update.rates.of(bucket)[1])


def _local(bucket: Bucket, elements: range, offset: int) -> slice:
    start = offset + elements.start - bucket.updated.start
    return slice(start, start + len(elements))


def make_rule(config: OptimizerConfig, mesh: Mesh, buckets: Sequence[Bucket], kernels: Kernels) -> Rule:
    """Give the buckets the rule's state, all zeros, and return the rule."""
    for bucket in buckets:
        bucket.state = {kind: torch.zeros_like(bucket.master) for kind in STATE_KINDS[config.name]}
    if config.name == "lamb":
        return Lamb(config, mesh, buckets)
    return Sgd(config) if config.name == "sgd" else AdamW(config, kernels)
