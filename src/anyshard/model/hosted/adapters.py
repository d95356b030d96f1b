"""LoRA for a class of `transformers`: which of its matrices can have an adapter or be quantised, and their tensors."""

import functools
from dataclasses import dataclass, replace

from torch import nn

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.config.lora import ALL_LINEAR
from anyshard.config.lora_flags import PEFT_TARGETS
from anyshard.errors import InputError
from anyshard.layout.specs import TensorSpec
from anyshard.model.hosted.anatomy import anatomy_of, kind_of
from anyshard.model.hosted.classes import build_on_meta
from anyshard.model.lora import adapter_tensors, base_bits

_THEIR_NAMES = {ours: theirs for theirs, ours in PEFT_TARGETS.items()}


@dataclass(frozen=True)
class Site:
    """The matrix of a linear layer in a block, or the stacked matrices of a block's experts."""

    weight: str
    """Its logical name."""
    path: str
    """Its key in the module's `state_dict`."""
    shape: tuple[int, ...]
    """[out, in] or [experts, out, in], even if it is `transposed`."""
    transposed: bool

    @property
    def owner(self) -> str:
        return self.path.rpartition(".")[0]


@functools.lru_cache(maxsize=8)
def sites_of(hosted: Hosted) -> dict[str, Site]:
    """Return them by the logical name that an adapter's tensors begin with."""
    from transformers.pytorch_utils import Conv1D

    anatomy, module, sites = anatomy_of(hosted), build_on_meta(hosted), {}
    for name, weight in anatomy.weights.items():
        path, shape = weight.paths[0], weight.shape
        if weight.role != "matrix" or not name.startswith("layers.") or len(weight.paths) > 1 or 0 in shape:
            continue
        owner = module.get_submodule(path.rpartition(".")[0])
        if (
            isinstance(owner, nn.Linear | Conv1D)
            and path.endswith(".weight")
            and "router" not in type(owner).__name__.lower()
        ):
            transposed = isinstance(owner, Conv1D)
        elif len(shape) == 3 and "expert" in type(owner).__name__.lower():
            transposed = bool(getattr(owner, "is_transposed", False))
        else:
            continue
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        sites[name.removesuffix(".weight")] = Site(name, path, shape, transposed)
    return sites


def with_adapters(a: Architecture, specs: list[TensorSpec]) -> list[TensorSpec]:
    """Return the class's tensors with those of the adapters, and with the bits of a quantised base."""
    if not (a.lora and a.hosted):
        return specs
    sites, by_name = sites_of(a.hosted), {spec.name: spec for spec in specs}
    targeted = set() if a.lora.adapters else _targeted(a.hosted, a.lora.targets)
    for module, site in sites.items():
        spec = by_name[site.weight] = replace(by_name[site.weight], bits=base_bits(a, site.weight))
        *experts, outputs, inputs = spec.dims
        if site.transposed:
            outputs, inputs = inputs, outputs
        for own in adapter_tensors(a.lora.adapter(module, module in targeted), (outputs,), inputs, tuple(experts)):
            # Every rank computes all of a layer that is not split, and so has all of its gradient.
            by_name[own.name] = replace(
                own, used_in=spec.used_in, partial=own.partial if outputs.over or inputs.over else spec.partial
            )
    return list(by_name.values())


def _targeted(hosted: Hosted, targets: tuple[str, ...]) -> set[str]:
    sites, found = sites_of(hosted), set[str]()
    for target in targets:
        endings = (f".{target}", f".{_THEIR_NAMES.get(target, target)}")
        # The built-in model's "gate" is an MLP's; in a class, it is a router's name.
        own = {name for name in sites if name.endswith(endings[1])} or {
            name for name in sites if name.endswith(endings[0])
        }
        own = set(sites) if target == ALL_LINEAR else own
        if not own:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in sites))
            raise InputError(f"--lora-targets has {target!r}, which {kind_of(hosted)} lacks; it has {known or 'none'}.")
        found |= own
    return found
