"""Every file and key is used, or is named."""

import errno
import fcntl
import gzip
import json
import os
import resource
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard.cli.main import main
from anyshard.config.data import TokenizerConfig
from anyshard.data.files import cache
from anyshard.data.files.opening import zstd
from anyshard.data.mixture.megatron_order import GreedyMixture
from anyshard.data.text import tokenized
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.errors import InputError
from tests.data.test_tokenizer import flags_for
from tests.support.tokenizers import write_tokenizer

CHAT = [{"role": "user", "content": "Name a knot."}, {"role": "assistant", "content": "It's the bowline."}]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(data, tokenizer):
    sources = [portion.source for portion in data.portions["train", ""]]
    documents = [source.corpus.document(n) for source in sources for n in range(source.corpus.documents)]
    return [tokenizer.decode(np.concatenate(parts)).removesuffix("<|endoftext|>") for parts in documents]


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def test_each_file_of_a_folder_is_read_or_named(opened, tiny):
    read = ["data/a.jsonl", "data/license-agreements.jsonl", "data/metadata-qa.jsonl", "elsewhere/b.jsonl"]
    skipped = ["data/part-00000.gz", "data/a.jsonl.1", "data/_2024/d.jsonl", "data/README.md", "data/.git/x.json"]
    for name in read + skipped:
        write(name, json.dumps({"text": name}))
    Path("data/linked").symlink_to("../elsewhere")
    Path("data/loop").symlink_to(".")
    data = opened("data")
    assert sorted(texts(data, tiny)) == read
    assert all(name in " ".join(data.notes) for name in ("part-00000.gz", "a.jsonl.1", "_2024"))
    assert all(name in " ".join(data.summary) for name in ("4 records in 4 files", "README.md", ".git", "loop"))
    Path("data/gone.jsonl").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"gone\.jsonl: the link leads to nothing"):
        opened("data")
    assert "gone.jsonl" in " ".join(opened("data", resumed="yes").notes)


def test_a_note_beside_records_does_not_change_the_objective(opened):
    write("data/NOTES.md", "About")
    write("data/a.jsonl", json.dumps({"instruction": "Q", "output": "A", "text": "Q A"}))
    data = opened("data")
    assert data.objective == "sft" and "NOTES.md" in data.notes[0]


def test_folders_with_numbers_for_names_are_data_and_a_weight_that_is_one_too_is_named(opened, tiny):
    for name in ("2021", "2022", "2023", "2024", "web"):
        write(f"{name}/a.txt", name)
    assert texts(opened(("2021", "2022", "2023", "2024")), tiny) == ["2021", "2022", "2023", "2024"]
    assert "write ./2021" in opened(("2021", "web")).notes[0]


def test_a_saved_dataset_cannot_name_a_file_outside_it(opened):
    write("outside.txt", "secret")
    write("saved/dataset_info.json", "{}")
    write("saved/state.json", json.dumps({"_data_files": [{"filename": "../outside.txt"}]}))
    with pytest.raises(InputError, match="outside its folder"):
        opened("saved")


def test_quoting_is_one_decision_for_a_whole_tsv(opened, tiny):
    cells = ["one", '"Two, she said', "three", 'a screen of 24"', '"five"']
    write("a.tsv", "id\ttext\n" + "".join(f"{number}\t{cell}\n" for number, cell in enumerate(cells)))
    assert texts(opened("a.tsv"), tiny) == cells
    write("b.tsv", "text\n" + "\n".join(cells))
    assert "5 lines into 3 rows" in opened("b.tsv").notes[0]
    assert texts(opened("b.tsv", data_quoting="none"), tiny) == cells


def test_a_later_row_that_names_more_keys_is_no_header(opened, tiny):
    assert texts(opened(write("a.csv", "text,topic\none,x\ntext,label\n")), tiny) == ["one", "text"]


def test_a_table_of_enormous_lines_is_refused_at_its_first(opened):
    with pytest.raises(InputError, match="which is no header"):
        opened(write("a.csv.gz", gzip.compress(b"a," * (1 << 20) + b"\n", 1) * 60))


@pytest.mark.parametrize("form", [list, np.array])
def test_chats_that_pandas_wrote_into_a_table_are_chats(opened, jsonl, form):
    pandas.DataFrame({"messages": [form(CHAT)]}).to_csv("a.csv")
    assert opened("a.csv").fingerprint == opened(jsonl([{"messages": CHAT}])).fingerprint


