"""The stages of a class of `transformers` that one rank runs. They share one module."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from anyshard.data.microbatch import MicroBatch
from anyshard.layout.boxes import share
from anyshard.model.builder import StageBuilder
from anyshard.model.context_parallel import TokenShare
from anyshard.model.embedding import Words
from anyshard.model.heads import Heads, Output
from anyshard.model.hosted.adapted import adapt
from anyshard.model.hosted.anatomy import EMBEDDING, HEAD, HEAD_BIAS
from anyshard.model.hosted.attention import register
from anyshard.model.hosted.layers import swap_embedding, swap_linear
from anyshard.model.hosted.long_rope import rotate_by_example, short_length
from anyshard.model.hosted.norms import swap_norms
from anyshard.model.hosted.probes.forms import draws_of, hiddens_of
from anyshard.model.hosted.probes.manner import manner_of
from anyshard.model.hosted.probes.trace import trace_of
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import BEFORE, Runner
from anyshard.model.hosted.sections import Sections, StagePass
from anyshard.model.hosted.skeleton import Skeleton
from anyshard.model.hosted.tensor_parallel import ClassSplit
from anyshard.model.linear import Linear
from anyshard.model.protocol import StagedModel
from anyshard.model.recompute import recompute_groups
from anyshard.model.terms import Terms
from anyshard.state.activations import ActivationOffload
from anyshard.state.param import Unit


class HostedStages(StagedModel):
    def __init__(
        self, builder: StageBuilder, seq_length: int, dtype: torch.dtype, only: range | None = None, trains: bool = True
    ) -> None:
        """only: build just these sections, as one stage. Unless it `trains`, its random draws are not looked into."""
        a, mesh = builder.architecture, builder.mesh
        assert a.hosted is not None
        register()
        self.builder, self.hosted, self.seq_length, self.weight_dtype = builder, a.hosted, seq_length, dtype
        self.trace, self.manner = trace_of(a.hosted), manner_of(a.hosted, seq_length)
        self.skeleton = Skeleton(a.hosted, self.manner.built_with, dtype, mesh.device)
        self.skeleton.use(attention=self.manner.attention)
        self.runner, self.terms = Runner(self.skeleton, a.lm_head), Terms()
        self.split = ClassSplit(a, seq_length, mesh.tp.size)
        self._draws = draws_of(a.hosted, seq_length) if trains else {}
        self._swapped: dict[str, Linear] = {}
        builder.specs = self.split.specs(builder.specs)
        self._words: Words | None = None
        self._weights: dict[str, Tensor] = {}
        self._used: dict[int, list[str]] = {}
        for name in self.skeleton.anatomy.weights:
            if name in builder.specs and name not in (HEAD, HEAD_BIAS):
                for section in self.trace.sections.get(name, (BEFORE,)):
                    self._used.setdefault(section, []).append(name)
        swap_embedding(self.runner, lambda: self._words)
        swap_norms(self.skeleton.module, a.hidden_size, builder.kernels.add_norm)
        if (limit := short_length(self.skeleton.module.config)) and seq_length > limit:
            rotate_by_example(self.runner, limit)
        spans = self.trace.stages(mesh.layout.layer_split)
        own = {0: only} if only else {stage: spans[stage] for stage in mesh.layout.stages_of(mesh.at.pp)}
        parts = {stage: self._build(sections) for stage, sections in own.items()}
        self.skeleton.put(self._weights)
        self.split.apply(self.skeleton.module, builder, self._swapped)
        self.stages: dict[int, HostedStage] = {
            stage: HostedStage(self, self._sections(own[stage], units), heads)
            for stage, (units, heads) in parts.items()
        }
        # Where a generator finds them, to pack their matrices.
        next(iter(self.stages.values())).add_module("linears", nn.ModuleList(self._swapped.values()))
        self.units, self.weight_gradients = builder.units, builder.weight_gradients

    @contextlib.contextmanager
    def without_adapters(self) -> Iterator[None]:
        try:
            for stage in self.stages.values():
                stage.adapters = False
            yield
        finally:
            for stage in self.stages.values():
                stage.adapters = True

    def _build(self, sections: range) -> tuple[dict[int, Unit], Heads | None]:
        units, heads = {}, None
        for section in sections:
            if section == len(self.trace.calls):
                heads = Heads(self.builder)
            units[section] = heads.unit if heads else self.builder.begin_unit()
            names = self._used.get(section, [])
            for name in names:
                self._bind(name)
            if section == BEFORE:
                units[section].read_in_backward = any(self.builder.specs[name].role == "matrix" for name in names)
            units[section].params[:] = dict.fromkeys(units[section].params)
        return units, heads

    def _bind(self, name: str) -> None:
        """Add a tensor to the unit that is being built."""
        builder, anatomy, linear = self.builder, self.skeleton.anatomy, name.removesuffix(".weight")
        if name == EMBEDDING:
            self._words = Words(builder)
        elif linear in anatomy.linears and name not in self._weights and name not in self.trace.outer:
            path = anatomy.linears[linear]
            self._swapped[path] = swap_linear(self.runner, builder, linear, anatomy.layer_of(path))
        param, dtype = builder.param(name), self.skeleton.hollow[name].dtype
        if name != EMBEDDING and param.dtype != torch.uint8:
            param.dtype = None if dtype == self.weight_dtype else dtype
        self.split.repack(name, param, builder)
        adapt(self.runner, builder, name, swapped=anatomy.linears.get(linear) in self._swapped)
        self._weights[name] = param.parameter

    def _first_head(self, heads: int) -> int:
        """heads: how many this rank attends with in the running section, which may be all of them."""
        section, tp = self.runner.current.section, self.builder.mesh.tp
        whole = [call.heads for site, call in self.manner.calls.items() if site[0] == section]
        return 0 if heads in whole else share(max(whole), tp.size, tp.rank).start

    def _sections(self, own: range, units: Mapping[int, Unit]) -> Sections:
        builder = self.builder
        blocks = [section for section in own if 0 <= section < len(self.trace.calls)]
        groups = recompute_groups(len(blocks), builder.config)
        return Sections(
            self.runner,
            self.trace,
            self.manner,
            own,
            builder.kernels.attention,
            outer={name: tensor for name, tensor in self._weights.items() if name in self.trace.outer},
            units=units,
            again={section for part, again in groups if again for section in blocks[part]},
            draws=self._draws,
            first_head=self._first_head,
        )


class HostedStage(nn.Module):
    def __init__(self, stages: HostedStages, sections: Sections, heads: Heads | None) -> None:
        super().__init__()
        self.sections, self.heads, self.adapters = sections, heads, True
        builder, self._dtype = stages.builder, stages.weight_dtype
        self._cp, self._device, self._offload = builder.mesh.cp, builder.mesh.device, None
        if builder.config.activation_cpu_offload:
            self._offload = ActivationOffload(
                self._device, [p.parameter for u in sections.units.values() for p in u.params]
            )
        whole = sections.own.start == BEFORE and heads is not None
        self._hiddens = () if whole else hiddens_of(stages.hosted, stages.seq_length, self._dtype)
        self.train()

    def train(self, mode: bool = True) -> Self:
        self.sections.runner.skeleton.module.train(mode)
        return super().train(mode)

    def forward(self, hidden: Tensor | None, batch: MicroBatch) -> Tensor | Output:
        """hidden: as the class hands it from block to block, or None on the first stage."""
        rows = Rows(batch, self.sections.manner.packed)
        hidden = self.call(hidden, rows.inputs(), rows)
        if not self.heads:
            return hidden
        return Output(rows.collect(hidden).to(self._dtype), self.heads, TokenShare(self._cp, batch), self.adapters)

    def call(self, hidden: Tensor | None, inputs: Mapping[str, Any], rows: Rows | None = None) -> Tensor:
        """Run the class on its own keyword arguments. The last stage returns what the head reads: [rows, length, h]."""
        around: Callable[[], Any] = contextlib.nullcontext
        if self._offload and torch.is_grad_enabled():
            around = self._offload.begin()
        return StagePass(self.sections, rows, hidden, self.training, self.adapters, around).run(inputs)

    def empty_input(self, batch: MicroBatch) -> Tensor:
        return self.empty(self.sections.own.start, Rows(batch, self.sections.manner.packed).shape)

    def empty_output(self, batch: MicroBatch) -> Tensor:
        return self.empty(self.sections.own.stop, Rows(batch, self.sections.manner.packed).shape)

    def empty(self, section: int, shape: tuple[int, int]) -> Tensor:
        """Return room for the hidden state at the start of a section. shape: the rows and their length."""
        form, dtype = self._hiddens[section]
        assert form is not None
        return torch.empty([axis.size(shape) for axis in form], dtype=dtype, device=self._device)
