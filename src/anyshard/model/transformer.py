"""The built-in transformer as a `Model`: an architecture, at one length and precision."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.config.layers import Balancing
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.cost.layers import ModelCost, powers_of_two_to
from anyshard.cost.machine import Speeds
from anyshard.cost.splits import balanced_split
from anyshard.errors import InputError
from anyshard.kernels.demands import Demands
from anyshard.kernels.interface import Kernels
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.layout.stages import grid_of, split_with_given_ends, virtual_stages
from anyshard.model.builder import StageBuilder
from anyshard.model.costs import Estimator, last_stage_flops, layer_flops
from anyshard.model.made_up import made_up_section
from anyshard.model.protocol import StagedModel, Subject
from anyshard.model.stages import TransformerStages
from anyshard.model.sublayer import sublayers_of
from anyshard.model.tensors import count_parameters, model_tensors
from anyshard.terminal import abbreviated

RUN_SETTINGS = ("seq_length", "dtype", "deterministic")
"""What its identity holds beside the architecture."""


@dataclass(frozen=True)
class Transformer:
    architecture: Architecture
    seq_length: int
    dtype: str = "float32"
    deterministic: bool = False
    fp8: bool = False
    mixes, largest_zero = None, 3

    @classmethod
    def of(cls, config: TrainConfig, architecture: Architecture, seq_length: int) -> Self:
        precision = config.precision
        return cls(architecture, seq_length, precision.dtype_name, config.parallel.deterministic, precision.uses_fp8)

    @property
    def name(self) -> str:
        a = self.architecture
        return f"a {a.family or 'transformer'} with {a.num_layers} layers of {a.hidden_size}"

    @property
    def largest_tp(self) -> int:
        return self._narrowest().granules

    @property
    def largest_cp(self) -> int | None:
        a = self.architecture
        kinds = {kind for layer in range(a.num_layers) for kind in sublayers_of(a, layer)}
        return None if all(kind.context_parallel for kind in kinds) else 1

    @property
    def largest_ep(self) -> int:
        return self.architecture.experts.count if self.architecture.experts else 1

    @property
    def survey_free_size(self) -> int | None:
        balancing = self.architecture.balancing
        return None if balancing.global_aux_loss or balancing.pooled_aux_loss else balancing.samples

    @property
    def reads_in_order(self) -> bool:
        """Whether a row can have no prefix that sees its later tokens."""
        return self.architecture.delta is not None

    @property
    def takes_branches(self) -> bool:
        """Whether continuations of one prompt may share its tokens in a row."""
        return not self.reads_in_order and self.architecture.balancing == Balancing()

    @property
    def flops_per_token(self) -> float:
        a, length = self.architecture, self.seq_length
        return 3 * (sum(layer_flops(a, length)) + last_stage_flops(a, length))

    def tensors(self) -> dict[str, TensorSpec]:
        return model_tensors(self.architecture)

    def describe(self) -> str:
        a = self.architecture
        return (
            (
                f"{a.family or 'transformer'}, {abbreviated(count_parameters(a))} parameters, {a.num_layers} layers of "
                f"{a.hidden_size}, {a.num_heads} heads ({a.num_kv_heads} key-value), vocabulary {a.vocab_size}"
            )
            + (f", {a.experts.top_k} of {a.experts.count} experts" if a.experts else "")
            + (f", prediction depths {a.prediction_depths}" if a.prediction_depths else "")
            + (f", LoRA rank {a.lora.rank}" if a.lora else "")
        )

    def remarks(self) -> list[tuple[str, str]]:
        """Return further lines for a run's summary, each with its label."""
        return []

    def identity(self) -> dict[str, Any]:
        return self.architecture.to_json() | {name: getattr(self, name) for name in RUN_SETTINGS}

    def with_length(self, seq_length: int | None) -> Self:
        return dataclasses.replace(self, seq_length=seq_length or self.seq_length)

    def demands(self) -> Demands:
        return Demands(self.architecture, getattr(torch, self.dtype), self.seq_length)

    def check(self, config: TrainConfig) -> None:
        """Every flag is made for it."""

    def layout(self, config: ParallelConfig, ranks: int) -> Layout:
        layers, pp, narrowest = self.architecture.num_layers, config.pp, self._narrowest()
        if config.tp > (most := narrowest.granules):
            raise InputError(
                f"--tp {config.tp} is more than the model's {most} {narrowest.name}; set it to {most} or less."
            )
        virtual = virtual_stages(config, layers)
        if pp * virtual > layers and not config.layer_split:
            stages = f"--pp {pp}" + (f" with {virtual} virtual stages each" if virtual > 1 else "")
            raise InputError(f"{stages} makes more stages than the model's {layers} layers; use fewer.")
        split = config.layer_split or split_with_given_ends(config, layers) or self._split(config, virtual)
        if sum(split) != layers or len(split) != pp * virtual or 0 in split[1:-1]:
            raise InputError(
                f"--layer-split {','.join(map(str, split))} must deal out the model's {layers} layers to "
                f"{pp * virtual} stages; only the first and the last may have none."
            )
        return dataclasses.replace(grid_of(config, ranks, self.largest_cp, self.largest_ep), layer_split=split)

    def micro_batch_sizes(self, global_batch_size: int, on_cpu: bool) -> list[int]:
        """Return the powers of two, up to the size beyond which a device gains nothing."""
        return powers_of_two_to(min(global_batch_size, max(1, (2048 if on_cpu else 32768) // self.seq_length)))

    def preferred_micro_batch_size(self, samples_per_replica: int, pp: int, on_cpu: bool) -> int:
        """Return the fastest size if memory allows: enough tokens for the products, few enough to fill a pipeline."""
        # A GPU would finish a narrow model's kernels faster than the host can launch them.
        tokens = 1024 if on_cpu else 16384 * min(max(2048 // self.architecture.hidden_size, 1), 4)
        most = samples_per_replica // (4 * pp) if pp > 1 else samples_per_replica
        return max(1, min(tokens // self.seq_length, most))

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
        element, scattered = getattr(torch, self.dtype).itemsize, sequence_parallel and tp > 1
        estimator = Estimator(
            self.architecture, self.seq_length, element, speeds, on_cpu, Layout(tp, cp=cp, ep=ep), scattered
        )
        return estimator.costs(sizes, self.fp8)

    def build(self, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> StagedModel:
        builder = StageBuilder(self.architecture, self.tensors(), mesh, config, kernels)
        return TransformerStages(builder, getattr(torch, self.dtype))

    def subject(self, section: str, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> Subject:
        # Under LIMA's dropout, the first layer would have none.
        typical = dataclasses.replace(self.architecture, lima_dropout=False)
        builder = StageBuilder(typical, self.tensors(), mesh, config, kernels)
        return made_up_section(builder, section, self.seq_length, getattr(torch, self.dtype))

    def _narrowest(self) -> Dim:
        dims = (dim for spec in self.tensors().values() for dim in spec.dims)
        return min((dim for dim in dims if dim.over in ("tp", "etp") and not dim.follows), key=lambda dim: dim.granules)

    def _split(self, config: ParallelConfig, virtual: int) -> tuple[int, ...]:
        a, size = self.architecture, config.num_layers_per_virtual_pipeline_stage
        if size and size * config.pp * virtual == a.num_layers:
            return (size,) * (config.pp * virtual)
        costs = layer_flops(a, self.seq_length)
        if max(costs) < 1.25 * min(costs):
            # Equal layers are dealt out more finely: by rank, and with a stage for a large head alone.
            costs = [statistics.fmean(costs)] * len(costs)
        # Looking up a token and adding to its row moves bytes; that takes about as long as 50 operations each.
        return balanced_split(costs, 200 * a.hidden_size, last_stage_flops(a, self.seq_length), config.pp, virtual)
