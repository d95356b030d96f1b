"""The planner's figures for Muon, against what an engine allocates and what PyTorch counts."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import anyshard
from anyshard.cli.main import main
from anyshard.config.train import TrainConfig
from anyshard.cost.machine import Link, Speeds
from anyshard.layout.grid import Layout
from anyshard.optim.update import Rates, Update
from anyshard.planner.choice import Choice
from anyshard.planner.job import Job
from anyshard.planner.machines import this_machine
from anyshard.planner.timing import Predictor
from tests.support import insides
from tests.support.runs import AWKWARD

MIXTURE = AWKWARD | {"num_layers": 4, "hidden_size": 96, "ffn_hidden_size": 64, "num_experts": 8, "optimizer": "muon"}
SPEEDS = Speeds(1e9, 1e30, 0)


def predictor(model, flags, devices):
    config = TrainConfig.from_dict(flags)
    free = Link.plain(0, 1e30)
    machine = dataclasses.replace(this_machine(config.parallel, "float32"), speeds=SPEEDS, within=free, between=free)
    machine = dataclasses.replace(machine, cores=devices, devices_per_host=devices)
    return Predictor(Job(config, model, 8).costs(SPEEDS, True, 1, False, [1]), machine, devices, 8)


@pytest.mark.parametrize("groups", [(), "*.down.*:optimizer=adam"])
def test_state_and_arithmetic_are_those_of_the_engine(groups):
    flags = MIXTURE | {"param_groups": groups}
    with anyshard.Trainer(flags) as trainer:
        engine = insides.engine_of(trainer)
        state = sum(held.tensor.nbytes for held in engine.parameters.optimizer_state.boxes(counted_only=True))
        # The first product of a process may try a route out.
        for number in (1, 2):
            with FlopCounterMode(display=False) as counter, torch.no_grad():
                engine._rule(engine.parameters.optimizer_state, Update(number, Rates(0, 0, 0), *torch.tensor([1.0, 0])))
        whole = engine._rule._matrices._memory.nbytes
    alone = Choice(Layout(layer_split=(4,)), 1)
    memory = predictor(engine.model, flags, 1).memory(alone)
    assert memory.optimizer == pytest.approx(state)
    assert 3 * whole <= memory.activations + memory.buffers <= 5 * whole
    for ranks in (1, 4):
        choice = Choice(Layout(dp=ranks, layer_split=(4,)), 1)
        muon, adam = (predictor(engine.model, flags | {"optimizer": name}, ranks) for name in ("muon", "adam"))
        assert muon.seconds(choice) - adam.seconds(choice) == pytest.approx(counter.get_total_flops() / 1e9 / ranks)


def test_the_profile_of_a_users_model_is_priced_without_its_shapes(tmp_path, capsys):
    profile, seconds = json.loads((Path(__file__).parent / "profile-v2.json").read_text()), {}
    for optimizer in ("adam", "muon"):
        profile["model"] = {"task": [], "tied": 0, "dtype": "float32", "optimizer": optimizer}
        (tmp_path / "profile.json").write_text(json.dumps(profile))
        assert main(["plan", "--profile-file", str(tmp_path / "profile.json"), "--devices", "1", "--json"]) == 0
        seconds[optimizer] = json.loads(capsys.readouterr().out)[0]["step_seconds"]
    assert seconds["adam"] < seconds["muon"] < 2 * seconds["adam"]
