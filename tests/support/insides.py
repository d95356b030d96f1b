"""The few things that tests read from inside a trainer, since no public call shows them."""

from unittest import mock

import torch


def engine_of(trainer):
    return trainer._run.engine


def plan_of(trainer):
    return trainer._run.plan


def state(trainer):
    """Return this rank's boxes of the weights and the optimizer's state. 16-bit runs give their master weights."""
    engine = engine_of(trainer)
    engine.parameters.settle()
    return as_arrays(
        engine.parameters.resident() if engine.parameters.dtype == torch.float32 else engine.parameters.owned()
    )


def gradients(trainer):
    return as_arrays(gradient_boxes(engine_of(trainer)))


def gradient_boxes(engine):
    """Return the last step's gradients, for the elements that this rank updates."""
    return [held for bucket in engine.parameters.trainable for held in bucket.cut(bucket.own_gradients, bucket.updated)]


def unreported(trainer):
    """Keep what a test does to a trainer out of its records and its metrics file."""
    return mock.patch.object(trainer, "_emit")


def as_arrays(held):
    return [(name, box, tensor.detach().float().cpu().numpy().copy()) for name, box, tensor in held]
