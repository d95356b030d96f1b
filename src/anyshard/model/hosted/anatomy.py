"""Where a class keeps its embedding, blocks and head, and the logical names of its tensors."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.layout.specs import Role
from anyshard.model.hosted.classes import build_on_meta

EMBEDDING, HEAD, HEAD_BIAS = "embedding.weight", "head.weight", "head.bias"


@dataclass(frozen=True)
class Weight:
    """A parameter or a persistent buffer, as the module holds it in memory."""

    paths: tuple[str, ...]
    """Its keys in the module's `state_dict`: several if it is shared."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    trainable: bool


@dataclass(frozen=True)
class Anatomy:
    class_name: str
    embedding: str
    head: str
    base: str
    """The module whose last hidden state a score head reads."""
    blocks: tuple[str, ...]
    """These four are paths for `get_submodule`."""
    weights: Mapping[str, Weight]
    """By logical name. A tied head has no entry: it is the embedding's last path."""
    linears: Mapping[str, str]
    """The path of each plain `nn.Linear` but the head, by its logical name without ".weight"."""

    @property
    def tied(self) -> bool:
        return HEAD not in self.weights

    @functools.cached_property
    def logical_names(self) -> dict[str, str]:
        """By each key of the module's `state_dict`."""
        return {path: name for name, weight in self.weights.items() for path in weight.paths}

    def layer_of(self, path: str) -> int | None:
        """Return the block that a module or tensor is part of."""
        return _layer_of(self.blocks, path)


def kind_of(hosted: Hosted) -> str:
    return f"this {hosted.model_type:.80} model"


def stored_tensors(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Yield each parameter and persistent buffer under each of its paths, with its module and its name in that."""
    for prefix, part in module.named_modules(remove_duplicate=False):
        for key, tensor in (*part._parameters.items(), *part._buffers.items()):
            if tensor is not None and key not in part._non_persistent_buffers_set:
                yield f"{prefix}.{key}" if prefix else key, part, key, tensor


@functools.lru_cache(maxsize=8)
def anatomy_of(hosted: Hosted) -> Anatomy:
    module = build_on_meta(hosted)
    paths = {part: path for path, part in module.named_modules()}
    embedding, head = _ends(hosted, module)
    blocks = _blocks(hosted, module, paths[embedding])
    if hasattr(module.get_submodule(blocks[0]), "backward_pass"):
        raise InputError(
            f"{kind_of(hosted)} has reversible layers, whose backward pass of their own goes around sharded weights "
            "and packing; use another model."
        )
    special = {id(head.weight): HEAD, id(getattr(head, "bias", None)): HEAD_BIAS, id(embedding.weight): EMBEDDING}
    found: dict[int, list[tuple[str, nn.Module, Tensor]]] = {}
    for path, part, _, tensor in stored_tensors(module):
        found.setdefault(id(tensor), []).append((path, part, tensor))
    weights, linears = {}, {}
    for identity, places in found.items():
        path, part, tensor = min(places, key=lambda place: place[1] is head and identity != id(head.weight))
        name = special.get(identity) or _logical_name(blocks, path)
        own = sorted((place[0] for place in places), key=lambda each: each == f"{paths[head]}.weight")
        role = _role(name, part, tensor)
        weights[name] = Weight(tuple(own), tuple(tensor.shape), tensor.dtype, role, tensor.requires_grad)
        if type(part) is nn.Linear and tensor is part.weight and identity not in special:
            linears[name.removesuffix(".weight")] = paths[part]
    base = paths.get(module.base_model, "")
    return Anatomy(type(module).__name__, paths[embedding], paths[head], base, blocks, weights, linears)


def _ends(hosted: Hosted, module: Any) -> tuple[Any, Any]:
    try:
        embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    except NotImplementedError:
        embedding = head = None
    if not isinstance(embedding, nn.Embedding):
        raise InputError(f"{kind_of(hosted)} has no single table of tokens, so it is no language model of text.")
    if not isinstance(getattr(head, "weight", None), Tensor) or head.weight.ndim != 2:
        raise InputError(f"{kind_of(hosted)} has no single output matrix, so it is no language model of text.")
    return embedding, head


def _blocks(hosted: Hosted, module: nn.Module, embedding: str) -> tuple[str, ...]:
    """Return the members of the outermost list that is nearest to the embedding: the largest, or its equals too."""
    lists: dict[str, nn.ModuleList] = {}
    for path, part in module.named_modules():
        if isinstance(part, nn.ModuleList) and not any(path.startswith(outer + ".") for outer in lists):
            lists[path] = part
    # Lists of projections or rotary tables have members without parts.
    lists = {path: part for path, part in lists.items() if any(list(member.children()) for member in part)}
    if not lists:
        raise InputError(f"{kind_of(hosted)} keeps its layers in no list, so they cannot be found; use another model.")

    def merit(path: str) -> tuple[int, int, int]:
        shared = [a == b for a, b in zip(path.split("."), embedding.split("."))] + [False]
        return shared.index(False), -path.count("."), sum(p.numel() for p in lists[path].parameters())

    best = max(lists, key=merit)
    kinds = {type(member) for member in lists[best]}
    chosen = [path for path, part in lists.items() if {type(member) for member in part} == kinds]
    return tuple(f"{path}.{index}" for path in chosen for index in range(len(lists[path])))


def _layer_of(blocks: tuple[str, ...], path: str) -> int | None:
    return next((layer for layer, block in enumerate(blocks) if f"{path}.".startswith(f"{block}.")), None)


def _logical_name(blocks: tuple[str, ...], path: str) -> str:
    layer = _layer_of(blocks, path)
    return f"trunk.{path}" if layer is None else f"layers.{layer}{path.removeprefix(blocks[layer])}"


def _role(name: str, part: nn.Module, tensor: Tensor) -> Role:
    if name in (EMBEDDING, HEAD):
        return "embedding"
    if not isinstance(tensor, nn.Parameter):
        return "buffer"
    last = name.rpartition(".")[2]
    if "bias" in last:
        return "bias"
    if isinstance(part, nn.Embedding):
        return "table"
    if isinstance(part, nn.modules.conv._ConvNd):
        return "filter"
    if "norm" in type(part).__name__.lower() and last == "weight":
        return "gain"
    if sum(size > 1 for size in tensor.shape) < 2 and not isinstance(part, nn.Linear):
        return "gain" if last == "weight" else "bias"
    return "matrix" if tensor.ndim == 2 or (tensor.ndim == 3 and tensor.shape[1] > 1) else "filter"
