"""Recording what a trainer's optimizer was given, so that torch.optim can be given the same."""

from dataclasses import dataclass

import torch

import anyshard
from tests.support import insides
from tests.support.runs import join_boxes


@dataclass
class Course:
    """Whole tensors by their logical names."""

    start: dict
    gradients: list
    """Of each step, clipped as torch clips."""
    end: dict
    """With the optimizer's state."""
    records: list


def recorded_course(config):
    """Train in this process."""
    with anyshard.Trainer(config) as trainer:
        parameters, gradients = insides.engine_of(trainer).parameters, []
        update = parameters.update

        def recording(rule):
            step = join_boxes(insides.gradients(trainer))
            norm = torch.cat([gradient.flatten() for gradient in step.values()]).double().norm()
            gradients.append({name: gradient / max(1, float(norm) + 1e-6) for name, gradient in step.items()})
            update(rule)

        parameters.update = recording
        start = join_boxes(insides.state(trainer))
        records = [trainer.step() for _ in range(config["train_iters"])]
        return Course(start, gradients, join_boxes(insides.state(trainer)), records)


def replay(course, weights, optimizers):
    """weights: by name, the tensors that the optimizers hold. Returns them after all steps."""
    for gradients in course.gradients:
        for name, weight in weights.items():
            weight.grad = gradients[name].clone()
        for optimizer in optimizers:
            optimizer.step()
    return weights


def trained_copies(course):
    return {name: course.start[name].clone() for name in course.gradients[0]}


def assert_same_change(course, expected, rel):
    """Compare how far each tensor has moved, which its own size would hide."""
    for name, weight in expected.items():
        gap, moved = (course.end[name] - weight).norm(), (weight - course.start[name]).norm()
        assert gap <= rel * moved + 1e-7 * weight.norm(), f"{name} is off by {gap / moved:.2g} of its change"
