"""LoRA on a class of transformers, against PEFT on that class."""

import copy

import pytest
import torch

import anyshard
from tests.checkpoint.test_lora import load_hf, load_peft, logits
from tests.checkpoint.test_peft import ALL, FLAGS, QV, assert_in_and_out, assert_trains_as_peft, save_adapters
from tests.checkpoint.test_peft import quiet as quiet
from tests.model.test_quantized_base import rounded
from tests.support import insides
from tests.support.hosted import saved
from tests.support.runs import assert_same_steps, run, run_all

HOSTED = {"model_impl": "transformers"}
EXPERTS = {"target_modules": QV, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
QUICK = {"cohere2": {"target_modules": ALL}}
SLOW = {
    "gpt2": {"target_modules": ALL},
    "falcon": {"target_modules": ALL},
    "olmo2": {"target_modules": QV, "modules_to_save": ["embed_tokens", "lm_head"], "rank_pattern": {"v_proj": 5}},
    "lfm2": {"target_modules": ALL},
    "mamba": {"target_modules": ["in_proj", "x_proj"]},
    "olmoe": EXPERTS,
    "gpt_oss": EXPERTS,
    "llama4_text": EXPERTS,
}


@pytest.mark.parametrize("kind", [*QUICK, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)])
def test_a_folder_gives_pefts_logits_and_trains_as_in_peft(tmp_path, kind):
    base = load_hf(saved(kind, tmp_path / "base"))
    model = save_adapters(kind, tmp_path, base=base, **(QUICK | SLOW)[kind])
    assert_in_and_out(tmp_path, model, **HOSTED)
    assert_trains_as_peft(tmp_path, model, HOSTED)


@pytest.mark.slow
def test_new_adapters_do_not_depend_on_the_layout_and_reach_peft(tmp_path):
    cases = [
        ("cohere2", {"lora_dropout": 0.2, "lora_modules_to_save": ["embed_tokens"]}, {"tp": 2}),
        ("olmo2", {"lora_dropout": 0.2}, {"pp": 2, "recompute_granularity": "full", "micro_batch_size": 1}),
        ("gpt2", {"lora_dropout": 0.2}, {"fsdp": True, "keep_gathered": False, "micro_batch_size": 1}),
        ("olmoe", {}, {"tp": 2}),
        ("gpt_oss", {}, {"fsdp": True, "recompute_granularity": "full"}),
        ("mamba", {}, {"pp": 2}),
    ]
    configs, laid_out = [], []
    for kind, flags, layout in cases:
        configs.append(FLAGS | HOSTED | flags | {"hf_model": saved(kind, tmp_path / kind), "lora_rank": 2})
        exports = {name: tmp_path / f"{kind}-{name}" for name in ("export_hf", "export_peft")}
        laid_out.append(configs[-1] | layout | exports)
    for config, flags, found in zip(configs, laid_out, run_all(2, laid_out)):
        assert_same_steps(found.steps, run(config).steps)
        base, merged = load_hf(config["hf_model"]), load_hf(flags["export_hf"])
        assert (logits(merged) - logits(base)).abs().max() > 0.05
        if base.config.model_type != "mamba":  # PEFT refuses an adapter on its out_proj.
            adapted = load_peft(copy.deepcopy(base), flags["export_peft"])
            torch.testing.assert_close(logits(adapted), logits(merged), atol=3e-4, rtol=3e-4)


@pytest.mark.slow
def test_a_quantised_base_trains_as_the_rounded_model_does(tmp_path):
    cases = {"cohere2": (4, {"pp": 2}), "gpt2": (8, {"fsdp": True}), "olmoe": (4, {"fsdp": True})}
    configs, expected = [], []
    for kind, (bits, layout) in cases.items():
        model = load_hf(saved(kind, tmp_path / kind))
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and (".layers." in name or ".h." in name) and not name.endswith(".gate.weight"):
                weight.data = rounded(weight.data.flatten(0, -2), bits).view_as(weight)
        model.save_pretrained(tmp_path / f"{kind}-rounded")
        flags = FLAGS | HOSTED | {"lora_rank": 2}
        expected.append(run(flags | {"hf_model": tmp_path / f"{kind}-rounded", "export_hf": tmp_path / f"{kind}-a"}))
        flags |= {"hf_model": tmp_path / kind, "export_hf": tmp_path / f"{kind}-b", "lora_base_bits": bits}
        configs.append(flags | layout)
    for kind, ours, theirs in zip(cases, run_all(2, configs), expected):
        assert_same_steps(ours.steps, theirs.steps)
        exports = (load_hf(tmp_path / f"{kind}-{side}").state_dict() for side in "ab")
        torch.testing.assert_close(*exports, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "largest"), [("olmoe", 4 * 256 * 128), ("gpt2", 128 * 512)])
def test_no_pass_keeps_an_expanded_matrix(tmp_path, kind, largest):
    sizes = {"n_embd": 128} if kind == "gpt2" else {"hidden_size": 128, "intermediate_size": 128}
    flags = FLAGS | HOSTED | {"hf_model": saved(kind, tmp_path, **sizes), "lora_rank": 2, "bf16": True}
    held, estimated, kept = {}, {}, []
    for bits in (16, 4):
        kept.clear()
        with anyshard.Trainer(flags | {"lora_base_bits": bits, "global_batch_size": 1}) as trainer:
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
                trainer.step()
            boxes = insides.engine_of(trainer).weights()
            held[bits] = sum(t.nbytes for name, _, t in boxes if "layers" in name and "lora" not in name and t.ndim > 1)
            estimated[bits] = insides.plan_of(trainer).execution.memory_bytes
        assert (max(kept) >= 128 * 128) == (bits == 16)
    assert held[4] < 0.3 * held[16]
    # On a CPU, the estimate leaves room to expand two of the largest matrices, at 8 bytes an element.
    assert estimated[16] - estimated[4] == pytest.approx(held[16] - held[4] - 16 * largest, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_targets": ["qkv_proj"]}, "lacks; it has q_proj, k_proj"),
        ({"lora_dropout": 0.1}, "--lora-dropout cannot reach .*experts"),
        ({"lora_base_bits": 4, "tp": 2}, "--lora-base-bits; use --fsdp"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, flags, message):
    with pytest.raises(anyshard.InputError, match=message):
        run(FLAGS | HOSTED | {"hf_model": saved("olmoe", tmp_path), "lora_rank": 2} | flags)


@pytest.mark.parametrize("rank", [2, None])
def test_a_model_that_has_scalars_resumes(tmp_path, rank):
    flags = FLAGS | HOSTED | {"hf_model": saved("apertus", tmp_path / "base"), "lora_rank": rank, "train_iters": 3}
    first = run(flags | {"save": tmp_path / "run", "exit_interval": 2}).steps
    assert_same_steps(first + run(flags | {"save": tmp_path / "run"}).steps, run(flags).steps)


def test_in_16_bits_a_layer_that_stays_in_float32_takes_an_adapter(tmp_path):
    flags = FLAGS | HOSTED | {"hf_model": saved("hunyuan_v1_moe", tmp_path / "base"), "lora_rank": 2, "train_iters": 2}
    half, full = run(flags | {"bf16": True}), run(flags)
    assert half.column("loss") == pytest.approx(full.column("loss"), rel=2e-2)
    assert half.column("grad_norm") == pytest.approx(full.column("grad_norm"), rel=0.2)
