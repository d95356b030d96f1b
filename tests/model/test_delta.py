"""Models with gated-delta layers: their flags, layouts, packed rows, generation and RL."""

import re

import pytest
import torch
import torch.nn.functional as F

import anyshard
from anyshard import Generator, InputError, Request, Sampling
from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.checkpoint.initial import Initializer
from anyshard.cli.main import main
from anyshard.config.layers import Delta
from anyshard.config.train import TrainConfig
from anyshard.cost.machine import Speeds
from anyshard.inference import decoding, recurrent
from anyshard.layout.grid import Layout
from anyshard.model.embedding import Embedding
from anyshard.model.sublayers.delta import GatedDelta
from drills.features import write_data
from tests.inference.test_generator import generate_each
from tests.model.test_families import ONE_STEP, first_samples
from tests.support import insides
from tests.support.alignment import QUESTIONS, REWARDS, assert_same_gradients, run_rl, save_chat_model, write_records
from tests.support.generation import REQUESTS, assert_greedy
from tests.support.models import save_tiny_model
from tests.support.runs import AWKWARD, as_argv, assert_identical, assert_same_steps, run, run_all

SLOW, GREEDY = pytest.mark.slow, Sampling(temperature=0)
VARIANT = {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": "2"}
# Two ranks share the second key head, and at TP 2 x CP 2 the parts have two heads and one.
HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 5, "linear_value_head_dim": 7}
HYBRID = AWKWARD | VARIANT | HEADS | {"num_layers": 3, "train_iters": 2, "global_batch_size": 3, "adam_eps": 1e-4}
MODELS = {
    "awkward": HYBRID,
    "lora": HYBRID | {"lora_rank": 2, "lora_dropout": 0.1},
    # At CP 4, some ranks have no token and some no head.
    "two tokens": HYBRID | {"seq_length": 2, "global_batch_size": 1, "linear_num_value_heads": 3},
    "muon": HYBRID | {"optimizer": "muon", "num_experts": 3, "mtp_num_layers": 1},
    "long": HYBRID | {"seq_length": 150, "linear_attention_freq": "[1]*3", "linear_conv_kernel_dim": 1},
}
FULL, SELECTIVE = {"recompute_granularity": "full"}, {"recompute_granularity": "selective"}
QUICK = [
    ("awkward", {"tp": 2, "cp": 2, "sequence_parallel": True, "fsdp": True} | SELECTIVE),
    ("two tokens", {"cp": 4}),
]
FURTHER = [
    ("awkward", {"tp": 4} | FULL),
    ("awkward", {"cp": 2, "pp": 2, "pipeline_schedule": "zero-bubble", "micro_batch_size": 1} | SELECTIVE),
    ("awkward", {"zero_stage": 2, "activation_cpu_offload": True, "optimizer_cpu_offload": True} | SELECTIVE),
    ("awkward", {"tp": 2, "kernels": "triton"} | SELECTIVE),
    ("lora", {"tp": 2, "cp": 2, "sequence_parallel": True} | FULL),
    ("lora", {"tp": 2, "pp": 2} | SELECTIVE),
    ("muon", {"tp": 2, "ep": 2, "fsdp": True}),
    ("long", {"cp": 4, "fsdp": True} | FULL),
    ("long", {"tp": 2, "kernels": "reference"} | SELECTIVE),
]


@pytest.mark.parametrize("cases", [QUICK, pytest.param(FURTHER, marks=SLOW)], ids=["quick", "further"])
def test_every_layout_gives_the_one_process_run(cases):
    alone = {name: run(MODELS[name]) for name in dict(cases)}
    for (name, layout), got in zip(cases, run_all(4, [MODELS[name] | layout for name, layout in cases])):
        assert_same_steps(got.steps, alone[name].steps)
        close = {"msg": lambda text, layout=layout: f"{layout}: {text}"}
        torch.testing.assert_close(got.tensors(), alone[name].tensors(), rtol=1e-3, atol=1e-4, **close)


@SLOW
def test_bitwise_runs_agree_and_narrow_types_stay_near():
    exact = HYBRID | {"bitwise": True, "micro_batch_size": 1}
    assert_identical(run(exact | {"pp": 2, "fsdp": True} | SELECTIVE, 4).tensors(), run(exact).tensors())
    narrow = [{"bf16": True}, {"fp16": True, "loss_scale": 64}, {"fp8": True}]
    wide, *others = run_all(1, [HYBRID | flags for flags in [{}, *narrow]])
    for got in others:
        assert got.column("loss") == pytest.approx(wide.column("loss"), rel=0.03)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delta")
    return save_chat_model(folder, "qwen3.5"), folder


