"""Runs on a GPU, with its default kernels, against the same runs on the CPU."""

import json

import pytest
import torch

import anyshard
from anyshard.cli.main import main
from anyshard.config.environment import usable_memory
from anyshard.objectives.causal import CrossEntropy
from anyshard.optim.update import Rates
from drills.features import DECODER_TASKS, ENCODER_TASKS, model_folder, write_data
from tests.support.models import DECODERS, MODELS
from tests.support.ranks import train_as_hosts
from tests.support.runs import AWKWARD, GPT2, LATENT, as_argv, assert_identical, assert_same_steps, run, run_all
from tests.support.tasks import FLAGS, run_tasks, tied_task

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_fallback")]
GPU, CPU = {"device": "cuda"}, {"device": "cpu"}
# A rounding error in a tiny gradient moves Adam by a whole step, unless its epsilon damps that.
SHORT = {"train_iters": 3, "adam_eps": 1e-4}
FUSED = AWKWARD | SHORT | {"kv_channels": 16, "attention_dropout": 0, "seq_length": 300, "bf16": True}
PACKED = {"reset_attention_mask": True, "reset_position_ids": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("gpu"))
    return folder


def task_flags(folder, family, task):
    data, flags = (DECODER_TASKS | ENCODER_TASKS)[task]
    common = {"hf_model": model_folder(folder, family), "data_path": folder / f"{data}.jsonl", "seq_length": 33}
    common |= {"global_batch_size": 5, "lr": 1e-3, "attention_dropout": 0.1, "hidden_dropout": 0.1, "quiet": True}
    return common | SHORT | flags


@pytest.mark.parametrize("family", MODELS)
def test_every_family(folder, family):
    flags = task_flags(folder, family, "sft" if family in DECODERS else "masked-lm")
    assert_same_steps(run(flags | GPU).steps, run(flags | CPU).steps)


@pytest.mark.parametrize("packing", [{}, PACKED], ids=["whole", "packed"])
@pytest.mark.parametrize(
    "more",
    [
        LATENT | {"kv_channels": None, "qk_head_dim": 128, "qk_pos_emb_head_dim": 64, "v_head_dim": 128},
        {"softmax_type": "learnable", "kv_channels": 64, "window_size": [127, 0], "window_attn_skip_freq": "2"},
        {"kv_channels": 256, "attention_output_gate": True},
    ],
    ids=["latent", "sinks", "wide"],
)
def test_attentions_variants_at_their_real_widths(more, packing):
    flags = FUSED | more | packing
    assert_same_steps(run(flags | GPU).steps, run(flags | CPU).steps, rel=5e-2)


@pytest.mark.parametrize("task", DECODER_TASKS | ENCODER_TASKS)
def test_every_objective(folder, task):
    flags = task_flags(folder, "llama" if task in DECODER_TASKS else "bert", task)
    assert_same_steps(run(flags | GPU).steps, run(flags | CPU).steps)


@pytest.mark.parametrize(
    "more",
    [
        {"lora_rank": 2, "lora_dropout": 0.1},
        {"optimizer": "lamb"},
        {"optimizer": "muon", "param_groups": "*.key.*:optimizer=adam,lr-mult=2"},
        {"optimizer": "muon", "optimizer_cpu_offload": True},
        {"recompute_granularity": "full"},
        {"recompute_granularity": "selective"},
        {"optimizer_cpu_offload": True, "optimizer": "lamb"},
        {"activation_cpu_offload": True},
        {"kernels": "reference"},
        {"kernels": "reference", "compile": True},
    ],
    ids=str,
)
def test_other_features(more):
    assert_same_steps(run(GPT2 | SHORT | GPU | more).steps, run(GPT2 | SHORT | more | {"compile": False}).steps)


def test_a_users_own_model():
    ours, expected = run_tasks(1, [(tied_task, FLAGS | GPU), (tied_task, FLAGS | CPU)])
    assert_same_steps(ours.steps, expected.steps)


