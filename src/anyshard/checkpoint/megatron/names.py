"""The parameters of Megatron's models: what each is called in each format, and the order they are registered in."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from anyshard.config.architecture import Architecture
from anyshard.model.tensors import input_tensors, layer_tensors, output_tensors

Style = Literal["legacy", "epfllm", "local", "transformer_engine"]
"""Megatron-Core's two layer specs name and order the norms differently."""

TIED_HEAD = "tied_head.weight"
FUSED = {"query": "qkv", "key": "qkv", "value": "qkv", "gate": "fc1", "up": "fc1"}
_MAX_ENTRIES = 200_000


class Parameter(NamedTuple):
    role: str
    """A logical tensor's name without its layer, or qkv.* and fc1.* for fused ones, or TIED_HEAD."""
    layer: int | None = None

    @property
    def module(self) -> str:
        return self.role.partition(".")[0]


# Each table is in registration order. A `/` is one level of nesting, and `{}` stands for weight or bias.
_LEGACY_LAYER = {
    "attention_norm": "input_layernorm.{}",
    "qkv": "self_attention.query_key_value.{}",
    "attention_output": "self_attention.dense.{}",
    "mlp_norm": "post_attention_layernorm.{}",
    "fc1": "mlp.dense_h_to_4h.{}",
    "down": "mlp.dense_4h_to_h.{}",
}
_LEGACY_MODEL = {
    "embedding": "language_model/embedding/word_embeddings/{}",
    "embedding_norm": "language_model/embedding/word_embeddings/norm.{}",
    "position_embedding": "language_model/embedding/position_embeddings/{}",
    "token_type_embedding": "language_model/embedding/tokentype_embeddings/{}",
    "layers": "language_model/encoder/layers",
    "final_norm": "language_model/encoder/final_layernorm.{}",
    "pooler": "language_model/pooler/dense.{}",
    "head.weight": "language_model/output_layer/weight",
    "tied_head": "word_embeddings_for_head/{}",
    "head.bias": "lm_head/bias",
    "head_transform": "lm_head/dense.{}",
    "head_norm": "lm_head/layernorm.{}",
    "sentence_head": "binary_head/{}",
    "classifier": "classification_head/{}",
    "score_hidden": "pooler_head/dense1.{}",
    "score": "pooler_head/dense2.{}",
}
_LOCAL_LAYER = {
    "attention_norm": "input_layernorm.{}",
    "attention_output": "self_attention.linear_proj.{}",
    "qkv": "self_attention.linear_qkv.{}",
    "query_norm": "self_attention.q_layernorm.{}",
    "key_norm": "self_attention.k_layernorm.{}",
    "mlp_norm": "pre_mlp_layernorm.{}",
    "fc1": "mlp.linear_fc1.{}",
    "down": "mlp.linear_fc2.{}",
}
_ENGINE_LAYER = (
    {"attention_output": ""}
    | _LOCAL_LAYER
    | {"attention_norm": "self_attention.linear_qkv.layer_norm_{}", "mlp_norm": "mlp.linear_fc1.layer_norm_{}"}
)
_CORE_MODEL = {
    "embedding": "embedding.word_embeddings.{}",
    "position_embedding": "embedding.position_embeddings.{}",
    "layers": "decoder.layers",
    "final_norm": "decoder.final_layernorm.{}",
    "head.weight": "output_layer.weight",
    "tied_head": "output_layer.{}",
    "score_hidden": "pooler_head.dense1.{}",
    "score": "pooler_head.dense2.{}",
}
_OLDER_SPELLINGS = [
    (re.compile(old), new)
    for old, new in {
        r"^language_model\.transformer\.": "language_model.encoder.",
        r"(^|\.)attention\.": r"\1self_attention.",
        r"(input|post_attention|final)_norm\.": r"\1_layernorm.",
        r"^lm_head\.norm\.": "lm_head.layernorm.",
        r"^multichoice_head\.": "classification_head.",
        r"^language_model\.lm_head$": "language_model.output_layer.weight",
    }.items()
]
_LAYER_KEY = re.compile(r"(?:language_model\.encoder|decoder)\.layers\.(?:(\d{1,6})\.)?(.*)")
_NO_PARAMETER = re.compile(r"_extra_state|(^|\.)inv_freq$")
STACKED = -1
"""The layer of a key that has all layers along its first axis."""


