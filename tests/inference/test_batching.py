from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from anyshard.inference.batching import DecodeBatch, Decoding

JOBS = st.lists(
    st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=9), st.integers(1, 5)), min_size=1, max_size=12
)


@given(JOBS, st.integers(1, 5), st.integers(1, 8))
def test_each_slot_holds_its_rows_tokens_and_no_slot_idles_while_rows_wait(jobs, slots, prompt_tokens):
    rows = [Decoding(index, 0, list(prompt), len(prompt) + new) for index, (prompt, new) in enumerate(sorted(jobs))]
    waiting, cache = deque(rows), [[None] * 14 for _ in range(slots)]
    decode_batch = DecodeBatch(waiting, slots, prompt_tokens)
    while step := decode_batch.next_step():
        for source, target, length in step.moves:
            cache[target][:length] = cache[source][:length]
        for slot, span in enumerate(step.spans):
            cache[slot][span.start : span.stop] = step.rows[slot].tokens[span.start : span.stop]
        for source, target, length in step.shares:
            cache[target][:length] = cache[source][:length]
        for slot, span in enumerate(step.spans):
            assert cache[slot][: span.stop] == step.rows[slot].tokens[: span.stop]
        extra = sum(len(span) - 1 for span in step.spans)
        assert extra <= prompt_tokens and (len(step.rows) == slots or not waiting or extra == prompt_tokens)
        for slot in step.drawing:
            step.rows[slot].add(step.rows[slot].index % 3, 0.0, ())
    assert [len(row.log_probs) for row in rows] == [new for _, new in sorted(jobs)]


REPEATED = st.lists(st.tuples(st.sampled_from([[0], [0, 1], [0, 1, 1], [0, 1, 0], [0, 1, 1, 0]]), st.integers(1, 5)))


@given(JOBS | REPEATED, st.integers(1, 4), st.integers(1, 8))
def test_each_slots_state_has_read_just_its_rows_tokens(jobs, slots, prompt_tokens):
    rows = [Decoding(index, 0, list(prompt), len(prompt) + new) for index, (prompt, new) in enumerate(sorted(jobs))]
    decode_batch, read = DecodeBatch(deque(rows), slots, prompt_tokens, recurrent=True), [None] * (slots + (slots > 1))
    while step := decode_batch.next_step():
        for source, target, _ in step.moves:
            read[target] = read[source]
        for slot, span in enumerate(step.spans):
            read[slot] = [*((read[slot] or ()) if span.start else ()), *step.rows[slot].tokens[span.start : span[-1]]]
        for source, target, _ in step.states:
            read[target] = read[source]
        for slot, span in enumerate(step.spans):
            assert read[slot] == step.rows[slot].tokens[: span[-1]]
            read[slot] = step.rows[slot].tokens[: span.stop]
        for slot in step.drawing:
            step.rows[slot].add(step.rows[slot].index % 2, 0.0, ())
    assert all(row.finished for row in rows)
