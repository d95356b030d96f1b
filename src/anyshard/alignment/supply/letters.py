"""What the two sides of a job with --rollout-ranks tell each other.

The trainer's side sends requests, {"ask", "number", "arguments"}, and gets one reply to each, {"number", "wishes"} with
"result" or "error". When one of its public calls ends it sends {"ended"}, with "result" and "state" or "error".
Every letter also has "groups", for `Sides.catch_up`.
"""

import traceback

from anyshard import errors
from anyshard.training.supervision import RoundOver

WISHES = ("signal", "request", "launcher")
"""The reasons to stop that may reach a rank that only draws."""
_OTHER_KINDS = (RoundOver, KeyboardInterrupt, RuntimeError)
"""A launcher treats each of these in its own way."""


def write_error(error: BaseException, rank: int) -> list[str]:
    if isinstance(error, errors.AnyshardError):
        return [type(error).__name__, str(error)]
    kind = next((kind for kind in _OTHER_KINDS if isinstance(error, kind)), errors.TrainingError)
    return [kind.__name__, f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"]


def read_error(written: list[str]) -> BaseException:
    name, message = written
    others: dict[str, type[BaseException]] = {kind.__name__: kind for kind in _OTHER_KINDS}
    return others.get(name, getattr(errors, name, errors.AnyshardError))(message)