def test_zstd_with_a_skippable_frame_or_the_largest_window(opened, tiny):
    skippable = b"\x50\x2a\x4d\x18\4\0\0\0size"
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    long = packer.compress(b'{"text": "long"}\n') + packer.flush()
    content = skippable + zstd.compress(b'{"text": "parallel"}\n') + skippable + long
    assert texts(opened(write("a.jsonl.zst", content)), tiny) == ["parallel", "long"]


@pytest.mark.parametrize("separator", [r"\r\n\r\n", "\r\n\r\n", r"\n\n"])
def test_a_separator_matches_whatever_the_line_endings(opened, tiny, separator):
    assert texts(opened(write("a.txt", b"one\r\n\r\ntwo"), document_separator=separator), tiny) == ["one", "two"]
    assert "is not in b.txt" in opened(write("b.txt", "one"), document_separator=separator).notes[0]


def test_a_long_json_document_is_tokenized_in_pieces_to_the_same_ids(opened, jsonl, tiny, monkeypatch):
    text, longest, encode = "In the end. And the inner\n\nant " * 9000, [], tiny.vocabulary.encode
    expected = [*tiny.encode(text), 0]
    monkeypatch.setattr(tiny.vocabulary, "encode", lambda texts: longest.extend(map(len, texts)) or encode(texts))
    data = opened(jsonl([{"Text": text, "id": 1}]))
    assert data.portions["train", ""][0].source.corpus.sequence(0).tolist() == expected and max(longest) < 70_000
    assert "1 record in 1 file; keys used: Text; unused: id" in data.summary[-1]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}, ["S\n\nQA", "S\n\nQB"]),
        ({"question": "Q", "chosen": "Q is A", "rejected": "Q is B"}, ["Q is A", "Q is B"]),
        ({"system": "S", "prompt": "Q", "completion": " A"}, ["S\n\nQ A"]),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, ["user\nQ\n\nCassistant\nA"]),
        ({"prompt": "Name a knot.", "messages": CHAT}, ["user\nName a knot.assistant\nIt's the bowline."]),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "A"},
                "rejected": "B",
            },
            ["user\nQassistant\nA", "user\nQassistant\nB"],
        ),
    ],
)
def test_keys_with_a_common_meaning_are_understood(opened, jsonl, tiny, record, expected):
    data = opened(jsonl([record]), 128)
    bare = [text.replace("<|im_start|>", "").replace("<|im_end|>\n", "") for text in texts(data, tiny)]
    assert (bare, data.notes) == (expected, [])


def test_answers_that_kto_marks_as_bad_are_left_out_and_counted(opened, jsonl, tiny):
    data = opened(jsonl([{"messages": CHAT, "label": True}, {"messages": CHAT, "label": False}]))
    assert len(texts(data, tiny)) == 1 and "1 record had label false" in data.notes[0]


@pytest.mark.parametrize(
    ("record", "key", "named"),
    [
        ({"prompt": "Q", "completion": "A", "passage": "P"}, "passage", {"input_key": "prompt"}),
        ({"messages": CHAT, "images": ["a.png"]}, "images", {"input_key": "messages"}),
        ({"messages": [CHAT[0], CHAT[1] | {"mask": True}]}, "turn.mask", {"input_key": "messages"}),
        ({"text": "T", "label": 1}, "label", {"text_key": "text"}),
        ({"text": "T", "question": "Q"}, "question", {"text_key": "text"}),
    ],
)
def test_a_key_that_looks_as_if_it_mattered_stops_a_run_that_has_not_chosen(opened, jsonl, record, key, named):
    path, bare = jsonl([record]), key.removeprefix("turn.")
    assert repr(key) in opened(path, **named).notes[0] and repr(key) in opened(path, resumed="yes").notes[0]
    with pytest.raises(InputError, match=f"has the key '{key}'.*--ignore-keys {bare}"):
        opened(path)
    data = opened(path, ignore_keys=(bare,))
    assert not data.notes and f"unused: {key}" in data.summary[-1]


def test_an_answer_gets_no_space_that_the_data_lacks(opened, jsonl, tmp_path):
    tokenizer = load_tokenizer(TokenizerConfig("Llama2Tokenizer", **flags_for("Llama2Tokenizer", tmp_path / "t")), {})
    for prompt, answer in (("In the end\n", "ants ran"), ("In the", " end")):
        data = opened(jsonl([{"prompt": prompt, "completion": answer}]), 64, tokenizer)
        assert texts(data, tokenizer) == [f"<s>{prompt}{answer}</s>"]


