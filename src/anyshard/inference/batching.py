"""Which tokens each pass takes. Plain bookkeeping, which all ranks of a replica repeat alike."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from anyshard.inference.blocks import BlockPool, blocks_for
from anyshard.inference.capacity import Capacity
from anyshard.inference.rows import Row
from anyshard.inference.snapshots import Snapshot, Snapshots
from anyshard.kernels.paging import BLOCK

_NEVER = 2**62


@dataclass
class Step:
    """One pass, in which `rows[i]` feeds its tokens at the positions `spans[i]`. Its recurrent states have place i."""

    rows: list[Row]
    moves: list[tuple[int, int]]
    """(from, to): the states that close the gaps which rows have left, before the pass."""
    room: int
    """The tokens of prompts that it could still take."""
    spans: list[range] = field(default_factory=list)
    copies: dict[int, int] = field(default_factory=dict)
    """{to: from}, in slots of the cache, after the pass has written: what new rows share of their first own block."""
    restores: list[tuple[int, Snapshot]] = field(default_factory=list)
    """The places that start from a snapshot. Only those that feed one token take one that this pass saves."""
    saves: list[tuple[int, Snapshot]] = field(default_factory=list)
    """The places whose states are saved, just before their last token."""
    drawing: list[int] = field(default_factory=list)
    """The places whose prompts are complete."""
    repeats: int = 1
    """A plain pass may run this many times, each on the tokens that the one before has drawn."""

    @property
    def is_plain(self) -> bool:
        """Whether each row just feeds one token, to a cache that is ready, and draws the next."""
        if self.copies or self.restores or self.saves or len(self.drawing) < len(self.rows):
            return False
        return all(len(span) == 1 and span.start for span in self.spans)

    def table(self) -> np.ndarray:
        """-> [rows, most blocks], int32: each row's blocks, and then zeros."""
        table = np.zeros((len(self.rows), max(len(row.blocks) for row in self.rows)), np.int32)
        for own, row in zip(table, self.rows):
            own[: len(row.blocks)] = row.blocks
        return table


