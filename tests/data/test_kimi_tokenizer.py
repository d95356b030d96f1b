"""Kimi's tiktoken.model, against tiktoken's algorithm written out plainly."""

import base64
import itertools
import json
import random

import pytest
import regex
import transformers

from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.checkpoint.huggingface.write import write_huggingface
from anyshard.data.text.ranked_bytes import KIMI_PATTERN
from anyshard.data.text.tokenizer_files import fetch, from_files
from anyshard.errors import InputError
from tests.support.models import save_tiny_model

PARTS = ["the", " the", "The", "THE", "'S", "n't", " ", "  ", "\n", "12345", "漢字", "字", "é", "!?", "か"]


def texts(seed, count):
    draw = random.Random(seed)
    return ["".join(draw.choices(PARTS, k=12)) for _ in range(count)]


def merged(word, ranks):
    pieces = [bytes([byte]) for byte in word]
    while pairs := [(ranks[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in ranks]:
        at = min(pairs)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


def write_kimi_tokenizer(folder):
    """Some merges span the pattern's words, so that a wrong split shows."""
    ranks, draw = {bytes([byte]): byte for byte in range(256)}, random.Random(0)
    for text in texts(1, 150):
        pieces = merged(text.encode(), ranks)
        at = draw.randrange(len(pieces) - 1)
        ranks[pieces[at] + pieces[at + 1]] = len(ranks)
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), n) for t, n in ranks.items()))
    named = {len(ranks): "[BOS]", len(ranks) + 1: "[EOS]", len(ranks) + 5: "<|im_end|>"}
    settings = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["remote.Tokenizer", None]}}
    settings |= {"added_tokens_decoder": {n: {"content": text, "special": True} for n, text in named.items()}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": "[BOS]", "eos_token": "[EOS]"}))
    return ranks


def test_the_ids_are_tiktokens_and_the_export_needs_no_code(tmp_path):
    save_tiny_model("llama", tmp_path / "in")
    ranks = write_kimi_tokenizer(tmp_path / "in")
    write_huggingface(open_huggingface(str(tmp_path / "in")), tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert (len(exported), exported.eos_token_id) == (len(ranks) + 256, len(ranks) + 1)
    for text in texts(2, 40):
        words = [word.encode() for word in regex.findall(KIMI_PATTERN, text, regex.V1)]
        expected = [ranks[piece] for word in words for piece in ([word] if word in ranks else merged(word, ranks))]
        assert exported.encode(text + "<|im_end|>") == [*expected, len(ranks) + 5]
        assert exported.decode(expected) == text
    loaded = from_files(fetch(str(tmp_path / "in"), "--tokenizer-model"))
    assert loaded.files["tokenizer.json"] == (tmp_path / "out" / "tokenizer.json").read_bytes()
    (tmp_path / "in" / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match=r"tiktoken\.model or its config is damaged"):
        open_huggingface(str(tmp_path / "in"))
