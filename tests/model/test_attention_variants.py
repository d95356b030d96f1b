"""Latent attention against transformers, and the other variants against a plain statement of them inside its Llama."""

import copy
import dataclasses
import math
import re

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import anyshard
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.native.write import write_checkpoint
from anyshard.checkpoint.stored import by_name, piece_in_memory
from anyshard.cli.main import main
from anyshard.config.architecture import Architecture, pattern_of
from anyshard.config.layers import Latent
from anyshard.inference.cache import KeyValueCache
from anyshard.layout.boxes import Box
from tests.model.test_families import ONE_STEP, RANDOM_TOKENS, first_samples, reference
from tests.support.generation import REQUESTS, assert_greedy
from tests.support.runs import AWKWARD, assert_identical, assert_same_steps, join_boxes, run, run_all
from tests.support.runs import LATENT as LATENT_FLAGS

LLAMA = Architecture(
    2, 24, 37, 6, 2, 4, 131, 400, norm="rmsnorm", activation="silu", gated=True, positions="rope", tied=False,
    qkv_bias=False, attention_output_bias=False, mlp_bias=False,
)  # fmt: skip
LATENT = dataclasses.replace(
    LLAMA, num_kv_heads=6, head_dim=10, latent=Latent(9, 7, 4, 5), block_pattern=pattern_of(["latent"], ["mlp"])
)
VARIED = dataclasses.replace(
    LLAMA, qk_norm=True, clip_qkv=0.9, attention_gate=True, score_scale=2.0, score_cap=1.5, sliding_window=5,
    full_attention_layers=(1,),
)  # fmt: skip
MODELS = {
    "latent": LATENT,
    "latent without a query rank": dataclasses.replace(
        LATENT, latent=Latent(0, 7, 4, 13, interleaved=False), qkv_bias=True, attention_output_bias=True
    ),
    "whole norms": dataclasses.replace(VARIED, qk_norm_whole=True, sinks="learned"),
    "whole LayerNorms": dataclasses.replace(VARIED, qk_norm_whole=True, norm="layernorm", score_cap=None),
    "head norms": dataclasses.replace(VARIED, sinks="zero", score_cap=None, qkv_bias=True),
}
TOKENIZER = {"tokenizer_type": "NullTokenizer", "vocab_size": 130}
THEIR_NAMES = {
    "embedding": "embed_tokens", "final_norm": "norm", "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm", "gate": "mlp.gate_proj", "up": "mlp.up_proj", "down": "mlp.down_proj",
}  # fmt: skip
THEIR_LATENT_NAMES = {
    "query_down": "q_a_proj", "query_latent_norm": "q_a_layernorm", "key_value_down": "kv_a_proj_with_mqa",
    "key_value_latent_norm": "kv_a_layernorm", "key_value": "kv_b_proj", "attention_output": "o_proj",
}  # fmt: skip


def norm_of(a, width):
    return (torch.nn.RMSNorm if a.norm == "rmsnorm" else torch.nn.LayerNorm)(width, eps=a.norm_eps)


class PlainAttention(torch.nn.Module):
    def __init__(self, a, layer):
        super().__init__()
        self.a, self.window, queries, keys = a, a.window(layer) or math.inf, 24, 8
        for name, width in (("query", queries), ("key", keys), ("value", keys), ("attention_gate", queries)):
            self.add_module(name, torch.nn.Linear(24, width, a.qkv_bias))
        self.attention_output = torch.nn.Linear(24, 24, False)
        self.query_norm, self.key_norm = (norm_of(a, width if a.qk_norm_whole else 4) for width in (queries, keys))
        if a.sinks == "learned":
            self.sinks = torch.nn.ParameterDict({"weight": torch.zeros(6)})

    def forward(self, hidden_states, position_embeddings, **_):
        a, x = self.a, hidden_states

        def heads(y, norm=None):
            y = norm(y.unflatten(2, (-1, len(norm.weight)))).flatten(2) if norm else y
            return y.clamp(-a.clip_qkv, a.clip_qkv).unflatten(2, (-1, 4)).transpose(1, 2)

        q, k = heads(self.query(x), self.query_norm), heads(self.key(x), self.key_norm)
        (q, k), v = apply_rotary_pos_emb(q, k, *position_embeddings), heads(self.value(x))
        scores = q @ k.repeat_interleave(3, 1).mT * a.score_scale
        scores = a.score_cap * torch.tanh(scores / a.score_cap) if a.score_cap else scores
        back = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        powers = scores.exp() * ((back >= 0) & (back < self.window))
        sunk = self.sinks["weight"].exp()[:, None, None] if a.sinks == "learned" else float(a.sinks == "zero")
        mixed = powers / (powers.sum(-1, keepdim=True) + sunk) @ v.repeat_interleave(3, 1)
        return self.attention_output(mixed.transpose(1, 2).flatten(2) * self.attention_gate(x).sigmoid()), None


