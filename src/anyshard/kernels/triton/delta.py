"""Launching the gated delta rule. The backward pass works out the chunks' states again."""

from typing import Any

import torch
from torch import Tensor

from anyshard.config.layers import Delta
from anyshard.kernels.sequences import CHUNK, Sequences
from anyshard.kernels.triton import delta_kernels as kernels
from anyshard.kernels.triton.tiles import power_of_two

_NARROWEST = 16
"""The least side of a product."""
_SCAN_BAND = 32
"""Columns of a state for one program. One long row has only its heads times these bands to fill a card with."""
_BAND = 64


class _Launcher:
    def __init__(self, qkv: Tensor, writes: Tensor, sequences: Sequences, shape: Delta) -> None:
        self._qkv, self._writes, self._sequences, self._shape = qkv, writes, sequences, shape
        self._keys, self._values = (max(power_of_two(dim), _NARROWEST) for dim in (shape.key_dim, shape.value_dim))
        self._sizes = (shape.value_heads, shape.group, shape.key_dim, shape.value_dim, self._keys)
        # Float32 tiles take twice the shared memory, and each of their products is three.
        wide = qkv.dtype == torch.float32 or self._keys > 128
        self._band, self._stages = min(self._values, _BAND // 2 if wide else _BAND), 1 if wide else 2
        self._scan_band = min(self._values, _SCAN_BAND)
        self._scans = (len(sequences), shape.value_heads, self._values // self._scan_band)

    @property
    def _chunks(self) -> tuple[int, int]:
        return len(self._sequences.chunks), self._shape.value_heads

    def step(self, log_decays: Tensor, carried: Tensor) -> Tensor:
        out = self._new_output()
        kernels.delta_step[self._scans](
            self._qkv, log_decays, self._writes, carried, out, *self._sizes, self._scan_band
        )  # fmt: skip
        return out

    def forward(self, log_decays: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the result, and the sums and inverses that the backward pass needs."""
        qkv, chunks, out = self._qkv, self._sequences.chunks, self._new_output()
        sums, inverses = log_decays.new_empty(*self._chunks, CHUNK), qkv.new_empty(*self._chunks, CHUNK, CHUNK)
        kernels.delta_inverses[self._chunks](qkv, log_decays, self._writes, chunks, sums, inverses, *self._sizes)
        states, updates = self._scan(sums, inverses, carried)
        kernels.delta_outputs[self._chunks](
            qkv, chunks, sums, states, updates, out, *self._sizes, self._values, self._band, num_stages=self._stages
        )
        return out, sums, inverses

    def backward(self, sums: Tensor, inverses: Tensor, of_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv, writes, chunks, shape = self._qkv, self._writes, self._sequences.chunks, self._shape
        states, updates = self._scan(sums, inverses, None)
        of_states, of_updates, of_errors = (torch.empty_like(x) for x in (states, updates, updates))
        sizes, stages = (*self._sizes, self._values), self._stages
        kernels.delta_update_gradients[self._chunks](
            qkv, chunks, sums, of_out, of_updates, *sizes, self._band, num_stages=stages
        )
        kernels.delta_scan_backward[self._scans](
            qkv, writes, chunks, self._sequences.chunk_bounds, sums, inverses, of_out, of_updates, of_errors, of_states,
            *sizes, self._scan_band, num_stages=stages,
        )  # fmt: skip
        del of_updates
        of_qkv, of_decays, of_writes = (torch.empty_like(x) for x in (qkv, writes, writes))
        of_pairs = qkv.new_empty(len(qkv), 2 * shape.key_heads, shape.group, shape.key_dim)
        kernels.delta_gradients[self._chunks](
            qkv, writes, chunks, sums, states, updates, of_out, of_errors, of_states, of_qkv, of_pairs, of_decays,
            of_writes, *sizes, self._band, min(self._keys, self._band), num_stages=stages, num_warps=8,
        )  # fmt: skip
        torch.sum(of_pairs, dim=2, out=of_qkv[:, : 2 * shape.widths[0]].unflatten(1, (-1, shape.key_dim)))
        return of_qkv, of_decays, of_writes

    def _scan(self, sums: Tensor, inverses: Tensor, carried: Tensor | None) -> tuple[Tensor, Tensor]:
        qkv, sequences = self._qkv, self._sequences
        states, updates = (qkv.new_empty(*self._chunks, rows, self._values) for rows in (self._keys, CHUNK))
        kernels.delta_scan[self._scans](
            qkv, self._writes, sequences.chunks, sequences.chunk_bounds, sums, inverses, states, updates, carried,
            *self._sizes, self._values, self._scan_band, num_stages=self._stages,
        )  # fmt: skip
        return states, updates

    def _new_output(self) -> Tensor:
        return self._qkv.new_empty(len(self._qkv), self._shape.value_heads, self._shape.value_dim)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, log_decays: Tensor, writes: Tensor, sequences: Sequences, shape: Delta) -> Any:
        out, sums, inverses = _Launcher(qkv, writes, sequences, shape).forward(log_decays, None)
        ctx.save_for_backward(qkv, writes, sums, inverses)
        ctx.sequences, ctx.shape = sequences, shape
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        qkv, writes, sums, inverses = ctx.saved_tensors
        launcher = _Launcher(qkv, writes, ctx.sequences, ctx.shape)
        return *launcher.backward(sums, inverses, gradient.contiguous()), None, None


def delta_rule(
    qkv: Tensor, log_decays: Tensor, writes: Tensor, sequences: Sequences, shape: Delta, states: Tensor | None = None
) -> Tensor:
    qkv, log_decays, writes = qkv.contiguous(), log_decays.contiguous(), writes.contiguous()
    if states is None:
        return _DeltaRule.apply(qkv, log_decays, writes, sequences, shape)
    launcher = _Launcher(qkv, writes, sequences, shape)
    return launcher.step(log_decays, states) if sequences.longest == 1 else launcher.forward(log_decays, states)[0]
