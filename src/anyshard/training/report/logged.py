"""What callbacks log, on its way to rank 0."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from anyshard.comm.group import Group
from anyshard.errors import InputError

Report = Callable[[dict[str, Any]], None]
_RESERVED = ("event", "iteration", "loss", "valid_loss", "test_loss", "step_seconds")
"""Readers of the metrics file tell the kinds of record by these."""


class Logged:
    def __init__(self, ranks: Group) -> None:
        self._ranks = ranks
        self._collected: list[dict[str, Any]] | None = None

    def add(self, values: Mapping[str, Any], report: Report) -> None:
        """Rank 0 reports at once, so that an error which follows loses nothing."""
        record = _as_json(values)
        if self._ranks.rank == 0:
            report(record)
        if self._collected is not None:
            self._collected.append(record)

    @contextlib.contextmanager
    def from_all_ranks(self, report: Report) -> Iterator[None]:
        """Afterwards, report the keys that only other ranks have logged. All ranks enter it together."""
        # A callback that validates or saves is called again meanwhile.
        outer, self._collected = self._collected, []
        try:
            yield
        finally:
            own, self._collected = self._collected, outer
        seen = {key for record in own for key in record}
        for records in self._ranks.gather_json(own, to=0)[1:]:
            for record in records:
                if new := {key: value for key, value in record.items() if key not in seen}:
                    report(new)
            seen.update(key for record in records for key in record)


def _as_json(values: object) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise InputError(f'Trainer.log was given a {type(values).__name__}; give a dict, such as {{"accuracy": 0.9}}.')
    if taken := [key for key in values if key in _RESERVED]:
        raise InputError(f"Trainer.log was given the key {taken[0]!r}, which the run's own records have; rename it.")
    try:
        return dict(json.loads(json.dumps(dict(values), default=lambda value: value.tolist())))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Trainer.log takes numbers, text, tensors, and lists or dicts of them ({error}).") from None
