"""Whole runs through the Triton kernels, under the interpreter, against runs through plain PyTorch."""

import pytest
import torch

import anyshard
from drills.features import write_data
from tests.support.models import DECODERS, MODELS, save_tiny_model
from tests.support.runs import AWKWARD, GPT2, assert_same_steps, run, run_all
from tests.support.tokenizers import VOCAB_SIZE, write_bert_tokenizer, write_tokenizer

SHORT = {"train_iters": 2, "global_batch_size": 3, "seq_length": 21, "lr": 1e-3, "quiet": True, "threads": 1}
SHORT |= {"attention_dropout": 0.1, "hidden_dropout": 0.1}
TRITON, REFERENCE = {"kernels": "triton"}, {"kernels": "reference"}
SMALL = {"num_layers": 2, "train_iters": 2, "global_batch_size": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("kernels"))
    return folder


def family_flags(family, folder):
    path = folder / family
    if not path.exists():
        save_tiny_model(
            family, path, vocab_size=VOCAB_SIZE, **{"n_layer" if family == "bloom" else "num_hidden_layers": 2}
        )
        (write_tokenizer if family in DECODERS else write_bert_tokenizer)(path)
    data = {"data_path": folder / "pairs.jsonl"}
    if family not in DECODERS:
        data = {"data_path": folder / "documents.jsonl", "objective": "masked-lm"}
    return SHORT | data | {"hf_model": path}


# These differ the most. The other models run with the slow tests.
ALWAYS = {"mistral", "bloom", "bert"}


@pytest.mark.parametrize("family", [pytest.param(f, marks=[pytest.mark.slow] * (f not in ALWAYS)) for f in MODELS])
def test_each_family_with_dropout_at_tp_2(family, folder):
    flags = family_flags(family, folder)
    split = {"tp": 2, "sequence_parallel": list(MODELS).index(family) % 2 == 0}
    assert_same_steps(run(flags | split | TRITON).steps, run(flags | REFERENCE).steps, rel=2e-5)


@pytest.mark.parametrize(
    "flags",
    [
        AWKWARD | {"tp": 3, "sequence_parallel": True, "qk_layernorm": True, "apply_layernorm_1p": True},
        AWKWARD | {"pp": 2, "pipeline_schedule": "zero-bubble", "recompute_granularity": "full", "micro_batch_size": 2},
        AWKWARD | {"tp": 2, "lora_rank": 2, "lora_dropout": 0.2, "recompute_activations": True},
        pytest.param(
            GPT2
            | {"objective": "prefix-lm", "loss_on_targets_only": True}
            | {"apply_residual_connection_post_layernorm": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["uneven", "pipeline", "lora", "prefixes"],
)
def test_other_features(flags):
    ours, expected = run(flags | SMALL | TRITON), run(flags | SMALL | REFERENCE | {"tp": 1, "pp": 1})
    assert_same_steps(ours.steps, expected.steps, rel=2e-5)
    ours.tensors()


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param({"bf16": True}, marks=pytest.mark.slow),
        {"fp16": True, "initial_loss_scale": 2.0**18, "hysteresis": 1},
    ],
)
def test_16_bits_with_replicas_that_share_the_optimizer(precision):
    flags = AWKWARD | SMALL | precision | {"train_iters": 4, "use_distributed_optimizer": True}
    ours, expected = run_all(2, [flags | TRITON, flags | REFERENCE])
    assert [step.get("skipped") for step in ours.steps] == [step.get("skipped") for step in expected.steps]
    assert ours.steps[0].get("skipped", False) == ("fp16" in precision) and not ours.steps[-1].get("skipped")
    assert ours.column("loss") == pytest.approx(expected.column("loss"), rel=5e-3)
    assert ours.steps[-1]["grad_norm"] == pytest.approx(expected.steps[-1]["grad_norm"], rel=3e-2)


MIXTURE = AWKWARD | SMALL | {"num_layers": 1, "num_experts": 5, "disable_bias_linear": False, "moe_aux_loss_coeff": 0.1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"ep": 2, "recompute_activations": True},
        {"tp": 2, "lora_rank": 2, "lora_dropout": 0.2},
        {"tp": 2, "ep": 2, "global_batch_size": 1, "seq_length": 1},
    ],
    ids=["travelling", "lora", "a rank without rows"],
)
def test_mixtures(flags):
    ours, expected = run(MIXTURE | flags | TRITON, 2), run(MIXTURE | flags | REFERENCE | {"tp": 1, "ep": 1})
    assert_same_steps(ours.steps, expected.steps, rel=2e-5)


def test_dpo_takes_log_probabilities_from_a_split_vocabulary(folder):
    flags = family_flags("llama", folder) | {"data_path": folder / "preferences.jsonl", "objective": "dpo"}
    assert_same_steps(run(flags | TRITON | {"tp": 2}).steps, run(flags | REFERENCE).steps)


def test_rl_generates_and_learns_on_trees_with_a_temperature(folder, tmp_path):
    (tmp_path / "reward.py").write_text("def reward(p, completions, r):\n    return [len(c) for c in completions]\n")
    flags = family_flags("mistral", folder) | {"attention_dropout": 0, "hidden_dropout": 0, "global_batch_size": 2}
    flags |= {"reward_function": f"{tmp_path}/reward.py:reward", "input_key": "prompt", "samples_per_prompt": 3}
    flags |= {"max_new_tokens": 3, "temperature": 0.7, "seq_length": 30, "kl_coef": 0, "no_reference": True}
    ours, expected = run_all(1, [flags | TRITON, flags | REFERENCE], anyshard.RlTrainer)
    assert ours.column("reward") == expected.column("reward") and max(ours.column("logprob_gap")) < 1e-4
    assert ours.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-4)
    assert min(ours.column("grad_norm")) > 0.01


@pytest.mark.slow
def test_a_relayout_may_change_the_kernels():
    with anyshard.Trainer(AWKWARD | SMALL | REFERENCE) as trainer:
        steps = [trainer.step()]
        trainer.relayout(kernels="triton")
        assert trainer._run.plan.kernels.names["adamw"] == "Triton"
        steps.append(trainer.step())
    assert_same_steps(steps, run(AWKWARD | SMALL).steps)


@pytest.mark.slow
def test_smollm2_is_fine_tuned_on_gsm8k(shared):
    flags = {"hf_model": "HuggingFaceTB/SmolLM2-135M", "data_path": shared / "data/gsm8k-train.jsonl", "lr": 1e-4}
    flags |= {"input_key": "question", "target_key": "answer", "seq_length": 256, "global_batch_size": 1}
    steps = {}
    for kernels in ("triton", "reference"):
        with anyshard.Trainer(flags | {"train_iters": 3, "kernels": kernels, "quiet": True}) as trainer:
            steps[kernels] = [trainer.step() for _ in range(3)]
    assert_same_steps(steps["triton"], steps["reference"])
    assert torch.tensor([step["loss"] for step in steps["triton"]]).max() < 3
