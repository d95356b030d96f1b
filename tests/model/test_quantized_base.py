"""LoRA on a base of 4 or 8 bits, against QLoRA's formula and a plain run on the rounded weights."""

import dataclasses
import random
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.quantized_base import as_computed, with_codes
from anyshard.config.lora import Lora
from anyshard.kernels.quantized_base import dequantize, quantize
from anyshard.layout.boxes import Box
from tests.support import insides
from tests.support.models import save_tiny_model
from tests.support.runs import AWKWARD, assert_identical, assert_same_steps, run, run_all

FLAGS = {"mock_data": True, "seq_length": 9, "global_batch_size": 3, "train_iters": 2, "lr": 0.02, "quiet": True}
FLAGS |= {"lora_rank": 3, "eval_iters": 0, "threads": 1}


def paper_levels(bits):
    if bits == 8:
        return torch.arange(-127, 128) / 127
    edge, normal = 1 - (1 / 30 + 1 / 32) / 2, torch.distributions.Normal(0.0, 1.0)
    sides = [normal.icdf(torch.linspace(edge, 0.5, count + 1, dtype=torch.float64))[:-1] for count in (7, 8)]
    return (torch.cat([-sides[0], torch.zeros(1), sides[1].flip(0)]) / sides[1][0]).float()


def rounded(values, bits):
    """Along the last dimension."""
    blocks, table = [], paper_levels(bits)
    for block in values.split(64, dim=-1):
        largest = block.abs().amax(dim=-1, keepdim=True)
        blocks.append(table[(block[..., None] / largest[..., None] - table).abs().argmin(dim=-1)] * largest)
    return torch.cat(blocks, dim=-1)


def round_model(model, bits):
    """Blocks run along the inputs, except in the projections that tensor parallelism cuts there."""
    for name, weight in model.named_parameters():
        if "proj" in name and ".layers." in name and "bias" not in name:
            turned = "o_proj" in name or "down_proj" in name
            weight.data = rounded(weight.data.mT, bits).mT.contiguous() if turned else rounded(weight.data, bits)
    return model


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_go_to_the_nearest_level_and_stay_there(bits):
    values = torch.randn(3, 7, 150, generator=torch.Generator().manual_seed(bits))
    values[0, 0, :64] = 0
    codes = quantize(values, bits)
    restored = dequantize(codes, bits, 150, torch.float32)
    torch.testing.assert_close(restored, rounded(values, bits), atol=2e-6, rtol=0)
    assert torch.equal(quantize(restored, bits), codes)
    assert torch.equal(dequantize(codes, bits, 150, torch.bfloat16), restored.bfloat16())


@pytest.mark.parametrize("bits", [4, 8])
def test_the_triton_kernel_gives_the_same_bits(bits):
    from anyshard.kernels.triton import quantized_base

    for shape, dtype in (((5, 3, 131), torch.bfloat16), ((70, 128), torch.float32), ((0, 64), torch.float16)):
        arguments = quantize(torch.randn(shape), bits), bits, shape[-1], dtype
        assert torch.equal(quantized_base.dequantize(*arguments), dequantize(*arguments))


def test_any_box_is_a_part_of_the_whole(tmp_path):
    save_tiny_model("mixtral", tmp_path, hidden_size=132, intermediate_size=70, num_hidden_layers=1)
    plain, draw = open_checkpoint(tmp_path), random.Random(0)
    source = dataclasses.replace(
        plain, architecture=dataclasses.replace(plain.transformer, lora=Lora(1, 1, base_bits=4))
    )
    for stored in (with_codes(source, source.architecture), as_computed(source)):
        for name in (name for name in stored.pieces if name.startswith("layers.")):
            whole = stored.read(name)
            for _ in range(4):
                spans = [sorted(draw.sample(range(size + 1), 2)) for size in whole.shape]
                box = Box(tuple(a for a, _ in spans), tuple(b - a for a, b in spans))
                assert torch.equal(stored.read(name, box), whole[box.within(Box.whole(whole.shape))]), name


