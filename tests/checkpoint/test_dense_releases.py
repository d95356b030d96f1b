"""Configs as the dense families' releases spell them, against what transformers makes of them at their real sizes."""

import dataclasses
import json

import pytest
import torch
import transformers

from anyshard.checkpoint.huggingface.choice import choose_family
from anyshard.checkpoint.huggingface.read import huggingface_assets, open_huggingface
from anyshard.checkpoint.huggingface.write import huggingface_views, write_huggingface
from anyshard.config.hosted import Implementation
from anyshard.data.microbatch import collate
from anyshard.data.sample import Row, Sample
from anyshard.errors import InputError
from anyshard.model.positions import Rotary
from tests.checkpoint.test_huggingface import load_strictly
from tests.support.models import save_tiny_model

_TWO = {"num_hidden_layers": 2}
_LONGROPE = {"short_factor": [1 + n / 50 for n in range(48)], "long_factor": [1.0 + n for n in range(48)]}
_PHI3 = {"model_type": "phi3", **_TWO, "max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "beta_fast": 32, "beta_slow": 1}
CONFIGS = {
    "gemma-2-27b": {"model_type": "gemma2", **_TWO, "hidden_size": 4608, "head_dim": 128, "num_attention_heads": 32}
    | {"num_key_value_heads": 16, "query_pre_attn_scalar": 144, "hidden_act": "gelu_pytorch_tanh", "rope_theta": 1e4}
    | {"sliding_window_size": 4096, "cache_implementation": "hybrid", "_attn_implementation": "eager"},
    "gemma-3-1b": {"model_type": "gemma3_text", "num_hidden_layers": 7, "hidden_size": 1152, "num_attention_heads": 4}
    | {"num_key_value_heads": 1, "rope_local_base_freq": 10000, "rope_theta": 1000000, "rope_scaling": None}
    | {"sliding_window": 512, "sliding_window_pattern": 6, "attn_logit_softcapping": None},
    "gemma-3-4b": {
        "model_type": "gemma3",
        "eos_token_id": [1, 106],
        "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 6}
        | {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    },
    "phi-3-mini-4k": {"model_type": "phi3", **_TWO, "sliding_window": 2047, "rope_scaling": None},
    "phi-3-mini-128k": _PHI3 | {"rope_scaling": {"type": "su", **_LONGROPE}, "sliding_window": 262144},
    "phi-3-as-yarn": _PHI3 | {"rope_scaling": {"type": "yarn", **_LONGROPE}},
    "phi-4-mini": _PHI3
    | {"num_attention_heads": 24, "num_key_value_heads": 8, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
    | {"rope_scaling": {"type": "longrope", **_LONGROPE}, "attention_bias": False, "lm_head_bias": False}
    | {"full_attn_mod": 1, "interpolate_factor": 1, "embd_pdrop": 0.0, "mlp_bias": False},
    "olmo-2": {"model_type": "olmo2", **_TWO, "rope_theta": 500000, "rms_norm_eps": 1e-6},
    "olmo-3": {"model_type": "olmo3", "num_hidden_layers": 4, "rope_theta": 500000, "max_position_embeddings": 65536}
    | {"rope_scaling": _YARN | {"attention_factor": 1.2079441541679836}},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "rope_theta": 5e6}
    | {"max_window_layers": 28, "use_sliding_window": False, "sliding_window": None, "pretraining_tp": 2},
    "granite-3": {"model_type": "granite", **_TWO, "attention_multiplier": 0.0078125, "embedding_multiplier": 12.0}
    | {"logits_scaling": 16.0, "residual_multiplier": 0.22, "rope_theta": 1e7, "tie_word_embeddings": True},
    "unrounded-yarn": {"model_type": "llama", **_TWO, "max_position_embeddings": 65536}
    | {"rope_scaling": _YARN | {"truncate": False, "mscale": 1.0, "mscale_all_dim": 0.7}},
}


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return huggingface_assets(str(folder), implementation=Implementation("native"))[0]


def assert_computes_alike(a, config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert {name: view.shape for name, view in huggingface_views(a).items()} == shapes
    kinds, theirs = getattr(config, "layer_types", None), type(model.model.rotary_emb)(config)
    for positions in (torch.tensor([0, 1, 100]), torch.tensor([0, 7, 5000])):
        ones = torch.ones(3, dtype=torch.long).numpy()
        batch = collate([Sample((Row(ones, ones, ones, ones, positions.numpy(), 0 * ones),))], [0])
        ours = Rotary(a, torch.device("cpu")).at(batch, batch, torch.float32)
        for number, layer in enumerate(model.model.layers):
            attention = layer.self_attn
            assert a.window(number) == getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
            assert (a.score_scale or a.head_dim**-0.5) == attention.scaling
            assert bool(a.rotary(number)) == getattr(attention, "use_rope", True)
            if a.rotary(number):
                kind = [kinds[number]] if hasattr(theirs, "layer_types") else []
                sin = theirs(torch.ones(1), positions[None], *kind)[1][0]
                torch.testing.assert_close(ours[a.rotary(number)].sin[:, 0].repeat(1, 2), sin, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_old_spelling_the_new_one_and_the_export_are_one_model(tmp_path, name):
    a = read(tmp_path, CONFIGS[name])
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert_computes_alike(a, config.get_text_config())
    assert read(tmp_path, json.loads(config.to_json_string())) == a
    family, exported = choose_family(a)
    assert read(tmp_path, family.write_config(exported)) == a
    assert_computes_alike(a, transformers.AutoConfig.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma-2-27b", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar is 0"),
        ("gemma-2-27b", {"final_logit_softcapping": -1.0}, "logit_cap is -1"),
        ("gemma-2-27b", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma-3-1b", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma-3-1b", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma-3-1b", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("olmo-3", {"rope_parameters": {"sliding_attention": _YARN}}, "rope_parameters.sliding_attention"),
        ("phi-4-mini", {"partial_rotary_factor": 0.5}, "longrope needs 32"),
        ("phi-4-mini", {"rope_scaling": {"type": "longrope", "short_factor": ["1"]}}, "short_factor"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("granite-3", {"logits_scaling": 0}, "logits_scaling is 0"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, CONFIGS[name] | changes)


def test_plain_gains_lose_one_in_a_family_that_stores_them_so(tmp_path):
    save_tiny_model("gemma2", tmp_path / "in")
    source = open_huggingface(str(tmp_path / "in"))
    plain = dataclasses.replace(source.architecture, norm_plus_one=False)
    write_huggingface(dataclasses.replace(source, architecture=plain), tmp_path / "out")
    exported = load_strictly(tmp_path / "out").model
    assert torch.equal(exported.norm.weight, source.read("final_norm.weight") - 1)
