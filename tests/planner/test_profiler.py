"""The profile and plan commands and --auto-layout, on real ranks."""

import contextlib
import dataclasses
import json
import os
import weakref
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.cli.main import main
from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.train import TrainConfig
from anyshard.launch.planning import describe_job
from anyshard.model import made_up
from anyshard.model.transformer import Transformer
from anyshard.planner import profiler
from anyshard.planner.bench import Bench, Subject
from anyshard.planner.job import Job
from anyshard.planner.machines import cpu_machine
from anyshard.planner.profile import read_profile, write_profile
from anyshard.state.param import WeightGradients
from tests.support.runs import AWKWARD, GPT2, LATENT, as_argv, assert_same_steps, read_steps, run, run_all

JOB = AWKWARD | {"train_iters": 2, "global_batch_size": 4}
SAMPLE = Path(__file__).with_name("profile-v1.json")
VARUNA = """--nstages 4 --chunk_size 4 --batch_size 16 --gpus_per_node 4 --no_morphing --num-layers 4 --hidden-size 32
    --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 --train-iters 100 --lr-decay-iters 100
    --data-path {0}/absent --distributed-backend gloo --vocab-file {0}/vocab.json --merge-file {0}/merges.txt
    --save {0}/run --save-interval 1000 --data-impl mmap --split 1000,0,0 --lr 0.00001 --min-lr 1e-5
    --lr-decay-style cosine --weight-decay 1e-2 --clip-grad 1.0 --use-cpu-initialization --warmup .05 --fp16 --varuna
    --profiling --threads 1"""


def profile_here(flags):
    config = TrainConfig.from_dict(flags)
    with contextlib.closing(World(config.parallel)) as world:
        job = describe_job(config)
        return job, profiler.profile_model(job, world, 0.0, lambda line: None)


def plans_of(capsys, *words):
    capsys.readouterr()
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_flags_of_every_plan_run_its_layout_whatever_the_line_said_before(tmp_path, capsys):
    before = {"pp": 2, "pipeline_schedule": "varuna", "layer_split": "1,4", "recompute_granularity": "full"}
    line, path = as_argv(JOB | before | {"use_distributed_optimizer": True}), tmp_path / "new" / "profile.json"
    assert main(["profile", *line, "--output", str(path), "--seconds-per-measurement", "0"]) == 0
    assert read_profile(path).machine.within != cpu_machine(1, 1).within
    plans = plans_of(capsys, "--profile-file", path, "--devices", 2)
    assert sorted((plan["tp"], plan["pp"], plan["dp"]) for plan in plans) == [(1, 1, 2), (1, 2, 1), (2, 1, 1)]
    assert [plan["step_seconds"] for plan in plans] == sorted(plan["step_seconds"] for plan in plans)
    configs, expected = [TrainConfig.from_argv(line + plan["flags"]) for plan in plans], run(JOB).steps
    for plan, config, result in zip(plans, configs, run_all(2, configs)):
        assert [result.steps[0][axis] for axis in ("tp", "pp", "dp")] == [plan["tp"], plan["pp"], plan["dp"]]
        assert config.parallel.recompute is None and config.parallel.micro_batch_size == plan["micro_batch_size"]
        assert config.parallel.use_distributed_optimizer == plan["distributed_optimizer"]
        assert_same_steps(result.steps, expected)

    automatic = {"auto_layout": True, "profile_file": path, "nproc_per_node": 2, "metrics_file": tmp_path / "steps"}
    assert main(["train", *as_argv(JOB | automatic)]) == 0
    assert_same_steps(steps := read_steps(tmp_path / "steps"), expected)
    assert all(steps[0][axis] == plans[0][axis] for axis in ("tp", "pp", "dp"))


def test_ranks_that_a_launcher_started_agree_on_an_automatic_layout(tmp_path):
    anyshard.spawn(anyshard.train, 3, JOB | {"auto_layout": True, "metrics_file": tmp_path / "steps"})
    assert_same_steps(steps := read_steps(tmp_path / "steps"), run(JOB).steps)
    assert steps[0]["tp"] * steps[0]["pp"] * steps[0]["dp"] == 3


