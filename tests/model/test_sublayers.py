"""One new file makes a kind of layer that trains, is planned, saved and resumed under any layout."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.native.manifest import read_manifest
from anyshard.checkpoint.native.write import write_checkpoint
from anyshard.checkpoint.stored import by_name, piece_in_memory
from anyshard.cli.main import main
from anyshard.config.architecture import Architecture, BlockSpec, SublayerSpec
from anyshard.layout.boxes import Box
from anyshard.model import sublayers
from anyshard.planner.profile import read_profile, write_profile
from anyshard.planner.profiler import profile_model
from tests.support import insides
from tests.support.alignment import PLAIN_SGD
from tests.support.runs import as_argv, assert_same_steps, join_boxes, run, run_all

# This stands for putting the file into the package. Ranks import this module too.
sublayers.__path__.append(str(Path(__file__).parent / "kinds"))
FLAGS = {"tokenizer_type": "NullTokenizer", "vocab_size": 130, "mock_data": True, "seq_length": 17}
FLAGS |= {"global_batch_size": 7, "train_iters": 4, "lr": 1e-3, "quiet": True, "threads": 1, "device": "cpu"}


class Trainer(anyshard.Trainer):
    """Naming it makes a rank import this module."""


class InStep(anyshard.Trainer):
    def train(self):
        insides.engine_of(self).mesh.in_step = True
        super().train()


def hybrid(name="token_shift", **settings):
    pattern = BlockSpec(SublayerSpec(name, {"channels": 11, "penalty": 0.1} | settings)), BlockSpec()
    sizes = 5, 24, 37, 6, 2, 4, 131, 17
    return Architecture(*sizes, positions="rope", hidden_dropout=0.1, block_pattern=pattern)


def stored(folder, source):
    write_checkpoint(source, folder)
    return FLAGS | {"load": folder}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("hybrid") / "start", Initializer(0, 0.2).new_model(hybrid()))


@pytest.fixture(scope="module")
def alone(flags):
    return run(flags)


def test_it_trains_under_any_layout_and_resumes_under_another(flags, alone, tmp_path):
    saving = flags | {"save": tmp_path}
    layouts = [
        saving | {"tp": 2, "pp": 2, "sequence_parallel": True, "recompute_granularity": "full", "exit_interval": 2},
        saving | {"pp": 2, "pipeline_schedule": "varuna", "use_distributed_optimizer": True, "exit_interval": 3},
        saving | {"tp": 4},
    ]
    runs = run_all(4, layouts, Trainer)
    steps = [step for each in runs for step in each.steps]
    assert_same_steps(steps, alone.steps)
    assert [step["shift_penalty"] for step in steps] == pytest.approx(alone.column("shift_penalty"), rel=1e-4)
    assert [step["shift_layers"] for step in steps] == pytest.approx([3] * 4), "each layer counts each token once"
    assert runs[-1].tensors()["exp_avg/layers.4.shift_share"].abs().min() > 0
    assert open_checkpoint(tmp_path).architecture == hybrid()
    assert read_manifest(tmp_path / "iter_0000004")["version"] == 2


def test_the_gradient_is_that_of_the_loss_plus_the_layers_own_terms(flags, tmp_path):
    once = PLAIN_SGD | {"train_iters": 1}
    first, start = run(flags | once), open_checkpoint(flags["load"])
    gradients, (step,), losses = join_boxes(first.gradients), first.steps, []
    assert step["shift_penalty"] > 0.2 * step["loss"]
    for distance in (0.01, -0.01):
        moved = {name: start.read(name) + distance / step["grad_norm"] * gradients[name] for name in gradients}
        pieces = by_name(piece_in_memory(name, Box.whole(value.shape), value) for name, value in moved.items())
        there = stored(tmp_path / str(distance), dataclasses.replace(start, pieces=pieces))
        losses += [step["loss"] + step["shift_penalty"] for step in run(there | once).steps]
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(step["grad_norm"], rel=0.01)


def test_fillers_keep_ranks_in_step_and_count_for_nothing(tmp_path):
    flags = stored(tmp_path / "start", Initializer(0, 0.2).new_model(hybrid(meets=True)))
    flags |= {"split": "90,10", "eval_iters": 1, "micro_batch_size": 1, "distributed_timeout_minutes": 0.5}
    configs = [flags, flags | {"global_batch_size": 2}]
    for got, expected in zip(run_all(3, configs, InStep), run_all(1, configs)):
        assert_same_steps(got.steps, expected.steps)
        assert got.column("shift_penalty") == pytest.approx(expected.column("shift_penalty"), rel=1e-4)
        torch.testing.assert_close(got.validations, expected.validations, rtol=1e-4, atol=0)


def test_it_is_profiled_and_planned(flags, tmp_path, capsys):
    profile, words = tmp_path / "profile.json", as_argv(flags)
    with anyshard.Trainer(flags) as trainer:
        plan = insides.plan_of(trainer)
        write_profile(profile_model(plan.job(plan.config), trainer.live_model.world, 0.0, print), profile)
    sections = {each.name: each for each in read_profile(profile).measurements[0].sections}
    assert sections["block"].parameters - sections["block of kind 0"].parameters == 1600 - 574
    capsys.readouterr()
    for given in (words, ["--profile-file", str(profile)]):
        assert main(["plan", *given, "--devices", "4", "--json"]) == 0
        assert {(2, 2), (4, 1)} <= {(each["tp"], each["pp"]) for each in json.loads(capsys.readouterr().out)}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate --prompt 1 --tokenizer-type NullTokenizer --vocab-size 130 --load {}", "TokenShift layers have no"),
        ("checkpoint convert {} {}-out --to hf", "block_pattern"),
        ("checkpoint convert {} {}-out --to megatron-core", "has token_shift layers"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(flags, capsys, command, message):
    assert main(command.replace("{}", str(flags["load"])).split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["from_the_future", "__init__", "..linear", "os.path"])
def test_a_kind_that_this_release_lacks_asks_for_an_upgrade(flags, tmp_path, name):
    source = dataclasses.replace(open_checkpoint(flags["load"]), architecture=hybrid(name))
    with pytest.raises(anyshard.InputError, match="upgrade anyshard"):
        run(stored(tmp_path / "start", source))
