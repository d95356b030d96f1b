"""LoRA for a class of `transformers`: the tensors of its adapters, and the bits of its base."""

from dataclasses import replace

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.config.lora import ALL_LINEAR
from anyshard.config.lora_flags import PEFT_TARGETS
from anyshard.errors import InputError
from anyshard.layout.specs import TensorSpec
from anyshard.model.hosted.anatomy import kind_of
from anyshard.model.hosted.probes.matrices import sites_of
from anyshard.model.lora import adapter_tensors, base_bits

_THEIR_NAMES = {ours: theirs for theirs, ours in PEFT_TARGETS.items()}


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
        adapter = a.lora.adapter(module, module in targeted)
        if adapter and a.lora.dropout and not site.by_token:
            raise InputError(
                f"--lora-dropout cannot reach {site.path} of {kind_of(a.hosted)}, which does not take the tokens in "
                "their order; set it to 0, or leave that matrix out of --lora-targets."
            )
        for own in adapter_tensors(adapter, (outputs,), inputs, tuple(experts)):
            # Unless the layer is split, every rank computes all of it, and so has all of its gradient.
            by_name[own.name] = replace(own, used_in=spec.used_in, partial=None)
    return list(by_name.values())


def _targeted(hosted: Hosted, targets: tuple[str, ...]) -> set[str]:
    sites, found = sites_of(hosted), set[str]()

    def ending_in(words: str) -> set[str]:
        return {name for name in sites if name.endswith(f".{words}")}

    for target in targets:
        # The built-in model's "gate" is an MLP's; in a class, it is a router's name.
        own = set(sites) if target == ALL_LINEAR else ending_in(_THEIR_NAMES.get(target, target)) or ending_in(target)
        if not own:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in sites))
            raise InputError(f"--lora-targets has {target!r}, which {kind_of(hosted)} lacks; it has {known or 'none'}.")
        found |= own
    return found
