"""A model family: how one `model_type` spells the transformer's settings and tensors."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from anyshard.checkpoint.huggingface.experts import Fused, PerExpert
from anyshard.checkpoint.views import Part, View
from anyshard.config.architecture import Architecture
from anyshard.config.records import fits
from anyshard.errors import InputError
from anyshard.layout.boxes import Box, share
from anyshard.layout.specs import TensorSpec
from anyshard.model.tensors import model_tensors

Json = dict[str, Any]
# The first name of each activation is the one that is written.
_ACTIVATIONS = {
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "silu": ("silu", "swish"),
    "relu": ("relu",),
    "squared_relu": ("relu2",),
    "identity": ("linear",),
    "quick_gelu": ("quick_gelu",),
}


class NotBuiltInError(InputError):
    """A config may be right, but the built-in layers cannot compute it."""

    key = "model_type"


def unsupported(key: str, value: Any, next_step: str = "") -> InputError:
    error = NotBuiltInError(f"{key} is {value!r:.200}, which the built-in layers do not support. {next_step}".rstrip())
    error.key = key
    return error


@dataclass(frozen=True)
class Module:
    """A stored module that is more than a renamed logical one."""

    sources: tuple[str, ...]
    """Logical modules whose rows are stacked."""
    by_group: bool = False
    """The stack repeats for each key-value head: its queries, its key, its value."""
    transposed: bool = False
    when: Callable[[Architecture], bool] = lambda architecture: True
    groups: Callable[[Architecture], int] = lambda architecture: 1
    """Otherwise it repeats this many times, with an equal part of each module's rows."""


QKV_BY_GROUP = Module(("query", "key", "value"), by_group=True)


