"""Reading a map of names to dimensions: which tensors are cut, and at which modules the ranks must meet."""

import dataclasses
import fnmatch
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from anyshard.errors import InputError
from anyshard.layout.specs import Dim
from anyshard.model.split_modules.cuts import Cut


@dataclass(frozen=True)
class Split:
    """How tensor parallelism splits a layer, a tensor, or an attribute that counts something, such as heads."""

    dim: int | None
    """The dimension of the weight. None names a module whose inputs go on into split work."""
    _: KW_ONLY
    granule: int = 1
    """This many consecutive indices stay together, such as a head's channels."""
    parts: int | tuple[int, ...] = 1
    """How many equal projections it packs, or their relative sizes: (32, 8, 8) for queries, keys and values."""
    serves: int = 1
    """For keys and values: the query heads that share each granule."""
    whole: bool = False
    """The rest of the model sees all channels: a layer gathers its output, or picks its share of its input.

    A norm between split layers instead keeps its weights whole, and gathers its input.
    """
    summed: bool = False
    """With `dim` None: the module's output is a part of a sum over the ranks."""

    def __post_init__(self) -> None:
        parts = self.parts if isinstance(self.parts, tuple) else (self.parts,)
        if not (parts and all(type(count) is int and count > 0 for count in (self.granule, self.serves, *parts))):
            raise InputError(f"in {self}, granule, parts and serves must be whole numbers from 1.")
        if self.dim is None and (self.granule, self.parts, self.serves, self.whole) != (1, 1, 1, False):
            raise InputError(f"{self} splits no dimension, so it takes only `summed`; drop the rest.")
        if self.dim is not None and (type(self.dim) is not int or self.summed):
            raise InputError(f"{self} needs a whole number as its dimension, or None if it is `summed`.")
        if sum((self.whole, self.parts != 1, self.serves > 1)) > 1:
            raise InputError(f"{self} may have only one of parts, serves and whole; drop the others.")


Kind = Literal["column", "row", "table", "across", "region"]


@dataclass(frozen=True)
class Edge:
    """A module at which the ranks meet."""

    kind: Kind
    """column, row: a layer with split outputs, or inputs. table: an embedding with split rows. across: a norm over
    channels that are split. region: a module whose inputs go on into split work."""
    cut: Cut | None = None
    channels: int = -1
    """The axis of its input and output that holds them."""
    whole: bool = False
    summed: bool = False


@dataclass(frozen=True)
class SplitPlan:
    """All keys are paths in the module."""

    tensors: dict[str, Cut] = field(default_factory=dict)
    """Parameters and persistent buffers, a shared one under each of its paths."""
    attributes: dict[str, Cut] = field(default_factory=dict)
    """Counts, and tensors that are not stored."""
    edges: dict[str, Edge] = field(default_factory=dict)

    def narrowest(self) -> tuple[str, int]:
        """Return the name that allows the fewest ranks, and how many."""
        cuts = self.tensors | self.attributes | {path: edge.cut for path, edge in self.edges.items() if edge.cut}
        return min(((name, cut.most_ranks) for name, cut in cuts.items()), key=lambda pair: pair[1], default=("", 1))


def plan_of(module: nn.Module, splits: Mapping[str, int | Split]) -> SplitPlan:
    """splits: by globs over the paths of modules, tensors and attributes. A module stands for its weight and bias."""
    plan, things = SplitPlan(), dict(_things(module))
    chosen = _matched(things, splits)
    for path, split in chosen.items():
        owner, _, key = path.rpartition(".")
        if split.dim is None:
            plan.edges[path] = Edge("region", summed=split.summed)
        elif key == "weight" and split.whole and things[path].ndim == 1:
            plan.edges[owner] = Edge("across", _cut(path, things[path].shape, split))
        else:
            shape = things[path].shape if isinstance(things[path], Tensor) else (things[path],)
            stored = _is_stored(things[owner], key)
            (plan.tensors if stored else plan.attributes)[path] = _cut(path, shape, split)
    _add_shared(plan, things)
    for path, cut in list(plan.tensors.items()):
        owner, _, key = path.rpartition(".")
        # A layer that only shares a split weight, like a tied head, still gives its whole output.
        whole = chosen[path].whole if path in chosen else True
        edge = _edge(things[owner], cut, whole) if key == "weight" else None
        if edge:
            plan.edges[owner] = edge
        elif path in chosen and whole:
            raise InputError(f"{path} is no weight of a linear layer, convolution, embedding or norm; drop `whole`.")
        bias = things.get(path.removesuffix("weight") + "bias") if key == "weight" else None
        if isinstance(bias, Tensor) and bias.shape == (cut.size,) and not (edge and edge.kind == "row"):
            plan.tensors.setdefault(path.removesuffix("weight") + "bias", dataclasses.replace(cut, axis=0))
    _add_shared(plan, things)
    return plan


