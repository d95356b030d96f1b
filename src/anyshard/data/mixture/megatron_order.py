"""The exact sample orders of Megatron-Core and its forks."""

import dataclasses
import itertools
import math
import threading
from collections.abc import Sequence

import numpy as np

from anyshard.data.files.cache import digest
from anyshard.data.mixture.paths import Share
from anyshard.data.sample import Sample
from anyshard.data.samples.documents import WindowMaker
from anyshard.data.samples.examples import ExampleMaker, ExampleRows
from anyshard.data.samples.rows import Recipe
from anyshard.data.text.sources import Source
from anyshard.errors import InputError

FORKS = ("epfllm", "bigscience", "varuna")
_SEPARATE_BELOW = {"bigscience": 0.95, "varuna": 0.0}
_STRIDE = 256
_CHUNK = 1024


def share_of(share: Share, count: int, fork: bool) -> range:
    """Return the ids that a share owns. The forks round each part alone, then shift all to fit."""
    bounds = [round(cut * count) for cut in share.cuts]
    if fork and share.shares:
        sums = list(itertools.accumulate(round(part * count) for part in share.shares))
        bounds = [0, *(max(bound - (sums[-1] - count), 0) for bound in sums)]
    return range(bounds[share.part], bounds[share.part + 1])


def generator(seed: int) -> np.random.RandomState:
    if not 0 <= seed < 1 << 32:
        raise InputError(f"--seed is {seed}; Megatron's order needs one below 2**32.")
    return np.random.RandomState(seed)


def blend_sizes(weights: Sequence[float], wanted: int, surplus: float, fork: bool) -> list[int]:
    """Return the samples to build from each corpus of a blend."""
    fractions = np.array(weights, np.float64) / np.sum(weights)
    if fork:
        return [math.ceil(wanted * fraction * 1.005) for fraction in fractions]
    return [math.ceil(math.ceil(wanted * fraction) * (1 + surplus)) for fraction in fractions]


