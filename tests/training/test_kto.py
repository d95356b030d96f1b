"""KTO: against TRL, on data of every shape, and across layouts and a resume."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.config.data import DataConfig
from anyshard.config.train import TrainConfig
from anyshard.data.sample import Sample
from anyshard.data.samples.examples import ExampleMaker
from anyshard.data.samples.rows import Recipe
from anyshard.data.samples.verdicts import Mismatched
from anyshard.run.plan import plan_data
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
from tests.support.runs import assert_identical, assert_same_steps, run, run_all

RECORDS = [
    {"prompt": f"{question} {n}:", "completion": " yes" + " and" * (n % 3) + "!" * (n % 4), "label": n % 5 < 3}
    for n, question in enumerate(2 * QUESTIONS)
]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kto")
    save_chat_model(folder / "policy", pad_token_id=0)
    save_chat_model(folder / "reference", pad_token_id=0, seed=3)
    data = {"data_path": write_records(folder / "marked.jsonl", RECORDS), "seq_length": 48, "global_batch_size": 7}
    models = {"hf_model": folder / "policy", "reference_model": folder / "reference", "objective": "kto"}
    return data | models | {"train_iters": 2, "lr": 3e-3, "quiet": True, "threads": 1}


def answers(flags):
    """Return the prompt, the scored text and the verdict of an epoch's samples, in the order of training."""
    tokenizer, data = plan_data(TrainConfig.from_dict(flags))
    found = []
    for number in range(data.samples_per_epoch):
        sample = data.train[number]
        row, scored = sample.rows[0], sample.rows[0].loss_weights > 0
        texts = row.tokens[: scored.argmax() + 1], row.labels[scored]
        found.append((*(tokenizer.decode(ids.tolist()) for ids in texts), sample.fields["desirable"]))
    return found


@pytest.mark.parametrize(("processes", "layouts"), ALONE_OR_NOT)
def test_losses_and_gradients_match_trl(flags, tmp_path, monkeypatch, processes, layouts):
    import datasets
    import trl
    from transformers import AutoModelForCausalLM

    # TRL swaps answers within its batches, so it must get them in the same order.
    by_prompt = {record["prompt"]: record for record in RECORDS}
    ordered = datasets.Dataset.from_list([by_prompt[prompt] for prompt, _, _ in answers(flags)])
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, **_: self)
    theirs = trl_settings(tmp_path, learning_rate=0.02, max_steps=2, per_device_train_batch_size=7)
    args = trl.KTOConfig(beta=0.2, desirable_weight=0.7, undesirable_weight=1.3, **theirs)
    policy, reference = (AutoModelForCausalLM.from_pretrained(flags[name]) for name in ("hf_model", "reference_model"))
    logs = train_with_trl(trl.KTOTrainer(policy, reference, args=args, train_dataset=ordered))

    weights = {"kto_beta": 0.2, "kto_desirable_weight": 0.7, "kto_undesirable_weight": 1.3}
    names = {"loss": "loss", "kl": "kl", "chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    for ours in run_all(processes, [flags | PLAIN_SGD | weights | {"lr": 0.02} | layout for layout in layouts]):
        assert max(ours.column("kl")) > 0.1
        for own, other in (names | {"margin": "rewards/margins"}).items():
            assert ours.column(own) == pytest.approx([log[other] for log in logs], rel=1e-4, abs=1e-5), own
        assert_same_gradients(ours.gradients, open_checkpoint(flags["hf_model"]).architecture, policy, rel=3e-4)


def test_a_validation_has_one_baseline_however_many_rounds_it_takes(flags):
    config = {name: flags[name] for name in ("hf_model", "reference_model", "data_path", "objective", "quiet")}
    whole, in_rounds = (anyshard.evaluate(config | {"micro_batch_size": size}) for size in (14, 1))
    assert whole["kl"] > 0.1
    assert in_rounds == pytest.approx(whole, rel=1e-4)


def test_records_of_every_shape(flags, tmp_path):
    def read(records):
        return sorted(answers(flags | {"data_path": write_records(tmp_path / "data.jsonl", records), "seq_length": 64}))

    def turn(role, text):
        return {"role": role, "content": text}

    texts = [("a", " b<|endoftext|>", 1), ("a", " c<|endoftext|>", 0)]
    for good, bad in [(True, False), ("TRUE", "False "), (1, 0), ("1.0", 0.0), ("yes", "no")]:
        marked = [{"prompt": "a", "completion": " c", "label": bad}, {"prompt": "a", "completion": " b", "label": good}]
        assert read(marked) == texts
    assert read([{"prompt": "a", "chosen": " b", "rejected": " c"}]) == texts
    history, answer = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")], [turn("assistant", "d")]
    [(prompt, *judged)] = chat = read([{"prompt": history, "completion": answer, "label": False}])
    assert prompt.endswith("c<|im_end|>\n<|im_start|>assistant\n")
    assert judged == ["d<|im_end|>", 0]
    assert read([{"messages": history + answer, "kto_tag": False}]) == chat
    for record, message in [({}, "KTO needs the key 'label'"), ({"label": 3}, "its label is 3; write true")]:
        with pytest.raises(anyshard.InputError, match=message):
            read([{"prompt": "a", "completion": " b"} | record])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=4))
