"""Which rows of which logical tensors make up a Megatron parameter on a tensor-parallel rank."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple, Self

from torch import Tensor

from anyshard.checkpoint.megatron.arguments import Args, parallel_sizes
from anyshard.checkpoint.megatron.layer_names import EXPERT_MODULES, GROUPED_MODULES
from anyshard.checkpoint.megatron.layer_roles import layer_specs
from anyshard.checkpoint.megatron.names import TIED_HEAD, Parameter
from anyshard.checkpoint.megatron.variants import expert_parallel_sizes
from anyshard.checkpoint.views import Part, View
from anyshard.config.architecture import Architecture
from anyshard.layout.boxes import Box, Shape
from anyshard.layout.specs import TensorSpec
from anyshard.model.tensors import EMBEDDING, input_tensors, output_tensors


class Run(NamedTuple):
    """Consecutive rows of a logical tensor, from `start` on, that lie at `rows` of a stored one."""

    name: str
    start: int
    rows: range
    half: tuple[int, ...] = ()
    """In an expert's first matrix, the index between the expert's and the row's."""

    def crop(self, window: range) -> "Run":
        """Keep what lies in a window of the stored rows, and count the rows from the window's start."""
        first, stop = (max(0, -((self.rows.start - edge) // self.rows.step)) for edge in (window.start, window.stop))
        kept = self.rows[first:stop]
        rows = range(kept.start - window.start, kept.stop - window.start, kept.step)
        return Run(self.name, self.start + first, rows, self.half)


@dataclass(frozen=True)
class Shard:
    """A parameter as one rank holds it. Rows in no run are padding, or belong to a parameter that is never used."""

    shape: Shape
    runs: tuple[Run, ...]
    first_column: int = 0
    prefix: str = ""
    expert: int | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_shape(self) -> Shape:
        return self.shape

    def view(self, box: Box | None = None) -> View:
        """Describe the shard, or one box of it that is stored on its own."""
        box = box or Box.whole(self.shape)
        columns = tuple(self.first_column + offset for offset in box.offset[1:])
        parts = []
        for name, start, rows, half in (run.crop(box.along(0)) for run in self.runs):
            if rows:
                lead = () if self.expert is None else (self.expert, *half)
                logical = Box((*lead, start, *columns), (*(1 for _ in lead), len(rows), *box.size[1:]))
                select = itemgetter((*(None for _ in lead), slice(rows.start, rows.stop, rows.step)))
                parts.append(Part(self.prefix + name, logical, select))
        return View(box.size, tuple(parts))


@dataclass(frozen=True)
class GroupedShard(Shard):
    """A rank's experts in the legacy grouped layout: [experts, in, out], under a shape of two dimensions."""

    is_first_matrix: bool = True

    @property
    def stored_shape(self) -> Shape:
        experts, inputs, outputs = self.shape
        return (inputs, experts * outputs) if self.is_first_matrix else (experts * inputs, outputs)

    def view(self, box: Box | None = None) -> View:
        box = box or Box.whole(self.shape)
        one = Shard(self.shape[:0:-1], self.runs, self.first_column, self.prefix, (self.expert or 0) + box.offset[0])
        transposed = Box(box.offset[:0:-1], box.size[:0:-1])

        def select(expert: int, part: Part, stored: Tensor) -> Tensor:
            return part.select(stored.reshape(box.size)[expert].T)

        parts = (
            Part(
                part.name, Box((part.box.offset[0] + i, *part.box.offset[1:]), part.box.size), partial(select, i, part)
            )
            for part in one.view(transposed).parts
            for i in range(box.size[0])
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
    ep: int = 1
    etp: int = 1
    """The ranks that share the experts out, and those that split each one."""
    whole_latents: bool = False
    """Every rank has all of latent attention's down projections, as under Transformer Engine."""
    _shards: dict[tuple[str, bool, int], Shard] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, architecture: Architecture, args: Args, dialect: str, vocab_size: int, version: float) -> Self:
        interleaved = architecture.positions == "rope" and (dialect == "epfllm" or bool(args.get("rotary_interleaved")))
        gate_first, tp = dialect not in ("epfllm", "bigscience"), parallel_sizes(args)[0]
        ep, etp = expert_parallel_sizes(args) if architecture.experts else (1, 1)
        return cls(architecture, vocab_size, tp, interleaved, gate_first, version, ep, etp)

    @property
    def whole(self) -> Self:
        """The same for tensors that are not cut at all."""
        return dataclasses.replace(self, tp=1, ep=1, etp=1)

    def experts_of(self, ep_rank: int) -> range:
        each = self.architecture.experts.count // self.ep if self.architecture.experts else 0
        return _span(ep_rank * each, each)

    def shard(self, parameter: Parameter, tp_rank: int) -> Shard:
        """The ranks that split an expert are consecutive, as the tensor-parallel ones are, so one number tells both."""
        rank = tp_rank % (self.tp if parameter.expert is None else self.etp)
        if (key := (parameter.role, parameter.layer is not None, rank)) not in self._shards:
            self._shards[key] = self._cut(*key)
        prefix = "" if parameter.layer is None else f"layers.{parameter.layer}."
        return dataclasses.replace(self._shards[key], prefix=prefix, expert=parameter.expert)

    @cached_property
    def _layer_specs(self) -> dict[str, TensorSpec]:
        return layer_specs(self.architecture)

    def _cut(self, role: str, in_layer: bool, tp_rank: int) -> Shard:
        a = self.architecture
        specs = self._layer_specs if in_layer else {spec.name: spec for spec in input_tensors(a) + output_tensors(a)}
        module, _, kind = role.partition(".")
        if module == "qkv":
            total = ((1 + a.attention_gate) * a.num_heads + 2 * a.num_kv_heads) * a.head_dim
            return self._rows(total, specs[f"query.{kind}"], self._qkv(kind), tp_rank)
        if module in ("fc1", "shared_fc1"):
            halves, prefix = ["gate", "up"] if self.gate_first else ["up", "gate"], "" if module == "fc1" else "shared."
            names = [f"{prefix}{name}.{kind}" for name in (halves if a.gated else ["up"])]
            width = specs[names[0]].shape[0] // self.tp
            runs = [Run(name, tp_rank * width, _span(i * width, width)) for i, name in enumerate(names)]
            return Shard((len(names) * width, *specs[names[0]].shape[1:]), tuple(runs))
        if module in EXPERT_MODULES + GROUPED_MODULES:
            return self._expert(module, kind, tp_rank)
        if module == "final_norm" and not (in_layer or a.final_norm):
            return Shard((a.hidden_size,), ())
        name = {TIED_HEAD: EMBEDDING, "shared_fc2.weight": "shared.down.weight"}.get(role, role)
        spec = specs[name]
        runs = self._latent_runs(module, spec, name) or [Run(name, 0, range(spec.shape[0]))]
        if module in ("query_norm", "key_norm"):
            return Shard(spec.shape, tuple(self._head(name, 0, 0)))
        # Megatron splits these, which are whole here.
        split = module == "merge" or (module in ("query_down", "key_value_down") and not self.whole_latents)
        if spec.split_axis is None and not split:
            return Shard(spec.shape, tuple(runs))
        if spec.split_axis == 1:
            width = spec.shape[1] // self.tp
            return Shard((spec.shape[0], width), tuple(runs), tp_rank * width)
        return self._rows(spec.shape[0] if in_layer else self.padded_vocab_size, spec, iter(runs), tp_rank)

    def _expert(self, module: str, kind: str, etp_rank: int) -> Shard:
        a, is_first = self.architecture, module.endswith("fc1")
        assert a.experts
        width, hidden = a.experts.width // self.etp, a.hidden_size
        if is_first:
            name = f"experts.{'gate_up' if a.gated else 'up'}.{kind}"
            runs = tuple(Run(name, etp_rank * width, _span(i * width, width), (i,)) for i in range(1 + a.gated))
            one = Shard((len(runs) * width, hidden), runs)
        else:
            one = Shard((hidden, width), (Run(f"experts.down.{kind}", 0, range(hidden)),), etp_rank * width)
        if module in GROUPED_MODULES:
            shape = len(self.experts_of(0)), *one.shape[::-1]
            return GroupedShard(shape, one.runs, one.first_column, is_first_matrix=is_first)
        return one if kind == "weight" else Shard(one.shape[:1], one.runs)

    def _latent_runs(self, module: str, spec: TensorSpec, name: str) -> list[Run]:
        """Megatron rotates neighbours. Return the runs that bring the halves of a model that does not together."""
        a, runs = self.architecture, []
        if not a.latent or a.latent.interleaved or module not in ("query", "key_value_down"):
            return []
        size, pairs = a.head_dim if module == "query" else spec.shape[0], a.latent.rotated_dim // 2
        for start in range(0, spec.shape[0], size):
            turned = start + size - 2 * pairs
            runs.append(Run(name, start, range(start, turned)))
            runs += [Run(name, turned + i * pairs, range(turned + i, start + size, 2)) for i in range(2)]
        return runs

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
            row = group * ((1 + a.attention_gate) * heads + 2) * dim
            if self.interleaved:
                for head in range(heads):
                    yield from self._head(query, (group * heads + head) * dim, row + head * dim)
            else:
                yield Run(query, group * heads * dim, _span(row, heads * dim))
            if a.attention_gate:
                row += heads * dim
                yield Run(f"attention_gate.{kind}", group * heads * dim, _span(row, heads * dim))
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