class ShuffledWindows:
    """Windows over a range of sequences, which are shuffled for as many epochs as `wanted` samples take."""

    def __init__(
        self, source: Source, span: range, wanted: int | None, maker: WindowMaker, recipe: Recipe, dialect: str | None
    ) -> None:
        self._source, self._maker = source, maker
        corpus, stride = source.corpus, maker.stride
        total = corpus.start(span.stop) - corpus.start(span.start)
        epochs = max(1, -(-((wanted or 0) * stride + 1) // total))
        self._size, early = (epochs * total - 1) // stride, ((epochs - 1) * total - 1) // stride
        threshold = int(_SEPARATE_BELOW.get(dialect or "", 0.8) * ((total - 1) // stride))
        separate = epochs > 1 and (wanted or 0) - early < threshold

        def compute() -> dict[str, np.ndarray]:
            random = generator(recipe.seed)
            sequences = np.tile(np.arange(span.start, span.stop, dtype=np.min_scalar_type(span.stop)), epochs)
            windows = np.arange(self._size, dtype=np.min_scalar_type(self._size))
            for array, cut in ((sequences, len(sequences) - len(span)), (windows, early)):
                for part in np.split(array, [cut]) if separate else [array]:
                    random.shuffle(part)
            sums = [np.zeros(1, np.int64)]
            for start in range(0, len(sequences), _STRIDE << 12):
                lengths = corpus.lengths[sequences[start : start + (_STRIDE << 12)]].astype(np.int64)
                sums.append(np.add.reduceat(lengths, np.arange(0, len(lengths), _STRIDE)))
            return {"sequences": sequences, "windows": windows, "marks": np.concatenate(sums).cumsum()}

        key = [source.fingerprint, span.start, span.stop, stride, recipe.seed, epochs, separate]
        self._index = recipe.cache.arrays("order", key, len(span) * epochs + self._size, compute)

    def __len__(self) -> int:
        return self._size

    def sample(self, index: int, epoch: int) -> Sample:
        corpus, sequences, marks = self._source.corpus, self._index["sequences"], self._index["marks"]
        start = int(self._index["windows"][index]) * self._maker.stride
        block = int(np.searchsorted(marks, start, "right")) - 1
        ends = marks[block] + corpus.lengths[sequences[block * _STRIDE :][:_STRIDE]].cumsum(dtype=np.int64)
        within = int(np.searchsorted(ends, start, "right"))
        skip, missing, pieces = start - int(ends[within - 1] if within else marks[block]), self._maker.stride + 1, []
        for sequence in sequences[block * _STRIDE + within :]:
            pieces.append(corpus.sequence(int(sequence))[skip : skip + missing])
            skip, missing = 0, missing - len(pieces[-1])
            if not missing:
                break
        return self._maker.sample(np.concatenate(pieces), self._source.name, (epoch, start))


def greedy_rows(source: Source, span: range, wanted: int | None, maker: ExampleMaker) -> ExampleRows:
    """Megatron-DeepSpeed's packing: shuffled examples fill a row until one does not fit."""
    lengths, recipe = source.lengths(span), maker.recipe

    def compute() -> dict[str, np.ndarray]:
        random = generator(recipe.seed)
        members: list[np.ndarray] = []
        starts: list[np.ndarray] = []
        room = count = rows = 0
        while not members or (wanted and rows <= wanted + 1):
            order = np.arange(len(lengths))
            random.shuffle(order)
            opened = []
            for length in lengths[order].tolist():
                if length > room:
                    room = 0
                if 0 < length <= maker.capacity:
                    if not room:
                        opened.append(count)
                        room = maker.capacity
                    room, count = 0 if recipe.config.no_packing else room - length, count + 1
            members.append(order[(lengths[order] > 0) & (lengths[order] <= maker.capacity)] + span.start)
            starts.append(np.array(opened, np.int64))
            rows += len(opened)
        return {"members": np.concatenate(members), "starts": np.concatenate([*starts, [count]])}

    key = [digest(lengths.tobytes()), span.start, maker.capacity, recipe.seed, wanted, recipe.config.no_packing]
    return ExampleRows(source, maker, **recipe.cache.arrays("greedy", key, len(span) + (wanted or 0), compute))


def instruction_rows(source: Source, share: Share, wanted: Sequence[int | None], maker: ExampleMaker) -> ExampleRows:
    """epfLLM's order. One generator serves the sets in turn, so `wanted` has an entry for each up to this one."""
    random, count = generator(maker.recipe.seed), source.count()
    ids = random.permutation(count) if share.shares else np.arange(count)
    for part in range(share.part + 1):
        span = share_of(dataclasses.replace(share, part=part), count, fork=True)
        size = wanted[part - share.part - 1]
        passes = 0 if not span else 1 if size is None else -(-size // len(span))
        members = np.concatenate([ids[:0], *(random.permutation(ids[span.start : span.stop]) for _ in range(passes))])
    return ExampleRows(source, maker, members[:size], np.arange(len(members[:size]) + 1))


class GreedyMixture:
    """Megatron's blend: each sample goes to the corpus that lags most behind its weight.

    The rule is sequential, but it forgets: runs begun from nearby counts soon agree. So many chunks run at once from
    guessed counts, and a chunk runs again if it did not begin where the one before it ended.
    """

    def __init__(self, weights: Sequence[float], renormalize: bool, known: Sequence[int] | None = None) -> None:
        """known: each corpus's count at some sample, from which the rule goes on without a replay."""
        self._from_zero = GreedyMixture(weights, renormalize) if known else None
        self._base = sum(known or ())
        self._weights = np.array(weights, np.float64) / np.sum(weights)
        if renormalize:
            self._weights = self._weights / np.sum(self._weights)
        self._marks = np.array([known or [0] * len(weights)], np.float64)
        """[chunks + 1, corpora]: the counts at the start of each chunk."""
        self._recent: tuple[int, np.ndarray] = (-1, self._marks)
        self._lock = threading.Lock()

    def _run(self, chunks: np.ndarray, counts: np.ndarray, picks: np.ndarray | None = None) -> np.ndarray:
        rows, counts = np.arange(len(chunks)), counts.copy()
        for step in range(_CHUNK):
            best = (np.maximum(self._base + chunks * _CHUNK + step, 1)[:, None] * self._weights - counts).argmax(1)
            counts[rows, best] += 1
            if picks is not None:
                picks[:, step] = best
        return counts

    def _extend(self, chunk: int) -> None:
        while len(self._marks) <= chunk:
            first = len(self._marks) - 1
            chunks = np.arange(first, min(chunk + 16, first + max(64, (1 << 16) // len(self._weights))))
            firsts = self._base + chunks * _CHUNK
            ideal = firsts[:, None] * self._weights
            begun = np.floor(ideal)
            begun += np.argsort(np.argsort(begun - ideal, 1), 1) < (firsts - begun.sum(1))[:, None]
            begun[0] = self._marks[-1]
            ended = self._run(chunks, begun)
            while len(wrong := np.flatnonzero((begun[1:] != ended[:-1]).any(1)) + 1):
                begun[wrong] = ended[wrong - 1]
                ended[wrong] = self._run(chunks[wrong], begun[wrong])
            self._marks = np.concatenate([self._marks, ended])

    def _chunk(self, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the counts at a chunk's start, and its picks."""
        with self._lock:
            self._extend(chunk)
            first, picks = self._recent
            if not (first >= 0 and first <= chunk < first + len(picks)):
                chunks = np.arange(chunk, min(chunk + 16, len(self._marks)))
                first, picks = self._recent = chunk, np.zeros((len(chunks), _CHUNK), np.int64)
                self._run(chunks, self._marks[chunks], picks)
            return self._marks[chunk], picks[chunk - first]

    def locate(self, number: int) -> tuple[int, int]:
        if self._from_zero and number < self._base:
            return self._from_zero.locate(number)
        number -= self._base
        counts, picks = self._chunk(number // _CHUNK)
        corpus = int(picks[number % _CHUNK])
        return corpus, int(counts[corpus] + (picks[: number % _CHUNK] == corpus).sum())

    def counts(self, number: int) -> list[int]:
        if self._from_zero and number < self._base:
            return self._from_zero.counts(number)
        number -= self._base
        counts, picks = self._chunk(number // _CHUNK)
        return [int(count) for count in counts + np.bincount(picks[: number % _CHUNK], minlength=len(counts))]