def _things(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, part in module.named_modules(remove_duplicate=False):
        yield prefix, part
        for key, value in (*part._parameters.items(), *part._buffers.items(), *vars(part).items()):
            if isinstance(value, Tensor) or type(value) is int:
                yield f"{prefix}.{key}" if prefix else key, value


def _is_stored(part: nn.Module, key: str) -> bool:
    return key in part._parameters or (key in part._buffers and key not in part._non_persistent_buffers_set)


def _matched(things: Mapping[str, Any], splits: Mapping[str, int | Split]) -> dict[str, Split]:
    chosen: dict[str, tuple[str, Split]] = {}
    for pattern, value in splits.items():
        split, found = value if isinstance(value, Split) else Split(value), []
        for path in fnmatch.filter(things, pattern):
            if isinstance(things[path], nn.Module) == (split.dim is None):
                found.append(path)
            elif split.dim is not None and isinstance(things.get(f"{path}.weight"), Tensor):
                found.append(f"{path}.weight")
        if not found:
            wanted = "module" if split.dim is None else "layer, tensor or count"
            example = [path for path, thing in things.items() if isinstance(thing, nn.Parameter)][-3:]
            raise InputError(f"{pattern!r} names no {wanted} of the model, whose names are like {', '.join(example)}.")
        for path in found:
            first, earlier = chosen.setdefault(path, (pattern, split))
            if earlier != split:
                raise InputError(f"{first!r} and {pattern!r} split {path} in different ways; narrow one of them.")
    return {path: split for path, (_, split) in chosen.items()}


def _cut(path: str, shape: tuple[int, ...], split: Split) -> Cut:
    assert split.dim is not None
    if not -len(shape) <= split.dim < len(shape):
        raise InputError(f"{path} has the shape {list(shape)}, and so no dimension {split.dim}; name another.")
    axis, ratios = split.dim % len(shape), split.parts if isinstance(split.parts, tuple) else (1,) * split.parts
    sizes = [shape[axis] * ratio // sum(ratios) for ratio in ratios]
    if sum(sizes) != shape[axis] or any(not size or size % split.granule or max(sizes) % size for size in sizes):
        packed = f"parts of {split.parts}, each a divisor of the largest, in " if len(ratios) > 1 else ""
        raise InputError(
            f"{path} has a dimension of {shape[axis]}, which makes no {packed}granules of {split.granule}."
        )
    leader = Dim(max(sizes) * split.serves, "tp", split.granule)
    parts = tuple(leader if size == leader.size else Dim(size, "tp", split.granule, leader) for size in sizes)
    shares_heads = any(part.follows for part in parts)
    if (shares_heads and axis) or (len(parts) > 1 and axis and (axis, len(shape)) != (1, 3)):
        raise InputError(
            f"{path} can have parts or shared heads only in dimension 0, or equal parts in dimension 1 of a stack of "
            "matrices; give it `whole=True` instead."
        )
    return Cut(axis, parts)


def _add_shared(plan: SplitPlan, things: Mapping[str, Any]) -> None:
    first: dict[int, str] = {}
    for path, cut in plan.tensors.items():
        if plan.tensors[other := first.setdefault(id(things[path]), path)] != cut:
            raise InputError(f"{other} and {path} are one tensor, but are split in different ways; split them alike.")
    plan.tensors.update({path: plan.tensors[first[id(thing)]] for path, thing in things.items() if id(thing) in first})


def _edge(part: nn.Module, cut: Cut, whole: bool) -> Edge | None:
    if isinstance(part, nn.Embedding):
        if cut.axis == 0 and (len(cut.parts) > 1 or cut.parts[0].follows):
            raise InputError("the rows of an embedding have no parts or shared heads; drop those from its split.")
        return Edge("table" if cut.axis == 0 else "column", cut, whole=whole)
    if isinstance(part, _ConvNd) and part.groups == 1 and cut.axis < 2:
        outputs = 1 if part.transposed else 0
        return Edge("column" if cut.axis == outputs else "row", cut, 1 - part.weight.ndim, whole)
    # The Conv1D of transformers is a linear layer that stores [in, out].
    if isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D":
        outputs = 0 if isinstance(part, nn.Linear) else 1
        return Edge("column" if cut.axis == outputs else "row", cut, whole=whole)
    return None
