"""Megatron's flags for latent attention and attention's other variants, and the models that they describe."""

import dataclasses
import shlex

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

from anyshard.config.layers import Latent
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.model.positions import _frequencies, _magnitude

SIZES = "--num-layers 6 --hidden-size 40 --num-attention-heads 4 --position-embedding-type rope"
LATENT = f"{SIZES} --multi-latent-attention --qk-head-dim 10 --qk-pos-emb-head-dim 8"


def flags(line):
    return TrainConfig.from_argv(shlex.split(line + " --mock-data --train-iters 1 --lr 0")).model


def new(line):
    return flags(line).new_architecture(50, 16)


def test_latent_attention_has_megatrons_defaults():
    a = new(f"{SIZES} --multi-latent-attention --kv-channels 10 --cache-mla-latents")
    assert (a.latent, a.head_dim, a.rope_scaling, a.score_scale) == (Latent(0, 32, 64, 128, None), 192, None, None)
    assert not a.qkv_bias and a.attention_output_bias and a.block_spec(5).mixer.name == "latent"
    a = new(f"{LATENT} --q-lora-rank 20 --kv-lora-rank 12 --v-head-dim 6 --qk-layernorm --norm-epsilon 1e-4")
    assert (a.latent, a.head_dim, a.qk_norm) == (Latent(20, 12, 8, 6, 1e-4), 18, False)


def test_yarn_scales_scores_and_rotation_as_transformers_does():
    line = f"{LATENT} --rotary-scaling-factor 40 --mscale-all-dim 0.7"
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.2, "mscale_all_dim": 0.7}
    config = transformers.DeepseekV3Config(
        hidden_size=40, num_attention_heads=4, num_key_value_heads=4, qk_nope_head_dim=10, qk_rope_head_dim=8,
        max_position_embeddings=163840, rope_parameters=rope | {"original_max_position_embeddings": 4096},
    )  # fmt: skip
    a, rotary = new(f"{line} --mscale 1.2"), DeepseekV3RotaryEmbedding(config)
    assert a.score_scale == pytest.approx(DeepseekV3Attention(config, 0).scaling)
    assert _magnitude(a.rope_scaling) == pytest.approx(rotary.attention_scaling)
    torch.testing.assert_close(_frequencies(a.rotary_dim, a.rope_base, a.rope_scaling), rotary.inv_freq)
    plain = new(f"{line} --rope-type rope")
    assert (plain.score_scale, plain.rope_scaling) == (a.score_scale, None)
    stretched = flags("--rope-type yarn --rotary-scaling-factor 40 --mscale 1.2 --mscale-all-dim 0.7")
    assert stretched.adapt_architecture(new(LATENT), "there", stored_wins=False) == a
    assert flags(LATENT).adapt_architecture(a, "there", stored_wins=False) == a


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("--softmax-type learnable --softmax-scale 0.5", {"sinks": "learned", "score_scale": 0.5}),
        ("--softmax-type off-by-one --attention-output-gate", {"sinks": "zero", "attention_gate": True}),
        ("--softmax-type vanilla --window-attn-skip-freq 2", {}),
        ("--window-size 3,0 --window-attn-skip-freq 3", {"sliding_window": 4, "full_attention_layers": (2, 5)}),
        ("--window-size 3,0 --window-attn-skip-freq [0,1,1]*2", {"sliding_window": 4, "full_attention_layers": (0, 3)}),
        ("--no-rope-freq 4", {"unrotated_layers": (3,)}),
        ("--no-rope-freq ([1]+[0]*5)", {"unrotated_layers": (0,)}),
    ],
)
def test_each_variant_states_its_fields(line, fields):
    a = new(f"{SIZES} {line}")
    assert a == dataclasses.replace(new(SIZES), **fields)
    assert flags(line).adapt_architecture(a, "there", stored_wins=False) == a


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{LATENT} --qk-pos-emb-head-dim 7", "make --qk-pos-emb-head-dim even"),
        (f"{LATENT} --group-query-attention --num-query-groups 2", "drop --group-query-attention"),
        (f"{LATENT} --position-embedding-type alibi", "set --position-embedding-type rope"),
        (LATENT.replace("--position-embedding-type rope", ""), "set --position-embedding-type rope"),
        (f"{LATENT} --rotary-percent 0.5", "--rotary-percent cannot change"),
        (f"{LATENT} --add-qkv-bias", "drop --add-qkv-bias"),
        (f"{LATENT} --softmax-scale 1", "exclude each other"),
        (f"{LATENT} --rope-type rope --rotary-scaling-factor 4", "no effect without --rope-type yarn"),
        (f"{LATENT} --qk-clip", "--qk-clip"),
        (f"{SIZES} --no-rope-freq [0,1]", "each of the model's 6 layers"),
        (f"{SIZES} --window-attn-skip-freq exit()", "--window-attn-skip-freq is 'exit"),
    ],
)
def test_a_bad_line_is_refused_with_the_fix(line, message):
    with pytest.raises(InputError, match=message):
        new(line)


@pytest.mark.parametrize("line", ["--kv-lora-rank 5", "--qk-head-dim 12", "--qk-layernorm", "--softmax-type learnable"])
def test_flags_may_not_contradict_a_stored_model(line):
    with pytest.raises(InputError, match="contradict"):
        flags(line).adapt_architecture(new(LATENT), "there", stored_wins=False)
    assert flags(line).adapt_architecture(new(LATENT), "there", stored_wins=True) == new(LATENT)


def test_flags_without_effect_are_named():
    line = f"{SIZES} --v-head-dim 8 --window-attn-skip-freq 2"
    warnings = flags(line).attention.without_effect(new(line))
    assert [warning.split()[0] for warning in warnings] == ["--v-head-dim", "--window-attn-skip-freq"]
