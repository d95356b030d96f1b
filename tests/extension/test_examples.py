"""The manual's examples train as a plain loop over transformers does, under any layout."""

import contextlib
import io
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from tests.support.runs import as_argv, run_all

JOBS = {"added": ("confidence", "polar", "gated_conv"), "replaced": ("by_example", "lion")}
HELD_OUT = {"split": "80,20", "eval_iters": 1}


class Convolution(torch.nn.Module):
    """The manual's layer by other means, as an attention module of transformers."""

    def __init__(self, stored, prefix):
        super().__init__()
        for name in ("value.weight", "gate.weight", "taps", "out.weight"):
            self.register_parameter(name.partition(".")[0], torch.nn.Parameter(stored.read(prefix + name)))

    def forward(self, hidden_states, **_):
        values = F.linear(hidden_states, self.value).transpose(1, 2)
        mixed = F.conv1d(values, self.taps.T[:, None], padding=2, groups=len(self.value))[..., :-2].transpose(1, 2)
        return F.linear(mixed * F.linear(hidden_states, self.gate).sigmoid(), self.out), None


def examples_of(flags, count, which):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["data", "show", *as_argv(flags), "--samples", str(count), "--set", which, "--json"]) == 0
    rows = [{key: torch.tensor(v) for key, v in json.loads(line).items()} for line in out.getvalue().splitlines()]
    return [
        [{k: v[row["segment_ids"] == n] for k, v in row.items()} for n in set(row["segment_ids"].tolist()) - {0}]
        for row in rows
    ]


def measure(model, rows, job):
    """Return what is minimised, and what is reported."""
    picked, entropies = [], []
    for example in (example for row in rows for example in row):
        scored = example["loss_weights"] > 0
        log_probs = model(example["tokens"][None], use_cache=False).logits[0][scored].log_softmax(-1)
        picked.append(log_probs.gather(1, example["labels"][scored, None])[:, 0])
        entropies.append(-(log_probs.exp() * log_probs).sum(-1))
    loss, entropy = -torch.cat(picked).mean(), torch.cat(entropies).mean()
    if job == "added":
        return loss - 0.1 * entropy, {"loss": loss, "entropy": entropy, "sure": (torch.cat(picked).exp() > 0.5).sum()}
    by_example = -torch.stack([each.mean() for each in picked]).mean()
    return by_example, {"loss": by_example, "example_loss": by_example, "lm_loss": loss}


def replay(flags, job, start):
    """Return the records of the steps, and that of the last validation."""
    model = transformers.AutoModelForCausalLM.from_pretrained(flags["hf_model"])
    for layer in (0, 2) if job == "added" else ():
        model.model.layers[layer].self_attn = Convolution(start, f"layers.{layer}.GatedConv.")
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    momenta = {p: torch.zeros_like(p) for p in (matrices if job == "added" else model.parameters())}
    rest = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters() if p not in momenta]
    adam, rows, records = rest and torch.optim.AdamW(rest, lr=2e-3), examples_of(flags, 9, "train"), []
    for step in range(3):
        model.zero_grad()
        loss, record = measure(model, rows[3 * step : 3 * step + 3], job)
        loss.backward()
        records.append(record | {"grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)})
        with torch.no_grad():
            for p, momentum in momenta.items():
                if job == "added":
                    left, values, right = torch.linalg.svd(momentum.mul_(0.9).add_(p.grad).double(), False)
                    direction = left @ torch.diag(values / (values + values.max() / 10)) @ right
                else:
                    direction = momentum.lerp(p.grad, 0.1).sign()
                    momentum.lerp_(p.grad, 0.01)
                p -= 2e-3 * (direction + 0.1 * (p.ndim > 1) * p)
        if adam:
            adam.step()
    records.append({f"valid_{k}": v for k, v in measure(model, examples_of(flags, 3, "valid"), job)[1].items()})
    return [{key: value.item() for key, value in record.items()} for record in records]


@pytest.fixture(scope="module")
def jobs(flags, examples, tmp_path_factory):
    """Each job's flags, with what the oracle expects of it."""
    found = {}
    for job, names in JOBS.items():
        own = flags | HELD_OUT | {"extension": [examples[name] for name in names]}
        with anyshard.Trainer(own) as trainer:
            start = open_checkpoint(trainer.save(tmp_path_factory.mktemp(job)))
        found[job] = own, replay(flags | HELD_OUT, job, start)
    return found


def check(runs, expected, what):
    records = [*(step for run in runs for step in run.steps), runs[-1].validations[-1]]
    assert len(records) == len(expected)
    for record, wanted in zip(records, expected):
        assert {key: record[key] for key in wanted} == pytest.approx(wanted, rel=1e-4), what
        assert not [key for key in record if " " in key]
    runs[-1].tensors()


def test_each_step_under_another_layout_follows_the_oracle(jobs, tmp_path):
    layouts = {
        "added": [
            {"tp": 2, "sequence_parallel": True, "recompute_granularity": "full"},
            {"fsdp": True, "micro_batch_size": 1},
            {"cp": 2},
        ],
        "replaced": [{"pp": 2}, {"zero_stage": 2, "optimizer_cpu_offload": True}, {"tp": 2}],
    }
    configs = [
        jobs[job][0] | layout | {"save": tmp_path / job, "exit_interval": 1} for job in JOBS for layout in layouts[job]
    ]
    runs = run_all(2, configs)
    check(runs[:3], jobs["added"][1], "added")
    check(runs[3:], jobs["replaced"][1], "replaced")
    assert "momentum/layers.2.GatedConv.taps" in runs[2].saved and "exp_avg/embedding.weight" in runs[2].saved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "layouts"),
    [
        (1, [{}, {"recompute_granularity": "selective"}, {"activation_cpu_offload": True}, {"bitwise": True}]),
        (2, [{"pp": 2, "pipeline_schedule": name} for name in ("1f1b", "zero-bubble", "varuna", "gpipe")]),
        (2, [{"overlap_grad_reduce": True, "micro_batch_size": 1, "zero_stage": stage} for stage in range(4)]),
        (3, [{"tp": 3, "recompute_granularity": "selective"}, {"cp": 3}, {"pp": 3}, {"fsdp": True}]),
        (4, [{"tp": 2, "cp": 2, "sequence_parallel": True}, {"pp": 2, "fsdp": True, "recompute_granularity": "full"}]),
    ],
)
def test_whole_runs_follow_the_oracle(jobs, processes, layouts):
    cases = [(job, layout) for job in JOBS for layout in layouts]
    for (job, layout), run in zip(cases, run_all(processes, [jobs[job][0] | layout for job, layout in cases])):
        check([run], jobs[job][1], (job, layout))


def test_eval_reports_the_terms(jobs, flags, examples, capsys):
    words = [*as_argv(flags | HELD_OUT), "--extension", examples["confidence"], "--extension", examples["by_example"]]
    assert main(["eval", *words, "--json"]) == 0
    got, model = (
        json.loads(capsys.readouterr().out),
        transformers.AutoModelForCausalLM.from_pretrained(flags["hf_model"]),
    )
    rows = examples_of(flags | HELD_OUT, 3, "valid")
    expected = {key: value.item() for job in JOBS for key, value in measure(model, rows, job)[1].items()}
    assert {key: got[key] for key in expected} == pytest.approx(expected, rel=1e-5)
