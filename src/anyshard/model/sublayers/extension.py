"""A user's module as a sublayer. The architecture describes its tensors, so only running it needs the user's class."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.comm.collectives import summed_for_all
from anyshard.config.architecture import Architecture, SublayerSpec
from anyshard.config.records import read_record
from anyshard.data.microbatch import MicroBatch
from anyshard.errors import InputError
from anyshard.extension.faults import Guarded, shaped
from anyshard.extension.layer import Sizes, built
from anyshard.layout.grid import Layout
from anyshard.layout.specs import Dim, Role, TensorSpec
from anyshard.model.builder import StageBuilder
from anyshard.model.context import ForwardContext
from anyshard.model.sublayer import Sublayer, Work

KIND = "extension"


@dataclass(frozen=True)
class StoredTensor:
    name: str
    """Within the module."""
    shape: tuple[int, ...]
    split: int | None = None
    granule: int = 1
    trainable: bool = True


@dataclass(frozen=True)
class Described:
    """What a checkpoint holds of a user's layer."""

    name: str
    mixes_tokens: bool
    tensors: tuple[StoredTensor, ...]

    @property
    def is_split(self) -> bool:
        return any(tensor.split is not None for tensor in self.tensors)

    def logical_name(self, layer: int, tensor: StoredTensor) -> str:
        return f"layers.{layer}.{self.name}.{tensor.name}"


def described(spec: SublayerSpec) -> Described:
    try:
        own = read_record(Described, dict(spec.settings))
        if not all(0 not in (*t.shape, t.granule) and (t.split or 0) < max(len(t.shape), 1) for t in own.tensors):
            raise ValueError("a tensor is empty, or is split where it has no dimension")
    except ValueError as error:
        raise InputError(f"the model's record of a user's layer is malformed: {error}.") from None
    return own


def sizes_of(a: Architecture, layer: int) -> Sizes:
    return Sizes(a.hidden_size, a.ffn_hidden_size, a.num_heads, a.head_dim, a.num_layers, layer)


class UsersMixer(Sublayer):
    """Each tensor-parallel rank computes a term of the result: that of its part, or an equal share of the whole."""

    output_name, context_parallel = "users_mixer", True

    @staticmethod
    def spec(a: Architecture, layer: int) -> SublayerSpec:
        return a.block_spec(layer).mixer

    @classmethod
    def tensors(cls, a: Architecture, layer: int) -> list[TensorSpec]:
        own, specs = described(cls.spec(a, layer)), []
        for tensor in own.tensors:
            dims = [Dim(size) for size in tensor.shape or (1,)]
            if tensor.split is not None:
                dims[tensor.split] = Dim(tensor.shape[tensor.split], "tp", tensor.granule, name=f"parts of {own.name}")
            name = own.logical_name(layer, tensor)
            specs.append(TensorSpec(name, tuple(dims), _role(tensor), "module", tensor.trainable, "always"))
        return specs

    @classmethod
    def work(cls, a: Architecture, layer: int, seq_length: int, layout: Layout) -> Work:
        """A guess: each matrix's outputs, and what an activation makes of them."""
        outputs = sum(spec.dims[0].widest(layout) for spec in cls.tensors(a, layer) if len(spec.dims) > 1)
        return Work(2 * outputs, also_kept=a.hidden_size, working=outputs)

    @classmethod
    def cache_per_position(cls, a: Architecture, layer: int, layout: Layout) -> int | None:
        return None if described(cls.spec(a, layer)).mixes_tokens else 0

    def __init__(self, builder: StageBuilder, layer: int) -> None:
        super().__init__(builder, layer)
        a, config = builder.architecture, builder.config
        self._own = own = described(self.spec(a, layer))
        module = built(a.extensions.layer(own.name), sizes_of(a, layer))
        self._constants = {name: values.to(builder.mesh.device) for name, values in module.named_buffers()}
        self.module = module.to("meta")
        self._params = [builder.param(own.logical_name(layer, tensor)) for tensor in own.tensors]
        self._tp, self._cp = builder.tp, builder.mesh.cp
        # Both work through hooks on saved tensors, which a backward pass within the backward pass would set off again.
        self._again = config.recompute == "full" or config.activation_cpu_offload

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, h] -> [own tokens, h]."""
        tokens, span = len(x), None
        if self._own.mixes_tokens and self._cp.size > 1:
            span = self._cp.spans(len(context.whole.tokens))[self._cp.rank]
            x = summed_for_all(
                self._cp, F.pad(x[: len(span)], (0, 0, span.start, len(context.whole.tokens) - span.stop))
            )
        shape, dtype, device = x.shape, x.dtype, x.device
        guarded = Guarded(
            context.terms.faults,
            f"{self._own.name}.forward",
            lambda x, *weights: self._by_segments(x, weights, context.whole),
            lambda: torch.zeros(shape, dtype=dtype, device=device),
            data=1,
            again=self._again,
        )
        result = guarded(x, *(param.parameter for param in self._params))
        if span is not None:
            result = F.pad(result[span.start : span.stop], (0, 0, 0, tokens - len(span)))
        if not self._own.is_split and self._tp.group.size > 1:
            result = result / self._tp.group.size
        return self._tp.reduce_from_region(result)

    def _by_segments(self, x: Tensor, weights: tuple[Tensor, ...], batch: MicroBatch) -> Tensor:
        """Call the module on each run of equally long examples, so that none can see another."""
        state = {name: b.to(x.dtype) if b.is_floating_point() else b for name, b in self._constants.items()}
        state |= {t.name: weight if t.shape else weight.view(()) for t, weight in zip(self._own.tensors, weights)}
        shapes = [(run.number, run.length) for run in batch.segments] if self._own.mixes_tokens else [(1, len(x))]
        results = []
        for shape, part in zip(shapes, x.split([number * length for number, length in shapes])):
            given = part.unflatten(0, shape)
            result = torch.func.functional_call(self.module, state, (given,))
            result = shaped(f"the result of {self._own.name}.forward", result, given.shape, "like its input")
            results.append(result.flatten(0, 1).to(x.dtype))
        return torch.cat(results) if len(results) > 1 else results[0]


class UsersFeedForward(UsersMixer):
    output_name = "users_feed_forward"

    @staticmethod
    def spec(a: Architecture, layer: int) -> SublayerSpec:
        return a.block_spec(layer).feed_forward


def users_layers(a: Architecture, layer: int) -> list[Described]:
    block = a.block_spec(layer)
    return [described(spec) for spec in (block.mixer, block.feed_forward) if spec.name == KIND]


def _role(tensor: StoredTensor) -> Role:
    if len(tensor.shape) > 1:
        return "matrix" if len(tensor.shape) == 2 else "filter"
    return "bias" if "bias" in tensor.name else "gain"
