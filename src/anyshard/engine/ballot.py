"""Yes-or-no questions that all ranks must answer alike between two steps, such as whether to stop."""

from collections.abc import Callable, Mapping, Sequence

import torch

from anyshard.comm.group import Group


class Ballot:
    """The votes travel in the all-reduce that ends a step anyway. A vote of their own would idle every device."""

    def __init__(self, host: Group, questions: Mapping[str, Callable[[], object]]) -> None:
        self._host, self._questions = host, questions
        self._carried: set[str] | None = None

    def cast(self) -> list[bool]:
        """Return this rank's votes, to be summed over all ranks and given to `count`. A lone rank sends none."""
        return [bool(ask()) for ask in self._questions.values()] if self._host.size > 1 else []

    def count(self, sums: Sequence[float]) -> None:
        self._carried = {name for name, votes in zip(self._questions, sums) if votes}

    def expire(self) -> None:
        """Have the next question voted on anew."""
        self._carried = None

    def carried(self, question: str) -> bool:
        """Whether any rank said yes. All ranks ask together, since an expired ballot is held again."""
        if self._host.size == 1:
            return bool(self._questions[question]())
        if self._carried is None:
            self.count(self._host.all_reduce(torch.tensor(self.cast(), dtype=torch.int64)).tolist())
        return question in (self._carried or ())
