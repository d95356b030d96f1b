"""Compile every Triton kernel for NVIDIA cards, with no card: python -m drills.compile_kernels [--all] 80 90 100.

Steps of several models run on `meta` tensors, so the kernels get the very arguments that a run gives them. Compiling
finds the type errors that the interpreter forgives, and tiles that need more shared memory than a card has.
"""

import argparse
import dataclasses
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from anyshard.config.architecture import Architecture, Lora, pattern_of
from anyshard.config.layers import Delta, Experts, Latent
from anyshard.config.parallel import ParallelConfig
from anyshard.data.microbatch import VISIBLE_UNTIL
from anyshard.kernels.decoding_trials import DECODING_TRIALS
from anyshard.kernels.demands import Demands
from anyshard.kernels.divergence import Shaping
from anyshard.kernels.reference import ACTIVATIONS
from anyshard.kernels.sequences import Sequences
from anyshard.kernels.trials import Inputs
from anyshard.kernels.triton.delta import delta_rule
from anyshard.kernels.triton.divergence import Divergence
from anyshard.kernels.triton.drawing import draw
from anyshard.kernels.triton.paged_attention import paged_attention
from anyshard.kernels.triton.softmax import Softmax
from benchmarks.meta_step import meta_batch, meta_engine, step, training

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The most shared memory that one program can have, by compute capability."""
_NO_BIASES = {"qkv_bias": False, "attention_output_bias": False, "mlp_bias": False}
_QWEN = Architecture(
    1, 4096, 12288, 32, 8, 128, 151936, 512, norm="rmsnorm", activation="silu", gated=True, positions="rope",
    qk_norm=True, final_norm=False, **_NO_BIASES,
)  # fmt: skip
_GPT2 = Architecture(1, 768, 3072, 12, 12, 64, 50257, 512, attention_dropout=0.1, hidden_dropout=0.1, positions="alibi")
_AWKWARD = Architecture(
    1, 50, 37, 6, 2, 13, 131, 512, activation="gelu", positions="rope", rotary_fraction=0.5, qk_norm=True
)
_DEEPSEEK = dataclasses.replace(
    _QWEN, num_kv_heads=32, head_dim=192, qk_norm=False, latent=Latent(0, 512, 64, 128, norm_eps=None),
    block_pattern=pattern_of(["latent"], ["mlp"]),
)  # fmt: skip
# Only the first of its two projections is wide enough for FP8.
_MIXTURE = dataclasses.replace(
    _QWEN, experts=Experts(16, 8, 768), block_pattern=pattern_of(["attention"], ["experts"]), mlp_bias=True
)
_HYBRID = dataclasses.replace(_QWEN, delta=Delta(16, 32, 128, 128), block_pattern=pattern_of(["delta"], ["mlp"]))


class Run(NamedTuple):
    architecture: Architecture
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False
    trees: bool = False
    kernels: Literal["auto", "triton"] = "triton"
    """With "auto", attention goes to a library where it can, which saves compiling it."""


def runs(everything: bool, delta: bool = False) -> Iterator[Run]:
    if delta:
        yield Run(_HYBRID, kernels="auto")
        if everything:
            yield Run(_HYBRID, torch.float32, kernels="auto")
            yield Run(dataclasses.replace(_HYBRID, delta=Delta(3, 3, 12, 96, 2)), torch.float16, kernels="auto")
        return
    yield Run(_QWEN, fp8=True)
    yield Run(dataclasses.replace(_GPT2, sinks="learned", score_cap=50.0), torch.float16)
    yield Run(_DEEPSEEK, kernels="auto")
    yield Run(_MIXTURE, fp8=True)
    yield Run(dataclasses.replace(_QWEN, lora=Lora(8, 16, base_bits=4)), kernels="auto")
    if everything:
        yield Run(dataclasses.replace(_MIXTURE, experts=Experts(512, 2, 1030), hidden_size=7168), torch.float16)
        yield Run(dataclasses.replace(_MIXTURE, experts=Experts(5, 1, 1030), hidden_size=1027), fp8=True)
        yield from (Run(dataclasses.replace(_MIXTURE, lora=Lora(8, 16, base_bits=bits))) for bits in (None, 4, 8))
        yield Run(dataclasses.replace(_MIXTURE, experts=Experts(3, 2, 37)), torch.float32)
        yield Run(_AWKWARD, torch.float32, fp8=True, trees=True)
        yield Run(dataclasses.replace(_GPT2, positions="learned", causal=False), torch.float32)
        yield Run(dataclasses.replace(_QWEN, qk_norm=False, lora=Lora(8, 16, 0.1), head_dim=64), trees=True)
        yield Run(dataclasses.replace(_QWEN, head_dim=256, num_heads=16, attention_dropout=0.1))
        yield Run(dataclasses.replace(_QWEN, head_dim=80, hidden_size=14336, attention_dropout=0.1))
        yield Run(dataclasses.replace(_QWEN, head_dim=256, num_heads=16, score_cap=50.0, score_scale=0.0625))
        yield Run(dataclasses.replace(_DEEPSEEK, latent=Latent(1536, 512, 64, 128, interleaved=False)), trees=True)
        yield Run(_QWEN, torch.float32)
        yield Run(dataclasses.replace(_QWEN, activation="quick_gelu", activation_clamp=7, glu_offset=1, logit_cap=30))
        yield from (Run(dataclasses.replace(_GPT2, activation=name, gated=True), torch.float16) for name in ACTIVATIONS)


@dataclasses.dataclass(frozen=True)
class _AbsentCard:
    """Triton's driver, as far as compiling needs one."""

    capability: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> None:
        return None


