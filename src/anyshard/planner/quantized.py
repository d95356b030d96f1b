"""What a quantised LoRA base saves of a rank's memory."""

from collections.abc import Iterable, Sequence

from anyshard.cost.layers import ModelCost, Quantized
from anyshard.layout.codes import held_form
from anyshard.layout.grid import Layout
from anyshard.layout.specs import TensorSpec
from anyshard.planner.choice import Choice, StageCost


def quantized_layers(specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    """Return the tensors of the layers, if any of them is quantised."""
    own = [spec for spec in specs if spec.name.startswith("layers.")]
    return own if any(spec.bits for spec in own) else []


def mean_bytes(specs: Iterable[TensorSpec], element_bytes: int) -> float:
    """Return what devices hold for each element of these tensors."""
    sizes = [(held_form(spec).numel if spec.bits else spec.numel * element_bytes, spec.numel) for spec in specs]
    return sum(size for size, _ in sizes) / sum(elements for _, elements in sizes)


def quantized_cost(layers: Sequence[TensorSpec], model: ModelCost, on_cpu: bool) -> Quantized | None:
    if not layers:
        return None
    layout = Layout(tp=model.tp, dp=model.ep, ep=model.ep)
    shapes = {spec.dims: spec for spec in layers if spec.bits}
    # A dense gate and up projection are expanded as one matrix. PyTorch goes through indices and float32.
    largest = max(spec.largest_box(layout) * (1 if spec.per_expert else 2) for spec in shapes.values())
    return Quantized(mean_bytes(layers, model.weight_bytes), largest * (model.weight_bytes + 6 * on_cpu))


def saved_bytes(
    model: ModelCost, choice: Choice, own: Sequence[StageCost], rank: int, whole: float, in_blocks: float
) -> float:
    """whole: the elements that a rank has in full at its peak, `in_blocks` of them in layers."""
    layout, saving = choice.layout, model.weight_bytes - model.layer_bytes
    if choice.zero < 3:
        return in_blocks * saving
    ends = [end.parameters for end, at in ((model.first, 0), (model.last, layout.pp - 1)) if end and at == rank]
    routed = sum(stage.routed.parameters for stage in own)
    dense = sum(stage.parameters for stage in own) - sum(ends) - routed
    shard = dense / choice.shards + routed / choice.expert_shards
    # Beside quantised blocks, the peak comes when the embedding or the head is gathered.
    return (shard + max(0.0, min(in_blocks, whole - max(ends, default=0)))) * saving
