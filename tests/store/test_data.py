"""Data in a store gives the samples that the same files give on a disk."""

import gzip
import json

import numpy as np
import pyarrow.parquet
import pytest

import anyshard
from anyshard.cli.main import main
from anyshard.data.files.indexed import open_indexed
from anyshard.data.files.indexed_writer import IndexedWriter
from anyshard.errors import InputError
from anyshard.store.files import copy, same_content
from tests.support.runs import AWKWARD
from tests.support.tokenizers import write_tokenizer

RECORDS = [{"text": f"This is record {number}, of {'few ' * number}words."} for number in range(12)]


@pytest.fixture
def both(bucket, tmp_path):
    """The same files on a disk and in a store."""
    write_tokenizer(tmp_path / "tokenizer")
    (raw := tmp_path / "raw/inner").mkdir(parents=True)
    (raw / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, RECORDS[:4])).encode()))
    (raw.parent / "inner-b.csv").write_text("text\n" + "".join(f'"{record["text"]}"\n' for record in RECORDS[4:8]))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS[8:]), raw.parent / "c.parquet")
    (raw.parent / "README.md").write_text("No data.")
    copy(tmp_path, bucket)
    return tmp_path, bucket


def samples(root, name, capsys):
    words = ["--data-path", f"{root}/{name}", "--tokenizer-model", f"{root}/tokenizer", "--seq-length", "16"]
    assert main(["data", "show", *words, "--samples", "5", "--json"]) == 0
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("name", ["raw", "raw/**/*.[cgp]*"])
def test_raw_files_are_found_and_read_alike_and_only_once(both, proxy, capsys, name):
    local, remote = (samples(root, name, capsys) for root in both)
    assert len(local) == 5 and remote == local
    proxy.log.clear()
    assert samples(both[1], name, capsys) == local
    assert proxy.bytes_read(".parquet") == 0


def test_a_raw_file_that_is_replaced_is_read_anew(both, capsys):
    before = samples(both[1], "raw/inner-b.csv", capsys)
    (file := both[1] / "raw/inner-b.csv").write_text(file.read_text().replace("record", "report"))
    assert samples(both[1], "raw/inner-b.csv", capsys) != before


def test_preprocess_writes_the_same_dataset_which_gives_the_same_samples(both, capsys):
    for root in both:
        words = ["--input", f"{root}/raw", "--tokenizer-model", f"{root}/tokenizer", "--workers", "1", "--append-eod"]
        assert main(["preprocess", *words, "--output-prefix", f"{root}/out/p"]) == 0
    capsys.readouterr()
    for suffix in ("bin", "idx"):
        assert same_content(*(root / f"out/p_text_document.{suffix}" for root in both))
    local, remote = (samples(root, "out/p_text_document", capsys) for root in both)
    assert remote == local
    assert main(["data", "show", "--data-path", f"{both[1]}/out/p", "--samples", "1"]) == 2
    assert f"did you mean {both[1]}/out/p_text_document?" in capsys.readouterr().err


def write_tokens(prefix, count, seed=0):
    with IndexedWriter(str(prefix), np.uint16) as writer:
        writer.add(np.random.default_rng(seed).integers(0, 130, count))
        writer.end_document()
        writer.commit()


def test_a_later_start_fetches_only_the_tokens_of_its_samples(bucket, proxy, tmp_path):
    for root in (bucket, tmp_path):
        write_tokens(root / "large", 2_500_000)
    assert open_indexed(f"{bucket}/large").fingerprint == open_indexed(tmp_path / "large").fingerprint
    proxy.log.clear()
    flags = AWKWARD | {"num_layers": 1, "train_iters": 1, "mock_data": False}
    remote, local = (anyshard.Trainer(flags | {"data_path": root / "large"}) for root in (bucket, tmp_path))
    with remote, local:
        assert remote.step()["loss"] == local.step()["loss"]
    assert proxy.bytes_read(".idx") == 0 < proxy.bytes_read(".bin") <= 2 * 7 * 18 * 2


def test_tokens_that_are_replaced_during_a_run_are_never_trained_on(bucket):
    write_tokens(bucket / "data", 100)
    corpus = open_indexed(f"{bucket}/data")
    write_tokens(bucket / "data", 100, seed=1)
    with pytest.raises(InputError, match=r"data\.bin has changed during the run"):
        corpus.sequence(0)
