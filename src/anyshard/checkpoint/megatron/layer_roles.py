"""The kinds of layer that a model has, and the parameters that Megatron makes of each one's logical tensors."""

from typing import NamedTuple

from anyshard.config.architecture import Architecture
from anyshard.layout.specs import TensorSpec
from anyshard.model.tensors import depth_tensors, layer_tensors

_QKV = ("query", "key", "value", "attention_gate")
_FUSED = {
    "gate": "fc1",
    "up": "fc1",
    "shared.gate": "shared_fc1",
    "shared.up": "shared_fc1",
    "shared.down": "shared_fc2",
}
_FUSED |= {"experts.gate_up": "expert_fc1", "experts.up": "expert_fc1", "experts.down": "expert_fc2"}


class LayerKind(NamedTuple):
    has_experts: bool
    is_depth: bool


def kind_of(a: Architecture, layer: int) -> LayerKind:
    return LayerKind(a.block_spec(max(layer, 0)).feed_forward.name == "experts", layer >= a.num_layers)


def kinds_of(a: Architecture) -> dict[LayerKind, int]:
    """Return a layer of each kind."""
    return {kind_of(a, layer): layer for layer in range(a.num_layers + a.prediction_depths)}


def layer_specs(a: Architecture) -> dict[str, TensorSpec]:
    """Return the logical tensors of every kind of layer, by their names within it."""
    return {name: spec for layer in kinds_of(a).values() for name, spec in _specs_of_layer(a, layer).items()}


def _specs_of_layer(a: Architecture, layer: int) -> dict[str, TensorSpec]:
    prefix, specs = f"layers.{layer}.", layer_tensors(a, layer)
    if layer in a.depth_layers:
        specs = depth_tensors(a, layer) + specs
    return {spec.name.removeprefix(prefix): spec for spec in specs if spec.name.startswith(prefix)}


def roles_of_layer(a: Architecture, layer: int) -> set[str]:
    fused = _FUSED if a.latent else _FUSED | dict.fromkeys(_QKV, "qkv")
    names = (name.rpartition(".") for name in _specs_of_layer(a, layer))
    return {f"{fused.get(module, module)}.{kind}" for module, _, kind in names}
