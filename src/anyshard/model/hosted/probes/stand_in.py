"""A model of the real shapes with made-up weights, which takes little memory and time however large it is.

Probes run it before any weight is read. So every rank, and a dry run too, finds the same; and a path between tokens
shows even where the real weights happen to close it, as a gate that starts at zero does.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.model.hosted.anatomy import EMBEDDING, kind_of
from anyshard.model.hosted.classes import building
from anyshard.model.hosted.runner import Runner
from anyshard.model.hosted.skeleton import Skeleton

_LARGE = 1 << 15
"""From this many elements, a weight is a window on one shared run of values."""
_RANK, _DEVIATION = 16, 0.02
_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__)
_BATCHED = (*_PRODUCTS, torch.bmm, Tensor.bmm)


class StandIn(Runner):
    def __init__(self, hosted: Hosted, attention: str = "eager", dtype: torch.dtype = torch.float32) -> None:
        super().__init__(Skeleton(hosted, attention, dtype, torch.device("cpu")))
        self._hosted, hollow = hosted, self.skeleton.hollow
        self.skeleton.use(experts="eager")
        self.skeleton.module.eval()
        generator = torch.Generator().manual_seed(0)
        longest = max(max(sum(tensor.shape), min(tensor.numel(), _LARGE)) for tensor in hollow.values())
        values = torch.randn(longest + len(hollow), generator=generator, device="cpu")
        self._pools = {kind: (values * _DEVIATION).to(kind) for kind in {dtype, torch.float32}}
        self.weights = {name: self._made_up(like, values, at) for at, (name, like) in enumerate(hollow.items())}
        for name, like in hollow.items():
            if self.skeleton.anatomy.weights[name].role == "buffer" and _is_table_of_pairs(like):
                # Such as the decay from one token to another. Noise above its diagonal would let tokens see ahead.
                self.weights[name] = like.new_ones(like.shape[-2:]).tril().expand(like.shape)
        self.skeleton.put(self.weights)
        self._has_large = any(tensor.numel() >= _LARGE for tensor in hollow.values())

    def ids(self, *shape: int, seed: int = 0) -> Tensor:
        """Return tokens from the middle of the vocabulary, since special ones lie at its ends."""
        size, generator = len(self.weights[EMBEDDING]), torch.Generator().manual_seed(seed)
        return torch.randint(size // 4, size // 2 + 1, shape, generator=generator, device="cpu")

    @contextlib.contextmanager
    def probing(self, gradients: bool = False) -> Iterator[None]:
        """Passes run within this. It leaves the random state alone, and refuses a class that fails."""
        with building(self._hosted.model_type), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            try:
                with torch.set_grad_enabled(gradients), self.cheaply():
                    yield
            except InputError:
                raise
            except Exception as error:
                cause = " ".join(str(error).split())[:200].rstrip(".")
                raise InputError(
                    f"{kind_of(self._hosted)} cannot run on tokens alone ({type(error).__name__}: {cause}); "
                    "use a language model of text."
                ) from error

    def cheaply(self) -> contextlib.AbstractContextManager[Any]:
        return _LowRank(list(self._pools.values())) if self._has_large else contextlib.nullcontext()

    def _made_up(self, like: Tensor, values: Tensor, at: int) -> Tensor:
        if not like.is_floating_point():
            return like
        if like.numel() >= _LARGE and like.ndim > 1:
            return self._pools[like.dtype].as_strided(like.shape, [1] * like.ndim, at)
        noise = values[at : at + like.numel()].view(like.shape)
        if like.ndim < 2:
            return (0.7 + 0.1 * noise).to(like.dtype)
        return (noise / math.sqrt(max(like.shape[-1], 4))).to(like.dtype)


class _LowRank(TorchFunctionMode):
    """Multiplies by a few rows and columns of a large weight, where PyTorch would first write all of it out."""

    def __init__(self, pools: Sequence[Tensor]) -> None:
        super().__init__()
        self._pools = {pool.untyped_storage().data_ptr() for pool in pools}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and self._is_large(args[1]):
            return _product(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
        if func in _PRODUCTS and self._is_large(args[1]):
            return _product(args[0], args[1].T, None)
        if func in _BATCHED and args[1].ndim == 3 and self._is_large(args[1][0]):
            return _batched_product(args[0], args[1])
        if func is torch.addmm and self._is_large(args[2]):
            return _product(args[1], args[2].T, args[0])
        if func is F.embedding and self._is_large(args[1]):
            return args[1][args[0]] / _DEVIATION
        if func is Tensor.view and self._is_pooled(args[0]) and not isinstance(args[-1], torch.dtype):
            return _viewed(args[0], args[1:])
        if func in (Tensor.to, Tensor.float) and self._is_pooled(args[0]) and args[0].ndim > 1:
            # A cast would write the weight out too.
            like = func(args[0][:0], *args[1:], **kwargs)
            pool = torch.empty(0, dtype=args[0].dtype).set_(args[0].untyped_storage())
            if like.dtype != pool.dtype and like.is_floating_point():
                return pool.to(like.dtype).as_strided(args[0].shape, args[0].stride(), args[0].storage_offset())
        return func(*args, **kwargs)

    def _is_pooled(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._pools

    def _is_large(self, tensor: Tensor) -> bool:
        return tensor.ndim == 2 and min(tensor.shape) > _RANK and self._is_pooled(tensor)


def _viewed(weight: Tensor, sizes: Any) -> Tensor:
    """Any values will do, so a large weight of another shape is another window, if the run is long enough for it."""
    shape = torch.empty(weight.shape, device="meta").view(*sizes).shape
    room = weight.untyped_storage().nbytes() // weight.itemsize - weight.storage_offset()
    if weight.numel() >= _LARGE and sum(shape) <= room:
        return weight.as_strided(shape, [1] * len(shape))
    return weight.reshape(shape)


def _is_table_of_pairs(tensor: Tensor) -> bool:
    return tensor.ndim > 2 and tensor.shape[-1] == tensor.shape[-2] > 1


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    low = F.linear(x, weight[:_RANK]) / (_DEVIATION**2 * math.sqrt(_RANK * weight.shape[1]))
    return F.linear(low, weight[:, :_RANK], bias)


def _batched_product(x: Tensor, weight: Tensor) -> Tensor:
    """x: [experts, tokens, in], weight: [experts, in, out]."""
    low = x @ weight[:, :, :_RANK].contiguous() / (_DEVIATION**2 * math.sqrt(_RANK * weight.shape[1]))
    return low @ weight[:, :_RANK].contiguous()
