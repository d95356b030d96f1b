"""How the shapes of what a class draws, and of what it hands from block to block, follow the rows."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.model.hosted.anatomy import kind_of
from anyshard.model.hosted.classes import config_of
from anyshard.model.hosted.draws import KEYED, PROBED_SHAPES, Form, form_of, is_draw
from anyshard.model.hosted.probes.manner import Attending, Manner, batch_of, manner_of, stand_in_for
from anyshard.model.hosted.probes.stand_in import StandIn
from anyshard.model.hosted.probes.trace import trace_of
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import BlockCall, Site, hidden_of


class _Noting(Attending):
    def __init__(self, rows: Rows, manner: Manner, calls: int) -> None:
        super().__init__(rows, manner)
        self._calls = calls
        self.hiddens: list[tuple[tuple[int, ...], torch.dtype]] = []
        self.draws: dict[Site, tuple[int, ...]] = {}
        self.unkeyed: set[str] = set()

    def block(self, call: BlockCall) -> Any:
        self.hiddens.append((tuple(call.hidden.shape), call.hidden.dtype))
        result = super().block(call)
        if self.section + 1 == self._calls:
            self.enter(self._calls)
            self.hiddens.append((tuple(hidden_of(result).shape), hidden_of(result).dtype))
        return result


class _Drawing(TorchFunctionMode):
    def __init__(self, noting: _Noting) -> None:
        super().__init__()
        self._noting = noting

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if is_draw(func, args, kwargs or {}):
            if func in KEYED:
                self._noting.draws[self._noting.site("draw")] = tuple(result.shape)
            # A single number decides on dropping a layer, which some classes draw even at a probability of 0.
            elif isinstance(result, Tensor) and result.ndim:
                self._noting.unkeyed.add(func.__name__)
        return result


@functools.lru_cache(maxsize=8)
def draws_of(hosted: Hosted, seq_length: int) -> Mapping[Site, Form]:
    """Return the form of each draw in a training pass, or refuse those that could only follow the layout."""
    config = config_of(hosted).to_dict()
    if dropped := [name for name, value in config.items() if name.endswith("layerdrop") and value]:
        raise InputError(f"{kind_of(hosted)} skips layers at random; set {dropped[0]} to 0 in its config.json.")
    manner = manner_of(hosted, seq_length)
    model = stand_in_for(hosted, manner)
    model.skeleton.module.train()
    weights = model.skeleton.anatomy.weights
    buffers = {name: model.weights[name].clone() for name, weight in weights.items() if weight.role == "buffer"}
    first, state = _noted(hosted, model, manner, PROBED_SHAPES[0]), model.skeleton.module.state_dict()
    for name, before in buffers.items():
        if not torch.equal(state[weights[name].paths[0]], before):
            raise InputError(
                f"{kind_of(hosted)} updates {weights[name].paths[0]} in each pass, so its result would depend on the "
                "micro-batch size; train it as a Task."
            )
    second = _noted(hosted, model, manner, PROBED_SHAPES[1]) if first.draws else first
    forms = {site: form_of(shape, second.draws.get(site, ())) for site, shape in first.draws.items()}
    if first.unkeyed or None in forms.values() or len(second.draws) != len(forms):
        words = ("drop", "jitter", "noise")
        rates = [name for name, value in config.items() if any(word in name for word in words) and value]
        fix = f"set {' and '.join(rates)} to 0 in its config.json" if rates else "train it as a Task"
        raise InputError(
            f"{kind_of(hosted)} draws random numbers that belong to no single token, so its result would depend on "
            f"the layout; {fix}."
        )
    return {site: form for site, form in forms.items() if form}


@functools.lru_cache(maxsize=8)
def hiddens_of(hosted: Hosted, seq_length: int, dtype: torch.dtype) -> tuple[tuple[Form | None, torch.dtype], ...]:
    """Return the form and the precision of the hidden state at the start of each section."""
    manner = manner_of(hosted, seq_length)
    model = stand_in_for(hosted, manner, dtype)
    first, second = (_noted(hosted, model, manner, shape).hiddens for shape in PROBED_SHAPES)
    return tuple((form_of(one, other), kind) for (one, kind), (other, _) in zip(first, second))


def _noted(hosted: Hosted, model: StandIn, manner: Manner, shape: tuple[int, int]) -> _Noting:
    rows = Rows(batch_of(list(model.ids(*shape))), packed=False)
    noting = _Noting(rows, manner, len(trace_of(hosted).calls))
    with model.probing(), _Drawing(noting):
        model.run(noting, rows.inputs())
    return noting
