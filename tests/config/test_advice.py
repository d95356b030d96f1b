"""Flags as users bring them: from today's Megatron, from transformers, twice, or in YAML."""

import importlib
import re

import pytest

from anyshard.cli.main import COMMANDS, main
from anyshard.config.advice import FROM_TRANSFORMERS
from anyshard.config.alignment import RlConfig
from anyshard.config.architecture import Architecture
from anyshard.config.train import TrainConfig
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.errors import InputError
from anyshard.model.transformer import Transformer


def read(line):
    return TrainConfig.from_argv(line.split())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--gradient-checkpointing", "--recompute-granularity full"),
        ("--max-steps 5", "use --train-iters"),
        ("--learning-rate 1", "use --lr"),
        ("--output_dir a", "use --save"),
        ("--gradient-accumulation-steps 4", "--global-batch-size"),
        ("--load-in-4bit", "use --lora-base-bits"),
        ("--test-global-batch-size 4", "--help lists"),
        ("--max-tokens 4", "--help lists"),
        ("--hiden-size 4", "did you mean --hidden-size?"),
        ("--step-batch-size-schedule 5:2", "begin at 0"),
        ("--step-batch-size-schedule 0:2 --global-batch-size 4", "leave out --global-batch-size"),
        ("--moe-expert-capacity-factor 2", "unsupported"),
        ("--rotary-scaling-factor 4", "without --rope-type yarn"),
    ],
)
def test_a_refusal_names_the_right_flag_or_none(line, words):
    with pytest.raises(InputError, match=re.escape(words)):
        read(line)


def test_all_advice_names_flags_that_exist():
    named = {name for advice in FROM_TRANSFORMERS.values() for name in re.findall(r"--([\w-]+)", advice)}
    assert {name.replace("-", "_") for name in named} <= {*RlConfig().to_dict(), "tp", "pp", "cp", "ep"}


@pytest.mark.parametrize(
    "line",
    [
        "--expert-model-parallel-size 1 --hybrid-mlp-ratio 0 --moe-grouped-gemm false",
        "--padded-vocab-size 128 --fsdp-double-buffer --fsdp-manual-registration",
        "--exit-signal SIGTERM --enable-experimental --dataloader-fast-cache-load --eval-micro-batch-size 1",
    ],
)
def test_megatrons_flags_that_ask_for_nothing_change_nothing(line):
    assert read(line).to_dict() == read("").to_dict()


def test_todays_megatron_flags_take_effect():
    config = read("--split '99,1,0' --eval-global-batch-size 3 --full-validation --dataloader-inter-document-masking")
    assert config.data.shares() == (0.99, 0.01, 0) and config.data.reset_attention_mask and config.run.full_validation
    config = read("--tokenizer-type NullTokenizer --vocab-size 99 --null-tokenizer-eod-id 98")
    tokenizer = load_tokenizer(config.tokenizer, {})
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (98, 100)
    assert read("--position-embedding-type yarn").model.stated()["rope_scaling"][0].kind == "yarn"


@pytest.mark.parametrize(
    ("line", "split"),
    [
        ("--pp 4 --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 3", (1, 4, 4, 3)),
        ("--pp 2 --decoder-last-pipeline-num-layers 4 --pipeline-schedule interleaved", (4, 2, 4, 2)),
        ("--decoder-last-pipeline-num-layers 4", (12,)),
    ],
)
def test_the_first_and_last_stages_get_the_layers_asked_for(line, split):
    parallel = read(line).parallel
    assert Transformer(Architecture(12, 8, 8, 2, 2, 4, 9, 9), 9).layout(parallel, parallel.pp).layer_split == split


def test_the_last_of_a_repeated_flag_wins_with_a_warning():
    config = read("--data-path a --lr 1 --data_path b --lr 1")
    assert config.data.data_path == ("b",) and len(config.warnings) == 1 and "'a' does not" in config.warnings[0]


def test_values_in_yaml_mean_what_they_mean_on_a_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    text = "save: ~/run\ntrain-iters: 0100\nwandb-exp-name: no\nload: ~\nchat-template-kwargs: {enable_thinking: false}"
    (path := tmp_path / "a.yaml").write_text(text)
    config = read(f"--config {path} --metrics-file=~/m")
    assert (config.checkpoint.save, config.log.metrics_file) == ("/home/someone/run", "/home/someone/m")
    assert (config.run.train_iters, config.log.wandb_exp_name, config.checkpoint.load) == (100, "no", None)
    assert config.tokenizer.template_variables == {"enable_thinking": False}
    path.write_text("exit-duration-in-mins: 3:50")
    with pytest.raises(InputError, match="'3:50'; give a number"):
        read(f"--config {path}")


@pytest.mark.parametrize(
    ("command", "first", "absent"),
    [("eval", "--json", "--lr "), ("rl", "--algorithm", "--mock-data"), ("generate", "--prompt", "--recompute-method")],
)
def test_help_begins_with_a_commands_own_flags_and_lists_none_that_it_ignores(capsys, command, first, absent):
    assert main([command, "--help"]) == 0
    flags = [line.strip() for line in capsys.readouterr().out.splitlines() if line.startswith("  --")]
    assert flags[0].startswith(first) and not any(flag.startswith(absent) for flag in flags)


def test_the_help_of_rl_lists_every_flag_that_train_lacks(capsys):
    assert main(["rl", "--help"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  --")}
    own = RlConfig().to_dict().keys() - TrainConfig().to_dict().keys()
    assert {"--" + name.replace("_", "-") for name in own} - listed == set()


def test_every_borrowed_flag_is_one_of_train():
    for name in COMMANDS.keys() - {"checkpoint"}:
        assert importlib.import_module(f"anyshard.cli.{name}").USAGE.borrowed <= TrainConfig().to_dict().keys()
