"""What goes wrong with data, through the commands."""

import json
import math
from pathlib import Path

import pytest

from anyshard.cli.main import main
from anyshard.data.files import cache
from tests.support.tokenizers import CHAT_TEMPLATE, write_tokenizer

NULL = "--tokenizer-type NullTokenizer --vocab-size 200"
TRAIN = f"train {NULL} --num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 16 --lr 1e-3"
TRAIN += " --global-batch-size 2 --train-iters 1 --threads 1"
LONG = {"prompt": " ".join(map(str, range(40))), "completion": "77 78"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shown(capsys):
    def show(flags):
        assert main(["data", "show", "--json", *flags.split()]) == 0
        return capsys.readouterr().out.splitlines()

    return show


@pytest.fixture
def refusal(capsys):
    def run(command):
        assert main(command.split()) == 2
        output = capsys.readouterr()
        [message] = output.err.splitlines()
        assert not output.out and message.startswith("anyshard: error: ")
        return message

    return run


@pytest.mark.parametrize("command", [TRAIN, f"data show {NULL}", f"data stats {NULL}"], ids=["train", "show", "stats"])
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("cut", "cut.bin is truncated"),
        ("alien", "alien.idx is not a Megatron index"),
        ("data.jsonl --split 99,1", "the validation split of data.jsonl is empty"),
        ("data.jsonl --input-key prompt --target-key reply", "'reply'; its keys are 'prompt', 'completion'"),
        ("data.jsonl --max-record-bytes 99", "data.jsonl, line 2: the record is over the size limit of 99 bytes"),
    ],
)
def test_bad_data_gets_one_message_and_status_2(indexed, jsonl, refusal, command, flags, words):
    for name in ("cut", "alien"):
        indexed(name, [range(40)])
    Path("cut.bin").write_bytes(Path("cut.bin").read_bytes()[:-2])
    Path("alien.idx").write_bytes(b"\xfftOc" + bytes(60))
    jsonl([{"prompt": "1", "completion": "2"}, LONG])
    assert words in refusal(f"{command} --data-path {flags}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [("", "its keys are 'prompt', 'completion'"), ("--max-record-bytes 99", "over the size limit of 99 bytes")],
)
def test_preprocess_refuses_in_the_same_way(jsonl, refusal, flags, words):
    assert words in refusal(f"preprocess --input {jsonl([LONG])} --output-prefix p {NULL} {flags}")


@pytest.mark.parametrize("change", ["tokenizer", "template", "template file", "data"])
def test_a_change_under_the_same_paths_gives_the_samples_of_an_empty_cache(jsonl, shown, change):
    def write_chat(answer):
        jsonl([{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": answer}]}])

    write_chat("the end")
    write_tokenizer("t")
    Path("t.jinja").write_text(CHAT_TEMPLATE)
    flags = "--tokenizer-model t --data-path data.jsonl --seq-length 48"
    if change == "template file":
        flags += " --chat-template t.jinja"
    before = shown(f"{flags} --data-cache-path used")
    if change == "tokenizer":
        content = json.loads(Path("t/tokenizer.json").read_bytes())
        content["model"]["merges"] = []
        Path("t/tokenizer.json").write_text(json.dumps(content))
    elif change == "template":
        write_tokenizer("t", chat_template="!" + CHAT_TEMPLATE)
    elif change == "template file":
        Path("t.jinja").write_text("!" + CHAT_TEMPLATE)
    else:
        write_chat("the ant")
    assert before != shown(f"{flags} --data-cache-path used") == shown(f"{flags} --data-cache-path empty")


@pytest.mark.parametrize("order", ["anyshard", "megatron"])
@pytest.mark.parametrize("keys", [("text",), ("prompt", "completion")])
def test_separate_caches_give_the_same_samples(jsonl, shown, monkeypatch, order, keys):
    jsonl([dict.fromkeys(keys, f"{number} " * (1 + number % 5)) for number in range(60)])
    flags = f"{NULL} --data-path data.jsonl --seq-length 16 --split 1 --data-order {order} --train-iters 4 --samples 30"
    in_memory = shown(f"{flags} --data-cache-path small")
    monkeypatch.setattr(cache, "_SMALL_INDEX", 0)
    for folder in ("host0", "host1", "host1"):
        assert shown(f"{flags} --data-cache-path {folder}") == in_memory
    assert len(set(in_memory)) > 5


@pytest.mark.parametrize(
    ("records", "rule", "words"),
    [
        ([LONG, {**LONG, "prompt": "1"}], "", "1 cut and 0 dropped"),
        ([LONG, {**LONG, "prompt": "1"}], "--truncate end", "0 cut and 1 dropped"),
        ([LONG, LONG], "--truncate keep-target", "2 cut and 0 dropped"),
    ],
)
def test_a_prompt_that_fills_its_row_is_counted_and_the_loss_is_real(jsonl, capfd, records, rule, words):
    assert main(f"{TRAIN} --data-path {jsonl(records)} --metrics-file metrics {rule}".split()) == 0
    assert words in capfd.readouterr().err
    steps = [json.loads(line) for line in Path("metrics").read_text().splitlines()]
    assert [step["loss"] for step in steps if "loss" in step] == [pytest.approx(math.log(201), rel=0.1)]


@pytest.mark.parametrize("rule", ["", "--truncate end", "--truncate drop", "--data-order megatron --split 1"])
def test_training_is_refused_when_every_prompt_fills_its_row(jsonl, refusal, rule):
    assert "Raise --seq-length" in refusal(f"{TRAIN} --data-path {jsonl([LONG, LONG])} {rule}")
