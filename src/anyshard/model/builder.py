"""Making a rank's parameters from the logical tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from anyshard.comm.collectives import TensorParallel
from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.kernels.interface import Kernels
from anyshard.layout.codes import held_form
from anyshard.layout.specs import TensorSpec, place
from anyshard.model.balancing import Balancer
from anyshard.state.param import Param, Unit, WeightGradients


class StageBuilder:
    """What every layer of one model on one rank shares while it is built and run."""

    def __init__(
        self,
        architecture: Architecture,
        specs: Mapping[str, TensorSpec],
        mesh: Mesh,
        config: ParallelConfig,
        kernels: Kernels,
    ) -> None:
        self.architecture, self.specs, self.mesh, self.config, self.kernels = architecture, specs, mesh, config, kernels
        self.tp = TensorParallel(mesh.tp, config.sequence_parallel and mesh.tp.size > 1)
        self.weight_gradients = WeightGradients()
        self.balancer = Balancer(architecture, mesh)
        self.units: list[Unit] = []
        self._params: dict[str, Param] = {}

    def begin_unit(self) -> Unit:
        """Return a unit that collects the parameters which are asked for from now on."""
        self.units.append(Unit([]))
        return self.units[-1]

    def param(self, *names: str) -> Param:
        """Return the parameter that stacks this rank's boxes of the named tensors. A tied one exists once."""
        if names[0] not in self._params:
            mesh, specs = self.mesh, [held_form(self.specs[name]) for name in names]
            slots = tuple(place(spec, mesh.layout, mesh.at, self.tp.sequence_parallel) for spec in specs)
            parameter = nn.Parameter(torch.empty(0, device=mesh.device), specs[0].trainable)
            dtype = torch.uint8 if specs[0].bits else torch.float32 if specs[0].role == "buffer" else None
            self._params[names[0]] = Param(parameter, slots, dtype)
        self.units[-1].params.append(self._params[names[0]])
        return self._params[names[0]]

    def activate(self, product: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the activation of the model's MLPs, as `Kernels.activate` does."""
        a = self.architecture
        return self.kernels.activate(product, bias, a.activation, a.gated, a.activation_clamp, a.glu_offset)

    def optional(self, *names: str) -> Param | None:
        return self.param(*names) if names[0] in self.specs else None
