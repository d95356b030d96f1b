"""Finding the fastest way to run a class that still gives each example what it would get alone.

Each way is tried on the stand-in, against the class's plainest attention on one example at a time.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyshard.config.hosted import Hosted
from anyshard.data.microbatch import MicroBatch, collate
from anyshard.data.sample import Row, Sample
from anyshard.errors import InputError
from anyshard.kernels.eager.attention import attention as plain_attention
from anyshard.model.hosted.anatomy import kind_of
from anyshard.model.hosted.attention import ASKING, OURS, Reach, Unsuited, attend, check_suited, register
from anyshard.model.hosted.classes import config_of, model_class
from anyshard.model.hosted.probes.stand_in import StandIn
from anyshard.model.hosted.probes.trace import tensors_in
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import Pass, Site

_LENGTHS = (6, 13)
_CLOSE = 1e-3
_INDEXING = ("__getitem__", "__setitem__", "gather", "scatter", "index_")


@dataclass(frozen=True)
class AttentionCall:
    reach: Reach
    heads: int
    kv_heads: int
    width: int
    value_width: int
    capped: bool
    sinks: bool


@dataclass(frozen=True)
class Manner:
    attention: str
    """`OURS`, or the class's own "sdpa" or "eager"."""
    packed: bool
    """Whether examples share a row. If not, each has its own."""
    why_unpacked: str = ""
    calls: Mapping[Site, AttentionCall] = field(default_factory=dict)
    """Those of anyshard's attention."""

    @property
    def built_with(self) -> str:
        return "eager" if self.attention == OURS else self.attention

    @property
    def longest(self) -> int | None:
        """The longest example for which it holds."""
        return min((call.reach.longest for call in self.calls.values() if call.reach.longest), default=None)


class Attending(Pass):
    """A pass of the stand-in. Without a manner it takes notes for one."""

    def __init__(self, rows: Rows, manner: Manner | None) -> None:
        super().__init__()
        self._rows, self._manner = rows, manner
        self.calls: dict[Site, AttentionCall] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
        site = self.site("attention")
        if self._manner is None:
            check_suited(self._rows, query, key, mask, options)
            capped, sinks = (options.get(name) is not None for name in ("softcap", "s_aux"))
            shape = query.shape[1], key.shape[1], query.shape[-1], value.shape[-1]
            self.calls[site] = AttentionCall(mask, *shape, capped, sinks)
        elif mask is not None:
            raise Unsuited("it makes its own masks")
        reach = self._manner.calls[site].reach if self._manner else mask
        with torch._C.DisableTorchFunction():
            return attend(plain_attention, self._rows, site, reach, (query, key, value), options)


def manner_of(hosted: Hosted, seq_length: int) -> Manner:
    manner = _with_our_attention(hosted)
    if isinstance(manner, str):
        return _with_own_attention(hosted, manner)
    if manner.longest and seq_length > manner.longest:
        return _with_own_attention(hosted, f"it attends in chunks of {manner.longest}")
    return manner


def stand_in_for(hosted: Hosted, manner: Manner, dtype: torch.dtype = torch.float32) -> StandIn:
    register()
    model = StandIn(hosted, manner.built_with, dtype)
    model.skeleton.use(attention=manner.attention)
    return model


def batch_of(examples: Sequence[Tensor]) -> MicroBatch:
    """examples: each [length], of ids."""
    rows = []
    for ids in examples:
        ones = np.ones(len(ids), np.int64)
        rows.append(Row(ids.numpy(), ids.numpy(), ones.astype(np.float32), ones, np.arange(len(ids)), 0 * ones))
    return collate([Sample((row,)) for row in rows], range(len(rows)))


def differ(found: Tensor, expected: Tensor) -> bool:
    return found.shape != expected.shape or not (found - expected).abs().max() <= _CLOSE * expected.abs().max()


@functools.lru_cache(maxsize=8)
def _with_our_attention(hosted: Hosted) -> Manner | str:
    """Return the manner, or why there is none."""
    register()
    model = StandIn(hosted)
    rows = Rows(batch_of([model.ids(_LENGTHS[1])]), packed=False)
    asking = Attending(rows, None)
    model.skeleton.use(attention=ASKING)
    if problem := _failure(model, lambda: model.run(asking, rows.inputs())):
        return problem
    if not asking.calls:
        return "it has no attention function to replace"
    model.skeleton.use(attention=OURS)
    packed = Manner(OURS, True, "", asking.calls)
    if not (problem := _problem(hosted, model, packed)):
        return packed
    apart = Manner(OURS, False, problem, asking.calls)
    return _problem(hosted, model, apart) or apart


