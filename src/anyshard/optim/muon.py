"""Muon: a step along the orthogonalized momentum of each whole matrix."""

from collections.abc import Iterable

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.config.optimizer import OptimizerConfig
from anyshard.layout.specs import TensorSpec
from anyshard.optim.groups import muon_tensors
from anyshard.optim.matrices import stacks_of
from anyshard.optim.newton_schulz import iteration_dtype, orthogonalize, scale_of, steps_of
from anyshard.optim.update import Rule, Update
from anyshard.optim.whole import WholeMatrices
from anyshard.state.optimizer_state import OptimizerState, Updated
from anyshard.state.parameters import Parameters


class Muon:
    """The momentum is sharded like any other state. Only the direction travels, in the memory of the gradient.

    Each matrix is orthogonalized once, so its copies cannot part. For the same reason each operation on a rank's own
    elements rounds once: a fused one would round differently at the ends of each thread's share.
    """

    def __init__(
        self, config: OptimizerConfig, mesh: Mesh, parameters: Parameters, specs: Iterable[TensorSpec], rest: Rule
    ) -> None:
        """specs: those of the whole model. rest: the rule for what is no matrix of a block."""
        self._config, self._rest, self._steps = config, rest, steps_of(config)
        stacks, dtype = stacks_of(muon_tensors(config, specs), config), iteration_dtype(config, parameters.dtype)
        self._matrices = WholeMatrices(mesh, stacks, parameters.optimizer_state.muon_gradients(), dtype)

    def __call__(self, state: OptimizerState, update: Update) -> None:
        skip, go, beta = update.skip.bool(), 1 - update.skip, self._config.muon_momentum
        old_share, new_share = torch.where(skip, 1.0, beta), (1 - beta) / update.divisor
        for own in state.of_muon("state"):
            self._advance(own, old_share, new_share, skip)
        self._matrices.apply(self._orthogonalize)
        for own in state.of_muon("master"):
            lr, weight_decay = update.rates.of(own)
            if weight_decay:
                own.master.mul_(torch.where(skip, 1.0, 1 - lr * weight_decay))
            own.master.sub_(own.gradients.mul_(go * lr))
            own.round_weights()
        self._rest(state, update)

    def _advance(self, own: Updated, old_share: Tensor, new_share: Tensor, skip: Tensor) -> None:
        """Update the momentum, and overwrite the gradients with what is to be orthogonalized."""
        added = own.gradients.mul_(new_share).masked_fill_(skip, 0)
        momentum = own.state["momentum"].mul_(old_share).add_(added)
        if self._config.muon_use_nesterov and (beta := self._config.muon_momentum):
            # added + beta * momentum, without the memory for a product the size of a bucket.
            added.div_(beta).add_(momentum).mul_(beta)
        else:
            added.copy_(momentum)

    def _orthogonalize(self, matrices: Tensor) -> None:
        orthogonalize(matrices, self._steps, scale_of(self._config, *matrices.shape[1:]))
