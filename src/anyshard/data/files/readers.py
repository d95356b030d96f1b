"""Streaming the records of text, JSON, CSV, Parquet and Arrow files."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TextIO

from anyshard.config.data import ReadConfig
from anyshard.data.files.delimited import read_delimited
from anyshard.data.files.ledger import Ledger
from anyshard.data.files.opening import Advance, format_of, open_text
from anyshard.data.files.record import SURROGATE, BadRecordError, Record, Rejects, checked_text, folded, unescaped
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath

PIECE = 1 << 15
_CONTEXT = 64
# Where no tokenizer joins the two sides, best first: after a sentence, between words, at the end of a line.
_CUTS = [re.compile(pattern) for pattern in (r"[.!?](?= \w)", r"\S(?= \S)", r"\w(?=\n\S)", r"\w(?=\W)")]
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


class Reader:
    def __init__(
        self, config: ReadConfig, keys: Collection[str], text_key: str, advance: Advance, ledger: Ledger | None = None
    ) -> None:
        """`keys` tell a table's header from the rows above it. A text file's text comes under `text_key`."""
        self._config, self._text_key, self._advance = config, text_key, advance
        self._keys = {folded(key) for key in keys}
        self._ignored = frozenset(map(folded, config.ignore_keys))
        self.ledger = ledger or Ledger()
        self.rejects = Rejects(config.skip_bad_records)
        limit = config.max_record_bytes
        self._too_large = f"the record is over the size limit of {limit:,} bytes; raise --max-record-bytes"

    def read(self, files: Iterable[AnyPath]) -> Iterator[Record]:
        for record in self._records(files):
            record.ignored = self._ignored
            yield record

    def _records(self, files: Iterable[AnyPath]) -> Iterator[Record]:
        for path in files:
            kind = format_of(path)
            if kind in ("parquet", "arrow"):
                yield from self._columns(path, kind)
                continue
            with open_text(path, self._config.data_encoding, self._advance) as (file, start):
                yield from self._by_format(path, file, kind, start.lstrip("\ufeff \t\r\n"))

    def _by_format(self, path: AnyPath, file: TextIO, kind: str | None, start: str) -> Iterator[Record]:
        if kind == "csv":
            return read_delimited(path, file, self._keys, self._config, self.rejects, self.ledger)
        if kind is None:
            kind = "JSON" if re.match(r'(\[\s*)?\{\s*"', start) else "text"
            self.ledger.guess(f"files of no known format are read as {kind}")
        if kind == "text":
            return self._text(path, file)
        # Either kind of JSON is found under either name.
        whole = start.startswith("[") or re.match(r"\{[ \t]*[\r\n]|[^\n]*[\[{][ \t]*[\r\n]", start)
        return self._json_values(path, file) if whole else self._json_lines(path, file)

    def _is_large(self, text: str) -> bool:
        limit = self._config.max_record_bytes
        return 4 * len(text) > limit and len(text.encode(errors="replace")) > limit

    def _json_lines(self, path: AnyPath, file: TextIO) -> Iterator[Record]:
        limit = self._config.max_record_bytes + 1
        for number, line in enumerate(iter(lambda: file.readline(limit), ""), 1):
            if self._is_large(line.rstrip("\n")):
                self.rejects.add(f"{path}, line {number}", self._too_large)
                while line and not line.endswith("\n"):
                    line = file.readline(PIECE)
            elif line := line.strip(" \t\n,\ufeff\x1a\xa0"):
                try:
                    value = json.loads(line)
                except (ValueError, RecursionError) as error:
                    self.rejects.add(f"{path}, line {number}", _invalid_json(error))
                else:
                    yield from self._objects(path, number, value, len(line))

    def _objects(self, path: AnyPath, line: int, value: Any, size: int) -> Iterator[Record]:
        if isinstance(value, str):
            value = {self._text_key: value}
        if not isinstance(value, dict):
            self.rejects.add(f"{path}, line {line}", f"the record is {value!r:.60}, not a JSON object")
            return
        if not any(key in self._keys or folded(key) in self._keys for key in value):
            # An envelope, such as {"version": 1, "data": [...]}.
            lists = [items for items in value.values() if isinstance(items, list) and items]
            if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]) and self._keys & set(lists[0][0]):
                share = size // len(lists[0])
                inner = next(key for key, items in value.items() if items is lists[0])
                self.ledger.guess(f"the records are the items of {inner!r:.60}, and the keys beside it are not used")
                yield from (Record(path, number, item, share, "item") for number, item in enumerate(lists[0], 1))
                return
        yield Record(path, line, value, size)

    def _json_values(self, path: AnyPath, file: TextIO) -> Iterator[Record]:
        """Read an array, or objects that span lines, one value at a time."""
        decode = json.JSONDecoder().raw_decode
        text, place, line, depth, ended = "", 0, 1, 0, False
        while True:
            start = _BETWEEN_VALUES.match(text, place).end()  # type: ignore[union-attr]
            line, place = line + text.count("\n", place, start), start
            if text.startswith("]" if depth else "[", place):
                depth, place = 1 - depth, place + 1
                continue
            if ended and place == len(text):
                if depth:
                    raise InputError(f"{path}, line {line}: the JSON array is never closed; the file is cut short.")
                return
            try:
                value, end = decode(text, place)
            except (ValueError, RecursionError) as error:
                near_end = getattr(error, "pos", 0) > len(text) - 16 or "Unterminated" in str(error)
                if ended or not near_end:
                    line += text.count("\n", place, getattr(error, "pos", place))
                    raise InputError(f"{path}, line {line}: {_invalid_json(error)}; mend the file there.") from None
                if len(text) - place > self._config.max_record_bytes:
                    raise InputError(f"{path}, line {line}: {self._too_large}.") from None
                more = file.read(max(PIECE, len(text) - place))
                text, place, ended = text[place:] + more, 0, not more
                continue
            if self._is_large(text[place:end]):
                self.rejects.add(f"{path}, line {line}", self._too_large)
            else:
                yield from self._objects(path, line, value, end - place)
            line, place = line + text.count("\n", place, end), end

    def _text(self, path: AnyPath, file: TextIO) -> Iterator[Record]:
        """Yield each document, a long one in pieces."""
        given = self._config.document_separator
        # The text comes with every line ending as a newline.
        separator = None if given is None else re.sub(r"(\r|(?<!\\)\\r)\n?", "\n", unescaped(given))
        divided = False
        text, place, line, context, ended = "", 0, 1, None, False
        while not ended or place < len(text):
            if not ended and len(text) - place < 3 * PIECE:
                more = file.read(8 * PIECE)
                text, place, ended = text[place:] + more, 0, not more
                continue
            found = text.find(separator, place, place + 2 * PIECE + len(separator)) if separator else -1
            divided |= found >= 0
            unfinished = found < 0 and len(text) - place > 2 * PIECE
            end = found if found >= 0 else _cut(text, place + PIECE) if unfinished else len(text)
            piece = text[place:end]
            try:
                checked_text(piece)
            except BadRecordError as error:
                bad_line = line + piece.count("\n", 0, SURROGATE.search(piece).start())  # type: ignore[union-attr]
                self.rejects.add(f"{path}, line {bad_line}", error)
                piece = "".join(part for part in piece.splitlines(keepends=True) if not SURROGATE.search(part))
            if piece.strip() or context is not None or unfinished:
                yield Record(path, line, {self._text_key: piece}, len(piece), "line", context, unfinished, True)
            context = piece[-_CONTEXT:] if unfinished else None
            end += len(separator or "") if found >= 0 else 0
            line, place = line + text.count("\n", place, end), end
        if separator and not divided:
            self.ledger.warnings.append(f"--document-separator {given!r} is not in {path}, so that is one document.")

    def _columns(self, path: AnyPath, kind: str) -> Iterator[Record]:
        import pyarrow

        from anyshard.data.files.columnar import read_batches, rows_of

        number = 0
        try:
            for batch in read_batches(path, kind):
                # Only a batch that is over the limit as a whole can hold a record that is.
                measure = batch.nbytes > self._config.max_record_bytes
                for row, values in enumerate(rows_of(batch)):
                    number += 1
                    if measure and batch.slice(row, 1).nbytes > self._config.max_record_bytes:
                        self.rejects.add(f"{path}, row {number}", self._too_large)
                    else:
                        yield Record(path, number, values, batch.nbytes // len(batch), "row")
            self._advance(path.stat().st_size)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as {kind.title()} ({error}).") from None


def in_pieces(records: Iterable[Record], key: str) -> Iterator[Record]:
    """Cut long documents as a text file is cut, since a tokenizer takes 200 bytes of memory for each character."""
    for record in records:
        text = record.get(key) if record.size > 2 * PIECE and not record.raw_text else None
        if not isinstance(text, str) or len(text) <= 2 * PIECE or SURROGATE.search(text):
            yield record
            continue
        record.take(key)
        others, place = {name: value for name, value in record.values.items() if name not in record.used}, 0
        name = key if "." in key else next(iter(record.used))
        while place < len(text):
            end = _cut(text, place + PIECE) if len(text) - place > 2 * PIECE else len(text)
            context = text[max(place - _CONTEXT, 0) : place] if place else None
            values = others | {name: text[place:end]}
            yield dataclasses.replace(
                record, values=values, size=end - place, context=context, unfinished=end < len(text), used=set()
            )
            place = end


def _cut(text: str, after: int) -> int:
    found = (pattern.search(text, after, after + PIECE) for pattern in _CUTS)
    return next((match.end() for match in found if match), after)


def _invalid_json(error: Exception) -> str:
    return f"not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else f"not valid JSON ({error})"
