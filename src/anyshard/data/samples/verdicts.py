"""Single answers that are marked as good or bad, as KTO takes them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anyshard.data.sample import Row, Sample, Samples
from anyshard.data.samples.examples import ExampleMaker, Parts, overlong_notes, shortened
from anyshard.data.samples.rows import Recipe, padded
from anyshard.data.text.sources import Source

DESIRABLE = "desirable"
"""The field of a sample: 1 for a good answer, and 0 for a bad one."""
_READ_AT_ONCE = 4096


class Verdicts:
    """One answer a row, which holds its last token as an input. A preference gives a good answer and a bad one."""

    def __init__(self, source: Source, span: range, recipe: Recipe) -> None:
        self._source, self._maker, self._paired = source, ExampleMaker(recipe), source.kind == "preferences"
        numbers = np.arange(span.start, span.stop)
        if self._paired:
            # Neighbours swap answers in `Mismatched`, so the two of one prompt must lie apart.
            lengths = source.lengths(range(2 * span.start, 2 * span.stop))
            numbers = np.stack([2 * numbers, 2 * np.roll(numbers, len(numbers) // 2) + 1], axis=1).ravel()
            lengths, good = lengths[numbers - 2 * span.start], numbers % 2 == 0
        else:
            lengths, good = source.lengths(span) - 1, _stored_verdicts(source, span)
        long, rule = np.flatnonzero(lengths > recipe.length), self._maker.rule
        lost = [
            n for n in long if rule == "drop" or (rule == "end" and len(self._parts(numbers[n])[0]) >= recipe.length)
        ]
        self._numbers, self._good = np.delete(numbers, lost), np.delete(good, lost)
        self.desirable = int(self._good.sum())
        self.notes = overlong_notes(
            len(long) - len(lost), len(lost), len(numbers), lengths.max(initial=0), recipe.length, rule
        )

    def __len__(self) -> int:
        return len(self._numbers)

    def sample(self, index: int, epoch: int) -> Sample:
        maker, parts = self._maker, self._parts(self._numbers[index])
        fitted = shortened(parts, maker.recipe.length, maker.rule, maker.start_of(parts))
        return Sample((maker.row([fitted], self._source.name),), {DESIRABLE: int(self._good[index])})

    def _parts(self, number: int) -> Parts:
        """A record's own verdict is stored before its text."""
        return self._source.parts(int(number))[0 if self._paired else 1 :]


def _stored_verdicts(source: Source, span: range) -> np.ndarray:
    """-> [examples]: which are good. The tokens may lie in a store, which is read in slices."""
    corpus, good = source.corpus, [np.zeros(0, dtype=bool)]
    starts, meanings = corpus.starts(corpus.boundaries[span.start : span.stop]), np.array(source.labels) == "true"
    for first in range(0, len(starts), _READ_AT_ONCE):
        own = starts[first : first + _READ_AT_ONCE]
        good.append(meanings[corpus.tokens[own[0] : own[-1] + 1][own - own[0]]])
    return np.concatenate(good)


class Mismatched:
    """By their place in `numbers`: each sample's prompt with the answer of the one before it, in a circle."""

    def __init__(self, samples: Samples, numbers: Sequence[int]) -> None:
        self._samples, self._numbers = samples, numbers

    def __getitem__(self, place: int, /) -> Sample:
        own, other = self._samples[self._numbers[place]], self._samples[self._numbers[place - 1]]
        return replace(own, rows=(_with_answer_of(own.rows[0], other.rows[0]),))


def _with_answer_of(own: Row, other: Row) -> Row:
    """What does not fit the row is cut from the end."""
    length, stop = len(own.tokens), np.count_nonzero(other.segment_ids)
    prompt, start = (int(np.argmax(row.loss_weights > 0)) + 1 for row in (own, other))
    tokens = np.concatenate([own.tokens[:prompt], other.tokens[start:stop]])[:length]
    weights = np.concatenate([np.zeros(prompt - 1), other.loss_weights[start - 1 : stop - 1]])
    return Row(
        tokens=padded(tokens, length),
        labels=padded(tokens[1:], length),
        loss_weights=padded(weights[: len(tokens) - 1], length, 0, np.float32),
        segment_ids=padded(np.ones(len(tokens)), length),
        position_ids=padded(np.arange(len(tokens)), length),
        prefix=own.prefix,
    )
