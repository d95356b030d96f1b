"""Raw files, tokenized once into the cache."""

import dataclasses
import itertools
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from anyshard.config.data import SOURCE_FLAGS, DataConfig
from anyshard.data.files.cache import Cache
from anyshard.data.files.indexed import Corpus, open_indexed
from anyshard.data.files.indexed_writer import IndexedWriter, dtype_for
from anyshard.data.files.ledger import Ledger, listed
from anyshard.data.files.listing import find_files
from anyshard.data.files.opening import Advance, format_of
from anyshard.data.files.readers import Reader, in_pieces
from anyshard.data.files.record import BadRecordError, Record, Rejects
from anyshard.data.text.doubts import note_doubts, refuse_doubts
from anyshard.data.text.encoding import encode_records, write_document
from anyshard.data.text.shapes import Drafter, RecordKind, draft_ids, kind_of, known_keys, needs_tokenizer
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.data.text.vocabularies import NullVocabulary
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath

Resumed = Literal["released", "yes"] | None
"""Whether the run is being resumed, and so is never stopped by a doubt. released: it began under older readers."""
_QUIET_BYTES = 8 << 20
_MOST_CLASSES = 65000


@dataclass(frozen=True)
class Tokenized:
    kind: RecordKind
    corpus: Corpus
    highest_id: int
    labels: list[str]
    """The names that the stored class numbers stand for."""
    stop_ids: list[int]
    ledger: Ledger


@contextmanager
def reading_progress(title: str, files: list[AnyPath], least_bytes: int = 0) -> Iterator[Advance]:
    """Show a bar over the files' bytes, if stderr is a terminal."""
    total = sum(file.stat().st_size for file in files if file.is_file())
    if not sys.stderr.isatty() or total < least_bytes:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    with Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(title, total=total or None)
        yield lambda count: bar.advance(task, count)


def open_tokenized(
    name: str, config: DataConfig, tokenizer: Tokenizer | None, encoder: bool, resumed: Resumed = None
) -> Tokenized:
    ledger, cache = Ledger(), Cache.at(config.data_cache_path)
    files = find_files(name, ledger, bool(resumed))
    if pipes := [file for file in files if file.exists() and not file.is_file()]:
        raise InputError(f"{pipes[0]} is not a regular file, and every rank must read it; save it to one first.")
    files = _without_prose(files, config, encoder, ledger)
    job = _Job(name, files, config, tokenizer, encoder, strict=not resumed)
    try:
        about, corpus = _cached(job, cache)
    except InputError:
        if resumed != "released" or config.skip_bad_records:
            raise
        # These readers see files and keys that the run's first ones passed over.
        about, corpus = _cached(job._replace(config=dataclasses.replace(config, skip_bad_records=True)), cache)
    ledger.add_stored(about["ledger"])
    if not resumed:
        refuse_doubts(name, ledger, config)
    held_out = [file.name for file in files if re.search(r"(\b|_)(test|valid|validation)(\b|_)", file.name)]
    if 0 < len(held_out) < len(files):
        ledger.warnings.append(f"{held_out[0]} is read together with the other files; use a glob to leave it out.")
    return Tokenized(about["kind"], corpus, about["highest_id"], about["labels"], about["stop_ids"], ledger)


class _Job(NamedTuple):
    name: str
    files: list[AnyPath]
    config: DataConfig
    tokenizer: Tokenizer | None
    encoder: bool
    strict: bool


def _without_prose(files: list[AnyPath], config: DataConfig, encoder: bool, ledger: Ledger) -> list[AnyPath]:
    """A text file beside pairs or chats is a note about them, and must not decide what they are."""
    prose = [file for file in files if format_of(file) == "text"]
    others = [file for file in files if format_of(file) != "text"]
    if not (prose and others):
        return files
    reader = Reader(config, known_keys(config), config.text_key or "text", lambda _: None)
    if _recognise(str(others[0]), reader.read(others), reader.rejects, config, encoder)[1] == "documents":
        return files
    for file in prose:
        ledger.skip(file, "plain text beside records")
    ledger.files = len(others)
    ledger.warnings.append(f"skipped, as plain text beside records: {listed(map(str, prose))}.")
    return others


