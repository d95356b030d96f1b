"""Running tiny jobs on real processes, and comparing them."""

import json
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from tests.support import insides

# Nothing in it divides evenly, and its weights are large enough for a mistake to show.
AWKWARD = {
    "num_layers": 5,
    "hidden_size": 24,
    "ffn_hidden_size": 37,
    "num_attention_heads": 6,
    "group_query_attention": True,
    "num_query_groups": 2,
    "swiglu": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "disable_bias_linear": True,
    "init_method_std": 0.2,
    "tokenizer_type": "NullTokenizer",
    "vocab_size": 130,
    "mock_data": True,
    "seq_length": 17,
    "global_batch_size": 7,
    "train_iters": 10,
    "lr": 3e-3,
    "quiet": True,
    "threads": 1,
    "device": "cpu",
}
GPT2 = AWKWARD | {
    "swiglu": False,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "disable_bias_linear": False,
    "group_query_attention": False,
    "num_query_groups": None,
}
LATENT = {
    "multi_latent_attention": True,
    "group_query_attention": False,
    "num_query_groups": None,
    "qk_layernorm": True,
}
LATENT |= {"q_lora_rank": 9, "kv_lora_rank": 7, "qk_head_dim": 6, "qk_pos_emb_head_dim": 4, "v_head_dim": 5}
"""What gives AWKWARD latent attention."""


@dataclass
class Run:
    records: list
    saved: dict
    """The weights and optimizer state in a checkpoint of the run's end."""
    copies: list
    """Every rank's boxes of the same. A checkpoint holds each element once, and cannot show that copies agree."""
    gradients: list

    @property
    def steps(self):
        return [record for record in self.records if "loss" in record]

    @property
    def validations(self):
        return [record for record in self.records if "valid_loss" in record]

    def column(self, key):
        return [record[key] for record in self.steps]

    def tensors(self):
        join_boxes(self.copies)
        return {name: torch.from_numpy(values) for name, values in self.saved.items()}


def finished_run(trainer, records, folder):
    """Return this rank's part of the Run of a trainer that has trained."""
    with insides.unreported(trainer):
        stored = open_checkpoint(trainer.save(folder))
    first = not dist.is_initialized() or dist.get_rank() == 0
    saved = {name: stored.read(name, dtype=torch.float32).numpy() for name in stored.pieces if first}
    return Run(records, saved, insides.state(trainer), insides.gradients(trainer))


def train_each(configs, kind, folder):
    """Train one config after another on this rank."""
    runs = []
    for number, config in enumerate(configs):
        records = []
        with (kind or anyshard.Trainer)(config, [lambda _, record, records=records: records.append(record)]) as trainer:
            trainer.train()
            runs.append(finished_run(trainer, records, Path(folder, str(number))))
    return runs


def on_ranks(processes, train, *arguments):
    """Return the Runs of `train(*arguments, folder)`, with the boxes of all ranks."""
    with tempfile.TemporaryDirectory() as folder:
        alone = processes == 1
        by_rank = [train(*arguments, folder)] if alone else anyshard.spawn(train, processes, *arguments, folder)
    return [
        replace(runs[0], copies=[h for r in runs for h in r.copies], gradients=[h for r in runs for h in r.gradients])
        for runs in zip(*by_rank)
    ]


def run_all(processes, configs, kind=None):
    """Return a Run for each config. One start of the processes serves them all."""
    return on_ranks(processes, train_each, configs, kind)


def run(config, processes=None):
    fewest = config.get("pp", 1) * math.lcm(config.get("tp", 1) * config.get("cp", 1), config.get("ep", 1))
    return run_all(processes or fewest, [config])[0]


def join_boxes(held):
    """Put boxes together into whole tensors. Where they overlap, the copies must be identical."""
    tensors = {}
    for name in {name for name, _, _ in held}:
        boxes = [(box, torch.from_numpy(values)) for other, box, values in held if other == name]
        shape = [max(box.offset[axis] + box.size[axis] for box, _ in boxes) for axis in range(len(boxes[0][0].size))]
        whole = tensors[name] = torch.full(shape, torch.nan)
        for box, values in boxes:
            place = whole[tuple(slice(start, start + size) for start, size in zip(box.offset, box.size))]
            assert torch.equal(place[~place.isnan()], values[~place.isnan()]), f"the copies of {name} differ"
            place.copy_(values)
    return tensors


def assert_same_steps(steps, expected, rel=1e-4):
    assert [step["iteration"] for step in steps] == [step["iteration"] for step in expected]
    assert steps, "no step was taken"
    for key in ("loss", "grad_norm"):
        assert [step[key] for step in steps] == pytest.approx([step[key] for step in expected], rel=rel), key
    for key in ("learning_rate", "consumed_samples", "tokens"):
        assert [step[key] for step in steps] == [step[key] for step in expected], key


def assert_identical(tensors, expected):
    assert tensors.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(tensors[name], expected[name])] == []


def as_argv(flags):
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list | tuple) else [value]
            words += ["--" + name.replace("_", "-"), *map(str, values)]
    return words


def read_records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def read_steps(path):
    return [record for record in read_records(path) if "loss" in record]


def assert_on_the_curve(steps, config):
    """Check steps of a disturbed job, of which some may be repeats, against the undisturbed one-process run."""
    expected = run(config | {"exit_interval": max(step["iteration"] for step in steps)}, 1).steps
    assert {step["iteration"] for step in steps} == {step["iteration"] for step in expected}
    assert_same_steps(steps, [expected[step["iteration"] - 1] for step in steps])
