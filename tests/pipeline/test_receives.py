"""The executor's own traffic under NCCL's worst case, in which a transfer stops its rank until the peer joins it."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from anyshard.pipeline.executor import Executor
from anyshard.pipeline.receives import receives_before
from anyshard.pipeline.schedules import actions_of_rank
from anyshard.state.param import WeightGradients
from anyshard.training.trainer import Trainer
from tests.support.runs import AWKWARD, assert_same_steps, run, run_all


class Stage:
    def __call__(self, hidden, batch):
        return torch.zeros(())

    def empty_input(self, batch):
        return torch.zeros(())

    empty_output = empty_input


def traffic(name, pp, virtual, micro_batches, rank, in_common_order):
    """Return the transfers that a rank starts, in order, each as its sender and direction."""
    started = []

    def link(sender, step):
        def start(tensor, peer):
            started.append((sender, step))
            return lambda: None

        return SimpleNamespace(start_send=start, start_receive=start)

    layout = SimpleNamespace(pp=pp, virtual=virtual, num_stages=pp * virtual)
    mesh = SimpleNamespace(layout=layout, at=SimpleNamespace(pp=rank), link=link, device=torch.device("cpu"))
    shape, stages = (name, pp, virtual, micro_batches, rank), dict.fromkeys(range(pp * virtual), Stage())
    posts = receives_before(*shape) if in_common_order else ()
    actions, batches = actions_of_rank(*shape), [None] * micro_batches
    Executor(mesh, stages, WeightGradients(), actions, batches, lambda *_: None, not in_common_order, posts).run()
    return started


def finishes_if_transfers_block(name, pp, virtual, micro_batches, in_common_order=True):
    left = [traffic(name, pp, virtual, micro_batches, rank, in_common_order)[::-1] for rank in range(pp)]
    while True:
        for rank, step in itertools.product(range(pp), (1, -1)):
            ends = left[rank], left[(rank + step) % pp]
            if all(end[-1:] == [(rank, step)] for end in ends):
                for end in ends:
                    end.pop()
                break
        else:
            return not any(left)


@pytest.mark.parametrize("name", ["1f1b", "gpipe", "zero-bubble", "varuna", "forward"])
def test_no_schedule_needs_a_transfer_to_run_beside_anything(name):
    for shape in itertools.product([2, 3, 4], [1] if name == "varuna" else [1, 2], [0, 1, 3, 7]):
        assert finishes_if_transfers_block(name, *shape), shape


def test_posting_as_early_as_gloo_allows_would_hang():
    assert not finishes_if_transfers_block("1f1b", 2, 1, 1, in_common_order=False)


class InCommonOrder(Trainer):
    def train(self):
        # Only the choice of order reads this; the groups are made, and stay gloo's.
        self._run.engine.mesh.backend = "nccl"
        super().train()


def test_the_common_order_gives_the_one_process_run():
    config = AWKWARD | {"train_iters": 2, "split": "9,1,0", "eval_iters": 1}
    layout, expected = {"pp": 2, "micro_batch_size": 1, "ddp_bucket_size": 1500}, run(config)
    choices = [("1f1b", False), ("interleaved", True), ("zero-bubble", True), ("varuna", False)]
    configs = [config | layout | {"pipeline_schedule": s, "use_distributed_optimizer": shared} for s, shared in choices]
    for got in run_all(4, configs, InCommonOrder):
        assert_same_steps(got.steps, expected.steps)
        assert got.validations[-1]["valid_loss"] == pytest.approx(expected.validations[-1]["valid_loss"], rel=1e-4)
        assert got.tensors().keys() == expected.tensors().keys()
