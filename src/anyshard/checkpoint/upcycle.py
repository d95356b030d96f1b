"""A dense checkpoint, seen as a mixture whose experts are copies of its MLPs. Boxes are worked out as they are read.

As in Megatron, an MLP is cut by channels into G parts, expert e is part e mod G, and each G consecutive experts share
their router's row, so that a token chooses whole copies. Megatron makes up for the routing weights by scaling all of an
expert's matrices, which is exact only for some activations. Here the down projection takes the whole factor.
"""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint, Piece, by_name
from anyshard.config.architecture import Architecture
from anyshard.config.layers import Experts
from anyshard.layout.boxes import Box

_SCORE_AT_ZERO = {"sigmoid": 0.5, "sqrtsoftplus": math.sqrt(math.log(2))}


def upcycled(dense: Checkpoint, mixture: Architecture, initializer: Initializer) -> Checkpoint:
    """Return the weights of `dense` with the experts of `mixture`, and new routers."""
    assert mixture.experts is not None
    a = dataclasses.replace(dense.transformer, experts=mixture.experts, block_pattern=mixture.block_pattern)
    weights = {name: dense.pieces[name] for name in dense.weight_names} | dense.carried
    # The first call checks the MLPs, which the second drops.
    dense = initializer.extend(dataclasses.replace(dense, pieces=weights), dense.transformer)
    fresh = initializer.extend(dense, a)
    copies = (piece for layer in a.expert_layers for piece in _layer(dense, fresh, f"layers.{layer}.", mixture.experts))
    return dataclasses.replace(fresh, pieces={**fresh.pieces, **by_name(copies)})


def why_it_differs(mixture: Architecture) -> str | None:
    """Return why the upcycled model does not start as the same function as the dense one, if it does not."""
    experts = mixture.experts
    assert experts is not None
    parts = mixture.ffn_hidden_size // experts.width
    if experts.top_k % parts:
        return f"--moe-router-topk {experts.top_k} is no multiple of the {parts} experts that make up an MLP"
    if experts.count // experts.groups % parts:
        return f"--moe-router-num-groups {experts.groups} parts the {parts} experts that make up an MLP"
    if not (experts.normalized or (experts.scores == "softmax" and experts.top_k == experts.count)):
        return "its routing weights do not sum to one"
    return None


def _sum_of_weights(experts: Experts) -> float:
    """Of a token's routing weights, under a new router, whose logits are near 0."""
    unscaled = 1.0 if experts.normalized else experts.top_k * _SCORE_AT_ZERO.get(experts.scores, 1 / experts.count)
    return unscaled * (experts.scale or 1.0)


def _layer(dense: Checkpoint, fresh: Checkpoint, prefix: str, experts: Experts) -> Iterator[Piece]:
    a = dense.transformer
    parts, total = a.ffn_hidden_size // experts.width, _sum_of_weights(experts)
    module, halves = ("gate_up", ("gate", "up")) if a.gated else ("up", ("up",))
    for kind in ("weight", "bias") if a.mlp_bias else ("weight",):
        name = f"{prefix}experts.{module}.{kind}"
        for half, source in enumerate(halves):
            box = Box.whole(fresh.shape(name)).narrow(1, range(half, half + 1))
            yield _copies(dense, f"{prefix}{source}.{kind}", name, box, 0, 1.0)
        name = f"{prefix}experts.down.{kind}"
        # Every part has the whole bias, which the routing weights then share out.
        axis, factor = (1, parts / total) if kind == "weight" else (None, 1 / total)
        yield _copies(dense, f"{prefix}down.{kind}", name, Box.whole(fresh.shape(name)), axis, factor)
    yield _repeated_rows(fresh, prefix + "router.weight", parts)
    if experts.shared_width:
        name = prefix + "shared.down.weight"
        yield Piece(name, Box.whole(fresh.shape(name)), torch.float32, lambda _, out: out.zero_())


def _copies(dense: Checkpoint, source: str, name: str, held: Box, cut: int | None, factor: float) -> Piece:
    """held: [experts, ..., *one part's shape]. cut: the axis of `source` that is cut into parts, if any."""
    shape = dense.shape(source)
    width = 0 if cut is None else held.size[cut - len(shape)]
    parts = 1 if cut is None else shape[cut] // width

    def copy_to(box: Box, out: Tensor) -> None:
        inner = Box(box.offset[-len(shape) :], box.size[-len(shape) :])
        for place, expert in enumerate(box.along(0)[:parts]):
            offset = [start + (expert % parts * width if axis == cut else 0) for axis, start in enumerate(inner.offset)]
            out[place::parts].copy_(dense.read(source, Box(tuple(offset), inner.size), torch.float32).mul_(factor))

    return Piece(name, held, dense.dtype(source) if factor == 1 else torch.float32, copy_to)


def _repeated_rows(fresh: Checkpoint, name: str, times: int) -> Piece:
    def copy_to(box: Box, out: Tensor) -> None:
        rows = torch.tensor(box.along(0)) // times
        out.copy_(fresh.read(name)[rows, box.offset[1] : box.along(1).stop])

    return Piece(name, Box.whole(fresh.shape(name)), torch.float32, copy_to)
