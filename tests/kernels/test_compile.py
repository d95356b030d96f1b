"""--compile, and compiling the Triton kernels for cards that are not here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.state.param import WeightGradients
from tests.support.runs import AWKWARD, GPT2, assert_same_steps, run, run_all

ROOT = Path(__file__).parents[2]


def compile_kernels(*arguments, cache):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "drills.compile_kernels", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, env=environment | {"TRITON_CACHE_DIR": str(cache)}, text=True)
    return [json.loads(line) for line in output.splitlines()]


def group_of(path):
    return {"delta": "delta", "convolution": "delta", "paged": "decoding", "drawing": "decoding"}.get(
        path.stem.partition("_")[0]
    )


def launched_kernels(group=None):
    """The functions under @triton.jit that some code launches, read from the source."""
    paths = (ROOT / "src/anyshard/kernels/triton").glob("*.py")
    source = "".join(path.read_text() for path in paths if group_of(path) == group)
    names = re.findall(r"^@triton\.jit.*\ndef (\w+)", source, re.MULTILINE)
    return {name for name in names if re.search(rf"\b{name}\[|_launch\((kernels\.)?{name},", source)}


@pytest.mark.parametrize("card", ["90", *(pytest.param(card, marks=pytest.mark.slow) for card in ("80", "100"))])
def test_every_triton_kernel_compiles_and_fits_the_card(card, tmp_path):
    records = compile_kernels(card, cache=tmp_path)
    assert {record["kernel"] for record in records} == launched_kernels()
    assert len(launched_kernels()) >= 16
    assert [record for record in records if not record["fits"] or record["spilled_bytes"] > 256] == []


@pytest.mark.slow
@pytest.mark.parametrize("card", ["80", "86", "89", "90", "100", "120"])
def test_so_does_every_variant(card, tmp_path):
    assert all(record["fits"] for record in compile_kernels(card, "--all", cache=tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("words", ["90", "--all 80 89 90 100 120"])
def test_so_do_those_of_gated_delta_layers(words, tmp_path):
    records = compile_kernels("--delta", *words.split(), cache=tmp_path)
    assert {record["kernel"] for record in records} >= launched_kernels("delta") > {"delta_step"}
    assert [r for r in records if not r["fits"] or (words == "90" and r["spilled_bytes"] > 256)] == []


@pytest.mark.slow
@pytest.mark.parametrize("words", ["90", "--all 80 89 90 100 120"])
def test_so_do_those_of_generation(words, tmp_path):
    records = compile_kernels("--decoding", *words.split(), cache=tmp_path)
    assert {record["kernel"] for record in records} == launched_kernels("decoding") > {"attend_to_pages"}
    assert [r for r in records if not r["fits"] or (words == "90" and r["spilled_bytes"] > 256)] == []


class TracedTrainer(anyshard.Trainer):
    """Traces as --compile does, but runs the graphs as they are, which saves minutes. Records what was put off."""

    def train(self):
        submit, put_off = WeightGradients.submit, []

        def counting(queue, job, beside_communication=False):
            put_off.append(queue.deferring or beside_communication)
            submit(queue, job, beside_communication)

        with torch.compiler.set_stance(force_backend="aot_eager"), pytest.MonkeyPatch.context() as patch:
            patch.setattr(WeightGradients, "submit", counting)
            super().train()
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        self._emit({"event": "traced", "put_off": sum(put_off), "graphs": graphs})


@pytest.mark.parametrize(
    ("config", "put_off"),
    [
        # For each of two steps, one micro-batch and two layers: the two column-parallel products, or a stage's four.
        (AWKWARD | {"tp": 2, "sequence_parallel": True}, 2 * 2 * 2),
        (GPT2 | {"pp": 2, "pipeline_schedule": "zero-bubble", "layer_split": [1, 1]}, 2 * 4),
        pytest.param(AWKWARD | {"tp": 2, "recompute_granularity": "full"}, 2 * 2 * 2, marks=pytest.mark.slow),
        pytest.param(AWKWARD | {"tp": 2, "lora_rank": 2, "lora_dropout": 0.1}, 0, marks=pytest.mark.slow),
    ],
)
def test_compiling_keeps_the_run_and_the_deferred_weight_gradients(config, put_off):
    config = config | {"train_iters": 2, "num_layers": 2, "micro_batch_size": 7}
    traced = run_all(2, [config | {"compile": True}], TracedTrainer)[0]
    assert_same_steps(traced.steps, run(config, 2).steps)
    assert traced.records[-1]["put_off"] == put_off and 3 <= traced.records[-1]["graphs"] <= 12


@pytest.mark.slow
def test_compiled_kernels_give_the_same_run():
    config = AWKWARD | {"train_iters": 3}
    assert_same_steps(run(config | {"compile": True}).steps, run(config).steps)
    assert_same_steps(run(config | {"compile": True, "tp": 2, "sequence_parallel": True}).steps, run(config).steps)
