"""Checking what an environment's `step` returns."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from anyshard.alignment.rewards.values import FINITE, NonsenseError, as_reward


def read_answer(answer: Any) -> tuple[list[dict[str, Any]], float, bool]:
    """Return copies of the messages, the reward, and whether the rollout is done."""
    if not isinstance(answer, tuple | list) or len(answer) != 3:
        raise NonsenseError(f"returned {answer!r:.100}, not (messages, reward, done)")
    messages, given, done = answer
    if not isinstance(messages, list | tuple):
        example = '[{"role": "user", "content": "..."}]'
        raise NonsenseError(f"returned {messages!r:.100} as its messages, not a list such as {example}")
    if (reward := as_reward(given)) is None:
        raise NonsenseError(f"returned {given!r:.100} as its reward; a reward is {FINITE}")
    if not (isinstance(done, int | np.bool_ | np.integer) and done in (0, 1)):
        raise NonsenseError(f"returned {done!r:.100} as `done`, not True or False")
    return [_read_message(message) for message in messages], reward, bool(done)


def _read_message(message: Any) -> dict[str, Any]:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str) and message["role"]):
        raise NonsenseError(f'returned the message {message!r:.100}, not a dict with a "role" and a "content"')
    content = message.get("content")
    try:
        if isinstance(content, list) and content and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        elif isinstance(content, dict | list) and message["role"] == "tool":
            content = json.dumps(content, ensure_ascii=False)
        text = json.dumps({**message, "content": content}, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise NonsenseError(f"returned the message {message!r:.100}, which is not JSON ({error})") from None
    if not isinstance(content, str):
        raise NonsenseError(f"returned a message whose content is {content!r:.100}, not text")
    # A program's output may hold half of a character, which no tokenizer takes.
    return dict(json.loads(text.encode(errors="replace")))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