@pytest.mark.parametrize("command", ["train --dry-run", "data show", "data stats", "doctor"])
def test_every_command_shows_the_ledger_with_escape_sequences_as_text(capfd, command):
    write_tokenizer("t")
    write("data/a.jsonl", json.dumps({"prompt": "Q", "completion": "A", "source": "s"}))
    write("data/\x1b[2Jevil.bak", "")
    flags = "--tokenizer-model t --data-path data --seq-length 16 --num-layers 1 --hidden-size 8 --threads 1"
    assert main(f"{command} {flags} --num-attention-heads 2 --train-iters 1 --lr 1".split()) == 0
    output = "".join(capfd.readouterr())
    words = ("sft", "from the shape", "keys used: completion, prompt; unused: source", r"\x1b[2Jevil.bak")
    assert [word for word in words if word not in output] == [] and "\x1b" not in output


def test_a_file_that_changes_while_it_is_read_is_not_stored_under_its_old_hash(opened, jsonl, tiny, monkeypatch):
    path, tokenize = jsonl([{"text": "before"}]), tokenized._tokenize
    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while it was being read"):
        patch.setattr(tokenized, "_tokenize", lambda *arguments: jsonl([{"text": "after"}]) and tokenize(*arguments))
        opened(path)
    assert texts(opened(jsonl([{"text": "before"}])), tiny) == ["before"]


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK], ids=["local locks", "no locks", "no lock daemon"])
def test_hosts_whose_locks_do_not_reach_each_other_build_side_by_side(monkeypatch, code):
    def flock(*_):
        if code:
            raise OSError(code, "no locks here")

    monkeypatch.setattr(fcntl, "flock", flock)
    together, results = threading.Barrier(2, timeout=60), []

    def build(folder):
        together.wait()
        (folder / "entry").write_text("whole")

    def host():
        folder = cache.Cache(Path("cache")).folder("test", 1, build, lambda folder: (folder / "entry").exists())
        results.append((folder / "entry").read_text())

    threads = [threading.Thread(target=host) for _ in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert results == ["whole"] * 2 and not list(Path("cache").rglob("*.partial"))


def test_an_entry_that_nfs_still_takes_for_absent_is_not_built_again(monkeypatch):
    store, builds = cache.Cache(Path("cache")), []
    store.folder("test", 1, builds.append, lambda folder: True)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "is_dir", lambda path: path.name == "cache")
        store.folder("test", 1, builds.append, lambda folder: True)
    assert len(builds) == 1


def test_a_job_that_waits_for_a_lock_says_so(monkeypatch):
    store, said = cache.Cache(Path("cache")), []
    folder = store.folder("test", 1, lambda folder: None, lambda folder: True)
    shutil.rmtree(folder)
    monkeypatch.setattr(cache, "_QUIET_WAIT_SECONDS", 0.01)
    with folder.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        monkeypatch.setattr(cache, "say", lambda text: said.append(text) or lock.close())
        store.folder("test", 1, lambda folder: None, lambda folder: True)
    assert f"waiting for process {os.getpid()} on" in said[0]


def test_a_blend_of_many_sources_needs_few_descriptors(opened, indexed, jsonl, null):
    first = indexed("s", [[1] * 9])
    for number in range(400):
        for suffix in ("bin", "idx"):
            shutil.copy(f"{first}.{suffix}", f"s{number}.{suffix}")
    paths = [*(f"s{n}" for n in range(400)), *(str(jsonl([{"text": f"{n} " * 9}], f"{n}.jsonl")) for n in range(40))]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 32, limits[1]))
    try:
        data = opened(paths, 8, null)
        assert {int(data.train[number].rows[0].tokens[0]) for number in range(440)} == set(range(40))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 99), min_size=2, max_size=6), st.integers(1, 3000))
def test_megatrons_blend_goes_on_from_stored_counts_as_from_the_start(weights, start):
    whole = GreedyMixture(weights, True)
    resumed = GreedyMixture(weights, True, whole.counts(start))
    for number in (start, start + 1, start + 1500):
        assert (resumed.locate(number), resumed.counts(number)) == (whole.locate(number), whole.counts(number))


def test_a_resume_in_megatrons_order_replays_nothing(opened, indexed, null, monkeypatch):
    paths = [word for name in "ab" for word in ("1", indexed(name, [range(200)]))]
    flags = {"order": "megatron", "split": "1", "train_samples": 60_000}
    first, steps, real = opened(paths, 8, null, **flags), [], GreedyMixture._run
    position, expected = first.position(50_000), first.train[50_001].rows[0].tokens.tolist()
    monkeypatch.setattr(GreedyMixture, "_run", lambda m, chunks, *a: steps.append(len(chunks)) or real(m, chunks, *a))
    resumed = opened(paths, 8, null, **flags, position=position, consumed_samples=50_000)
    assert resumed.train[50_001].rows[0].tokens.tolist() == expected and sum(steps) == 1
