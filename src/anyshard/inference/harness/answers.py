"""The harness's three kinds of request, from texts to ids and back, as its `transformers` back end answers them."""

import collections
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from anyshard.config.architecture import Architecture
from anyshard.data.text.chat.template import Conversation, Message
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.data.text.vocabularies import UnreadableTextError
from anyshard.errors import InputError
from anyshard.inference.requests import Completion, Request, Sampling, Score, context_length
from anyshard.inference.text import encode_pair, encode_text, start_id

Ids = list[int]
_NEW_TOKENS = 256
_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_UNDERSTOOD = {*_LIMITS, "until", "do_sample", "temperature", "top_k", "top_p"}
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "num_return_sequences": 1}
_OPEN_END = "\ue000end of the message\ue000"


class Answering(Protocol):
    """A `Generator`, or what stands for one."""

    def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[Score]: ...
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]: ...


def usable_length(architecture: Architecture, wanted: int | None) -> int:
    if wanted and (most := context_length(architecture)) and wanted > most:
        raise InputError(f"--lm-eval-max-length {wanted} is more than the model's context of {most}; lower it.")
    return wanted or architecture.max_positions


class Answers:
    def __init__(self, model: Answering, tokenizer: Tokenizer, max_length: int) -> None:
        self._model, self.tokenizer, self.max_length = model, tokenizer, max_length
        self.cut_prompts = 0
        """How many have lost their start so far, to fit `max_length`."""

    def loglikelihood(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether greedy decoding would write it."""
        fitted = []
        for pair in pairs:
            context, continuation = encode_pair(self.tokenizer, *pair)
            if len(continuation) > self.max_length:
                raise InputError(
                    f"a continuation has {len(continuation)} tokens, but only {self.max_length} fit the context: "
                    f"{pair[1]!r:.80}"
                )
            fitted.append((self._last(context, self.max_length + 1 - len(continuation)), continuation))
        return [(sum(score.log_probs), all(score.greedy)) for score in self._model.score(fitted)]

    def loglikelihood_rolling(self, texts: Sequence[str]) -> list[float]:
        """Return each text's log-probability. Every token is predicted once, in windows of `max_length`."""
        start = start_id(self.tokenizer)
        by_text = [list(rolling_windows([start, *encode_text(self.tokenizer, t)], self.max_length)) for t in texts]
        scores = iter(self._model.score([window for windows in by_text for window in windows]))
        return [sum(sum(next(scores).log_probs) for _ in windows) for windows in by_text]

    def generate_until(self, asked: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
        """asked: each prompt with its task's `generation_kwargs`. Returns the texts before their first stop string."""
        groups: dict[Sampling, list[int]] = {}
        for index, (_, settings) in enumerate(asked):
            groups.setdefault(sampling_of(settings, self.tokenizer, self.max_length), []).append(index)
        texts, repeats = [""] * len(asked), collections.Counter[str]()
        special = self.tokenizer.vocabulary.special_ids()
        for sampling, indices in groups.items():
            requests = []
            for prompt in (asked[index][0] for index in indices):
                ids = encode_text(self.tokenizer, prompt) or [start_id(self.tokenizer)]
                repeats[prompt] += 1
                seed = int.from_bytes(hashlib.blake2b(repr((ids, repeats[prompt])).encode(), digest_size=7).digest())
                requests.append(Request(self._last(ids, self.max_length - sampling.max_new_tokens), seed))
            for index, completion in zip(indices, self._model.generate(requests, sampling)):
                text = self.tokenizer.decode([token for token in completion.tokens if token not in special], True)
                for stop in sampling.stop_strings:
                    text = text.partition(stop)[0]
                texts[index] = text
        return texts

    def _last(self, ids: Ids, count: int) -> Ids:
        self.cut_prompts += len(ids) > count
        return ids[-count:]


def rolling_windows(ids: Ids, length: int) -> Iterator[tuple[Ids, Ids]]:
    """Yield (context, continuation) for all ids but the first. The last window reaches back to be full."""
    for first in range(1, len(ids), length):
        stop = min(first + length, len(ids))
        yield ids[max(0, stop - length - 1) : first], ids[first:stop]


def sampling_of(settings: Mapping[str, Any], tokenizer: Tokenizer, max_length: int) -> Sampling:
    """Read a task's `generation_kwargs`."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name, value in given.items():
        if name not in _UNDERSTOOD and _WITHOUT_EFFECT.get(name) != value:
            raise InputError(f"generation_kwargs has {name}={value!r}, which anyshard's sampler lacks; drop it.")
    limit = int(next((given[name] for name in _LIMITS if name in given), _NEW_TOKENS))
    if limit >= max_length:
        raise InputError(f"max_gen_toks is {limit}, which leaves no prompt in a context of {max_length}; lower it.")
    until = given.get("until", ())
    temperature = float(given.get("temperature", 0))
    return Sampling(
        limit,
        temperature if given.get("do_sample", True) else 0.0,
        int(given.get("top_k", 0)),
        float(given.get("top_p", 1)),
        tuple(tokenizer.stop_ids),
        stop_strings=tuple(text for text in ([until] if isinstance(until, str) else until) if text),
    )


def chat_text(tokenizer: Tokenizer, messages: Sequence[Message], reply: bool) -> str:
    """Return a chat up to where the assistant's reply begins, or else up to the end of its last message's text."""
    if reply:
        return _rendered(tokenizer, messages, True)
    # The space shows whether the template trims a message.
    marked = {**messages[-1], "content": f"{messages[-1]['content']}{_OPEN_END} "}
    before, found, after = _rendered(tokenizer, [*messages[:-1], marked], False).rpartition(_OPEN_END)
    if not found:
        raise InputError("the chat template drops the last message, which the task wants continued.")
    return before if after.startswith(" ") else before.rstrip()


def _rendered(tokenizer: Tokenizer, messages: Sequence[Message], reply: bool) -> str:
    try:
        return tokenizer.chat.render(Conversation(messages), prompt=reply)
    except UnreadableTextError as error:
        raise InputError(f"the chat template refuses a task's prompt: {error}.") from None
