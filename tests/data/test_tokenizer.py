import base64
import io
import json

import pytest
import sentencepiece

from anyshard.config.data import TokenizerConfig
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.data.text.tokenizer_files import fetch
from tests.support.tokenizers import CHAT_TEMPLATE, VOCAB_SIZE, write_bert_tokenizer, write_tokenizer

TEXT = "In the end, 48 ants\n\n1 ran."
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, ["A", "A", "user", "B b"])]
_HEAD = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
_TAIL = "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "own start token": "{{ bos_token }}" + CHAT_TEMPLATE,
    "end token after the chat": CHAT_TEMPLATE + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    "no generation prompt": _HEAD + "{{ m.content }}<|im_end|>{% endfor %}",
    "markers": _HEAD + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>" + _TAIL,
    "rewrites the last turn": _HEAD + "{{ m.content }}{{ '!' if loop.last and m.role == 'user' }}<|im_end|>" + _TAIL,
}


def in_transformers(tokenizer, folder):
    from transformers import AutoTokenizer

    folder.mkdir()
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", TEMPLATES)
def test_loss_falls_on_the_assistants_turns_alone(tmp_path, jsonl, opened, name):
    folder = write_tokenizer(tmp_path / "t", chat_template=TEMPLATES[name], adds_start=True)
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=str(folder)), {})
    row = opened(jsonl([{"messages": CHAT}]), 96, tokenizer).train[0].rows[0]
    reference = in_transformers(tokenizer, tmp_path / "export")
    assert (
        row.tokens[row.segment_ids > 0].tolist() == reference.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    )
    assert tokenizer.decode(row.labels[row.loss_weights > 0]) == "A<|im_end|>B b<|im_end|>"
    assert tokenizer.prompt_ids("<s>a") == tokenizer.prompt_ids("a") == reference.encode("a")


def test_tool_calls_are_scored_and_tool_results_are_not(tmp_path, jsonl, opened):
    body = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|im_end|>"
    folder = write_tokenizer(tmp_path / "t", chat_template="{{ tools | tojson }}" + _HEAD + body + _TAIL)
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=str(folder)), {})
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    record = {"messages": [CHAT[0], call, {"role": "tool", "content": "7"}, CHAT[3]], "tools": [{"name": "f"}]}
    row = opened(jsonl([record]), 128, tokenizer).train[0].rows[0]
    assert tokenizer.decode(row.tokens).startswith('[{"name": "f"}]')
    assert tokenizer.decode(row.labels[row.loss_weights > 0]) == '{"name": "f"}<|im_end|>B b<|im_end|>'


def flags_for(kind, folder):
    if kind == "BertWordPieceLowerCase":
        return {"vocab_file": write_bert_tokenizer(folder) / "vocab.txt"}
    write_tokenizer(folder, adds_start=True)
    if kind == "HuggingFaceTokenizer":
        return {"tokenizer_model": folder}
    if kind == "GPT2BPETokenizer":
        model = json.loads((folder / "tokenizer.json").read_text())["model"]
        (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
        (folder / "merges.txt").write_text("\n".join(" ".join(pair) for pair in model["merges"]), "utf-8")
        return {"vocab_file": folder / "vocab.json", "merge_file": folder / "merges.txt"}
    if kind == "TikTokenizer":
        tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
        entries = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)]
        (folder / "ranks.json").write_text(json.dumps(entries))
        return {"tokenizer_model": folder / "ranks.json", "tiktoken_pattern": "v2", "tiktoken_num_special_tokens": 5}
    model = io.BytesIO()
    options = {"vocab_size": 290, "model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]), model_writer=model, minloglevel=2, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return {"tokenizer_model": folder / "tokenizer.model"}


@pytest.mark.parametrize(
    "kind",
    [
        "HuggingFaceTokenizer",
        "GPT2BPETokenizer",
        "BertWordPieceLowerCase",
        "TikTokenizer",
        "Llama2Tokenizer",
        "SentencePieceTokenizer",
    ],
)
def test_added_tokens_survive_a_checkpoint_and_an_export(tmp_path, kind):
    flags = flags_for(kind, tmp_path / "source")
    tokenizer = load_tokenizer(TokenizerConfig(kind, add_tokens=("<new>",), **flags), {})
    restored = load_tokenizer(TokenizerConfig(add_tokens=("<new>",)), tokenizer.files())
    exported = in_transformers(tokenizer, tmp_path / "export")
    assert tokenizer.encode(TEXT + "<new>") == restored.encode(TEXT + "<new>") == exported.encode(TEXT + "<new>")
    assert tokenizer.vocab_size - 1 in tokenizer.encode("<new>")
    assert (restored.fingerprint, len(exported)) == (tokenizer.fingerprint, tokenizer.vocab_size)


def test_the_null_tokenizer_survives_a_checkpoint(null):
    restored = load_tokenizer(TokenizerConfig(), null.files())
    assert (restored.vocab_size, restored.eos_id, restored.encode("3 4")) == (201, 200, [3, 4])


def test_a_new_template_adds_its_end_of_turn_to_the_stop_ids(tmp_path):
    folder = write_tokenizer(tmp_path, chat_template=None)
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=str(folder), chat_template="chatml"), {})
    restored = load_tokenizer(TokenizerConfig(), tokenizer.files())
    assert (restored.stop_ids, restored.has_chat_template, restored.vocab_size) == ([0, 2], True, VOCAB_SIZE)


@pytest.mark.slow
def test_a_tokenizer_from_the_hub_draws_no_bar(capfd):
    assert "tokenizer.json" in fetch("HuggingFaceTB/SmolLM2-135M", "--tokenizer-model")
    assert "Fetching" not in capfd.readouterr().err
