import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from anyshard.config.data import ReadConfig
from anyshard.data.files.listing import find_files
from anyshard.data.files.readers import Reader
from anyshard.data.text import tokenized
from anyshard.errors import InputError

RECORDS = [{"prompt": 'Né, "a"\nb', "completion": "1;2"}, {"prompt": "c", "completion": "d"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'prompt,completion\n"Né, ""a""\nb",1;2\nc,d\n'
FORMS = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "wide.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-le"),
    "case.jsonl": LINES.replace("prompt", "Prompt").encode(),
    "lines.json": LINES.encode(),
    "array.jsonl": json.dumps(RECORDS, indent=2).encode(),
    "envelope.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": 'My prompts\n\nPROMPT;Completion \n"Né, ""a""\nb";"1;2"\n;\nc;d'.encode(),
    "spaced.csv": 'prompt, completion\n"Né, ""a""\nb", "1;2"\nc, d\n'.encode(),
    "a.tsv": 'prompt\tcompletion\n"Né, ""a""\nb"\t1;2\nc\td\n'.encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, jsonl, opened, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert opened(tmp_path / name).fingerprint == opened(jsonl(RECORDS)).fingerprint


def test_parquet_folders_and_globs(tmp_path, jsonl, opened):
    (tmp_path / "parts").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS[:1]), tmp_path / "parts/0.parquet")
    jsonl(RECORDS[1:], "parts/1.jsonl")
    (tmp_path / "parts/README.md").write_text("About")
    for path in ("parts", "parts/[01].*"):
        assert opened(tmp_path / path).fingerprint == opened(jsonl(RECORDS)).fingerprint


def test_a_tsv_of_one_column_keeps_its_commas(tmp_path, jsonl, opened):
    (tmp_path / "a.tsv").write_text("text\nOne, two\n")
    assert opened(tmp_path / "a.tsv").fingerprint == opened(jsonl([{"text": "One, two"}])).fingerprint


def test_save_to_disk_folders(tmp_path, jsonl, opened):
    import datasets

    both = datasets.Dataset.from_list(RECORDS)
    both.save_to_disk(tmp_path / "shards", num_shards=2)
    datasets.DatasetDict(train=both, test=both.select([1])).save_to_disk(tmp_path / "splits")
    datasets.DatasetDict(test=both).save_to_disk(tmp_path / "held")
    for name, records in (("shards", RECORDS), ("splits", RECORDS), ("splits/test", RECORDS[1:])):
        assert opened(tmp_path / name).fingerprint == opened(jsonl(records)).fingerprint
    with pytest.raises(InputError, match="none is train"):
        opened(tmp_path / "held")


@pytest.mark.parametrize("form", ["structs", "json"])
def test_tools_come_back_from_columns_as_they_were_written(tmp_path, form):
    import datasets

    records = [{"tools": [{"name": "f", "parameters": {key: 1}}]} for key in "ab"]
    features = datasets.Features({"tools": datasets.List(datasets.Json())}) if form == "json" else None
    dataset = datasets.Dataset.from_list(records, features)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    for name in ("saved", "a.parquet"):
        read = Reader(ReadConfig(), ["tools"], "text", lambda _: None).read(find_files(str(tmp_path / name)))
        assert [record.values for record in read] == records


@pytest.mark.slow
def test_hugging_face_datasets_by_name(tmp_path, jsonl, opened):
    (tmp_path / "repository").mkdir()
    path = jsonl(RECORDS, "repository/train.jsonl")
    assert opened(f"hf:{path.parent}").fingerprint == opened(path).fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}\n', "line 2: byte 0xe9 is not valid UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "' + b"x" * 200 + b'"}\n', "line 2: .*size limit of 100 bytes"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "a", "id": 1}\n', "line 2: .*its keys are 'body', 'id'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', "line 2: the key 'text' holds null"),
        ("a.csv", b"text\na\nb,c\n", "line 3: it has 2 fields"),
        ("a.csv", b'text\na\n"b\n', "line 3: a quote is not closed"),
        ("a.txt", b"a\n\xe9\n", "line 2: byte 0xe9"),
    ],
)
def test_a_bad_record_is_named_or_skipped_and_counted(tmp_path, opened, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        opened(tmp_path / name, max_record_bytes=100)
    assert "skipped 1 bad record" in opened(tmp_path / name, max_record_bytes=100, skip_bad_records=True).notes[0]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "array.jsonl"])
def test_a_file_cut_short_is_refused(tmp_path, opened, name):
    (tmp_path / name).write_bytes(FORMS[name][:-1])
    with pytest.raises(InputError, match="cut short"):
        opened(tmp_path / name, skip_bad_records=True)


def test_a_long_text_read_in_pieces_gets_the_ids_of_the_whole(tmp_path, opened, tiny):
    text = "In the end. And the inner\n\nant " * 9000
    (tmp_path / "a.txt").write_text(text + "\f" + text)
    corpus = opened(tmp_path / "a.txt", document_separator="\f").portions["train", ""][0].source.corpus
    assert [corpus.sequence(n).tolist() for n in range(len(corpus.lengths))] == [[*tiny.encode(text), 0]] * 2


def test_the_cache_is_built_once_and_follows_the_content(tmp_path, jsonl, opened, tiny, monkeypatch):
    builds, tokenize = [], tokenized._tokenize
    monkeypatch.setattr(tokenized, "_tokenize", lambda *arguments: builds.append(1) or tokenize(*arguments))

    def text(_=None):
        row = opened(tmp_path / "data.jsonl", data_cache_path=tmp_path / "cache").train[0].rows[0]
        return tiny.decode(row.tokens[row.segment_ids > 0])

    jsonl([{"text": "one"}])
    with ThreadPoolExecutor(4) as pool:
        assert (set(pool.map(text, range(4))), len(builds)) == ({"one"}, 1)
    next((tmp_path / "cache").glob("*/tokens.bin")).write_bytes(b"\5\0" * 4)
    assert text() == "one"
    jsonl([{"text": "two"}])
    assert text() == "two"
