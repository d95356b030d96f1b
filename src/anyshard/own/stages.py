"""The stages of a user's model that one rank runs."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from anyshard.comm.mesh import Mesh
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import InputError
from anyshard.layout.specs import TensorSpec, place
from anyshard.model.protocol import StagedModel
from anyshard.model.recompute import recompute_groups, recomputed
from anyshard.model.split_modules.cuts import Cut
from anyshard.model.terms import Terms
from anyshard.own.anatomy import Anatomy, Weight, metrics_of
from anyshard.own.batches import Batch
from anyshard.own.casts import casting_again
from anyshard.own.draws import Draws
from anyshard.own.runner import Runner, shapes_depend_on_values, tensors_in
from anyshard.own.split import TaskSplit
from anyshard.own.wire import Wire, forms_of
from anyshard.state.param import Param, Unit, WeightGradients

_MOST_WIRES = 10_000


class OwnStages(StagedModel):
    """This rank's part of a user's model. Its weights stay in float32, and 16-bit runs use autocast."""

    def __init__(
        self,
        runner: Runner,
        anatomy: Anatomy,
        split: TaskSplit,
        mesh: Mesh,
        dtype: torch.dtype,
        config: ParallelConfig,
        only: range | None = None,
    ) -> None:
        """only: the sections whose weights to hold, if not all those of the stages."""
        self._runner, self._anatomy, self._mesh, self._dtype = runner, anatomy, mesh, dtype
        layout, weights = mesh.layout, anatomy.weights
        self._splitter, self._shares = split.splitter(mesh.tp, mesh.device), split.shares(mesh.tp)
        self.stages = {s: _Stage(self, layout.layers_of(s), config, mesh.in_step) for s in layout.stages_of(mesh.at.pp)}
        sections = only or [section for stage in self.stages for section in layout.layers_of(stage)]
        self._params = {
            name: _param(split.spec(name), weight, split.plan.tensors.get(name), mesh)
            for name, weight in sorted(weights.items(), key=lambda item: min(item[1].sections))
            if not weight.sections.isdisjoint(sections)
        }
        self._units = {s: Unit([p for n, p in self._params.items() if s in weights[n].sections]) for s in sections}
        self.units, self.weight_gradients = list(self._units.values()), WeightGradients()
        self.terms, self.weight_dtype = Terms(), torch.float32
        self._wires: dict[Any, Wire] = {}
        self._changing = [name for name in self._params if self._anatomy.weights[name].changes]
        self._changes: dict[str, Tensor] = {}
        self._counted: set[tuple[int, int]] = set()
        self._runner.become(self._splitter, mesh.device)

    def after_allocation(self) -> None:
        """Leave in the user's module this rank's weights and no others."""
        weights, values = self._anatomy.weights, {name: param.parameter.data for name, param in self._params.items()}
        # Sharded weights have memory only while their section runs.
        values = {name: value for name, value in values.items() if value.untyped_storage().nbytes()}
        # Parameters of their own, since the params' hooks would take away the gradients of plain PyTorch code.
        self._runner.rest_with(
            {n: nn.Parameter(v, weights[n].trainable) if weights[n].is_parameter else v for n, v in values.items()}
        )

    def run(self, sections: range, training: bool, batch: Batch, packed: Tensor | None = None) -> Tensor:
        """Return what the next section receives, or the metrics [metrics] after the last one."""
        weights = self._anatomy.weights
        own = {name: param for name, param in self._params.items() if not weights[name].sections.isdisjoint(sections)}
        for section in sections:
            self._units[section].gather()
        # Every micro-batch sees the buffers as they were at the start of the step.
        state = {name: s.parameter.clone() if weights[name].changes else s.parameter for name, s in own.items()}
        steady = {name: (t, t._version) for name, t in state.items() if not weights[name].changes}
        incoming = [] if packed is None else self.wire(sections.start, training, batch).unpack(packed)
        result = self._pass(sections, training, batch, incoming, state)
        for name, (tensor, version) in steady.items():
            if state[name] is not tensor or tensor._version != version:
                raise InputError(
                    f"the forward pass changed {name}, which it left alone on the first samples; "
                    "update a buffer in every training pass or in none."
                )
        if training and (sections.start, id(batch)) not in self._counted:
            self._counted.add((sections.start, id(batch)))
            for name in filter(own.__contains__, self._changing):
                change = (state[name].detach().double() - own[name].parameter.double()) * batch.weight
                self._changes[name] = self._changes.get(name, 0) + change
        if sections.stop == len(self._anatomy.sections):
            metrics = metrics_of(result)
            return torch.stack([metrics[name].float() for name in self._anatomy.metrics])
        wire, tensors = self.wire(sections.stop, training, batch), tensors_in(result)
        if forms_of(tensors) != wire.forms:
            raise shapes_depend_on_values(sections.stop)
        return wire.pack(tensors)

    def run_unit(self, sections: range, training: bool, batch: Batch, inputs: list[Tensor], again: bool) -> Tensor:
        """`run`, such that the backward pass finds the weights. again: keep only the inputs, and recompute."""
        unit, run = self._units[sections[-1]], partial(self.run, sections, training, batch)
        if again:
            output = recomputed(run, *inputs)
        else:
            casts = self._mesh.dense.zero == 3 and self._dtype != torch.float32
            with casting_again([param.parameter for param in unit.params]) if casts else nullcontext():
                output = run(*inputs)
        # The engine ends the last unit with the loss.
        if sections.stop < len(self._anatomy.sections):
            unit.ends_with(output)
        return output

    def wire(self, cut: int, training: bool, batch: Batch) -> Wire:
        """Return the form of what passes the cut before section `cut`."""
        key = cut, training, len(batch.sample_seeds), *map(_form_of_input, tree_leaves(batch.inputs))
        if key not in self._wires:
            if len(self._wires) >= _MOST_WIRES:
                self._wires.clear()
            self._wires[key] = Wire(tensors_in(self._pass(range(cut, cut), training, batch, (), {})))
        return self._wires[key]

    def empty(self, cut: int, training: bool, batch: Batch) -> Tensor:
        return self.wire(cut, training, batch).empty(self._mesh.device)

    @torch.no_grad()
    def after_step(self, batches: Sequence[Batch], updated: bool) -> None:
        """Move each changing buffer by the mean of its changes over all micro-batches."""
        changes, self._changes, self._counted = self._changes, {}, set()
        moving = [name for name in self._changing if not self._params[name].frozen]
        if not (moving and updated):
            return
        weight = sum(batch.weight for batch in batches)
        buffers = [self._params[name].parameter for name in moving]
        parts = [changes.get(n, torch.zeros_like(b, dtype=torch.float64)) for n, b in zip(moving, buffers)]
        sums = self._mesh.batch.all_reduce(
            torch.cat([*(part.flatten() for part in parts), parts[0].new_full((1,), weight)])
        )
        means = torch.where(sums[-1] > 0, sums[:-1] / sums[-1], 0.0).split([buffer.numel() for buffer in buffers])
        for buffer, mean in zip(buffers, means):
            value = buffer.double() + mean.view(buffer.shape)
            buffer.copy_(value if buffer.is_floating_point() else value.round())

    def _pass(
        self, sections: range, training: bool, batch: Batch, incoming: Sequence[Tensor], state: dict[str, Tensor]
    ) -> Any:
        if self._runner.splitter is not self._splitter:
            self._runner.become(self._splitter, self._mesh.device)
        self._runner.set_mode(training)
        draws = Draws(batch, self._anatomy.axes[training], self._shares[training])
        with torch.autocast(self._mesh.device.type, self._dtype, self._dtype != torch.float32):
            return self._runner.run(sections, batch, incoming, state, draws)


class _Stage(nn.Module):
    def __init__(self, owner: OwnStages, sections: range, config: ParallelConfig, streamed: bool) -> None:
        super().__init__()
        self._owner, self._sections = owner, sections
        self._groups = [(sections[part], again) for part, again in recompute_groups(len(sections), config)]
        if streamed:
            # Only one section's weights and gradients are whole at a time.
            self._groups = [(range(s, s + 1), again) for group, again in self._groups for s in group]

    def forward(self, hidden: Tensor | None, batch: Batch) -> Tensor | None:
        for sections, recompute in self._groups:
            inputs = [] if hidden is None else [hidden]
            hidden = self._owner.run_unit(sections, self.training, batch, inputs, recompute)
        return hidden

    def empty_input(self, batch: Batch) -> Tensor:
        return self._owner.empty(self._sections.start, self.training, batch)

    def empty_output(self, batch: Batch) -> Tensor:
        return self._owner.empty(self._sections.stop, self.training, batch)


class MeanLoss:
    """The objective: each micro-batch's means count in proportion to its weight."""

    losses = ("loss",)

    def __init__(self, anatomy: Anatomy) -> None:
        self.metrics = anatomy.metrics

    def counts(self, batch: Batch) -> Mapping[str, float]:
        return dict.fromkeys(self.metrics, batch.weight)

    def shares(self, output: Tensor, batch: Batch, per: Mapping[str, Tensor], loss_scale: float) -> dict[str, Tensor]:
        return {name: mean * (batch.weight * per[name]) for name, mean in zip(self.metrics, output)}


def _param(spec: TensorSpec, weight: Weight, cut: Cut | None, mesh: Mesh) -> Param:
    parameter = nn.Parameter(torch.empty(0, dtype=weight.dtype, device=mesh.device), weight.trainable)
    param = Param(parameter, (place(spec, mesh.layout, mesh.at),), None if weight.trainable else weight.dtype)
    if cut:
        cut.repack(param, mesh)
    return param


def _form_of_input(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    # A number may well be a length. Anything else, such as a text that the model tokenizes, never matches again.
    return leaf if isinstance(leaf, int | float | None) else object()
