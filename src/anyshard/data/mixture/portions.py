"""A source's share of one set, made into a pool of samples."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from anyshard.data.files.cache import digest
from anyshard.data.mixture.megatron_order import FORKS, ShuffledWindows, greedy_rows, instruction_rows, share_of
from anyshard.data.mixture.paths import Share
from anyshard.data.samples.documents import WindowMaker, Windows
from anyshard.data.samples.examples import ExampleMaker, Preferences, fit, packed_rows
from anyshard.data.samples.labelled import Labelled
from anyshard.data.samples.masked import MaskedSamples, Masker
from anyshard.data.samples.rows import Pool, Recipe
from anyshard.data.samples.verdicts import Verdicts
from anyshard.data.text.sources import Source


@dataclass(frozen=True)
class Portion:
    source: Source
    weight: float | None
    pool: Pool
    span: range
    """The documents or examples that it draws on."""
    samples_per_epoch: int
    tokens: range | None = None
    """For documents, its place in the stream."""
    notes: list[str] = field(default_factory=list)
    examples: int = 0
    """Those that are not dropped; 0 for documents."""

    @property
    def content(self) -> str:
        extent = self.span if self.tokens is None else self.tokens
        return digest(self.source.fingerprint, extent.start, extent.stop)

    def has_prompt_within(self, length: int) -> bool:
        """False for pairs or chats whose prompts are all longer than `length`."""
        return self.source.kind != "examples" or any(
            len(self.source.parts(number)[0]) <= length for number in self.span
        )

    def lengths(self, most: int) -> np.ndarray:
        """Return the tokens in each document, example or row of a preference; in evenly spaced runs if over `most`."""
        scale = 2 if self.source.kind == "preferences" else 1
        span = range(scale * self.span.start, scale * self.span.stop)
        runs = [span] if len(span) <= most else [span[len(span) * n // 64 :][: most // 64] for n in range(64)]
        if self.tokens is None:
            labelled = self.source.kind in ("classes", "choices", "verdicts")
            return np.concatenate([self.source.lengths(run) for run in runs]) - labelled
        corpus = self.source.corpus
        edges = [corpus.starts(corpus.boundaries[run.start : run.stop + 1]) for run in runs]
        return np.concatenate([np.diff(run.clip(self.tokens.start, self.tokens.stop)) for run in edges])


class Portioner:
    def __init__(self, recipe: Recipe, class_names: list[str], dialect: str | None) -> None:
        self._recipe, self._class_names, self._dialect = recipe, class_names, dialect

    @cached_property
    def _windows(self) -> WindowMaker:
        return WindowMaker(self._recipe)

    def own(self, source: Source, share: Share, training: bool) -> Portion:
        """Return the portion for anyshard's order."""
        recipe, span = self._recipe, share_of(share, source.count(), fork=False)
        pool: Pool
        if source.kind == "documents":
            tokens = _tokens_of(source, share)
            if recipe.objective == "masked-lm":
                pool = MaskedSamples(source, tokens, Masker(recipe))
            else:
                pool = Windows(source, tokens, self._windows, keep_tail=not training)
            return Portion(source, share.weight, pool, _documents_in(source, tokens), len(pool), tokens)
        if source.kind == "examples":
            maker = ExampleMaker(recipe)
            lengths, notes = fit(source, span, maker)
            pool = packed_rows(source, span, lengths, maker)
            return Portion(source, share.weight, pool, span, len(pool), None, notes, int(np.count_nonzero(lengths)))
        if recipe.objective == "kto":
            pool = verdicts = Verdicts(source, span, recipe)
            notes = verdicts.notes
        elif source.kind == "preferences":
            pool = preferences = Preferences(source, span, recipe)
            notes = preferences.notes
        else:
            pool = labelled = Labelled(source, span, recipe, self._class_names)
            notes = labelled.notes
        return Portion(source, share.weight, pool, span, len(pool), None, notes, len(pool))

    def megatron(self, source: Source, share: Share, wanted: Sequence[int | None]) -> Portion:
        """Return the portion for Megatron's order. `wanted` ends with this set's N, after those of the earlier sets."""
        recipe, corpus = self._recipe, source.corpus
        pool: Pool
        if source.kind == "documents":
            sequences = share_of(share, len(corpus.lengths), self._dialect in FORKS)
            tokens = range(corpus.start(sequences.start), corpus.start(sequences.stop))
            pool = Windows(source, range(0), self._windows, False)
            if tokens:
                pool = ShuffledWindows(source, sequences, wanted[-1], self._windows, recipe, self._dialect)
            per_epoch = max(1, (len(tokens) - 1) // self._windows.stride)
            return Portion(source, share.weight, pool, _documents_in(source, tokens), per_epoch, tokens)
        span = share_of(share, source.count(), fork=source.form != "plain" or self._dialect in FORKS)
        maker = ExampleMaker(recipe, "end" if source.form == "text-role" else "drop")
        if source.form == "text-role":
            notes = fit(source, range(source.count()), maker)[1] if share.part == 0 else []
            pool = instruction_rows(source, share, wanted, maker)
            return Portion(source, share.weight, pool, span, len(span), None, notes, len(span))
        lengths, notes = fit(source, span, maker)
        usable = int(np.count_nonzero(lengths))
        rows = greedy_rows(source, span, wanted[-1] if usable else None, maker)
        per_epoch = max(1, round(len(rows) * usable / max(len(rows.members), 1)))
        return Portion(source, share.weight, rows, span, per_epoch, None, notes, usable)


def _tokens_of(source: Source, share: Share) -> range:
    """Cut between documents, or by tokens if that would leave a set of --split with nothing."""
    corpus = source.corpus
    bounds = [corpus.start(corpus.boundaries[round(cut * corpus.documents)]) for cut in share.cuts]
    if share.shares and any(part and stop - start < 2 for part, start, stop in zip(share.shares, bounds, bounds[1:])):
        bounds = [round(cut * len(corpus.tokens)) for cut in share.cuts]
    return range(bounds[share.part], bounds[share.part + 1])


def _documents_in(source: Source, tokens: range) -> range:
    corpus = source.corpus

    def start(document: int) -> int:
        return corpus.start(corpus.boundaries[document])

    documents = range(corpus.documents)
    first = bisect.bisect_right(documents, tokens.start, key=start) - 1
    return range(first, bisect.bisect_left(documents, tokens.stop, key=start)) if tokens else range(0)
