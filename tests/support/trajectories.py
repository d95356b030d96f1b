"""Made-up trajectories of several turns, scored by a transformers model, and a learner that is fed with them."""

import dataclasses
import random

import torch

import anyshard
from anyshard.alignment.trajectory import Trajectory, Turn
from anyshard.data.prompts import Prompt
from tests.support.insides import gradient_boxes

TEMPERATURE, MOST_NEW_TOKENS = 0.7, 5


def made_up(prompts, samples, most_turns=3, seed=0):
    """A reply of the greatest length counts as cut. All prompts begin alike."""
    draw, made = random.Random(seed), []

    def ids(least, most):
        return [draw.randrange(1, 200) for _ in range(draw.randint(least, most))]

    for _ in range(prompts):
        prompt = Prompt({}, "", [7, 8, *ids(1, 4)])
        for _ in range(samples):
            replies = [ids(1, MOST_NEW_TOKENS) for _ in range(draw.randint(1, most_turns))]
            turns = [Turn(reply, [], "", len(reply) < MOST_NEW_TOKENS, ids(0, 3)) for reply in replies]
            made.append(Trajectory(prompt, turns, "stop", reward=round(draw.random(), 2)))
    return made


def joined(trajectory):
    """Return the ids after the prompt, up to the last reply's end, and a 1 for each that was drawn."""
    ids, drawn = [], []
    for turn in trajectory.turns:
        ids += turn.tokens + turn.observation
        drawn += [1] * len(turn.tokens) + [0] * len(turn.observation)
    end = len(ids) - len(trajectory.turns[-1].observation)
    return ids[:end], drawn[:end]


def distributions(model, trajectory):
    """-> [drawn tokens, vocabulary]: log-probabilities."""
    (ids, drawn), prompt = joined(trajectory), trajectory.prompt.ids
    logits = model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :]
    return (logits[torch.tensor(drawn).bool()] / TEMPERATURE).log_softmax(-1)


def log_probs(model, trajectory):
    return distributions(model, trajectory)[range(len(trajectory.tokens)), trajectory.tokens]


@torch.no_grad()
def drawn_by(model, trajectory):
    """Return it with the log-probabilities that this model would have drawn it with."""
    values = iter(log_probs(model, trajectory).tolist())
    turns = [dataclasses.replace(turn, log_probs=[next(values) for _ in turn.tokens]) for turn in trajectory.turns]
    return dataclasses.replace(trajectory, turns=turns)


def learn(config, trajectories, lag=0):
    """Return the record of one step on the trajectories, this rank's boxes of its last gradient, and the model."""
    with anyshard.RlTrainer(config) as trainer:
        run, prompts = trainer._run, len(trajectories) // config["samples_per_prompt"]
        record = trainer._recipe._learner.learn(run, trajectories, prompts, lag)
        held = [(name, box, tensor.numpy().copy()) for name, box, tensor in gradient_boxes(run.engine)]
        return record, held, run.engine.architecture


def learn_each(cases):
    return [learn(*case)[:2] for case in cases]
