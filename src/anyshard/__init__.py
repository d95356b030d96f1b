"""Train large language models under any tensor x pipeline x data layout, and change it at will.

The names here are the whole public API. Everything in the subpackages may change between releases.
"""

import importlib
from typing import Any

# Imported on first use, so that the command line answers --help without loading torch.
_HOMES = {
    "Algorithm": "alignment.algorithm",
    "AnyshardError": "errors",
    "Family": "extension.kinds",
    "Generator": "inference.generator",
    "CutPoint": "own.task",
    "InputError": "errors",
    "Layer": "extension.layer",
    "Objective": "extension.kinds",
    "Request": "inference.requests",
    "Sampling": "inference.requests",
    "Split": "model.split_modules.plan",
    "Task": "own.task",
    "TaskTrainer": "training.task_trainer",
    "RlConfig": "config.alignment",
    "RlTrainer": "alignment.trainer",
    "Rollouts": "alignment.rollouts",
    "TrainConfig": "config.train",
    "Trainer": "training.trainer",
    "UpdateRule": "extension.kinds",
    "WeightSync": "inference.sync",
    "evaluate": "launch.jobs",
    "load_weights": "own.weights",
    "parse_args": "config.script",
    "spawn": "launch.local",
    "stream_weights": "inference.stream",
    "train": "launch.jobs",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return sorted(__all__)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'anyshard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"anyshard.{_HOMES[name]}"), name)
