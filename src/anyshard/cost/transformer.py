"""The transformer as a chain of sections, estimated from its architecture."""

from collections.abc import Sequence
from dataclasses import dataclass

from anyshard.config.architecture import Architecture
from anyshard.config.train import TrainConfig
from anyshard.cost.flops import head_flops, seen_positions
from anyshard.cost.machine import Speeds
from anyshard.cost.sections import Chain, Pass, Section
from anyshard.kernels.logit_blocks import CACHED, IN_PLACE
from anyshard.layout.tensors import (
    STATE_KINDS,
    TensorSpec,
    Unit,
    input_tensors,
    layer_tensors,
    output_tensors,
    tensor_box,
    unit_span,
)

_ATTENTION_EFFICIENCY = 0.5
"""Attention's rate of arithmetic, as a share of a large matrix product's."""


@dataclass(frozen=True)
class Workload:
    """What decides time and memory, besides the machine and the layout."""

    architecture: Architecture
    seq_length: int
    dtype: str = "float32"
    optimizer: str = "adam"
    deterministic: bool = False
    fp8: bool = False

    @classmethod
    def of(cls, config: TrainConfig, architecture: Architecture, seq_length: int) -> "Workload":
        dtype, deterministic = config.precision.dtype_name, config.parallel.deterministic_mode
        return cls(architecture, seq_length, dtype, config.optimizer.name, deterministic, config.precision.uses_fp8)

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def largest_tp(self) -> int:
        return min(self.architecture.num_heads, self.architecture.ffn_hidden_size, self.architecture.vocab_size)

    def window(self, layer: int) -> int | None:
        """Return a layer's sliding window, if a sequence is long enough to meet it."""
        window = self.architecture.window(layer)
        return window if window and window < self.seq_length else None


def block_name(window: int | None) -> str:
    return "windowed block" if window else "block"


def estimate_chain(
    workload: Workload, speeds: Speeds, on_cpu: bool, tp: int, sequence_parallel: bool, sizes: Sequence[int]
) -> Chain:
    """Return the costs on the fullest of `tp` ranks, at the given micro-batch sizes."""
    a, estimator = workload.architecture, _Estimator(workload, speeds, on_cpu, tp, sequence_parallel and tp > 1)
    windows = [workload.window(layer) for layer in range(a.num_layers)]
    blocks = {window: estimator.block(window, sizes) for window in set(windows)}
    optimizer_bytes = 4 * (len(STATE_KINDS[workload.optimizer]) + (workload.element_bytes < 4))
    passes = 6 if workload.optimizer == "lamb" else 1
    return Chain(
        layers=tuple(blocks[window] for window in windows),
        first=estimator.embedding(sizes),
        last=estimator.head(sizes),
        tied=estimator.width("vocab") * a.hidden_size * a.ties_head,
        tp=tp,
        sequence_parallel=estimator.sequence_parallel,
        weight_bytes=workload.element_bytes,
        optimizer_bytes=optimizer_bytes,
        # A matrix and its transpose. A CPU emulates FP8 in float32.
        copy_bytes=(8 if on_cpu else 2) if workload.fp8 else 0,
        update_seconds=passes * (4 + 2 * (optimizer_bytes + workload.element_bytes)) / speeds.memory_bandwidth,
        norm_seconds=4 / speeds.memory_bandwidth,
    )


