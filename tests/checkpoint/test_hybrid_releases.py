"""Qwen3-Next and Qwen3.5 as their releases come: their configs at real sizes, their towers, and adapters on them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from anyshard import Generator, InputError, Sampling
from anyshard.checkpoint.huggingface.choice import choose_family
from anyshard.config.layers import Delta
from anyshard.model.tensors import count_parameters
from tests.checkpoint.test_dense_releases import read
from tests.checkpoint.test_huggingface import TOKENS, assert_identical, load_strictly
from tests.checkpoint.test_lora import load_peft
from tests.model.test_delta import HYBRID
from tests.model.test_families import ONE_STEP, RANDOM_TOKENS, first_samples, reference
from tests.support.generation import REQUESTS, assert_greedy
from tests.support.models import MODELS, VOCAB_SIZE, save_tiny_model
from tests.support.runs import run

IMAGE = VOCAB_SIZE - 1
_COMMON = {"head_dim": 256, "full_attention_interval": 4, "max_position_embeddings": 262144, "hidden_act": "silu"}
_COMMON |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_MROPE = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
_MROPE |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
_TEXT = _COMMON | {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": [], "vocab_size": 248320}
_TEXT |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "rope_parameters": _MROPE}
_PERIOD = ["linear_attention"] * 3 + ["full_attention"]
# Name: its config, its value heads, and its parameters in billions.
RELEASES = {
    "Qwen3-Next-80B-A3B": (
        _COMMON
        | {"model_type": "qwen3_next", "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 5120}
        | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True, "partial_rotary_factor": 0.25}
        | {"rope_theta": 10000000, "rope_scaling": None, "use_sliding_window": False, "decoder_sparse_step": 1},
        32,
        80,
    ),
    "Qwen3.5-27B": (
        {
            "model_type": "qwen3_5",
            "text_config": _TEXT
            | {"model_type": "qwen3_5_text", "num_hidden_layers": 64, "layer_types": _PERIOD * 16, "hidden_size": 5120}
            | {"intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48}
            | {"output_gate_type": "swish"},
        },
        48,
        27,
    ),
    "Qwen3.5-35B-A3B": (
        {"model_type": "qwen3_5_moe", "text_config": _TEXT | {"model_type": "qwen3_5_moe_text", "num_experts": 256}},
        32,
        35,
    ),
}


@pytest.mark.parametrize("name", RELEASES)
def test_a_releases_config_gives_the_model_that_transformers_builds(tmp_path, name):
    config, value_heads, billions = RELEASES[name]
    a, theirs = read(tmp_path, config), transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    assert (a.delta, a.rotary_dim, a.rope_base) == (Delta(16, value_heads, 128, 128), 64, 1e7)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    assert count_parameters(a) == model.num_parameters() == pytest.approx(billions * 1e9, rel=0.03)
    assert choose_family(a)[0].model_type == theirs.model_type


@pytest.mark.parametrize(
    "wrong",
    [
        {"layer_types": ["linear_attention"]},
        {"layer_types": [["mamba"]] * 48},
        {"full_attention_interval": 0},
        {"linear_key_head_dim": "128"},
        {"hidden_act": "gelu"},
        {"output_gate_type": "sigmoid"},
        {"attn_output_gate": False},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_key_that_cannot_be_followed_is_refused_by_name(tmp_path, wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        read(tmp_path, RELEASES["Qwen3-Next-80B-A3B"][0] | wrong)


def save_with_tower(folder, name):
    text_type, text = MODELS[name]
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 1, "num_position_embeddings": 4}
    text = text | {"vocab_size": VOCAB_SIZE, "rope_parameters": dict(MODELS["qwen3.5"][1]["rope_parameters"])}
    tied = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
    config = transformers.AutoConfig.for_model(
        text_type.removesuffix("_text"), text_config=text, vision_config=vision, image_token_id=IMAGE, **tied
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("qwen3.5-moe", marks=pytest.mark.slow)])
def test_the_text_model_beside_a_tower_trains_generates_and_leaves_images_as_they_were(tmp_path, name):
    model, flags = save_with_tower(tmp_path / "in", name), ONE_STEP | RANDOM_TOKENS | {"hf_model": tmp_path / "in"}
    loss = reference(model, first_samples(flags))[0].item()
    assert run(flags | {"export_hf": tmp_path / "out"}).column("loss") == pytest.approx([loss], rel=1e-5)
    with Generator.from_flags({"hf_model": tmp_path / "in"}) as generator:
        assert_greedy(model, REQUESTS[:1], generator.generate(REQUESTS[:1], Sampling(temperature=0)))
    assert_identical(*(load_file(tmp_path / each / "model.safetensors") for each in ("out", "in")))
    # An image's positions differ by axis, so its logits show whether mrope_section has reached the export.
    tokens = torch.cat([torch.full((1, 4), IMAGE), TOKENS[:1] % IMAGE], dim=1)
    image = {"pixel_values": torch.arange(48.0).view(4, 12).sin(), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    inputs = {"input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE).int(), **image}
    assert torch.equal(load_strictly(tmp_path / "out")(**inputs).logits, model(**inputs).logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next"])
def test_peft_computes_the_merged_model_from_the_adapters(tmp_path, name):
    base = save_tiny_model(name, tmp_path / "in")
    before = base(TOKENS).logits
    flags = ONE_STEP | RANDOM_TOKENS | {"hf_model": tmp_path / "in", "lora_rank": 2, "lr": 0.02, "train_iters": 2}
    flags["lora_targets"] = ["query", "value", "attention_output"]
    run(flags | {"export_hf": tmp_path / "out", "export_peft": tmp_path / "peft"})
    merged, adapted = load_strictly(tmp_path / "out")(TOKENS).logits, load_peft(base, tmp_path / "peft")
    assert (merged - before).abs().max() > 0.1
    assert any("linear_attn.in_proj_qkv" in key and "lora" in key for key, _ in adapted.named_parameters())
    torch.testing.assert_close(adapted(TOKENS).logits, merged, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "family"),
    [
        ({}, "qwen3_5_text"),
        ({"num_experts": 3, "moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}, "qwen3_next"),
    ],
)
def test_a_model_from_megatrons_flags_exports_to_transformers(tmp_path, more, family):
    flags = HYBRID | more | {"qk_layernorm": True, "attention_output_gate": True, "hidden_dropout": 0}
    flags |= {"attention_dropout": 0, "lr": 0, "train_iters": 1, "apply_layernorm_1p": bool(more)}
    got = run(flags | {"export_hf": tmp_path})
    exported = load_strictly(tmp_path)
    assert exported.config.model_type == family
    assert got.column("loss") == pytest.approx([reference(exported, first_samples(flags))[0].item()], rel=1e-5)
