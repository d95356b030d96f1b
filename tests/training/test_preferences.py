"""Learning from pairs: against TRL or the papers, across layouts, and across a resume."""

import math
import shutil

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from tests.support.alignment import (
    ALONE_OR_NOT,
    PLAIN_SGD,
    QUESTIONS,
    assert_same_gradients,
    save_chat_model,
    train_with_trl,
    trl_settings,
    write_records,
)
from tests.support.runs import AWKWARD, assert_identical, assert_same_steps, run, run_all

PAIRS = [
    {"prompt": question + ":", "chosen": " yes" + " and" * (n % 3), "rejected": " no" + "!" * (n % 4)}
    for n, question in enumerate(QUESTIONS)
]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    save_chat_model(folder / "policy", pad_token_id=0)
    save_chat_model(folder / "scorer", head="SequenceClassification", num_labels=1, pad_token_id=0)
    data = {"data_path": write_records(folder / "pairs.jsonl", PAIRS), "seq_length": 40, "global_batch_size": 7}
    return data | {"hf_model": folder / "policy", "train_iters": 3, "lr": 3e-3, "quiet": True, "threads": 1}


@pytest.mark.parametrize(("objective", "loss"), [("reward", None), ("dpo", "sigmoid"), ("dpo", "ipo")])
def test_losses_and_gradients_match_trl(flags, tmp_path, objective, loss):
    import datasets
    import trl

    folder, lr = flags["hf_model"].with_name("policy" if loss else "scorer"), 1e-3 if loss == "ipo" else 0.02
    settings = trl_settings(tmp_path, learning_rate=lr, max_steps=3, per_device_train_batch_size=7)
    settings |= {"model_init_kwargs": {"dtype": torch.float32}}
    args = trl.DPOConfig(beta=0.3, loss_type=[loss], **settings) if loss else trl.RewardConfig(**settings)
    kind = trl.DPOTrainer if loss else trl.RewardTrainer
    theirs = kind(str(folder), args=args, train_dataset=datasets.Dataset.from_list(PAIRS))
    logs = train_with_trl(theirs)

    changes = {"hf_model": folder, "objective": objective, "lr": lr, "micro_batch_size": 3}
    ours = run(flags | PLAIN_SGD | changes | ({"dpo_beta": 0.3, "dpo_loss": loss} if loss else {}))
    assert ours.column("loss") == pytest.approx([log["loss"] for log in logs], rel=1e-4)
    margin = "rewards/margins" if loss else "margin"
    assert ours.column("margin") == pytest.approx([log[margin] for log in logs], rel=1e-3, abs=1e-5)
    accuracy = "rewards/accuracies" if loss else "accuracy"
    assert ours.column("accuracy")[1:] == pytest.approx([log[accuracy] for log in logs[1:]])
    assert_same_gradients(ours.gradients, open_checkpoint(folder).architecture, theirs.model, rel=3e-4)


@pytest.mark.parametrize(("processes", "layouts"), ALONE_OR_NOT)
@pytest.mark.parametrize("objective", ["orpo", "simpo"])
def test_orpo_and_simpo_match_their_papers(flags, objective, processes, layouts):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (kind.from_pretrained(flags["hf_model"]) for kind in (AutoModelForCausalLM, AutoTokenizer))

    def likelihood(prompt, answer):
        """Per token."""
        before, after = tokenizer.encode(prompt), [*tokenizer.encode(answer), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(before) + after])
        return (-model(torch.tensor([before + after]), labels=labels).loss).exp()

    good, bad = (torch.stack([likelihood(p["prompt"], p[side]) for p in PAIRS]) for side in ("chosen", "rejected"))
    if objective == "orpo":
        losses = -good.log() - 0.7 * torch.sigmoid(((good / (1 - good)) / (bad / (1 - bad))).log()).log()
    else:
        losses = -torch.sigmoid(0.7 * (good / bad).log() - 0.3).log()
    losses.mean().backward()
    settings = {f"{objective}_beta": 0.7} | ({"simpo_gamma": 0.3} if objective == "simpo" else {})
    config = flags | PLAIN_SGD | settings | {"objective": objective, "train_iters": 1}
    for ours in run_all(processes, [config | layout for layout in layouts]):
        assert ours.column("loss") == pytest.approx([losses.mean().item()], rel=1e-5)
        assert ours.column("accuracy") == pytest.approx([(good > bad).float().mean().item()])
        assert_same_gradients(ours.gradients, open_checkpoint(flags["hf_model"]).architecture, model)


