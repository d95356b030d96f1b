"""The scheduler and its blocks, against a cache in which each slot holds all the tokens up to its position."""

import random
from collections import Counter

import pytest

from anyshard import Sampling
from anyshard.inference.batching import Scheduler
from anyshard.inference.blocks import BlockPool, blocks_for
from anyshard.inference.capacity import Capacity
from anyshard.inference.rows import Row
from anyshard.inference.stops import Stops
from anyshard.kernels.paging import BLOCK

STOP = 9
STOPS = Stops(Sampling(stop_ids=[STOP]), None)


def slot(row, position):
    return row.blocks[position // BLOCK] * BLOCK + position % BLOCK


class Replica:
    """Runs steps as the stages would, and checks all that they read."""

    def __init__(self, chance):
        self.batches, self.recurrent = chance.randint(1, 3), chance.random() < 0.4
        self.short, self.prompt_tokens = chance.choice([None, None, 30]), chance.choice([1, 7, 40, 500])
        self.capacity = Capacity(chance.randint(1, 6), chance.choice([0, 7, 9, 12, 100]), chance.randint(1, 3))
        keeps = chance.random() < 0.5
        self.scheduler = Scheduler(self.batches, self.prompt_tokens, 1, keeps, self.recurrent, self.short)
        self.scheduler.fit(self.capacity)
        self.chance, self.rows, self.finished, self.seen = chance, [], [], Counter()
        self.forget()

    def forget(self):
        self.scheduler.forget()
        self.cache, self.states = {}, [{} for _ in range(self.batches)]

    def submit(self, tokens, new):
        self.rows.append(Row(self.seen["submitted"], 0, list(tokens), len(tokens) + new))
        self.seen["submitted"] += 1
        self.scheduler.add(self.rows[-1])

    def advance(self, rounds):
        steps = [None] * self.batches
        for _ in range(rounds):
            for batch in range(self.batches):
                self.land(steps[batch])
                holding = [row for row in self.rows if row.blocks]
                steps[batch] = self.scheduler.next_step(batch, self.chance.choice([1, 5]))
                self.seen["preempted"] += sum(not row.blocks for row in holding)
                if steps[batch]:
                    self.run(steps[batch], self.states[batch])
                self.check_books()
        for step in steps:
            self.land(step)

    def run(self, step, states):
        assert len(step.rows) <= self.capacity.rows
        assert sum(len(span) - 1 for span in step.spans) <= self.prompt_tokens
        for row, span in zip(step.rows, step.spans):
            assert row.long == (len(row.tokens) > (self.short or 999))
            for position in span:
                assert self.scheduler.pool._blocks[row.blocks[position // BLOCK]].holders
                self.cache[slot(row, position)] = row.long, *row.tokens[: position + 1]
        self.cache |= {target: self.cache[source] for target, source in step.copies.items()}
        for row, span in zip(step.rows, step.spans):
            for position in range(span.stop):
                assert self.cache[slot(row, position)] == (row.long, *row.tokens[: position + 1])
        self.seen.update(copies=len(step.copies), repeats=step.repeats - 1, restores=len(step.restores))
        if self.recurrent:
            self.recur(step, states)

    def recur(self, step, states):
        states |= {target: states[source] for source, target in step.moves}
        states |= {place: snapshot.layers[0] for place, snapshot in step.restores if snapshot.layers}
        for place, (row, span) in enumerate(zip(step.rows, step.spans)):
            if len(span) > 1 or not span.start:
                states[place] = (states[place] if span.start else []) + row.tokens[span.start : span[-1]]
        late = [(place, snapshot) for place, snapshot in step.restores if not snapshot.layers]
        for place, snapshot in step.saves:
            snapshot.layers[0] = states[place]
        states |= {place: snapshot.layers[0] for place, snapshot in late}
        for place, (row, span) in enumerate(zip(step.rows, step.spans)):
            assert states[place] == row.tokens[: span[-1]]
            states[place] = row.tokens[: span.stop]

    def land(self, step):
        for place in step.drawing if step else ():
            row = step.rows[place]
            for repeat in range(step.repeats):
                if repeat:
                    assert row.long or len(row.tokens) <= (self.short or 999)
                    written = (row.long, *row.tokens) if not row.finished else "after the stop"
                    self.cache[slot(row, step.spans[place].start + repeat)] = written
                    batch = next(n for n, rows in enumerate(self.scheduler._batches) if row in rows)
                    self.states[batch][place] = list(row.tokens)
                if not row.finished:
                    row.add(self.chance.choices([0, 1, STOP], [60, 9, 1])[0], 0.0, STOPS)
            if row.finished:
                self.remove(row)
                self.finished.append(row)

    def remove(self, row):
        self.scheduler.remove(row)
        self.rows.remove(row)

    def check_books(self):
        pool, held = self.scheduler.pool, Counter(block for row in self.rows for block in row.blocks)
        assert {number: block.holders for number, block in pool._blocks.items() if block.holders} == held
        assert sorted([*held, *pool._free, *pool._idle]) == list(range(1, pool.size + 1))
        assert pool.size <= max(self.capacity.blocks, blocks_for(self.scheduler.longest) + 1)
        assert not any(pool._blocks[number].children for number in pool._free if number in pool._blocks)
        assert len(self.scheduler.snapshots) <= self.capacity.snapshots


def play(seed):
    chance = random.Random(seed)
    replica, stems = Replica(chance), [[chance.randrange(2) for _ in range(50)] for _ in range(2)]
    for _ in range(5):
        start = chance.choice(stems)[: chance.choice([0, 1, 15, 16, 17, 33, 50])]
        if replica.finished and chance.random() < 0.5:
            start = chance.choice(replica.finished).tokens[:60]
        prompt = start + [chance.randrange(2) for _ in range(chance.randint(not start, 3))]
        for _ in range(chance.randint(1, 4)):
            replica.submit(prompt, chance.randint(1, 40))
        replica.advance(chance.randint(0, 9))
        if replica.rows and chance.random() < 0.2:
            replica.remove(chance.choice(replica.rows))
        if chance.random() < 0.1:
            replica.forget()
    for _ in range(400):
        replica.advance(8 * bool(replica.rows))
    assert not replica.rows and not replica.scheduler.unfinished
    assert all(row.stopped or len(row.tokens) == row.final_length for row in replica.finished)
    return replica.seen


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.slow)], ids=len)
def test_every_row_reads_just_its_own_tokens_and_finishes_and_no_block_is_lost(seeds):
    seen = sum(map(play, seeds), Counter())
    assert min(seen[event] for event in ("preempted", "copies", "repeats", "restores")) > 20


