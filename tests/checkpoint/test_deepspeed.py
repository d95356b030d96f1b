"""Checkpoints that DeepSpeed wrote in `drills.deepspeed_samples`, against what its own accessors gave."""

import json
import math
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.megatron.archive import StoredTensor
from anyshard.cli.main import main
from anyshard.config.progress import LossScaleState
from anyshard.config.train import TrainConfig
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box
from tests.support.megatron import assert_same_tensors, rewrite
from tests.support.runs import read_steps, run_all

SAMPLES = Path(__file__).parent / "deepspeed"
CASES = sorted(path.name.removesuffix(".tar.xz") for path in SAMPLES.glob("*.tar.xz"))
RESUMABLE = [case for case in CASES if case != "stage3-frozen"]
STEP = "ckpt/global_step3"


class Sample:
    def __init__(self, case, folder):
        self.folder = folder / case
        with tarfile.open(SAMPLES / f"{case}.tar.xz") as archive:
            archive.extractall(self.folder, filter="data")
        self.about = json.loads((self.folder / "about.json").read_text())
        self.run, self.step = self.folder / "ckpt", self.folder / STEP
        self.flags = ["--load", str(self.run), *self.about["flags"], "--eval-iters", "0", "--quiet"]

    def expected(self, key, shapes):
        """Cut DeepSpeed's values, which are stored flat in the order of their names."""
        names = sorted(shapes)
        flat = torch.from_numpy(np.load(self.folder / "expected.npz")[key])
        parts = flat.split([math.prod(shapes[name]) for name in names])
        return {name: part.view(shapes[name]) for name, part in zip(names, parts)}

    def saved(self, checkpoint):
        return self.expected("saved", {name: checkpoint.shape(name) for name in checkpoint.pieces})


@pytest.mark.parametrize("case", RESUMABLE)
def test_master_weights_and_moments_are_deepspeeds_own(tmp_path, case):
    sample = Sample(case, tmp_path)
    checkpoint, made = open_checkpoint(sample.run), sample.about["case"]
    assert (checkpoint.format, checkpoint.unreadable_state) == ("megatron-deepspeed", None)
    assert (checkpoint.layout.tp, checkpoint.layout.pp) == (made["tp"], max(made["pp"], 1))
    assert checkpoint.progress.optimizer_steps == sample.about["optimizer_steps"]
    assert checkpoint.compute_dtype == {"fp16": torch.float16, "bf16": torch.bfloat16}.get(made["precision"])
    assert len(checkpoint.pieces) == 3 * len(checkpoint.weight_names)
    for name, values in sample.saved(checkpoint).items():
        assert checkpoint.dtype(name) == torch.float32 and torch.equal(checkpoint.read(name), values), name
        inner = Box((1,) * values.ndim, tuple(size - 2 for size in values.shape))
        assert torch.equal(checkpoint.read(name, inner), values[inner.within(Box.whole(values.shape))]), name
    if made["precision"] == "fp16":
        assert checkpoint.progress.loss_scale == LossScaleState(sample.about["loss_scale"], 1, 2)


def test_a_resumed_run_goes_on_as_deepspeeds_under_other_layouts(tmp_path):
    layouts = {
        "stage1-pipeline": ["--tp", "2"],
        "stage2-round-robin": ["--pp", "2"],
        "stage3": ["--zero-stage", "3"],
        "stage0": ["--use-distributed-optimizer"],
    }
    samples = [Sample(case, tmp_path) for case in layouts]
    configs = [TrainConfig.from_argv([*sample.flags, *flags]) for sample, flags in zip(samples, layouts.values())]
    for sample, run in zip(samples, run_all(2, configs)):
        assert run.column("iteration") == [4, 5]
        assert run.column("loss") == pytest.approx(sample.about["losses"], rel=1e-6)
        weights = {name: values for name, values in run.tensors().items() if "/" not in name}
        expected = sample.expected("final", {name: values.shape for name, values in weights.items()})
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("case", "rounding"), [("bf16-pipeline", 2**-8), ("stage3-fp16-tp", 2**-11)])
def test_a_16_bit_run_goes_on_in_its_own_folder(tmp_path, case, rounding):
    sample, metrics = Sample(case, tmp_path), tmp_path / "metrics"
    assert main(["train", *sample.flags, "--save", str(sample.run), "--metrics-file", str(metrics)]) == 0
    assert [step["loss"] for step in read_steps(metrics)] == pytest.approx(sample.about["losses"], rel=rounding)
    assert open_checkpoint(sample.run).progress.optimizer_steps == 5


