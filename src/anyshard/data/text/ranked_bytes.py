"""Vocabularies in tiktoken's manner: byte strings in the order in which they merge."""

import base64
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from anyshard.errors import InputError

KIMI_FILE, KIMI_CLASS = "tiktoken.model", "TikTokenTokenizer"
_KIMI_SPECIAL_TOKENS = 256
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def ranked_backend(ranked: Mapping[bytes, int], special_ids: Mapping[str, int], pattern: str) -> tokenizers.Tokenizer:
    """Return a tokenizer in which a byte string's id is its rank. `pattern` finds the words, which merge apart."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    shifted = {byte: 256 + place for place, byte in enumerate(b for b in range(256) if b not in printable)}
    ranks = {token.decode("latin-1").translate(shifted): rank for token, rank in ranked.items()}
    halves = ((token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ranks and right in ranks]
    merges.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
    backend = tokenizers.Tokenizer(models.BPE({**special_ids, **ranks}, merges, ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend


def kimi_tokenizer_json(content: bytes, settings: Mapping[str, Any]) -> str:
    """Return the tokenizer.json that Moonshot's releases lack. Their own class is code, which is never run.

    Each line of `content` is a byte string in base64, and its rank. `settings` name some of the ids that follow.
    """
    try:
        ranked = {
            base64.b64decode(text, validate=True): int(rank)
            for text, rank in map(bytes.split, content.strip().splitlines())
        }
        named = {int(number): token for number, token in settings.get("added_tokens_decoder", {}).items()}
        reserved = range(len(ranked), len(ranked) + _KIMI_SPECIAL_TOKENS)
        added = [named.get(number, {"content": f"<|reserved_token_{number}|>"}) for number in reserved]
        backend = ranked_backend(ranked, {token["content"]: n for n, token in zip(reserved, added)}, KIMI_PATTERN)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"the tokenizer's {KIMI_FILE} or its config is damaged ({error}); fetch it again.") from None
    backend.add_tokens(
        [
            tokenizers.AddedToken(token["content"], normalized=False, special=token.get("special", True))
            for token in added
        ]
    )
    return str(backend.to_str())
