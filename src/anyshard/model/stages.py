"""The stages of a transformer that one rank runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from anyshard.data.microbatch import MicroBatch
from anyshard.kernels.mask import Packing
from anyshard.model.block import Block
from anyshard.model.builder import StageBuilder
from anyshard.model.context import Attend, ForwardContext, HeadLayout
from anyshard.model.context_parallel import TokenShare
from anyshard.model.depths import Depths
from anyshard.model.embedding import Embedding
from anyshard.model.heads import Heads, Output
from anyshard.model.positions import Rotary
from anyshard.model.protocol import StagedModel
from anyshard.model.recompute import recompute_groups, recomputed
from anyshard.model.recurrence import Recur, WithinSegments
from anyshard.model.sublayer import sublayers_of
from anyshard.model.terms import Terms
from anyshard.state.activations import ActivationOffload


class TransformerStages(StagedModel):
    def __init__(self, builder: StageBuilder, dtype: torch.dtype) -> None:
        a, layout = builder.architecture, builder.mesh.layout
        names = [name for n in range(a.num_layers) for kind in sublayers_of(a, n) for name in kind.terms]
        self._balancer = builder.balancer
        self.terms = Terms([*names, *builder.balancer.names])
        self.stages: dict[int, TransformerStage] = {}
        for stage in layout.stages_of(builder.mesh.at.pp):
            layers, last = layout.layers_of(stage), stage == layout.num_stages - 1
            layers = range(layers.start, a.depth_layers.stop) if last else layers
            self.stages[stage] = TransformerStage(builder, layers, stage == 0, last, dtype, self.terms)
        self.units, self.weight_gradients, self.weight_dtype = builder.units, builder.weight_gradients, dtype

    def survey(self, batches: Sequence[MicroBatch], granule: int, run: Callable[[], None]) -> None:
        self._balancer.begin(batches, granule, run)

    def tallies(self, device: torch.device) -> Tensor:
        return self._balancer.finish()

    def follow(self, tallies: Sequence[float], updated: bool) -> dict[str, float]:
        return self._balancer.follow(tallies, updated)

    @contextlib.contextmanager
    def without_adapters(self) -> Iterator[None]:
        try:
            for stage in self.stages.values():
                stage.adapters = False
            yield
        finally:
            for stage in self.stages.values():
                stage.adapters = True


class TransformerStage(nn.Module):
    """Consecutive blocks; the first stage also embeds, and the last also has the prediction depths and the heads."""

    def __init__(
        self, builder: StageBuilder, layers: range, first: bool, last: bool, dtype: torch.dtype, terms: Terms
    ) -> None:
        super().__init__()
        a, device = builder.architecture, builder.mesh.device
        self.embedding = Embedding(builder) if first else None
        blocks = [Block(builder, layer) for layer in layers if layer < a.num_layers]
        self.blocks = nn.ModuleList(blocks)
        self.depths = Depths(builder, layers) if last and a.prediction_depths else None
        self.heads = Heads(builder) if last else None
        self.adapters = True
        self._groups = [blocks[part] for part, _ in recompute_groups(len(blocks), builder.config)]
        blocks = blocks + (self.depths.blocks if self.depths else [])
        # The depths count on from the stage's layers, but each is computed again by itself.
        self._again = {
            b for part, again in recompute_groups(len(blocks), builder.config) if again for b in blocks[part]
        }
        self._rotary = Rotary(a, device)
        self._tp, self._cp, self._kernels, self._terms = builder.tp, builder.mesh.cp, builder.kernels, terms
        self._balancer, self._offload = builder.balancer, None
        self._selective = builder.config.recompute == "selective"
        if builder.config.activation_cpu_offload:
            self._offload = ActivationOffload(device, [p.parameter for block in blocks for p in block.unit.params])
        self._width, self._dtype, self._device = a.hidden_size, dtype, device

    def forward(
        self, hidden: Tensor | None, batch: MicroBatch, attend: Attend | None = None, recur: Recur | None = None
    ) -> Tensor | Output:
        """hidden: [own tokens, h], or None on the first stage. Generation gives `attend` and `recur`."""
        share = TokenShare(self._cp, batch)
        if self.embedding:
            hidden = self.embedding(share.batch, self.adapters)
        assert hidden is not None
        rotations = self._rotary.at(share.batch, batch, self._dtype)
        attend = attend or self._attention(share)
        recur = recur or WithinSegments(batch, self._selective)
        context = ForwardContext(
            share.batch, batch, self.training, rotations, attend, self._terms, self.adapters, recur=recur
        )
        offload = self._offload.begin() if self._offload and torch.is_grad_enabled() else contextlib.nullcontext

        def run(blocks: Sequence[Block], hidden: Tensor, branch: Tensor | None) -> tuple[Tensor, Tensor | None]:
            with offload():
                if blocks[0] in self._again:
                    return recomputed(partial(_run_and_add, blocks, context), _added(hidden, branch)), None
                return _run_blocks(blocks, context, hidden, branch)

        branch = None
        for blocks in self._groups:
            hidden, branch = run(blocks, hidden, branch)
        if not self.heads:
            return _added(hidden, branch)
        if self.depths and (torch.is_grad_enabled() or self._balancer.surveying):
            states = self.depths(hidden, branch, share, context, run)
            self.heads.unit.gather()
        else:
            self.heads.unit.gather()
            states = [self.heads.final_norm(hidden, branch) if self.heads.final_norm else _added(hidden, branch)]
        own, *ahead = (self._tp.gather_from_region(state, context.tokens) for state in states)
        return Output(own, self.heads, share, self.adapters, tuple(ahead))

    def empty_input(self, batch: MicroBatch) -> Tensor:
        own = self._tp.own_tokens(len(TokenShare(self._cp, batch).batch.tokens))
        return torch.empty(own.stop - own.start, self._width, dtype=self._dtype, device=self._device)

    empty_output = empty_input

    def _attention(self, share: TokenShare) -> Attend:
        packing, training = Packing.of(share.whole), self.training

        def attend(query: Tensor, key: Tensor, value: Tensor, layout: HeadLayout) -> Tensor:
            mask = layout.mask(packing, share.whole.dropout_keys, training)
            return share.attend(self._kernels.attention, query, key, value, mask, layout)

        return attend


def _run_blocks(
    blocks: Sequence[Block], context: ForwardContext, hidden: Tensor, branch: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    for block in blocks:
        hidden, branch = block(hidden, branch, context)
    return hidden, branch


def _run_and_add(blocks: Sequence[Block], context: ForwardContext, hidden: Tensor) -> Tensor:
    return _added(*_run_blocks(blocks, context, hidden, None))


def _added(hidden: Tensor, branch: Tensor | None) -> Tensor:
    return hidden if branch is None else hidden + branch
