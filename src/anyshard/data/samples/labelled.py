"""Samples for classification and multiple choice."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshard.config.data import DataConfig
from anyshard.data.sample import Row, Sample
from anyshard.data.samples.examples import overlong_notes
from anyshard.data.samples.rows import Recipe, unshifted_row
from anyshard.data.text.sources import Source
from anyshard.data.text.vocabularies import Frame
from anyshard.errors import InputError


def class_names(sources: Sequence[Source], config: DataConfig) -> list[str]:
    """Return the classes in order. Whole numbers stand for themselves, and names are sorted."""
    found = sorted({name for source in sources for name in source.labels})
    numbered = all(name.isdecimal() and len(name) < 7 for name in found)
    count = max(2, max(map(int, found)) + 1) if numbered else len(found)
    names = list(config.label_names) or ([str(n) for n in range(config.num_labels or count)] if numbered else found)
    if unknown := [name for name in found if name not in names and not (numbered and int(name) < len(names))]:
        raise InputError(
            f"the data has the class {unknown[0]}, but there are {len(names)} classes; check --num-labels."
        )
    if config.num_labels not in (None, len(names)) or len(names) < 2:
        raise InputError(f"the data has {len(names)} classes ({', '.join(names)[:200]}); list all in --label-names.")
    return names


def bert_frame(recipe: Recipe) -> Frame:
    """Return [CLS] A [SEP] B [SEP], in the tokenizer's own way if it has one."""
    tokenizer = recipe.require_tokenizer(f"--objective {recipe.objective}")
    if tokenizer.vocabulary.frame.end:
        return tokenizer.vocabulary.frame
    first, separator = (tokenizer.eos_id if (n := tokenizer.id_for(role)) is None else n for role in ("cls", "sep"))
    return Frame((first,), (separator,), (separator,), 1)


def framed(frame: Frame, first: np.ndarray, second: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens and their types."""
    head: list[Any] = [frame.start, first, frame.end if second is None else frame.middle]
    tokens = np.concatenate(head if second is None else [*head, second, frame.end]).astype(np.int64)
    return tokens, (np.arange(len(tokens)) >= sum(map(len, head))) * frame.second_type


class Labelled:
    """A row's only weight lies where the model is read: its first token for an encoder, else its last."""

    def __init__(self, source: Source, span: range, recipe: Recipe, names: list[str]) -> None:
        self._source, self._recipe = source, recipe
        self._frame = (
            bert_frame(recipe) if recipe.encoder else recipe.require_tokenizer("classification").vocabulary.frame
        )
        self._classes = [names.index(name) if name in names else int(name) for name in source.labels]
        corpus, frame = source.corpus, self._frame
        if recipe.length < len(frame.start + frame.middle + frame.end) + 2:
            raise InputError(f"--seq-length {recipe.length} leaves no room beside the special tokens; raise it.")
        firsts = corpus.boundaries[span.start : span.stop + 1]
        others = corpus.lengths[firsts[0] : firsts[-1]].copy()
        places = firsts[:-1] - firsts[0]
        lengths = others[places + 1] + len(frame.start + frame.end) + (np.diff(firsts) > 2) * len(frame.middle)
        others[places] = others[places + 1] = 0
        lengths += np.maximum.reduceat(others, places) if len(places) else 0
        long, drop = lengths > recipe.length, recipe.config.truncate == "drop"
        self._numbers = np.arange(span.start, span.stop)[~(long & drop)]
        cut, dropped = (0, int(long.sum())) if drop else (int(long.sum()), 0)
        self.notes = overlong_notes(
            cut, dropped, len(span), lengths.max(initial=0), recipe.length, "drop" if drop else "end"
        )

    def __len__(self) -> int:
        return len(self._numbers)

    def sample(self, index: int, epoch: int) -> Sample:
        label, first, *seconds = self._source.parts(int(self._numbers[index]))
        rows = tuple(self._row(first, second) for second in seconds) or (self._row(first, None),)
        return Sample(rows, {"label": self._classes[int(label[0])]})

    def _row(self, first: np.ndarray, second: np.ndarray | None) -> Row:
        frame, recipe = self._frame, self._recipe
        room = recipe.length - len(frame.start + frame.end)
        if second is not None:
            # The longer text gives way first.
            room -= len(frame.middle)
            second = second[: max(room - len(first), room // 2 + (room % 2 and len(second) >= len(first)))]
            room -= len(second)
        tokens, types = framed(frame, first[:room], second)
        weights = np.arange(len(tokens)) == (0 if recipe.encoder else len(tokens) - 1)
        return unshifted_row(recipe, tokens, tokens[:0], weights, types)
