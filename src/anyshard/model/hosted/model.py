"""A class of `transformers` as a `Model`."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anyshard.comm.mesh import Mesh
from anyshard.config.hosted import Hosted
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.cost.layers import ModelCost
from anyshard.cost.machine import Speeds
from anyshard.cost.splits import balanced_split, cuts_only_at, split_at
from anyshard.errors import InputError
from anyshard.kernels.demands import Demands
from anyshard.kernels.interface import Kernels
from anyshard.layout.grid import Layout
from anyshard.model.builder import StageBuilder
from anyshard.model.costs import Estimator, head_flops
from anyshard.model.hosted.anatomy import anatomy_of, kind_of
from anyshard.model.hosted.attention import OURS
from anyshard.model.hosted.classes import config_of
from anyshard.model.hosted.costs import block_names, hosted_costs, layer_work
from anyshard.model.hosted.limits import check_flags, check_layout
from anyshard.model.hosted.long_rope import short_length
from anyshard.model.hosted.probes.manner import Manner, manner_of
from anyshard.model.hosted.probes.splitting import can_split, cuts_of
from anyshard.model.hosted.probes.trace import trace_of
from anyshard.model.hosted.runner import BEFORE
from anyshard.model.hosted.stages import HostedStages
from anyshard.model.hosted.tensor_parallel import ClassSplit, largest_tp
from anyshard.model.made_up import made_up_subject
from anyshard.model.protocol import Subject
from anyshard.model.transformer import Transformer
from anyshard.terminal import abbreviated


@dataclass(frozen=True)
class HostedModel(Transformer):
    @property
    def hosted(self) -> Hosted:
        assert self.architecture.hosted is not None
        return self.architecture.hosted

    @property
    def manner(self) -> Manner:
        return manner_of(self.hosted, self.seq_length)

    @property
    def largest_cp(self) -> int:
        return 1

    @property
    def largest_tp(self) -> int:
        return largest_tp(self.hosted)

    @property
    def reads_in_order(self) -> bool:
        return not self.manner.packed

    @property
    def takes_branches(self) -> bool:
        """Under LongRoPE, a prompt rotates by the length of each of its continuations."""
        return self.manner.packed and self.seq_length <= (short_length(config_of(self.hosted)) or self.seq_length)

    @property
    def flops_per_token(self) -> float:
        return 3 * (sum(self._layer_flops()) + head_flops(self.architecture))

    def describe(self) -> str:
        a = self.architecture
        parameters = sum(spec.numel for spec in self.tensors().values() if spec.role != "buffer")
        return (
            f"{anatomy_of(self.hosted).class_name} of transformers, {abbreviated(parameters)} parameters, "
            f"{a.num_layers} layers of {a.hidden_size}, vocabulary {a.vocab_size}"
        ) + (f", LoRA rank {a.lora.rank}" if a.lora else "")

    def remarks(self) -> list[tuple[str, str]]:
        manner, lacks = self.manner, ["context and expert parallelism", "selective recomputation"]
        attention = "anyshard's attention" if manner.attention == OURS else f"the class's {manner.attention} attention"
        rows = "packed examples, checked not to see each other"
        if not manner.packed:
            rows = f"one example a row, since {manner.why_unpacked}"
            lacks.append("prefix masks")
        if self.largest_tp == 1:
            lacks.insert(0, "tensor parallelism")
        if not any(0 < cut < self.architecture.num_layers for cut in trace_of(self.hosted).cuts):
            lacks.insert(0, "pipeline parallelism")
        return [("runs", f"with {attention}, on {rows}"), ("lacks", ", ".join(lacks))]

    def demands(self) -> Demands:
        """Its kernels are tried on the heads of its widest attention, and on all that any layer adds to that."""
        a, calls = dataclasses.replace(self.architecture, norm="rmsnorm"), self.manner.calls.values()
        if calls:
            widest = max(calls, key=lambda call: call.width)
            a = dataclasses.replace(
                a,
                num_heads=widest.heads,
                num_kv_heads=widest.kv_heads,
                head_dim=widest.width,
                sliding_window=min((call.reach.window for call in calls if call.reach.window), default=None),
                score_cap=1.0 if any(call.capped for call in calls) else None,
                sinks="learned" if any(call.sinks for call in calls) else None,
                attention_dropout=0.5 if self.hosted.config.get("attention_dropout") else 0.0,
            )
        return Demands(a, getattr(torch, self.dtype), self.seq_length)

    def check(self, config: TrainConfig) -> None:
        check_flags(self.architecture, self.seq_length, config)

    def layout(self, config: ParallelConfig, ranks: int) -> Layout:
        if config.tp > 1 and (lora := self.architecture.lora) and lora.base_bits:
            # A split might cut the blocks that share a scale, and so change the weights.
            raise InputError(f"--tp cannot split {kind_of(self.hosted)} under --lora-base-bits; use --fsdp or --pp.")
        check_layout(self.hosted, self.seq_length, config, self.largest_tp)
        layout = super().layout(config, ranks)
        ClassSplit(self.architecture, self.seq_length, layout.tp).check()
        split = layout.layer_split
        if len(split) > 1 and not (
            cuts_only_at(split, cuts_of(self.hosted, self.seq_length))
            and can_split(self.hosted, self.seq_length, split)
        ):
            raise self._cannot_cut(f"into stages of {'+'.join(map(str, split))} layers")
        return layout

    def left_whole(self, tp: int) -> list[str]:
        """Return the kinds of module that the config's plan would split, and that every rank computes all of."""
        return ClassSplit(self.architecture, self.seq_length, tp).left_whole()

    def costs(
        self,
        speeds: Speeds,
        on_cpu: bool,
        tp: int,
        sequence_parallel: bool,
        sizes: Sequence[int],
        cp: int = 1,
        ep: int = 1,
    ) -> ModelCost:
        element = getattr(torch, self.dtype).itemsize
        estimator = Estimator(self.architecture, self.seq_length, element, speeds, on_cpu, Layout(tp), False)
        specs = ClassSplit(self.architecture, self.seq_length, tp, tried=False).specs(self.tensors())
        return hosted_costs(estimator, specs, sizes, self.fp8)

    def build(self, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> HostedStages:
        builder = StageBuilder(self.architecture, self.tensors(), mesh, config, kernels)
        return HostedStages(builder, self.seq_length, getattr(torch, self.dtype))

    def subject(self, section: str, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> Subject:
        names, dtype = block_names(self.hosted, self.seq_length), getattr(torch, self.dtype)
        index = BEFORE if section == "embedding" else len(names) if section == "head" else names.index(section)
        builder = StageBuilder(self.architecture, self.tensors(), mesh, config, kernels)
        stage = HostedStages(builder, self.seq_length, dtype, range(index, index + 1)).stages[0]
        return made_up_subject(builder, stage, index == BEFORE, self.seq_length, dtype)

    def _layer_flops(self) -> list[float]:
        return [work.products + work.mixing for work in layer_work(self.hosted, self.seq_length)]

    def _split(self, config: ParallelConfig, virtual: int) -> tuple[int, ...]:
        a, stages, size = self.architecture, config.pp * virtual, config.num_layers_per_virtual_pipeline_stage
        if stages == 1 or (size and size * stages == a.num_layers):
            return (a.num_layers // stages,) * stages
        cuts, costs, last = cuts_of(self.hosted, self.seq_length), self._layer_flops(), head_flops(a)
        if len(cuts) == a.num_layers + 1:
            even = [statistics.fmean(costs)] * len(costs) if max(costs) < 1.25 * min(costs) else costs
            return balanced_split(even, 200 * a.hidden_size, last, config.pp, virtual)
        if split := split_at(costs, 200 * a.hidden_size, last, stages, cuts):
            return split
        raise self._cannot_cut(f"into {stages} stages")

    def _cannot_cut(self, how: str) -> InputError:
        cuts = [cut for cut in cuts_of(self.hosted, self.seq_length) if 0 < cut < self.architecture.num_layers]
        fix = f"cut it only after {', '.join(map(str, cuts))} layers, or use --fsdp" if cuts else "use --fsdp"
        return InputError(
            f"{kind_of(self.hosted)} cannot be cut {how}, since more than the hidden state would cross a cut; {fix}."
        )
