"""Any checkpoint loads under any layout, and nothing is lost."""

import errno
import itertools
import os
import shutil
import signal

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from anyshard.errors import InputError, TrainingError
from tests.support.runs import AWKWARD, as_argv, assert_identical, assert_same_steps, run, run_all

SHARDED = {"use_distributed_optimizer": True}
SMALL = AWKWARD | {"num_layers": 2, "train_iters": 6}
COSINE = AWKWARD | {"train_iters": 12, "lr_decay_style": "cosine", "lr_warmup_iters": 3}


def stored(path, iteration=None):
    checkpoint = open_checkpoint(path, iteration)
    return {name: checkpoint.read(name) for name in checkpoint.pieces}


def saving(folder, **flags):
    return {"save": folder, "load": folder, **flags}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run of six steps under two replicas with the distributed optimizer, saved at steps 2 and 4."""
    folder = tmp_path_factory.mktemp("saved") / "run"
    run(SMALL | SHARDED | saving(folder, save_interval=2, exit_interval=4), 2)
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.fixture(scope="module")
def unbroken():
    return run(SMALL)


def test_a_run_resumed_through_other_layouts_is_the_run_that_never_stopped(tmp_path):
    legs = [(2, {"tp": 2}, 2), (4, SHARDED, 3), (2, {}, 5), (3, {"pp": 3}, 8), (4, {"tp": 2, "pp": 2}, 10), (1, {}, 12)]
    steps = []
    for processes, layout, stop in legs:
        steps += run(COSINE | layout | saving(tmp_path, exit_interval=stop), processes).steps
    assert_same_steps(steps, run(COSINE).steps)


@pytest.mark.parametrize(
    ("processes", "flags"),
    [
        (1, {}),
        (4, {"tp": 2, "pp": 2}),
        (3, SHARDED | {"async_save": True}),
        (4, {"tp": 4, "sequence_parallel": True}),
        (1, {"fp16": True, "initial_loss_scale": 2**19, "loss_scale_window": 2}),
        (2, SHARDED | {"bf16": True}),
    ],
)
def test_under_one_layout_a_resumed_run_is_identical(tmp_path, processes, flags):
    config = SMALL | flags
    whole, first, second = run_all(
        processes, [config | saving(tmp_path / "whole"), *[config | saving(tmp_path / "halves", exit_interval=3)] * 2]
    )
    for key in ("loss", "grad_norm", "loss_scale"):
        assert [repr(step.get(key)) for step in first.steps + second.steps] == [repr(s.get(key)) for s in whole.steps]
    assert_identical(second.tensors(), whole.tensors())


def test_loading_under_another_layout_changes_no_bit(saved):
    for layout in ({"tp": 2}, {"pp": 2}):
        loaded = run(SMALL | layout | {"load": saved, "train_iters": 4})
        assert not loaded.steps
        assert_identical(loaded.tensors(), stored(saved))


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_loading_flags_work_in_every_combination(saved, unbroken, tmp_path, processes):
    names = ("finetune", "no_load_optim", "no_load_rng", "no_save_optim", "reset_progress", "use_checkpoint_args")
    combinations = [dict(zip(names, values)) for values in itertools.product([False, True], repeat=len(names))]
    configs = []
    for index, flags in enumerate(combinations):
        last = 1 if flags["finetune"] or flags["reset_progress"] else 5
        configs.append(SMALL | SHARDED | flags | {"load": saved, "save": tmp_path / str(index), "exit_interval": last})
    rates = unbroken.column("learning_rate")
    for flags, config, got in zip(combinations, configs, run_all(processes, configs)):
        (step,), checkpoint = got.steps, open_checkpoint(config["save"])
        restarts, new_optimizer = (
            flags["finetune"] or flags["reset_progress"],
            flags["finetune"] or flags["no_load_optim"],
        )
        assert (step["iteration"], step["consumed_samples"]) == ((1, 7) if restarts else (5, 35))
        assert step["learning_rate"] == rates[0 if new_optimizer else 4]
        assert checkpoint.progress.optimizer_steps == (1 if new_optimizer else 5)
        assert ("exp_avg/embedding.weight" in checkpoint.pieces) == checkpoint.has_optimizer != flags["no_save_optim"]
        if not restarts:
            assert step["loss"] == pytest.approx(unbroken.steps[4]["loss"], rel=1e-5)


@pytest.mark.parametrize("start", [{"finetune": True}, {"reset_progress": True}, {"no_load_optim": True}])
def test_flags_about_load_apply_to_the_first_start_only(saved, tmp_path, start):
    config = SMALL | start | {"load": saved}
    halves = [run(config | {"save": tmp_path / "run", "exit_interval": 5}) for _ in range(2)]
    assert_identical(halves[1].tensors(), run(config).tensors())


def test_a_checkpoint_gives_the_model_the_schedule_the_optimizer_and_the_batch(tmp_path):
    config = SMALL | {"optimizer": "lamb", "adam_beta1": 0.3, "clip_grad": 0, "lr": 0.1}
    run(config | {"save": tmp_path, "exit_interval": 2})
    bare, expected = {"load": tmp_path, "mock_data": True, "quiet": True, "device": "cpu"}, run(config).steps[2:]
    assert_same_steps(run(bare).steps, expected)
    assert run(bare | {"adam_beta1": 0.9}).steps[-1]["loss"] != pytest.approx(expected[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_keeps_loaded_weights_through_a_step_at_rate_zero(saved, precision):
    got = run(SMALL | {"load": saved, "finetune": True, precision: True, "loss_scale": 1, "lr": 0, "train_iters": 1})
    weights = {name: tensor for name, tensor in stored(saved).items() if "/" not in name}
    assert not got.steps[0].get("skipped")
    assert_identical({name: got.tensors()[name] for name in weights}, weights)


def test_a_checkpoint_moves_between_precisions(copy, unbroken):
    steps = run(SMALL | saving(copy, bf16=True, exit_interval=5)).steps + run(SMALL | saving(copy)).steps
    assert [step["loss"] for step in steps] == pytest.approx(unbroken.column("loss")[4:], rel=5e-3)


def harm(path, how):
    content = path.read_bytes()
    if how == "missing":
        path.unlink()
    elif how == "halved":
        path.write_bytes(content[: len(content) // 2])
    else:
        path.write_bytes(content[:-5] + bytes([content[-5] ^ 1]) + content[-4:])


@pytest.mark.parametrize("how", ["missing", "halved", "flipped"])
def test_damage_to_any_file_is_named_and_the_step_before_is_used(saved, unbroken, tmp_path, capfd, how):
    files = [path.relative_to(saved) for path in (saved / "iter_0000004").rglob("*") if path.is_file()]
    assert len(files) >= 5
    for index, file in enumerate(files):
        folder = shutil.copytree(saved, tmp_path / str(index))
        harm(folder / file, how)
        assert main(["checkpoint", "verify", str(folder / "iter_0000004")]) != 0
        with pytest.raises(InputError, match=file.name):
            anyshard.Trainer(SMALL | {"load": folder, "ckpt_step": 4})
        capfd.readouterr()
        assert_same_steps(run(SMALL | saving(folder, exit_interval=4)).steps, unbroken.steps[2:4])
        assert str(file) in capfd.readouterr().err
        assert (folder / "iter_0000004.damaged").is_dir() and main(["checkpoint", "verify", str(folder)]) == 0


def test_all_ranks_fall_back_when_only_one_reads_the_damage(copy, unbroken):
    harm(copy / "iter_0000004" / "optimizer-00001.safetensors", "flipped")
    assert_same_steps(run(SMALL | SHARDED | saving(copy), 2).steps, unbroken.steps[2:])


def test_a_run_never_silently_starts_over(copy):
    for iteration in (2, 4):
        harm(copy / f"iter_000000{iteration}" / "manifest.json", "missing")
    with pytest.raises(InputError, match="holds no whole checkpoint"):
        anyshard.Trainer(SMALL | saving(copy))


@pytest.mark.parametrize("async_save", [False, True])
def test_a_full_disk_is_reported_and_costs_no_earlier_checkpoint(tmp_path, monkeypatch, unbroken, async_save):
    config = SMALL | saving(tmp_path, keep_last=1, save_interval=1, async_save=async_save)
    run(config | {"exit_interval": 2})
    real, calls = os.pwrite, itertools.count()

    def fills_up(*args):
        if next(calls) > 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"iter_0000003 failed .No space left"):
        patch.setattr(os, "pwrite", fills_up)
        run(config)
    assert [path.name for path in tmp_path.glob("iter_*")] == ["iter_0000002"]
    assert_identical(run(config).tensors(), unbroken.tensors())


def test_a_background_save_holds_the_values_of_its_own_step(tmp_path):
    for name, background in (("sync", False), ("async", True)):
        run(SMALL | saving(tmp_path / name, save_interval=1, async_save=background))
    for iteration in range(1, 7):
        assert_identical(stored(tmp_path / "async", iteration), stored(tmp_path / "sync", iteration))


def test_the_last_and_the_best_checkpoints_are_kept(tmp_path):
    config = SMALL | saving(tmp_path, keep_last=2, keep_best=True, save_interval=1)
    config |= {"split": "9,1,0", "eval_interval": 1, "eval_iters": 1, "lr": 3.0, "lr_warmup_iters": 5}
    validations = run(config | {"exit_interval": 3}).validations + run(config).validations
    best = min(validations, key=lambda record: record["valid_loss"])["iteration"]
    assert best < 5
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("iter_*")) == [best, 5, 6]


def test_a_best_checkpoint_at_the_end_outlives_a_longer_run(tmp_path):
    config = SMALL | saving(tmp_path, keep_last=1, keep_best=True, save_interval=1, train_iters=1)
    config |= {"split": "9,1,0", "eval_iters": 1}
    first, last = run(config).validations
    assert last["valid_loss"] < first["valid_loss"]
    run(config | {"train_iters": 2, "eval_iters": 0})
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("iter_*")) == [1, 2]


def test_a_trainer_goes_on_after_a_signal_has_stopped_it():
    def signal_once(trainer, record):
        if "loss" in record and trainer.iteration == 1:
            signal.raise_signal(signal.SIGTERM)

    with anyshard.Trainer(SMALL | {"train_iters": 3}, [signal_once]) as trainer:
        trainer.train()
        assert trainer.iteration == 1
        trainer.train()
        assert trainer.finished


def train_with_a_disk_each(root):
    anyshard.Trainer(SMALL | saving(root / os.environ["RANK"])).close()


def test_ranks_that_see_different_checkpoints_do_not_start(tmp_path):
    run(SMALL | saving(tmp_path / "0", exit_interval=1))
    with pytest.raises(InputError, match=r"rank 0 finds iteration 1 .* rank 1 finds no checkpoint"):
        anyshard.spawn(train_with_a_disk_each, 2, tmp_path)


def test_a_second_job_cannot_use_a_save_folder(tmp_path):
    with anyshard.Trainer(SMALL | saving(tmp_path)), pytest.raises(InputError, match="in use by another job"):
        anyshard.Trainer(SMALL | saving(tmp_path))
    anyshard.Trainer(SMALL | saving(tmp_path)).close()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_layers": 3}, "--num-layers"),
        ({"seed": 7}, "--seed"),
        ({"lr": 0.1}, "--override-opt-param-scheduler"),
        ({"optimizer": "sgd"}, "--no-load-optim"),
        ({"finetune": True}, "another run"),
        ({"load": "saved"}, "another run"),
    ],
)
def test_another_run_never_overwrites_a_folder(saved, copy, capsys, flags, message):
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    flags = {name: saved if value == "saved" else value for name, value in flags.items()}
    assert main(["train", *as_argv(SMALL | {"save": copy} | flags)]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()} == before


def test_the_schedule_can_be_overridden_kept_or_lengthened(saved, unbroken, capfd):
    config, rate = SMALL | {"load": saved, "exit_interval": 5}, unbroken.steps[4]["learning_rate"]
    assert run(config | {"lr": 6e-3, "override_opt_param_scheduler": True}).column("learning_rate") == [2 * rate]
    assert run(config | {"lr": 6e-3, "use_checkpoint_opt_param_scheduler": True}).column("learning_rate") == [rate]
    assert run(config | {"train_iters": 8}).column("learning_rate") == [pytest.approx(3e-3 / 2)]
    assert "--train-iters" in capfd.readouterr().err


def test_ten_samples_over_three_epochs_resume_in_the_same_order(tmp_path):
    from tests.support.tokenizers import write_tokenizer

    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(f'{{"prompt": "q{n}", "completion": "{"a" * (n + 1)}"}}\n' for n in range(10)))
    config = SMALL | {"tokenizer_type": None, "vocab_size": None, "tokenizer_model": write_tokenizer(tmp_path / "tok")}
    config |= {"mock_data": False, "data_path": pairs, "no_packing": True, "global_batch_size": 2}
    config |= {"train_iters": None, "epochs": 3}
    whole = run(config)
    steps = [step for stop in (5, 7, 15) for step in run(config | saving(tmp_path / "run", exit_interval=stop)).steps]
    assert len(steps) == 15 and [step["loss"] for step in steps] == whole.column("loss")
    assert len({sum(whole.column("tokens")[start : start + 5]) for start in (0, 5, 10)}) == 1
    assert torch.tensor(whole.column("tokens")).view(3, 5).unique(dim=0).shape[0] == 3
