"""Opening whatever a path names: raw files, an indexed dataset, or one of the forks' pairs of datasets."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

import numpy as np

from anyshard.config.data import DataConfig
from anyshard.data.files.cache import digest
from anyshard.data.files.indexed import Corpus, check_ids, open_users_files, spread
from anyshard.data.files.ledger import Ledger
from anyshard.data.files.listing import find_files, is_hub_name
from anyshard.data.text.shapes import RecordKind
from anyshard.data.text.tokenized import Resumed, open_tokenized
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError
from anyshard.store.paths import path_of

_ASSISTANT = 2


@dataclass(frozen=True)
class Source:
    name: str
    kind: RecordKind
    corpus: Corpus
    form: Literal["plain", "inputs-targets", "text-role"] = "plain"
    partner: Corpus | None = None
    """The targets, or the roles."""
    labels: list[str] = field(default_factory=list)
    ledger: Ledger | None = None
    """For raw files."""
    stop_ids: list[int] = field(default_factory=list)
    """The tokens that end the turns of its chats."""

    def check_unchanged(self) -> None:
        for corpus in filter(None, (self.corpus, self.partner)):
            corpus.check_unchanged()

    @property
    def fingerprint(self) -> str:
        return digest(self.kind, self.corpus.fingerprint, self.partner and self.partner.fingerprint, self.labels)

    @cached_property
    def _by_document(self) -> bool:
        """An empty text leaves a document but no sequence, so only documents keep two datasets in step."""
        if self.partner is None:
            return True
        gaps = any(len(corpus.lengths) < corpus.documents for corpus in (self.corpus, self.partner))
        return gaps and self.form == "inputs-targets"

    def count(self, corpus: Corpus | None = None) -> int:
        """Return the number of documents, examples or preferences."""
        corpus = corpus or self.corpus
        return (
            corpus.documents // (2 if self.kind == "preferences" else 1) if self._by_document else len(corpus.lengths)
        )

    def lengths(self, span: range) -> np.ndarray:
        """Return the tokens in each document or example of `span`; 0 for a pair that lacks one side."""
        own = self._lengths(self.corpus, span)
        if self.partner is None or self.form == "text-role":
            return own
        targets = self._lengths(self.partner, span)
        return np.where((own > 0) & (targets > 0), own + targets, 0)

    def _lengths(self, corpus: Corpus, span: range) -> np.ndarray:
        if self._by_document:
            return np.diff(corpus.starts(corpus.boundaries[span.start : span.stop + 1]))
        return corpus.lengths[span.start : span.stop].astype(np.int64)

    def parts(self, number: int) -> list[np.ndarray]:
        """Return an example's runs of tokens: unscored, scored, unscored, and so on."""
        if self.partner is None:
            return self.corpus.document(number)
        if self.form == "text-role":
            changes = np.diff(self.partner.sequence(number) == _ASSISTANT, prepend=False)
            return np.split(self.corpus.sequence(number), np.flatnonzero(changes))
        return [self._side(self.corpus, number), self._side(self.partner, number)]

    def _side(self, corpus: Corpus, number: int) -> np.ndarray:
        if not self._by_document:
            return corpus.sequence(number)
        first, last = corpus.boundaries[number : number + 2]
        return corpus.tokens[corpus.start(first) : corpus.start(last)]


def indexed_prefix(name: str) -> str | None:
    """Return the prefix, if `name` is that of an indexed dataset or one of its two files."""
    path = str(path_of(name))
    if path_of(f"{path}.idx").is_file() or (path_of(f"{path}.bin").is_file() and not path_of(path).exists()):
        return path
    return path[:-4] if path.endswith((".bin", ".idx")) and path_of(path).is_file() else None


def open_source(
    name: str,
    config: DataConfig,
    tokenizer: Tokenizer | None,
    encoder: bool,
    vocab_size: int | None,
    resumed: Resumed = None,
) -> Source:
    path = str(path_of(name))
    prefix, indexed = indexed_prefix(name), partial(open_users_files, cache_path=config.data_cache_path)
    if config.data_type == "instruction" or (not prefix and indexed_prefix(f"{path}-text")):
        source = Source(name, "examples", indexed(f"{path}-text"), "text-role", indexed(f"{path}-role"))
    elif prefix:
        source = Source(name, "documents", indexed(prefix))
    elif not path_of(path).is_file() and any(
        indexed_prefix(f"{path}_{side}_document") for side in ("inputs", "targets")
    ):
        inputs, targets = (indexed(f"{path}_{side}_document") for side in ("inputs", "targets"))
        source = Source(name, "examples", inputs, "inputs-targets", targets)
    else:
        raw = open_tokenized(name, config, tokenizer, encoder, resumed)
        check_ids(np.array([raw.highest_id]), vocab_size, name)
        return Source(name, raw.kind, raw.corpus, labels=raw.labels, ledger=raw.ledger, stop_ids=raw.stop_ids)
    _check_indexed(source, vocab_size)
    return source


def own_flags(name: str, config: DataConfig, tokenizer: Tokenizer | None) -> tuple[DataConfig, Tokenizer | None]:
    """Return the flags and the tokenizer for one path, with what --source-flags changes for it."""
    config, template = config.for_source(name)
    if template.chat_template or template.chat_template_kwargs:
        if tokenizer is None:
            raise InputError("there is no tokenizer for the chat template of --source-flags; give --tokenizer-model.")
        tokenizer = tokenizer.with_template(template)
    return config, tokenizer


def check_exists(name: str) -> None:
    """Refuse a path that names nothing. This reads no file, and asks no hub."""
    path = path_of(name)
    forms = ("", "-text", "-role", "_inputs_document", "_targets_document")
    if not (path.exists() or is_hub_name(name) or any(indexed_prefix(f"{path}{form}") for form in forms)):
        find_files(name, resumed=True)


def _check_indexed(source: Source, vocab_size: int | None) -> None:
    corpus, partner = source.corpus, source.partner
    for scanned in (corpus, partner) if partner and source.form == "inputs-targets" else (corpus,):
        for block in spread(scanned.tokens):
            check_ids(block, vocab_size, scanned.name)
    if partner is None:
        return
    if source.count() != source.count(partner):
        counts = f"{corpus.name} has {source.count():,} entries and {partner.name} has {source.count(partner):,}"
        raise InputError(f"{counts}; preprocess both from the same file.")
    if source.form == "text-role" and not np.array_equal(corpus.lengths, partner.lengths):
        raise InputError(f"the lengths in {corpus.name} and {partner.name} differ; preprocess both from the same file.")


def mock_source(name: str, vocab_size: int, eos_id: int, seq_length: int, seed: int) -> Source:
    """Return random documents of up to two rows each, about a million tokens or a thousand rows in all."""
    random = np.random.RandomState(seed % (1 << 32))
    count = max(1024, min(1 << 14, (1 << 20) // seq_length)) if seq_length <= 1 << 19 else 4
    lengths = random.randint(2, 2 * seq_length + 2, count)
    ends = lengths.cumsum()
    tokens = random.randint(0, max(vocab_size - 1, 1), ends[-1], np.int32)
    tokens += (tokens >= eos_id) & (vocab_size > 1)
    tokens[ends - 1] = eos_id
    return Source(name, "documents", Corpus(name, tokens, lengths, ends - lengths, np.arange(len(lengths) + 1)))
