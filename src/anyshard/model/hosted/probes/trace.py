"""Following one pass of the stand-in, to learn where each weight is used and where a pipeline may cut."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.layout.specs import INPUT, OUTPUT
from anyshard.model.hosted.anatomy import kind_of
from anyshard.model.hosted.probes.logits import LogitTransform, check_head, made_up_logits, transform_of
from anyshard.model.hosted.probes.stand_in import StandIn
from anyshard.model.hosted.runner import BEFORE, BlockCall, Pass, hidden_of, with_hidden

_FORM_OF_OTHERS = ("to", "type_as", "expand_as", "view_as", "reshape_as")
"""These read the values of their first argument alone."""


@dataclass(frozen=True)
class Trace:
    """Section n begins with the n-th call of a block, and section `len(calls)` follows the last."""

    calls: tuple[int, ...]
    """The layer of each call. A looped model calls its layers several times."""
    results: tuple[Any, ...]
    """What each call returns, with None in place of every value; None for a bare tensor."""
    sections: Mapping[str, tuple[int, ...]]
    """Those that use a weight, by its logical name. A weight that no pass on text reads has no entry."""
    outer: frozenset[str]
    """The weights that are read outside the blocks."""
    repeated: frozenset[str]
    """The weights that more than one operation reads."""
    cuts: frozenset[int]
    """The sections into which nothing leads but the hidden state."""
    logits: LogitTransform

    def place_of(self, section: int) -> int:
        """Return the section as `TensorSpec.used_in` names it."""
        return INPUT if section == BEFORE else OUTPUT if section == len(self.calls) else self.calls[section]

    def stages(self, split: Sequence[int]) -> list[range]:
        """Return the sections of each stage. split: the number of its layers."""
        starts = [BEFORE] + [sum(split[:stage]) for stage in range(1, len(split))]
        return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(self.calls) + 1])]

    def passed_by(self, section: int, hidden: Tensor) -> Any:
        """Return the result of a block that does nothing."""
        return hidden if self.results[section] is None else with_hidden(self.results[section], hidden)


@functools.lru_cache(maxsize=8)
def trace_of(hosted: Hosted) -> Trace:
    model = StandIn(hosted)
    anatomy, ids = model.skeleton.anatomy, model.ids(2, 7)
    with model.probing():
        check_head(hosted, model)
        counting = _Counting()
        model.run(counting, {"input_ids": ids})
        seen = _Following(model, len(counting.calls))
        with _Watching(seen):
            logits = model.run(seen, {"input_ids": ids}).logits
    calls = tuple(counting.calls)
    if not calls:
        raise InputError(f"{kind_of(hosted)} does not call its layers as modules, so they cannot be told apart.")
    sections = seen.sections
    for name, weight in anatomy.weights.items():
        # An expert that these tokens passed by is still part of its block.
        layers = {anatomy.layer_of(path) for path in weight.paths}
        if own := {section for section, layer in enumerate(calls) if layer in layers}:
            sections.setdefault(name, set()).update(own)
    in_order = calls == tuple(range(len(anatomy.blocks)))
    return Trace(
        calls=calls,
        results=tuple(seen.results),
        sections={name: tuple(sorted(own)) for name, own in sections.items()},
        outer=frozenset(seen.outer),
        repeated=frozenset(name for name, count in seen.reads.items() if count > 1),
        cuts=frozenset(set(range(len(calls) + 1)) - seen.crossed if in_order else ()),
        logits=transform_of(hosted, seen.given, logits),
    )


def tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple | dict):
        for value in values.values() if isinstance(values, dict) else values:
            yield from tensors_in(value)


class _Counting(Pass):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[int] = []

    def block(self, call: BlockCall) -> Any:
        self.calls.append(call.layer)
        return super().block(call)


class _Following(Pass):
    """Marks each tensor that follows from a weight with the section that made it, and sees who reads it."""

    def __init__(self, model: StandIn, calls: int) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in model.weights.items()}
        self._calls, self._inside, self._done = calls, False, False
        self._origins: dict[int, tuple[int, Tensor]] = {}
        """By the address of its memory, which stays its own since the tensor is kept."""
        self._rows = len(model.skeleton.module.get_submodule(model.skeleton.anatomy.head).weight)
        self.sections: dict[str, set[int]] = {}
        self.outer: set[str] = set()
        self.reads: Counter[str] = Counter()
        self.crossed: set[int] = set()
        self.results: list[Any] = []
        self.given = torch.empty(0)

    def block(self, call: BlockCall) -> Any:
        call = call.with_hidden(self._handed_on(call.hidden))
        self._inside = True
        result = call.run()
        self._inside = False
        self.results.append(None if isinstance(result, Tensor) else [None] * len(result))
        return with_hidden(result, self._handed_on(hidden_of(result))) if len(self.results) == self._calls else result

    def head(self, hidden: Tensor) -> Tensor:
        hidden.clone()
        self._done = True
        self.given = made_up_logits(*hidden.shape[:-1], self._rows)
        return self.given.clone()

    def note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        written = [args[0]] if name == "__setitem__" else list(tensors_in(result))
        if self._done or not written or name.startswith("new_") or name.endswith("_like"):
            return
        follows = False
        for tensor in tensors_in(args[:1] if name in _FORM_OF_OTHERS else (args, kwargs)):
            if weight := self._names.get(id(tensor)):
                self.sections.setdefault(weight, set()).add(self.section)
                self.reads[weight] += 1
                self.outer.update(() if self._inside else [weight])
                follows = True
            elif origin := self._origins.get(_address(tensor)):
                self.crossed.update(range(origin[0] + 1, self.section + 1))
                follows = True
        for tensor in written if follows else ():
            if tensor.numel():
                self._origins[_address(tensor)] = self.section, tensor

    def _handed_on(self, hidden: Tensor) -> Tensor:
        copy = hidden.clone()
        self.enter(self.section + 1)
        self._origins[_address(copy)] = self.section, copy
        return copy


class _Watching(TorchFunctionMode):
    def __init__(self, seen: _Following) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._seen.note(getattr(func, "__name__", ""), args, kwargs, result)
        return result


def _address(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        # Large weights share their memory, and differ in where they start.
        overlaps = tensor.ndim > 1 and tensor.shape[-1] > 1 < tensor.shape[-2] and tensor.stride()[-2:] == (1, 1)
        return id(tensor) if overlaps else tensor.untyped_storage().data_ptr()
