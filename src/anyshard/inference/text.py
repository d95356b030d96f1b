"""Ids for a context and its continuation, split as lm-evaluation-harness splits them."""

from anyshard.data.text.tokenizer import Tokenizer


def start_id(tokenizer: Tokenizer) -> int:
    """Return the token that stands in for an empty context."""
    start = tokenizer.id_for("bos")
    return tokenizer.eos_id if start is None else start


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Add the tokenizer's special tokens, unless the text begins with the start token, as a chat's may."""
    if text.startswith(tokenizer.decode([start_id(tokenizer)])):
        return tokenizer.vocabulary.encode([text])[0]
    return tokenizer.encode(text)


def encode_pair(tokenizer: Tokenizer, context: str, continuation: str) -> tuple[list[int], list[int]]:
    """The continuation gets the ids that it has within the whole text. Space that ends the context moves into it."""
    if not context:
        start, ids = start_id(tokenizer), tokenizer.vocabulary.encode([continuation])[0]
        return [start], ids[1:] if ids[:1] == [start] else ids
    before = encode_text(tokenizer, context.rstrip())
    return before or [start_id(tokenizer)], encode_text(tokenizer, context + continuation)[len(before) :]
