import json
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.cli.main import main
from anyshard.data.files.indexed import DTYPES, open_indexed
from anyshard.data.files.indexed_writer import IndexedWriter
from anyshard.errors import InputError

NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "200"]


def documents_of(prefix):
    corpus = open_indexed(prefix)
    return [[ids.tolist() for ids in corpus.document(number)] for number in range(corpus.documents)]


def preprocess(*words):
    return main(["preprocess", *map(str, words)])


@pytest.mark.parametrize("name", ["uint16", "int32", "multiseq"])
def test_megatrons_files_are_read_and_written_byte_for_byte(shared, tmp_path, name):
    folder = shared / "fixtures/datasets" / f"indexed-{name}"
    expected = json.loads((folder / "expected.json").read_text())
    assert documents_of(folder / "data") == expected["documents"]
    with IndexedWriter(tmp_path / "data", expected["dtype"]) as writer:
        for document in expected["documents"]:
            for ids in document:
                writer.add(ids)
            writer.end_document()
        writer.commit()
    for file in ("data.bin", "data.idx"):
        assert (tmp_path / file).read_bytes() == (folder / file).read_bytes()


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_every_dtype_trains(indexed, opened, dtype):
    row = opened(indexed("a", [[1, 2], [3, 4, 5]], dtype), 4).train[0].rows[0]
    assert (row.tokens.tolist(), row.labels.tolist()) == ([1, 2, 3, 4], [2, 3, 4, 5])


def test_the_lazy_format_is_read(tmp_path):
    np.array([5, 6, 7, 8, 9], "<i4").tofile(tmp_path / "old.bin")
    arrays = np.array([0, 1, 2, 0, 2, 5, 2, 3, 0, 1, 2], "<i8").tobytes()
    (tmp_path / "old.idx").write_bytes(b"TNTIDX\0\0" + struct.pack("<6Q", 1, 4, 4, 2, 2, 3) + arrays)
    assert documents_of(tmp_path / "old") == [[[5, 6]], [[7, 8, 9]]]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda content: content[:-2], "a.bin is truncated"),
        (".bin", lambda content: content + b"\0\0", "does not belong"),
        (".idx", lambda content: content[:-3], "a.idx is truncated"),
        (".idx", lambda content: b"FAISS" + content, "not a Megatron index"),
        (".idx", lambda content: content[:34] + b"\1" + content[35:], "damaged"),
    ],
)
def test_damage_is_named(indexed, opened, suffix, damage, message):
    path = Path(indexed("a", [[1, 2], [3, 4, 5]]) + suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        opened(path.with_suffix(""))


def test_an_id_beyond_the_vocabulary_is_refused_up_front(indexed, opened, jsonl):
    for path in (indexed("a", [[1, 2], [3, 150]]), jsonl([{"input_ids": [1, 150]}])):
        with pytest.raises(InputError, match=r"a(\.bin|\.jsonl) holds token id 150"):
            opened(path, vocab_size=150)


def test_preprocess_skips_and_counts_empty_documents(jsonl, tmp_path, capsys):
    path = jsonl([{"text": text} for text in ("", "1", "1 2 3", "1 2 3 4 5")])
    assert preprocess("--input", path, "--output-prefix", tmp_path / "p", "--append-eod", *NULL) == 0
    assert "skipped 1 empty" in capsys.readouterr().err
    assert documents_of(tmp_path / "p_text_document") == [[], [[1, 200]], [[1, 2, 3, 200]], [[1, 2, 3, 4, 5, 200]]]


def test_workers_change_no_byte_and_merging_equals_one_run(jsonl, tmp_path):
    records = [{"text": f"{n % 200} " * (1 + n % 7)} for n in range(3000)]
    halves = [jsonl(records[:1000], "a.jsonl"), jsonl(records[1000:], "b.jsonl")]
    for name, inputs, workers in (("a", halves[:1], 1), ("b", halves[1:], 1), ("all", halves, 3)):
        assert preprocess("--input", *inputs, "--output-prefix", tmp_path / name, "--workers", workers, *NULL) == 0
    parts = [tmp_path / f"{name}_text_document" for name in "ab"]
    assert preprocess("--input", *parts, "--output-prefix", tmp_path / "merged") == 0
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"merged{suffix}").read_bytes() == (tmp_path / f"all_text_document{suffix}").read_bytes()