def test_a_prompt_gets_the_answer_of_the_sample_before_it(lengths):
    maker = ExampleMaker(Recipe(DataConfig(), None, "kto", 10, 0, None, False))
    parts = [[np.arange(p) + 100 * n + 1, np.arange(a) + 100 * n + 50] for n, (p, a) in enumerate(lengths)]
    swapped = Mismatched([Sample((maker.row([each], ""),)) for each in parts], range(len(parts)))
    for place, (prompt, _) in enumerate(parts):
        got, expected = swapped[place].rows[0], maker.row([[prompt, parts[place - 1][1]]], "")
        for name in ("tokens", "labels", "loss_weights", "segment_ids", "position_ids", "prefix"):
            assert getattr(got, name).tolist() == getattr(expected, name).tolist(), name


def test_what_cannot_work_is_refused_and_uneven_data_is_named(flags, tmp_path, capsys):
    with pytest.raises(anyshard.InputError, match="give --global-batch-size 2 or more"):
        anyshard.train(flags | {"global_batch_size": 1, "dry_run": True})
    with pytest.raises(anyshard.InputError, match="--kto-beta has no meaning for --objective sft"):
        anyshard.train(flags | {"objective": None, "reference_model": None, "kto_beta": 1, "dry_run": True})
    uneven = write_records(tmp_path / "uneven.jsonl", [record | {"label": n < 2} for n, record in enumerate(RECORDS)])
    anyshard.train(flags | {"data_path": uneven, "dry_run": True, "quiet": False})
    assert "--kto-desirable-weight 6 alone" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_the_layout_does_not_matter(flags):
    own = {"reference_model": None, "lora_rank": 2, "lr": 0.05}
    configs = [flags | {"attention_dropout": 0.1, "adam_eps": 1e-4, "train_iters": 3} | kind for kind in ({}, own)]
    layouts = [{"tp": 2, "pp": 2, "sequence_parallel": True}, {"fsdp": True, "micro_batch_size": 1}, {"cp": 2}]
    got = run_all(4, [config | layout for layout in layouts for config in configs])
    for parallel, alone in zip(got, 3 * run_all(1, configs)):
        assert_same_steps(parallel.steps, alone.steps)
        assert parallel.column("kl") == pytest.approx(alone.column("kl"), abs=1e-4)


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(flags, tmp_path):
    config = flags | {"reference_model": None, "train_iters": 3}
    unbroken = run(config)
    run(config | {"save": tmp_path, "exit_interval": 2})
    resumed = run(config | {"save": tmp_path})
    assert unbroken.column("loss")[0] == 0.5
    assert_same_steps(resumed.steps, unbroken.steps[2:], rel=0)
    assert_identical(resumed.tensors(), unbroken.tensors())
