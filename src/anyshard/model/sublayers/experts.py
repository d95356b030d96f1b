"""A mixture of experts: a router, many MLPs of which each token passes a few, and perhaps a shared one."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from anyshard.config.architecture import Architecture
from anyshard.kernels.interface import Groups
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.dispatch import Dispatcher, Routed
from anyshard.model.expert_linear import ExpertLinear, expert_linear_tensors
from anyshard.model.linear import Linear, linear_tensors
from anyshard.model.recompute import freed_until_backward
from anyshard.model.router import Router, router_tensors
from anyshard.model.sublayer import Sublayer, Work


class MixtureOfExperts(Sublayer):
    output_name, context_parallel = "down", True

    @staticmethod
    def tensors(a: Architecture, layer: int) -> list[TensorSpec]:
        assert a.experts is not None
        prefix, width, (channels, shared) = f"layers.{layer}.", Dim(a.hidden_size), _channels(a)
        specs = router_tensors(a, layer)
        specs += expert_linear_tensors(a, f"{prefix}experts.{_first(a)}", (Dim(1 + a.gated), channels), width)
        specs += expert_linear_tensors(a, f"{prefix}experts.down", (width,), channels)
        if shared.size:
            for name in _first(a).split("_"):
                specs += linear_tensors(a, f"{prefix}shared.{name}", shared, width, bias=False)
            specs += linear_tensors(a, f"{prefix}shared.down", width, shared, bias=False)
        if a.experts.shared_gate:
            specs.append(TensorSpec(f"{prefix}shared_gate.weight", (Dim(1), width), "matrix", partial="always"))
        return specs

    @staticmethod
    def work(a: Architecture, layer: int, seq_length: int, layout: Layout) -> Work:
        assert a.experts is not None
        routed, shared = (dim.widest(layout) for dim in _channels(a))
        rows = _rows_per_token(a, layout)
        channels, copies = rows * routed + shared, rows * a.hidden_size
        inner = channels * (3 if a.gated else 2)
        also_kept = channels if a.gated and a.activation != "silu" else 0
        # The router's few float32 tensors, each as wide as the experts are many.
        also_kept += 6 * a.experts.count
        sent = _ranks_per_token(a, layout) * a.hidden_size if layout.ep_copies > 1 else 0
        activations, working = inner + 2 * copies, inner + 2 * max(copies, sent)
        return Work(activations, also_kept, working, recomputable=channels, shuffled=copies + sent, dispatched=sent)

    @staticmethod
    def cache_per_position(a: Architecture, layer: int, layout: Layout) -> int:
        return 0

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        a, prefix = builder.architecture, f"layers.{layer}."
        assert a.experts is not None
        self.router = Router(builder, layer)
        self.shared = _SharedExpert(builder, layer) if a.experts.shared_width else None
        self.up = ExpertLinear(builder, f"{prefix}experts.{_first(a)}", layer)
        self.down = ExpertLinear(builder, f"{prefix}experts.down", layer)
        self._dispatcher = Dispatcher(builder.mesh, a.experts.count, builder.kernels.shuffling)
        self._tp, self._activated = builder.tp, partial(_activated, builder)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        chosen, weights = self.router(x, context)
        keys = context.batch.dropout_keys if self.up.drops(context) or self.down.drops(context) else None
        shared = partial(self.shared, x, context) if self.shared else None
        tokens, experts = Routed(x, chosen, weights, keys), partial(self._experts, context)
        result = self._dispatcher.run(tokens, context.batch.filler, experts, shared)
        return self._tp.reduce_from_region(result)

    def _experts(self, context: ForwardContext, rows: Tensor, groups: Groups, keys: Tensor | None) -> Tensor:
        product = self.up(rows, groups, keys, context)
        return self._activated(product, lambda activated: self.down(activated, groups, keys, context))


class _SharedExpert(nn.Module):
    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__()
        a, prefix = builder.architecture, f"layers.{layer}.shared"
        self.up = Linear(builder, [f"{prefix}.{name}" for name in _first(a).split("_")], layer)
        self.down = Linear(builder, [f"{prefix}.down"], layer)
        self.gate = Linear(builder, [f"{prefix}_gate"]) if f"{prefix}_gate.weight" in builder.specs else None
        self._activated = partial(_activated, builder)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> this rank's part of the result: [tokens, h]."""
        y = self._activated(self.up(x, context), lambda activated: self.down.product(activated, None, context))
        return y * self.gate(x).sigmoid() if self.gate else y


def _activated(builder: StageBuilder, product: Tensor, down: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `down` of the product's activation, which selective recomputation does not keep."""
    activated = builder.activate(product, None)
    result = down(activated)
    if builder.config.recompute != "selective" or not len(product):
        return result
    return freed_until_backward(result, [activated], lambda kept: [builder.activate(kept, None)], product)


def _rows_per_token(a: Architecture, layout: Layout) -> float:
    """Return the rows that the fullest rank's experts get for each of its own tokens, under an even load."""
    assert a.experts is not None
    own = Dim(a.experts.count, "ep").widest(layout)
    return a.experts.top_k * own / a.experts.count * layout.ep_copies


def _ranks_per_token(a: Architecture, layout: Layout) -> float:
    """Return to how many ranks a rank sends each token, if tokens choose at random within their groups."""
    assert a.experts is not None
    parts = max(layout.ep * a.experts.top_groups / a.experts.groups, min(a.experts.top_groups, layout.ep))
    return parts * (1 - (1 - 1 / parts) ** a.experts.top_k) * layout.ep_copies / layout.ep


def _first(a: Architecture) -> str:
    return "gate_up" if a.gated else "up"


def _channels(a: Architecture) -> tuple[Dim, Dim]:
    """Return those of a routed expert, and of the shared one."""
    assert a.experts is not None
    routed = Dim(a.experts.width, "etp", name="channels in an expert")
    return routed, Dim(a.experts.shared_width, "tp", name="channels in the shared expert")
