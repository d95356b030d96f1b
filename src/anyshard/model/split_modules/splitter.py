"""The collectives of a split module, added as hooks, so that its own code runs unchanged."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from anyshard.layout.boxes import Shape
from anyshard.model.split_modules.cuts import Cut
from anyshard.model.split_modules.plan import Edge, SplitPlan


class Team(Protocol):
    """The tensor-parallel ranks: a `Group`, or threads that stand in for one."""

    @property
    def size(self) -> int: ...
    @property
    def rank(self) -> int: ...
    def start_all_reduce(self, tensor: Tensor, /) -> Callable[[], object]: ...
    def stack(self, tensor: Tensor, /) -> Tensor: ...


class _Meet(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, onward: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return onward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.back(gradient), None, None


def _same(x: Tensor) -> Tensor:
    return x


class Splitter:
    """Makes a module one rank's part of itself, except for its stored tensors, which the caller puts in.

    absent: tells tensors that have only a shape, for which no rank meets. summing: the paths of row-parallel layers
    that add up their output themselves. meanwhile: runs beside each sum of the backward pass.
    """

    def __init__(
        self,
        plan: SplitPlan,
        team: Team,
        device: torch.device,
        absent: Callable[[Tensor], bool] = lambda tensor: False,
        summing: Collection[str] = (),
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        self._plan, self._team, self._device = plan, team, device
        self._absent, self._summing, self._meanwhile = absent, summing, meanwhile
        self._undo: list[Callable[[], None]] = []
        self._entered: tuple[Tensor, int, Tensor] | None = None
        self._aside: dict[nn.Module, Any] = {}
        """What a layer's first hook leaves for its second."""

    def shape_of(self, path: str, whole: Shape) -> Shape:
        cut = self._plan.tensors.get(path)
        return cut.shape(whole, self._team.size, self._team.rank) if cut else whole

    def apply(self, module: nn.Module) -> None:
        # A module that is shared has several paths, and must be changed once.
        attributes = {}
        for path, cut in self._plan.attributes.items():
            owner, _, key = path.rpartition(".")
            attributes[module.get_submodule(owner), key] = cut
        for (part, key), cut in attributes.items():
            self.set(part, key, self._share_of(getattr(part, key), cut))
        regions = [path for path, edge in self._plan.edges.items() if edge.kind == "region"]
        for part, path in {module.get_submodule(path): path for path in self._plan.edges}.items():
            inside = any(path.startswith(f"{region}.") if region else path for region in regions)
            self._add_hooks(part, path, inside)

    def set(self, part: nn.Module, key: str, value: Any) -> None:
        """Change an attribute until `undo`."""
        self._undo.append(partial(setattr, part, key, getattr(part, key)))
        setattr(part, key, value)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _share_of(self, value: int | Tensor, cut: Cut) -> int | Tensor:
        if isinstance(value, Tensor):
            return cut.take(value, self._team.size, self._team.rank)
        return len(cut.in_use(self._team.size, self._team.rank))

    def _add_hooks(self, part: nn.Module, path: str, inside: bool) -> None:
        """inside: of a region, whose inputs have entered already."""
        edge, before, after = self._plan.edges[path], list[Callable[..., Any]](), list[Callable[..., Any]]()
        if edge.kind in ("column", "region") and not inside:
            before.append(self._enter)
        if edge.kind == "across" or (edge.kind == "row" and edge.whole):
            before.append(partial(_on_input, partial(self._gathered if edge.kind == "across" else self._picked, edge)))
        if edge.kind == "across" or (edge.kind == "column" and edge.whole):
            after.append(partial(_on_output, partial(self._picked if edge.kind == "across" else self._gathered, edge)))
        if edge.kind == "column" and edge.cut and (index := self._repeats(edge.cut)) is not None:
            after.append(partial(_on_output, lambda y: y.index_select(edge.channels, index)))
        if edge.kind == "row" and path in self._summing:
            after.append(partial(_on_output, self._left))
        elif edge.kind == "row":
            before.append(self._put_bias_aside)
            after.append(partial(self._sum_and_add_bias, edge))
        if edge.kind == "table" and edge.cut:
            (rows,), padding = edge.cut.spans(self._team.size, self._team.rank), part.padding_idx
            own_padding = padding - rows.start if isinstance(padding, int) and padding in rows else None
            self.set(part, "padding_idx", own_padding)
            before.append(partial(self._own_ids, rows))
            after.append(self._sum_of_rows)
        if edge.summed:
            after.append(partial(_on_output, self._sum))
        self._undo += [part.register_forward_pre_hook(hook, with_kwargs=True).remove for hook in before]
        # Ahead of the model's own hooks, which must see the finished output.
        self._undo += [part.register_forward_hook(hook, prepend=True, always_call=True).remove for hook in after]

    def _repeats(self, cut: Cut) -> Tensor | None:
        channels = cut.in_use(self._team.size, self._team.rank)
        return torch.tensor(channels, device=self._device) if len(set(channels)) < len(channels) else None

    def _enter(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(Tensor, self._copy, (args, kwargs)) if torch.is_grad_enabled() else None

    def _copy(self, x: Tensor) -> Tensor:
        """Layers that read one input, as queries, keys and values do, share one sum of its gradient."""
        if self._absent(x) or not x.requires_grad:
            return x
        if not (self._entered and self._entered[0] is x and self._entered[1] == x._version):
            self._entered = x, x._version, _Meet.apply(x, _same, partial(self._total, meanwhile=self._meanwhile))
        return self._entered[2]

    def _left(self, y: Tensor) -> Tensor:
        self._entered = None
        return y

    def _total(self, x: Tensor, meanwhile: Callable[[], None] = lambda: None) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        wait = self._team.start_all_reduce(total)
        meanwhile()
        wait()
        return total

    def _sum(self, y: Tensor) -> Tensor:
        return y if self._absent(y) else self._left(_Meet.apply(y, self._total, _same))

    def _gathered(self, edge: Edge, x: Tensor) -> Tensor:
        if self._absent(x):
            return _widened(x, edge.channels, sum(map(len, self._spans(edge))))
        return self._left(_Meet.apply(x, partial(self._join, edge), partial(self._own, edge)))

    def _picked(self, edge: Edge, x: Tensor) -> Tensor:
        if self._absent(x):
            return self._own(edge, x)
        return _Meet.apply(x, partial(self._own, edge), partial(self._join, edge))

    def _spans(self, edge: Edge) -> list[range]:
        assert edge.cut is not None
        return [edge.cut.spans(self._team.size, rank)[0] for rank in range(self._team.size)]

    def _own(self, edge: Edge, x: Tensor) -> Tensor:
        spans = self._spans(edge)
        if x.shape[edge.channels] != spans[-1].stop:
            raise ValueError(f"a layer that takes all {spans[-1].stop} channels got {x.shape[edge.channels]}")
        own = spans[self._team.rank]
        return x.narrow(edge.channels, own.start, len(own)).clone(memory_format=torch.contiguous_format)

    def _join(self, edge: Edge, x: Tensor) -> Tensor:
        spans = self._spans(edge)
        stacked = self._team.stack(_widened(x, edge.channels, len(spans[0])))
        return torch.cat(
            [part.narrow(edge.channels, 0, len(span)) for part, span in zip(stacked, spans)], edge.channels
        )

    def _put_bias_aside(self, part: nn.Module, *_: Any) -> None:
        """It must be added once, after the sum."""
        if (bias := part._parameters.get("bias")) is not None:
            parameters: dict[str, Any] = part._parameters
            self._aside[part], parameters["bias"] = bias, torch.zeros_like(bias)

    def _sum_and_add_bias(self, edge: Edge, part: nn.Module, _: Any, y: Tensor | None) -> Tensor | None:
        if (bias := self._aside.pop(part, None)) is not None:
            part._parameters["bias"] = bias
        if y is None:
            return None
        y = self._sum(y)
        return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (-1 - edge.channels))

    def _own_ids(self, rows: range, part: nn.Module, args: Any, kwargs: Any) -> Any:
        # The first and the last rank leave an id outside the table as it is, so that the look-up still fails.
        ids, team = args[0] - rows.start, self._team
        own = ids.clamp(0 if team.rank else None, len(rows) - 1 if team.rank < team.size - 1 else None)
        self._aside[part] = (own != ids)[..., None]
        return (own, *args[1:]), kwargs

    def _sum_of_rows(self, part: nn.Module, _: Any, y: Tensor | None) -> Tensor | None:
        elsewhere = self._aside.pop(part, None)
        return None if y is None else self._sum(y.masked_fill(elsewhere, 0))


def _on_input(change: Callable[[Tensor], Tensor], _: nn.Module, args: Any, kwargs: Any) -> Any:
    return (change(args[0]), *args[1:]), kwargs


def _on_output(change: Callable[[Tensor], Tensor], _: nn.Module, __: Any, output: Any) -> Any:
    """Of several outputs the first is meant. There is none if the module has failed."""
    if isinstance(output, tuple):
        return change(output[0]), *output[1:]
    return None if output is None else change(output)


def _widened(x: Tensor, axis: int, size: int) -> Tensor:
    """axis: counted from the end."""
    return x if x.shape[axis] == size else F.pad(x, (0, 0) * (-1 - axis) + (0, size - x.shape[axis]))