@pytest.mark.parametrize(("case", "to"), [("stage3-fp16-tp", "anyshard"), ("bf16-pipeline", "megatron-core")])
def test_the_commands_see_the_state(tmp_path, capsys, case, to):
    sample = Sample(case, tmp_path)
    assert main(["checkpoint", "inspect", str(sample.run), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["has_optimizer"], facts["iteration"], facts["layout"]["dp"]) == (True, 3, sample.about["case"]["dp"])
    assert main(["checkpoint", "verify", str(sample.run)]) == 0
    flags = ["--make-vocab-size-divisible-by", "2"] if to != "anyshard" else []
    assert main(["checkpoint", "convert", str(sample.run), str(tmp_path / "out"), "--to", to, *flags]) == 0
    assert_same_tensors(open_checkpoint(tmp_path / "out"), open_checkpoint(sample.run, 3))


@pytest.mark.parametrize("case", ["stage2-round-robin", "stage3"])
def test_only_the_wanted_rows_are_read(tmp_path, monkeypatch, case):
    sample, loaded, load = Sample(case, tmp_path), [], StoredTensor.load
    checkpoint = open_checkpoint(sample.run)
    monkeypatch.setattr(StoredTensor, "load", lambda tensor: loaded.append(tensor.span) or load(tensor))
    checkpoint.read("exp_avg/embedding.weight", Box((6, 0), (3, 8)))
    assert sum(loaded) == 3 * 8
    assert len(checkpoint.pieces["exp_avg/embedding.weight"]) == 1


def test_stage_3_keeps_frozen_weights_apart(tmp_path):
    sample = Sample("stage3-frozen", tmp_path)
    checkpoint = open_checkpoint(sample.run)
    assert "exp_avg/position_embedding.weight" in checkpoint.unreadable_state
    shapes = {name: checkpoint.shape(name) for name in checkpoint.pieces}
    trained = [name for name in shapes if name != "position_embedding.weight"]
    moments = {f"{kind}/{name}": shapes[name] for kind in ("exp_avg", "exp_avg_sq") for name in trained}
    expected = sample.expected("saved", shapes | moments)
    assert [name for name in shapes if not torch.equal(checkpoint.read(name), expected[name])] == []


def damaged_in_turn(paths):
    """Yield each path while it is missing, and while it is cut short."""
    assert paths
    for path in paths:
        content = path.read_bytes()
        path.unlink()
        yield path
        path.write_bytes(content[: len(content) // 2])
        yield path
        path.write_bytes(content)


def test_a_lost_zero_file_is_named_and_leaves_the_weights(tmp_path, capsys):
    sample = Sample("stage1-pipeline", tmp_path)
    embedding = open_checkpoint(sample.run).read("embedding.weight")
    for path in damaged_in_turn(sorted(sample.step.glob("zero_*"))):
        checkpoint = open_checkpoint(sample.run)
        assert str(path) in checkpoint.unreadable_state and not checkpoint.has_optimizer
        assert torch.equal(checkpoint.read("embedding.weight"), embedding)
        assert main(["checkpoint", "verify", str(sample.run)]) == 2
        assert str(path) in capsys.readouterr().err
    path.unlink()
    assert main(["train", *sample.flags]) == 2
    error = capsys.readouterr().err
    assert f"{path} is missing; restore it" in error and "--no-load-optim" in error
    assert main(["train", *sample.flags, "--no-load-optim", "--lr", "0.01"]) == 0


def test_without_any_zero_file_there_are_only_weights(tmp_path):
    sample = Sample("bf16-pipeline", tmp_path)
    for path in sample.step.glob("*optim_states.pt"):
        path.unlink()
    checkpoint = open_checkpoint(sample.run)
    assert (checkpoint.has_optimizer, checkpoint.unreadable_state) == (False, None)
    assert checkpoint.dtype("head.weight") == torch.bfloat16


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("stage3-fp16-tp", "*optim_states.pt"),
        ("stage3-fp16-tp", "zero_pp_rank_0_*model_states.pt"),
        ("stage3-frozen", "*model_states.pt"),
        ("bf16-pipeline", "*model_states.pt"),
        ("bf16-replicas", "layer_*"),
        ("stage2-aligned", "mp_rank_*"),
    ],
)
def test_a_lost_file_that_the_weights_need_is_named(tmp_path, case, pattern):
    sample = Sample(case, tmp_path)
    for path in damaged_in_turn(sorted(sample.step.glob(pattern))):
        with pytest.raises(DamagedCheckpointError, match=f"{path} is (missing|damaged)"):
            open_checkpoint(sample.run)


def earlier_step(saved):
    saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] = 2


