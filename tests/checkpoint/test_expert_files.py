"""Mixtures of experts in Hugging Face's files: the forms of their tensors, their configs, and their exports."""

import dataclasses
import json
import random

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

import anyshard
from anyshard.checkpoint import tensorfile
from anyshard.checkpoint.huggingface.choice import choose_family
from anyshard.checkpoint.huggingface.families import FAMILIES
from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.checkpoint.huggingface.write import write_huggingface
from anyshard.checkpoint.stored import Piece
from anyshard.config.hosted import Implementation
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.model.tensors import count_parameters
from tests.checkpoint.test_huggingface import (
    assert_identical,
    edit_config,
    edit_tensors,
    load_strictly,
)
from tests.model.test_families import ONE_STEP, RANDOM_TOKENS, first_samples, reference, stacked, token_metrics
from tests.support.models import save_tiny_model, tiny_model
from tests.support.releases import RELEASES
from tests.support.runs import AWKWARD, run

MIXTURES = [name for name, family in FAMILIES.items() if family.experts and name != "kimi_k2"]


def random_box(draw, shape):
    spans = [sorted(draw.sample(range(size + 1), 2)) for size in shape]
    return Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans))


def architecture_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return open_huggingface(str(folder), implementation=Implementation("native")).architecture


def logical_experts(model):
    """Return the last layer's expert tensors as anyshard shapes them, from those in transformers' memory."""
    experts = next(module for name, module in model.model.layers[2].named_modules() if name.endswith(".experts"))
    if model.config.model_type != "gpt_oss":
        return {"gate_up.weight": torch.stack(experts.gate_up_proj.chunk(2, 1), 1), "down.weight": experts.down_proj}
    both, bias = experts.gate_up_proj.mT, experts.gate_up_proj_bias
    return {
        "gate_up.weight": torch.stack([both[:, ::2], both[:, 1::2]], 1),
        "gate_up.bias": torch.stack([bias[:, ::2], bias[:, 1::2]], 1),
        "down.weight": experts.down_proj.mT,
        "down.bias": experts.down_proj_bias,
    }


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "granitemoe", "gpt-oss"])
def test_any_box_of_either_form_is_read_right_and_reads_only_its_experts(tmp_path, monkeypatch, name):
    model, draw, read, read_into = tiny_model(name), random.Random(0), [], tensorfile._read_into
    monkeypatch.setattr(tensorfile, "_read_into", lambda *place: (read.append(len(place[2])), read_into(*place)))
    for released in (True, False):
        model.save_pretrained(folder := tmp_path / str(released), save_original_format=released)
        source = open_huggingface(str(folder))
        for kind, whole in logical_experts(model).items():
            for box in (random_box(draw, whole.shape) for _ in range(20)):
                read.clear()
                assert torch.equal(
                    source.read(f"layers.2.experts.{kind}", box), whole[box.within(Box.whole(whole.shape))]
                )
                assert 4 * box.numel <= sum(read) <= 4 * box.size[0] * whole[0].numel()
    write_huggingface(source, tmp_path / "out")
    assert_identical(*(load_file(tmp_path / place / "model.safetensors") for place in ("out", "True")))


def test_a_fused_tensor_is_exported_one_expert_at_a_time(tmp_path):
    save_tiny_model("gpt-oss", tmp_path / "in")
    source, asked = open_huggingface(str(tmp_path / "in")), []
    (piece,) = source.pieces[name := "layers.0.experts.gate_up.weight"]
    watched = Piece(name, piece.box, piece.dtype, lambda box, out: (asked.append(box), piece.copy_to(box, out)))
    write_huggingface(dataclasses.replace(source, pieces=source.pieces | {name: [watched]}), tmp_path / "out")
    assert [box.along(0) for box in asked] == [range(expert, expert + 1) for expert in range(5)]


def test_a_missing_or_misshapen_expert_is_named(tmp_path):
    save_tiny_model("qwen3-moe", tmp_path)
    name = "model.layers.2.mlp.experts.3.up_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors | {name: tensors[name][1:].clone()})
    with pytest.raises(InputError, match=rf"{name} has shape \[19, 48\]"):
        open_huggingface(str(tmp_path))
    edit_tensors(tmp_path, lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name})
    with pytest.raises(InputError, match=f"lacks the tensor {name}"):
        open_huggingface(str(tmp_path))
    edit_config(tmp_path, num_local_experts=10**9)
    with pytest.raises(InputError, match="no router for the 1000000000 experts"):
        open_huggingface(str(tmp_path))


@pytest.mark.parametrize("model_type", MIXTURES)
def test_absent_keys_have_the_defaults_of_transformers(tmp_path, model_type):
    # GLM's default head would rotate an odd number of channels.
    config = {"model_type": model_type} | ({"head_dim": 128} if model_type == "glm4_moe" else {})
    spelled_out = json.loads(in_transformers(config).to_json_string(use_diff=False))
    assert architecture_of(config, tmp_path) == architecture_of(spelled_out, tmp_path)


