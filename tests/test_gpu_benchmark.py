"""The GPU benchmark's harness and arithmetic, without a GPU or a peer."""

import dataclasses
import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import anyshard
from benchmarks.gpu import report, worker
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.contenders import CONTENDERS, Contender, line_up
from benchmarks.gpu.kernels import Launch, break_down, read_trace
from benchmarks.gpu.runs import Job, Measurement, Result, run
from benchmarks.gpu.shapes import SHAPES, TOYS
from benchmarks.gpu.targets import TARGETS


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])


def rows(text):
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]


def made_up(shape, contender, tokens_per_second=1.0, gib=1, first_step=1.0):
    measurement = Measurement(tokens_per_second, 1.0, gib * 2**30, first_step, 1.0)
    return {(shape, contender): Result(shape, contender, measurement)}


def test_the_toy_trains_and_contenders_that_fail_get_rows_without_stopping_it(monkeypatch, capfd):
    monkeypatch.setitem(CONTENDERS, "absent", Contender("ours", needs=("no_such_peer",)))
    # The worker's process has the real table, so this one fails in there.
    monkeypatch.setitem(CONTENDERS, "unknown", Contender("ours"))
    pairs = [("toy", "absent"), ("toy", "unknown"), ("toy", "anyshard")]
    monkeypatch.setattr("benchmarks.gpu.__main__.line_up", lambda shapes, contenders: pairs)
    status = main(["--device", "cpu", "--warmups", "1", "--steps", "1", "--peak-tflops", "0.001"])

    output = capfd.readouterr().out
    _, absent, unknown, trained, *kernels = rows(output)
    assert status == 1
    assert "no_such_peer" in absent[-1] and "[bench-gpu]" in absent[-1]
    assert unknown[-1] == "**failed**: KeyError: 'unknown'"
    assert trained[:2] == ["toy", "anyshard"] and trained[-1] == ""
    assert float(trained[6]) == pytest.approx(math.log(512), abs=0.1)
    flops = float(trained[2].replace(",", "")) * 983_040
    assert float(trained[3].rstrip("%")) == pytest.approx(100 * flops / 1e9, abs=0.11)
    assert sum(float(row[1].rstrip("%")) for row in kernels[1:]) == pytest.approx(100, abs=1.1)


def test_a_contender_that_overruns_is_stopped():
    assert "--timeout" in run("toy", "anyshard", "cpu", 1, 1, timeout=0.01).failure


