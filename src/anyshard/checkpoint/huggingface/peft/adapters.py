"""From PEFT's adapters, one for each module of transformers, to those of the logical projections."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from anyshard.checkpoint.huggingface.peft.config import ADAPTER_CONFIG, PeftConfig
from anyshard.checkpoint.huggingface.peft.contents import Pair, computed, values_of
from anyshard.checkpoint.huggingface.peft.names import EMBEDDING, HEAD, ExpertMatrices, Matrix, Names
from anyshard.checkpoint.stored import Piece
from anyshard.config.lora import Adapter
from anyshard.errors import InputError
from anyshard.layout.boxes import Box


@dataclass
class Translation:
    config: PeftConfig
    names: Names
    adapters: list[Adapter] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    to_merge: dict[str, tuple[Pair, float]] = field(default_factory=dict)
    """With its scale, the adapter of each logical module that cannot have one: a table, a head or a router."""

    def add(self, pairs: Sequence[Pair]) -> None:
        names, singles = self.names, defaultdict[str, list[Pair]](list)
        by_owner = defaultdict[str, list[str]](list)
        for parameter in names.experts:
            by_owner[parameter.rpartition(".")[0]].append(parameter)
        tables = {names.outer[table]: table for table in (EMBEDDING, HEAD)}
        for pair in pairs:
            if pair.module in tables:
                # Under ensure_weight_tying, PEFT gives the head an adapter that no target names.
                self.to_merge[tables[pair.module]] = pair, self._scale(*self._checked(pair, pair.down.shape[0], True))
            elif pair.module in names.matrices:
                self._add_matrix(pair, names.matrices[pair.module])
            elif pair.module in names.single_experts:
                singles[names.single_experts[pair.module][0]].append(pair)
            elif pair.module in by_owner:
                self._add_experts(pair, by_owner[pair.module])
            else:
                raise InputError(
                    f"{pair.down.file} has an adapter on {pair.written}, which is no linear layer of the base model; "
                    "check that the base is the right one."
                )
        for parameter, own in singles.items():
            self._add_single_experts(own, names.experts[parameter])

    def _add_matrix(self, pair: Pair, matrix: Matrix) -> None:
        rank, first = pair.down.shape[0], matrix.parts[0].module
        if first in self.names.adaptable or not pair.of_table:
            check_shapes(pair, (rank, matrix.inputs), (matrix.outputs, rank))
        _, alpha = self._checked(pair, rank)
        if first not in self.names.adaptable:
            self.to_merge[first] = pair, self._scale(rank, alpha)
            return
        for module in dict.fromkeys(part.module for part in matrix.parts):
            # Attention multiplies by its gate apart from the rest, so that gets a copy of A.
            apart = module == first or module.split(".")[2:] == ["attention_gate"]
            adapter = self._adapter(module, rank, alpha, None if apart else first)
            if apart:
                self.pieces.append(Piece(adapter.down, Box.whole(pair.down.shape), pair.down.dtype, pair.down.copy_to))
        for module, rows, start in matrix.parts:
            box, own = Box((rows.start, 0), (len(rows), rank)), Box((start, 0), (len(rows), rank))
            self.pieces.append(computed(f"{module}.lora_b", box, partial(pair.up.read, own)))

    def _add_experts(self, pair: Pair, parameters: Sequence[str]) -> None:
        """PEFT has one pair for all experts: A is [experts x rank, in], and B is [out, rank x experts]."""
        widths = pair.up.shape[0], pair.down.shape[1]
        fitting = [name for name in parameters if ((e := self.names.experts[name]).width, e.inputs) == widths]
        written = {name: f"{pair.written}.{name.rpartition('.')[2]}" for name in parameters}
        parameter = next((name for name in fitting if self.config.aims_at_parameter(written[name])), None)
        parameter = parameter or (fitting or parameters)[0]
        experts = self.names.experts[parameter]
        count, rank = experts.number, max(1, pair.down.shape[0] // experts.number)
        check_shapes(pair, (count * rank, experts.inputs), (experts.width, count * rank))
        adapter = self._adapter(experts.module, *self._checked(pair, rank, parameter=written[parameter]))

        def up() -> Tensor:
            values = values_of(pair.up).unflatten(1, (rank, count)).permute(2, 0, 1)
            return values.unflatten(1, (-1, 2)).transpose(1, 2) if experts.interleaved else values

        self.pieces.append(
            computed(adapter.down, Box.whole((count, rank, experts.inputs)), partial(values_of, pair.down))
        )
        self.pieces.append(computed(adapter.up, Box.whole((count, *experts.outputs, rank)), up))

    def _add_single_experts(self, pairs: Sequence[Pair], experts: ExpertMatrices) -> None:
        """An expert's gate and up projection have one adapter here, of both their ranks."""
        by_place, most = {}, max(pair.down.shape[0] for pair in pairs)
        for pair in pairs:
            rank = pair.down.shape[0]
            check_shapes(pair, (rank, experts.inputs), (experts.outputs[-1], rank))
            by_place[self.names.single_experts[pair.module][1:]] = pair, self._scale(*self._checked(pair, rank))
        halves = sorted({half for _, half in by_place})
        rank, scale = most * len(halves), max(scale for _, scale in by_place.values())
        adapter = self._adapter(experts.module, rank, scale / self._scale(rank, 1))

        def matrices(expert: int) -> tuple[Tensor, Tensor]:
            down, up = torch.zeros(rank, experts.inputs), torch.zeros(experts.width, rank)
            for place, half in enumerate(halves):
                if (expert, half) in by_place:
                    pair, own_scale = by_place[expert, half]
                    columns, width = slice(place * most, place * most + pair.down.shape[0]), experts.outputs[-1]
                    down[columns] = values_of(pair.down)
                    up[half * width : (half + 1) * width, columns] = values_of(pair.up) * (own_scale / (scale or 1))
            return down, up

        def half_of(expert: int, which: int) -> Tensor:
            return matrices(expert)[which]

        for which, (name, shape) in enumerate(
            ((adapter.down, (rank, experts.inputs)), (adapter.up, (*experts.outputs, rank)))
        ):
            for expert in range(experts.number):
                box = Box.whole((1, *shape)).narrow(0, range(expert, expert + 1))
                self.pieces.append(computed(name, box, partial(half_of, expert, which)))

    def _adapter(self, module: str, rank: int, alpha: float, down_of: str | None = None) -> Adapter:
        self.adapters.append(Adapter(module, rank, None if alpha == self.config.lora_alpha else alpha, down_of))
        return self.adapters[-1]

    def _scale(self, rank: int, alpha: float) -> float:
        return alpha / (math.sqrt(rank) if self.config.use_rslora else rank)

    def _checked(self, pair: Pair, rank: int, table: bool = False, parameter: str | None = None) -> tuple[int, float]:
        """Return an adapter's rank and alpha. PEFT would drop one that its config does not call for."""
        config, name = self.config, parameter or f"{pair.written}.weight"
        if not (parameter or config.aims_at_parameter(name)):
            name = pair.written
            if not (config.aims_at_module(name) or (table and config.ensure_weight_tying)):
                raise InputError(
                    f"{pair.down.file} has an adapter on {name}, which the targets in its {ADAPTER_CONFIG} leave out; "
                    "restore the config that it was saved with."
                )
        stated, alpha = config.rank_and_alpha(name)
        if stated != rank:
            raise InputError(
                f"{pair.down.file}: the adapter on {name} has rank {rank}, but its {ADAPTER_CONFIG} says {stated}; "
                "restore the config that it was saved with."
            )
        return rank, alpha


def check_shapes(pair: Pair, down: tuple[int, int], up: tuple[int, int]) -> None:
    if (pair.down.shape, pair.up.shape) != (down, up):
        raise InputError(
            f"{pair.down.file}: the adapter on {pair.written} is {list(pair.up.shape)} x {list(pair.down.shape)}, but "
            f"the base model calls for {list(up)} x {list(down)}; check that the base is the right one."
        )
