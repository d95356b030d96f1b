"""PEFT's names, which are those of the transformers model in memory, and the logical tensors behind them."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from anyshard.checkpoint.hosted.frame import frame_of
from anyshard.checkpoint.hosted.identify import wrapper_module
from anyshard.checkpoint.huggingface.carrying import usable_wrapper
from anyshard.checkpoint.huggingface.choice import choose_family
from anyshard.checkpoint.huggingface.experts import DOWN, GATE_UP, Fused, OneExpert
from anyshard.checkpoint.huggingface.family import Family, Rows
from anyshard.checkpoint.huggingface.files import CONFIG
from anyshard.checkpoint.huggingface.read import _full_name
from anyshard.checkpoint.huggingface.wrapper import NEW, TEXT_CONFIG, unwrapped_name, wrapped_name
from anyshard.checkpoint.huggingface.write import huggingface_views, json_asset
from anyshard.checkpoint.stored import Checkpoint
from anyshard.checkpoint.views import View
from anyshard.config.architecture import Architecture
from anyshard.config.lora import Lora
from anyshard.config.lora_flags import all_targets
from anyshard.layout.boxes import Box
from anyshard.model.hosted.anatomy import anatomy_of
from anyshard.model.hosted.probes.matrices import sites_of
from anyshard.model.tensors import model_tensors

PREFIX = "base_model.model."
EMBEDDING, HEAD = "embedding", "head"


class Stacked(NamedTuple):
    """Some outputs of a logical projection, within a module of transformers."""

    module: str
    rows: range
    start: int


class Matrix(NamedTuple):
    parts: tuple[Stacked, ...]
    inputs: int
    transposed: bool = False

    @property
    def outputs(self) -> int:
        return sum(len(part.rows) for part in self.parts)


class ExpertMatrices(NamedTuple):
    """A parameter of [experts, out, in], or of its transpose."""

    module: str
    number: int
    outputs: tuple[int, ...]
    """As the logical tensor has them: [2, width] for the gate and the up projection."""
    inputs: int
    interleaved: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.outputs)


@dataclass
class Names:
    """All are those of the text model alone."""

    outer: Mapping[str, str]
    """The modules of the embedding and of the heads that a model of this kind can have, by their logical names."""
    tensors: dict[str, View] = field(default_factory=dict)
    matrices: dict[str, Matrix] = field(default_factory=dict)
    """By module."""
    experts: dict[str, ExpertMatrices] = field(default_factory=dict)
    """By parameter, in the order in which PEFT wraps them."""
    single_experts: dict[str, tuple[str, int, int]] = field(default_factory=dict)
    """By the modules of transformers 4, which had one for each expert: its fused parameter, its number and half."""
    adaptable: frozenset[str] = frozenset()
    """The logical projections that can have an adapter."""
    own: Callable[[str], str | None] = lambda name: name
    """From a tensor's name in a PEFT file. None if it is no part of the text model."""
    spelled: Callable[[str], str] = lambda name: name
    """The reverse."""
    wrapped: str = ""
    """Within a model that also has a vision tower, what the names of the text model's trunk begin with."""


def names_of(source: Checkpoint) -> Names:
    a = dataclasses.replace(source.transformer.trunk, lora=None)
    if a.hosted:
        return _in_wrapper(_of_hosted(a), source)
    family, _ = choose_family(a)
    heads = {logical: name for name, logical in family.heads.items()}
    trunk = {logical: family.base + name for name, logical in family.trunk.items()}
    wrapper = usable_wrapper(a, family, json_asset(source, CONFIG))
    names = Names(heads | {EMBEDDING: trunk[EMBEDDING]}, wrapped=NEW if wrapper else "")
    if a.causal:
        names.outer = {**names.outer, HEAD: "lm_head"}
    routed = (f".{GATE_UP}.", f".{DOWN}.", ".router.weight", ".router.bias")
    for name, view in huggingface_views(a).items():
        if view.parts and not any(word in view.parts[0].name for word in routed):
            is_head = view.parts[0].name.startswith(f"{HEAD}.weight")
            _add(names, f"{names.outer[HEAD]}.weight" if is_head else name, view)
    routers = _add_experts(names, family, a)
    everything = model_tensors(dataclasses.replace(a, lora=Lora(1, 1, targets=all_targets(a))))
    names.adaptable = frozenset(name.removesuffix(".lora_b") for name in everything if name.endswith(".lora_b"))

    def own(name: str) -> str | None:
        # An adapter may have been trained on the text model alone.
        text = (unwrapped_name(family, name) if names.wrapped else None) or name
        if not text.startswith("lm_head."):
            text = _full_name(family, text)
        module, _, last = text.rpartition(".")
        module = names.outer.get(family.heads.get(module, ""), routers.get(module, module))
        roots = (*names.outer.values(), *trunk.values(), family.base + family.layer_prefix)
        is_text = f"{module}.".startswith(tuple(f"{root}." for root in roots))
        return f"{module}.{last}" if is_text or not names.wrapped else None

    names.own = own
    if names.wrapped:
        names.spelled = lambda name: wrapped_name(family, name, NEW)
    return names


