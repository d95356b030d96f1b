"""An upcycled mixture starts as its dense model, under any layout, and resumes as any other run."""

import dataclasses
import random

import pytest
import torch

import anyshard
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.upcycle import upcycled
from anyshard.cli.main import main
from anyshard.config.architecture import Architecture
from anyshard.config.experts import ExpertConfig
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from tests.support import insides
from tests.support.models import VOCAB_SIZE, save_tiny_model
from tests.support.runs import AWKWARD, GPT2, assert_same_steps, run, run_all

RUN = {name: AWKWARD[name] for name in ("tokenizer_type", "mock_data", "seq_length", "quiet", "threads", "device")}
RUN |= {"vocab_size": VOCAB_SIZE - 1, "global_batch_size": 3, "train_iters": 2, "lr": 3e-3}
UPCYCLE = {"moe_use_upcycling": True, "num_experts": 6}
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upcycle")
    for name in ("llama", "llama-biased", "gpt2", "mixtral"):
        save_tiny_model(name, folder / name, num_hidden_layers=2)
    return folder


def first_loss(config):
    with anyshard.Trainer(config) as trainer:
        return trainer.step()["loss"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", {}),
        ("llama", {"moe_upcycling_granularity": 2, "ffn_hidden_size": 26, "moe_router_topk": 4, "moe_layer_freq": 2}),
        ("llama", {"moe_router_pre_softmax": True, "moe_router_topk": 6, "moe_shared_expert_intermediate_size": 9}),
        ("llama-biased", {"moe_ffn_hidden_size": 26, "moe_router_topk_scaling_factor": 2.5, **SIGMOID}),
        ("gpt2", {"moe_upcycling_granularity": 3, "moe_router_topk": 3}),
    ],
)
def test_the_first_step_has_the_dense_models_loss(folder, name, flags):
    dense = RUN | {"hf_model": folder / name}
    assert first_loss(dense | UPCYCLE | flags) == pytest.approx(first_loss(dense), rel=1e-6)


def test_weights_that_do_not_sum_to_one_are_made_up_for_and_named(folder):
    flags = {"hf_model": folder / "llama", "moe_router_pre_softmax": True, "init_method_std": 0}
    with anyshard.Trainer(RUN | UPCYCLE | flags) as trainer:
        assert any("do not sum to one" in note for note in insides.plan_of(trainer).notes)
        # A router of zeros gives each expert exactly its mean weight.
        assert trainer.step()["loss"] == pytest.approx(first_loss(RUN | {"hf_model": folder / "llama"}), rel=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_any_box_reads_only_its_parts_of_the_dense_matrices(seed):
    draw = random.Random(seed)
    parts, width = draw.randint(1, 3), draw.randint(1, 4)
    a = Architecture(1, 5, parts * width, 1, 1, 4, 7, 8, gated=True)
    dense, sizes = Initializer(seed).new_model(a), []
    gate, up, down = (dense.read(f"layers.0.{name}.weight") for name in ("gate", "up", "down"))
    expected = {
        "gate_up": torch.stack([gate.view(parts, width, 5), up.view(parts, width, 5)], dim=1).repeat(2, 1, 1, 1),
        "down": torch.stack(down.split(width, dim=1)).repeat(2, 1, 1) * parts,
    }

    def watched(piece):
        return dataclasses.replace(piece, copy_to=lambda box, out: (sizes.append(box.numel), piece.copy_to(box, out)))

    dense = dataclasses.replace(dense, pieces={name: [watched(*held)] for name, held in dense.pieces.items()})
    flags = ExpertConfig(num_experts=2 * parts, moe_ffn_hidden_size=width)
    mixture = upcycled(dense, flags.with_experts(a), Initializer(0))
    assert not sizes
    for name, whole in expected.items():
        starts = [draw.randrange(size) for size in whole.shape]
        box = Box(tuple(starts), tuple(draw.randint(1, size - start) for start, size in zip(starts, whole.shape)))
        sizes.clear()
        assert torch.equal(
            mixture.read(f"layers.0.experts.{name}.weight", box), whole[box.within(Box.whole(whole.shape))]
        )
        assert sum(sizes) == box.numel // box.size[0] * min(box.size[0], parts)
    router = mixture.read("layers.0.router.weight").view(2, parts, 5)
    assert torch.equal(router, router[:, :1].expand_as(router)) and not torch.equal(router[0], router[1])


def test_a_restart_resumes_and_the_export_is_a_mixture(folder, tmp_path):
    from transformers import AutoConfig

    run(RUN | {"hf_model": folder / "llama", "save": tmp_path / "dense"})
    line = RUN | UPCYCLE | {"load": tmp_path / "dense", "moe_upcycling_granularity": 2, "ffn_hidden_size": 26}
    expected, line = run(line).steps, line | {"save": tmp_path / "mixture"}
    assert expected[0]["loss"] == pytest.approx(first_loss(RUN | {"load": tmp_path / "dense", "finetune": True}))
    steps = run(line | {"exit_interval": 1}).steps + run(line | {"export_hf": tmp_path / "out"}).steps
    assert_same_steps(steps, expected)
    assert AutoConfig.from_pretrained(tmp_path / "out").model_type == "mixtral"
    with pytest.raises(InputError, match="holds the dense model"):
        anyshard.Trainer(line | {"save": tmp_path / "dense"})


@pytest.mark.slow
@pytest.mark.parametrize("form", ["megatron-legacy", "megatron-dist"])
def test_ranks_upcycle_a_megatron_checkpoint_as_one_process_does(tmp_path, form):
    run(GPT2 | {"num_layers": 2, "ffn_hidden_size": 36, "train_iters": 1, "save": tmp_path / "run"})
    assert main(["checkpoint", "convert", str(tmp_path / "run"), str(tmp_path / form), "--to", form, "--tp", "2"]) == 0
    dense = RUN | {"load": tmp_path / form, "hidden_dropout": 0, "attention_dropout": 0}
    line = dense | UPCYCLE | {"moe_upcycling_granularity": 2, "mtp_num_layers": 1}
    expected = run(line)
    assert expected.steps[0]["loss"] == pytest.approx(first_loss(dense | {"finetune": True}), rel=1e-6)
    for got in run_all(4, [line | {"ep": 4, "zero_stage": 3}, line | {"tp": 2, "pp": 2}]):
        assert_same_steps(got.steps, expected.steps)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("llama", {"moe_use_upcycling": False}, "add --moe-use-upcycling"),
        ("llama", {"num_experts": None}, "needs --num-experts"),
        ("llama", {"moe_upcycling_granularity": 3}, "52 channels cannot be cut into 3"),
        ("llama", {"moe_upcycling_granularity": 99}, "cannot be cut into 99"),
        ("llama", {"moe_upcycling_granularity": 2, "moe_ffn_hidden_size": 52}, "cannot be cut into 2 experts of 52"),
        ("llama", {"moe_upcycling_granularity": 4}, "a multiple of that"),
        ("llama", {"moe_upcycling_granularity": 2, "moe_use_upcycling": False}, "no effect without"),
        ("llama", {"ffn_hidden_size": 26}, "contradict"),
        ("llama", {"lora_rank": 2}, "cannot go with LoRA"),
        ("mixtral", {}, "has experts already"),
        (None, {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 1}, "needs a dense model"),
    ],
)
def test_what_cannot_be_upcycled_is_refused(folder, name, flags, message):
    with pytest.raises(InputError, match=message):
        anyshard.Trainer(RUN | UPCYCLE | {"hf_model": name and folder / name} | flags)