def test_without_a_gpu_it_stops_with_one_message(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main([]) == 1
    output, errors = capsys.readouterr()
    assert output == "" and errors.count("\n") == 1 and "--device cpu" in errors


def test_warm_up_steps_are_not_timed_and_a_diverged_run_has_no_speed(monkeypatch):
    clock = iter([0, 100, 100, 102, 102, 106, 106, 114, 0, 1])
    monkeypatch.setattr(worker, "time", SimpleNamespace(perf_counter=lambda: next(clock), time=lambda: 0.0))
    job = Job("toy", "anyshard", "cpu", warmups=1, steps=3, folder="", started=0.0)
    measured = worker.measure(job, lambda: (40, 1.0))
    with pytest.raises(FloatingPointError, match="step 1 is nan"):
        worker.measure(job, lambda: (40, math.nan))
    assert (measured.step_seconds, measured.tokens_per_second) == (4, 10)


def test_the_shapes_have_the_sizes_of_the_models_they_stand_for():
    assert SHAPES["8b"].parameters() == 8_030_261_248
    assert SHAPES["8b"].lora_parameters() == 41_943_040
    multiplied, attention = 8_030_261_248 - 128256 * 4096 - 65 * 4096, 12 * 32 * 4096 * 4096 // 2
    assert SHAPES["8b"].flops_per_token() == 6 * multiplied + attention
    assert SHAPES["8b"].flops_per_token(lora=True) == 4 * multiplied + attention
    whole = dataclasses.replace(SHAPES["moe4"], layers=48)
    assert whole.parameters() == 30_532_122_624
    multiplied = 30_532_122_624 - 48 * 120 * 3 * 2048 * 768 - 151936 * 2048 - 97 * 2048 - 96 * 128
    assert whole.flops_per_token() == 6 * multiplied + 12 * 48 * 4096 * 4096 // 2


@pytest.mark.parametrize("toy", TOYS)
def test_anyshard_builds_a_model_of_the_shapes_size(toy):
    sizes = []
    with anyshard.Trainer(SHAPES[toy].flags() | {"device": "cpu"}) as trainer:
        anyshard.stream_weights(trainer.live_model, lambda weights: sizes.extend(w.numel() for _, w in weights))
    assert sum(sizes) == SHAPES[toy].parameters()


def test_generation_and_its_limit_count_the_same_tokens():
    for name in ("generate-128", "read-128"):
        assert CONTENDERS[name].prepare(SHAPES["toy"], "cpu")()[0] == 128 * 8
    # Llama 3.2 1B, whose embedding is its head, without its norms. A position has 32 KiB of keys and values.
    assert SHAPES["1b"].bytes_read_per_pass(128) == 2 * (1_235_814_400 - 33 * 2048) + 128 * (16 + 256) * 2**15


def test_a_default_run_measures_every_target_and_trains_8b_only_with_lora():
    pairs = line_up(None, None)
    for target in TARGETS:
        assert (target.shape, target.contender) in pairs
        assert (target.shape, target.against or target.contender) in pairs
    assert [name for shape, name in pairs if shape == "8b"] == ["anyshard-lora", "peft-liger"]
    assert line_up(["1b"], ["peft-liger", "anyshard-lora"]) == [("1b", "anyshard-lora"), ("1b", "peft-liger")]


def test_overlapping_kernels_count_once_towards_busy_time():
    launches = [Launch("add", 8, 1), Launch("gemm", 0, 4), Launch("add", 1, 1), Launch("copy", 3, 3)]
    breakdown = break_down(launches)
    assert breakdown.by_kernel == [("gemm", 4, 1), ("copy", 3, 1), ("add", 2, 2)]
    assert (breakdown.seconds, breakdown.launches, breakdown.busy_seconds) == (9, 4, 7)
    assert breakdown.idle_share(10) == pytest.approx(0.3)
    result = Result("toy", "anyshard", Measurement(1, 10, 1, 1, 1), breakdown)
    assert rows("\n".join(report.kernel_section(result, top=1)))[1:] == [
        ["4000.0", "44.4%", "1", "`gemm`"],
        ["5000.0", "55.6%", "3", "2 others"],
    ]


def test_only_work_on_the_card_is_read_from_a_trace(tmp_path):
    events = [
        {"cat": "kernel", "name": "void at::native::add<c10::BFloat16>", "ts": 1e6, "dur": 2e6},
        {"cat": "gpu_memset", "name": "Memset", "ts": 4e6, "dur": 1e6},
        {"cat": "gpu_user_annotation", "name": "Optimizer.step", "ts": 0, "dur": 9e6},
        {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 0, "dur": 5},
        {"name": "process_name"},
    ]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    assert read_trace(tmp_path / "trace.json", "cuda") == [Launch("add<BFloat16>", 1, 2), Launch("Memset", 4, 1)]


def test_targets_hold_fail_or_go_unmeasured():
    results = made_up("1b", "anyshard", 66_000, gib=40) | made_up("1b", "torchtitan", 55_000, gib=32)
    results |= made_up("1b", "anyshard-packed", 66_000) | made_up("8b", "anyshard-lora", first_step=60.0)
    results |= made_up("1b", "generate-1", 500) | made_up("1b", "read-1", 1250)
    results |= made_up("1b", "generate-128", 40_000) | made_up("1b", "read-128", 120_000)
    results["1b", "transformers-liger"] = Result("1b", "transformers-liger", failure="out of memory")
    assert [row[2:] for row in rows("\n".join(report.target_table(results, 989)))[1:]] == [
        ["MFU of at least 56%", "54.9%", "**no**"],
        ["at least 1.1x the tokens/s of torchtitan", "1.200x", "yes"],
        ["at most 1x the memory of torchtitan", "1.250x", "**no**"],
        ["at least 1.35x the tokens/s of transformers-liger", "", "not measured"],
        ["at most 1x the memory of transformers-liger", "", "not measured"],
        ["at least 1x the tokens/s of anyshard", "1.000x", "yes"],
        ["a token in at most 2.5x the time of read-1", "2.50x", "yes"],
        ["a token in at most 2.5x the time of read-128", "3.00x", "**no**"],
        ["at least 1.2x the tokens/s of peft-liger", "", "not measured"],
        ["first step in under 60 s", "60.0 s", "**no**"],
    ]
    assert "anyshard is 1.20x as fast" in report.speed_row(results["1b", "torchtitan"], results, 989)