@dataclass(frozen=True)
class _Estimator:
    """Time is arithmetic, plus bytes moved, plus the starting of operations. Sizes follow what the model saves."""

    workload: Workload
    speeds: Speeds
    on_cpu: bool
    tp: int
    sequence_parallel: bool

    def width(self, unit: Unit) -> int:
        ranks = range(self.tp) if unit == "kv_heads" else (0, self.tp - 1)
        return max(len(unit_span(self.workload.architecture, unit, self.tp, rank)) for rank in ranks)

    def embedding(self, sizes: Sequence[int]) -> Section:
        a, element = self.workload.architecture, self.workload.element_bytes

        def cost(tokens: int) -> Pass:
            whole, own = tokens * a.hidden_size * element, self._own_bytes(tokens)
            forward = self._seconds(0, (6 + 10 * bool(a.embedding_dropout)) * whole, 12)
            kept = own * (1 + a.embedding_norm + bool(a.embedding_dropout) / element)
            return Pass(forward, forward, forward, kept=kept, working=3 * whole, output=own, summed=whole)

        return self._section("embedding", input_tensors(a), [cost(n) for n in self._tokens(sizes)], sizes, (1, 0))

    def block(self, window: int | None, sizes: Sequence[int]) -> Section:
        a = self.workload.architecture
        specs = layer_tensors(a, 0)
        sums = (2, 1 if a.block == "parallel_shared_norm" else 2)
        return self._section(
            block_name(window), specs, [self._block(window, n) for n in self._tokens(sizes)], sizes, sums
        )

    def head(self, sizes: Sequence[int]) -> Section:
        a, element = self.workload.architecture, self.workload.element_bytes
        rows, products = self.width("vocab") * a.lm_head, 2 if a.lora else 3

        def cost(tokens: int) -> Pass:
            whole = tokens * a.hidden_size * element
            chunks = len((CACHED if self.on_cpu else IN_PLACE).chunks(tokens, rows, element))
            # A CPU works on float32 logits in many passes. A GPU reads them twice and writes them once, as they are.
            logit_bytes, passes = (4, 8) if self.on_cpu else (element, 3)
            moved = (
                passes * logit_bytes * tokens * rows + chunks * rows * a.hidden_size * (2 * element + 12) + 8 * whole
            )
            flops = tokens * head_flops(a) * rows / a.vocab_size
            # The cross-entropy takes its own gradient in the forward pass.
            forward = self._seconds(products * flops, moved, 40 * chunks)
            logits = logit_bytes * -(-tokens // chunks) * rows
            backward = self._seconds(0, 8 * whole, 10)
            return Pass(forward, backward, forward, kept=whole, working=logits + 3 * whole, summed=whole)

        return self._section("head", output_tensors(a), [cost(n) for n in self._tokens(sizes)], sizes, (1, 0))

    def _block(self, window: int | None, tokens: int) -> Pass:
        a, element, length = self.workload.architecture, self.workload.element_bytes, self.workload.seq_length
        queries, keys, ffn = self.width("heads"), self.width("kv_heads"), self.width("ffn")
        qkv, up = queries + 2 * keys, ffn * (1 + a.gated)
        whole, own = tokens * a.hidden_size * element, self._own_bytes(tokens)
        matrices = a.hidden_size * (qkv + queries + up + ffn)
        inputs, outputs = (tokens * element * width for width in (queries + ffn, qkv + up))
        product = self._seconds(2 * tokens * matrices, matrices * element + 4 * whole + inputs + outputs, 4)
        weights = 0.0 if a.lora else product + self._seconds(0, 8 * matrices, 4)

        # On a CPU, dropout needs attention from plain products, whose scores pass through memory.
        unfused = bool(a.attention_dropout) and self.on_cpu
        heads, seen = queries // a.head_dim, seen_positions(a.causal, window, length)
        scores = tokens * heads * seen * element * unfused
        attention = self._seconds(4 * tokens * seen * queries / _ATTENTION_EFFICIENCY, 4 * scores, 8)
        rest = self._seconds(0, (6 + 8 * bool(a.hidden_dropout)) * own + inputs + outputs, 24)

        # Frozen matrices do not need their inputs again, but the adapters on them do.
        kept = 2 * whole + 2 * own + inputs + outputs
        kept += tokens * element * ((queries + keys) * a.qk_norm + ffn * (a.gated and a.activation != "silu"))
        return Pass(
            forward=product + attention + rest,
            backward=product + weights + 2.5 * attention + 1.5 * rest,
            recompute=product + attention + rest,
            weights=weights,
            selective=attention,
            kept=kept,
            working=2 * whole + tokens * element * (up + ffn),
            deferred=0.0 if a.lora else 4 * whole + inputs + outputs,
            output=own,
            summed=whole,
        )

    def _section(
        self, name: str, specs: list[TensorSpec], passes: list[Pass], sizes: Sequence[int], sums: tuple[int, int]
    ) -> Section:
        a = self.workload.architecture
        elements = [
            max(tensor_box(a, spec, self.tp, rank).numel for rank in (0, self.tp // 2, self.tp - 1)) for spec in specs
        ]
        trainable = [count for count, spec in zip(elements, specs) if spec.trainable]
        sums = sums if self.tp > 1 else (0, 0)
        return Section(name, sum(elements), sum(trainable), dict(zip(sizes, passes)), max(trainable, default=0), sums)

    def _tokens(self, sizes: Sequence[int]) -> list[int]:
        return [size * self.workload.seq_length for size in sizes]

    def _own_bytes(self, tokens: int) -> int:
        """The hidden state as a rank holds it between tensor-parallel regions."""
        own = -(-tokens // self.tp) if self.sequence_parallel else tokens
        return own * self.workload.architecture.hidden_size * self.workload.element_bytes

    def _seconds(self, flops: float, moved: float, calls: int) -> float:
        speeds = self.speeds
        work, starting = flops / speeds.flops + moved / speeds.memory_bandwidth, calls * speeds.call_seconds
        # A GPU works while the host starts the next operation.
        return work + starting if self.on_cpu else max(work, starting)
