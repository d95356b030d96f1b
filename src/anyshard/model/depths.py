"""Multi-token prediction: further blocks after the final norm, each of which predicts one token further ahead.

At position i, depth j (from 1) reads the hidden state of depth j - 1 and token i + j, and predicts token i + j + 1.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from anyshard.data.microbatch import MicroBatch
from anyshard.kernels.hashing import site_key
from anyshard.model.block import Block, sum_and_input
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.context_parallel import TokenShare
from anyshard.model.embedding import Words
from anyshard.model.linear import Linear
from anyshard.model.norm import Norm, optional_norm

RunBlocks = Callable[[Sequence[Block], Tensor, Tensor | None], tuple[Tensor, Tensor | None]]
"""Runs blocks as their stage does, with recomputation and offloading."""


def weights_by_depth(batch: MicroBatch, depths: int) -> np.ndarray:
    """-> [1 + depths, scored]: the weight of each label in the model's own prediction, and in that of each depth.

    Depth j predicts a label from j positions earlier, which must lie in the same segment. They must also lie beyond
    a prefix, whose positions see each other, and would see the label among the depth's inputs.
    """
    numbers, lengths, prefixes = np.array(batch.segments).T
    lengths, prefixes = lengths.repeat(numbers), prefixes.repeat(numbers)
    earliest = (lengths.cumsum() - lengths + (prefixes - 1).clip(min=0)).repeat(lengths)
    reach = (batch.scored_on_host - earliest[batch.scored_on_host]).clip(min=0)
    return batch.weights_on_host * (reach >= np.arange(1 + depths)[:, None])


class Depth(nn.Module):
    def __init__(self, builder: StageBuilder, layer: int, with_block: bool) -> None:
        super().__init__()
        prefix, self.unit = f"layers.{layer}.", builder.begin_unit()
        self.embedding_norm = Norm(builder, prefix + "embedding_norm")
        self.hidden_norm = Norm(builder, prefix + "hidden_norm")
        self.merge = Linear(builder, [prefix + "merge"], layer)
        self.final_norm = Norm(builder, prefix + "final_norm")
        self.block = Block(builder, layer) if with_block else None

    def forward(self, hidden: Tensor, embedded: Tensor, run: RunBlocks) -> Tensor:
        """hidden, embedded: [own tokens, h] -> the same."""
        self.unit.gather()
        x = self.merge(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=1))
        self.unit.ends_with(x)
        return self.final_norm(*run([self.block], x, None)) if self.block else self.final_norm(x)


class Depths(nn.Module):
    """They lie on the last stage, between its blocks and its heads, and only a training step runs them."""

    def __init__(self, builder: StageBuilder, layers: range) -> None:
        """layers: those whose blocks are built. The profiler times the rest of a depth without its block."""
        super().__init__()
        a, first_unit, self.unit = builder.architecture, len(builder.units), builder.begin_unit()
        self.unit.read_in_backward = False
        self.final_norm = optional_norm(builder, "final_norm")
        self._words = Words(builder)
        self.depths = nn.ModuleList(each := [Depth(builder, layer, layer in layers) for layer in a.depth_layers])
        self.blocks = [depth.block for depth in each if depth.block]
        for unit in builder.units[first_unit:]:
            unit.training_only = True
        self._tp, self._probability, self._dropout = builder.tp, a.embedding_dropout, builder.kernels.dropout

    def forward(
        self, x: Tensor, branch: Tensor | None, share: TokenShare, context: ForwardContext, run: RunBlocks
    ) -> list[Tensor]:
        """x, branch: the last block's results -> the model's normed hidden state, and each depth's: [own tokens, h]."""
        self.unit.gather()
        states = [sum_and_input(self.final_norm, x, branch)[1]]
        # One look-up and one collective serve all depths.
        embedded = self._words.of(share.own(self._tokens_ahead(share.whole)), context.adapters)
        self.unit.ends_with(embedded)
        for index, depth in enumerate(self.depths):
            words = embedded[:, index].contiguous()
            if self._probability and context.training:
                keys = context.batch.dropout_keys[self._tp.own_tokens(context.tokens)]
                words = self._dropout(words, self._probability, keys, site_key(f"depths.{index}.embedding"), 0)
            states.append(depth(states[-1], words, run))
        return states

    def _tokens_ahead(self, batch: MicroBatch) -> Tensor:
        """-> [tokens, depths]: the ids that follow each token. Beyond its segment they are 0, as in Megatron."""
        count, device = len(batch.tokens), batch.tokens.device
        places = torch.arange(count, device=device)[:, None] + torch.arange(1, len(self.depths) + 1, device=device)
        return batch.tokens[places.clamp(max=count - 1)].masked_fill_(places >= batch.segment_spans[:, 2:], 0)
