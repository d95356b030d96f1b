"""The moving average of the weights is torch's, under every layout, and can be validated, exported and loaded."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from anyshard.errors import InputError
from tests.support import insides
from tests.support.runs import AWKWARD, as_argv, assert_identical, join_boxes, run, run_all

EMA = AWKWARD | {"ema_decay": 0.7, "train_iters": 3, "num_layers": 3, "adam_eps": 1e-5}
PLAIN = {"multi_avg_fn": get_ema_multi_avg_fn(0.7)}
VALIDATED = EMA | {"split": "90,10", "eval_iters": 1, "eval_interval": 1}


def split(tensors):
    weights = {name: values for name, values in tensors.items() if "/" not in name}
    return weights, {name[4:]: values for name, values in tensors.items() if name.startswith("ema/")}


def stored_weights(path):
    stored = open_checkpoint(str(path))
    return {name: stored.read(name, dtype=torch.float32) for name in stored.weight_names}


def warming_up(average, weight, count):
    return average.lerp(weight, 1 - min(0.7, (1 + int(count)) / (10 + int(count))))


@pytest.mark.parametrize(
    ("flags", "updates", "rule"),
    [
        ({}, range(1, 7), PLAIN),
        ({"ema_start": 2, "ema_interval": 2, "bf16": True}, (2, 4, 6), PLAIN),
        ({"ema_warmup": True, "optimizer": "muon", "optimizer_cpu_offload": True}, range(1, 7), {"avg_fn": warming_up}),
        # The first steps overflow, and count for nothing.
        (
            {"fp16": True, "initial_loss_scale": 2**21, "hysteresis": 1},
            range(1, 13),
            PLAIN,
        ),
    ],
)
def test_the_average_is_that_of_swa_utils(flags, updates, rule):
    with anyshard.Trainer(EMA | flags | {"train_iters": updates[-1], "num_layers": 1}) as trainer:
        start, average = split(join_boxes(insides.state(trainer)))
        assert_identical(average, start)
        live = nn.ParameterList(start.values())
        oracle, made = AveragedModel(live, **rule), 0
        while not trainer.finished:
            skipped = trainer.step().get("skipped", False)
            made += not skipped
            weights, average = split(join_boxes(insides.state(trainer)))
            for parameter, name in zip(live, start):
                parameter.data = weights[name]
            if not skipped and made in updates:
                oracle.update_parameters(live)
    assert 3 <= made < updates[-1] if "fp16" in flags else made == updates[-1]
    for expected, name in zip(oracle.module, start):
        torch.testing.assert_close(average[name], expected.data, rtol=1e-6, atol=1e-7)
        assert not torch.allclose(average[name], weights[name], rtol=0, atol=1e-5)


def test_a_skipped_step_leaves_the_average_alone():
    with anyshard.Trainer(EMA | {"num_layers": 1}) as trainer:
        trainer.step(), trainer.step()
        before, engine = join_boxes(insides.state(trainer)), insides.engine_of(trainer)
        finish = engine.parameters.finish_gradients
        engine.parameters.finish_gradients = lambda: finish() * math.nan
        assert trainer.step()["skipped"]
        assert_identical(join_boxes(insides.state(trainer)), before)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ema")
    flags = {"save": folder / "run", "export_hf": folder / "hf", "export_ema": True, "freeze": ["*.key.*"]}
    return folder, run(VALIDATED | flags)


@pytest.mark.slow
def test_validating_the_average_does_not_disturb_the_run(trained):
    plain = run(VALIDATED | {"ema_decay": None, "freeze": ["*.key.*"]})
    assert trained[1].column("loss") == plain.column("loss")
    assert [v["valid_loss"] for v in trained[1].validations] == [v["valid_loss"] for v in plain.validations]
    assert_identical(split(trained[1].tensors())[0], split(plain.tensors())[0])


def test_the_average_is_exported_converted_and_evaluated_on_request(trained, capsys):
    folder, done = trained
    weights, average = split(done.tensors())
    assert "layers.0.key.weight" not in average
    assert main(["checkpoint", "convert", str(folder / "run"), str(folder / "copy"), "--to", "hf", "--use-ema"]) == 0
    for name in ("hf", "copy"):
        assert_identical(stored_weights(folder / name), weights | average)
    flags = {name: VALIDATED[name] for name in ("mock_data", "split", "eval_iters", "device", "quiet")}
    capsys.readouterr()
    assert main(["eval", *as_argv(flags), "--load", str(folder / "run"), "--use-ema", "--json"]) == 0
    last = done.validations[-1]
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(last["valid_ema_loss"], rel=1e-6)
    assert abs(last["valid_ema_loss"] - last["valid_loss"]) > 1e-4
    with anyshard.Trainer(EMA | {"load": folder / "run", "use_ema": True, "finetune": True}) as trainer:
        assert_identical(split(join_boxes(insides.state(trainer)))[0], weights | average)


def test_what_cannot_work_is_refused(trained):
    folder = trained[0]
    for flags, message in [
        ({"load": folder / "run", "use_ema": True}, "add --finetune"),
        ({"load": folder / "hf", "use_ema": True, "finetune": True}, "holds no moving average"),
        ({"ema_decay": None, "export_ema": True, "export_hf": folder / "other"}, "add --ema-decay"),
    ]:
        with pytest.raises(InputError, match=message):
            anyshard.Trainer(EMA | flags)


@pytest.mark.slow
def test_a_resumed_run_keeps_the_average_and_another_may_begin_or_drop_it(trained, tmp_path):
    config = EMA | {"freeze": ["*.key.*"], "split": "90,10", "eval_iters": 0}
    run(config | {"save": tmp_path, "exit_interval": 2})
    unsaid = {name: value for name, value in config.items() if name not in ("ema_decay", "freeze")}
    assert_identical(run(unsaid | {"load": tmp_path}).tensors(), trained[1].tensors())
    dropped = run(config | {"load": tmp_path, "ema_decay": 0, "save": tmp_path / "without"})
    assert not split(dropped.tensors())[1]
    with anyshard.Trainer(config | {"load": tmp_path / "without", "train_iters": 4}) as trainer:
        weights, average = split(join_boxes(insides.state(trainer)))
    assert average and all(torch.equal(values, weights[name]) for name, values in average.items())


def test_the_stored_sample_goes_on_as_it_did():
    sample = Path(__file__).parent.parent / "checkpoint/samples/version-5-ema"
    expected = json.loads((sample / "next-steps.json").read_text())
    flags = {"load": sample, "mock_data": True, "split": "90,10", "eval_iters": 1, "quiet": True, "device": "cpu"}
    resumed = run(flags)
    assert resumed.column("loss") == pytest.approx(expected["loss"], rel=1e-5)
    assert resumed.validations[-1]["valid_ema_loss"] == pytest.approx(expected["valid_ema_loss"], rel=1e-5)


def moved_halfway(config, folder):
    with anyshard.Trainer(config) as trainer:
        trainer.step(), trainer.step()
        trainer.relayout(tp=2, pp=1)
        trainer.step()
        trainer.save(folder)


@pytest.mark.slow
def test_the_average_does_not_depend_on_the_layout(tmp_path):
    layouts = [{"fsdp": True}, {"tp": 2, "use_distributed_optimizer": True}, {"pp": 2, "zero_stage": 2}]
    exact = VALIDATED | {"bitwise": True, "bf16": True, "micro_batch_size": 1}
    *runs, bitwise = run_all(4, [*(VALIDATED | layout for layout in layouts), exact | {"pp": 2, "fsdp": True}])
    expected = run(VALIDATED)
    for found in runs:
        torch.testing.assert_close(split(found.tensors())[1], split(expected.tensors())[1], rtol=0, atol=2e-5)
        losses = [[record["valid_ema_loss"] for record in each.validations] for each in (found, expected)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_identical(bitwise.tensors(), run(exact).tensors())
    anyshard.spawn(moved_halfway, 2, VALIDATED | {"pp": 2}, str(tmp_path))
    stored = open_checkpoint(str(tmp_path))
    for name, values in split(expected.tensors())[1].items():
        torch.testing.assert_close(stored.read(f"ema/{name}"), values, rtol=0, atol=2e-5)
