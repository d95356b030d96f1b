"""Which tensors Muon can take, and the matrices that it sees in them."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from anyshard.config.optimizer import OptimizerConfig
from anyshard.layout.specs import INPUT, OUTPUT, TensorSpec

_MLP_INPUTS = ("gate.weight", "up.weight")
_ATTENTION_INPUTS = ("query.weight", "attention_gate.weight", "key.weight", "value.weight")


@dataclass(frozen=True, eq=False)
class Stack:
    """Matrices of one shape that lie in the same tensors: those of a layer's experts, or a single one."""

    specs: tuple[TensorSpec, ...]
    """Several make up one matrix, one below the other."""
    rows: int
    columns: int
    each: int = 1
    """Matrices of each expert: 2 where gate and up count separately."""

    @property
    def of_experts(self) -> bool:
        return self.specs[0].per_expert

    @property
    def experts(self) -> int:
        """A dense matrix counts as one expert."""
        return self.specs[0].shape[0] if self.of_experts else 1

    @property
    def elements(self) -> int:
        """Of one expert."""
        return self.each * self.rows * self.columns

    @functools.cached_property
    def flops(self) -> int:
        """Of one expert, in one Newton-Schulz step."""
        short, long = sorted((self.rows, self.columns))
        return self.each * (4 * short * short * long + 2 * short**3)


def is_block_matrix(spec: TensorSpec) -> bool:
    """Embeddings, tables and heads are not, and neither are a convolution's filters."""
    in_block = spec.name.startswith("layers.") or not {INPUT, OUTPUT} & set(spec.used_in)
    return in_block and spec.role in ("matrix", "adapter") and _has_matrix_shape(spec)


def stacks_of(specs: Iterable[TensorSpec], config: OptimizerConfig) -> list[Stack]:
    """specs: the tensors that Muon takes."""
    joined: dict[tuple[str, ...], list[TensorSpec]] = {}
    for spec in specs:
        joined.setdefault(_joining_key(spec, config), []).append(spec)
    return [_stack(tuple(parts), config) for parts in joined.values()]


def _has_matrix_shape(spec: TensorSpec) -> bool:
    return len(spec.dims) > 2 if spec.per_expert else len(spec.dims) == 2


def _joining_key(spec: TensorSpec, config: OptimizerConfig) -> tuple[str, ...]:
    """Megatron keeps these projections in one parameter. A user's own model, with its own init, has no such."""
    together: list[tuple[str, ...]] = [] if config.muon_split_gate_up else [_MLP_INPUTS]
    if config.muon_no_split_qkv:
        together.append(_ATTENTION_INPUTS)
    for names in together:
        for name in names:
            if spec.dims[0].over == "tp" and spec.init == "projection" and spec.name.endswith(f".{name}"):
                return spec.name.removesuffix(name), *names
    return (spec.name,)


def _stack(specs: tuple[TensorSpec, ...], config: OptimizerConfig) -> Stack:
    *leading, columns = specs[0].shape
    if not specs[0].per_expert:
        return Stack(specs, sum(spec.shape[0] for spec in specs), columns)
    if config.muon_split_gate_up:
        return Stack(specs, leading[-1], columns, each=math.prod(leading[1:-1]))
    return Stack(specs, math.prod(leading[1:]), columns)
