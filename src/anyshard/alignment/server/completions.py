"""A request and a completion, as vLLM's /v1/completions spells them."""

import math
from collections.abc import Mapping
from typing import Any

from anyshard.alignment.server.client import NEEDED, ServerFailure
from anyshard.inference.requests import Completion, Request, Sampling

PATH = "/v1/completions"


def body_of(request: Request, sampling: Sampling) -> dict[str, Any]:
    return {
        "prompt": list(request.tokens),
        "seed": request.seed,
        "max_tokens": request.max_new_tokens or sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or 0,
        "top_p": sampling.top_p,
        # What a request leaves open, the server takes from its own flags or the model's generation_config.json.
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "ignore_eos": True,
        "stop_token_ids": list(sampling.stop_ids),
        "stop": list(sampling.stop_strings),
        # The text that stop strings are sought in must be the one that anyshard's tokenizer gives.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }


def completion_of(answer: Any, body: Mapping[str, Any], label: str, vocab_size: int) -> Completion:
    """label: the one that the last sync gave the server's weights."""
    try:
        (choice,) = answer["choices"]
        if (reason := choice["finish_reason"]) not in ("stop", "length"):
            raise ServerFailure(f"ended a completion with the reason {reason!r:.60}; let no other job use the server.")
        tokens, log_probs = list(choice["token_ids"]), list(map(float, choice["logprobs"]["token_logprobs"]))
        labels, prompt = {span["version"] for span in choice["weight_versions"]}, choice["prompt_token_ids"]
    except (LookupError, TypeError, ValueError) as error:
        raise ServerFailure(
            f"sent a completion that cannot be read ({type(error).__name__}: {error}); it must be {NEEDED}."
        ) from None
    if not (0 < len(tokens) == len(log_probs) <= body["max_tokens"]) or prompt != body["prompt"]:
        raise ServerFailure(f"sent a completion that does not fit its request; it must be {NEEDED}.")
    if labels != {label}:
        raise ServerFailure(
            f"drew from the weights {sorted(map(str, labels))!r:.100}, not from this run's {label!r}. It has been "
            "restarted, another job uses it, or the address leads to several servers; give the run a server of its own."
        )
    if not all(type(token) is int and 0 <= token < vocab_size for token in tokens):
        raise ServerFailure(f"drew an id outside the policy's {vocab_size}; serve the policy's model.")
    if not all(map(math.isfinite, log_probs)):
        raise ServerFailure("sent a log-probability that is not finite; look at its log and its --dtype.")
    if reason == "length" and len(tokens) < body["max_tokens"]:
        raise ServerFailure(
            f"cut a completion at {len(tokens)} of {body['max_tokens']} tokens; start it without a max_new_tokens."
        )
    return Completion(tokens, log_probs, reason)
