"""Pipeline schedules. Each is a plain list of actions per rank, for any number of micro-batches."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

ActionKind = Literal["F", "B", "W", "R"]


class Action(NamedTuple):
    """F forward, B backward, W the weight gradients that B left out, R the forward pass again."""

    kind: ActionKind
    stage: int
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.micro_batch}"


def build_schedule(name: str, pp: int, virtual: int, micro_batches: int) -> list[list[Action]]:
    """Return the actions of every pipeline rank. Rank r runs the stages r, r + pp, ...; "forward" only evaluates."""
    if name == "varuna":
        return _varuna(pp, micro_batches)
    return [actions_of_rank(name, pp, virtual, micro_batches, rank) for rank in range(pp)]


def actions_of_rank(name: str, pp: int, virtual: int, micro_batches: int, rank: int) -> list[Action]:
    if name == "varuna":
        return _varuna(pp, micro_batches)[rank]
    # Interleaving works on rounds of pp micro-batches. Dropping actions from a sound schedule leaves it sound,
    # so the last round is planned full and its surplus dropped.
    planned, stages = -(-micro_batches // pp) * pp, range(rank, pp * virtual, pp)
    forwards, backwards = _in_rounds("F", stages, planned), _in_rounds("B", stages[::-1], planned)
    ahead = pp - 1 - rank if virtual == 1 else 2 * (pp - 1 - rank) + (virtual - 1) * pp
    if name == "forward":
        actions = forwards
    else:
        actions = _alternate(forwards, backwards, len(forwards) if name == "gpipe" else ahead)
    if planned > micro_batches:
        actions = [action for action in actions if action.micro_batch < micro_batches]
    if name != "zero-bubble":
        return actions
    late = [action for action in _in_rounds("W", stages[::-1], planned) if action.micro_batch < micro_batches]
    return list(_with_late_weight_gradients(actions, late, lag=rank))


@functools.lru_cache(maxsize=2048)
def _numbered(kind: ActionKind, stage: int, bits: int) -> list[Action]:
    """The planner builds thousands of schedules, which so share their actions."""
    return [Action(kind, stage, micro_batch) for micro_batch in range(1 << bits)]


def _in_rounds(kind: ActionKind, stages: range, micro_batches: int) -> list[Action]:
    size, rows = abs(stages.step), [_numbered(kind, stage, micro_batches.bit_length()) for stage in stages]
    parts = (row[first : first + size] for first in range(0, micro_batches, size) for row in rows)
    return list(itertools.chain.from_iterable(parts))


def _alternate(forwards: list[Action], backwards: list[Action], ahead: int) -> list[Action]:
    steady = list(itertools.chain.from_iterable(zip(forwards[ahead:], backwards)))
    return forwards[:ahead] + steady + backwards[len(steady) // 2 :]


def _with_late_weight_gradients(actions: list[Action], late: list[Action], lag: int) -> Iterator[Action]:
    """Later ranks hurry their input gradients back and do the rest while the pipeline drains (ZB-H1)."""
    due = -lag
    for action in actions:
        yield action
        if action.kind == "B":
            if due >= 0:
                yield late[due]
            due += 1
    yield from late[max(due, 0) :]


def _varuna(pp: int, micro_batches: int) -> list[list[Action]]:
    """Play the schedule in ticks: F and R take one, B two, and a stage prefers B to R to F."""
    ready: list[dict[ActionKind, deque[int]]] = [{"B": deque(), "R": deque(), "F": deque()} for _ in range(pp)]
    ready[0]["F"].extend(range(micro_batches))
    actions: list[list[Action]] = [[] for _ in range(pp)]
    busy = [False] * pp
    while any(queue for stage in ready for queue in stage.values()):
        readied: list[tuple[int, ActionKind, int]] = []
        for stage in range(pp):
            kind = next((kind for kind, queue in ready[stage].items() if queue), None)
            if busy[stage] or kind is None:
                busy[stage] = False
                continue
            micro_batch = ready[stage][kind].popleft()
            actions[stage].append(Action(kind, stage, micro_batch))
            busy[stage] = kind == "B"
            if kind == "F" and stage < pp - 1:
                readied.append((stage + 1, "F", micro_batch))
            elif kind != "B":
                readied.append((stage, "B", micro_batch))
            elif stage > 0:
                readied.append((stage - 1, "R", micro_batch))
        for stage, kind, micro_batch in readied:
            ready[stage][kind].append(micro_batch)
    return actions


def sends_in_flight(pp: int, virtual: int) -> int:
    """How many sends, of those that no returning gradient confirms, a rank may have outstanding before it waits."""
    return pp * virtual + 1