@functools.lru_cache(maxsize=8)
def _with_own_attention(hosted: Hosted, why: str) -> Manner:
    # The fused function draws its dropout from a generator, and so by the layout.
    drops = any("drop" in name and "att" in name and value for name, value in config_of(hosted).to_dict().items())
    for attention in ["sdpa"] * (model_class(hosted)._supports_sdpa and not drops) + ["eager"]:
        manner = Manner(attention, False, why)
        if not (problem := _problem(hosted, StandIn(hosted, attention), manner)):
            return manner
    fix = "set is_decoder in its config.json" if hasattr(config_of(hosted), "is_decoder") else "train it as a Task"
    raise InputError(f"{kind_of(hosted)} is no causal language model as it stands: {problem}; {fix}.")


@functools.lru_cache(maxsize=4)
def _alone(hosted: Hosted, seed: int) -> tuple[list[Tensor], Tensor]:
    """Return some examples, and what the head reads of them: [tokens, h]."""
    model = StandIn(hosted)
    examples = [model.ids(length, seed=seed + length) for length in _LENGTHS]
    with model.probing():
        return examples, torch.cat([model.run(Pass(), {"input_ids": ids[None]})[0] for ids in examples])


def _problem(hosted: Hosted, model: StandIn, manner: Manner) -> str | None:
    def trial(seed: int) -> None:
        embedded: list[Tensor] = []
        examples, expected = references[seed]
        rows = Rows(batch_of(examples), manner.packed)
        table = model.skeleton.module.get_submodule(model.skeleton.anatomy.embedding)

        def keep(module: Any, args: Any, result: Tensor) -> Tensor:
            embedded.append(result.detach().requires_grad_())
            return embedded[-1].clone()

        with table.register_forward_hook(keep), _CountedPositions(rows.shape[1] if manner.packed else -1):
            hidden = rows.collect(model.run(Attending(rows, manner), rows.inputs()))
        _check_apart(rows, hidden, embedded[0])
        if differ(hidden, expected):
            raise Unsuited("its result depends on the row that an example is in")

    # Rounding can change a router's choice, so a difference in value must show twice.
    references = {0: _alone(hosted, 0)}
    problem = _failure(model, lambda: trial(0), gradients=True)
    if problem and "result depends" in problem:
        references[1] = _alone(hosted, 1)
        problem = _failure(model, lambda: trial(1), gradients=True)
    return problem


def _check_apart(rows: Rows, hidden: Tensor, embedded: Tensor) -> None:
    """hidden: [tokens, h], embedded: [rows, length, h]. A gradient shows even the faintest path between two tokens."""
    start, middle = _LENGTHS[0], _LENGTHS[0] + _LENGTHS[1] // 2
    weights = torch.linspace(-1, 2, hidden.shape[1])
    (gradient,) = torch.autograd.grad((hidden[start:middle] * weights).sum(), embedded)
    if embedded.shape[:2] != rows.shape:
        raise Unsuited("it embeds more than the tokens")
    sizes = rows.collect(gradient.flatten(2)).abs().amax(dim=1)
    if sizes[middle:].max() > 1e-5 * sizes.max():
        raise Unsuited("its tokens see later ones")
    if sizes[:start].max() > 0:
        raise Unsuited("its layers carry state from one example to the next")


def _failure(model: StandIn, attempt: Callable[[], object], gradients: bool = False) -> str | None:
    with model.probing(gradients):
        try:
            attempt()
        except Unsuited as unsuited:
            return str(unsuited)
        except Exception as error:
            return "it makes its own masks" if "Reach" in str(error) else f"it raises {type(error).__name__}"
    return None


class _CountedPositions(TorchFunctionMode):
    """Refuses a class that counts along the row in place of reading `position_ids`. That may only tell in long rows."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length
        self._counted: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if not isinstance(result, Tensor):
            return result
        operands = args[:1] if name.startswith(_INDEXING) else args
        if (name == "arange" and len(result) == self._length) or any(
            id(x) in self._counted for x in tensors_in(operands)
        ):
            self._counted[id(result)] = result
            if result.is_floating_point():
                raise Unsuited("it counts positions along the row")
        return result