@pytest.mark.parametrize("seed", range(5))
def test_a_match_is_the_longest_start_that_any_published_row_has(seed):
    chance, pool, published = random.Random(seed), BlockPool(1, keeps=True), []
    pool.limit = 999
    for _ in range(40):
        tokens = chance.choices([0, 1], [30, 1], k=chance.randint(1, 70))
        common = [next((n for n, (a, b) in enumerate(zip([*t, -1], [*tokens, -2])) if a != b)) for t in published]
        path, length = pool.match(tokens, False)
        assert (length, len(path)) == (max(common, default=0), blocks_for(length))
        assert pool.match(tokens, True) == ([], 0)
        blocks = [pool.take() for _ in range(blocks_for(len(tokens)))]
        pool.publish(blocks, tokens, len(tokens), False)
        pool.release(blocks)
        published.append(tokens)


@pytest.mark.parametrize("batches", [1, 2])
def test_samples_of_a_prompt_that_comes_in_parts_hold_the_same_blocks(batches):
    scheduler, rows = Scheduler(batches, 20, 1, False, False, None), [Row(n, 0, [*range(70)], 99) for n in range(6)]
    scheduler.fit(Capacity(8, 100, 1))
    for row in rows:
        scheduler.add(row)
    for number in range(10):
        step = scheduler.next_step(number % batches)
        for place in step.drawing if step else ():
            step.rows[place].add(1, 0.0, STOPS)
    assert len({tuple(row.blocks[:4]) for row in rows}) == 1 and len({row.blocks[4] for row in rows}) == 6
