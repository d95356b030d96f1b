"""Tokenizing a stream of records on several threads, in order and in bounded memory."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from anyshard.data.files.indexed_writer import IndexedWriter
from anyshard.data.files.record import BadRecordError, Record, Rejects, checked_text
from anyshard.data.text.vocabularies import UnreadableTextError, Vocabulary
from anyshard.errors import InputError

Ids = list[int]
Document = list[Ids]
_BATCH_CHARACTERS, _BATCH_RECORDS = 1 << 17, 512
_SENTENCE_END = re.compile(r"""[.!?…]+["'”’)\]]*(?=\s+["'“‘(\[]*[^\W_a-z])|[。！？]+[」』”]?|(?=\n[ \t]*\n)""")
_ABBREVIATION = re.compile(r"\b([A-Z]|Mrs?|Ms|Dr|Prof|St|Jr|Sr|No|Fig|Inc|Ltd|Co|Mt|Gen|vs|cf|al|e\.g|i\.e)\.\Z")


@dataclass(slots=True)
class Draft:
    """A record's texts, and how their ids become the documents to store."""

    texts: Sequence[str]
    finish: Callable[[list[Ids]], list[Document]]
    label: str | None = None


Encoded = tuple[Record, Draft, list[Document]]


def encode_records(
    records: Iterable[Record], draft: Callable[[Record], Draft], vocabulary: Vocabulary, rejects: Rejects, workers: int
) -> Iterator[Encoded]:
    def encode(batch: list[Record]) -> list[Encoded | tuple[Record, InputError]]:
        try:
            drafts = [draft(record) for record in batch]
            ids = iter(vocabulary.encode([text for one in drafts for text in one.texts]))
            return [(record, one, one.finish([next(ids) for _ in one.texts])) for record, one in zip(batch, drafts)]
        except (BadRecordError, UnreadableTextError) as error:
            if len(batch) == 1:
                return [(batch[0], error)]
        return [result for record in batch for result in encode([record])]

    def drain(keep: int) -> Iterator[Encoded]:
        while len(pending) > keep:
            for result in pending.popleft().result():
                if len(result) == 2:
                    rejects.add(result[0].place, result[1])
                else:
                    yield result

    pending: deque[Future[list[Encoded | tuple[Record, InputError]]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in _batches(records):
            if isinstance(batch, InputError):
                yield from drain(0)  # An earlier record's fault is the one to report.
                raise batch
            pending.append(pool.submit(encode, batch))
            yield from drain(2 * workers)
        yield from drain(0)


def _batches(records: Iterable[Record]) -> Iterator[list[Record] | InputError]:
    batch: list[Record] = []
    size = 0
    try:
        for record in records:
            batch.append(record)
            size += record.size
            if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS:
                yield batch
                batch, size = [], 0
    except InputError as error:
        yield batch
        yield error
    else:
        yield batch


def sentences_of(text: str, keep_newlines: bool = False) -> list[str]:
    """Split after . ! or ? before a capital, unless it ends a common abbreviation, and at blank lines."""
    ends = [
        m.end() for m in _SENTENCE_END.finditer(text) if not _ABBREVIATION.search(text, max(m.end() - 6, 0), m.end())
    ]
    sentences: list[str] = []
    for start, end in zip([0, *ends], [*ends, len(text)]):
        piece = text[start:end]
        if keep_newlines and sentences:
            sentences[-1] += "\n" * piece.count("\n", 0, len(piece) - len(piece.lstrip()))
        if piece.strip():
            sentences.append(piece.strip())
    return sentences


@dataclass(frozen=True)
class DocumentFormat:
    """How the text under each key becomes a document."""

    keys: tuple[str, ...]
    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()
    single_end: bool = False
    """Add no end token to a text that ends in one."""
    prepend_space: bool = False
    split_sentences: bool = False
    keep_newlines: bool = False

    def draft(self, record: Record) -> Draft:
        groups = [self._texts(record, key) for key in self.keys]

        def finish(ids: list[Ids]) -> list[Document]:
            remaining = iter(ids)
            return [self._document(record, [next(remaining) for _ in group]) for group in groups]

        return Draft([text for group in groups for text in group], finish)

    def _texts(self, record: Record, key: str) -> list[str]:
        value = record.require(key)
        if isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
            return [checked_text(sentence) for sentence in value]
        text = record.text(key)
        if self.split_sentences:
            texts = sentences_of(text, self.keep_newlines)
        elif record.context is not None:
            return [record.context, record.context + text]
        else:
            texts = [text]
        if self.prepend_space and record.context is None and texts and texts[0]:
            texts[0] = " " + texts[0]
        return texts

    def _document(self, record: Record, sequences: list[Ids]) -> Document:
        if record.context is not None and not self.split_sentences:
            # Tokenized after its context, a piece gets the ids that it has within the whole text.
            context, both = sequences
            sequences = [both[len(context) :]]
        sequences = [ids for ids in sequences if ids]
        if not sequences:
            if record.context is None and not record.unfinished:
                return []
            sequences = [[]]
        if self.start and record.context is None and tuple(sequences[0][: len(self.start)]) != self.start:
            sequences[0][:0] = self.start
        if not record.unfinished and not (self.single_end and tuple(sequences[-1][-1:]) == self.end):
            sequences[-1] += self.end
        return sequences


def write_document(writer: IndexedWriter, document: Document, unfinished: bool, split_sentences: bool) -> None:
    for ids in document:
        writer.add(ids, close=split_sentences or not unfinished)
    if not unfinished:
        writer.end_document()
