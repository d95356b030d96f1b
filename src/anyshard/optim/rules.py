"""The update rules, applied to flat buckets."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from anyshard.comm.mesh import Mesh
from anyshard.config.optimizer import OptimizerConfig
from anyshard.extension.faults import Faults
from anyshard.kernels.interface import AdamStep, Kernels
from anyshard.layout.specs import TensorSpec
from anyshard.optim.groups import treatment_of
from anyshard.optim.muon import Muon
from anyshard.optim.update import Rule, Update
from anyshard.optim.users_rule import UsersRule
from anyshard.state.buckets import overlap
from anyshard.state.optimizer_state import OptimizerState, Updated
from anyshard.state.parameters import Parameters


@dataclass(frozen=True)
class AdamW:
    config: OptimizerConfig
    kernels: Kernels

    def __call__(self, state: OptimizerState, update: Update) -> None:
        settings = self.config.adam_beta1, self.config.adam_beta2, self.config.adam_eps
        for own in state:
            step = AdamStep(update.number_for(own), *update.rates.of(own), *settings, update.divisor, update.skip)
            mean, square = own.state["exp_avg"], own.state["exp_avg_sq"]
            self.kernels.adamw(own.master, own.gradients, mean, square, own.weights, step)


@dataclass(frozen=True)
class Sgd:
    config: OptimizerConfig

    def __call__(self, state: OptimizerState, update: Update) -> None:
        for own in state:
            lr, weight_decay = update.rates.of(own)
            sgd(
                [own.master],
                [own.gradients],
                [own.state["momentum"]],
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
            own.round_weights()


class Lamb:
    """Adam's direction, scaled for each logical tensor by |weight| / |direction|, taken over all of its holders."""

    def __init__(self, config: OptimizerConfig, mesh: Mesh, parameters: Parameters) -> None:
        self._config, self._mesh, self._sums = config, mesh, parameters.sums
        own = [slot.name for bucket in parameters.trainable for slot, _ in bucket.slots()]
        names = sorted({name for held in mesh.host.gather_json(own if mesh.copies.rank == 0 else []) for name in held})
        self._index = {name: index for index, name in enumerate(names)}

    def __call__(self, state: OptimizerState, update: Update) -> None:
        go, device = 1 - update.skip, self._mesh.device
        squares = self._sums.terms(torch.zeros(len(self._index), 2, device=device))
        for own in state:
            direction = self._direction(own, update, go)
            for slot, offset in own.bucket.slots():
                span = _within(own, overlap(slot.owned, own.bucket.part, offset), offset)
                if span.start < span.stop:
                    for column, values in enumerate((own.master[span], direction[span])):
                        run = own.elements.start + span.start, values
                        squares[self._index[slot.name], column] += self._sums.squares([run], device)
        norms = self._sums.total(self._mesh.world.all_reduce(squares)).sqrt().float()
        trust = torch.where((norms > 0).all(dim=1), norms[:, 0] / norms[:, 1], 1.0)
        for own in state:
            lr, weight_decay = update.rates.of(own)
            if weight_decay:
                for slot, offset in own.bucket.slots():
                    own.gradients[_within(own, range(slot.box.numel), offset)] *= trust[self._index[slot.name]]
            own.master.sub_(own.gradients.mul_(go * lr))
            own.round_weights()

    def _direction(self, own: Updated, update: Update, go: Tensor) -> Tensor:
        """Update the moments, and overwrite the gradients with the direction of the step.

        Each operation rounds once. A fused one would round differently at the ends of each thread's share.
        """
        beta1, beta2, number = self._config.adam_beta1, self._config.adam_beta2, update.number_for(own)
        gradient = own.gradients.div_(update.divisor).masked_fill_(update.skip.bool(), 0)
        mean, square = own.state["exp_avg"], own.state["exp_avg_sq"]
        mean.add_((gradient - mean).mul_(go * (1 - beta1)))
        square.add_(gradient.square_().sub_(square).mul_(go * (1 - beta2)))
        root = torch.div(square, 1 - beta2**number, out=gradient).sqrt_().add_(self._config.adam_eps)
        direction = torch.div(mean, root, out=root).div_(1 - beta1**number)
        return direction.add_(own.master * update.rates.of(own)[1])


def _within(own: Updated, elements: range, offset: int) -> slice:
    """Return where some of a slot's elements lie in `own`, given the slot's offset in the bucket."""
    common = overlap(elements, own.elements, offset)
    start = offset + common.start - own.elements.start
    return slice(start, start + len(common))


def make_rule(
    config: OptimizerConfig,
    mesh: Mesh,
    parameters: Parameters,
    kernels: Kernels,
    specs: Iterable[TensorSpec],
    faults: Faults | None = None,
) -> Rule:
    """Give the parameters the rule's state, all zeros, and return the rule. specs: those of the whole model."""
    parameters.optimizer_state.allocate(partial(treatment_of, config))
    if config.rule:
        return UsersRule(config, mesh, parameters, specs, AdamW(config, kernels), faults or Faults())
    if config.name == "lamb":
        return Lamb(config, mesh, parameters)
    if config.name == "muon":
        return Muon(config, mesh, parameters, specs, AdamW(config, kernels))
    return Sgd(config) if config.name == "sgd" else AdamW(config, kernels)
