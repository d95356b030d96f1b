"""Finding the matrices of a class's blocks that can take an adapter, or be held in a few bits."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyshard.config.hosted import Hosted
from anyshard.model.hosted.probes.stand_in import StandIn
from anyshard.model.hosted.probes.trace import _FORM_OF_OTHERS, tensors_in
from anyshard.model.hosted.runner import Pass
from anyshard.model.hosted.skeleton import Skeleton

_ROWS, _LENGTH = 2, 7


@dataclass(frozen=True)
class Site:
    """The matrix of a linear layer in a block, or the stacked matrices of a block's experts."""

    weight: str
    """Its logical name."""
    path: str
    """Its key in the module's `state_dict`."""
    shape: tuple[int, ...]
    """[out, in] or [experts, out, in], even if it is `transposed`."""
    transposed: bool
    by_token: bool = False
    """Whether its input has one row for each token, in their order, as dropout needs."""

    @property
    def owner(self) -> str:
        return self.path.rpartition(".")[0]


@functools.lru_cache(maxsize=8)
def sites_of(hosted: Hosted) -> dict[str, Site]:
    """Return them by the logical name that an adapter's tensors begin with.

    A matrix that the class reads from outside its module is none, since PEFT would compute it without its adapter.
    """
    model = StandIn(hosted)
    sites = list(_candidates(model.skeleton))
    seen = _Seen({id(model.weights[site.weight]): site for site in sites})
    for site in sites:
        owner = model.skeleton.module.get_submodule(site.owner)
        owner.forward = functools.partial(seen.call, site, owner, owner.forward)
    with model.probing(), seen:
        model.run(Pass(), {"input_ids": model.ids(_ROWS, _LENGTH)})
    return {
        site.weight.removesuffix(".weight"): replace(site, by_token=seen.by_token.get(site, False))
        for site in sites
        if site not in seen.unfit
    }


def _candidates(skeleton: Skeleton) -> Iterator[Site]:
    from transformers.pytorch_utils import Conv1D

    for name, weight in skeleton.anatomy.weights.items():
        path, shape = weight.paths[0], weight.shape
        if weight.role != "matrix" or not name.startswith("layers.") or len(weight.paths) > 1 or 0 in shape:
            continue
        owner = skeleton.module.get_submodule(path.rpartition(".")[0])
        if isinstance(owner, nn.Linear | Conv1D) and path.endswith(".weight"):
            transposed = isinstance(owner, Conv1D)
        elif len(shape) == 3 and "expert" in type(owner).__name__.lower():
            transposed = bool(getattr(owner, "is_transposed", False))
        else:
            continue
        yield Site(name, path, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape, transposed)


class _Seen(TorchFunctionMode):
    def __init__(self, sites: dict[int, Site]) -> None:
        """sites: by the identity of their tensors."""
        super().__init__()
        self._sites, self._running = sites, set[Site]()
        self.unfit: set[Site] = set()
        self.by_token: dict[Site, bool] = {}

    def call(self, site: Site, owner: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._running.add(site)
        result = forward(*args, **kwargs)
        if len(site.shape) == 2:
            if kwargs or len(args) != 1 or not _is_product(site, owner, args[0], result):
                self.unfit.add(site)
            else:
                by_token = args[0].shape[:-1] in ((_ROWS, _LENGTH), (_ROWS * _LENGTH,))
                self.by_token[site] = by_token and self.by_token.get(site, True)
        self._running.remove(site)
        return result

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if any(True for _ in tensors_in(result)) and not (name.startswith("new_") or name.endswith("_like")):
            for tensor in tensors_in(args[:1] if name in _FORM_OF_OTHERS else (args, kwargs)):
                if (site := self._sites.get(id(tensor))) and site not in self._running:
                    self.unfit.add(site)
        return result


def _is_product(site: Site, owner: Any, x: Tensor, result: Any) -> bool:
    """A subclass of `nn.Linear` may be anything: a router, or a product by groups."""
    if type(owner) is nn.Linear or site.transposed:
        return True
    if not isinstance(result, Tensor) or (result.shape[-1], x.shape[-1]) != site.shape:
        return False
    return torch.allclose(result, F.linear(x, owner.weight, owner.bias), rtol=1e-3, atol=1e-4)