def test_every_layout_trains_as_plain_lora_does_on_the_rounded_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    sizes = {"hidden_size": 72, "intermediate_size": 135, "num_hidden_layers": 2}
    cases = {"llama-biased": (4, {"tp": 2}), "qwen2-moe": (4, {"ep": 2, "fsdp": True}), "mixtral": (8, {"tp": 2})}
    configs, expected = [], []
    for family, (bits, layout) in cases.items():
        model = round_model(save_tiny_model(family, tmp_path / family, **sizes), bits)
        model.save_pretrained(tmp_path / f"{family}-rounded")
        expected.append(
            run(FLAGS | {"hf_model": tmp_path / f"{family}-rounded", "export_hf": tmp_path / f"{family}-a"})
        )
        folders = {"hf_model": tmp_path / family, "export_hf": tmp_path / f"{family}-b"}
        configs.append(FLAGS | folders | layout | {"lora_base_bits": bits})
    configs.append(configs[0] | {"tp": 1, "fsdp": True, "recompute_granularity": "full", "export_hf": None})
    for ours, theirs in zip(run_all(2, configs), [*expected, expected[0]]):
        assert_same_steps(ours.steps, theirs.steps)
        ours.tensors()
    for family in cases:
        ours, theirs = (AutoModelForCausalLM.from_pretrained(tmp_path / f"{family}-{side}") for side in "ba")
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-4, rtol=0)


def test_the_matrices_take_under_three_tenths_and_the_backward_pass_keeps_none():
    flags = AWKWARD | {"hidden_size": 192, "ffn_hidden_size": 256, "num_layers": 2, "bf16": True, "lora_rank": 2}
    flags |= {"global_batch_size": 1, "train_iters": 1}
    held, estimated, kept = {}, {}, []
    for bits in (16, 4):
        kept.clear()
        with anyshard.Trainer(flags | {"lora_base_bits": bits}) as trainer:
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
                trainer.train()
            boxes = insides.engine_of(trainer).weights()
            held[bits] = sum(t.nbytes for name, _, t in boxes if "layers" in name and "weight" in name and t.ndim == 2)
            estimated[bits] = insides.plan_of(trainer).execution.memory_bytes
        assert (max(kept) >= 192 * 192) == (bits == 16)
    assert held[4] < 0.3 * held[16]
    # On a CPU, expanding the gate and the up projection takes 8 bytes an element.
    assert estimated[16] - estimated[4] == pytest.approx(held[16] - held[4] - 8 * 2 * 192 * 256, abs=2000)


def test_a_new_base_is_saved_as_codes_and_resumes_exactly(tmp_path):
    flags = AWKWARD | {"lora_rank": 2, "num_layers": 2, "train_iters": 2}
    run(flags | {"lora_base_bits": 4, "save": tmp_path, "exit_interval": 1})
    assert_identical(run(flags | {"save": tmp_path}).tensors(), run(flags | {"lora_base_bits": 4}).tensors())


def test_a_stored_sample_opens():
    stored = open_checkpoint(Path(__file__).parents[1] / "checkpoint/samples/quantized-5")
    assert stored.transformer.lora.base_bits == 4
    assert stored.transformer.lora.trained == ("embedding.weight",)
    weight = stored.read("layers.0.query.weight")
    drawn = Initializer(stored.progress.seed, 0.2).new_model(stored.transformer).read("layers.0.query.weight")
    torch.testing.assert_close(weight, rounded(drawn, 4), atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_base_bits": 4}, "--lora-base-bits has no effect without adapters"),
        ({"lora_rank": 2, "lora_base_bits": 5}, "choose 4 or 8"),
        ({"lora_rank": 2, "lora_base_bits": 4, "fp8": True}, "would undo a quantised base"),
        ({"lora_rank": 2, "lora_targets": ["lm_head"]}, "--lora-modules-to-save"),
        ({"lora_rank": 2, "lora_targets": ["qeury"]}, "choose from query"),
        ({"lora_rank": 2, "lora_modules_to_save": ["norm"]}, "choose from embedding"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(anyshard.InputError, match=message):
        anyshard.Trainer(AWKWARD | flags)
