"""Tiny models with a tokenizer, RL runs on real ranks, and gradients under transformers' names."""

import json
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.checkpoint.huggingface.write import huggingface_views
from anyshard.checkpoint.stored import Checkpoint, by_name, piece_in_memory
from anyshard.layout.boxes import Box
from tests.support.models import save_tiny_model
from tests.support.runs import join_boxes, run_all
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer

REWARDS = Path(__file__).parents[1] / "alignment" / "reward_functions.py"
QUESTIONS = ["the cat", "the cat sat on", "a", "in the end, an answer", "the dog", "why?", "the cat ran"]


def save_chat_model(folder, family="llama", head=None, seed=0, stop_ids=40, **changes):
    """One in seven ids ends a completion, so that their lengths differ."""
    model = save_tiny_model(family, folder, head, seed, vocab_size=VOCAB_SIZE, **changes)
    write_tokenizer(folder)
    stops = [0, *range(VOCAB_SIZE - 8 - stop_ids, VOCAB_SIZE - 8)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return model


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def rl_flags(folder):
    """Return the flags of a short run of the model in `folder / "policy"`, and write its prompts."""
    return {
        "hf_model": folder / "policy",
        "data_path": write_records(folder / "prompts.jsonl", [{"q": question} for question in QUESTIONS]),
        "input_key": "q",
        "quiet": True,
        "threads": 1,
        "reward_function": f"{REWARDS}:letters",
        "max_new_tokens": 5,
        "samples_per_prompt": 3,
        "global_batch_size": 5,
        "train_iters": 3,
        "lr": 1e-3,
        "adam_eps": 1e-4,
    }


def run_rl(processes, *configs):
    return run_all(processes, list(configs), anyshard.RlTrainer)


def assert_same_gradients(held, architecture, model, rel=1e-4):
    """Compare a run's boxes of gradients with those that autograd left in a transformers model."""
    tensors = join_boxes(held)
    pieces = by_name(piece_in_memory(name, Box.whole(tensor.shape), tensor) for name, tensor in tensors.items())
    gradients = Checkpoint("test", Path(), architecture, pieces)
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert norm > 1e-3
    views = huggingface_views(architecture)
    assert views.keys() == expected.keys()
    for name, view in views.items():
        gap = (view.assemble(gradients, torch.float32) - expected[name]).norm()
        assert gap <= rel * (expected[name].norm() + 0.01 * norm), name


PLAIN_SGD = {"optimizer": "sgd", "sgd_momentum": 0, "clip_grad": 0, "weight_decay": 0, "lr_decay_style": "constant"}

ON_FOUR_RANKS = [
    {"tp": 2, "pp": 2, "sequence_parallel": True},
    {"fsdp": True, "micro_batch_size": 1, "recompute_granularity": "full"},
    {"cp": 2, "zero_stage": 1},
]
ALONE_OR_NOT = [
    pytest.param(1, [{"micro_batch_size": 3}], id="alone"),
    pytest.param(4, ON_FOUR_RANKS, id="layouts", marks=pytest.mark.slow),
]
"""Processes, and the layouts under which a loss is to match its oracle."""


def trl_settings(folder, **settings):
    """What makes a TRL trainer take the steps of PLAIN_SGD, in float32."""
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "sgd",
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **settings,
    }


def train_with_trl(trainer):
    """Return each step's log, and leave the last step's gradients in the model."""
    from transformers import TrainerCallback

    kept = {}

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            kept.update({parameter: parameter.grad.clone() for parameter in trainer.model.parameters()})

    trainer.add_callback(Keep())
    trainer.train()
    for parameter, gradient in kept.items():
        parameter.grad = gradient
    return [log for log in trainer.state.log_history if "loss" in log]
