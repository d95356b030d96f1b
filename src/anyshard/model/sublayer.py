"""What a kind of sublayer must say about itself. Each kind is one file in `sublayers/`."""

import importlib.util
import inspect
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from anyshard.config.architecture import Architecture, SublayerSpec
from anyshard.errors import InputError
from anyshard.layout.grid import Layout
from anyshard.layout.specs import TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext


class Work(NamedTuple):
    """Per token, on the fullest rank. The products with its matrices are counted from its tensors."""

    activations: float
    """Elements that its products write and read, apart from the hidden state. They are kept for the backward pass."""
    also_kept: float = 0.0
    working: float = 0.0
    """Elements that the backward pass needs for a moment."""
    mixing_flops: float = 0.0
    """Arithmetic between tokens."""
    scores: float = 0.0
    """Elements that pass through memory where that arithmetic is not fused, as on a CPU under dropout."""
    recomputable: float = 0.0
    """Those of `activations` that selective recomputation frees."""
    traded: float = 0.0
    """Elements that context-parallel ranks send each other in the forward pass."""
    shuffled: float = 0.0
    """Elements that are copied on their way to experts, and again on their way back."""
    dispatched: float = 0.0
    """Those of them that go through an all-to-all."""
    unsplit: float = 0.0
    """Outputs of products with the hidden state whose matrices no rank splits. Sequence parallelism shares out their
    tokens, and then gathers them."""


class Sublayer(nn.Module):
    """One branch of a block. The block does the norm, the dropout and the residual sum around it.

    Its tensors' names begin with "layers.N.". Its own settings are in `architecture.block_spec(layer)`.
    """

    output_name: ClassVar[str]
    """Keys the dropout on its output."""
    terms: ClassVar[tuple[str, ...]] = ()
    """The names that it gives `ForwardContext.add_loss` and `add_metric`. Each is reported beside the loss."""
    context_parallel: ClassVar[bool] = False
    """Whether a part of the tokens is enough for it: it mixes them through `ForwardContext.attend`, or trades them."""

    @staticmethod
    def tensors(a: Architecture, layer: int) -> list[TensorSpec]:
        raise NotImplementedError

    @staticmethod
    def work(a: Architecture, layer: int, seq_length: int, layout: Layout) -> Work:
        raise NotImplementedError

    @staticmethod
    def cache_per_position(a: Architecture, layer: int, layout: Layout) -> int | None:
        """Return the elements that generation keeps on the fullest rank. None if it cannot generate."""
        return None

    @staticmethod
    def cache_per_row(a: Architecture, layer: int, layout: Layout, element_bytes: int) -> int:
        """Return the bytes that generation keeps beside those, however long the row."""
        return 0

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__()

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]: it ends the tensor-parallel region, as a row-parallel `Linear` does."""
        raise NotImplementedError


def sublayers_of(a: Architecture, layer: int) -> tuple[type[Sublayer], type[Sublayer]]:
    spec = a.block_spec(layer)
    return _kinds(spec.mixer)[0], _kinds(spec.feed_forward)[-1]


def _kinds(spec: SublayerSpec) -> list[type[Sublayer]]:
    """Return a file's class, or its two if it has one for each branch of a block.

    A checkpoint gives the name, so it can only choose among the package's own files.
    """
    module = f"anyshard.model.sublayers.{spec.name}"
    if spec.name.isidentifier() and not spec.name.startswith("_") and importlib.util.find_spec(module):
        classes = filter(inspect.isclass, vars(importlib.import_module(module)).values())
        if kinds := [kind for kind in classes if issubclass(kind, Sublayer) and kind.__module__ == module]:
            return kinds
    raise InputError(f"the model has layers of the kind {spec.name!r:.60}, which this release lacks; upgrade anyshard.")