class Scheduler:
    """Rows wait in line, and join a batch when it and the cache have room. A pipeline has a batch for each rank.

    When the cache runs out, a batch's newest rows go back to the head of the line, and are computed again later.
    Every stage must run the passes in the order in which they were made here.
    """

    def __init__(
        self,
        batches: int,
        prompt_tokens: int,
        first_blocks: int,
        keeps: bool,
        recurrent: bool,
        longest_short: int | None,
    ) -> None:
        """prompt_tokens: the most in one pass. keeps: whether later requests may go on from finished ones."""
        self._prompt_tokens, self._first_blocks, self._keeps = prompt_tokens, first_blocks, keeps
        self._recurrent, self._longest_short = recurrent, longest_short or _NEVER
        self._waiting: deque[Row] = deque()
        self._batches: list[list[Row | None]] = [[] for _ in range(batches)]
        self._capacity = Capacity(1, 0, 1)
        self.pool, self.snapshots = BlockPool(first_blocks, keeps), Snapshots()
        self.unfinished = 0
        self.longest = 0
        """The most tokens that any row so far could reach."""

    def add(self, row: Row) -> None:
        self._waiting.append(row)
        self.unfinished += 1
        self.longest = max(self.longest, row.final_length)

    def remove(self, row: Row) -> None:
        """Take out a row that is finished or cancelled. No pass of its batch may be under way."""
        self.unfinished -= 1
        if row.blocks:
            self._leave(row)
        else:
            self._waiting.remove(row)

    def fit(self, capacity: Capacity) -> None:
        self._capacity = capacity

    def forget(self) -> None:
        """Start again with an empty cache."""
        for row in sorted(self._running(), key=lambda row: -row.ticket):
            self._preempt(row)
        self._batches = [[] for _ in self._batches]
        self.pool, self.snapshots = BlockPool(self._first_blocks, self._keeps), Snapshots()

    def next_step(self, batch: int, most_repeats: int = 1) -> Step | None:
        # One row always runs, and may need a block more to copy from.
        self.pool.limit = max(self._capacity.blocks, blocks_for(self.longest) + 1)
        self.snapshots.limit = self._capacity.snapshots
        crowded = self._make_room(self._batches[batch])
        moves = _close_gaps(self._batches[batch])
        step = Step([row for row in self._batches[batch] if row], moves, self._prompt_tokens)
        for row in step.rows:
            self._feed(row, step)
        most_rows, sources = min(self._capacity.rows, -(-self.unfinished // len(self._batches))), list[int]()
        while self._waiting and step.room and len(step.rows) < most_rows and not crowded:
            if not self._admit(self._waiting[0], step, sources):
                break
            self._batches[batch].append(self._waiting.popleft())
            self._feed(step.rows[-1], step)
        self.pool.release(sources)
        if not step.rows:
            return None
        if most_repeats > 1 and step.is_plain:
            self._repeat(step, most_repeats)
        return step

    def _running(self) -> list[Row]:
        return [row for batch in self._batches for row in batch if row]

    def _make_room(self, batch: list[Row | None]) -> bool:
        """Give each row a place for its newest token. Returns whether that took the blocks of others."""
        crowded = False
        for row in filter(None, batch):
            if not row.long and len(row.tokens) > self._longest_short:
                # Its keys and values were those of a short sequence.
                self._preempt(row)
            while row.blocks and len(row.blocks) * BLOCK < len(row.tokens):
                if self.pool.available:
                    row.blocks.append(self.pool.take())
                else:
                    self._preempt(max(filter(None, batch), key=lambda row: row.ticket))
                    crowded = True
        return crowded

    def _preempt(self, row: Row) -> None:
        self._leave(row)
        self._waiting.appendleft(row)

    def _leave(self, row: Row) -> None:
        batch = next(batch for batch in self._batches if row in batch)
        batch[batch.index(row)] = None
        self.pool.publish(row.blocks, row.tokens, row.cached, row.long)
        self.pool.release(row.blocks)
        row.blocks, row.cached = [], 0

    def _admit(self, row: Row, step: Step, sources: list[int]) -> bool:
        """Give it blocks for all its tokens, and a place in the step, unless it has to wait.

        sources: gains the block that it copies from, which is held until the step is complete.
        """
        row.long, running = len(row.tokens) > self._longest_short, self._running()
        path, length, snapshot = self._shared_start(row, step)
        ahead = row.tokens[: length + BLOCK]
        if any(other.cached < len(other.tokens) - 1 and other.tokens[: len(ahead)] == ahead for other in running):
            # Another batch is partway through the same prompt.
            return False
        whole, rest = divmod(length, BLOCK)
        self.pool.hold(path)
        own = blocks_for(len(row.tokens)) - whole
        # With a block to spare for each running row, the next few passes preempt none.
        if own + len(running) > self.pool.available:
            self.pool.release(path)
            return False
        row.blocks, row.cached = path[:whole] + [self.pool.take() for _ in range(own)], length
        sources += path[whole:]
        for offset in range(rest):
            source = path[whole] * BLOCK + offset
            step.copies[row.blocks[whole] * BLOCK + offset] = step.copies.get(source, source)
        if snapshot:
            step.restores.append((len(step.rows), snapshot))
        step.rows.append(row)
        return True

    def _shared_start(self, row: Row, step: Step) -> tuple[list[int], int, Snapshot | None]:
        """Return the blocks that have a start of the row's tokens, its length, and the recurrent states after it."""
        # The last token is always fed, since the draw needs its output.
        path, length = self.pool.match(row.tokens[:-1], row.long)
        if not self._recurrent:
            return path, length, None
        too_late = [snapshot for _, snapshot in step.saves if snapshot.length != len(row.tokens) - 1]
        snapshot = self.snapshots.longest(row.tokens[:length], row.long, too_late)
        length = snapshot.length if snapshot else 0
        return path[: blocks_for(length)], length, snapshot

    def _feed(self, row: Row, step: Step) -> None:
        place, extra = len(step.spans), min(len(row.tokens) - row.cached - 1, step.room)
        step.spans.append(range(row.cached, row.cached + extra + 1))
        row.cached, step.room = row.cached + extra + 1, step.room - extra
        if row.cached == len(row.tokens):
            step.drawing.append(place)
        if extra or not row.log_probs:
            self.pool.publish(row.blocks, row.tokens, row.cached, row.long)
        if self._recurrent and not row.log_probs and row.cached == len(row.tokens) > 1:
            self._save(row, place, step)

    def _save(self, row: Row, place: int, step: Step) -> None:
        """Keep the states of a prompt for its other samples, and for the next turn."""
        read = row.tokens[:-1]
        wanted = self._keeps or (self._waiting and self._waiting[0].tokens[:-1] == read)
        if wanted and (snapshot := self.snapshots.add(read, row.long)):
            step.saves.append((place, snapshot))

    def _repeat(self, step: Step, most: int) -> None:
        for row in step.rows:
            limit = row.final_length if row.long else min(row.final_length, self._longest_short + 1)
            most = min(most, limit - len(row.tokens))
        missing = [max(blocks_for(len(row.tokens) + most - 1) - len(row.blocks), 0) for row in step.rows]
        if sum(missing) <= self.pool.available:
            step.repeats = most
            for row, count in zip(step.rows, missing):
                row.blocks += [self.pool.take() for _ in range(count)]


def _close_gaps(batch: list[Row | None]) -> list[tuple[int, int]]:
    """Move the last rows into the empty places, and return those moves."""
    count = len(batch) - batch.count(None)
    gaps = [place for place in range(count) if batch[place] is None]
    moves = list(zip((place for place in range(count, len(batch)) if batch[place]), gaps))
    for source, target in moves:
        batch[target] = batch[source]
    del batch[count:]
    return moves