def test_a_failed_preprocess_leaves_nothing(jsonl, tmp_path, capsys):
    path = jsonl([{"text": "1"}, {"body": "2"}])
    assert preprocess("--input", path, "--output-prefix", tmp_path / "out/p", *NULL) == 2
    assert "data.jsonl, line 2: it has no value for the key 'text'; its keys are 'body'" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


def test_sentences_become_sequences(jsonl, tmp_path, tiny, tokenizer_folder):
    path = jsonl([{"text": 'Dr. Who paid 3.50 for it. "Why?" He left.'}])
    flags = ["--tokenizer-model", tokenizer_folder, "--split-sentences", "--append-eod"]
    assert preprocess("--input", path, "--output-prefix", tmp_path / "p", *flags) == 0
    sentences = [tiny.decode(ids) for ids in documents_of(tmp_path / "p_text_sentence")[0]]
    assert sentences == ["Dr. Who paid 3.50 for it.", '"Why?"', "He left.<|endoftext|>"]


def test_an_empty_text_does_not_shift_a_pair_of_datasets(jsonl, tmp_path, opened, null):
    path = jsonl([{"inputs": i, "targets": t} for i, t in (("", "2"), ("3", "4"), ("5", ""))])
    assert (
        preprocess("--input", path, "--output-prefix", tmp_path / "p", "--json-keys", "inputs", "targets", *NULL) == 0
    )
    data = opened(tmp_path / "p", 3, null)
    assert data.train[0].rows[0].tokens.tolist() == [3, 4, 200]
    assert "dropped 2 of 3" in data.notes[0]


def index_of(form, lengths):
    count, starts = len(lengths), np.cumsum([0, *lengths], dtype="<i8")
    numbers = np.arange(count + 1, dtype="<i8")
    if form == "mmap":
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, count, count + 1)
        arrays = [np.array(lengths, "<i4"), 4 * starts[:-1], numbers]
    else:
        header = b"TNTIDX\0\0" + struct.pack("<6Q", 1, 4, 4, count, count, count + 1)
        arrays = [numbers, starts, np.array(lengths, "<i8"), numbers]
    return bytearray(header + b"".join(array.tobytes() for array in arrays))


@pytest.mark.parametrize("form", ["mmap", "lazy"])
@given(lengths=st.lists(st.integers(0, 5), max_size=5), seed=st.integers(0, 2**32 - 1))
def test_a_mangled_index_is_refused_or_still_covers_each_token_once(tmp_path, form, lengths, seed):
    random, tokens = np.random.RandomState(seed), np.arange(sum(lengths), dtype="<i4")
    tokens.tofile(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(index_of(form, lengths))
    assert [len(ids) for [ids] in documents_of(tmp_path / "a")] == lengths
    for _ in range(10):
        index = index_of(form, lengths)
        for place in random.randint(len(index), size=random.randint(1, 3)):
            index[place] = random.choice([0, 1, 2, 7, 0x7F, 0x80, 0xFF])
        (tmp_path / "a.idx").write_bytes(index[: random.randint(5 * len(index))])
        try:
            documents = documents_of(tmp_path / "a")
        except InputError as error:
            assert "a.idx" in str(error)
        else:
            assert [token for document in documents for ids in document for token in ids] == tokens.tolist()


def test_a_glob_never_reads_tokens_as_text(indexed, opened, tmp_path):
    indexed("a", [range(65, 91)])
    with pytest.raises(InputError, match="name each by its prefix"):
        opened(tmp_path / "*.bin")
