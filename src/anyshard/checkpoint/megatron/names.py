"""The parameters of Megatron's models: what each is called in each format, and the order they are registered in."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from anyshard.checkpoint.megatron.layer_names import (
    AFTER_DEPTH,
    BEFORE_DEPTH,
    DEPTH_BLOCK,
    EXPERT_KEY,
    EXPERT_MODULES,
    GROUPED_MODULES,
    Table,
    layer_table,
)
from anyshard.checkpoint.megatron.layer_roles import LayerKind, kind_of, kinds_of, roles_of_layer
from anyshard.config.architecture import Architecture
from anyshard.model.tensors import input_tensors, output_tensors

Style = Literal["legacy", "epfllm", "local", "transformer_engine"]
"""Megatron-Core's two layer specs name and order the norms differently."""
Grouping = Literal["sequential", "grouped", "legacy"]
"""How a rank registers its experts: one after another, matrix by matrix, or as two tensors for all."""

TIED_HEAD = "tied_head.weight"
EXPERT_BIAS = "router.expert_bias"
"""Stored like a parameter, but unknown to the optimizer."""
_LINEAR = {"qkv", "attention_output", "fc1", "down", "query_down", "query", "key_value_down", "key_value", "merge"}
_LINEAR |= {"shared_fc1", "shared_fc2", *EXPERT_MODULES}
_MAX_ENTRIES = 200_000


class Parameter(NamedTuple):
    role: str
    """A logical tensor's name without its layer, or qkv.* and fc1.* for fused ones, or TIED_HEAD."""
    layer: int | None = None
    expert: int | None = None
    """Its number among all the layer's experts, or that of the first in a grouped tensor."""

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
        r"\.mtp_model_layer\.": "." + DEPTH_BLOCK,
        r"^multichoice_head\.": "classification_head.",
        r"^language_model\.lm_head$": "language_model.output_layer.weight",
    }.items()
]
_LAYER_KEY = re.compile(r"(?:language_model\.encoder|decoder)\.layers\.(?:(\d{1,6})\.)?(.*)")
_DEPTH_KEY = re.compile(r"mtp\.layers\.(\d{1,6})\.(.*)")
_NO_PARAMETER = re.compile(r"_extra_state|(^|\.)inv_freq$")
STACKED = -1
"""The layer or the expert of a key that has them all along a leading axis."""


