"""Random numbers in a user's model, as a function of the step, the sample and the place in the model."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from anyshard.kernels.hashing import dropout_factors, mix
from anyshard.own.batches import Batch, seed_of

Site = tuple[int, int]
"""A section, and how many draws it has made before."""
Axes = Mapping[Site, int | None]
"""The axis of each draw that runs over the samples. None if it has none, so that one draw serves the whole step."""

# Their rows are independent, so each sample can draw its own.
_BY_ROW = {
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal", "bernoulli", "multinomial"),
    *("uniform_", "normal_", "bernoulli_", "exponential_", "random_", "cauchy_", "log_normal_", "geometric_"),
    *("poisson", "binomial", "_standard_gamma"),
}


class Share(NamedTuple):
    """A tensor-parallel rank's part of a draw. Only the ratios of the three sizes count."""

    axis: int
    start: int
    size: int
    whole: int


class Draws(TorchDispatchMode):
    """While it is active, PyTorch's random operations give each sample the same values in any micro-batch."""

    def __init__(self, batch: Batch, axes: Axes, shares: Mapping[Site, Share] | None = None) -> None:
        super().__init__()
        self._batch, self._axes, self._shares = batch, axes, {} if shares is None else shares
        self.section = self.count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operation imports the compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs or {})
        named = {argument.name: argument.default_value for argument in func._schema.arguments}
        given = dict(zip(named, args)) | (kwargs or {})
        named |= given
        idle = named.get("dropout_p", named.get("dropout")) == 0 or named.get("train", named.get("training")) is False
        if idle or named.get("generator") is not None or func.overloadpacket is torch.ops.aten.mkldnn_rnn_layer:
            return func(*args, **kwargs or {})
        self.count += 1
        return self._draw(func, given, (self.section, self.count - 1))

    def _draw(self, func: Any, given: dict[str, Any], site: Site) -> Any:
        if (share := self._shares.get(site)) is None:
            return self._draw_whole(func, given, site)
        if func.overloadpacket.__name__ not in {*_BY_ROW, "native_dropout"}:
            return _seeded(func, given, seed_of(self._batch.sample_seeds, site, share.start))
        return self._share_of_draw(func, given, site, share)

    def _share_of_draw(self, func: Any, given: dict[str, Any], site: Site, share: Share) -> Any:
        """Draw for the whole tensor, and keep this rank's part. Its axis may run over samples and heads at once."""
        shape, axis = shape_of_draw(given), share.axis
        samples = len(self._batch.sample_seeds) if axis == self._axes.get(site, 0) else 1
        size = shape[axis] // samples
        start, whole = size * share.start // share.size, size * share.whole // share.size

        def widened(tensor: Tensor) -> Tensor:
            nearest = torch.arange(-start, whole - start, device=tensor.device).clamp(0, size - 1)
            by_sample = tensor.expand(shape).unflatten(axis, (samples, size))
            return by_sample.index_select(axis + 1, nearest).flatten(axis, axis + 1)

        def narrowed(tensor: Tensor) -> Tensor:
            own = tensor.unflatten(axis, (samples, whole)).narrow(axis + 1, start, size)
            return own.flatten(axis, axis + 1).clone(memory_format=torch.contiguous_format)

        if "size" in given:
            wide = given | {"size": [*shape[:axis], samples * whole, *shape[axis + 1 :]]}
        else:
            wide = tree_map_only(Tensor, widened, given)
        result = tree_map_only(Tensor, narrowed, self._draw_whole(func, wide, site))
        return given["self"].copy_(result) if func._schema.is_mutable else result

    def _draw_whole(self, func: Any, given: dict[str, Any], site: Site) -> Any:
        name, samples, axis = func.overloadpacket.__name__, len(self._batch.sample_seeds), self._axes.get(site, 0)
        shape = shape_of_draw(given)
        if axis is None:
            return _seeded(func, given, seed_of(self._batch.step_seed, site))
        if len(shape) > axis and shape[axis] % samples == 0 and 0 not in shape:
            chance = given.get("p")
            if name in ("bernoulli_", "native_dropout") and isinstance(chance, float) and 1e-9 < chance < 1 - 1e-9:
                if name == "bernoulli_":
                    return given["self"].copy_(self._dropout_factors(shape, axis, site, 1 - chance).sign_())
                factors = self._dropout_factors(shape, axis, site, chance)
                return (given["input"] * factors).to(given["input"].dtype), factors.bool()
            if name in _BY_ROW and "out" not in given and not (name == "multinomial" and axis == len(shape) - 1):
                return self._by_sample(func, given, shape, axis, site)
        return _seeded(func, given, seed_of(self._batch.sample_seeds, site))

    def _dropout_factors(self, shape: tuple[int, ...], axis: int, site: Site, chance: float) -> Tensor:
        keys = mix(self._batch.keys ^ seed_of(site))
        factors = dropout_factors(keys, range(math.prod(shape) // len(keys)), chance)
        return factors.view(shape[axis], *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)

    def _by_sample(self, func: Any, given: dict[str, Any], shape: tuple[int, ...], axis: int, site: Site) -> Tensor:
        rows, parts = shape[axis] // len(self._batch.sample_seeds), []
        for index, seed in enumerate(self._batch.sample_seeds):
            own = {
                # The values that a generator gives depend on the order of the memory.
                name: value.expand(shape).narrow(axis, index * rows, rows).clone(memory_format=torch.contiguous_format)
                for name, value in given.items()
                if isinstance(value, Tensor) and "size" not in given
            }
            size = {"size": [*shape[:axis], rows, *shape[axis + 1 :]]} if "size" in given else {}
            parts.append(_seeded(func, given | own | size, seed_of(seed, site)))
        joined = torch.cat(parts, axis)
        return given["self"].copy_(joined) if func._schema.is_mutable else joined


def shape_of_draw(given: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the shape that a random operation works on, from its arguments by name."""
    if "size" in given or "n" in given:
        return tuple(given["size"]) if "size" in given else (given["n"],)
    shapes = [value.shape for value in given.values() if isinstance(value, Tensor)]
    # Only `normal` broadcasts two tensors. Attention and recurrent layers take several of unrelated shapes.
    return tuple(max(shapes, key=math.prod) if "mean" in given else shapes[0]) if shapes else ()


def _seeded(func: Any, given: dict[str, Any], seed: int) -> Any:
    like = next((value.device for value in given.values() if isinstance(value, Tensor)), "cpu")
    device = torch.device(given.get("device") or like)
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
    names = [argument.name for argument in func._schema.arguments if not argument.kwarg_only and argument.name in given]
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        return func(*(given[name] for name in names), **{k: v for k, v in given.items() if k not in names})
    finally:
        generator.set_state(state)
