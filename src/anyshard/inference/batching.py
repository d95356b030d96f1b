"""Which tokens each pass takes. Plain bookkeeping, which all ranks of a replica repeat alike."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Decoding:
    """A request on its way."""

    index: int
    seed: int
    tokens: list[int]
    """The prompt, then what has been drawn."""
    final_length: int
    log_probs: list[float] = field(default_factory=list)
    cached: int = 0
    """Leading tokens whose keys and values are in the cache, or will be after the pass under way."""
    finished: bool = False
    long: bool = False
    """Whether it has passed `Architecture.longest_short_sequence`."""

    def add(self, token: int, log_prob: float, stop_ids: Collection[int]) -> None:
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self.finished = token in stop_ids or len(self.tokens) >= self.final_length or not math.isfinite(log_prob)


class Copy(NamedTuple):
    """The first `length` positions of one slot of the cache go to another."""

    source: int
    target: int
    length: int


@dataclass(frozen=True)
class DecodeStep:
    """One pass. Slot i of the cache belongs to `rows[i]`, which feeds its tokens at the positions `spans[i]`."""

    rows: Sequence[Decoding]
    spans: Sequence[range]
    moves: Sequence[Copy]
    """Close the gaps that finished rows left, before the pass writes anything."""
    shares: Sequence[Copy]
    """Give new rows the start of another's prompt, in this order, after the pass has written."""
    drawing: Sequence[int]
    """The slots whose prompts are complete."""
    states: Sequence[Copy] = ()
    """As `shares`, for recurrent states. They are copied just before each slot's last token."""


class DecodeBatch:
    """A batch whose finished rows give way to waiting ones. A pipeline keeps one batch in each of its stages."""

    def __init__(
        self,
        waiting: deque[Decoding],
        slots: int,
        prompt_tokens: int,
        longest_short: int | None = None,
        recurrent: bool = False,
    ) -> None:
        """waiting: sorted by prompt, so that neighbours share the most. prompt_tokens: the most in one pass.

        recurrent: the model has states, which cannot be taken back to an earlier token. Then only whole prompts are
        shared, and a spare slot after the others holds one for the rows that still wait.
        """
        self._recurrent = recurrent
        self._spare: list[int] = []
        """The tokens whose state is in that slot."""
        self._waiting, self._slots, self._prompt_tokens = waiting, slots, prompt_tokens
        self._longest_short = longest_short or math.inf
        self._rows: list[Decoding] = []
        self._admitted: list[Decoding] = []

    def next_step(self) -> DecodeStep | None:
        moves, shares, states = self._drop_finished(), list[Copy](), list[Copy]()
        rows, room = self._rows, self._prompt_tokens
        spans: list[range] = []
        while len(spans) < len(rows) or (self._waiting and len(rows) < self._slots and room):
            if len(spans) == len(rows):
                self._admit(self._waiting.popleft(), spans, shares, states)
            row = rows[len(spans)]
            if not row.long and len(row.tokens) > self._longest_short:
                # Its keys and values were those of a short sequence.
                row.long, row.cached = True, 0
            extra = min(len(row.tokens) - row.cached - 1, room)
            spans.append(range(row.cached, row.cached + extra + 1))
            row.cached, room = spans[-1].stop, room - extra
        drawing = [slot for slot, row in enumerate(rows) if row.cached == len(row.tokens)]
        if not rows:
            return None
        return DecodeStep(tuple(rows), spans, moves, shares, drawing, states + self._keep_prompt(spans))

    def _drop_finished(self) -> list[Copy]:
        rows, moves = self._rows, []
        self._admitted = [row for row in self._admitted if not row.finished]
        gaps = [slot for slot, row in enumerate(rows[: len(self._admitted)]) if row.finished]
        beyond = [slot for slot in range(len(self._admitted), len(rows)) if not rows[slot].finished]
        for gap, slot in zip(gaps, beyond):
            rows[gap] = rows[slot]
            moves.append(Copy(slot, gap, rows[slot].cached))
        del rows[len(self._admitted) :]
        return moves

    def _admit(self, row: Decoding, spans: Sequence[range], shares: list[Copy], states: list[Copy]) -> None:
        """Give it the next slot, and add the copies that it starts from."""
        row.long = len(row.tokens) > self._longest_short
        if self._admitted and self._admitted[-1].long == row.long:
            neighbour = self._admitted[-1]
            source, target = self._rows.index(neighbour), len(self._rows)
            # The prompt's last token is always fed, since the first draw needs its output.
            most = min(len(row.tokens) - 1, neighbour.cached)
            row.cached = next((at for at in range(most) if row.tokens[at] != neighbour.tokens[at]), most)
            if self._recurrent and row.cached:
                holder = self._holder(row.tokens[:-1], source, spans) if row.cached == len(row.tokens) - 1 else None
                if holder is None:
                    row.cached = 0
                else:
                    states.append(Copy(holder, target, row.cached))
            if row.cached:
                shares.append(Copy(source, target, row.cached))
        self._rows.append(row)
        self._admitted.append(row)

    def _holder(self, tokens: list[int], slot: int, spans: Sequence[range]) -> int | None:
        """Return the slot, this one or the spare, whose state is that of `tokens` when states are copied."""
        if self._rows[slot].tokens[: spans[slot][-1]] == tokens:
            return slot
        return self._slots if self._spare == tokens else None

    def _keep_prompt(self, spans: Sequence[range]) -> list[Copy]:
        if not (self._recurrent and self._waiting and self._slots > 1):
            return []
        slot, wanted = self._rows.index(self._admitted[-1]), self._waiting[0].tokens[:-1]
        if not wanted or len(self._rows[slot].tokens) != len(wanted) + 1 or self._holder(wanted, slot, spans) != slot:
            return []
        self._spare = wanted
        return [Copy(slot, self._slots, len(wanted))]