def other_replicas(saved):
    saved["optimizer_state_dict"]["partition_count"] = [4, 4]


def short_group(saved):
    state = saved["optimizer_state_dict"]["base_optimizer_state"]["state"][1]
    state["exp_avg"] = state["exp_avg"][:-1]


def quantised(saved):
    saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0] = {"step": 3, "state1": torch.zeros(4).byte()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (earlier_step, "has step 2, but .* has 3. The files come from different saves"),
        (other_replicas, "has partition_count 4, but .* has 3"),
        (short_group, "is damaged: one of its groups has 13 values where the model has 14"),
        (quantised, "has no flat exp_avg values"),
    ],
)
def test_a_zero_file_that_does_not_fit_is_never_misread(tmp_path, change, cause):
    sample = Sample("stage2-round-robin", tmp_path)
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    rewrite(sample.step, change, name)
    assert re.search(f"{name} {cause}", open_checkpoint(sample.run).unreadable_state)


def test_the_bfloat16_optimizer_without_zero_lacks_the_other_replicas(tmp_path):
    sample = Sample("bf16-stage0", tmp_path)
    rewrite(sample.step, lambda saved: saved["optimizer"].update(partition_count=[2, 2]), "mp_rank_*")
    assert "only the first of its 2 parts" in open_checkpoint(sample.run).unreadable_state


def test_a_warm_up_in_tokens_is_counted_in_samples(tmp_path):
    sample = Sample("stage0", tmp_path)
    rewrite(sample.step, lambda saved: setattr(saved["args"], "lr_warmup_tokens", 60), "mp_rank_*")
    assert open_checkpoint(sample.run).progress.schedule.warmup_samples == 12


@pytest.mark.parametrize(
    ("path", "cause"), [("offloaded_tensors/rank0/0.swp", "NVMe"), ("zero/optimizer_state.pt", "universal")]
)
def test_forms_that_are_not_read_are_named(tmp_path, path, cause):
    sample = Sample("stage3", tmp_path)
    (sample.step / path).parent.mkdir(parents=True)
    (sample.step / path).touch()
    with pytest.raises(InputError, match=cause):
        open_checkpoint(sample.run)


def test_a_model_that_is_not_megatrons_is_named(tmp_path):
    sample = Sample("stage3", tmp_path)
    rewrite(sample.step, lambda saved: saved.pop("args"), "*model_states.pt")
    with pytest.raises(InputError, match="not for Megatron-DeepSpeed"):
        open_checkpoint(sample.run)
