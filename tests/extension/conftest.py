import json
import random

import pytest

from tests.support.extensions import write_examples
from tests.support.models import save_tiny_model
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return write_examples(tmp_path_factory.mktemp("examples"))


@pytest.fixture(scope="session")
def pairs():
    draw = random.Random(0)

    def words():
        return " ".join(draw.choices(["the", "an", "in", "her", "a", "thin"], k=draw.randint(1, 3)))

    return [{"q": words(), "a": words()} for _ in range(60)]


@pytest.fixture(scope="session")
def flags(tmp_path_factory, pairs):
    """A tiny Llama on packed pairs."""
    folder = tmp_path_factory.mktemp("llama")
    save_tiny_model("llama", folder / "model", vocab_size=VOCAB_SIZE, num_hidden_layers=3)
    write_tokenizer(folder / "model")
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    data = {"data_path": str(folder / "pairs.jsonl"), "input_key": "q", "target_key": "a", "seq_length": 24}
    steps = {"global_batch_size": 3, "train_iters": 3, "lr": 2e-3, "lr_decay_style": "constant", "weight_decay": 0.1}
    return {"hf_model": str(folder / "model"), **data, **steps, "quiet": True, "threads": 1, "device": "cpu"}