def _cached(job: _Job, cache: Cache) -> tuple[dict[str, Any], Corpus]:
    hashed = [(format_of(file), cache.file_digest(file)) for file in job.files]
    opened = list[tuple[dict[str, Any], Corpus]]()
    flags = [getattr(job.config, flag) for flag in (*SOURCE_FLAGS, "objective", "num_labels", "label_names")]

    def whole(folder: Path) -> bool:
        try:
            about, corpus = (
                json.loads((folder / "about.json").read_bytes()),
                open_indexed(folder / "tokens", str(cache.root)),
            )
        except (InputError, OSError, ValueError):
            return False
        opened.append((about, corpus))
        return bool(about["fingerprint"] == corpus.fingerprint)

    def build(folder: Path) -> None:
        with reading_progress(f"Tokenizing {job.name}", job.files, _QUIET_BYTES) as advance:
            about = _tokenize(job, advance, folder / "tokens")
        if moved := [
            file for file, (_, before) in zip(job.files, hashed) if before != cache.file_digest(file.resolve())
        ]:
            raise InputError(f"{moved[0]} changed while it was being read; start again once it is complete.")
        about["fingerprint"] = open_indexed(folder / "tokens", str(cache.root)).fingerprint
        (folder / "about.json").write_text(json.dumps(about))
        opened.clear()

    key = [hashed, job.tokenizer and job.tokenizer.fingerprint, job.encoder, flags]
    folder = cache.folder("tokens", key, build, whole)
    if not (opened and opened[-1][0]["fingerprint"] == opened[-1][1].fingerprint) and not whole(folder):
        raise InputError(f"the cache entry {folder} cannot be read back; check its disk.")
    return opened[-1]


def _tokenize(job: _Job, advance: Advance, prefix: Path) -> dict[str, Any]:
    name, files, config, tokenizer, encoder, strict = job
    reader = Reader(config, known_keys(config), config.text_key or "text", advance)
    records, ledger = reader.read(files), reader.ledger
    first, kind = _recognise(name, records, reader.rejects, config, encoder)
    records = itertools.chain([first], records)
    sentences = kind == "documents" and (config.objective or ("masked-lm" if encoder else None)) == "masked-lm"
    drafter, dtype = None, dtype_for(1 << 31)
    if needs_tokenizer(first, config) or kind not in ("documents", "examples"):
        if tokenizer is None:
            raise InputError(f"{name} holds text, which needs a tokenizer; give --tokenizer-model or --hf-model.")
        drafter, dtype = Drafter(config, tokenizer, kind, sentences), dtype_for(tokenizer.vocab_size)
        if kind == "documents" and not sentences:
            records = in_pieces(records, config.text_key or "text")
    vocabulary = tokenizer.vocabulary if tokenizer else NullVocabulary(0)
    encoded = encode_records(records, drafter or (lambda r: draft_ids(r, kind)), vocabulary, reader.rejects, 2)
    labels: dict[str, int] = {}
    highest = 0
    with IndexedWriter(prefix, dtype) as writer:
        for record, draft, documents in encoded:
            if documents and (problem := _unusable(kind, documents)):
                record.remarks.add(problem)
                documents = []
            ledger.count(record)
            note_doubts(record, kind, ledger)
            if strict:
                refuse_doubts(name, ledger, config)
            highest = max(highest, max((max(ids) for document in documents for ids in document if ids), default=0))
            if documents and draft.label is not None:
                if len(labels) > _MOST_CLASSES:
                    raise InputError(f"{name} has over {_MOST_CLASSES} classes; check --target-key.")
                documents[0].insert(0, [labels.setdefault(draft.label, len(labels))])
            for document in documents:
                write_document(writer, document, record.unfinished, sentences)
        writer.commit()
    ledger.warnings[:0] = reader.rejects.notes()
    if not writer.documents:
        raise InputError(f"{name} has no usable records: {' '.join(ledger.notes())}")
    stop_ids = tokenizer.turn_end_ids if tokenizer and drafter and drafter.saw_chats else []
    about = {"kind": kind, "highest_id": highest, "labels": list(labels), "stop_ids": stop_ids}
    return about | {"ledger": ledger.to_json()}


def _recognise(
    name: str, records: Iterator[Record], rejects: Rejects, config: DataConfig, encoder: bool
) -> tuple[Record, RecordKind]:
    for record in records:
        if record.raw_text and config.input_key:
            raise InputError(f"{record.path} is plain text, so it has no key {config.input_key!r}; use .jsonl or .csv.")
        try:
            return record, kind_of(record, config, encoder)
        except BadRecordError as error:
            rejects.add(record.place, error)
    raise InputError(f"{name} has no usable records: {' '.join(rejects.notes()) or 'it is empty.'}")


def _unusable(kind: RecordKind, documents: list[list[list[int]]]) -> str | None:
    if kind == "documents":
        return None if documents[0] else "had no text (skipped)"
    if kind in ("classes", "choices"):
        return None if any(documents[0]) else "had no text (skipped)"
    # Nothing predicts an example's first token.
    scored = [sum(map(len, parts[1::2])) - (not parts or not parts[0]) for parts in documents]
    return None if min(scored) > 0 else "had no answer or assistant turn to learn from (dropped)"
