"""What a generator is asked, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from anyshard.config.architecture import Architecture
from anyshard.errors import InputError
from anyshard.layout.grid import Layout
from anyshard.model.sublayer import sublayers_of


@dataclass(frozen=True)
class Request:
    tokens: Sequence[int]
    """The prompt."""
    seed: int = 0
    """With the model's probabilities, all that decides the draws. Give each sample of a prompt its own."""
    max_new_tokens: int | None = None
    """In place of the limit that `Sampling` sets for all requests."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 1.0
    """0 takes the most likely token."""
    top_k: int = 0
    """Draw from only this many tokens; 0 means all."""
    top_p: float = 1.0
    """Of those, draw from only the most likely ones that make up this share of the probability."""
    stop_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = field(default=(), kw_only=True)
    """A completion ends with the token that completes one of these in its text. The prompt is not searched."""
    record_routing: bool = field(default=False, kw_only=True)
    """Fill in `Completion.routing`."""

    def __post_init__(self) -> None:
        if isinstance(self.stop_strings, str) or not all(isinstance(text, str) and text for text in self.stop_strings):
            raise InputError(f"the stop strings are {self.stop_strings!r:.100}; give a list of nonempty texts.")
        if self.max_new_tokens < 1:
            raise InputError(f"--max-new-tokens is {self.max_new_tokens}; set it to 1 or more.")
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature is {self.temperature}; set it above 0, or to 0 for the likeliest tokens.")
        if (self.top_k or 0) < 0:
            raise InputError(f"--top-k is {self.top_k}; set it to 1 or more, or to 0 to draw from all tokens.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p is {self.top_p}; set it above 0 and at most to 1.")


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """The new tokens, with the stop token if one came."""
    log_probs: list[float]
    """Of each token, under the softmax over the whole vocabulary at the temperature (1 if greedy).

    Top-k and top-p do not enter, so these are the numbers that a trainer computes for the same tokens.
    """
    finished_by: Literal["stop", "length"]
    """length: it reached the limit on new tokens, or the end of the model's context."""
    routing: np.ndarray | None = field(default=None, kw_only=True, compare=False, repr=False)
    """If asked of a mixture of experts, [prompt + new tokens - 1, layers with experts, k], int16: the chosen ones."""


@dataclass(frozen=True)
class Score:
    log_probs: list[float]
    """Of each of the continuation's tokens, given all before it."""
    greedy: list[bool]
    """Whether each is the likeliest token at its place."""


def check_generates(architecture: Architecture) -> None:
    if not architecture.causal:
        raise InputError("this model is an encoder, which cannot generate; use a decoder.")
    if not architecture.lm_head:
        raise InputError("this model has no language-model head, so it cannot generate; use the policy's checkpoint.")
    for layer in range(architecture.num_layers):
        for kind in sublayers_of(architecture, layer):
            if kind.cache_per_position(architecture, layer, Layout()) is None:
                raise InputError(f"this model cannot generate, since its {kind.__name__} layers have no cache.")


def final_lengths(architecture: Architecture, requests: Sequence[Request], sampling: Sampling) -> list[int]:
    return [final_length(architecture, request, sampling, number) for number, request in enumerate(requests, 1)]


def final_length(architecture: Architecture, request: Request, sampling: Sampling, number: int) -> int:
    """Check the request of that number, and return the most tokens that it may reach, its prompt included."""
    context, prompt = context_length(architecture), request.tokens
    new = sampling.max_new_tokens if request.max_new_tokens is None else request.max_new_tokens
    if not len(prompt):
        raise InputError(f"prompt {number} has no tokens; give it at least one, such as the start token.")
    if context and len(prompt) >= context:
        raise InputError(
            f"prompt {number} has {len(prompt)} tokens, which leaves no room in the model's context of "
            f"{context}; shorten it."
        )
    _check_ids(architecture, prompt, f"prompt {number}")
    if new < 1:
        raise InputError(f"prompt {number} asks for {new} new tokens; ask for 1 or more.")
    return int(min(len(prompt) + new, context or len(prompt) + new))


def context_length(architecture: Architecture) -> int | None:
    return None if architecture.positions == "alibi" else architecture.max_positions


def check_scorable(architecture: Architecture, context: Sequence[int], continuation: Sequence[int], name: str) -> None:
    if not len(context):
        raise InputError(f"{name} has no context; give it at least one token, such as the start token.")
    _check_ids(architecture, [*context, *continuation], name)
    # The last token is only predicted, so it needs no position.
    if (most := context_length(architecture)) and (length := len(context) + len(continuation)) > most + 1:
        raise InputError(f"{name} has {length} tokens, but the model's context of {most} fits {most + 1}; shorten it.")


def _check_ids(architecture: Architecture, ids: Sequence[int], name: str) -> None:
    if min(ids) < 0 or max(ids) >= architecture.vocab_size:
        raise InputError(
            f"{name} has the id {min(ids) if min(ids) < 0 else max(ids)}, but the model's ids "
            f"run from 0 to {architecture.vocab_size - 1}; use the model's own tokenizer."
        )
