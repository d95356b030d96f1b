"""Tensor parallelism for a class of `transformers`, as far as its config's plan proves to be right.

The embedding and the head are anyshard's own, which split the vocabulary.
"""

import dataclasses
from collections.abc import Collection, Mapping

from torch import nn

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.layout.specs import TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.hosted.anatomy import anatomy_of, kind_of
from anyshard.model.hosted.classes import config_of
from anyshard.model.hosted.probes.tensor_parallel import Proven, proven_splits
from anyshard.model.hosted.split_maps import ways_of
from anyshard.model.split_modules.check import without_numbers
from anyshard.model.split_modules.cuts import Cut
from anyshard.model.split_modules.splitter import Splitter
from anyshard.state.param import Param


def largest_tp(hosted: Hosted) -> int:
    heads = getattr(config_of(hosted).get_text_config(), "num_attention_heads", None)
    return heads if isinstance(heads, int) and ways_of(hosted) else 1


class ClassSplit:
    """How some ranks share out a class's blocks."""

    def __init__(self, a: Architecture, seq_length: int, ranks: int, tried: bool = True) -> None:
        """Unless it is `tried`, it takes the plan at its word, which is good enough for an estimate."""
        assert a.hosted is not None
        self._hosted, self._ranks, self._modules = a.hosted, ranks, dict[str, Proven]()
        if ranks > 1 and tried:
            self._modules = proven_splits(a.hosted, seq_length, ranks)
        elif ranks > 1:
            self._modules = {path: Proven(*ways[0], frozenset()) for path, ways in ways_of(a.hosted).items()}
        if a.lora:
            # Adapters and quantised bases have no packed parts.
            self._modules = {path: each for path, each in self._modules.items() if not _is_packed(each)}
        self._cuts: dict[str, Cut] = {}
        self._partial: set[str] = set()
        names = anatomy_of(a.hosted).logical_names if self._modules else {}
        for path, each in self._modules.items():
            self._cuts |= {names[f"{path}.{own}"]: cut for own, cut in each.plan.tensors.items()}
            self._partial |= {names[f"{path}.{own}"] for own in each.partial}

    @property
    def deals_heads(self) -> bool:
        return any(each.way.heads for each in self._modules.values())

    def check(self) -> None:
        if self._ranks > 1 and not self._modules:
            raise InputError(
                f"no part of {kind_of(self._hosted)} gives the same result when its config's base_model_tp_plan "
                f"splits it over {self._ranks} ranks; use --fsdp or --pp in place of --tp."
            )

    def left_whole(self) -> list[str]:
        """Return the kinds of module that every rank computes all of, against the plan."""
        paths = [path for path in ways_of(self._hosted) if path not in self._modules] if self._ranks > 1 else []
        return list(dict.fromkeys(map(without_numbers, paths)))

    def specs(self, whole: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        return {name: self._spec(spec) for name, spec in whole.items()}

    def repack(self, name: str, param: Param, builder: StageBuilder) -> None:
        if cut := self._cuts.get(name):
            cut.repack(param, builder.mesh)

    def apply(self, module: nn.Module, builder: StageBuilder, summing: Collection[str]) -> None:
        """summing: the paths of the layers that run as anyshard's `Linear`, which ends a region itself."""
        team, device = builder.mesh.tp, builder.mesh.device
        for path, each in self._modules.items():
            part, own = module.get_submodule(path), [key for key in each.plan.edges if f"{path}.{key}" in summing]
            splitter = Splitter(each.plan, team, device, summing=own, meanwhile=builder.weight_gradients.run)
            splitter.apply(part)
            each.way.set_groups(part, splitter, team)

    def _spec(self, spec: TensorSpec) -> TensorSpec:
        layer, _, kind = spec.name.rpartition(".")
        name = spec.name
        if spec.role == "adapter":
            name = f"{layer}.weight"
        cut = self._cuts.get(name)
        if name in self._partial or (cut and spec.role == "adapter"):
            spec = dataclasses.replace(spec, partial="always")
        # Of an adapter's two matrices, one has the layer's outputs and the other its inputs.
        if cut and (spec.role != "adapter" or kind == ("lora_b", "lora_a")[cut.axis]):
            return cut.applied_to(spec)
        return spec


def _is_packed(proven: Proven) -> bool:
    return any(edge.summed for edge in proven.plan.edges.values())
