"""One watched pass through a whole model: what each section uses, computes, draws and hands on."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from anyshard.errors import InputError
from anyshard.own.batches import Batch
from anyshard.own.draws import Axes, Draws, Site, shape_of_draw
from anyshard.own.ghosts import needs_no_values, users_line
from anyshard.own.runner import tensors_in

# Writing an element to memory takes about as long as this many operations of a matrix product.
_OPERATIONS_PER_ELEMENT = 20


class Observer(Draws):
    def __init__(self, batch: Batch, axes: Axes, state: Mapping[str, Tensor]) -> None:
        super().__init__(batch, axes)
        self._names: dict[tuple[int, int], list[str]] = defaultdict(list)
        for name, tensor in state.items():
            # Stand-ins overlap, so a slice of one may start where another does.
            self._names[tensor.data_ptr(), tensor.numel()].append(name)
        self.sections_of: dict[str, set[int]] = defaultdict(set)
        self.recomputed: set[str] = set()
        """Tensors that are used under torch.utils.checkpoint."""
        self.draws: dict[Site, tuple[int, ...]] = {}
        self.operations: dict[int, float] = defaultdict(float)
        self.calls: dict[int, int] = defaultdict(int)
        self.result_bytes: dict[int, int] = defaultdict(int)
        self.cut_bytes: list[int] = []

    def watch(self, values: Any) -> None:
        tensors = tensors_in(values)
        if _inside_checkpoint():
            raise InputError(f"{users_line()} has a cut point inside torch.utils.checkpoint; move it out.")
        if not tensors or any(tensor.is_complex() or tensor.is_sparse or tensor.is_nested for tensor in tensors):
            raise InputError(f"{users_line()} must give its cut point plain tensors of real numbers, at least one.")
        self.cut_bytes.append(sum(tensor.nbytes for tensor in tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in () if needs_no_values(func.overloadpacket.__name__) else tensors_in((args, kwargs)):
            for name in () if tensor.is_sparse else self._names.get((tensor.data_ptr(), tensor.numel()), ()):
                self.sections_of[name].add(self.section)
                self.recomputed |= {name} if _inside_checkpoint() else set()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.calls[self.section] += 1
        if count := flop_registry.get(func.overloadpacket):
            self.operations[self.section] += count(*args, **kwargs or {}, out_val=result)
        for tensor in () if func.is_view else tensors_in(result):
            self.operations[self.section] += _OPERATIONS_PER_ELEMENT * tensor.numel()
            self.result_bytes[self.section] += 0 if func._schema.is_mutable else tensor.numel() * tensor.element_size()
        return result

    def _draw(self, func: Any, given: dict[str, Any], site: Site) -> Any:
        if _inside_checkpoint():
            raise InputError(
                f"{users_line()} draws random numbers inside torch.utils.checkpoint, which could not repeat them in "
                "the backward pass; drop it, and give --recompute-granularity full."
            )
        self.draws[site] = shape_of_draw(given)
        return super()._draw(func, given, site)


def _inside_checkpoint() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame.f_back is not None