def test_each_family_knows_whether_transformers_can_load_its_reward_models():
    classes = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.values()
    has = {name: f"{f.class_name}{f.class_infix}ForSequenceClassification" in classes for name, f in FAMILIES.items()}
    assert [name for name, family in FAMILIES.items() if family.scores != has[name]] == []


def in_transformers(config):
    return transformers.AutoConfig.for_model(
        **config | {"model_type": config["model_type"].replace("kimi_k2", "deepseek_v3")}
    )


@pytest.mark.parametrize("name", RELEASES)
def test_a_releases_config_reads_as_transformers_reads_it_and_is_written_back(tmp_path, name):
    ours = architecture_of(RELEASES[name], tmp_path)
    respelled = json.loads(in_transformers(RELEASES[name]).to_json_string(use_diff=False))
    assert dataclasses.replace(architecture_of(respelled, tmp_path), family=ours.family) == ours
    family, stated = choose_family(ours)
    assert (family.model_type, stated) == (RELEASES[name]["model_type"], ours)
    written = family.write_config(stated)
    for key in written.keys() & RELEASES[name].keys() - {
        "model_type",
        "rope_scaling",
        "sliding_window",
        "max_window_layers",
    }:
        assert written[key] == RELEASES[name][key], key
    # Engines that know no `attention_factor` go by these two.
    for key in {"mscale", "mscale_all_dim"} & set(RELEASES[name].get("rope_scaling") or ()):
        assert written["rope_scaling"][key] == RELEASES[name]["rope_scaling"][key]


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASES)
def test_a_release_has_as_many_parameters_as_in_transformers(tmp_path, name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(in_transformers(RELEASES[name]))
    trunk = dataclasses.replace(architecture_of(RELEASES[name], tmp_path), prediction_depths=0)
    assert count_parameters(trunk) == sum(tensor.numel() for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Mixtral-8x7B", {"router_jitter_noise": 0.01}, "router_jitter_noise is 0.01.*set it to 0"),
        ("Mixtral-8x7B", {"num_experts_per_tok": 9}, "cannot choose 9 of 8"),
        ("Mixtral-8x7B", {"num_local_experts": "8"}, "num_local_experts is '8'"),
        ("Mixtral-8x7B", {"output_router_logits": "false"}, "output_router_logits is 'false'"),
        ("Mixtral-8x7B", {"output_router_logits": True, "router_aux_loss_coef": -1}, "router_aux_loss_coef is -1"),
        ("Mixtral-8x7B", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("Mixtral-8x7B", {"hidden_act": None}, "hidden_act is None"),
        ("Mixtral-8x7B", {"rms_norm_eps": None}, "rms_norm_eps is None"),
        ("Qwen3-30B-A3B", {"mlp_only_layers": "0"}, "mlp_only_layers"),
        ("Qwen3-30B-A3B", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("DeepSeek-V3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("DeepSeek-V3", {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ("DeepSeek-V3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("DeepSeek-V3", {"n_group": 7}, "7 equal groups"),
        ("gpt-oss-20b", {"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
        ("gpt-oss-20b", {"layer_types": ["full_attention"]}, "layer_types"),
        *(
            ("DeepSeek-V3", {"model_type": other}, f"model_type {other} is not built in.*Without --model-impl native")
            for other in ("llama4", "gemma4", "deepseek_v32", "deepseek_v2", "granitemoehybrid")
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(InputError, match=message):
        architecture_of(RELEASES[name] | changes, tmp_path)


@pytest.mark.parametrize("change", [{"model_type": "llama9"}, {"quantization_config": {"quant_method": "awq"}}])
def test_a_model_on_the_hub_is_refused_before_its_weights_are_downloaded(tmp_path, monkeypatch, change):
    (tmp_path / "config.json").write_text(json.dumps(RELEASES["Kimi-K2"] | change))
    asked = []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, **how: asked.extend(how["allow_patterns"]) or tmp_path
    )
    with pytest.raises(InputError, match=r"^\S*config.json: .*(llama9|awq)"):
        open_huggingface("someone/huge")
    assert "config.json" in asked and "model.safetensors" not in asked


def test_kimi_k2_exports_as_deepseek_v3_with_its_expert_bias_in_float32(tmp_path):
    model = save_tiny_model("deepseek-v3", tmp_path / "in")
    edit_config(tmp_path / "in", model_type="kimi_k2", auto_map={"AutoConfig": "remote.Config"}, seq_aux=True)
    write_huggingface(open_huggingface(str(tmp_path / "in")), tmp_path / "out", torch.bfloat16)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["model_type"], config["seq_aux"], "auto_map" in config) == ("deepseek_v3", True, False)
    written, name = load_file(tmp_path / "out" / "model.safetensors"), "model.layers.1.mlp.gate.e_score_correction_bias"
    assert_identical({name: written[name]}, {name: model.state_dict()[name]})
    assert {tensor.dtype for key, tensor in written.items() if "e_score" not in key} == {torch.bfloat16}


def test_output_router_logits_adds_the_balancing_loss_of_transformers(tmp_path):
    model = save_tiny_model("mixtral", tmp_path / "in", output_router_logits=True, router_aux_loss_coef=2.0)
    flags = ONE_STEP | RANDOM_TOKENS | {"hf_model": tmp_path / "in", "moe_aux_loss_samples": 5}
    (step,) = run(flags | {"export_hf": tmp_path / "out"}).steps
    rows = [row for sample in first_samples(flags) for row in sample.rows]
    output = model(stacked(rows, "tokens"))
    (token_metrics(output.logits, rows)[0] + 2 * output.aux_loss).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.output_router_logits, config.router_aux_loss_coef) == (True, 2.0)


EXPERTS = {"num_layers": 2, "num_experts": 6, "moe_ffn_hidden_size": 8, "train_iters": 1, "lr": 0, "seq_length": 24}
EXPERTS |= {"attention_dropout": 0, "hidden_dropout": 0}
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_topk_scaling_factor": 2.5}
LATENT = {"multi_latent_attention": True, "qk_layernorm": True, "kv_lora_rank": 8, "qk_head_dim": 6, "v_head_dim": 4}
LATENT |= {"qk_pos_emb_head_dim": 4, "group_query_attention": False, "num_query_groups": None, "norm_epsilon": 1e-6}
GROUPS = {"moe_router_topk": 4, "moe_router_num_groups": 3, "moe_router_group_topk": 2}
SHARED = {"moe_shared_expert_intermediate_size": 16}
GPT_OSS = {"swiglu": False, "quick_geglu": True, "activation_func_clamp_value": 1.0, "glu_linear_offset": 1.0}
YARN = {"rotary_scaling_factor": 4, "mscale": 0.9, "mscale_all_dim": 0.7}


@pytest.mark.parametrize(
    ("flags", "model_type"),
    [
        ({}, "mixtral"),
        (SIGMOID | LATENT | GROUPS | SHARED | YARN | {"moe_layer_freq": "[0,1]"}, "deepseek_v3"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ({"qk_layernorm": True, "moe_router_pre_softmax": True, "moe_layer_freq": "2"}, "qwen3_moe"),
                ({"add_qkv_bias": True, "moe_shared_expert_gate": True} | SHARED, "qwen2_moe"),
                ({"moe_router_pre_softmax": True}, "qwen2_moe"),
                (LATENT | {"num_experts": None, "moe_ffn_hidden_size": None, "q_lora_rank": 10}, "deepseek_v3"),
                (SIGMOID | {"moe_router_enable_expert_bias": True, "moe_router_bias_update_rate": 0}, "glm4_moe"),
                (SIGMOID | LATENT | {"moe_layer_freq": "[1,0]", "moe_router_topk": 1}, "glm4_moe_lite"),
                (GPT_OSS | {"softmax_type": "off-by-one"}, "gpt_oss"),
            )
        ),
    ],
)
def test_a_model_from_megatrons_flags_exports_as_the_family_that_computes_it(tmp_path, flags, model_type):
    flags = AWKWARD | EXPERTS | flags
    (step,) = run(flags | {"export_hf": tmp_path / "out"}).steps
    model = load_strictly(tmp_path / "out")
    assert model.config.model_type == model_type
    assert reference(model, first_samples(flags))[0].item() == pytest.approx(step["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (SIGMOID | GROUPS | {"moe_router_topk": 2}, "Glm4Moe, which cannot have experts.group_best = 1"),
        ({"moe_router_score_function": "sqrtsoftplus"}, "experts.scores = sqrtsoftplus"),
        ({"swiglu": False}, "gated = False"),
    ],
)
def test_a_mixture_that_no_family_computes_is_refused_before_it_trains(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        anyshard.Trainer(AWKWARD | EXPERTS | flags | {"export_hf": tmp_path / "out"})


def test_another_epsilon_in_the_latent_norms_is_exported_with_a_warning(tmp_path, caplog):
    save_tiny_model("deepseek-v3", tmp_path / "in")
    source = open_huggingface(str(tmp_path / "in"))
    latent = dataclasses.replace(source.architecture.latent, norm_eps=1e-5)
    architecture = dataclasses.replace(source.architecture, latent=latent)
    write_huggingface(dataclasses.replace(source, architecture=architecture), tmp_path / "out")
    assert "epsilon of 1e-06 in place of 1e-05" in caplog.text