def profile_as_a_host_of_one(argv):
    os.environ.update(LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    return main(argv)


def test_ranks_on_two_hosts_measure_the_link_between_them(tmp_path):
    flags = JOB | {"global_batch_size": 1, "output": tmp_path / "profile.json", "seconds_per_measurement": 0}
    assert anyshard.spawn(profile_as_a_host_of_one, 2, ["profile", *as_argv(flags)]) == [0, 0]
    machine, assumed = read_profile(tmp_path / "profile.json").machine, cpu_machine(1, 1)
    assert machine.devices_per_host == 1 and machine.between != assumed.between and machine.within == assumed.within


def test_varunas_line_writes_a_profile_with_adam_and_does_not_train(tmp_path, capsys):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    assert main(["train", *VARUNA.format(tmp_path).split()]) == 0
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["profile.json"]
    profile = read_profile(tmp_path / "run" / "profile.json")
    assert (profile.model["optimizer"], profile.model["dtype"], profile.global_batch_size) == ("adam", "float16", 16)
    assert all(measured.update_seconds > 0 for measured in profile.measurements)
    assert len(plans_of(capsys, "--profile-file", profile.path, "--devices", 4)) == 6


WIDE = {"hidden_size": 48, "ffn_hidden_size": 128, "seq_length": 64, "global_batch_size": 1}


@pytest.mark.parametrize(
    "flags",
    [
        AWKWARD | WIDE | {"optimizer": "lamb"},
        GPT2 | WIDE | {"optimizer": "sgd", "bf16": True},
        AWKWARD | WIDE | {"attention_dropout": 0, "hidden_dropout": 0, "fp16": True},
        AWKWARD | WIDE | {"lora_rank": 2},
        AWKWARD | WIDE | LATENT,
        pytest.param(
            AWKWARD | WIDE | {"attention_output_gate": True, "softmax_type": "learnable"}, marks=pytest.mark.slow
        ),
    ],
)
def test_the_estimate_of_a_blocks_memory_is_what_the_block_keeps(flags):
    job, profile = profile_here(flags)
    (measured,), machine = profile.measurements, profile.machine
    assert [section.name.split()[0] for section in measured.sections] == ["embedding", "block", "head"]
    cost = measured.sections[1].at(1)
    estimate = job.costs(machine.speeds, True, 1, False, [1]).layers[0].at(1)
    assert (estimate.kept, estimate.output) == pytest.approx((cost.kept, cost.output), rel=0.12)
    assert min(cost.forward, cost.backward, cost.recompute, measured.update_seconds, measured.norm_seconds) > 0


def test_each_kind_of_block_is_measured_and_a_shortened_sequence_is_scaled_up(monkeypatch):
    monkeypatch.setattr(profiler, "_LONGEST_PASS_SECONDS", 0.0)
    config = TrainConfig.from_dict(JOB)
    architecture = dataclasses.replace(
        describe_job(config).model.architecture, sliding_window=32, full_attention_layers=(1,)
    )
    job = Job(config, Transformer(architecture, 512), 1)
    with contextlib.closing(World(config.parallel)) as world:
        profile = profiler.profile_model(job, world, 0.0, lambda line: None)
    (measured,) = profile.measurements
    assert [section.name for section in measured.sections] == ["embedding", "windowed block", "block", "head"]
    layers = job.plans(profile.machine, 1, profile)[0].predictor.model.layers
    assert [layer.name for layer in layers[:3]] == ["windowed block", "block", "windowed block"]
    assert measured.seq_length == 128 and layers[1].at(1).kept == pytest.approx(4 * measured.sections[2].at(1).kept)


def test_only_one_section_is_held_at_a_time(monkeypatch):
    buffers, alive = [], []

    class Watched(made_up.Parameters):
        def __init__(self, *arguments):
            alive.append(sum(reference() is not None for reference in buffers))
            super().__init__(*arguments)
            buffers.extend(weakref.ref(shard) for shard in self.params)

    monkeypatch.setattr(made_up, "Parameters", Watched)
    profile_here(JOB | {"global_batch_size": 1})
    assert alive == [0, 0, 0]


def test_a_section_beyond_the_memory_limit_is_a_result(tmp_path, capsys):
    _, profile = profile_here(JOB | {"vocab_size": 20_000, "global_batch_size": 1, "memory_gib": 0.002})
    (measured,) = profile.measurements
    assert measured.out_of_memory == {"embedding": 1, "head": 1} and measured.sections[1].passes
    write_profile(profile, tmp_path / "profile.json")
    assert plans_of(capsys, "--profile-file", tmp_path / "profile.json", "--devices", 1)


def test_an_allocation_that_fails_ends_the_sizes():
    def run_section(hidden, size):
        torch.empty(1 << 58 if size > 2 else 1)
        return hidden.exp()

    subject = Subject(run_section, lambda size: (torch.ones(size, 256), size), WeightGradients())
    bench = Bench(torch.device("cpu"), Group(), seconds=1000.0, model_bytes=0)
    passes, too_large = bench.section(subject, [1, 2, 4, 8], room=1e30)
    assert ({size: cost.kept for size, cost in passes.items()}, too_large) == ({1: 1024, 2: 2048}, 4)
    assert bench.section(subject, [1, 2], room=passes[1].kept + passes[1].working)[1] == 2


def test_a_profile_of_version_2_is_planned(capsys):
    assert plans_of(capsys, "--profile-file", SAMPLE.with_name("profile-v2.json"), "--devices", 2)


def test_measured_times_reach_the_plan(tmp_path, capsys):
    profile = read_profile(SAMPLE)
    (alone, *_) = profile.nearest(1, 1)
    alone = dataclasses.replace(alone, update_seconds=0.0, norm_seconds=0.0)
    write_profile(dataclasses.replace(profile, measurements=(alone,)), tmp_path / "profile.json")
    (plan,) = plans_of(capsys, "--profile-file", tmp_path / "profile.json", "--devices", 1, "--micro-batch-size", 2)
    embedding, block, head = (section.passes[2].forward + section.passes[2].backward for section in alone.sections)
    assert plan["step_seconds"] == pytest.approx(2 * (embedding + 5 * block + head))


@pytest.mark.parametrize("command", [["train", "--auto-layout"], ["plan", "--devices", "2"]])
@pytest.mark.parametrize(("change", "named"), [({"num_layers": 3}, "num_layers 5, not 3"), ({"bf16": True}, "dtype")])
def test_a_profile_of_another_model_is_refused_by_name(command, change, named, capsys):
    assert main([*command, *as_argv(JOB | change), "--profile-file", str(SAMPLE)]) == 2
    message = capsys.readouterr().err
    assert f"{SAMPLE} is a profile of another model: a transformer with 5 layers of 24" in message and named in message


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "is not a profile, or is cut short"),
        (lambda text: "[]", "is not a profile"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version 99; upgrade"),
        (lambda text: text.replace('"tp": 1', '"tp": 0'), "is zero"),
        (lambda text: text.replace('"kept": ', '"kept": -'), "is damaged: kept cannot be -"),
        (lambda text: text.replace('"latency"', '"delay"'), "is damaged: within has the field 'delay'"),
        (lambda text: text.replace('"num_heads": 6', '"num_heads": "6"'), "not the profile of a transformer"),
        (lambda text: text.replace('"seq_length": 17', '"seq_length": "17"'), "not the profile of a transformer"),
    ],
)
def test_a_damaged_profile_is_refused(damage, message, tmp_path, capsys):
    (tmp_path / "profile.json").write_text(damage(SAMPLE.read_text()))
    assert main(["plan", "--profile-file", str(tmp_path / "profile.json"), "--devices", "2"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("profile --num-layers 2", "needs --output"),
        ("profile --output .", "cannot be written"),
        ("profile --output p.json --nonsense", "unknown flag --nonsense"),
        ("train --profiling", "under --save"),
        ("plan --devices 2", "needs a model"),
        ("plan --devices 2 --profile-file absent.json", "cannot be read"),
        (f"plan --profile-file {SAMPLE}", "needs --devices"),
        (f"plan --profile-file {SAMPLE} --devices 2 --memory-gib 0.0001", "nothing fits in 0.0001 GiB"),
        (f"plan --profile-file {SAMPLE} --devices 2 --pp 7", "no layout on 2 devices"),
        (f"plan --profile-file {SAMPLE} --devices 2 --seq-length 16", "seq_length 17, not 16"),
        (f"plan --profile-file {SAMPLE} --devices 2 --machine h100", "drop them, or --profile-file"),
        (f"plan --profile-file {SAMPLE} --devices 2 --timeline step.txt", ".png"),
    ],
)
def test_bad_input_gets_one_message(line, message, capsys):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err


