"""Starting values, as pieces that are drawn on demand: a function of the seed, a tensor's name and a block of rows."""

import dataclasses
import functools
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from anyshard.checkpoint.hosted.initial import class_pieces
from anyshard.checkpoint.stored import CARRIED, Checkpoint, Piece
from anyshard.checkpoint.users_layers import constructed_piece
from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import STATE_KINDS
from anyshard.errors import DamagedCheckpointError
from anyshard.layout.boxes import Box
from anyshard.layout.specs import TensorSpec, state_name, weight_name
from anyshard.model.tensors import IDS, model_tensors, names_in_depths

T = TypeVar("T")
_BLOCK_ROWS = 128
_FEWEST_VALUES_FOR_THREADS = 1 << 20
_FROM_UNIFORM: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "taps": lambda u: (2 * u - 1) / math.sqrt(u.shape[-1]),
    # As in Mamba-2: rates from 1 to 16 and steps from 0.001 to 0.1, so that heads remember 1 to 1,000 tokens.
    "log_rate": lambda u: np.log(1 + 15 * u),
    "step_bias": lambda u: np.log(np.expm1(0.001 * 100**u)),
}
"""The values of a gated-delta layer, which no flag scales, from draws between 0 and 1."""


@dataclasses.dataclass(frozen=True)
class Initializer:
    seed: int
    std: float = 0.02
    xavier: bool = False

    def new_model(self, architecture: Architecture) -> Checkpoint:
        pieces = {name: [self._piece(architecture, spec)] for name, spec in model_tensors(architecture).items()}
        if architecture.hosted:
            pieces |= class_pieces(architecture, self.seed)
        return Checkpoint("new", Path("the new model"), architecture, pieces)

    def extend(self, stored: Checkpoint, architecture: Architecture) -> Checkpoint:
        """Return `stored` as a checkpoint of `architecture`, which may add heads, adapters and vocabulary rows."""
        before, after = model_tensors(stored.transformer), model_tensors(architecture)
        kept = {
            name
            for name, spec in after.items()
            if name in before and (spec.shape == before[name].shape or spec.dims[0].name == IDS)
        }
        pieces = {name: list(held) for name, held in stored.pieces.items() if weight_name(name) in kept}
        for name, spec in after.items():
            if name not in kept:
                pieces[name] = [self._piece(architecture, spec)]
            elif name not in pieces or stored.shape(name) != before[name].shape:
                found = f"has the shape {list(stored.shape(name))}" if name in pieces else "is missing"
                raise DamagedCheckpointError(
                    f"{stored.path}: {name} {found}; the model needs {list(before[name].shape)}."
                )
        for name in pieces:
            spec = after[weight_name(name)]
            if spec.name in kept and spec.shape != before[spec.name].shape:
                added = Box.whole(spec.shape).narrow(0, range(before[spec.name].shape[0], spec.shape[0]))
                copy_to = self._added_rows(stored, spec) if name == spec.name else lambda _, out: out.zero_()
                pieces[name].append(Piece(name, added, stored.dtype(name), copy_to))
        pieces |= _zero_state(stored, [spec for name, spec in after.items() if name not in kept])
        return dataclasses.replace(stored, architecture=architecture, pieces=pieces | stored.carried)

    def with_whole_depths(self, stored: Checkpoint) -> Checkpoint:
        """Add what prediction depths lack after a run that only kept them: optimizer state, and adapters."""
        a = stored.transformer
        if not a.prediction_depths:
            return stored
        specs, stepped = model_tensors(a), {weight_name(name) for name in stored.pieces if name != weight_name(name)}
        new = [specs[name] for name in names_in_depths(a) if specs[name].trainable and name not in stepped]
        adapters = {spec.name: [self._piece(a, spec)] for spec in new if spec.role == "adapter"}
        return dataclasses.replace(stored, pieces={**adapters, **stored.pieces, **_zero_state(stored, new)})

    def _piece(self, architecture: Architecture, spec: TensorSpec) -> Piece:
        if spec.init == "module":
            return constructed_piece(architecture, spec, self.seed)
        std, uniform = self.std, spec.init == "adapter" or (self.xavier and spec.init in ("projection", "residual"))
        if spec.init == "adapter":
            std = (3 * spec.shape[-1]) ** -0.5
        elif uniform:
            std = math.sqrt(2 / sum(spec.shape[-2:]))
        elif spec.init in _FROM_UNIFORM:
            std = 1.0
        elif spec.init == "residual":
            std /= math.sqrt(2 * architecture.num_layers)
        return Piece(spec.name, Box.whole(spec.shape), torch.float32, functools.partial(self._draw, spec, std, uniform))

    def _draw(self, spec: TensorSpec, std: float, uniform: bool, box: Box, out: Tensor) -> None:
        if spec.init in ("zeros", "ones") or not box.numel:
            out.fill_(spec.init == "ones")
            return

        step = 1 if spec.per_expert else _BLOCK_ROWS

        def draw(block: int) -> tuple[Box, np.ndarray]:
            drawn = Box.whole(spec.shape).narrow(0, range(block * step, (block + 1) * step))
            generator = np.random.default_rng([self.seed, zlib.crc32(spec.name.encode()), block])
            if spec.init in _FROM_UNIFORM:
                values = _FROM_UNIFORM[spec.init](generator.random(drawn.size)).astype(np.float32)
            elif uniform:
                values = (generator.random(drawn.size, dtype=np.float32) - 0.5) * math.sqrt(12)
            else:
                values = generator.standard_normal(drawn.size, dtype=np.float32)
            part = drawn.intersect(box)
            assert part is not None
            return part, values[part.within(drawn)] * std

        rows = box.along(0)
        blocks = range(rows.start // step, (rows.stop - 1) // step + 1)
        threads = torch.get_num_threads() if box.numel >= _FEWEST_VALUES_FOR_THREADS else 1
        for part, values in _in_threads(draw, blocks, threads):
            out[part.within(box)].copy_(torch.from_numpy(values))

    def _added_rows(self, stored: Checkpoint, spec: TensorSpec) -> Callable[[Box, Tensor], None]:
        """New tokens start near the mean of the old, where they take almost no probability from them."""

        @functools.cache
        def mean() -> Tensor:
            old = Box.whole(stored.shape(spec.name))
            blocks = (old.narrow(0, old.along(0)[start : start + 4096]) for start in range(0, old.size[0], 4096))
            sums = [stored.read(spec.name, block, torch.float64).numpy().sum(axis=0) for block in blocks]
            return torch.tensor(np.sum(sums, axis=0) / old.size[0]).float().expand(spec.shape)

        def copy_to(box: Box, out: Tensor) -> None:
            noise = torch.empty(box.size)
            self._draw(spec, self.std / 10, False, box, noise)
            out.copy_(noise + mean()[box.within(Box.whole(spec.shape))])

        return copy_to


def _zero_state(stored: Checkpoint, specs: list[TensorSpec]) -> dict[str, list[Piece]]:
    """Return the optimizer state of tensors that have taken no step, if `stored` has that of others."""
    states = [name for name in stored.pieces if name != weight_name(name) and not name.startswith(CARRIED)]
    kinds = {name.partition("/")[0] for name in states}
    if kinds and stored.progress and stored.progress.optimizer:
        # Under Muon, a new tensor may need a kind of state that no stored one has.
        kinds.update(STATE_KINDS.get(stored.progress.optimizer, ()))
    shapes = {state_name(kind, spec.name): spec.shape for kind in kinds for spec in specs}
    return {
        name: [Piece(name, Box.whole(shape), torch.float32, lambda _, out: out.zero_())]
        for name, shape in shapes.items()
    }


def _in_threads(draw: Callable[[int], T], blocks: range, threads: int) -> Iterator[T]:
    """Yield the blocks in order, with few of them in memory at a time. NumPy draws without holding Python's lock."""
    if threads == 1:
        yield from map(draw, blocks)
        return
    with ThreadPoolExecutor(threads, "anyshard-draw") as pool:
        ahead = deque[Future[T]]()
        for block in blocks:
            ahead.append(pool.submit(draw, block))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)
