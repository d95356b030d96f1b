import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.native.write import write_checkpoint
from anyshard.checkpoint.stored import piece_in_memory
from anyshard.cli.main import main
from anyshard.layout.boxes import Box
from tests.support.megatron import LLAMA, assert_same_tensors, random_checkpoint
from tests.support.models import save_tiny_model

TARGETS = ["anyshard", "hf", "megatron-legacy", "megatron-core", "megatron-dist", "epfllm"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def checkpoint(line, status=0):
        capsys.readouterr()
        assert main(["checkpoint", *line.split()]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in line else printed.out

    write_checkpoint(random_checkpoint(LLAMA), tmp_path / "source")
    return checkpoint


@pytest.mark.parametrize("to", TARGETS)
def test_convert_inspect_verify_diff_and_back(run, to):
    assert run(f"convert source out --to {to} --target-tensor-parallel-size 2 --pp=2") == ""
    facts, sharded = run("inspect --json out"), 1 if to in ("anyshard", "hf") else 2
    assert (facts["format"], facts["layout"]) == (to, {"tp": sharded, "pp": sharded, "dp": 1})
    assert (facts["iteration"], facts["has_optimizer"]) == ((0, False) if to == "hf" else (5, True))
    assert facts["parameters"] == 2 * 37 * 24 + 24 + 4 * (2 * 24 + 2 * 24 * 24 + 2 * 8 * 24 + 3 * 20 * 24)
    assert facts["architecture"]["num_kv_heads"] == 2 and "rmsnorm" in run("inspect out")
    assert "is whole" in run("verify out")
    assert run("diff source out --json") == {"max_abs_diff": 0.0, "equal": True, "tensors": []}
    if to != "hf":
        run("convert out back --to anyshard")
        assert_same_tensors(open_checkpoint("back"), open_checkpoint("source"))
        assert open_checkpoint("back").progress == open_checkpoint("source").progress


@pytest.mark.parametrize(
    ("family", "to"),
    [
        *(("llama3", "megatron-dist"), ("mistral", "epfllm"), ("qwen2", "megatron-core"), ("qwen3", "megatron-dist")),
        *(("gpt2", "megatron-legacy"), ("falcon-40b", "epfllm"), ("bloom", "megatron-legacy")),
        ("megatron-bert", "megatron-legacy"),
    ],
)
def test_a_hugging_face_model_comes_back_the_same(run, tmp_path, family, to):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3 = {"rope_parameters": rope | {"original_max_position_embeddings": 8192}, "max_position_embeddings": 65536}
    save_tiny_model(family, tmp_path / "hf", **llama3 if family == "llama3" else {})
    run(f"convert hf out --to {to} --tp 2 --pp 3")
    run("convert out back --to hf")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("hf", "back"))
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert open_checkpoint("back").architecture == open_checkpoint("hf").architecture


@pytest.mark.parametrize("change", [0.25, math.nan])
def test_diff_names_the_tensors_that_differ(run, tmp_path, change):
    other = random_checkpoint(LLAMA)
    up = other.read("layers.2.up.weight")
    up[3, 5] += change
    other.pieces["layers.2.up.weight"] = [piece_in_memory("layers.2.up.weight", Box.whole(up.shape), up)]
    write_checkpoint(other, tmp_path / "other")
    found = run("diff source other --json", 1)
    assert [tensor["name"] for tensor in found["tensors"]] == ["layers.2.up.weight"]
    assert found["max_abs_diff"] == pytest.approx(sys.float_info.max if math.isnan(change) else change)
    assert "layers.2.up.weight" in run("diff source other", 1)
    run("diff other other")


def test_true_vocab_size_drops_rows_and_diff_shows_it(run):
    run("convert source cut --to epfllm --true-vocab-size 30")
    assert "[37, 24] against [30, 24]" in run("diff source cut", 1)
    run("diff source cut --true-vocab-size 30")


def test_a_half_precision_run_is_exported_as_it_trained(run, tmp_path):
    write_checkpoint(replace(random_checkpoint(LLAMA), compute_dtype=torch.bfloat16), tmp_path / "half")
    for name, flags, dtype in (("kept", "", "bfloat16"), ("masters", "--dtype fp32", "float32")):
        run(f"convert half {name} --to hf {flags}")
        assert run(f"inspect {name} --json")["dtype"] == dtype
        run(f"diff half {name}")
    run("diff kept masters", 1)


def test_hugging_face_folders_are_sharded(run, tmp_path):
    run("convert source out --to hf --max-shard-gb 0.00002")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    run("diff source out")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no action"),
        ("merge a", "unknown action merge"),
        ("inspect", "usage: anyshard checkpoint inspect PATH"),
        ("inspect nowhere", "nowhere does not exist"),
        ("inspect source --jsn", "unknown flag --jsn"),
        ("convert source out", "--to is missing"),
        ("convert source out --to gguf", "choose one of"),
        ("convert source source --to hf", "source already exists"),
        ("convert source out --to hf --true-vocab-size 38", "more than the 37 rows"),
        ("convert source out --to epfllm --transformer-impl local", "--transformer-impl has no meaning"),
        ("convert source out --to megatron-core --tp 4", "--tp 4"),
        ("convert source out --to hf --ckpt-step 3", "iter_0000003"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(run, line, message):
    error = run(line, 2)
    assert message in error and error.count("\n") == 1
    assert os.listdir() == ["source"]


def test_help_and_flag_errors_do_not_import_torch():
    lines = [["--help"], ["convert", "--help"], ["convert", "a", "b", "--too", "hf"]]
    script = f"import sys; from anyshard.cli.main import main; print([main(['checkpoint', *w]) for w in {lines}])"
    done = subprocess.run(
        [sys.executable, "-c", script + "; print('torch' in sys.modules)"], capture_output=True, text=True
    )
    assert "--true-vocab-size" in done.stdout and done.stdout.endswith("[0, 0, 2]\nFalse\n")


def test_average_gives_the_weighted_mean_across_formats(run):
    first, other = open_checkpoint("source"), random_checkpoint(replace(LLAMA, norm_plus_one=True))
    turned = {name: [piece_in_memory(name, p.box, other.read(name).flip(0))] for name, (p,) in other.pieces.items()}
    write_checkpoint(replace(other, pieces=turned), Path("turned"))
    run("convert turned padded --to megatron-dist --tp 2")
    run("convert source hf --to hf")
    run("average source --weights 1 2 1 padded hf --output mean")
    mean = open_checkpoint("mean")
    assert not mean.has_optimizer and mean.architecture == first.architecture and mean.weight_names == list(mean.pieces)
    for name in first.weight_names:
        expected = (first.read(name) + other.read(name).flip(0) + name.endswith("norm.weight")) / 2
        torch.testing.assert_close(mean.read(name), expected, rtol=0, atol=3e-7)
    run("average source hf source --output same --to hf")
    assert run("diff source same --json")["equal"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("source --output out", "two checkpoints or more"),
        ("source source", "needs --output"),
        ("source source --output out --weights 1 2 3", "one number for each of the 2"),
        ("source source --output out --weights 0 0", "not all 0"),
        ("source other --output out", "different models: rope_base is"),
    ],
)
def test_average_refuses_what_has_no_mean(run, line, message):
    write_checkpoint(random_checkpoint(replace(LLAMA, rope_base=77.0)), Path("other"))
    assert message in run(f"average {line}", status=2)
    assert not Path("out").exists()


@pytest.mark.parametrize("command", [["checkpoint", "verify"], ["plot"], ["rollouts"]])
def test_a_flag_with_one_dash_is_not_taken_for_a_path(command, capsys):
    assert main([*command, "run", "-o", "out"]) == 2
    assert "unexpected argument '-o'; flags start with two dashes" in capsys.readouterr().err