@pytest.mark.parametrize("more", [{}, PACKED, {"window_size": [40, 0]}, {"attention_dropout": 0.1}], ids=str)
@pytest.mark.parametrize("precision", [{}, {"bf16": False, "fp16": True, "initial_loss_scale": 1024}], ids=str)
def test_each_attention_route_follows_float32(precision, more):
    ours, expected = run(FUSED | more | precision | GPU), run(FUSED | more | {"bf16": False})
    assert ours.column("loss") == pytest.approx(expected.column("loss"), rel=5e-3)
    assert ours.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=5e-2)


def test_fp8_follows_bf16():
    flags = FUSED | GPU | {"hidden_size": 1024, "ffn_hidden_size": 1030, "kv_channels": 176, "init_method_std": 0.02}
    narrow, wide = (run(flags | {"num_layers": 2, "lr": 1e-4, "fp8": choice}) for choice in (True, False))
    assert narrow.column("loss") == pytest.approx(wide.column("loss"), rel=0.02)
    assert narrow.column("grad_norm") == pytest.approx(wide.column("grad_norm"), rel=0.1)
    assert narrow.column("loss") != wide.column("loss")


@pytest.mark.parametrize("model", [AWKWARD, GPT2], ids=["llama", "gpt2"])
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}, {"cp": 2, "fsdp": True}], ids=str)
def test_ranks_that_share_a_gpu_over_gloo(model, layout):
    flags = model | SHORT
    assert_same_steps(run(flags | GPU | layout | {"distributed_backend": "gloo"}).steps, run(flags).steps)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, {"tp": 3, "sequence_parallel": True}),
        (2, {"use_distributed_optimizer": True, "ddp_bucket_size": 3000}),
        (2, {"pp": 2, "pipeline_schedule": "interleaved"}),
        (2, {"pp": 2, "pipeline_schedule": "zero-bubble"}),
        (2, {"zero_stage": 2}),
        (2, {"fsdp": True, "optimizer_cpu_offload": True, "activation_cpu_offload": True}),
        (4, {"fsdp": True, "shard_size": 2}),
        (4, {"cp": 4, "fsdp": True}),
        (8, {"tp": 2, "pp": 2, "sequence_parallel": True, "use_distributed_optimizer": True}),
    ],
    ids=str,
)
def test_real_nccl(ranks, layout, tmp_path):
    flags = AWKWARD | SHORT | {"micro_batch_size": 2}
    steps = train_as_hosts(flags | GPU | layout | {"distributed_backend": "nccl"}, ranks, tmp_path)
    assert_same_steps(steps, run(flags).steps)


@pytest.mark.parametrize("more", [{}, PACKED, {"window_size": [40, 0]}, {"attention_dropout": 0.1}], ids=str)
def test_each_attention_route_takes_strips(more):
    ours, expected = run(FUSED | more | GPU | {"cp": 4, "distributed_backend": "gloo"}), run(FUSED | more | GPU)
    assert_same_steps(ours.steps, expected.steps, rel=2e-2)


def test_bitwise_runs_are_identical_whatever_is_sharded_or_offloaded():
    flags = FUSED | GPU | {"bitwise": True, "micro_batch_size": 2, "distributed_backend": "gloo"}
    offloaded = {"optimizer_cpu_offload": True, "activation_cpu_offload": True}
    layouts = [{}, {"pp": 2}, {"fsdp": True, "recompute_granularity": "selective"} | offloaded]
    expected, *others = run_all(2, [flags | layout for layout in layouts])
    for got in others:
        assert_identical(got.tensors(), expected.tensors())


