"""From text to text: what `anyshard generate` does on each rank."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from anyshard.config.generate import GenerateConfig, PromptConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.data.text.tokenizer_files import json_file
from anyshard.data.text.vocabularies import UnreadableTextError
from anyshard.errors import InputError
from anyshard.inference.generator import Generator
from anyshard.inference.loading import open_model
from anyshard.inference.requests import Completion, Request, Sampling, final_lengths
from anyshard.inference.stops import Stops
from anyshard.terminal import printable


def answer_prompts(config: GenerateConfig, prompts: Sequence[str]) -> None:
    flags = config.prompts
    checkpoint, architecture, tokenizer = open_model(config.generator)
    if tokenizer is None:
        raise InputError(f"{checkpoint.path} has no tokenizer; give --tokenizer-model.")
    if flags.chat or flags.system_prompt is not None:
        tokenizer.add_stops(tokenizer.turn_end_ids)
    requests: list[Request] = []
    for index, text in enumerate(prompts):
        try:
            requests.append(Request(_prompt_ids(flags, tokenizer, text), flags.seed + index))
        except UnreadableTextError as error:
            raise InputError(f"prompt {index + 1} cannot be read: {error}.") from None
    sampling = _sampling(flags, tokenizer, checkpoint.assets)
    ends = final_lengths(architecture, requests, sampling)
    with Generator.from_flags(config.generator) as generator:
        if generator.mesh.rank:
            generator.generate(requests, sampling)
        elif flags.json or flags.log_probs:
            for completion in generator.generate(requests, sampling):
                text = tokenizer.decode(completion.tokens, skip_special_tokens=True)
                line = {"text": text, "tokens": completion.tokens}
                details = {"log_probs": completion.log_probs, "finished_by": completion.finished_by}
                print(json.dumps(line | details if flags.log_probs else line))
        else:
            most = [end - len(request.tokens) for request, end in zip(requests, ends)]
            printer = Printer(tokenizer, prompts, most, Stops(sampling, tokenizer))
            printer.finish(generator.generate(requests, sampling, printer.add))


def _prompt_ids(flags: PromptConfig, tokenizer: Tokenizer, text: str) -> list[int]:
    if not flags.chat and flags.system_prompt is None:
        start = tokenizer.id_for("bos")
        return tokenizer.prompt_ids(text) or [tokenizer.eos_id if start is None else start]
    if not tokenizer.has_chat_template:
        raise InputError("the tokenizer has no chat template; give --chat-template, or drop --chat.")
    system = [] if flags.system_prompt is None else [{"role": "system", "content": flags.system_prompt}]
    return tokenizer.prompt_ids([*system, {"role": "user", "content": text}])


def _sampling(flags: PromptConfig, tokenizer: Tokenizer, assets: Mapping[str, bytes]) -> Sampling:
    stop_ids = [] if flags.ignore_eos else list(tokenizer.stop_ids)
    for token in flags.stop_tokens:
        known = tokenizer.vocabulary.id_of(token)
        ids = tokenizer.vocabulary.encode([token])[0] if known is None else [known]
        if len(ids) != 1:
            raise InputError(f"--stop-tokens {token!r} is {len(ids)} tokens; each must be one.")
        stop_ids += ids
    stored = json_file(assets, "generation_config.json")
    if flags.temperature is not None or not stored.get("do_sample"):
        stored = {"temperature": 0.0 if flags.top_k is None and flags.top_p is None else 1.0}
    given = {"temperature": flags.temperature, "top_k": flags.top_k, "top_p": flags.top_p}
    chosen: dict[str, Any] = {name: stored.get(name) if value is None else value for name, value in given.items()}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    return Sampling(flags.max_new_tokens, stop_ids=stop_ids, stop_strings=flags.stop_strings, **chosen)


class Printer:
    """Prints completions in the order of the prompts, the earliest unfinished one as its tokens come."""

    def __init__(self, tokenizer: Tokenizer, prompts: Sequence[str], most: Sequence[int], stops: Stops) -> None:
        """most: each prompt's limit on new tokens."""
        self._tokenizer, self._prompts, self._most, self._stops = tokenizer, prompts, most, stops
        self._tokens: list[list[int]] = [[] for _ in prompts]
        self._current, self._shown, self._headed = 0, 0, len(prompts) == 1

    def add(self, index: int, token: int) -> None:
        self._tokens[index].append(token)
        if index == self._current:
            self._catch_up()

    def finish(self, completions: Sequence[Completion]) -> None:
        self._tokens = [completion.tokens for completion in completions]
        self._catch_up()

    def _catch_up(self) -> None:
        while self._current < len(self._tokens) and (tokens := self._tokens[self._current]):
            if not self._headed:
                _write(("\n" if self._current else "") + f">>> {self._prompts[self._current]}\n")
                self._headed = True
            finished = self._stops.end(tokens, len(tokens)) or len(tokens) == self._most[self._current]
            text = self._tokenizer.decode(tokens, skip_special_tokens=True)
            # A character may be spread over several tokens.
            text = text + "\n" if finished else text.rstrip("\ufffd")
            _write(text[self._shown :])
            self._shown = max(self._shown, len(text))
            if not finished:
                return
            self._current, self._shown, self._headed = self._current + 1, 0, False


def _write(text: str) -> None:
    """No escape sequence that a model writes reaches a terminal."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()
