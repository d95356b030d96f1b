"""The three engines that turn text into ids: `tokenizers`, SentencePiece, and Megatron's null tokenizer."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import tokenizers

from anyshard.errors import InputError


class UnreadableTextError(InputError):
    """A text that the vocabulary cannot encode; the caller knows where it came from."""


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around a text, and between the two texts of a pair."""

    start: tuple[int, ...] = ()
    middle: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    second_type: int = 0
    """The token type of a pair's second text."""


class Vocabulary(Protocol):
    frame: Frame

    def __len__(self) -> int: ...

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, without the frame. Special tokens written in the text are parsed."""

    def locate(self, text: str, places: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the text's ids, and for each character place how many tokens end at or before it."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def id_of(self, token: str) -> int | None: ...

    def token_of(self, token_id: int) -> str | None: ...

    def added(self) -> dict[str, int]:
        """Return the tokens that are matched whole, before any text is split."""

    def special_ids(self) -> set[int]:
        """Return those of the added tokens that are no part of a text, which transformers skips when it decodes."""

    def add(self, tokens: Sequence[str]) -> None: ...

    def serialized(self) -> bytes: ...


class FastVocabulary:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._size = max(backend.get_vocab().values(), default=-1) + 1
        self.frame = self._probe_frame()

    def _probe_frame(self) -> Frame:
        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        if self._backend.post_processor is not None:
            probe.post_processor = self._backend.post_processor
        single, pair = probe.encode("a"), probe.encode("a", "a")
        place = single.special_tokens_mask.index(0)
        first, second = (i for i, special in enumerate(pair.special_tokens_mask) if not special)
        start, middle, end = single.ids[:place], pair.ids[first + 1 : second], single.ids[place + 1 :]
        return Frame(tuple(start), tuple(middle), tuple(end), pair.type_ids[second])

    def __len__(self) -> int:
        return self._size

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]
        except Exception as error:  # The library raises nothing narrower, for instance where it lacks an unknown token.
            raise UnreadableTextError(f"the tokenizer cannot encode it ({error})") from None

    def locate(self, text: str, places: Sequence[int]) -> tuple[list[int], list[int]]:
        try:
            encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        except Exception as error:
            raise UnreadableTextError(f"the tokenizer cannot encode it ({error})") from None
        ends = [end for _, end in encoding.offsets]
        return encoding.ids, [bisect.bisect_right(ends, place) for place in places]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def token_of(self, token_id: int) -> str | None:
        return self._backend.id_to_token(token_id)

    def added(self) -> dict[str, int]:
        return {token.content: number for number, token in sorted(self._backend.get_added_tokens_decoder().items())}

    def special_ids(self) -> set[int]:
        return {number for number, token in self._backend.get_added_tokens_decoder().items() if token.special}

    def add(self, tokens: Sequence[str]) -> None:
        self._backend.add_special_tokens(list(tokens))
        self._size = max([self._size, *(number + 1 for number in self.added().values())])

    def serialized(self) -> bytes:
        return str(self._backend.to_str()).encode()


class SentencePieceVocabulary:
    def __init__(self, model: bytes, adds_start: bool) -> None:
        try:
            import sentencepiece
        except ImportError:
            raise InputError("this tokenizer needs SentencePiece; run `pip install sentencepiece`.") from None
        self._model = model
        self.processor = sentencepiece.SentencePieceProcessor()
        self.processor.LoadFromSerializedProto(model)
        self._pieces = [self.processor.id_to_piece(number) for number in range(self.processor.get_piece_size())]
        self._ids = {piece: number for number, piece in enumerate(self._pieces)}
        self._added: dict[str, int] = {}
        self.add([piece for piece, number in self._ids.items() if self.processor.is_control(number)])
        self.frame = Frame((self.processor.bos_id(),) if adds_start and self.processor.bos_id() >= 0 else ())

    def __len__(self) -> int:
        return len(self._pieces)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode_one(text) for text in texts]

    def _encode_one(self, text: str) -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(self._splitter.split(text)):
            ids += [self._added[part]] if place % 2 else self.processor.encode(part)
        return ids

    def locate(self, text: str, places: Sequence[int]) -> tuple[list[int], list[int]]:
        ids = self._encode_one(text)
        heads = (self._encode_one(text[:place]) for place in places)
        return ids, [next((i for i, (a, b) in enumerate(zip(head, ids)) if a != b), len(head)) for head in heads]

    def decode(self, ids: Sequence[int]) -> str:
        text, run = "", list[int]()
        for number in (number for number in ids if number < len(self)):
            if self._pieces[number] in self._added:
                text += (self.processor.decode(run) if run else "") + self._pieces[number]
                run = []
            else:
                run.append(number)
        return text + (self.processor.decode(run) if run else "")

    def id_of(self, token: str) -> int | None:
        return self._ids.get(token)

    def token_of(self, token_id: int) -> str | None:
        return self._pieces[token_id] if token_id < len(self) else None

    def added(self) -> dict[str, int]:
        return dict(self._added)

    def special_ids(self) -> set[int]:
        return set(self._added.values())

    def add(self, tokens: Sequence[str]) -> None:
        for token in tokens:
            if token not in self._ids:
                self._ids[token] = len(self._pieces)
                self._pieces.append(token)
            self._added[token] = self._ids[token]
        longest_first = sorted(self._added, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def serialized(self) -> bytes:
        return self._model


class NullVocabulary:
    """Text is ids written in decimal, with spaces between them."""

    frame = Frame()

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = []
        for text in texts:
            words = text.split()
            for word in words:
                if self.id_of(word) is None:
                    problem = (
                        f"token id {word} is beyond the vocabulary" if word.isdecimal() else f"it has {word[:40]!r}"
                    )
                    raise UnreadableTextError(f"{problem}, and NullTokenizer takes only ids from 0 to {self._size - 1}")
            encoded.append([int(word) for word in words])
        return encoded

    def locate(self, text: str, places: Sequence[int]) -> tuple[list[int], list[int]]:
        return self.encode([text])[0], [len(text[:place].split()) for place in places]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def id_of(self, token: str) -> int | None:
        return int(token) if token.isdecimal() and len(token) < 20 and int(token) < self._size else None

    def token_of(self, token_id: int) -> str | None:
        return str(token_id)

    def added(self) -> dict[str, int]:
        return {}

    def special_ids(self) -> set[int]:
        return set()

    def add(self, tokens: Sequence[str]) -> None:
        raise InputError("NullTokenizer has no named tokens, so none can be added; raise --vocab-size instead.")

    def serialized(self) -> bytes:
        return str(self._size).encode()
