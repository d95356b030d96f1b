"""An update by a user's rule. It is made on all ranks or on none."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.config.optimizer import OptimizerConfig
from anyshard.extension.faults import Faults, shaped
from anyshard.extension.kinds import RULE_ARGUMENTS, arguments_of
from anyshard.layout.specs import TensorSpec
from anyshard.optim.groups import muon_tensors
from anyshard.optim.matrices import stacks_of
from anyshard.optim.update import Rule, Update
from anyshard.optim.whole import WholeMatrices
from anyshard.state.optimizer_state import OptimizerState, Updated
from anyshard.state.parameters import Parameters


class UsersRule:
    """Its tensors are treated as Muon's are: the direction takes the gradient's memory, and then the step is made.

    In between the ranks vote, and the host waits for that. After a failure, the state goes back to a copy.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        mesh: Mesh,
        parameters: Parameters,
        specs: Iterable[TensorSpec],
        rest: Rule,
        faults: Faults,
    ) -> None:
        """specs: those of the whole model. rest: the rule for the tensors that the user's does not take."""
        assert config.rule is not None
        self._rule, self._rest, self._mesh, self._faults = config.rule, rest, mesh, faults
        self._name = type(self._rule).__name__
        self._arguments = arguments_of(type(self._rule), "direction", (*RULE_ARGUMENTS, *self._rule.state))
        self._matrices = None
        if self._rule.matrix:
            separately = dataclasses.replace(config, muon_split_gate_up=True, muon_no_split_qkv=False)
            stacks = stacks_of(muon_tensors(config, specs), separately)
            self._matrices = WholeMatrices(mesh, stacks, parameters.optimizer_state.muon_gradients(), torch.float32)

    def __call__(self, state: OptimizerState, update: Update) -> None:
        if update.skip:
            return
        state.settle()
        kept = [(values, values.clone()) for run in state.runs if run.treatment.muon for values in run.state.values()]
        with self._faults.deferred():
            for own in state.of_muon("both"):
                self._faults.attempt(partial(self._direct, own, update))
            if self._matrices:
                self._matrices.apply(lambda batch: self._faults.attempt(partial(self._change_whole, batch)))
        if self._mesh.world.all_reduce(self._faults.flag(self._mesh.device).float()[None]):
            state.settle()
            for values, before in kept:
                values.copy_(before)
            self._faults.stopped_update = True
            update.skip.fill_(1)
            return
        for own in state.of_muon("master"):
            lr, weight_decay = update.rates.of(own)
            if weight_decay:
                own.master.mul_(1 - lr * weight_decay)
            own.master.sub_(own.gradients.mul_(lr))
            own.round_weights()
        self._rest(state, update)

    def _direct(self, own: Updated, update: Update) -> None:
        """Overwrite the gradients with the direction, in pieces that leave out the gaps between tensors."""
        flat = {"gradient": own.gradients.div_(update.divisor), "weight": own.master, **own.state}
        method = f"{self._name}.direction"
        for boxes in zip(*(own.bucket.cut(values, own.elements) for values in flat.values())):
            pieces = {kind: held.tensor.view(-1) for kind, held in zip(flat, boxes)}
            offered: dict[str, Any] = {"step": update.number_for(own), "lr": update.rates.of(own)[0], **pieces}
            offered["name"] = boxes[0].name
            if "weight" in self._arguments:
                offered["weight"] = pieces["weight"].clone()
            result = self._rule.direction(**{name: offered[name] for name in self._arguments})
            gradient = pieces["gradient"]
            gradient.copy_(shaped(f"the result of {method}", result, gradient.shape, "like the gradient"))
        self._faults.watch(f"the result of {method}", [own.gradients])
        self._faults.watch(f"the state of {method}", list(own.state.values()))

    def _change_whole(self, matrices: Tensor) -> None:
        """matrices: [n, rows, columns]."""
        assert self._rule.matrix is not None
        what = f"the result of {self._name}.matrix"
        for matrix in matrices:
            result = shaped(what, self._rule.matrix(matrix.clone()), matrix.shape, "like its argument")
            # A NaN in the argument is the fault of `direction`, perhaps on another rank.
            self._faults.watch(what, [result], [matrix])
            matrix.copy_(result)