def test_label_smoothing_mixes_in_the_loss_of_the_swapped_pair(flags, tmp_path):
    save_chat_model(tmp_path / "other", seed=5, num_hidden_layers=2)
    common = {name: flags[name] for name in ("hf_model", "data_path", "quiet")}
    common |= {"objective": "dpo", "reference_model": tmp_path / "other"}
    changes = [{}, {"chosen_key": "rejected", "rejected_key": "chosen"}, {"dpo_label_smoothing": 0.2}]
    plain, swapped, smoothed = (anyshard.evaluate(common | change)["loss"] for change in changes)
    assert abs(plain - swapped) > 0.01
    assert smoothed == pytest.approx(0.8 * plain + 0.2 * swapped)


def test_the_layout_does_not_matter(flags):
    kinds = [{"objective": "reward", "score_head": "mlp"}, {"objective": "dpo"}, {"objective": "dpo", "lora_rank": 2}]
    configs = [flags | {"attention_dropout": 0.1, "adam_eps": 1e-4} | kind for kind in kinds]
    layouts = [{"tp": 2, "pp": 2, "sequence_parallel": True}, {"pp": 2, "use_distributed_optimizer": True}]
    got = run_all(4, [config | layout for layout in layouts for config in configs])
    for parallel, alone in zip(got, 2 * run_all(1, configs)):
        assert_same_steps(parallel.steps, alone.steps)


def test_the_frozen_base_is_the_reference_that_a_second_model_would_be(flags):
    config = flags | {"objective": "dpo", "lora_rank": 2}
    borrowed, loaded = run_all(1, [config, config | {"reference_model": flags["hf_model"]}])
    assert borrowed.column("loss")[0] == pytest.approx(math.log(2))
    assert borrowed.column("loss")[-1] < 0.68
    assert_same_steps(borrowed.steps, loaded.steps, rel=0)


@pytest.mark.parametrize("start", ["hf", "lora", "new"])
def test_a_resumed_run_and_eval_keep_the_original_reference(flags, tmp_path, start):
    config = flags | {"objective": "dpo", "lora_rank": 2 if start == "lora" else None}
    if start == "new":
        model = {name: value for name, value in AWKWARD.items() if name not in ("tokenizer_type", "vocab_size")}
        config = model | config | {"hf_model": None, "mock_data": False, "tokenizer_model": flags["hf_model"]}
        config |= {"hidden_dropout": 0, "attention_dropout": 0}
    saving = config | {"save": tmp_path / "run", "keep_last": 1}
    unbroken = run(config)
    run(saving | {"exit_interval": 1})
    run(saving | {"exit_interval": 2})
    assert main(["checkpoint", "convert", str(tmp_path / "run"), str(tmp_path / "copy"), "--to", "anyshard"]) == 0
    for folder in ("run", "copy"):
        metrics = anyshard.evaluate({"load": tmp_path / folder, "data_path": flags["data_path"], "objective": "dpo"})
        assert metrics["loss"] == pytest.approx(unbroken.column("loss")[2], rel=1e-4)
    resumed = run(saving)
    assert_same_steps(resumed.steps, unbroken.steps[2:], rel=0)
    assert_identical(resumed.tensors(), unbroken.tensors())


def test_a_reference_that_changed_stops_the_resume(flags, tmp_path):
    shutil.copytree(flags["hf_model"], tmp_path / "model")
    config = flags | {"objective": "dpo", "hf_model": tmp_path / "model", "save": tmp_path / "run"}
    run(config | {"exit_interval": 1})
    save_chat_model(tmp_path / "model", seed=9)
    with pytest.raises(anyshard.InputError, match=r"reference takes its frozen weights .* has changed"):
        run(config)


def test_dpo_s_flags_are_not_ignored_by_other_objectives(flags):
    with pytest.raises(anyshard.InputError, match="--dpo-beta has no meaning for --objective reward"):
        run(flags | {"objective": "reward", "dpo_beta": 0.5})
    with pytest.raises(anyshard.InputError, match="--simpo-gamma has no meaning for --objective orpo"):
        run(flags | {"objective": "orpo", "simpo_gamma": 0.5})


def test_a_reward_model_learns_and_its_exports_give_its_scores(flags, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folders = {name: tmp_path / name for name in ("save", "export_hf", "export_peft")}
    run(flags | {"objective": "reward", "lora_rank": 2, "train_iters": 8, "lr": 0.01} | folders)
    ours = anyshard.evaluate({"load": folders["save"], "data_path": flags["data_path"], "objective": "reward"})
    assert ours["accuracy"] == 1
    tokenizer, load = (
        AutoTokenizer.from_pretrained(folders["export_hf"]),
        AutoModelForSequenceClassification.from_pretrained,
    )
    texts = [pair["prompt"] + pair[side] + tokenizer.eos_token for pair in PAIRS for side in ("chosen", "rejected")]
    adapted = PeftModel.from_pretrained(load(flags["hf_model"], num_labels=1), folders["export_peft"])
    for model in (load(folders["export_hf"]), adapted):
        with torch.no_grad():
            scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2)
        assert float((scores[:, 0] - scores[:, 1]).mean()) == pytest.approx(ours["margin"], rel=1e-4)