def test_people_get_a_table_flags_and_a_timeline(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    line = f"plan --profile-file {SAMPLE} --devices 2 --pp 2 --pipeline-schedule varuna --micro-batch-size 1"
    assert main([*line.split(), "--timeline", str(tmp_path / "step.svg")]) == 0
    printed = capsys.readouterr().out
    assert " 1  --tp 1 --pp 2 --nproc-per-node 2 --micro-batch-size 1 --pipeline-schedule varuna" in printed
    first, last = (line[8:].upper() for line in printed.splitlines() if line.startswith("rank "))
    assert first.index("F") < last.index("F") and last.index("B") < first.index("B") and "R" in set(first) - set(last)
    assert "recomputation" in (tmp_path / "step.svg").read_text()


def test_a_cluster_is_sized_without_a_profile(capsys):
    model = "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --vocab-size 32000 --seq-length 2048 --bf16"
    line = [*model.split(), "--global-batch-size", 64, "--devices", 16, "--tp", 2]
    slow, fast = (plans_of(capsys, *line, "--peak-tflops", peak, "--memory-gib", 40)[0] for peak in (100, 300))
    operations = 6 * (12 * 32 * 4096**2 + 32000 * 4096) * 64 * 2048
    assert 0.35 < operations / (16 * 100e12) / slow["step_seconds"] < 0.7
    assert fast["step_seconds"] < slow["step_seconds"] / 2 and fast["memory_bytes"] <= 40 << 30
    assert "--nproc-per-node" not in fast["flags"]
