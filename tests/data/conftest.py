import json

import pytest

from anyshard.config.data import DataConfig, TokenizerConfig
from anyshard.data.dataset import DataRequest, open_data
from anyshard.data.files.indexed_writer import IndexedWriter
from anyshard.data.text.tokenizer import load_tokenizer
from tests.support.tokenizers import write_tokenizer


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tiny(tokenizer_folder):
    return load_tokenizer(TokenizerConfig(tokenizer_model=str(tokenizer_folder)), {})


@pytest.fixture(scope="session")
def null():
    return load_tokenizer(TokenizerConfig("NullTokenizer", vocab_size=200), {})


@pytest.fixture
def opened(tiny):
    """open_data with the fields of DataRequest and of DataConfig as one list of keywords."""

    def call(data_path=(), length=64, tokenizer=tiny, **values):
        request = {name: values.pop(name) for name in list(values) if name in DataRequest.__dataclass_fields__}
        request = DataRequest(**{"seq_length": length, "seed": 7, **request})
        return open_data(DataConfig(data_path=data_path, **values), tokenizer, request)

    return call


@pytest.fixture
def jsonl(tmp_path):
    def write(records, name="data.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return write


@pytest.fixture
def indexed(tmp_path):
    def write(name, sequences, dtype="<u2"):
        with IndexedWriter(tmp_path / name, dtype) as writer:
            for ids in sequences:
                writer.add(ids)
                writer.end_document()
            writer.commit()
        return str(tmp_path / name)

    return write