@pytest.mark.timeout(1200)
def test_an_8b_model_trains_whole_on_one_card_with_its_optimizer_on_the_host():
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30 or usable_memory() < 110 * 2**30:
        pytest.skip("needs a card of 80 GB, and 110 GiB on the host")
    shape = {"num_layers": 32, "hidden_size": 4096, "ffn_hidden_size": 14336, "num_attention_heads": 32}
    shape |= {"num_query_groups": 8, "vocab_size": 128255, "untie_embeddings_and_output_weights": True}
    flags = {"seq_length": 4096, "global_batch_size": 2, "train_iters": 6, "lr": 1e-5, "init_method_std": 0.02}
    flags |= {"bf16": True, "optimizer_cpu_offload": True, "attention_dropout": 0, "hidden_dropout": 0, "threads": None}
    with anyshard.Trainer(AWKWARD | GPU | shape | flags) as trainer:
        weights = [param.parameter for param in trainer._run.engine.parameters.params if param.parameter.ndim == 2]
        before = [weight.sum(dim=0) for weight in weights]
        losses = [trainer.step()["loss"] for _ in range(6)]
        assert not any(torch.equal(weight.sum(dim=0), row) for weight, row in zip(weights, before))
    assert max(losses) < 1.1 * losses[0]
    assert torch.cuda.max_memory_allocated() < 70 * 2**30


@pytest.mark.parametrize("precision", [{}, {"bf16": True}], ids=str)
def test_a_background_save_resumes_exactly(tmp_path, precision):
    flags = AWKWARD | GPU | precision | {"deterministic_mode": True}
    halves = flags | {"save": tmp_path, "async_save": True, "exit_interval": 5}
    # In a process of its own, since --deterministic-mode stays on in the process that asked for it.
    whole, _, resumed = anyshard.spawn(run_all, 1, 1, [flags, halves, halves])[0]
    assert_identical(resumed.tensors(), whole.tensors())


def test_a_checkpoint_goes_from_a_gpu_to_the_cpu(tmp_path):
    flags = AWKWARD | SHORT | {"save": tmp_path}
    steps = run(flags | GPU | {"exit_interval": 2}).steps + run(flags | {"tp": 2}).steps
    assert_same_steps(steps, run(AWKWARD | SHORT).steps)


@pytest.mark.parametrize(
    "more",
    [
        {},
        PACKED,
        {"attention_dropout": 0.1, "lora_rank": 2},
        {"optimizer_cpu_offload": True, "activation_cpu_offload": True},
    ],
    ids=str,
)
def test_a_step_never_waits_for_the_gpu(more):
    assert_never_waits(FUSED | GPU | more)


def assert_never_waits(flags):
    with anyshard.Trainer(flags) as trainer:
        trainer.step()
        batches = trainer._recipe.batches(trainer._run, range(7, 14))
        torch.cuda.set_sync_debug_mode("error")
        try:
            figures = trainer._run.engine.launch_step(batches, CrossEntropy(), Rates(1e-3, 1e-3, 0.1), 2, 1.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert figures.tolist()[1] == sum(batch.real_tokens for batch in batches)


def test_doctor_finds_nothing_wrong(capfd):
    assert main(["doctor", *as_argv(FUSED | GPU), "--json"]) == 0
    findings = json.loads(capfd.readouterr().out)["findings"]
    assert [(f["verdict"], "Triton for norms" in f["text"]) for f in findings if f["check"] == "kernels"] == [
        ("ok", True)
    ]


def test_profile_shows_the_gpus_time(tmp_path, capfd):
    flags = {"profile": True, "profile_step_start": 1, "profile_step_end": 3, "profile_dir": tmp_path}
    run(FUSED | GPU | flags)
    parts, kernels = capfd.readouterr().err.split("compute  communication")[1].split("The longest kernels")
    _, compute, communication, bubble, optimizer, _, _ = map(float, parts.splitlines()[1].split())
    assert compute > optimizer >= 0 and communication == bubble == 0 and len(kernels.splitlines()) > 10
    assert "add_norm_backward" in (tmp_path / "rank-00000.json").read_text(errors="replace")
