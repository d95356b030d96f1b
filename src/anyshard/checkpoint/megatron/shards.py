"""Which rows of which logical tensors make up a Megatron parameter on a tensor-parallel rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple, Self

from anyshard.checkpoint.megatron.arguments import Args, parallel_sizes
from anyshard.checkpoint.megatron.names import TIED_HEAD, Parameter
from anyshard.checkpoint.views import Part, View
from anyshard.config.architecture import Architecture
from anyshard.layout.boxes import Box, Shape
from anyshard.layout.specs import TensorSpec
from anyshard.model.tensors import EMBEDDING, input_tensors, layer_tensors, output_tensors


class Run(NamedTuple):
    """Consecutive rows of a logical tensor, from `start` on, that lie at `rows` of a stored one."""

    name: str
    start: int
    rows: range

    def crop(self, window: range) -> "Run":
        """Keep what lies in a window of the stored rows, and count the rows from the window's start."""
        first, stop = (max(0, -((self.rows.start - edge) // self.rows.step)) for edge in (window.start, window.stop))
        kept = self.rows[first:stop]
        return Run(self.name, self.start + first, range(kept.start - window.start, kept.stop - window.start, kept.step))


@dataclass(frozen=True)
class Shard:
    """A parameter as one rank holds it. Rows in no run are padding, or belong to a parameter that is never used."""

    shape: Shape
    runs: tuple[Run, ...]
    first_column: int = 0
    prefix: str = ""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def view(self, box: Box | None = None) -> View:
        """Describe the shard, or one box of it that is stored on its own."""
        box = box or Box.whole(self.shape)
        columns = tuple(self.first_column + offset for offset in box.offset[1:])
        parts = (
            Part(
                self.prefix + name,
                Box((start, *columns), (len(rows), *box.size[1:])),
                itemgetter(slice(rows.start, rows.stop, rows.step)),
            )
            for name, start, rows in (run.crop(box.along(0)) for run in self.runs)
            if rows
        )
        return View(box.size, tuple(parts))


@dataclass(frozen=True)
class Sharding:
    """How a checkpoint cuts and orders its parameters."""

    architecture: Architecture
    padded_vocab_size: int
    tp: int
    interleaved: bool = False
    """Rotary positions pair neighbouring channels."""
    gate_first: bool = True
    version: float = 3.0
    _shards: dict[tuple[str, int], Shard] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, architecture: Architecture, args: Args, dialect: str, vocab_size: int, version: float) -> Self:
        interleaved = architecture.positions == "rope" and (dialect == "epfllm" or bool(args.get("rotary_interleaved")))
        gate_first = dialect not in ("epfllm", "bigscience")
        return cls(architecture, vocab_size, parallel_sizes(args)[0], interleaved, gate_first, version)

    def shard(self, parameter: Parameter, tp_rank: int) -> Shard:
        if (key := (parameter.role, tp_rank)) not in self._shards:
            self._shards[key] = self._cut(*key)
        shard = self._shards[key]
        prefix = "" if parameter.layer is None else f"layers.{parameter.layer}."
        return Shard(shard.shape, shard.runs, shard.first_column, prefix)

    def _cut(self, role: str, tp_rank: int) -> Shard:
        a = self.architecture
        listed = input_tensors(a) + layer_tensors(a, 0) + output_tensors(a)
        specs = {spec.name.removeprefix("layers.0."): spec for spec in listed}
        module, _, kind = role.partition(".")
        if module == "qkv":
            total = (a.num_heads + 2 * a.num_kv_heads) * a.head_dim
            return self._rows(total, specs[f"query.{kind}"], self._qkv(kind), tp_rank)
        if module == "fc1":
            halves = ["gate", "up"] if self.gate_first else ["up", "gate"]
            names, width = halves if a.gated else ["up"], a.ffn_hidden_size // self.tp
            runs = [Run(f"{name}.{kind}", tp_rank * width, _span(i * width, width)) for i, name in enumerate(names)]
            return Shard((len(names) * width, *specs[f"up.{kind}"].shape[1:]), tuple(runs))
        if module == "final_norm" and not a.final_norm:
            return Shard((a.hidden_size,), ())
        name = EMBEDDING if role == TIED_HEAD else role
        spec = specs[name]
        whole = Run(name, 0, range(spec.shape[0]))
        if module in ("query_norm", "key_norm"):
            return Shard(spec.shape, tuple(self._head(name, 0, 0)))
        if spec.split_axis is None:
            return Shard(spec.shape, (whole,))
        if spec.split_axis == 1:
            width = spec.shape[1] // self.tp
            return Shard((spec.shape[0], width), (whole,), tp_rank * width)
        return self._rows(self.padded_vocab_size, spec, iter([whole]), tp_rank)

    def _rows(self, total: int, like: TensorSpec, runs: Iterator[Run], tp_rank: int) -> Shard:
        window = _span(tp_rank * (total // self.tp), total // self.tp)
        cropped = (run.crop(window) for run in runs)
        return Shard((len(window), *like.shape[1:]), tuple(run for run in cropped if run.rows))

    def _qkv(self, kind: str) -> Iterator[Run]:
        """Yield the runs of all ranks' shards, joined."""
        a, dim = self.architecture, self.architecture.head_dim
        query, key, value = names = [f"{name}.{kind}" for name in ("query", "key", "value")]
        if self.version < 1:  # Each shard is [3, heads, dim].
            size = a.num_heads * dim // self.tp
            for rank in range(self.tp):
                yield from (Run(name, rank * size, _span((3 * rank + i) * size, size)) for i, name in enumerate(names))
            return
        if self.version < 2:  # [heads, dim, 3]
            yield from (Run(name, 0, range(i, 3 * a.num_heads * dim, 3)) for i, name in enumerate(names))
            return
        heads = a.num_heads // a.num_kv_heads
        for group in range(a.num_kv_heads):
            row = group * (heads + 2) * dim
            if self.interleaved:
                for head in range(heads):
                    yield from self._head(query, (group * heads + head) * dim, row + head * dim)
            else:
                yield Run(query, group * heads * dim, _span(row, heads * dim))
            yield from self._head(key, group * dim, row + heads * dim)
            yield Run(value, group * dim, _span(row + (heads + 1) * dim, dim))

    def _head(self, name: str, start: int, row: int) -> Iterator[Run]:
        """Yield the runs of one query or key head."""
        dim, turned = self.architecture.head_dim, self.architecture.rotary_dim if self.interleaved else 0
        if turned:
            yield Run(name, start, range(row, row + turned, 2))
            yield Run(name, start + turned // 2, range(row + 1, row + turned, 2))
        if turned < dim:
            yield Run(name, start + turned, range(row + turned, row + dim))


def _span(start: int, length: int) -> range:
    return range(start, start + length)