@dataclass(frozen=True)
class Rows(Part):
    """A part that is a run of the stored tensor's rows (or columns), so any box of it is a box of the file."""

    start: int = 0
    transposed: bool = False

    def copy_from(self, copy_stored: Callable[[Box, Tensor], object], box: Box, out: Tensor) -> None:
        offset = (self.start + box.offset[0] - self.box.offset[0], *box.offset[1:])
        if self.transposed:
            copy_stored(Box(offset[::-1], box.size[::-1]), out.T)
        else:
            copy_stored(Box(offset, box.size), out)


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    """The start of the names of its classes in transformers."""
    keys: Mapping[str, tuple[str | None, Any]]
    """For each key of config.json: the Architecture field with the same value, if any, and the key's default."""
    read: Callable[[Json], Json]
    """From config.json, defaults filled in, to the fields that `keys` does not give."""
    write: Callable[[Architecture], Json]
    """The keys that have no field of their own. If reading them gives another model, the family is not used."""
    base: str
    """The prefix of every tensor outside the heads."""
    trunk: Mapping[str, str]
    """Stored module to logical module, as in `layer` and `heads`. Modules that a model lacks are passed over."""
    layer_prefix: str
    layer: Mapping[str, str | Module]
    heads: Mapping[str, str] = field(default_factory=lambda: {"lm_head": "head", "score": "score"})
    causal_class: str = "ForCausalLM"
    class_infix: str = ""
    """Follows `class_name` in all classes but that one, as in Gemma3TextModel."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Keys of which only one value is supported."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of keys."""
    derived: tuple[str, ...] = ()
    """Endings of the names of stored tensors that are no weights of their own, such as attention masks."""
    layer_tensors: Mapping[str, str] = field(default_factory=dict)
    """Stored tensor to logical tensor, for those of a layer whose stored name does not end in .weight or .bias."""
    experts: tuple[PerExpert | Fused, ...] = ()
    """The forms that routers and routed experts may have in the files. The first is written, and the last fused
    one is how transformers holds them in memory."""
    scores: bool = True
    """Whether transformers has a class for its reward models."""
    experts_optional: bool = False
    """Whether a model without experts may be exported as this family, though it has some."""

    def read_config(self, config: Json) -> Json:
        """Return the Architecture fields that a config.json gives, which are all but the heads."""
        values = {key: default for key, (_, default) in self.keys.items()} | config
        values |= {key: config[alias] for alias, key in self.aliases.items() if config.get(alias) is not None}
        for key, only in {
            "pruned_heads": {},
            "per_layer_config": {},
            **self.required,
        }.items():
            if values.get(key) not in (only, None):
                raise unsupported(key, values[key])
        fields = {"family": self.model_type}
        for key, (name, _) in self.keys.items():
            if name in ("activation", "norm_eps") and values[key] is None:
                raise unsupported(key, None, "Give it a value, or leave the key out.")
            if name and values[key] is not None:
                fields[name] = _read_activation(key, values[key]) if name == "activation" else values[key]
        fields |= self.read(values)
        width, heads = values_of(fields, "hidden_size", "num_heads")
        return {"num_kv_heads": heads, "head_dim": width // heads, "ffn_hidden_size": 4 * width} | fields

    def write_config(self, architecture: Architecture) -> Json:
        values = architecture.to_json() | {"activation": _ACTIVATIONS[architecture.activation][0]}
        config = {key: values[name] for key, (name, _) in self.keys.items() if name}
        return {"model_type": self.model_type} | config | self.write(architecture)

    def views(self, architecture: Architecture, stored: Container[str] = ()) -> dict[str, View]:
        """Return every stored tensor by its name. Experts have the form that the names in `stored` show, if any."""
        specs = model_tensors(architecture)
        views = module_views(architecture, specs, self.trunk, self.base, "")
        for layer in range(architecture.num_layers):
            views |= self.layer_views(architecture, specs, layer, f"{self.base}{self.layer_prefix}.{layer}.", stored)
        return views | module_views(architecture, specs, self.heads, "", "")

    def layer_views(
        self,
        architecture: Architecture,
        specs: Mapping[str, TensorSpec],
        layer: int,
        start: str,
        stored: Container[str],
    ) -> dict[str, View]:
        """Return the tensors of one block, whose stored names begin with `start`."""
        prefix = f"layers.{layer}."
        views = module_views(architecture, specs, self.layer, start, prefix)
        for name, source in self.layer_tensors.items():
            if prefix + source in specs:
                views[start + name] = _stack([specs[prefix + source]], Module((source,)), architecture)
        if prefix + "router.weight" in specs:
            form = next((form for form in self.experts if start + form.sign in stored), self.experts[0])
            views |= module_views(architecture, specs, {form.router: "router"}, start, prefix)
            views |= {start + name: view for name, view in form.views(specs, prefix)}
            if prefix + "shared.down.weight" not in specs:
                views |= self._empty_shared_expert(start, architecture.hidden_size)
        return views

    def _empty_shared_expert(self, start: str, hidden: int) -> dict[str, View]:
        """transformers builds a family's shared expert even at width 0, and looks for its tensors."""
        shapes = {"shared.gate": (0, hidden), "shared.up": (0, hidden), "shared.down": (hidden, 0)}
        shapes["shared_gate"] = (1, hidden)
        return {
            f"{start}{name}.weight": View(shapes[source], ())
            for name, source in self.layer.items()
            if isinstance(source, str) and source in shapes
        }


def module_views(
    architecture: Architecture,
    specs: Mapping[str, TensorSpec],
    modules: Mapping[str, str | Module],
    start: str,
    prefix: str,
) -> dict[str, View]:
    """Return the weights and biases of `modules`, whose stored names begin with `start` and logical with `prefix`."""
    views = {}
    for name, source in modules.items():
        module = source if isinstance(source, Module) else Module((source,))
        for suffix in (".weight", ".bias"):
            if module.when(architecture) and prefix + module.sources[0] + suffix in specs:
                stacked = [specs[prefix + each + suffix] for each in module.sources]
                views[start + name + suffix] = _stack(stacked, module, architecture)
    return views


def values_of(fields: Json, *names: str) -> Iterator[int]:
    """Yield sizes that must be positive whole numbers before anything is computed from them."""
    for name in names:
        value = fields.get(name)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{name} is {value!r:.80}, which no model can have.")
        yield value


def positive(config: Json, key: str) -> float:
    if not (fits(float, value := config[key]) and value > 0):
        raise InputError(f"{key} is {value!r:.80}; it must be a positive number.")
    return value


def _read_activation(key: str, name: Any) -> str:
    for activation, names in _ACTIVATIONS.items():
        if name in names:
            return activation
    raise unsupported(key, name)


def _stack(specs: list[TensorSpec], module: Module, architecture: Architecture) -> View:
    transposed = module.transposed and len(specs[0].shape) == 2
    groups = architecture.num_kv_heads if module.by_group else module.groups(architecture)
    parts, start = [], 0
    for group in range(groups):
        for spec in specs:
            rows = share(spec.shape[0], groups, group)

            def select(stored: Tensor, start: int = start, stop: int = start + len(rows)) -> Tensor:
                return (stored.T if transposed else stored)[start:stop]

            parts.append(Rows(spec.name, Box.whole(spec.shape).narrow(0, rows), select, start, transposed))
            start += len(rows)
    shape = (start, *specs[0].shape[1:])
    return View(shape[::-1] if transposed else shape, tuple(parts))
