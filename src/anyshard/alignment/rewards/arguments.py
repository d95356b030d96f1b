"""What a reward function is called with, which follows from its parameters."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from anyshard.alignment.trajectory import Trajectory
from anyshard.errors import InputError

FIRST = ("prompts", "completions", "records")
_OF_A_SAMPLE: dict[str, Callable[[Trajectory], Any]] = {
    "completion_ids": lambda each: each.tokens,
    "finish_reasons": lambda each: each.ending,
    "transcripts": lambda each: copy.deepcopy(each.transcript),
}
_OF_A_CALL = ("trainer_state", "log_metric", "log_extra")
_FURTHER = (*_OF_A_SAMPLE, *_OF_A_CALL)
_RENAMED_BY_TRL = ("prompt", "completion")


class Signature:
    """Either three lists by position, or TRL's: everything by name, with a list for each key of the records."""

    def __init__(self, name: str, function: Callable[..., Any], keys: Collection[str]) -> None:
        """keys: those that any of the run's records has."""
        try:
            signature = inspect.signature(function)
        except ValueError:
            signature = inspect.signature(lambda *args: None)
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        names, takes_all = [p.name for p in named], any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._by_position = _takes_three_lists(signature, keys)
        if self._by_position:
            taken = list(signature.bind_partial(*FIRST).arguments)
            offered = [each for each in _FURTHER if each not in taken]
        else:
            columns = [key for key in keys if key not in _RENAMED_BY_TRL or key in names]
            taken, offered = [], list(dict.fromkeys([*FIRST, *_FURTHER, *columns]))
        self._names = [each for each in offered if takes_all or each in names]
        self._as_chats = not self._by_position and "records" not in names
        required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if missing := [p.name for p in required if p.name not in taken and not (p in named and p.name in offered)]:
            raise InputError(
                f"{name} has the parameter {missing[0]!r}, which nothing would fill. Take (prompts, completions, "
                f"records), or any of these by name: {', '.join(dict.fromkeys([*FIRST, *_FURTHER, *keys])):.500}."
            )

    def arguments(self, drawn: Sequence[Trajectory], of_call: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return those by position and those by name. The function may change them as it likes."""
        by_position = [self._column(name, drawn) for name in FIRST] if self._by_position else []
        return by_position, {n: of_call[n] if n in _OF_A_CALL else self._column(n, drawn) for n in self._names}

    def _column(self, name: str, drawn: Sequence[Trajectory]) -> list[Any]:
        return [self._value(name, each) for each in drawn]

    def _value(self, name: str, each: Trajectory) -> Any:
        chat = each.prompt.chat if self._as_chats else None
        if name == "prompts":
            return copy.deepcopy(chat) if chat else each.prompt.text
        if name == "completions":
            return copy.deepcopy(each.transcript[len(chat) :]) if chat else each.text
        if name in _OF_A_SAMPLE:
            return _OF_A_SAMPLE[name](each)
        return copy.deepcopy(each.prompt.record if name == "records" else each.prompt.record.get(name))


def _takes_three_lists(signature: inspect.Signature, keys: Collection[str]) -> bool:
    """They may have any names, unless those say that the function wants something else in their places."""
    try:
        taken = list(signature.bind_partial(*FIRST).arguments)
    except TypeError:
        return False
    if any(name in (*FIRST, *_FURTHER) and name != usual for name, usual in zip(taken, FIRST)):
        return False
    parameters = signature.parameters.values()
    if not any(p.kind is p.VAR_KEYWORD for p in parameters) or taken[:2] != list(FIRST[:2]) or "records" in taken:
        return True
    third = signature.parameters[taken[2]]
    # In TRL's form the third is a key of the records, or one that they may lack and that has a default.
    return third.kind is not third.POSITIONAL_OR_KEYWORD or (third.name not in keys and third.default is third.empty)
