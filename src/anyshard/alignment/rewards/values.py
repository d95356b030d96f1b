"""Reading what a reward function returns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_LARGEST_REWARD = 1e15
FINITE = f"a finite number within ±{_LARGEST_REWARD:g}"
_TOTALS = ("reward", "score")
_DEEPEST = 20


class NonsenseError(Exception):
    """Users' code has returned something of the wrong form. The message goes on from that code's name."""


class Score(NamedTuple):
    """What one source gives one sample. It travels to the other ranks as JSON."""

    reward: float | None
    """None: the source has no opinion of it."""
    parts: dict[str, float]
    notes: dict[str, Any]
    """Values that are no numbers, for the log."""


def as_reward(value: Any) -> float | None:
    """Return None for anything but a number that can be trained on."""
    try:
        number = None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if number is not None and abs(number) <= _LARGEST_REWARD else None


def as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(_plain(value), default=str))
    except (TypeError, ValueError, RecursionError):
        return str(value)


def read_scores(result: Any, completions: Sequence[str]) -> list[Score]:
    """`result` has a number, None or a dict of parts for each completion, or is one dict of such lists."""
    return [_score(value, text) for value, text in zip(_by_sample(result, len(completions)), completions)]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _by_sample(result: Any, count: int, key: str = "", depth: int = 0) -> Sequence[Any]:
    values, under = _plain(result), f" under {key!r}" if key else ""
    if isinstance(values, Mapping) and values and depth < _DEEPEST:
        columns = {name: _by_sample(column, count, str(name), depth + 1) for name, column in values.items()}
        return [dict(zip(columns, row)) for row in zip(*columns.values())]
    if not isinstance(values, list | tuple):
        raise NonsenseError(f"returned {values!r:.80}{under}, not a list with a number for each completion")
    if len(values) != count:
        raise NonsenseError(f"returned {len(values)} rewards{under} for {count} completions")
    return values


def _score(value: Any, completion: str) -> Score:
    def number(given: Any, key: str = "") -> float:
        if (found := as_reward(given)) is None:
            under = f" under {key!r}" if key else ""
            raise NonsenseError(
                f"returned {given!r:.80}{under} for the completion {completion!r:.200}; a reward is {FINITE}, or None"
            )
        return found

    if not isinstance(value, Mapping):
        return Score(None if value is None else number(value), {}, {})
    total = next((key for key in _TOTALS if key in value), None)
    leaves = {key: leaf for key, leaf in _leaves(value) if leaf is not None and key != total}
    if total is None:
        parts = {key: number(leaf, key) for key, leaf in leaves.items()}
        return Score(sum(parts.values()) if parts else None, parts, {})
    parts = {key: found for key, leaf in leaves.items() if (found := as_reward(leaf)) is not None}
    notes = {key: as_json(leaf) for key, leaf in leaves.items() if key not in parts}
    return Score(None if value[total] is None else number(value[total], total), parts, notes)


def _leaves(parts: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in parts.items():
        if isinstance(value, Mapping) and prefix.count("/") < _DEEPEST:
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
