"""Distillation: against TRL's loss on whole logits, under the layouts of both models, and across a resume."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from tests.support.alignment import PLAIN_SGD, QUESTIONS, assert_same_gradients, write_records
from tests.support.models import save_tiny_model
from tests.support.runs import assert_identical, assert_same_steps, finished_run, on_ranks, run, run_all
from tests.support.tokenizers import VOCAB_SIZE, write_bert_tokenizer, write_tokenizer

PAIRS = [{"prompt": question + ":", "completion": " yes" + " and" * (n % 3)} for n, question in enumerate(QUESTIONS)]
# Each has a scale or a cap on its logits, or padding, which the two sides must not mix up.
MODELS = {
    "student": ("granite", {"vocab_size": VOCAB_SIZE + 5}),
    "teacher": ("gemma2", {"vocab_size": VOCAB_SIZE + 9, "hidden_size": 36}),
    "narrow": ("pythia", {"vocab_size": VOCAB_SIZE}),
    "mixture": ("mixtral", {"vocab_size": VOCAB_SIZE}),
}
CASES = [
    ("student", "teacher", {}),
    ("student", "narrow", {"distill_loss": "reverse-kl", "distill_temperature": 2.0, "z_loss_coeff": 0.01}),
    ("teacher", "student", {"distill_loss": "jsd", "distill_beta": 0.3, "distill_ce_weight": 0.25}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distillation")
    for seed, (name, (family, changes)) in enumerate(MODELS.items()):
        save_tiny_model(family, folder / name, seed=seed, **changes)
        write_tokenizer(folder / name)
    write_records(folder / "pairs.jsonl", PAIRS)
    write_records(folder / "documents.jsonl", [{"text": question * 9} for question in QUESTIONS])
    return folder


def flags_of(folder, student="student", teacher="teacher", settings=None):
    data = {"data_path": folder / "pairs.jsonl", "seq_length": 40, "global_batch_size": 7, "no_packing": True}
    models = {"hf_model": folder / student, "teacher_model": folder / teacher, "objective": "distill"}
    return data | models | {"train_iters": 3, "lr": 3e-3, "quiet": True, "threads": 1} | (settings or {})


def assert_matches_trl(ours, folder, student, teacher, settings):
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.gkd import GKDTrainer

    tokenizer = AutoTokenizer.from_pretrained(folder / student)
    models = [AutoModelForCausalLM.from_pretrained(folder / n, attn_implementation="eager") for n in (student, teacher)]
    logits, labels = [[], []], []
    for pair in PAIRS:
        prompt, answer = tokenizer.encode(pair["prompt"]), [*tokenizer.encode(pair["completion"]), 0]
        labels += answer
        for model, own in zip(models, logits):
            own.append(model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1])
    own, theirs = torch.cat(logits[0]), torch.cat(logits[1]).detach()
    beta = {"reverse-kl": 1, "jsd": settings.get("distill_beta")}.get(settings.get("distill_loss"), 0)
    shared, temperature = min(own.shape[1], theirs.shape[1]), settings.get("distill_temperature", 1)
    divergence = GKDTrainer.generalized_jsd_loss(own[:, :shared], theirs[:, :shared], None, beta, temperature)
    cross_entropy, mix = F.cross_entropy(own, torch.tensor(labels)), settings.get("distill_ce_weight", 0)
    loss, z_loss = (1 - mix) * divergence + mix * cross_entropy, own.logsumexp(1).square().mean()
    (loss + settings.get("z_loss_coeff", 0) * z_loss).backward()
    expected = {"loss": loss, "divergence": divergence, "lm_loss": cross_entropy}
    for name, value in (expected | ({"z_loss": z_loss} if "z_loss_coeff" in settings else {})).items():
        assert ours.column(name) == pytest.approx([value.item()], rel=2e-5), name
    assert_same_gradients(ours.gradients, open_checkpoint(folder / student).architecture, models[0])


@pytest.mark.parametrize("kernels", ["auto", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_match_trl(folder, case, kernels):
    ours = run(flags_of(folder, *case) | PLAIN_SGD | {"train_iters": 1, "micro_batch_size": 3, "kernels": kernels})
    assert_matches_trl(ours, folder, *case)


@pytest.mark.slow
def test_they_match_trl_under_layouts_of_both_models(folder):
    layouts = [
        {"tp": 2, "pp": 2, "sequence_parallel": True},
        {"tp": 4, "teacher_pp": 2, "teacher_fsdp": True, "micro_batch_size": 1},
        {"cp": 2, "fsdp": True, "teacher_tp": 2, "teacher_fsdp": False, "micro_batch_size": 3},
        {"pp": 2, "pipeline_schedule": "zero-bubble", "teacher_tp": 4, "activation_cpu_offload": True},
    ]
    cases = [*CASES, ("student", "mixture", {"teacher_ep": 2})]
    trials = [(case, layout) for case in cases for layout in layouts]
    got = run_all(4, [flags_of(folder, *case) | PLAIN_SGD | {"train_iters": 1} | layout for case, layout in trials])
    for ours, (case, _) in zip(got, trials):
        assert_matches_trl(ours, folder, *case)


def train_and_move(config, folder):
    records = []
    with anyshard.Trainer(config, [lambda _, record: records.append(record)]) as trainer:
        for layout in ({"tp": 2}, {"tp": 1, "pp": 2}, {"pp": 1, "fsdp": True}):
            trainer.relayout(**layout)
            trainer.step()
            trainer.evaluate()
        return [finished_run(trainer, records, folder)]


def test_the_teacher_serves_a_student_that_changes_its_layout(folder):
    config = flags_of(folder) | {"data_path": folder / "documents.jsonl", "no_packing": False, "split": "5,2"}
    config |= {"global_batch_size": 3, "micro_batch_size": 1, "eval_interval": 1, "adam_eps": 1e-4}
    [moved], alone = on_ranks(2, train_and_move, config | {"teacher_pp": 2}), run(config)
    assert_same_steps(moved.steps, alone.steps)
    assert moved.validations[-1]["valid_loss"] == pytest.approx(alone.validations[-1]["valid_loss"], rel=1e-4)


def test_a_resumed_run_and_eval_keep_the_teacher_and_notice_a_change(folder, tmp_path):
    shutil.copytree(folder / "teacher", tmp_path / "teacher")
    config = flags_of(folder, teacher=tmp_path / "teacher") | {"train_iters": 2}
    unbroken, saving = run(config), config | {"save": tmp_path / "run"}
    run(saving | {"exit_interval": 1})
    measuring = {"load": tmp_path / "run", "data_path": config["data_path"], "objective": "distill", "quiet": True}
    assert anyshard.evaluate(measuring)["loss"] == pytest.approx(unbroken.column("loss")[1], rel=1e-4)
    resumed = run(saving)
    assert_same_steps(resumed.steps, unbroken.steps[1:], rel=0)
    assert_identical(resumed.tensors(), unbroken.tensors())
    save_tiny_model("gemma2", tmp_path / "teacher", seed=9, **MODELS["teacher"][1])
    with pytest.raises(anyshard.InputError, match=r"teacher takes its frozen weights .* has changed"):
        anyshard.evaluate(measuring)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["lora", "megatron-core"])
def test_a_teacher_of_any_format_agrees_with_itself(folder, tmp_path, form):
    from anyshard.cli.main import main

    data, student = {"data_path": folder / "pairs.jsonl", "quiet": True}, tmp_path / "student"
    if form == "lora":
        adapters = {"hf_model": folder / "narrow", "lora_rank": 2, "add_tokens": ["yes"], "lr": 0.1, "train_iters": 3}
        run(data | adapters | {"save": tmp_path / "teacher", "export_hf": student})
    else:
        save_tiny_model("llama", student, vocab_size=VOCAB_SIZE)
        write_tokenizer(student)
        assert main(["checkpoint", "convert", str(student), str(tmp_path / "teacher"), "--to", form, "--tp", "2"]) == 0
    models = {"hf_model": student, "teacher_model": tmp_path / "teacher", "objective": "distill"}
    assert anyshard.evaluate(data | models)["loss"] == pytest.approx(0, abs=1e-6)


def test_what_cannot_work_is_refused_before_the_run(folder, tmp_path):
    for name in ("other", "short"):
        shutil.copytree(folder / "narrow", tmp_path / name)
    write_bert_tokenizer(tmp_path / "other")
    settings = json.loads((tmp_path / "short/config.json").read_text()) | {"max_position_embeddings": 16}
    (tmp_path / "short/config.json").write_text(json.dumps(settings))
    refusals = {
        "has another tokenizer: id 0 is '<|endoftext|>' to the student": {"teacher_model": tmp_path / "other"},
        "'<new>' to the student, and nothing to the teacher": {"add_tokens": ["<new>"]},
        "has only 16 positions": {"teacher_model": tmp_path / "short"},
        "needs a teacher": {"teacher_model": None},
        "--teacher-model is only for --objective distill": {"objective": None},
        "add --distill-loss jsd": {"distill_beta": 0.3},
        "for the teacher, whose layout": {"teacher_pp": 8},
    }
    for message, change in refusals.items():
        with pytest.raises(anyshard.InputError) as refusal:
            anyshard.train(flags_of(folder) | change | {"dry_run": True})
        assert message in str(refusal.value)


@pytest.mark.slow
def test_classes_of_transformers_match_trl_too(folder):
    layouts = [{"fsdp": True, "teacher_pp": 2}, {"tp": 2, "teacher_tp": 1}]
    hosted = PLAIN_SGD | {"train_iters": 1, "model_impl": "transformers"}
    trials = [(case, layout) for case in CASES[::2] for layout in layouts]
    for ours, (case, _) in zip(run_all(2, [flags_of(folder, *c) | hosted | layout for c, layout in trials]), trials):
        expected = run(flags_of(folder, *case) | PLAIN_SGD | {"train_iters": 1})
        assert_matches_trl(expected, folder, *case)
        assert_same_steps(ours.steps, expected.steps)
