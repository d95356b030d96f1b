"""The gated delta rule in chunks. `eager/delta.py` gives the maths, under the same names.

Only the two scans walk along a sequence, each with a band of a state's columns in registers. All other kernels take
one chunk of one head. None uses atomics, so runs repeat exactly.

`qkv` is [tokens, queries + keys + values]. What only the kernels read is [chunks, heads, ...], padded with zeros to
whole chunks and to KEYS and VALUES channels: `sums` of the log decays, `inverses`, `updates` and `states`.
The numbers of heads are no constants, so that the start-up check tries the very code that every layout runs.
"""

import triton
import triton.language as tl

from anyshard.kernels import sequences
from anyshard.kernels.triton.tiles import dot, inlined, rounded, steps, store

_CHUNK = tl.constexpr(sequences.CHUNK)
_DOUBLINGS = tl.constexpr(sequences.CHUNK.bit_length() - 1)
_HEADS = ["heads", "group"]


@inlined
def _tokens(chunks, chunk):
    """Return a chunk's tokens, and which are in its sequence: both [chunk, 1]."""
    token = tl.load(chunks + 2 * chunk) + tl.arange(0, _CHUNK)[:, None]
    return token.to(tl.int64), token < tl.load(chunks + 2 * chunk + 1)


@inlined
def _columns(head, heads, group, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """Return where a value head's query, key and value start in a row of `qkv`, and the row's width."""
    query, keys = head // group * KEY_DIM, heads // group * KEY_DIM
    return query, keys + query, 2 * keys + head * VALUE_DIM, 2 * keys + heads * VALUE_DIM


@inlined
def _load(rows, real, channel, DIM: tl.constexpr):
    return tl.load(rows + channel, real & (channel < DIM), 0.0)


@inlined
def _tile(base, block, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return pointers into [blocks, ROWS, COLUMNS]. row: [n], column: [1, m]."""
    return base + block * (ROWS * COLUMNS) + (row[:, None] * COLUMNS + column)


@inlined
def _between(sums, block):
    i = tl.arange(0, _CHUNK)
    own = tl.load(sums + block * _CHUNK + i)
    return tl.where(i[:, None] >= i[None, :], tl.exp(tl.minimum(own[:, None] - own[None, :], 0.0)), 0.0)


@inlined
def _decays(sums, block):
    """Return the decays from the chunk's start and to its end, both [chunk, 1], and that of the whole chunk."""
    own = tl.load(sums + block * _CHUNK + tl.arange(0, _CHUNK)[:, None])
    last = tl.load(sums + block * _CHUNK + _CHUNK - 1)
    return tl.exp(own), tl.exp(tl.minimum(last - own, 0.0)), tl.exp(last)


@triton.jit(do_not_specialize=_HEADS)
def delta_inverses(
    qkv, log_decays, writes, chunks, sums, inverses, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, real = _tokens(chunks, chunk)
    _query_at, key_at, _value_at, width = _columns(head, heads, group, KEY_DIM, VALUE_DIM)
    block, place = chunk * heads + head, tl.arange(0, _CHUNK)
    i, j = place[:, None], place[None, :]
    own = tl.cumsum(tl.reshape(tl.load(log_decays + token * heads + head, real, 0.0), [_CHUNK]), 0)
    tl.store(sums + block * _CHUNK + place, own)
    key = _load(qkv + token * width + key_at, real, tl.arange(0, KEYS)[None, :], KEY_DIM)
    system = tl.where(i > j, dot(key, tl.trans(key), None) * tl.load(writes + token * heads + head, real, 0.0), 0.0)
    # No entry is much above 1, so float16's finer steps serve for bfloat16 too.
    NARROW: tl.constexpr = tl.float32 if key.dtype == tl.float32 else tl.float16
    # Two inverted diagonal blocks P and Q, with L below P, make one of twice the size, with -Q L P in L's place.
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -system, 0.0))
    for level in range(1, _DOUBLINGS):
        below, blocks = tl.where((i ^ j) >> level == 1, -system, 0.0).to(NARROW), inverse.to(NARROW)
        inverse = dot(dot(blocks, below, None).to(NARROW), blocks, inverse)
    inverse *= tl.exp(tl.minimum(own[:, None] - own[None, :], 0.0))
    store(_tile(inverses, block, place, j, _CHUNK, _CHUNK), inverse, None)


@triton.jit(do_not_specialize=_HEADS)
def delta_scan(
    qkv, writes, chunks, chunk_bounds, sums, inverses, states, updates, carried_, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    NARROW: tl.constexpr = qkv.dtype.element_ty
    _query_at, key_at, value_at, width = _columns(head, heads, group, KEY_DIM, VALUE_DIM)
    place, k, v = tl.arange(0, _CHUNK), tl.arange(0, KEYS), tl.program_id(2) * BAND + tl.arange(0, BAND)[None, :]
    state = tl.full([KEYS, BAND], 0, tl.float32)
    if carried_ is not None:
        kept = _tile(carried_, sequence * heads + head, k, v, KEY_DIM, VALUE_DIM)
        inside = (k[:, None] < KEY_DIM) & (v < VALUE_DIM)
        state = tl.load(kept, inside, 0.0)
    first = tl.load(chunk_bounds + sequence)
    for step in steps(tl.load(chunk_bounds + sequence + 1) - first):
        chunk = (first + step).to(tl.int64)
        token, real = _tokens(chunks, chunk)
        block, before = chunk * heads + head, rounded(state, NARROW)
        tl.store(_tile(states, block, k, v, KEYS, VALUES), before)
        from_start, to_end, whole = _decays(sums, block)
        key = _load(qkv + token * width + key_at, real, k[None, :], KEY_DIM)
        value = _load(qkv + token * width + value_at, real, v, VALUE_DIM).to(tl.float32)
        errors = tl.load(writes + token * heads + head, real, 0.0) * (value - from_start * dot(key, before, None))
        inverse = tl.load(_tile(inverses, block, place, place[None, :], _CHUNK, _CHUNK))
        update = dot(inverse, rounded(errors, NARROW), None)
        store(_tile(updates, block, place, v, _CHUNK, VALUES), update, None)
        state = dot(tl.trans(key), rounded(update * to_end, NARROW), state * whole)
    if carried_ is not None:
        tl.store(kept, state, inside)


@triton.jit(do_not_specialize=_HEADS)
def delta_outputs(
    qkv, chunks, sums, states, updates, out, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, real = _tokens(chunks, chunk)
    query_at, key_at, _value_at, width = _columns(head, heads, group, KEY_DIM, VALUE_DIM)
    block, place, k = chunk * heads + head, tl.arange(0, _CHUNK), tl.arange(0, KEYS)
    query = _load(qkv + token * width + query_at, real, k[None, :], KEY_DIM)
    key = _load(qkv + token * width + key_at, real, k[None, :], KEY_DIM)
    scores = rounded(dot(query, tl.trans(key), None) * _between(sums, block), key.dtype)
    from_start, _to_end, _whole = _decays(sums, block)
    for band in range(VALUES // BAND):
        v = band * BAND + tl.arange(0, BAND)[None, :]
        read = dot(query, tl.load(_tile(states, block, k, v, KEYS, VALUES)), None) * from_start
        read = dot(scores, tl.load(_tile(updates, block, place, v, _CHUNK, VALUES)), read)
        store(out + (token * heads + head) * VALUE_DIM + v, read, real & (v < VALUE_DIM))


@triton.jit(do_not_specialize=_HEADS)
def delta_update_gradients(
    qkv, chunks, sums, of_out, of_updates, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """The part that comes from the chunk's own outputs, and so need not wait for the scan."""
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token, real = _tokens(chunks, chunk)
    query_at, key_at, _value_at, width = _columns(head, heads, group, KEY_DIM, VALUE_DIM)
    block, k = chunk * heads + head, tl.arange(0, KEYS)[None, :]
    query = _load(qkv + token * width + query_at, real, k, KEY_DIM)
    key = _load(qkv + token * width + key_at, real, k, KEY_DIM)
    turned = rounded(dot(key, tl.trans(query), None) * tl.trans(_between(sums, block)), key.dtype)
    for band in range(VALUES // BAND):
        v = band * BAND + tl.arange(0, BAND)[None, :]
        upstream = _load(of_out + (token * heads + head) * VALUE_DIM, real, v, VALUE_DIM)
        store(_tile(of_updates, block, tl.arange(0, _CHUNK), v, _CHUNK, VALUES), dot(turned, upstream, None), None)


@triton.jit(do_not_specialize=_HEADS)
def delta_scan_backward(
    qkv, writes, chunks, chunk_bounds, sums, inverses, of_out, of_updates, of_errors, of_states, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """`of_states` gets the gradient of the state after each chunk."""
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    NARROW: tl.constexpr = qkv.dtype.element_ty
    query_at, key_at, _value_at, width = _columns(head, heads, group, KEY_DIM, VALUE_DIM)
    place, k, v = tl.arange(0, _CHUNK), tl.arange(0, KEYS), tl.program_id(2) * BAND + tl.arange(0, BAND)[None, :]
    of_state, stop = tl.full([KEYS, BAND], 0, tl.float32), tl.load(chunk_bounds + sequence + 1)
    for step in steps(stop - tl.load(chunk_bounds + sequence)):
        chunk = (stop - 1 - step).to(tl.int64)
        token, real = _tokens(chunks, chunk)
        block, after = chunk * heads + head, rounded(of_state, NARROW)
        tl.store(_tile(of_states, block, k, v, KEYS, VALUES), after)
        from_start, to_end, whole = _decays(sums, block)
        key = _load(qkv + token * width + key_at, real, k[None, :], KEY_DIM)
        of_update = tl.load(_tile(of_updates, block, place, v, _CHUNK, VALUES)).to(tl.float32)
        of_update += dot(key, after, None) * to_end
        inverse = tl.load(_tile(inverses, block, place, place[None, :], _CHUNK, _CHUNK))
        of_error = dot(tl.trans(inverse), rounded(of_update, NARROW), None)
        store(_tile(of_errors, block, place, v, _CHUNK, VALUES), of_error, None)
        of_error *= -from_start * tl.load(writes + token * heads + head, real, 0.0)
        of_state = dot(tl.trans(key), rounded(of_error, NARROW), of_state * whole)
        query = _load(qkv + token * width + query_at, real, k[None, :], KEY_DIM)
        upstream = _load(of_out + (token * heads + head) * VALUE_DIM, real, v, VALUE_DIM).to(tl.float32)
        of_state = dot(tl.trans(query), rounded(upstream * from_start, NARROW), of_state)


@triton.jit(do_not_specialize=_HEADS)
def delta_gradients(
    qkv, writes, chunks, sums, states, updates, of_out, of_errors, of_states,
    of_qkv, of_pairs, of_decays, of_writes, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    BAND: tl.constexpr, KEY_BAND: tl.constexpr,
):  # fmt: skip
    """`of_qkv` gets the values' gradient. of_pairs: [tokens, 2, heads, KEY_DIM], for the queries' and keys'."""
    chunk, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    NARROW: tl.constexpr = qkv.dtype.element_ty
    token, real = _tokens(chunks, chunk)
    query_at, key_at, value_at, width = _columns(head, heads, group, KEY_DIM, VALUE_DIM)
    block, place, own = chunk * heads + head, tl.arange(0, _CHUNK), token * heads + head
    i, j, write = place[:, None], place[None, :], tl.load(writes + own, real, 0.0)
    of_scores, of_system = tl.full([_CHUNK, _CHUNK], 0, tl.float32), tl.full([_CHUNK, _CHUNK], 0, tl.float32)
    of_write = tl.full([_CHUNK, 1], 0, tl.float32)
    for band in range(VALUES // BAND):
        v = band * BAND + tl.arange(0, BAND)[None, :]
        turned = tl.trans(tl.load(_tile(updates, block, place, v, _CHUNK, VALUES)))
        of_error = tl.load(_tile(of_errors, block, place, v, _CHUNK, VALUES))
        of_scores = dot(_load(of_out + own * VALUE_DIM, real, v, VALUE_DIM), turned, of_scores)
        of_system = dot(of_error, turned, of_system)
        value = _load(qkv + token * width + value_at, real, v, VALUE_DIM).to(tl.float32)
        of_write += tl.sum(of_error.to(tl.float32) * value, 1, keep_dims=True)
        store(of_qkv + token * width + value_at + v, of_error.to(tl.float32) * write, real & (v < VALUE_DIM))

    between, channel = _between(sums, block), tl.arange(0, KEYS)[None, :]
    of_scores, of_system = of_scores * between, tl.where(i > j, -of_system * between, 0.0)
    keys = _load(qkv + token * width + key_at, real, channel, KEY_DIM)
    pairs = of_system * dot(keys, tl.trans(keys), None)
    of_write += tl.sum(pairs, 1, keep_dims=True)
    products = dot(_load(qkv + token * width + query_at, real, channel, KEY_DIM), tl.trans(keys), None)
    pairs = tl.where(i > j, pairs * write + of_scores * products, 0.0)
    onward = (tl.sum(pairs, 1) - tl.sum(pairs, 0))[:, None]
    of_scores, of_system = rounded(of_scores, NARROW), rounded(of_system * write, NARROW)

    from_start, to_end, whole = _decays(sums, block)
    earlier, of_whole = tl.full([_CHUNK, 1], 0, tl.float32), tl.full([KEY_BAND], 0, tl.float32)
    for key_band in range(KEYS // KEY_BAND):
        k = key_band * KEY_BAND + tl.arange(0, KEY_BAND)
        by_reading = tl.full([_CHUNK, KEY_BAND], 0, tl.float32)
        by_erasing, by_writing = by_reading, by_reading
        for band in range(VALUES // BAND):
            v = band * BAND + tl.arange(0, BAND)[None, :]
            state = tl.load(_tile(states, block, k, v, KEYS, VALUES))
            of_state = tl.load(_tile(of_states, block, k, v, KEYS, VALUES))
            of_whole += tl.sum(state.to(tl.float32) * of_state.to(tl.float32), 1)
            by_reading = dot(_load(of_out + own * VALUE_DIM, real, v, VALUE_DIM), tl.trans(state), by_reading)
            by_erasing = dot(tl.load(_tile(of_errors, block, place, v, _CHUNK, VALUES)), tl.trans(state), by_erasing)
            by_writing = dot(tl.load(_tile(updates, block, place, v, _CHUNK, VALUES)), tl.trans(of_state), by_writing)
        by_reading, by_erasing, by_writing = by_reading * from_start, by_erasing * from_start, by_writing * to_end
        query = _load(qkv + token * width + query_at, real, k[None, :], KEY_DIM)
        key = _load(qkv + token * width + key_at, real, k[None, :], KEY_DIM)
        erased = tl.sum(by_erasing * key.to(tl.float32), 1, keep_dims=True)
        of_write -= erased
        onward += tl.sum(by_reading * query.to(tl.float32), 1, keep_dims=True) - erased * write
        earlier += tl.sum(by_writing * key.to(tl.float32), 1, keep_dims=True)
        of_key = dot(tl.trans(of_scores), query, by_writing - by_erasing * write)
        of_key = dot(of_system, key, dot(tl.trans(of_system), key, of_key))
        at, inside = of_pairs + (2 * token * heads + head) * KEY_DIM + k[None, :], real & (k[None, :] < KEY_DIM)
        store(at, dot(of_scores, key, by_reading), inside)
        store(at + heads * KEY_DIM, of_key, inside)
    of_decay = tl.sum(tl.where(i >= j, onward, earlier), 0) + whole * tl.sum(of_whole, 0)
    tl.store(of_decays + own, of_decay[:, None], real)
    tl.store(of_writes + own, of_write, real)


@triton.jit(do_not_specialize=_HEADS)
def delta_step(
    qkv, log_decays, writes, carried_, out, heads, group,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """Takes one token of each sequence, and reads and writes its state once."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    query_at, key_at, value_at, width = _columns(head, heads, group, KEY_DIM, VALUE_DIM)
    k, v = tl.arange(0, KEYS), tl.program_id(2) * BAND + tl.arange(0, BAND)[None, :]
    row, own, in_key, in_value = qkv + token * width, token * heads + head, k[:, None] < KEY_DIM, v < VALUE_DIM
    kept = _tile(carried_, own, k, v, KEY_DIM, VALUE_DIM)
    state = tl.load(kept, in_key & in_value, 0.0) * tl.exp(tl.load(log_decays + own))
    key = tl.load(row + key_at + k[:, None], in_key, 0.0).to(tl.float32)
    error = tl.load(row + value_at + v, in_value, 0.0).to(tl.float32) - tl.sum(state * key, 0, keep_dims=True)
    state += key * (error * tl.load(writes + own))
    tl.store(kept, state, in_key & in_value)
    query = tl.load(row + query_at + k[:, None], in_key, 0.0).to(tl.float32)
    store(out + own * VALUE_DIM + v, tl.sum(state * query, 0, keep_dims=True), in_value)
