"""A transformer block. Activations are [tokens, channels], with all of a micro-batch's rows end to end."""

import torch
from torch import Tensor, nn

from anyshard.kernels.hashing import site_key
from anyshard.layout.boxes import share
from anyshard.model.context import HeadLayout, Pass
from anyshard.model.linear import Linear
from anyshard.model.norm import Norm, optional_norm
from anyshard.model.placement import Placement
from anyshard.model.positions import alibi_slopes


def head_layout(placement: Placement, layer: int) -> HeadLayout:
    a, tp, device = placement.architecture, placement.mesh.tp, placement.mesh.device
    heads, group = share(a.num_heads, tp.size, tp.rank), a.num_heads // a.num_kv_heads
    kv_of_head = [head // group - heads.start // group for head in heads]
    even = len({kv_of_head.count(kv) for kv in kv_of_head}) == 1
    slopes = alibi_slopes(a.num_heads)[heads.start : heads.stop]
    return HeadLayout(
        layer=layer,
        heads=heads,
        kv_of_head=None if even else torch.tensor(kv_of_head, device=device),
        window=a.window(layer),
        slopes=torch.tensor(slopes, device=device) if a.positions == "alibi" else None,
        causal=a.causal,
        dropout=a.attention_dropout,
    )


class Attention(nn.Module):
    def __init__(self, placement: Placement, layer: int) -> None:
        super().__init__()
        prefix = f"layers.{layer}."
        self.layout, self._head_dim = head_layout(placement, layer), placement.architecture.head_dim
        self.qkv = Linear(placement, [prefix + "query", prefix + "key", prefix + "value"], layer)
        self._norms = [optional_norm(placement, prefix + name, partial=True) for name in ("query_norm", "key_norm")]
        self.output = Linear(placement, [prefix + "attention_output"], layer)
        self._counts = [width // self._head_dim for width in self.qkv.widths]
        self._split_heads = placement.kernels.split_heads

    def forward(self, x: Tensor, context: Pass) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        fused = self.qkv(x, context).unflatten(1, (-1, self._head_dim))
        query_norm, key_norm = (norm.weights() if norm else None for norm in self._norms)
        query, key, value = self._split_heads(fused, self._counts, context.rotation, query_norm, key_norm)
        return self.output(context.attend(query, key, value, self.layout).flatten(1), context)


class Mlp(nn.Module):
    def __init__(self, placement: Placement, layer: int) -> None:
        super().__init__()
        prefix = f"layers.{layer}."
        self._activation, self._gated = placement.architecture.activation, placement.architecture.gated
        self.up = Linear(placement, [prefix + "gate", prefix + "up"] if self._gated else [prefix + "up"], layer)
        self.down = Linear(placement, [prefix + "down"], layer)
        self._activate = placement.kernels.activate

    def forward(self, x: Tensor, context: Pass) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        # The activation adds the bias, so that its backward pass can sum the bias's gradient on the way.
        activated = self._activate(self.up.product(x, None, context), self.up.bias, self._activation, self._gated)
        return self.down(activated, context)


class Block(nn.Module):
    def __init__(self, placement: Placement, layer: int) -> None:
        super().__init__()
        a, prefix, first_shard = placement.architecture, f"layers.{layer}.", len(placement.shards)
        self.attention_norm = Norm(placement, prefix + "attention_norm")
        self.attention = Attention(placement, layer)
        self.mlp_norm = optional_norm(placement, prefix + "mlp_norm")
        self.mlp = Mlp(placement, layer)
        self.shards = placement.shards[first_shard:]
        self._tp, self._meanwhile = placement.tp, placement.weight_gradients.run
        self._order, self._residual_after_norm = a.block, a.residual_after_norm
        self._probability = a.hidden_dropout * (layer / max(a.num_layers - 1, 1) if a.lima_dropout else 1)
        self._dropout = placement.kernels.dropout
        self._attention_site, self._mlp_site = site_key(prefix + "attention_output"), site_key(prefix + "down")

    def forward(self, x: Tensor, branch: Tensor | None, context: Pass) -> tuple[Tensor, Tensor | None]:
        """x, branch: [own tokens, h] -> the same. The hidden state is their sum, which the next norm works out."""

        def enter(hidden: Tensor) -> Tensor:
            return self._tp.enter(hidden, context.tokens, self._meanwhile)

        def drop(branch: Tensor, site: int) -> Tensor:
            if not (self._probability and context.training):
                return branch
            keys = context.dropout_keys[self._tp.own_tokens(context.tokens)]
            return self._dropout(branch, self._probability, keys, site, 0)

        if self._order.startswith("parallel"):
            x, normed = self.attention_norm.of_sum(x, branch)
            entered = enter(normed)
            mlp_input = enter(self.mlp_norm(x)) if self.mlp_norm else entered
            return x, drop(self.attention(entered, context) + self.mlp(mlp_input, context), self._attention_site)

        for norm, sublayer, site in (
            (self.attention_norm, self.attention, self._attention_site),
            (self.mlp_norm, self.mlp, self._mlp_site),
        ):
            assert norm is not None
            if self._order == "post_norm":
                x = norm(x, drop(sublayer(enter(x), context), site))
                continue
            x, normed = norm.of_sum(x, branch)
            branch = drop(sublayer(enter(normed), context), site)
            if self._residual_after_norm:
                x = normed
        return x, branch
