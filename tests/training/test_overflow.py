"""A non-finite loss or gradient never reaches the weights."""

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.errors import TrainingError
from tests.support.runs import AWKWARD

SMALL = AWKWARD | {"num_layers": 2, "train_iters": 4}


def poison_norm_gradient(trainer, value, when):
    norm = next(
        shard for shard in trainer._run.engine.parameters.params if shard.slots[0].name.endswith("mlp_norm.weight")
    )
    norm.parameter.register_hook(lambda gradient: gradient + value if when() else gradient)


def state(trainer):
    trainer._run.engine.parameters.settle()
    return torch.cat([held.tensor.float().flatten() for held in trainer._run.engine.parameters.resident()])


def overflow_on_one_rank(configs):
    outcomes = []
    for config in configs:
        with anyshard.Trainer(config) as trainer:
            if torch.distributed.get_rank() == 1:
                poison_norm_gradient(trainer, torch.inf, lambda trainer=trainer: trainer.iteration == 1)
            steps = []
            for _ in range(3):
                before, record = state(trainer), trainer.step()
                steps.append((record.get("skipped", False), torch.equal(before, state(trainer)), record["loss_scale"]))
            outcomes.append(steps)
    return outcomes


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    config = SMALL | {"pp": 2, "fp16": True, "initial_loss_scale": 64, "hysteresis": 1}
    variants = [{}, {"use_distributed_optimizer": True}, {"optimizer": "sgd"}, {"optimizer": "lamb"}]
    variants.append({"optimizer": "muon", "use_distributed_optimizer": True})
    for outcomes in anyshard.spawn(overflow_on_one_rank, 4, [config | variant for variant in variants]):
        assert outcomes == [[(False, False, 64), (True, True, 64), (False, False, 32)]] * len(variants)


@pytest.mark.parametrize(
    ("flags", "skips"), [({"bf16": True}, 3), ({"fp16": True, "initial_loss_scale": 4}, 6), ({"train_iters": 2}, 2)]
)
def test_endless_nan_ends_the_run_with_finite_weights(tmp_path, flags, skips):
    events = []
    config = SMALL | {"train_iters": 50, "max_skipped_steps": 3, "save": tmp_path, "save_interval": 1} | flags
    with anyshard.Trainer(config, [lambda _, record: events.append(record.get("event"))]) as trainer:
        poison_norm_gradient(trainer, torch.nan, lambda: True)
        with pytest.raises(TrainingError, match="not finite"):
            trainer.train()
        assert state(trainer).isfinite().all()
    checkpoint = open_checkpoint(tmp_path)
    assert events.count("skipped_step") == skips and checkpoint.progress.schedule_clock == 0
    assert all(checkpoint.read(name).isfinite().all() for name in checkpoint.pieces)