def oracle(a):
    sizes = {
        "vocab_size": 131,
        "hidden_size": 24,
        "intermediate_size": 37,
        "num_hidden_layers": 2,
        "rms_norm_eps": 1e-5,
    }
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": a.num_kv_heads, "use_cache": False}
    if latent := a.latent:
        config = transformers.DeepseekV3Config(
            **sizes, first_k_dense_replace=2, q_lora_rank=latent.query_rank or None, kv_lora_rank=7, qk_nope_head_dim=6,
            qk_rope_head_dim=4, v_head_dim=latent.value_dim, rope_interleave=latent.interleaved,
            attention_bias=a.qkv_bias,
        )  # fmt: skip
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.model.norm = norm_of(a, 24)
    for number, layer in enumerate(model.model.layers):
        layer.self_attn = PlainAttention(a, number)
        layer.input_layernorm, layer.post_attention_layernorm = norm_of(a, 24), norm_of(a, 24)
    return model


def their_name(a, name):
    layer, module, kind = re.fullmatch(r"(layers\.\d+\.)?(\w+)\.(\w+)", name).groups("")
    inner = THEIR_LATENT_NAMES | {"query": "q_b_proj" if a.latent.query_rank else "q_proj"} if a.latent else {}
    module = THEIR_NAMES.get(module) or "self_attn." + inner.get(module, module)
    return "lm_head.weight" if name == "head.weight" else f"model.{layer}{module}.{kind}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each name: the oracle, and the folder of a checkpoint with its weights."""

    made, generator = {}, torch.Generator().manual_seed(0)
    for name, a in MODELS.items():
        start, model, folder = Initializer(0, 0.3).new_model(a), oracle(a), tmp_path_factory.mktemp("model") / "start"
        weights = {
            key: start.read(key) + 0.2 * torch.randn(start.shape(key), generator=generator) for key in start.pieces
        }
        model.load_state_dict({their_name(a, key): value for key, value in weights.items()})
        pieces = by_name(piece_in_memory(key, Box.whole(value.shape), value) for key, value in weights.items())
        write_checkpoint(dataclasses.replace(start, pieces=pieces), folder)
        made[name] = model.eval(), folder
    return made


def one_step(folder):
    return ONE_STEP | RANDOM_TOKENS | {"load": folder}


def assert_matches(name, model, flags, got):
    model = copy.deepcopy(model)
    loss, _ = reference(model, first_samples(flags))
    loss.backward()
    assert got.steps[0]["loss"] == pytest.approx(loss.item(), rel=1e-5), name
    gradients = {their_name(MODELS[name], key): value for key, value in join_boxes(got.gradients).items()}
    expected = {key: parameter.grad for key, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=2e-6, msg=lambda text: f"{name}: {text}")


