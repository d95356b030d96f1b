"""Rows of prompt/answer pairs and chats, and the two rows of a preference."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshard.data.files.cache import digest
from anyshard.data.files.indexed import Corpus, check_ids
from anyshard.data.sample import Row, Sample
from anyshard.data.samples.packing import pack
from anyshard.data.samples.rows import Recipe, padded
from anyshard.data.text.sources import Source

Parts = list[np.ndarray]
"""An example's runs of tokens: unscored, scored, unscored, and so on."""


def shortened(parts: Parts, capacity: int, rule: str, start: int, answer: int | None = None) -> Parts:
    """Cut an example to `capacity` tokens. `start` tokens open every prompt, and are kept.

    keep-target: a chat loses its last turns. If even the first answer does not fit, the prompt loses its beginning,
    down to a quarter of the row, and then the answer its end. `answer` is the length to make room for.
    """
    ends = np.cumsum([len(part) for part in parts])
    if ends[-1] <= capacity and answer is None:
        return parts
    if rule == "keep-target" and len(parts) > 1:
        needed = len(parts[1]) if answer is None else answer
        keep = min(max(capacity - needed, capacity // 4, start + 1), capacity - 1)
        if len(parts[0]) > keep:
            start = min(start, keep - 1)
            parts = [np.concatenate([parts[0][:start], parts[0][len(parts[0]) - keep + start :]]), *parts[1:]]
        elif answer is None:
            parts = parts[: 2 * max(1, int((ends[1::2] <= capacity).sum()))]
    begins = np.cumsum([0, *(len(part) for part in parts)])
    return [part[: capacity - begin] for part, begin in zip(parts, begins) if begin < capacity]


class ExampleMaker:
    """Lays examples side by side in `seq_length` + 1 tokens, of which the last is only a label."""

    def __init__(self, recipe: Recipe, rule: str | None = None) -> None:
        self.recipe, self.rule = recipe, rule or recipe.config.truncate or "keep-target"
        self.capacity = recipe.length + 1
        self._frame = recipe.tokenizer.vocabulary.frame.start if recipe.tokenizer else ()

    def start_of(self, parts: Parts) -> int:
        return len(self._frame) * (tuple(parts[0][: len(self._frame)]) == self._frame)

    def sample(self, source: Source, numbers: Sequence[int] | np.ndarray) -> Sample:
        examples = [source.parts(int(number)) for number in numbers]
        fitted = [shortened(parts, self.capacity, self.rule, self.start_of(parts)) for parts in examples]
        return Sample((self.row(fitted, source.name, source.form != "plain"),))

    def row(self, examples: list[Parts], name: str, megatrons: bool = False) -> Row:
        """`megatrons`: the examples come from a fork's datasets, where the pad id is never a label."""
        recipe, config, length = self.recipe, self.recipe.config, self.recipe.length
        tokens = np.concatenate([part for parts in examples for part in parts])
        check_ids(tokens, recipe.vocab_size, name)
        sizes = [sum(map(len, parts)) for parts in examples]
        positions = np.concatenate([np.arange(size) for size in sizes])
        both_ways = config.prefixlm or recipe.objective == "prefix-lm"
        prefix = positions < np.repeat([len(parts[0]) * both_ways for parts in examples], sizes)
        return Row(
            tokens=padded(tokens, length, recipe.pad_id),
            labels=padded(tokens[1:], length, recipe.pad_id),
            loss_weights=padded(
                np.concatenate([self._weights(parts, megatrons) for parts in examples])[1:], length, 0, np.float32
            ),
            segment_ids=padded(np.repeat(np.arange(len(sizes)) + 1, sizes), length),
            position_ids=padded(positions, length),
            prefix=padded(prefix, length),
        )

    def _weights(self, parts: Parts, megatrons: bool) -> np.ndarray:
        """Return the weight of predicting each token."""
        config = self.recipe.config
        everything = self.recipe.objective == "causal" and not config.loss_on_targets_only
        unscored = 1.0 if everything else config.scalar_loss_mask
        weights = np.repeat([1.0 if place % 2 else unscored for place in range(len(parts))], [len(p) for p in parts])
        weights[:1] = 0
        if megatrons:
            weights[np.concatenate(parts) == self.recipe.padding_label] = 0
        return weights / (weights.sum() or 1) if config.norm_target_loss else weights


def fit(source: Source, span: range, maker: ExampleMaker) -> tuple[np.ndarray, list[str]]:
    """Return the room that each example of `span` takes, 0 if it is dropped, and what the user should know."""
    lengths = source.lengths(span)
    empty, long = int((lengths == 0).sum()), np.flatnonzero(lengths > maker.capacity)
    longest = int(lengths.max(initial=0))
    lengths[long] = maker.capacity
    if maker.rule == "drop":
        lengths[long] = 0
    elif maker.rule == "end":
        lengths[[number for number in long if len(source.parts(span[number])[0]) >= maker.capacity]] = 0
    elif source.partner is None:
        lengths[long] = _whole_turns(source.corpus, long + span.start, maker.capacity)
    dropped = int((lengths[long] == 0).sum())
    notes = overlong_notes(len(long) - dropped, dropped, len(span), longest, maker.recipe.length, maker.rule)
    if empty:
        notes.append(f"dropped {empty:,} of {len(span):,} examples that lack an input or a target.")
    return lengths, notes


def _whole_turns(corpus: Corpus, numbers: np.ndarray, capacity: int) -> np.ndarray:
    """Return the lengths that keep-target leaves of long examples, so that packing can use the room of lost turns."""
    firsts = corpus.boundaries[numbers]
    beyond = np.searchsorted(corpus.offsets, corpus.offsets[firsts] + capacity * corpus.offset_unit, "right")
    turns = (beyond - 1 - firsts) // 2
    return np.where(turns > 0, corpus.starts(firsts + 2 * turns) - corpus.starts(firsts), capacity)


def overlong_notes(cut: int, dropped: int, total: int, longest: int, length: int, rule: str) -> list[str]:
    if not cut + dropped:
        return []
    return [
        f"{cut + dropped:,} of {total:,} examples are too long for --seq-length {length} (the longest has {longest:,} "
        f"tokens): {cut:,} cut and {dropped:,} dropped, by the rule {rule}."
    ]


@dataclass(frozen=True)
class ExampleRows:
    source: Source
    maker: ExampleMaker
    members: np.ndarray
    """Example numbers, row after row."""
    starts: np.ndarray
    """[rows + 1]: where each row begins in `members`."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    def sample(self, index: int, epoch: int) -> Sample:
        return self.maker.sample(self.source, self.members[self.starts[index] : self.starts[index + 1]])


def packed_rows(source: Source, span: range, lengths: np.ndarray, maker: ExampleMaker) -> ExampleRows:
    if maker.recipe.config.no_packing:
        members = np.flatnonzero(lengths) + span.start
        return ExampleRows(source, maker, members, np.arange(len(members) + 1))

    def compute() -> dict[str, np.ndarray]:
        members, starts = pack(lengths, maker.capacity)
        return {"members": members + span.start, "starts": starts}

    key = [digest(lengths.tobytes()), span.start, maker.capacity]
    return ExampleRows(source, maker, **maker.recipe.cache.arrays("packing", key, len(lengths), compute))


class Preferences:
    """The chosen row, then the rejected one. Both keep the same prompt, and hold their last token as an input."""

    def __init__(self, source: Source, span: range, recipe: Recipe) -> None:
        self._source, self._maker = source, ExampleMaker(recipe)
        lengths = source.lengths(range(2 * span.start, 2 * span.stop)).reshape(-1, 2).max(1, initial=0)
        long, rule = np.flatnonzero(lengths > recipe.length), self._maker.rule
        lost = [
            n for n in long if rule == "drop" or (rule == "end" and len(source.parts(2 * span[n])[0]) >= recipe.length)
        ]
        self._numbers = np.delete(np.arange(span.start, span.stop), lost)
        self.notes = overlong_notes(
            len(long) - len(lost), len(lost), len(span), lengths.max(initial=0), recipe.length, rule
        )

    def __len__(self) -> int:
        return len(self._numbers)

    def sample(self, index: int, epoch: int) -> Sample:
        maker = self._maker
        sides = [self._source.parts(2 * int(self._numbers[index]) + side) for side in (0, 1)]
        answer = max(sum(map(len, parts[1:])) for parts in sides)
        fitted = [shortened(parts, maker.recipe.length, maker.rule, maker.start_of(parts), answer) for parts in sides]
        return Sample(tuple(maker.row([parts], self._source.name) for parts in fitted))
