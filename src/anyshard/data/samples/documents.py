"""Samples from a stream of documents: next-token prediction, prefix-LM and span corruption."""

from dataclasses import dataclass

import numpy as np

from anyshard.data.files.indexed import check_ids
from anyshard.data.sample import Row, Sample
from anyshard.data.samples.rows import Recipe, padded
from anyshard.data.text.sources import Source
from anyshard.errors import InputError


class WindowMaker:
    """Turns `stride` + 1 consecutive tokens into a sample. The last window of a stream may be shorter."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, config = recipe, recipe.config
        self.stride = recipe.length
        self._eod, self._unscored = None, recipe.padding_label
        if config.eod_mask_loss or config.reset_attention_mask or config.reset_position_ids:
            self._eod = recipe.require_tokenizer("finding the ends of documents").eos_id
        self._spans = SpanCorruption(recipe) if recipe.objective == "span-corruption" else None
        if self._spans:
            self.stride = self._spans.raw

    def sample(self, window: np.ndarray, name: str, place: tuple[int, int]) -> Sample:
        check_ids(window, self._recipe.vocab_size, name)
        window = window.astype(np.int64)
        if self._spans:
            return Sample((self._spans.row(window, self._recipe.random(*place)),))
        recipe, config, length = self._recipe, self._recipe.config, self._recipe.length
        inputs, labels = window[:-1], window[1:]
        places = np.arange(len(inputs))
        weights = np.ones(len(inputs)) if self._unscored is None else (labels != self._unscored).astype(np.float64)
        segments, positions, starts = np.ones_like(places), places, np.zeros_like(places)
        if self._eod is not None:
            opens = np.concatenate([[False], inputs[:-1] == self._eod])
            document_starts = np.maximum.accumulate(places * opens)
            if config.reset_attention_mask:
                segments, starts = 1 + opens.cumsum(), document_starts
            if config.reset_position_ids:
                positions = places - document_starts
            if config.eod_mask_loss:
                weights[inputs == self._eod] = 0
        prefix: np.ndarray = np.zeros_like(places)
        if recipe.objective == "prefix-lm":
            sizes = recipe.random(*place).randint(1, np.bincount(segments)[1:] + 1)[segments - 1]
            prefix = places - starts < sizes
            if config.loss_on_targets_only:
                weights[places - starts < sizes - 1] = 0
        if config.reweight_loss_based_on_position_frequency:
            weights *= 2 * (length - places) / (length + 1)
        row = Row(
            padded(inputs, length, recipe.pad_id),
            padded(labels, length, recipe.pad_id),
            padded(weights, length, dtype=np.float32),
            padded(segments, length),
            padded(positions, length),
            padded(prefix, length),
        )
        return Sample((row,))


class SpanCorruption:
    """T5's objective in one row: the text with sentinels in place of spans, then the spans."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, config = recipe, recipe.config
        tokenizer = recipe.require_tokenizer("span corruption")
        self._density = 0.15 if config.noise_density is None else config.noise_density
        self._mean = config.mean_noise_span_length or 3.0
        fitting = (raw for raw in range(recipe.length, 0, -1) if raw + 2 * self._sizes(raw)[1] + 2 <= recipe.length)
        self.raw = next(fitting, 0)
        noise, spans = self._sizes(self.raw)
        if not 1 <= spans <= self.raw - noise:
            raise InputError(
                f"--noise-density {self._density} and --mean-noise-span-length {self._mean} give {spans} spans among "
                f"{self.raw - noise} kept tokens at --seq-length {recipe.length}; change one of the three."
            )
        self._sentinels = np.array(tokenizer.sentinel_ids or range(0))
        if len(self._sentinels) < spans:
            have = f"the tokenizer has {len(self._sentinels)}"
            raise InputError(
                f"span corruption needs {spans} sentinel tokens and {have}; give --vocab-extra-ids {spans}."
            )
        separator = tokenizer.id_for("sep")
        self._separator = [tokenizer.eos_id if separator is None else separator]
        check_ids(np.append(self._sentinels[:spans], self._separator), recipe.vocab_size, "the tokenizer")

    def _sizes(self, raw: int) -> tuple[int, int]:
        noise = round(raw * self._density)
        return noise, round(noise / self._mean)

    def row(self, window: np.ndarray, random: np.random.RandomState) -> Row:
        noise, spans = self._sizes(len(window) - 1)
        noise = min(noise + 1, len(window) - 1)  # The window's extra token counts as noise.
        spans = max(1, min(spans, len(window) - noise))
        hidden, kept = (_random_sizes(total, spans, random) for total in (noise, len(window) - noise))
        pieces = np.split(window, np.stack([kept, hidden], 1).cumsum()[:-1])
        marks = self._sentinels[:spans, None]
        inputs = np.concatenate([*(part for pair in zip(pieces[::2], marks) for part in pair), self._separator])
        targets = np.concatenate([*(part for pair in zip(marks, pieces[1::2]) for part in pair), self._separator])
        tokens, recipe = np.concatenate([inputs, targets]), self._recipe
        places = np.arange(len(tokens) - 1)
        return Row(
            tokens=padded(tokens[:-1], recipe.length, recipe.pad_id),
            labels=padded(tokens[1:], recipe.length, recipe.pad_id),
            loss_weights=padded(places >= len(inputs) - 1, recipe.length, dtype=np.float32),
            segment_ids=padded(places >= 0, recipe.length),
            position_ids=padded(places, recipe.length),
            prefix=padded((places < len(inputs)) & recipe.config.prefixlm, recipe.length),
        )


def _random_sizes(total: int, count: int, random: np.random.RandomState) -> np.ndarray:
    cuts = np.sort(random.permutation(total - 1)[: count - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)


@dataclass(frozen=True)
class Windows:
    """Consecutive windows over a range of tokens. Neighbours share one token, so each token is a label once.

    There is no index to build, however large the corpus.
    """

    source: Source
    tokens: range
    maker: WindowMaker
    keep_tail: bool

    def __len__(self) -> int:
        full, tail = divmod(max(len(self.tokens) - 1, 0), self.maker.stride)
        return full + (tail > 0 and (self.keep_tail or not full))

    def sample(self, index: int, epoch: int) -> Sample:
        start = self.tokens.start + index * self.maker.stride
        window = self.source.corpus.tokens[start : min(start + self.maker.stride + 1, self.tokens.stop)]
        return self.maker.sample(window, self.source.name, (epoch, start))