class Naming:
    """The names of one model's parameters in one style."""

    def __init__(self, architecture: Architecture, style: Style) -> None:
        self.architecture, self.core = architecture, style in ("local", "transformer_engine")
        self.model = dict(_CORE_MODEL if self.core else _LEGACY_MODEL)
        self.layer = dict({"local": _LOCAL_LAYER, "transformer_engine": _ENGINE_LAYER}.get(style, _LEGACY_LAYER))
        if style == "epfllm":
            self.model = {"head.weight": ""} | self.model | {"head.weight": "language_model/lm_head"}
        if not self.core and architecture.num_labels == 1:
            self.model["classifier"] = "multichoice_head/{}"
        if architecture.block == "parallel":
            self.layer = {"attention_norm": "", "mlp_norm": ""} | self.layer | {"mlp_norm": "mlp_layernorm.{}"}
        if architecture.block == "post_norm":
            norms = {"mlp_norm": "output_layernorm.{}", "attention_norm": "post_attention_layernorm.{}"}
            self.layer = dict.fromkeys(("mlp_norm", "qkv", "attention_output"), "") | self.layer | norms
        # A reader takes the norms of either spec, since a file does not say which one it has.
        self._layer_roles = dict(_roles(_LOCAL_LAYER)) | dict(_roles(_ENGINE_LAYER)) if self.core else {}
        self._layer_roles |= dict(_roles(self.layer))
        self._model_roles = {_respell(key): role for key, role in _roles(self.model)}
        if self.core and not architecture.ties_head and architecture.lm_head:
            self._model_roles["output_layer.weight"] = "head.weight"

    def key(self, parameter: Parameter, first_layer: int = 0) -> str:
        """Return the key in a stage that starts at `first_layer`; a `/` in it is one level of nesting."""
        table = self.model if parameter.layer is None else self.layer
        key = table.get(parameter.role) or table[parameter.module].format(parameter.role.partition(".")[2])
        if parameter.layer is None:
            return key
        number = "" if parameter.layer == STACKED else f"{parameter.layer - first_layer}."
        return f"{self.model['layers']}.{number}{key}"

    def parse(self, key: str, first_layer: int = 0) -> Parameter | None:
        """Return the parameter of a key from `flatten`, or None if this model can have no such key."""
        if not (match := _LAYER_KEY.fullmatch(key)):
            return Parameter(self._model_roles[key]) if key in self._model_roles else None
        role = self._layer_roles.get(match[2])
        return Parameter(role, first_layer + int(match[1]) if match[1] else STACKED) if role else None

    def stage(self, layers: range, first: bool, last: bool, copy_embedding: bool) -> list[Parameter]:
        """Return a stage's parameters in registration order. A pipeline's last rank copies a tied embedding."""
        a = self.architecture
        roles = {spec.name for spec in input_tensors(a)} if first else set()
        if last:
            roles |= {spec.name for spec in output_tensors(a)} - {"embedding.weight"}
            roles |= {"final_norm.weight", "final_norm.bias"} if a.norm == "layernorm" else {"final_norm.weight"}
            if copy_embedding and (a.ties_head or (a.causal and not a.lm_head)):
                roles.add(TIED_HEAD)
        in_layer = {fused_role(spec.name.split(".", 2)[2]) for spec in layer_tensors(a, 0)}
        ordered = [role for _, role in _roles(self.layer) if role in in_layer]
        parameters = []
        for module, key in self.model.items():
            if module == "layers":
                parameters += [Parameter(role, layer) for layer in layers for role in ordered]
            else:
                parameters += [Parameter(role) for _, role in _roles({module: key}) if role in roles]
        return parameters

    def registered(self, parameters: list[Parameter]) -> list[Parameter]:
        """Turn the order of a file's keys into registration order, which differs for the output matrix alone."""
        if self.core:
            return parameters
        rank = {"head.weight": 0} if next(iter(self.model)) == "head.weight" else {}
        rank[TIED_HEAD] = 2
        return sorted(parameters, key=lambda p: rank.get(p.role, 1 if self.key(p).startswith("language_model") else 3))


def style_of(args: Mapping[str, Any], dialect: str, core: bool) -> Style:
    if core:
        return "local" if args.get("transformer_impl") == "local" else "transformer_engine"
    return "epfllm" if dialect == "epfllm" else "legacy"


def fused_role(role: str) -> str:
    module, _, kind = role.partition(".")
    return f"{FUSED.get(module, module)}.{kind}"


def extra_state_key(parameter: Parameter, key: str) -> str | None:
    """Return the key of the entry that Megatron-Core keeps for a block's linear layer, if the parameter is of one."""
    linear = parameter.module in ("qkv", "attention_output", "fc1", "down")
    return key.rpartition(".")[0] + "._extra_state" if linear else None


def is_parameter(key: str) -> bool:
    return not _NO_PARAMETER.search(key)


def flatten(model: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the parameters of a nested state dict in order, under dotted keys in today's spelling."""
    flat: dict[str, Any] = {}
    pending = [(prefix + key, value) for key, value in reversed(list(model.items()))]
    for _ in range(_MAX_ENTRIES):
        if not pending:
            return flat
        key, value = pending.pop()
        if not is_parameter(key):
            continue
        if not isinstance(value, dict):
            flat[_respell(key)] = value
        elif len(key) > 200 or len(pending) > _MAX_ENTRIES:
            break
        else:
            pending += [(key + "." + name, item) for name, item in reversed(value.items())]
    raise ValueError("its model has too many entries")


def count_layers(keys: Mapping[str, Any]) -> int:
    return len({match[1] for key in keys if (match := _LAYER_KEY.fullmatch(key))})


def _roles(table: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for module, key in table.items():
        if "." in module:
            yield key, module
        elif module != "layers":
            yield from ((key.format(kind), f"{module}.{kind}") for kind in ("weight", "bias"))


def _respell(key: str) -> str:
    key = key.replace("/", ".")
    for old, new in _OLDER_SPELLINGS:
        key = old.sub(new, key)
    return key
