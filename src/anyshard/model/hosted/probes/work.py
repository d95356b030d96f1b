"""Counting what each section computes and keeps, in a pass of the stand-in."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyshard.config.hosted import Hosted
from anyshard.kernels.eager.pointwise import add_norm
from anyshard.model.hosted.anatomy import EMBEDDING, anatomy_of
from anyshard.model.hosted.norms import swap_norms
from anyshard.model.hosted.probes.manner import Attending, Manner, batch_of, manner_of, stand_in_for
from anyshard.model.hosted.probes.trace import Trace, trace_of
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import BEFORE, BlockCall

_LENGTH = 127
"""A prime, so that a dimension of this size counts tokens."""
_PRODUCTS = {F.linear: 0, torch.addmm: 1, torch.baddbmm: 1, Tensor.baddbmm: 1} | dict.fromkeys(
    (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__), 0
)
"""The place of each one's first factor."""


@dataclass
class Work:
    """Of one token in a forward pass."""

    products: float = 0
    mixing: float = 0
    """These two are operations: with weights, and between tokens."""
    kept: float = 0
    """Elements saved for the backward pass, the input included."""
    hidden: float = 0
    calls: int = 0
    """Of PyTorch, for any number of tokens."""


def kinds_of(hosted: Hosted, manner: Manner) -> list[Hashable]:
    """Return something for each call of a block that is equal where the calls cost the same."""
    anatomy, shapes = anatomy_of(hosted), dict[int | None, list[Any]]()
    for weight in anatomy.weights.values():
        for path in weight.paths:
            shapes.setdefault(anatomy.layer_of(path), []).append(weight.shape)
    return [
        (*shapes.get(layer, ()), *(call for site, call in manner.calls.items() if site[0] == section))
        for section, layer in enumerate(trace_of(hosted).calls)
    ]


@functools.lru_cache(maxsize=32)
def work_of(hosted: Hosted, seq_length: int) -> dict[int, Work]:
    """By section, in rows of `seq_length`."""
    manner, trace = manner_of(hosted, seq_length), trace_of(hosted)
    model = stand_in_for(hosted, manner)
    swap_norms(model.skeleton.module, model.weights[EMBEDDING].shape[1], add_norm)
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.weights.values()}
    for name, weight in model.skeleton.anatomy.weights.items():
        model.weights[name].requires_grad_(weight.trainable)
    rows = Rows(batch_of([model.ids(min(_LENGTH, seq_length))]), manner.packed)
    counting = _Counting(rows, manner, trace, kinds_of(hosted, manner), weights, seq_length)
    with (
        model.probing(gradients=True),
        torch.autograd.graph.saved_tensors_hooks(counting.keep, lambda _: _),
        _Calls(counting),
    ):
        model.run(counting, rows.inputs())
    return counting.works


class _Counting(Attending):
    def __init__(
        self, rows: Rows, manner: Manner, trace: Trace, kinds: list[Hashable], weights: set[int], seq_length: int
    ) -> None:
        super().__init__(rows, manner)
        self.works = {section: Work() for section in range(BEFORE, len(trace.calls) + 1)}
        self._trace, self._kinds, self._seen, self._calls = trace, kinds, weights, manner.calls
        self._tokens, self._length = rows.shape[1], seq_length
        self._saved: list[Tensor] = []
        self._skipping = False

    def block(self, call: BlockCall) -> Any:
        self.enter(section := self.section + 1)
        first = self._kinds.index(self._kinds[section])
        if first < section and {section, section + 1} <= self._trace.cuts:
            self.works[section], result = self.works[first], self._trace.passed_by(section, call.hidden)
            self._skipping = True
        else:
            self._skipping = False
            self.works[section].hidden = call.hidden.numel() / self._tokens
            result = call.run()
            for attention in (each for site, each in self._calls.items() if site[0] == section):
                keys = min(self._length / 2, attention.reach.window or self._length)
                self.works[section].mixing += 2 * keys * attention.heads * (attention.width + attention.value_width)
        if section + 1 == len(self._kinds):
            self.enter(section + 1)
            self._skipping = False
        return result

    def keep(self, tensor: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            memory = tensor.untyped_storage()
            if memory.data_ptr() not in self._seen and not self._skipping:
                self._seen.add(memory.data_ptr())
                self._saved.append(tensor.detach())
                self.works[self.section].kept += memory.nbytes() / 4 / self._tokens * self._stretch(tensor)

    def count(self, func: Callable[..., Any], args: Any, result: Tensor) -> None:
        work = Work() if self._skipping else self.works[self.section]
        work.calls += 1
        if func is F.scaled_dot_product_attention:
            work.mixing += 2 * self._length * result.numel() / self._tokens
        elif func in _PRODUCTS and len(args) > _PRODUCTS[func]:
            factor = args[_PRODUCTS[func]]
            operations = 2 * factor.shape[-1] * result.numel() / self._tokens
            if (stretch := max(self._stretch(factor), self._stretch(result))) > 1:
                work.mixing += operations * stretch
            else:
                work.products += operations

    def _stretch(self, tensor: Tensor) -> float:
        """A token's share of a table of all pairs grows with the row."""
        return self._length / self._tokens if tensor.shape[-2:] == (self._tokens, self._tokens) else 1


class _Calls(TorchFunctionMode):
    def __init__(self, counting: _Counting) -> None:
        super().__init__()
        self._counting = counting

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self._counting.count(func, args, result)
        return result