def test_each_example_of_a_packed_row_is_scored_as_transformers_scores_it_alone(saved, tmp_path):
    (model, folder), total, segments = saved, 0, 0
    write_data(tmp_path)
    flags = ONE_STEP | {"hf_model": folder, "data_path": tmp_path / "pairs.jsonl", "global_batch_size": 2}
    rows = [sample.rows[0] for sample in first_samples(flags | {"seq_length": 48})]
    for row in rows:
        for own in (row.segment_ids == segment for segment in set(row.segment_ids) - {0}):
            tokens, labels, weights = (torch.tensor(x[own]) for x in (row.tokens, row.labels, row.loss_weights))
            losses = F.cross_entropy(model(tokens[None].long()).logits[0], labels.long(), reduction="none")
            total, segments = total + (losses * weights).sum(), segments + 1
    loss, got = total / sum(row.loss_weights.sum() for row in rows), run(flags | {"seq_length": 48})
    loss.backward()
    assert segments > len(rows) and got.column("loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_gradients(got.gradients, open_huggingface(str(folder)).architecture, model)


def test_rows_that_wait_move_and_come_in_parts_keep_their_states(saved, monkeypatch):
    model, folder = saved
    monkeypatch.setitem(decoding._PROMPT_TOKENS_PER_PASS, "cpu", 6)
    requests = [*REQUESTS, *(Request([5, 9, 3], 0, limit) for limit in (2, 3, 2))]
    with Generator.from_flags({"hf_model": folder, "max_batch_size": 3}) as cramped:
        assert_greedy(model, requests, cramped.generate(requests, GREEDY))


def test_one_prompt_is_computed_once_and_the_cache_is_as_large_as_counted(saved, monkeypatch):
    fed, embed, held, of_layer = [], Embedding.forward, set(), recurrent.RecurrentCache.of_layer
    monkeypatch.setattr(Embedding, "forward", lambda self, b, *more: fed.append(len(b.tokens)) or embed(self, b, *more))

    def watched(self, inputs):
        held.add(sum(part.nbytes for part in of_layer(self, inputs)))
        return of_layer(self, inputs)

    monkeypatch.setattr(recurrent.RecurrentCache, "of_layer", watched)
    with Generator.from_flags({"hf_model": saved[1], "max_batch_size": 2}) as own:
        own.generate([Request(range(30), 0, limit) for limit in (2, 9, 2, 2)], GREEDY)
        assert sum(fed) == 29 + 2 + 9 + 2 + 2
        assert held == {2 * GatedDelta.cache_per_row(own.architecture, 0, Layout(), 4)}


@SLOW
def test_the_layout_and_the_kernels_change_no_token(tmp_path):
    models = {name: save_tiny_model(name, tmp_path / name) for name in ("qwen3.5", "qwen3-next")}
    cases = [("qwen3.5", {"tp": 4}), ("qwen3-next", {"tp": 2, "pp": 2, "max_batch_size": 2})]
    by_rank = anyshard.spawn(generate_each, 4, [{"hf_model": tmp_path / name, **flags} for name, flags in cases])
    for (name, _), (greedy, _, _) in zip(cases, by_rank[0]):
        assert_greedy(models[name], REQUESTS, greedy)
    with Generator.from_flags({"hf_model": tmp_path / "qwen3.5", "kernels": "triton"}) as own:
        assert_greedy(models["qwen3.5"], REQUESTS[3:5], own.generate(REQUESTS[3:5], GREEDY))


def rl_flags(policy, folder):
    prompts = write_records(folder / "prompts.jsonl", [{"q": question} for question in QUESTIONS])
    flags = {"hf_model": policy, "data_path": prompts, "input_key": "q", "reward_function": f"{REWARDS}:letters"}
    flags |= {"max_new_tokens": 4, "samples_per_prompt": 3, "global_batch_size": 2, "train_iters": 2, "lr": 1e-3}
    return flags | {"adam_eps": 1e-4, "quiet": True, "threads": 1}


def test_rl_scores_the_completions_of_one_prompt_as_they_were_drawn(saved, tmp_path):
    (got,) = run_rl(1, rl_flags(saved[1], tmp_path))
    assert max(got.column("logprob_gap")) < 1e-4 < got.column("grad_norm")[0]


@SLOW
def test_ppo_with_a_recurrent_policy_or_critic_does_not_depend_on_the_layout(saved, tmp_path):
    save_chat_model(tmp_path / "llama")
    save_chat_model(tmp_path / "critic", "qwen3-next", "SequenceClassification", num_labels=1)
    ppo = {"algorithm": "ppo"}
    configs = [
        rl_flags(saved[1], tmp_path) | ppo | {"lora_rank": 2},
        rl_flags(tmp_path / "llama", tmp_path) | ppo | {"value_model": tmp_path / "critic"},
    ]
    layouts = [{"tp": 2, "generator_pp": 2}, {"cp": 2}]
    for got, expected in zip(run_rl(2, *map(dict.__or__, configs, layouts)), run_rl(1, *configs)):
        for key in ("reward", "grad_norm", "value_loss", "value_grad_norm"):
            assert got.column(key) == pytest.approx(expected.column(key), rel=1e-4, abs=5e-6), key
        assert max(got.column("logprob_gap")) < 1e-4


@SLOW
@pytest.mark.parametrize("flags", [{}, SELECTIVE], ids=["all", "selective"])
def test_a_block_keeps_about_the_bytes_that_the_planner_counts(flags):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 48, "hidden_dropout": 0, "seq_length": 128}
    with anyshard.Trainer(MODELS["long"] | sizes | flags) as trainer:
        plan, saved = insides.plan_of(trainer), []
        mesh = trainer.live_model.world.mesh(plan.execution.layout)
        subject = plan.model.subject("block of kind 0", mesh, plan.config.parallel, plan.kernels)
        hidden, batch = subject.inputs(8)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            subject.run(hidden.requires_grad_(), batch)
    storages = (x.untyped_storage() for x in saved if not isinstance(x, torch.nn.Parameter))
    kept = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    cost = plan.model.costs(Speeds(1, 1, 0), True, 1, False, [8]).layers[0].passes[8]
    assert kept == pytest.approx(cost.kept - cost.freed * bool(flags), rel=0.05)