def _add(names: Names, name: str, view: View) -> None:
    names.tensors[name] = view
    if name.endswith(".weight") and len(view.shape) == 2:
        rows = cast(tuple[Rows, ...], view.parts)
        parts = tuple(Stacked(part.name.removesuffix(".weight"), part.box.along(0), part.start) for part in rows)
        names.matrices[name.removesuffix(".weight")] = Matrix(parts, rows[0].box.size[1], rows[0].transposed)


def _add_experts(names: Names, family: Family, a: Architecture) -> dict[str, str]:
    """Returns the routers' names by those that they have had."""
    specs, routers = model_tensors(a), {}
    for layer in a.expert_layers if a.experts else ():
        fused = [form for form in family.experts if isinstance(form, Fused)][-1]
        start, prefix = f"{family.base}{family.layer_prefix}.{layer}.", f"layers.{layer}."
        for name, view in family.layer_views(a, specs, layer, start, {start + fused.sign}).items():
            if name.startswith(f"{start}{fused.router}.") and view.parts:
                _add(names, name, view)
        names.tensors |= {start + name: view for name, view in fused.views(specs, prefix)}
        parameters = {prefix + GATE_UP: start + fused.gate_up, prefix + DOWN: start + fused.down}
        for module in reversed(parameters):
            count, *outputs, inputs = specs[f"{module}.weight"].shape
            interleaved = fused.interleaved and len(outputs) > 1
            names.experts[parameters[module]] = ExpertMatrices(module, count, tuple(outputs), inputs, interleaved)
        for form in family.experts:
            routers[start + form.router] = start + fused.router
            for name, view in form.views(specs, prefix):
                if isinstance(part := view.parts[0], OneExpert):
                    place = part.box.offset[0], part.box.offset[1] if len(part.box.size) == 4 else 0
                    parameter = parameters[part.name.removesuffix(".weight")]
                    names.single_experts[start + name.removesuffix(".weight")] = (parameter, *place)
    return routers


def _of_hosted(a: Architecture) -> Names:
    assert a.hosted is not None
    anatomy, specs, sites = anatomy_of(a.hosted), model_tensors(a), sites_of(a.hosted)
    names = Names({EMBEDDING: anatomy.embedding, HEAD: anatomy.head, "score": "score"}, adaptable=frozenset(sites))
    for name, spec in specs.items():
        if name in anatomy.weights or name == "score.weight":
            path = anatomy.weights[name].paths[0] if name in anatomy.weights else name
            _add(names, path, View(spec.shape, (Rows(name, Box.whole(spec.shape)),)))
    for module, site in reversed(sites.items()):
        *experts, outputs, inputs = site.shape
        if experts:
            names.experts[site.path] = ExpertMatrices(module, experts[0], (outputs,), inputs)
        else:
            names.matrices[site.owner] = Matrix((Stacked(module, range(outputs), 0),), inputs, site.transposed)
    return names


def _in_wrapper(names: Names, source: Checkpoint) -> Names:
    a, config = source.transformer, json_asset(source, CONFIG)
    assert a.hosted is not None
    if a.hosted.remote_code or TEXT_CONFIG not in config or (wrapper := wrapper_module(config)) is None:
        return names
    weights, keys = anatomy_of(a.hosted).weights, frame_of(a.hosted, wrapper, wraps=True).keys
    theirs = {path: key for name, weight in weights.items() for path, key in zip(weight.paths, keys[name])}
    modules = {path.rpartition(".")[0]: key.rpartition(".")[0] for path, key in theirs.items()}
    # An adapter may have been trained on the text model alone.
    back = {module: module for module in (*modules, "score")} | {key: module for module, key in modules.items()}

    def own(name: str) -> str | None:
        module, _, last = name.rpartition(".")
        return f"{back[module]}.{last}" if module in back else None

    def spelled(name: str) -> str:
        module = name
        while module and module not in modules:
            module = module.rpartition(".")[0]
        return modules.get(module, module) + name.removeprefix(module)

    trunk = modules[names.outer[EMBEDDING]].rpartition(".")[0]
    return dataclasses.replace(names, own=own, spelled=spelled, wrapped=f"{trunk}.")
