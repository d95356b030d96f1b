"""BERT's samples: runs of sentences with whole words masked, and two halves that may be swapped."""

import numpy as np

from anyshard.data.files.indexed import check_ids
from anyshard.data.sample import Sample
from anyshard.data.samples.labelled import bert_frame, framed
from anyshard.data.samples.rows import Recipe, unshifted_row
from anyshard.data.text.sources import Source
from anyshard.data.text.vocabularies import NullVocabulary
from anyshard.errors import InputError

_RUN_LENGTHS = np.array([1, 2, 3])
_RUN_CHANCES = (1 / _RUN_LENGTHS) / (1 / _RUN_LENGTHS).sum()


class Masker:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._frame = recipe, bert_frame(recipe)
        tokenizer = recipe.require_tokenizer("masked-lm")
        vocabulary = tokenizer.vocabulary
        stand_in = tokenizer.eos_id if isinstance(vocabulary, NullVocabulary) else vocabulary.id_of("[MASK]")
        mask = stand_in if tokenizer.id_for("mask") is None else tokenizer.id_for("mask")
        if mask is None:
            raise InputError("masked-lm needs a mask token and the tokenizer has none; give --add-tokens '[MASK]'.")
        self._mask, self._vocabulary = mask, vocabulary
        self._size = min(len(vocabulary), recipe.vocab_size or len(vocabulary))
        self.paired = not recipe.config.bert_no_binary_head
        self.room = recipe.length - len(self._frame.start + self._frame.end) - self.paired * len(self._frame.middle)
        if self.room < 2:
            raise InputError(f"--seq-length {recipe.length} leaves no room beside the special tokens; raise it.")

    def sample(self, text: np.ndarray, sentence_ends: np.ndarray, random: np.random.RandomState, name: str) -> Sample:
        first, second, fields = text, None, {}
        if self.paired:
            cut = random.choice(sentence_ends) if len(sentence_ends) else random.randint(1, len(text))
            swapped = random.random_sample() < 0.5
            first, second = (text[cut:], text[:cut]) if swapped else (text[:cut], text[cut:])
            fields = {"sentence_label": int(swapped)}
        labels, types = framed(self._frame, first, second)
        check_ids(np.append(labels, self._mask), self.recipe.vocab_size, name)
        own = framed(self._frame, np.full(len(first), -1), None if second is None else np.full(len(second), -1))[0] < 0
        chosen = self._choose(labels, own, random)
        fate = random.random_sample(len(labels))
        replaced = np.where(
            fate < 0.8, self._mask, np.where(fate < 0.9, labels, random.randint(0, self._size, len(labels)))
        )
        return Sample((unshifted_row(self.recipe, np.where(chosen, replaced, labels), labels, chosen, types),), fields)

    def _choose(self, tokens: np.ndarray, own: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """Pick runs of one to three whole words, up to --mask-prob of the tokens."""
        places = np.flatnonzero(own)
        inside = [(self._vocabulary.token_of(int(token)) or "").startswith("##") for token in tokens[places]]
        words = [*np.flatnonzero(~np.array(inside) | (np.diff(places, prepend=-2) > 1)), len(places)]
        budget = min(len(places), max(1, round(len(tokens) * self.recipe.config.mask_prob)))
        chosen = np.zeros(len(tokens), bool)
        count = len(words) - 1
        for word, run in zip(random.permutation(count), random.choice(_RUN_LENGTHS, count, p=_RUN_CHANCES)):
            while run and words[min(word + run, count)] - words[word] > budget:
                run -= 1
            picked = places[words[word] : words[min(word + run, count)]]
            if not chosen[picked].any():
                chosen[picked], budget = True, budget - len(picked)
            if not budget:
                break
        if not chosen.any():
            chosen[random.choice(places)] = True
        return chosen


class MaskedSamples:
    """Each sample stays within a document, and ends with a sentence unless one sentence fills it."""

    def __init__(self, source: Source, tokens: range, masker: Masker) -> None:
        self._source, self._masker, recipe = source, masker, masker.recipe
        key = [source.fingerprint, tokens.start, tokens.stop, masker.room, recipe.seed, recipe.config.short_seq_prob]
        self._index = recipe.cache.arrays("masked", key, len(tokens) // 16, lambda: self._build(tokens))

    def _build(self, tokens: range) -> dict[str, np.ndarray]:
        corpus, recipe, room = self._source.corpus, self._masker.recipe, self._masker.room
        edges = np.append(corpus.offsets // corpus.offset_unit, len(corpus.tokens))
        bounds = np.unique(edges[corpus.boundaries].clip(tokens.start, tokens.stop))
        edges = np.unique(edges.clip(tokens.start, tokens.stop))
        starts, stops, random = bounds[:-1], bounds[1:], recipe.random(tokens.start)
        found = [np.zeros((0, 2), np.int64)]
        while len(starts):  # One more sample from every unfinished document.
            short = random.random_sample(len(starts)) < recipe.config.short_seq_prob
            limits = np.minimum(starts + np.where(short, random.randint(2, room + 1, len(starts)), room), stops)
            ends = edges[np.searchsorted(edges, limits, "right") - 1]
            ends = np.where(ends > starts + 1, ends, limits)
            found.append(np.stack([starts, ends], 1))
            starts, stops = ends[ends < stops], stops[ends < stops]
        spans = np.concatenate(found)
        spans = spans[spans[:, 1] - spans[:, 0] > 1]
        return {"spans": spans[np.argsort(spans[:, 0])], "edges": edges}

    def __len__(self) -> int:
        return len(self._index["spans"])

    def sample(self, index: int, epoch: int) -> Sample:
        (start, stop), edges = self._index["spans"][index], self._index["edges"]
        inner = edges[np.searchsorted(edges, start, "right") : np.searchsorted(edges, stop)] - start
        random = self._masker.recipe.random(epoch, int(start))
        return self._masker.sample(self._source.corpus.tokens[start:stop], inner, random, self._source.name)