def new_architecture(flags):
    return TrainConfig.from_dict(flags).model.new_architecture(131, 17)


def test_the_flags_have_megatrons_defaults_and_the_heads_start_with_short_and_long_memories():
    a = new_architecture(AWKWARD | VARIANT | {"linear_attention_freq": "4"})
    assert a.delta == Delta(16, 32, 128, 128, 4)
    assert [a.block_spec(layer).mixer.name for layer in range(5)] == ["delta"] * 3 + ["attention", "delta"]
    start = Initializer(0).new_model(a)
    rates, steps = start.read("layers.0.delta.log_rate").exp(), F.softplus(start.read("layers.0.delta.step_bias"))
    assert 1 <= rates.min() < 4 < 12 < rates.max() <= 16 and 1e-3 <= steps.min() < 3e-3 < 0.03 < steps.max() <= 0.1
    assert 0.49 < start.read("layers.0.delta.key_filter.weight").abs().max() <= 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"linear_attention_freq": None}, "needs --linear-attention-freq"),
        ({"linear_attention_freq": "1"}, "leaves no gated-delta layer"),
        ({"linear_attention_freq": "[1,0]"}, "one for each of the model's 3 layers"),
        ({"linear_num_key_heads": 4}, "cannot share 4 key heads"),
        ({"swiglu": False}, "only RMSNorm and SiLU"),
        ({"linear_num_value_heads": 3, "tp": 4}, "3 value heads of linear attention"),
        ({"objective": "prefix-lm"}, "prefix-lm .* gated-delta"),
        ({"loss_on_targets_only": True}, "prefix-lm .* gated-delta"),
        ({"objective": "span-corruption", "prefixlm": True}, "prefix-lm .* gated-delta"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, message, capsys):
    assert main(["train", *as_argv(HYBRID | flags), "--dry-run"]) == 2
    assert re.search(message, " ".join(capsys.readouterr().err.split()))


def test_megatrons_formats_are_refused(saved, tmp_path, capsys):
    assert main(["checkpoint", "convert", str(saved[1]), str(tmp_path / "out"), "--to", "megatron-dist"]) == 2
    assert "delta" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_flags_that_contradict_a_stored_model_are_refused():
    stored = new_architecture(HYBRID)
    assert TrainConfig.from_dict(HYBRID).model.adapt_architecture(stored, "x", False) == stored
    for name, value in (("linear_key_head_dim", 6), ("linear_attention_freq", "3")):
        with pytest.raises(InputError, match=name.replace("_", "-")):
            TrainConfig.from_dict(HYBRID | {name: value}).model.adapt_architecture(stored, "x", False)