# At TP 3 and 4, some ranks share a key-value head and one has two. With CP 2 beside TP 2, the heads run out.
@pytest.mark.parametrize(
    ("processes", "layouts"),
    [
        (1, [{}, {"kernels": "reference"}]),
        (3, [{"tp": 3, "sequence_parallel": True}]),
        pytest.param(3, [{"cp": 3, "zero_stage": 3}, {"tp": 3, "kernels": "triton"}], marks=pytest.mark.slow),
        pytest.param(
            4,
            [
                {"tp": 4},
                {"tp": 2, "cp": 2, "sequence_parallel": True, "recompute_granularity": "selective"},
                {"tp": 2, "pp": 2, "micro_batch_size": 1, "recompute_granularity": "full"},
                {"cp": 4, "activation_cpu_offload": True},
            ],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_loss_and_gradients_match(models, processes, layouts):
    cases = [(name, one_step(models[name][1]), layout) for name in MODELS for layout in layouts]
    for (name, flags, _), got in zip(cases, run_all(processes, [flags | layout for _, flags, layout in cases])):
        assert_matches(name, models[name][0], flags, got)


def generate(folders, flags):
    requests = [*REQUESTS, anyshard.Request([n % 131 for n in range(300)], 0, 2)]
    results = []
    for folder in folders:
        with anyshard.Generator.from_flags(flags | {"load": folder, "max_batch_size": 4}) as generator:
            results.append((requests, generator.generate(requests, anyshard.Sampling(temperature=0))))
    return results


@pytest.mark.parametrize("tp", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_generation_matches(models, tp):
    arguments = (
        [folder for _, folder in models.values()],
        {"tp": tp, **TOKENIZER},
    )
    results = generate(*arguments) if tp == 1 else anyshard.spawn(generate, tp, *arguments)[0]
    for (model, _), (requests, completions) in zip(models.values(), results, strict=True):
        assert_greedy(model, requests, completions)


def test_generation_keeps_only_the_latents_and_merges_adapters(tmp_path, monkeypatch):
    flags = (
        AWKWARD
        | LATENT_FLAGS
        | {"num_layers": 2, "train_iters": 2, "lr": 0.1, "lora_rank": 2, "save": tmp_path / "run"}
    )
    trained = {name.split(".")[2] for name in join_boxes(run(flags | {"lora_targets": ["query", "value"]}).gradients)}
    assert trained == {"query_down", "query", "key_value_down", "key_value"}
    assert (
        main(
            [
                "checkpoint",
                "convert",
                str(tmp_path / "run"),
                str(tmp_path / "merged"),
                "--merge-lora",
                "--to",
                "anyshard",
                "--weights-only",
            ]
        )
        == 0
    )
    shapes, tensor, found = set(), KeyValueCache.tensor, []

    def watched(*arguments):
        shapes.add((arguments[1], *(stored := tensor(*arguments)).shape[1:]))
        return stored

    monkeypatch.setattr(KeyValueCache, "tensor", watched)
    for name in ("run", "merged"):
        with anyshard.Generator.from_flags({"load": tmp_path / name, **TOKENIZER}) as generator:
            completions = generator.generate(REQUESTS[:2], anyshard.Sampling(temperature=0))
        found.append([value for completion in completions for value in completion.log_probs])
    assert found[0] == pytest.approx(found[1], abs=1e-4) and shapes == {("latents", 1, 7 + 4)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        LATENT_FLAGS | {"softmax_type": "learnable", "no_rope_freq": "2"},
        LATENT_FLAGS | {"q_lora_rank": None, "qk_layernorm": False, "lora_rank": 2, "lora_dropout": 0.2},
        {
            "softmax_type": "learnable",
            "attention_output_gate": True,
            "window_size": [4, 0],
            "window_attn_skip_freq": "2",
        },
    ],
    ids=["latent", "latent with LoRA", "sinks"],
)
def test_runs_with_dropout_do_not_depend_on_the_layout(model):
    flags = AWKWARD | model | {"num_layers": 2, "train_iters": 3, "lr": 1e-3}
    # With three tokens, one of four ranks has none of its own.
    short = {"seq_length": 3, "micro_batch_size": 1}
    layouts = [
        {"tp": 2, "cp": 2, "sequence_parallel": True, "kernels": "triton", "recompute_granularity": "selective"},
        {"tp": 2, "pp": 2, "sequence_parallel": True, "pipeline_schedule": "zero-bubble", "micro_batch_size": 2},
        {"cp": 4, "zero_stage": 3, "recompute_granularity": "full"},
        {"tp": 4, "sequence_parallel": True, **short},
        {"tp": 2, "sequence_parallel": True, "bf16": True, "fp8": True},
        {"pp": 2, "bitwise": True, "micro_batch_size": 1},
    ]
    *same, fewer, rounded, exact = run_all(4, [flags | layout for layout in layouts])
    alone = run(flags)
    for got in same:
        assert_same_steps(got.steps, alone.steps)
        got.tensors()
    assert_same_steps(fewer.steps, run(flags | short).steps)
    assert rounded.column("loss") == pytest.approx(alone.column("loss"), rel=0.02)
    assert_identical(exact.tensors(), run(flags | {"bitwise": True, "micro_batch_size": 1}).tensors())
