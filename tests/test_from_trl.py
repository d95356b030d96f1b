"""The page for TRL's users is true: its commands run, they are TRL's jobs, and each setting there gets an answer."""

import dataclasses
import importlib
import inspect
import re
import shlex
import shutil

import pytest

import anyshard
from anyshard.cli.main import main
from anyshard.errors import InputError
from tests.support.models import save_tiny_model
from tests.support.runs import read_steps
from tests.support.tokenizers import CHAT_TEMPLATE, VOCAB_SIZE, write_tokenizer
from tests.test_docs import ROOT, blocks, commands

PAGE = ROOT / "docs/from-trl.md"


def with_tiny_model(words):
    return ["tiny" if word.startswith("HuggingFaceTB/") else word for word in words]


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A folder without the clone's examples, so that the shipped ones serve."""
    save_tiny_model("llama", tmp_path / "tiny", vocab_size=VOCAB_SIZE, max_position_embeddings=512, num_hidden_layers=1)
    write_tokenizer(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_three_jobs_run_from_any_folder(elsewhere):
    assert len(commands(PAGE)) == 3
    for words in commands(PAGE):
        assert main([*with_tiny_model(words), "--train-iters", "3"]) == 0, words
    written = ("chat-hf/model.safetensors", "lora-adapter/adapter_model.safetensors", "dpo-hf/model.safetensors")
    assert all((elsewhere / "runs" / name).is_file() for name in written)


def test_a_file_of_the_users_comes_before_the_shipped_example(elsewhere, capsys):
    (elsewhere / "examples/data").mkdir(parents=True)
    (elsewhere / "examples/data/chats.jsonl").write_text('{"text": "the thin cat"}')
    assert main(shlex.split("data stats --hf-model tiny --seq-length 4 --data-path examples/data/chats.jsonl")) == 0
    assert "1 record in" in "".join(capsys.readouterr())


def test_the_tables_name_flags_that_exist():
    tables = "\n".join(line for line in PAGE.read_text().splitlines() if line.startswith("|"))
    for flag in set(re.findall(r"`(--[\w-]+)", tables)):
        try:
            anyshard.TrainConfig.from_argv([flag])
        except InputError as error:
            assert "unknown flag" not in str(error)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--r 8", "use --lora-rank"),
        ("--load_in_4bit", "--lora-base-bits 4"),
        ("--use_dora", "only plain LoRA"),
        ("--fsdp full_shard", "alone it is full_shard"),
        ("--deepspeed ds.json", "use --zero-stage"),
    ],
)
def test_a_flag_of_trl_is_answered_with_ours(line, words):
    with pytest.raises(InputError, match=words):
        anyshard.TrainConfig.from_argv(line.split())


def their_settings():
    import peft
    import transformers
    import trl

    kinds = (trl.SFTConfig, trl.DPOConfig, trl.KTOConfig, trl.ModelConfig, trl.ScriptArguments, peft.LoraConfig)
    names = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    return names | inspect.signature(transformers.BitsAndBytesConfig).parameters.keys() - {"kwargs"}


@pytest.mark.slow
def test_every_setting_of_theirs_is_taken_or_answered_and_the_page_invents_none():
    names, unanswered = their_settings(), []
    for name in names:
        try:
            anyshard.TrainConfig.from_argv([f"--{name}", "1"])
        except InputError as error:
            unanswered += [name] if re.search("--help lists|did you mean", str(error)) else []
    assert unanswered == []
    rows = PAGE.read_text().partition("## `TrainingArguments`")[2].splitlines()
    named = {name for row in rows if row.startswith("|") for name in re.findall(r"`([a-z_0-9]+)`", row.split("|")[1])}
    assert named - names == {"ref_model", "simpo_gamma", "merge_and_unload"}


@pytest.mark.slow
@pytest.mark.parametrize("job", range(3))
def test_each_pair_of_commands_is_the_same_job(job, elsewhere, monkeypatch):
    """On a file of one batch, so that the order of the samples does not count."""
    import trl

    lines = "".join(blocks(PAGE, "sh")).replace("\\\n", " ").splitlines()
    script, *theirs = [shlex.split(line)[1:] for line in lines if line.startswith("trl ")][job]
    if script == "dpo":
        # TRL also scores the line break that a template puts after a reply's end token.
        write_tokenizer(elsewhere / "tiny", chat_template=CHAT_TEMPLATE.replace(r"<|im_end|>\n", "<|im_end|>"))
    (elsewhere / "examples/data").mkdir(parents=True)
    for name in ("chats", "preferences"):
        (elsewhere / name).mkdir()
        records = (ROOT / f"examples/data/{name}.jsonl").read_text().splitlines(keepends=True)
        (elsewhere / name / "train.jsonl").write_text("".join(records[:4]))
        shutil.copy(elsewhere / name / "train.jsonl", elsewhere / f"examples/data/{name}.jsonl")
    assert main([*with_tiny_model(commands(PAGE)[job]), "--metrics-file", "ours.jsonl"]) == 0

    losses, trainer = [], {"sft": trl.SFTTrainer, "dpo": trl.DPOTrainer}[script]
    monkeypatch.setattr(trainer, "log", lambda _, logs, *rest: losses.append(logs.get("loss")))
    module = importlib.import_module(f"trl.scripts.{script}")
    words = [*with_tiny_model(theirs), "--use_cpu", "--logging_steps", "1"]
    module.main(*module.make_parser().parse_args_and_config(words))
    ours = [step["loss"] for step in read_steps("ours.jsonl")]
    if "--use_peft" in theirs:
        # The adapters start from other random values.
        assert ours[0] == pytest.approx(losses[0], rel=1e-5) and ours[-1] - ours[0] == pytest.approx(
            losses[9] - losses[0], rel=0.25
        )
    else:
        assert ours == pytest.approx(losses[:10], rel=1e-4)