def compile_for(capability: int, everything: bool, delta: bool = False, decoding: bool = False) -> list[dict[str, Any]]:
    """Return a record for each kernel that was built."""
    triton.runtime.driver.set_active(_AbsentCard(capability))
    built, launch = dict[str, Any](), JITFunction.run

    def build(kernel: JITFunction, *arguments: Any, **options: Any) -> None:
        compiled = launch(kernel, *arguments, **options | {"warmup": True})
        built[compiled.hash] = compiled

    with mock.patch.object(JITFunction, "run", build):
        if decoding:
            _decode(everything)
        for run in () if decoding else runs(everything, delta):
            demands = training(run.architecture, run.dtype, 512, run.fp8, trees=run.trees)
            engine = meta_engine(demands, ParallelConfig(kernels=run.kernels), divmod(capability, 10))
            extras = {VISIBLE_UNTIL: np.ones(509, dtype=int)} if run.trees else {}
            step(engine, [meta_batch(2, [200, 309], **extras)])
            if run.architecture.delta:
                _generate(run.architecture.delta, run.dtype)
        if not (delta or decoding):
            _other_losses()
    return [_describe(compiled, capability) for compiled in built.values()]


def _other_losses() -> None:
    """Launch what a plain cross-entropy does not: the entropy, its gradient, and each divergence."""
    logits, values = torch.empty(64, 151936, dtype=torch.bfloat16, device="meta"), torch.empty(64, device="meta")
    softmax = Softmax(logits, values.long(), 0, 1.0)
    softmax.gradient(values, values, softmax.entropy(), values)
    for beta, cap in ((0.0, None), (0.3, 30.0), (1.0, None)):
        divergence = Divergence(logits, logits, (Shaping(2.0, cap), Shaping(2.0, cap)), beta)
        divergence.gradient(divergence.terms(divergence.log_sums)[1], values)


def _generate(shape: Delta, dtype: torch.dtype) -> None:
    """Launch the delta rule as a generator does: on a prompt, and on one token."""
    device = torch.device("meta")
    for tokens in (100, 1):
        qkv, states = torch.empty(tokens, sum(shape.widths), dtype=dtype, device=device), (1, *shape.state)
        gates = torch.empty(tokens, shape.value_heads, device=device)
        delta_rule(qkv, gates, gates, Sequences([tokens], device), shape, torch.empty(states, device=device))


def _decode(everything: bool) -> None:
    """Launch paged attention and sampling as a generator does: on prompts, on a few rows, and on many."""
    replace, device = dataclasses.replace, torch.device("meta")
    models = [Run(_QWEN), Run(_DEEPSEEK), Run(replace(_GPT2, sinks="learned", score_cap=50.0), torch.float16)]
    if everything:
        models += [Run(model, torch.float32) for model in (_QWEN, _DEEPSEEK, _AWKWARD)]
        models += [Run(replace(_QWEN, head_dim=dim)) for dim in (64, 80, 256)]
        models.append(Run(replace(_QWEN, num_heads=71, num_kv_heads=1, head_dim=64)))
    for run in models:
        inputs = Inputs(Demands(run.architecture, run.dtype), device, twin=False)
        DECODING_TRIALS["paged_attention"](paged_attention, inputs)
        with mock.patch("anyshard.kernels.triton.paged_attention._PROGRAMS_WANTED", 1):
            DECODING_TRIALS["paged_attention"](paged_attention, inputs)
        DECODING_TRIALS["draw"](draw, inputs)
    draw(torch.empty(2, 128256, device=device), torch.empty(2, dtype=torch.int32, device=device), 1.0, 0, 1.0)


def _describe(compiled: Any, capability: int) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    shared = compiled.metadata.shared
    return {
        "kernel": compiled.name,
        "card": capability,
        "registers": registers,
        "spilled_bytes": spilled,
        "shared_bytes": shared,
        "vector_loads": bool(re.search(r"ld\.global\S*\.v[48]|cp\.async", compiled.asm["ptx"])),
        "fits": shared <= SHARED_KIB[capability] * 1024,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="+", type=int, choices=SHARED_KIB, help="Compute capabilities.")
    parser.add_argument("--all", action="store_true", help="Also float32, trees, LoRA, more widths and activations.")
    parser.add_argument("--delta", action="store_true", help="Those of gated-delta layers, in place of the others.")
    parser.add_argument("--decoding", action="store_true", help="Those of generation, in place of the others.")
    options, fits = parser.parse_args(), True
    for card in options.cards:
        for record in compile_for(card, options.all, options.delta, options.decoding):
            print(json.dumps(record), flush=True)
            fits &= record["fits"]
    return not fits


if __name__ == "__main__":
    raise SystemExit(main())
