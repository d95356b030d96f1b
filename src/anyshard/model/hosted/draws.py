"""A class's dropout and noise as a function of each token's key, and so the same in every layout.

Only the passes of a model that draws anything go through this, since it sees every operation.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyshard.kernels.hashing import element_hashes, keep_threshold, mix, site_key
from anyshard.model.hosted.rows import Rows
from anyshard.model.hosted.runner import Pass, Site

KEYED = (F.dropout, Tensor.uniform_, torch.rand_like, Tensor.exponential_)
_OTHERS = {
    *("rand", "randn", "randn_like", "randint", "randint_like", "randperm", "normal", "normal_", "multinomial"),
    *("bernoulli", "bernoulli_", "dropout", "dropout1d", "dropout2d", "alpha_dropout", "gumbel_softmax"),
}


class Axis(NamedTuple):
    """A dimension of the size rows x length x `inner`, where each of the first two may be absent."""

    rows: bool
    length: bool
    inner: int

    def size(self, shape: tuple[int, int]) -> int:
        return (shape[0] if self.rows else 1) * (shape[1] if self.length else 1) * self.inner


Form = tuple[Axis, ...]
PROBED_SHAPES = (2, 7), (3, 11)


def form_of(first: tuple[int, ...], second: tuple[int, ...]) -> Form | None:
    """Tell how a tensor's shape follows the rows, from its shapes under `PROBED_SHAPES`."""
    axes = []
    for sizes in zip(first, second):
        kinds = [Axis(rows, length, 1) for rows in (False, True) for length in (False, True)]
        kinds = [kind._replace(inner=sizes[0] // kind.size(PROBED_SHAPES[0])) for kind in kinds]
        axes += [kind for kind in kinds if tuple(map(kind.size, PROBED_SHAPES)) == sizes][:1]
    by_token = sum(axis.rows for axis in axes) == 1 and any(axis.length for axis in axes)
    return tuple(axes) if len(axes) == len(first) == len(second) and by_token else None


def is_draw(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> bool:
    if func is F.dropout:
        return bool(kwargs["training"] and kwargs["p"])
    if func is F.scaled_dot_product_attention:
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return func in KEYED or getattr(func, "__name__", "") in _OTHERS


class KeyedDraws(TorchFunctionMode):
    def __init__(self, current: Pass, rows: Rows, forms: Mapping[Site, Form], sections: range) -> None:
        """sections: those that run. What the class computes in the others is never read."""
        super().__init__()
        self._pass, self._rows, self._forms, self._sections = current, rows, forms, sections

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in KEYED or not is_draw(func, args, kwargs):
            return func(*args, **kwargs)
        x, site = args[0], self._pass.site("draw")
        if site[0] not in self._sections:
            return x
        hashes = self._hashes(site).view(x.shape)
        if func is F.dropout:
            return x * (hashes >= keep_threshold(kwargs["p"])) * (1 / (1 - kwargs["p"]))
        uniform = ((hashes >> 9).float() + (2**22 + 0.5)) / 2**23
        if func is Tensor.exponential_:
            return x.copy_(-uniform.log() / (args[1] if len(args) > 1 else kwargs.get("lambd", 1.0)))
        if func is Tensor.uniform_:
            given = dict(zip(("from", "to"), args[1:])) | kwargs
            low, high = given.get("from", 0.0), given.get("to", 1.0)
            return x.copy_(low + (high - low) * uniform)
        return uniform.to(kwargs.get("dtype") or x.dtype)

    def _hashes(self, site: Site) -> Tensor:
        """An element's hash follows from its token and its place among that token's elements."""
        count, length = self._rows.shape
        dims = []
        for axis in self._forms[site]:
            dims += [("row", count)] * axis.rows + [("place", length)] * axis.length + [("inner", axis.inner)]
        device, stride = self._rows.keys.device, math.prod(size for kind, size in dims if kind == "inner")
        tokens = columns = torch.zeros((), dtype=torch.int32, device=device)
        inner, placed = stride, False
        for index, (kind, size) in enumerate(dims):
            steps = torch.arange(size, dtype=torch.int32, device=device).view(-1, *[1] * (len(dims) - index - 1))
            if kind == "inner":
                inner //= size
                columns = columns + steps * inner
            elif kind == "row":
                tokens = tokens + steps * length
            elif placed:
                # A second one is that of attention's keys.
                columns = columns + steps * stride
            else:
                tokens, placed = tokens + steps, True
        return element_hashes(mix(self._rows.keys ^ site_key(f"draw {site}"))[tokens], columns)
