"""A mixture of experts gives the one-process run under every layout, with every balancing term on."""

import dataclasses

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.native.write import write_checkpoint
from anyshard.checkpoint.stored import piece_in_memory
from anyshard.config.train import TrainConfig
from anyshard.launch.elastic.fitting import layout_for
from anyshard.launch.planning import automatic_layout, describe_job
from anyshard.layout.boxes import Box
from tests.support.alignment import QUESTIONS, REWARDS, run_rl, save_chat_model, write_records
from tests.support.runs import AWKWARD, assert_identical, assert_same_steps, run_all

IDLE = 3
MIXTURE = AWKWARD | {
    "num_layers": 3,
    "num_experts": 5,
    "moe_ffn_hidden_size": 11,
    "moe_layer_freq": "[0,1,1]",
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.01,
    "moe_shared_expert_intermediate_size": 7,
    "moe_shared_expert_gate": True,
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss", "pooled_aux_loss"],
    "moe_aux_loss_coeff": [0.3, 0.2, 0.1, 0.1],
    "moe_aux_loss_samples": 2,
    "moe_z_loss_coeff": 0.01,
    "train_iters": 4,
    "eval_interval": 4,
    "eval_iters": 1,
    "split": "9,1,0",
}
# Biases, no gate, and nothing that needs an extra pass while micro-batches hold whole sets.
PLAIN = AWKWARD | {
    "num_layers": 2,
    "num_experts": 5,
    "swiglu": False,
    "disable_bias_linear": False,
    "moe_aux_loss_coeff": 0.3,
    "moe_aux_loss_samples": 2,
    "train_iters": 3,
    "optimizer": "sgd",
    "lr": 0.1,
}
MODELS = {
    "mixture": MIXTURE,
    "plain": PLAIN,
    "lora": PLAIN | {"swiglu": True, "lora_rank": 2, "lora_dropout": 0.2},
    "one sample": PLAIN | {"global_batch_size": 1, "seq_length": 1, "moe_aux_loss_samples": 1},
}
FULL, SELECTIVE = ({"recompute_granularity": kind} for kind in ("full", "selective"))
LAYOUTS = {
    2: [
        ("mixture", {"ep": 2, "micro_batch_size": 3, "ddp_bucket_size": 600} | FULL),
        ("plain", {"ep": 2, "tp": 2, "sequence_parallel": True} | SELECTIVE),
        ("lora", {"tp": 2}),
        ("one sample", {"ep": 2, "cp": 2}),
    ],
    3: [
        ("mixture", {"ep": 3, "fsdp": True, "micro_batch_size": 2}),
        ("lora", {"ep": 3, "micro_batch_size": 1} | SELECTIVE),
        ("one sample", {"ep": 3, "ddp_bucket_size": 100}),
    ],
    4: [
        ("mixture", {"ep": 2, "cp": 2, "fsdp": True, "activation_cpu_offload": True}),
        (
            "mixture",
            {"ep": 2, "pp": 2, "pipeline_schedule": "zero-bubble", "micro_batch_size": 1, "ddp_bucket_size": 9},
        ),
        ("plain", {"ep": 4, "tp": 2, "use_distributed_optimizer": True, "ddp_bucket_size": 300}),
        ("plain", {"ep": 2, "tp": 4, "sequence_parallel": True}),
        ("plain", {"ep": 2, "zero_stage": 2, "micro_batch_size": 2, "ddp_bucket_size": 500}),
    ],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The mixture starts from weights in which one expert's bias keeps every token away."""
    folder = tmp_path_factory.mktemp("experts")
    run_all(1, [MIXTURE | {"save": folder / "new", "train_iters": 1}])
    stored = open_checkpoint(folder / "new")
    pieces = {name: stored.pieces[name] for name in stored.weight_names}
    for name in (name for name in pieces if name.endswith("expert_bias")):
        pieces[name] = [piece_in_memory(name, Box.whole([5]), -9.0 * (torch.arange(5) == IDLE))]
    write_checkpoint(dataclasses.replace(stored, pieces=pieces, progress=None), folder / "start")
    return MODELS | {"mixture": MIXTURE | {"pretrained_checkpoint": folder / "start"}}


@pytest.fixture(scope="module")
def alone(models):
    return dict(zip(models, run_all(1, list(models.values()))))


def assert_same_balancing(steps, expected):
    for step, wanted in zip(steps, expected, strict=True):
        keys = [key for key in wanted if key.startswith("expert_load") or key.endswith("_loss")]
        assert len(keys) >= 6
        assert {key: step[key] for key in keys} == pytest.approx({key: wanted[key] for key in keys}, rel=1e-4)


@pytest.mark.parametrize("processes", LAYOUTS)
def test_the_layout_does_not_show(models, alone, processes):
    runs = run_all(processes, [models[name] | layout for name, layout in LAYOUTS[processes]])
    for (name, layout), got in zip(LAYOUTS[processes], runs):
        expected, tensors = alone[name], alone[name].tensors()
        assert got.steps[0].get("ep") == layout.get("ep")
        assert_same_steps(got.steps, expected.steps)
        assert_same_balancing(got.steps, expected.steps)
        for ours, theirs in zip(got.validations, expected.validations, strict=True):
            assert ours["valid_loss"] == pytest.approx(theirs["valid_loss"], rel=1e-4)
        for key, values in got.tensors().items():
            torch.testing.assert_close(values, tensors[key], atol=2e-4, rtol=1e-3, msg=f"{key} under {layout}")


def test_an_expert_without_tokens_gets_a_gradient_of_zero(alone):
    mixture = alone["mixture"]
    assert mixture.column("expert_load_min/1") == mixture.column("expert_load_min/2") == [0] * 4
    moments = mixture.tensors()["exp_avg/layers.2.experts.down.weight"]
    assert [bool(moment.any()) for moment in moments] == [expert != IDLE for expert in range(5)]


def test_a_run_resumes_across_expert_parallel_sizes(models, alone, tmp_path):
    # The resumed parts name no balancing, and have other micro-batches than the first.
    first = models["mixture"] | {"save": tmp_path, "exit_interval": 1, "moe_aux_loss_samples": None}
    later = {name: value for name, value in first.items() if not name.startswith("moe_")}
    steps = run_all(2, [first | {"ep": 2, "micro_batch_size": 2}])[0].steps
    steps += run_all(3, [later | {"ep": 3, "micro_batch_size": 1, "use_distributed_optimizer": True}])[0].steps
    steps += run_all(1, [later | {"exit_interval": None, "micro_batch_size": 7}])[0].steps
    assert_same_steps(steps, alone["mixture"].steps)
    assert_same_balancing(steps, alone["mixture"].steps)


def test_bitwise_gives_the_same_bits_whatever_else_changes(models):
    fixed = {"bitwise": True, "ep": 2, "micro_batch_size": 2}
    configs = [models[name] | fixed for name in ("mixture", "plain")]
    wider = run_all(4, [configs[0] | {"pp": 2} | FULL, configs[1] | {"fsdp": True}])
    for got, expected in zip(wider, run_all(2, configs)):
        assert_identical(got.tensors(), expected.tensors())
        assert got.column("load_balancing_loss") == expected.column("load_balancing_loss")


def test_a_running_job_changes_its_expert_parallelism(models, alone):
    course = [{"ep": 2, "fsdp": True}, {"ep": 2, "tp": 2}, {"ep": 1}]
    steps, _ = anyshard.spawn(steps_through, 2, models["mixture"], course)
    assert [step.get("ep") for step in steps] == [None, 2, 2, None]
    assert_same_steps(steps, alone["mixture"].steps)
    assert_same_balancing(steps, alone["mixture"].steps)


def steps_through(config, course):
    with anyshard.Trainer(config) as trainer:
        steps = [trainer.step()]
        for flags in course:
            trainer.relayout(**flags)
            steps.append(trainer.step())
    return steps


def test_rl_balances_alike_under_every_layout_and_the_generator_gets_the_bias(tmp_path):
    save_chat_model(tmp_path / "policy", "glm4-moe")
    prompts = write_records(tmp_path / "data.jsonl", [{"prompt": question} for question in QUESTIONS])
    flags = {"hf_model": tmp_path / "policy", "reward_function": f"{REWARDS}:letters", "data_path": prompts, "lr": 1e-3}
    flags |= {"global_batch_size": 3, "samples_per_prompt": 3, "train_iters": 2, "max_new_tokens": 4, "seq_length": 40}
    flags |= {"moe_aux_loss_coeff": 0.5, "moe_aux_loss_samples": 2, "moe_router_bias_update_rate": 0.2}
    flags |= {"input_key": "prompt", "quiet": True, "threads": 1}
    (got,), (expected,) = run_rl(2, flags | {"ep": 2}), run_rl(1, flags)
    for key in ("grad_norm", "load_balancing_loss", "expert_load_max"):
        assert got.column(key) == pytest.approx(expected.column(key), rel=1e-4)
    assert max(got.column("logprob_gap")) < 1e-4


def test_with_too_few_ranks_the_run_says_so_and_goes_on(alone, capfd):
    assert_same_steps(run_all(1, [PLAIN | {"ep": 2, "nproc_per_node": 1}])[0].steps, alone["plain"].steps)
    assert "--ep 2 becomes 1: it must divide the 1 ranks" in capfd.readouterr().err


def test_a_planners_micro_batch_size_does_not_become_the_span_of_the_loss():
    given = TrainConfig.from_dict(PLAIN | {"moe_aux_loss_samples": None, "nproc_per_node": 1})
    with anyshard.Trainer(given) as trainer, automatic_layout(given.replace(auto_layout=True)) as automatic:
        elastic = given.replace(**layout_for(given, trainer._run.plan, 1))
        for config in (automatic, elastic):
            assert config.parallel.micro_batch_size > 1
            assert describe_job(config).model.architecture == trainer.live_model.architecture