class Naming:
    """The names of one model's parameters in one style. `dist` asks for those of the format `torch_dist`."""

    def __init__(
        self, architecture: Architecture, style: Style, grouping: Grouping = "sequential", dist: bool = False
    ) -> None:
        a = self.architecture = architecture
        self.core, self.style, self.grouping = style in ("local", "transformer_engine"), style, grouping
        self.model = dict(_CORE_MODEL if self.core else _LEGACY_MODEL)
        if style == "epfllm":
            self.model = {"head.weight": ""} | self.model | {"head.weight": "language_model/lm_head"}
        if not self.core and a.num_labels == 1:
            self.model["classifier"] = "multichoice_head/{}"
        self._model_roles = {_respell(key): role for key, role in _roles(self.model)}
        if self.core and not a.ties_head and a.lm_head:
            self._model_roles["output_layer.weight"] = "head.weight"
        self._outer_roles = {parameter.role for parameter in self._outer(True, True, True, True)}
        self._tables = {kind: self._table(kind, style == "transformer_engine", dist) for kind in kinds_of(a)}
        self._held = {kind: roles_of_layer(a, layer) for kind, layer in kinds_of(a).items()}
        # A reader takes the norms of either spec, since a file does not say which one it has.
        self._layer_roles = {
            kind: {
                key: role
                for engine, renamed in ((False, False), (False, True), (True, False))
                for key, role in _roles(self._table(kind, engine, renamed))
            }
            for kind in self._tables
        }

    def _table(self, kind: LayerKind, engine: bool, dist: bool) -> Table:
        a = self.architecture
        table = layer_table(a, kind.has_experts, engine, dist) if self.core else _LEGACY_LAYER
        if a.block == "parallel":
            table = {"attention_norm": "", "mlp_norm": ""} | table | {"mlp_norm": "mlp_layernorm.{}"}
        if a.block == "post_norm":
            norms = {"mlp_norm": "output_layernorm.{}", "attention_norm": "post_attention_layernorm.{}"}
            table = dict.fromkeys(("mlp_norm", "qkv", "attention_output"), "") | table | norms
        if kind.is_depth:
            table = BEFORE_DEPTH | {module: DEPTH_BLOCK + key for module, key in table.items()} | AFTER_DEPTH
        return table

    def key(self, parameter: Parameter, first_layer: int = 0) -> str:
        """Return the key in a stage that starts at `first_layer`; a `/` in it is one level of nesting.

        That of an expert is the one that `torch_dist` has for them all.
        """
        a, layer = self.architecture, parameter.layer
        table = self.model if layer is None else self._tables[kind_of(a, layer)]
        key = table.get(parameter.role) or table[parameter.module].format(parameter.role.partition(".")[2])
        if layer is None:
            return key
        if layer >= a.num_layers:
            return f"mtp.layers.{layer - a.num_layers}.{key}"
        number = "" if layer == STACKED else f"{layer - first_layer}."
        return f"{self.model['layers']}.{number}{key}"

    def parse(self, key: str, first_layer: int = 0, first_expert: int = 0) -> Parameter | None:
        """Return the parameter of a key from `flatten`, or None if this model can have no such key."""
        a = self.architecture
        if match := _LAYER_KEY.fullmatch(key):
            layer, limit = first_layer + int(match[1]) if match[1] else STACKED, a.num_layers
        elif match := _DEPTH_KEY.fullmatch(key):
            layer, limit = a.num_layers + int(match[1]), a.num_layers + a.prediction_depths
        else:
            role = self._model_roles.get(key)
            return Parameter(role) if role and role in self._outer_roles else None
        if layer >= limit or (layer == STACKED and len(a.block_pattern) > 1):
            return None
        kind = kind_of(a, layer)
        if of_expert := EXPERT_KEY.fullmatch(match[2].removeprefix(DEPTH_BLOCK if kind.is_depth else "")):
            return self._parse_expert(of_expert, layer, first_expert)
        role = self._layer_roles[kind].get(match[2])
        return Parameter(role, layer) if role and role in self._held[kind] else None

    def _parse_expert(self, match: re.Match[str], layer: int, first_expert: int) -> Parameter | None:
        experts, local = self.architecture.experts, match["local"] or match["suffix"]
        role = f"expert_fc{match['matrix'] or match['grouped']}.{match['kind'] or 'weight'}"
        if not experts or role not in self._held[kind_of(self.architecture, layer)]:
            return None
        if match["grouped"]:
            return Parameter(role.replace("expert", "grouped"), layer, first_expert)
        expert = first_expert + int(local) if local else int(match["number"] or STACKED)
        return Parameter(role, layer, expert) if expert < experts.count else None

    def stage(
        self,
        layers: range,
        first: bool,
        last: bool,
        copy_embedding: bool,
        experts: range | None = None,
        depths: bool | None = None,
    ) -> list[Parameter]:
        """Return a stage's parameters in registration order. A pipeline's last rank copies a tied embedding.

        By default it has all experts, and the extra prediction depths if it is the last. Those embed tokens too.
        """
        a = self.architecture
        deeper = a.depth_layers if (last if depths is None else depths) else range(0)
        has_norm = a.num_layers - 1 in layers if a.prediction_depths else last
        outer = self._outer(first or bool(deeper), has_norm, last, copy_embedding and not deeper)
        if experts is None:
            experts = range(a.experts.count if a.experts else 0)
        parameters = []
        for module, key in self.model.items():
            parameters += [Parameter(role) for _, role in _roles({module: key}) if Parameter(role) in outer]
            for layer in {"layers": layers, "final_norm": deeper}.get(module, ()):
                parameters += self._layer(layer, experts)
        return parameters

    def _outer(self, embeds: bool, has_norm: bool, last: bool, copy_embedding: bool) -> set[Parameter]:
        a = self.architecture
        roles = {spec.name for spec in input_tensors(a)} if embeds else set()
        norm = {"final_norm.weight", "final_norm.bias"} if a.norm == "layernorm" else {"final_norm.weight"}
        if last:
            roles |= {spec.name for spec in output_tensors(a)} - {"embedding.weight"} - norm
            if copy_embedding and (a.ties_head or (a.causal and not a.lm_head)):
                roles.add(TIED_HEAD)
        return {Parameter(role) for role in (roles | norm if has_norm else roles)}

    def _layer(self, layer: int, experts: range) -> list[Parameter]:
        kind = kind_of(self.architecture, layer)
        parameters = [Parameter(role, layer) for _, role in _roles(self._tables[kind]) if role in self._held[kind]]
        if not (of_one := [parameter for parameter in parameters if parameter.module in EXPERT_MODULES]):
            return parameters
        of_all = [parameter._replace(expert=expert) for expert in experts for parameter in of_one]
        if self.grouping == "grouped":
            of_all.sort(key=lambda parameter: parameter.module)
        elif self.grouping == "legacy":
            of_all = [Parameter(f"{module}.weight", layer, experts.start) for module in GROUPED_MODULES]
        start = parameters.index(of_one[0])
        return parameters[:start] + of_all + parameters[start + len(of_one) :]

    def registered(self, parameters: list[Parameter]) -> list[Parameter]:
        """Turn the order of a file's keys into registration order, which differs for the output matrix alone."""
        if self.core:
            return [parameter for parameter in parameters if parameter.role != EXPERT_BIAS]
        rank = {"head.weight": 0} if next(iter(self.model)) == "head.weight" else {}
        rank[TIED_HEAD] = 2
        return sorted(parameters, key=lambda p: rank.get(p.role, 1 if self.key(p).startswith("language_model") else 3))


def style_of(args: Mapping[str, Any], dialect: str, core: bool) -> Style:
    if core:
        return "local" if args.get("transformer_impl") == "local" else "transformer_engine"
    return "epfllm" if dialect == "epfllm" else "legacy"


def grouping_of(args: Mapping[str, Any]) -> Grouping:
    if not args.get("moe_grouped_gemm"):
        return "sequential"
    return "legacy" if args.get("moe_use_legacy_grouped_gemm") or args.get("transformer_impl") == "local" else "grouped"


def extra_state_key(parameter: Parameter, key: str) -> str | None:
    """Return the key of the entry that Megatron-Core keeps for a block's linear layer, if the parameter is of one."""
    return key.rpartition(".")[0] + "._extra_state" if parameter.module in _LINEAR else None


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
