"""A mistake on one rank ends the run on all, with its own error, and with every finished step saved."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from tests.support.runs import AWKWARD, as_argv, assert_identical

FLAGS = AWKWARD | {"num_layers": 2, "train_iters": 3, "global_batch_size": 4, "distributed_timeout_minutes": 0.5}
CODE = """
import os
import torch
import anyshard

PLACE, HOW, RANK = {case!r}
done = 0


class FailsBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 1 // 0)


def spoiled(place, x):
    if (place, done, os.environ.get("RANK", "0")) != (PLACE, 2, str(RANK)):
        return x
    return {{
        "raise": lambda: 1 // 0,
        "exit": lambda: exit(3),
        "backward": lambda: FailsBackward.apply(x),
        "shape": lambda: x[..., None],
        "nan": lambda: x * float("nan"),
        "nan gradient": lambda: x + (x - x).sqrt(),
    }}[HOW]()


def count(trainer, record):
    global done
    done = trainer.iteration
    spoiled("callback", torch.ones(1))


callbacks = [count]


class Term(anyshard.Objective):
    coefficients = {{"own": 0.1}}

    def terms(self, entropy, hidden):
        return {{"own": spoiled("terms", entropy + hidden.square().mean(1))}}


class Rule(anyshard.UpdateRule):
    state = ("sum",)

    def direction(self, gradient, sum):
        return spoiled("direction", sum.add_(gradient))

    def matrix(self, direction):
        return spoiled("matrix", direction / direction.norm())


class Square(anyshard.Layer):
    replaces = "mlp"

    def __init__(self, sizes):
        super().__init__()
        self.linear = torch.nn.Linear(sizes.hidden_size, sizes.hidden_size)

    def forward(self, x):
        return spoiled("forward", self.linear(x).tanh())
"""
SIGNS = {
    "raise": "ZeroDivisionError",
    "exit": "SystemExit",
    "backward": "ZeroDivisionError",
    "shape": "it must be a tensor of the shape",
    "nan": "the result of {}",
    "nan gradient": "the gradient of {}",
}
NAMES = {"terms": "Term.terms", "forward": "Square.forward", "direction": "Rule.direction", "matrix": "Rule.matrix"}
LAYOUTS = {
    "pp": {"pp": 2},
    "dp": {"zero_stage": 1, "micro_batch_size": 1, "overlap_grad_reduce": True, "ema_decay": 0.5},
    "fsdp": {"fsdp": True, "recompute_granularity": "full", "optimizer_cpu_offload": True},
    "tp": {"tp": 2, "sequence_parallel": True},
    "cp": {"cp": 2, "bitwise": True},
}


def job(folder, layout, case):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(CODE.format(case=case))
    return FLAGS | LAYOUTS[layout] | {"extension": str(folder / "mine.py"), "save": str(folder / "run")}


def outcomes(configs):
    found = []
    for config in configs:
        try:
            with anyshard.Trainer(config) as trainer:
                trainer.train()
            found.append(None)
        except (Exception, SystemExit) as error:
            found.append(f"{type(error).__name__}: {error}")
    return found


def saved(config):
    stored = open_checkpoint(config["save"])
    return stored.progress, {name: stored.read(name, dtype=torch.float32) for name in stored.pieces}


def check(cases, folder):
    """cases: a layout, where the mistake is, of which kind, and on which rank."""
    sound = {name: job(folder / name, name, (None, None, None)) | {"exit_interval": 2} for name, *_ in cases}
    configs = [job(folder / str(number), case[0], case[1:]) for number, case in enumerate(cases)]
    by_rank = anyshard.spawn(outcomes, 2, [*configs, *sound.values()])
    for case, config, *errors in zip(cases, configs, *by_rank):
        layout, place, how, rank = case
        assert all(SIGNS[how].format(NAMES.get(place)) in str(error) for error in errors), (case, errors)
        if how in ("raise", "backward"):
            assert 'mine.py", line' in errors[1 - rank], "the other ranks show the traceback"
        (progress, tensors), (expected_progress, expected) = saved(config), saved(sound[layout])
        assert progress == expected_progress and progress.iteration == 2, case
        assert_identical(tensors, expected)


def test_under_pipelines_and_replicas(tmp_path):
    cases = [("pp", "forward", "backward", 0), ("pp", "terms", "nan", 1), ("pp", "matrix", "shape", 0)]
    check([*cases, ("dp", "terms", "raise", 1), ("dp", "direction", "raise", 0), ("dp", "forward", "nan", 1)], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_in_every_place(layout, tmp_path):
    cases = [(layout, place, how, 1) for place in ("terms", "forward") for how in SIGNS]
    cases += [(layout, place, how, 1) for place in ("direction", "matrix") for how in ("raise", "shape", "nan")]
    check([*cases, (layout, "forward", "raise", 0), (layout, "callback", "raise", 1)], tmp_path)


@pytest.mark.slow
def test_the_command_shows_the_traceback_and_goes_on_once_the_file_is_mended(tmp_path):
    config = job(tmp_path / "job", "pp", ("forward", "raise", 1)) | {"nproc_per_node": 4}
    command = [sys.executable, "-m", "anyshard", "train", *as_argv(config)]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert failed.returncode == 1 and 'mine.py", line' in failed.stderr and "ZeroDivisionError" in failed.stderr
    assert saved(config)[0].iteration == 2
    file = Path(config["extension"])
    file.write_text("import os\nassert os.environ['RANK'] != '2', 'no licence'\n" + file.read_text())
    failed = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert failed.returncode == 2 and "AssertionError: no licence (line 2)" in failed.stderr
    file.write_text(CODE.format(case=(None, None, None)))
    subprocess.run(command, check=True, timeout=300, env=os.environ)
    assert saved(config)[0].iteration == 3
