"""Raw files into Megatron's indexed datasets, and several such datasets into one."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from anyshard.config.environment import usable_cores
from anyshard.config.preprocess import PreprocessConfig
from anyshard.data.files.indexed import open_indexed
from anyshard.data.files.indexed_writer import IndexedWriter, dtype_for
from anyshard.data.files.ledger import Ledger
from anyshard.data.files.listing import find_files
from anyshard.data.files.opening import format_of
from anyshard.data.files.readers import Reader, in_pieces
from anyshard.data.text.encoding import DocumentFormat, encode_records, write_document
from anyshard.data.text.sources import indexed_prefix
from anyshard.data.text.tokenized import reading_progress
from anyshard.data.text.tokenizer import Tokenizer, load_tokenizer
from anyshard.data.text.tokenizer_files import fetch
from anyshard.errors import InputError
from anyshard.store.paths import entries_in, path_of
from anyshard.terminal import say


@dataclass(frozen=True)
class Written:
    prefix: str
    documents: int
    sequences: int
    tokens: int
    empty: int = 0
    """Texts without tokens. As in Megatron, each leaves a document boundary and no sequence."""


def preprocess(config: PreprocessConfig, notes: list[str], account: list[str] | None = None) -> list[Written]:
    """notes: gets the warnings. account: gets the lines of the ledger."""
    found = [_indexed_in(name) for name in config.input]
    if any(found):
        if not all(found):
            raise InputError("--input mixes raw files and indexed datasets; tokenize the raw ones first, then merge.")
        return [merge(list(dict.fromkeys(prefix for group in found for prefix in group)), config.output_prefix)]
    files, ledger = [], Ledger()
    for name in config.input:
        files += find_files(name, own := Ledger())
        ledger.skipped |= own.skipped
        ledger.warnings += own.warnings
    ledger.files = len(files)
    tokenizer = load_tokenizer(config, fetch(config.hf_model, "--hf-model") if config.hf_model else {})
    if tokenizer is None:
        raise InputError("preprocess needs a tokenizer; give --tokenizer-model, or --tokenizer-type and its files.")
    form, level = _format(config, tokenizer), "sentence" if config.split_sentences else "document"
    cores = usable_cores()
    empty = [0] * len(form.keys)
    with _output(config.output_prefix), ExitStack() as stack:
        prefixes = [f"{config.output_prefix}_{key}_{level}" for key in form.keys]
        writers = [stack.enter_context(IndexedWriter(prefix, dtype_for(tokenizer.vocab_size))) for prefix in prefixes]
        advance = stack.enter_context(reading_progress("Tokenizing", files))
        reader = Reader(config, form.keys, form.keys[0], advance, ledger)
        records = reader.read(files)
        if len(form.keys) == 1 and not config.split_sentences:
            records = in_pieces(records, form.keys[0])
        workers = config.workers or cores or 1
        encoded = encode_records(records, form.draft, tokenizer.vocabulary, reader.rejects, workers)
        for count, (record, _, documents) in enumerate(encoded, 1):
            ledger.count(record)
            for place, document in enumerate(documents):
                empty[place] += not document
                write_document(writers[place], document, record.unfinished, config.split_sentences)
            if config.log_interval and count % config.log_interval == 0 and not sys.stderr.isatty():
                say(f"Processed {count:,} records")
        notes += reader.rejects.notes() + ledger.notes()
        if account is not None:
            account += ledger.lines()
        if not all(writer.tokens for writer in writers):
            raise InputError(" ".join([f"{' '.join(config.input):.200} has no text, so nothing was written.", *notes]))
        for writer in writers:
            writer.commit()
    return [Written(w.prefix, w.documents - count, w.sequences, w.tokens, count) for w, count in zip(writers, empty)]


def _format(config: PreprocessConfig, tokenizer: Tokenizer) -> DocumentFormat:
    frame = tokenizer.vocabulary.frame
    # BERT's samples get [CLS] and [SEP] when they are made.
    start, end = ((), ()) if tokenizer.id_for("cls") in frame.start else (frame.start, frame.end)
    if config.append_eod:
        end += (tokenizer.eos_id,)
    elif config.append_bos:
        if (bos_id := tokenizer.id_for("bos")) is None:
            raise InputError("--append-bos needs a start token and the tokenizer has none; use --append-eod.")
        end += (bos_id,)
    return DocumentFormat(
        config.json_keys, start, end, False, config.prepend_space, config.split_sentences, config.keep_newlines
    )


def _indexed_in(name: str) -> list[str]:
    if prefix := indexed_prefix(name):
        return [prefix]
    indexes = [str(path)[:-4] for path in entries_in(path_of(name), "*.idx")] if path_of(name).is_dir() else []
    return [] if indexes and any(format_of(path) for path in path_of(name).iterdir()) else indexes


def merge(prefixes: list[str], output_prefix: str) -> Written:
    corpora = [open_indexed(prefix) for prefix in prefixes]
    if path_of(f"{output_prefix}.idx").resolve() in [path_of(f"{prefix}.idx").resolve() for prefix in prefixes]:
        raise InputError(f"--output-prefix {output_prefix} is also an input; choose another.")
    dtype = np.result_type(*(corpus.tokens.dtype for corpus in corpora))
    with _output(output_prefix), IndexedWriter(output_prefix, dtype) as writer:
        for corpus in corpora:
            writer.add_corpus(corpus)
        writer.commit()
    return Written(output_prefix, writer.documents, writer.sequences, writer.tokens)


@contextmanager
def _output(prefix: str) -> Iterator[None]:
    try:
        path_of(f"{prefix}_").parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"--output-prefix {prefix} cannot be written ({error.strerror}); choose another.") from None
