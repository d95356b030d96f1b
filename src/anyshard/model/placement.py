"""Making a rank's parameters from the logical tensors, with their boxes declared."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from anyshard.comm.collectives import TensorParallel
from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.kernels.interface import Kernels
from anyshard.layout.boxes import Box
from anyshard.layout.tensors import EMBEDDING, TensorSpec, pipeline_rank_tensors, rows_name, tensor_box
from anyshard.model.token_rows import TokenRows
from anyshard.state.shard import Shard, Slot, WeightGradients

_TIED = (EMBEDDING, rows_name(EMBEDDING))


def tied_ranks(architecture: Architecture, pp: int) -> tuple[int, ...]:
    """Return the pipeline ranks that hold the embedding, if the head uses it too."""
    return tuple(sorted({0, pp - 1})) if architecture.ties_head else ()


class Placement:
    """What every layer of one model on one rank shares while it is built and run."""

    def __init__(self, architecture: Architecture, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> None:
        self.architecture, self.mesh, self.kernels = architecture, mesh, kernels
        self.tp = TensorParallel(mesh.tp, config.sequence_parallel and mesh.tp.size > 1)
        self.overlap = config.tp_comm_overlap and mesh.tp.size > 1
        self.weight_gradients = WeightGradients()
        self.specs = pipeline_rank_tensors(architecture, mesh.layout, mesh.at.pp)
        self.shards: list[Shard] = []

    def shard(self, names: Sequence[str], partial: bool = False) -> Shard:
        """Return a parameter that stacks this rank's boxes of the named tensors.

        partial: each tensor-parallel rank sees only some of a replicated tensor's uses, so their gradients add up.
        """
        if names[0] in _TIED and (held := [s for s in self.shards if s.slots[0].name == names[0]]):
            return held[0]
        spec = self.specs[names[0]]
        shard = Shard(
            nn.Parameter(torch.empty(0, device=self.mesh.device), requires_grad=spec.trainable),
            tuple(self._slot(self.specs[name], partial) for name in names),
            replicated=spec.unit is None,
            decoupled=spec.name in (EMBEDDING, "head.weight"),
            tied_ranks=tied_ranks(self.architecture, self.mesh.layout.pp) if spec.name in _TIED else (),
        )
        self.shards.append(shard)
        return shard

    def optional(self, names: Sequence[str], partial: bool = False) -> Shard | None:
        return self.shard(names, partial) if names[0] in self.specs else None

    def token_rows(self, table: Shard) -> TokenRows | None:
        slot, lora = table.slots[0], self.architecture.lora
        shard = self.optional([rows_name(slot.name)], partial=True)
        return TokenRows(shard, lora.tokens, slot.box.along(0)) if shard and lora else None

    def _slot(self, spec: TensorSpec, partial: bool) -> Slot:
        tp = self.mesh.tp
        boxes = [tensor_box(self.architecture, spec, tp.size, rank) for rank in range(tp.size)]
        box = boxes[tp.rank]
        # Boxes overlap only in whole rows, at the start of the later one.
        earlier = box.intersect(boxes[tp.rank - 1]) if tp.rank else None
        owned = range(earlier.numel if earlier else 0, box.numel)
        if spec.name in _TIED and self.mesh.at.pp > 0:
            owned = range(0)
        summed: tuple[Box, ...] = ()
        if spec.unit == "kv_heads" or partial:
            summed = tuple(dict.fromkeys(common for a, b in pairwise(boxes) if (common := a.intersect(b))))
        return Slot(spec.name, spec.shape, box, owned, summed)
