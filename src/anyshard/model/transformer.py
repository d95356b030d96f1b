"""The stages of a transformer that one rank runs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.data.microbatch import MicroBatch
from anyshard.kernels.interface import Kernels
from anyshard.kernels.mask import Packing
from anyshard.model.block import Block
from anyshard.model.context import Attend, HeadLayout, Pass
from anyshard.model.embedding import Embedding
from anyshard.model.heads import Heads, Output
from anyshard.model.placement import Placement
from anyshard.model.positions import Rotary
from anyshard.model.recompute import recomputed
from anyshard.state.shard import await_weights


class TransformerStage(nn.Module):
    """Consecutive blocks; the first stage also embeds, and the last also has the heads."""

    def __init__(self, placement: Placement, stage: int, dtype: torch.dtype, config: ParallelConfig) -> None:
        super().__init__()
        a, layout, device = placement.architecture, placement.mesh.layout, placement.mesh.device
        self.embedding = Embedding(placement) if stage == 0 else None
        self.blocks = [Block(placement, layer) for layer in layout.layers_of(stage)]
        self.heads = Heads(placement) if stage == layout.num_stages - 1 else None
        self._registered = nn.ModuleList(self.blocks)
        self.adapters = True
        """Turned off, a LoRA model is its frozen base."""
        self._rotary = Rotary(a, device) if a.positions == "rope" else None
        self._tp, self._kernels, self._config = placement.tp, placement.kernels, config
        self._width, self._dtype, self._device = a.hidden_size, dtype, device

    def forward(self, hidden: Tensor | None, batch: MicroBatch, attend: Attend | None = None) -> Tensor | Output:
        """hidden: [own tokens, h], or None on the first stage. `attend` replaces attention within segments."""
        if self.embedding:
            await_weights(self.embedding.shards)
            hidden = self.embedding(batch, self.adapters)
        assert hidden is not None
        rotation = self._rotary.at(batch.positions, self._dtype) if self._rotary else None
        attend = attend or self._attention(batch)
        context = Pass(len(batch.tokens), self.training, batch.dropout_keys, rotation, attend, self.adapters)
        branch = None
        for blocks, recompute in self._groups():
            if recompute:
                hidden, branch = recomputed(partial(_run_and_add, blocks, context), _added(hidden, branch)), None
            else:
                hidden, branch = _run_blocks(blocks, context, hidden, branch)
        if not self.heads:
            return _added(hidden, branch)
        await_weights(self.heads.shards)
        hidden = self.heads.final_norm(hidden, branch) if self.heads.final_norm else _added(hidden, branch)
        return Output(self._tp.replicate(hidden, context.tokens), self.heads, batch.dropout_keys, self.adapters)

    def empty_input(self, batch: MicroBatch) -> Tensor:
        own = self._tp.own_tokens(len(batch.tokens))
        return torch.empty(own.stop - own.start, self._width, dtype=self._dtype, device=self._device)

    empty_output = empty_input

    def _attention(self, batch: MicroBatch) -> Attend:
        packing, training = Packing.of(batch), self.training

        def attend(query: Tensor, key: Tensor, value: Tensor, layout: HeadLayout) -> Tensor:
            mask = layout.mask(packing, batch.dropout_keys, training)
            if self._config.recompute == "selective":
                return recomputed(partial(self._kernels.attention, mask=mask), query, key, value)
            return self._kernels.attention(query, key, value, mask)

        return attend

    def _groups(self) -> list[tuple[Sequence[Block], bool]]:
        """Return the blocks in groups, each with whether it is computed again in the backward pass."""
        size = self._config.recompute_num_layers
        if self._config.recompute != "full":
            return [(self.blocks, False)]
        if self._config.recompute_method == "block":
            return [([block], index < size) for index, block in enumerate(self.blocks)]
        return [(self.blocks[start : start + size], True) for start in range(0, len(self.blocks), size)]


def _run_blocks(
    blocks: Sequence[Block], context: Pass, hidden: Tensor, branch: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    for block in blocks:
        await_weights(block.shards)
        hidden, branch = block(hidden, branch, context)
    return hidden, branch


def _run_and_add(blocks: Sequence[Block], context: Pass, hidden: Tensor) -> Tensor:
    return _added(*_run_blocks(blocks, context, hidden, None))


def _added(hidden: Tensor, branch: Tensor | None) -> Tensor:
    return hidden if branch is None else hidden + branch


class Transformer:
    """This rank's part of a model. Its parameters have no memory until a `FlatWeights` is made from `shards`."""

    def __init__(
        self, architecture: Architecture, mesh: Mesh, dtype: torch.dtype, config: ParallelConfig, kernels: Kernels
    ) -> None:
        placement = Placement(architecture, mesh, config, kernels)
        self.architecture = architecture
        self.stages = {s: TransformerStage(placement, s, dtype, config) for s in mesh.layout.stages_of(mesh.at.pp)}
        self.shards, self.weight_gradients = placement.shards, placement.weight_gradients
