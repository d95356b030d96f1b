"""Flash attention over a micro-batch's tokens laid end to end, for every mask that `AttentionMask` describes.

A program takes a tile of consecutive tokens, which may span several segments. Each of its tokens sees, or is seen by,
one range of the others, so the program walks only the blocks in the union of those ranges. It first takes the blocks
that lie in all of them, which need no mask. Tokens past the end repeat the last one, and are never stored.

The backward pass has one kernel for queries and one for keys and values. They use no atomics, so runs repeat exactly.
Scores are in units of log 2. Queries, keys and values are [tokens, heads, DIM] with a stride between tokens; the
per-token figures `log_sums`, `deltas` and `row_keys` are [heads, tokens]. Under context parallelism the queries start
at `first_query` and the keys at `first_key`; the kernels move their pointers back, and go on counting from token 0.
"""

import triton
import triton.language as tl

from anyshard.kernels.triton.dropout import is_kept, mix
from anyshard.kernels.triton.tiles import dot, inlined, rounded, steps, store

_LOG2_E = tl.constexpr(1.4426950408889634)
_VARYING = ["first_query", "query_stop", "first_key", "key_stop", "tokens", "window", "threshold"]


@inlined
def _from(base, first, stride):
    """Return where token 0 would lie, in memory that starts with token `first`."""
    return base - first.to(tl.int64) * stride


@inlined
def _rows(base, token, stride, DIM: tl.constexpr, CHANNELS: tl.constexpr):
    channel = tl.arange(0, CHANNELS)[None, :]
    pointers = base + token.to(tl.int64)[:, None] * stride + channel
    if DIM == CHANNELS:  # noqa: SIM108
        rows = tl.load(pointers)
    else:
        rows = tl.load(pointers, channel < DIM, 0.0)
    return rows


@inlined
def _store_rows(base, token, values, tokens, STRIDE: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr):
    token, channel = token.to(tl.int64)[:, None], tl.arange(0, CHANNELS)[None, :]
    store(base + token * STRIDE + channel, values, (token < tokens) & (channel < DIM))


@inlined
def _keys_of(i, spans, depths, window, CAUSAL: tl.constexpr):
    """Return the range of keys that each query sees. In a tree, `_scores` hides some of them."""
    low = tl.load(spans + 3 * i)
    if depths is None:
        low = tl.maximum(low, i - window + 1)
    if CAUSAL:  # noqa: SIM108
        high = tl.maximum(i + 1, tl.load(spans + 3 * i + 1))
    else:
        high = tl.load(spans + 3 * i + 2)
    return low, high


@inlined
def _queries_of(j, spans, seen_until, window, CAUSAL: tl.constexpr):
    low = tl.load(spans + 3 * j)
    if CAUSAL:
        low = tl.where(j < tl.load(spans + 3 * j + 1), low, j)
    if seen_until is None:  # noqa: SIM108
        high = tl.minimum(tl.load(spans + 3 * j + 2), j + window)
    else:
        high = tl.load(seen_until + j)
    return low, high


@inlined
def _walk(low, high, depths, BLOCK: tl.constexpr):
    """Return the first token to visit, the first block that needs no mask, and the numbers of such and other blocks."""
    first = tl.min(low)
    clear_from = (tl.max(low) - first + BLOCK - 1) // BLOCK
    clear = tl.maximum((tl.min(high) - first) // BLOCK - clear_from, 0)
    if depths is not None:
        clear *= 0
    return first, clear_from, clear, (tl.max(high) - first + BLOCK - 1) // BLOCK - clear


@inlined
def _block(step, first, clear_from, clear, tokens, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    """Return the tokens of a step's block, as they are and kept below `tokens`."""
    if MASKED:
        places = first + (step + tl.where(step >= clear_from, clear, 0)) * BLOCK + tl.arange(0, BLOCK)
        inside = tl.minimum(places, tokens - 1)
    else:
        places = first + (step + clear_from) * BLOCK + tl.arange(0, BLOCK)
        inside = places
    return places, inside


@inlined
def _scores(a, b, i, j, seen, depths, seen_until, slopes, head, window, DIM: tl.constexpr, MASKED: tl.constexpr):
    """Return the scores of a @ b.T. i and j: the queries' and the keys' tokens, shaped to broadcast over that."""
    scores = dot(a, tl.trans(b), None) * (_LOG2_E / DIM**0.5)
    if depths is None:
        back = i - j
    else:
        back = tl.load(depths + i) - tl.load(depths + j)
        seen = seen & (i < tl.load(seen_until + j)) & (back < window)
    if slopes is not None:
        scores -= tl.load(slopes + head) * _LOG2_E * back.to(tl.float32)
    if MASKED:
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["token_keys", "tokens", "site", "first_head"])
def dropout_keys(token_keys, spans, row_keys, column_keys, tokens, site, first_head, BLOCK: tl.constexpr):
    token, head = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    keys = mix(tl.load(token_keys + token, token < tokens, 0) ^ mix(first_head + head + site))
    tl.store(row_keys + head.to(tl.int64) * tokens + token, keys, token < tokens)
    if head == 0:
        place = token - tl.load(spans + 3 * token, token < tokens, 0)
        tl.store(column_keys + token, mix(place + 1), token < tokens)


@triton.jit(do_not_specialize=_VARYING)
def attention_forward(
    out, log_sums, query, key, value, query_stride, key_stride, value_stride,
    spans, depths, seen_until, slopes, row_keys, column_keys,
    first_query, query_stop, first_key, key_stop, tokens, window, threshold, factor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
    CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Late queries see the most keys, so they start first.
    own = first_query + (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE + tl.arange(0, TILE)
    head = tl.program_id(1)
    query, out = _from(query, first_query, query_stride), _from(out, first_query, HEADS * DIM)
    key, value = _from(key, first_key, key_stride), _from(value, first_key, value_stride)
    i, of_head = tl.minimum(own, query_stop - 1), head.to(tl.int64) * tokens
    low, high = _keys_of(i, spans, depths, window, CAUSAL)
    first, clear_from, clear, masked = _walk(low, high, depths, BLOCK)
    q = _rows(query + head * DIM, i, query_stride, DIM, CHANNELS)
    key, value = key + head // GROUP * DIM, value + head // GROUP * DIM
    # A finite start keeps NaN out of a query that sees nothing in the first blocks.
    peak, total = tl.full([TILE], -1e30, tl.float32), tl.full([TILE], 0, tl.float32)
    mixed = tl.full([TILE, CHANNELS], 0, tl.float32)
    for MASKED in tl.static_range(2):
        for step in steps(masked if MASKED else clear):
            places, j = _block(step, first, clear_from, clear, key_stop, BLOCK, MASKED)
            seen = (low[:, None] <= places[None, :]) & (places[None, :] < high[:, None])
            k = _rows(key, j, key_stride, DIM, CHANNELS)
            scores = _scores(q, k, i[:, None], j[None, :], seen, depths, seen_until, slopes, head, window, DIM, MASKED)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * fade + tl.sum(weights, 1)
            if row_keys is not None:
                kept = is_kept(tl.load(row_keys + of_head + i)[:, None], tl.load(column_keys + j)[None, :], threshold)
                weights = tl.where(kept, weights, 0.0)
            v = _rows(value, j, value_stride, DIM, CHANNELS)
            mixed = dot(rounded(weights, v.dtype), v, mixed * fade[:, None])
    _store_rows(out + head * DIM, own, mixed * (factor / total)[:, None], query_stop, HEADS * DIM, DIM, CHANNELS)
    tl.store(log_sums + of_head + own, peak + tl.log2(total), own < query_stop)


@triton.jit(do_not_specialize=_VARYING)
def attention_query_gradient(
    of_query, deltas, upstream, out, log_sums, query, key, value, query_stride, key_stride, value_stride,
    spans, depths, seen_until, slopes, row_keys, column_keys,
    first_query, query_stop, first_key, key_stop, tokens, window, threshold, factor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
    CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Also writes `deltas`, the dot product of each output with its gradient, for the other kernel."""
    own = first_query + (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE + tl.arange(0, TILE)
    head = tl.program_id(1)
    query, out = _from(query, first_query, query_stride), _from(out, first_query, HEADS * DIM)
    key, value = _from(key, first_key, key_stride), _from(value, first_key, value_stride)
    i, of_head = tl.minimum(own, query_stop - 1), head.to(tl.int64) * tokens
    low, high = _keys_of(i, spans, depths, window, CAUSAL)
    first, clear_from, clear, masked = _walk(low, high, depths, BLOCK)
    q = _rows(query + head * DIM, i, query_stride, DIM, CHANNELS)
    of_query, upstream = _from(of_query, first_query, HEADS * DIM), _from(upstream, first_query, HEADS * DIM)
    g = _rows(upstream + head * DIM, i, HEADS * DIM, DIM, CHANNELS)
    delta = tl.sum(g.to(tl.float32) * _rows(out + head * DIM, i, HEADS * DIM, DIM, CHANNELS).to(tl.float32), 1)
    tl.store(deltas + of_head + own, delta, own < query_stop)
    key, value = key + head // GROUP * DIM, value + head // GROUP * DIM
    log_sum, gradient = tl.load(log_sums + of_head + i), tl.full([TILE, CHANNELS], 0, tl.float32)
    for MASKED in tl.static_range(2):
        for step in steps(masked if MASKED else clear):
            places, j = _block(step, first, clear_from, clear, key_stop, BLOCK, MASKED)
            seen = (low[:, None] <= places[None, :]) & (places[None, :] < high[:, None])
            k = _rows(key, j, key_stride, DIM, CHANNELS)
            scores = _scores(q, k, i[:, None], j[None, :], seen, depths, seen_until, slopes, head, window, DIM, MASKED)
            of_weights = dot(g, tl.trans(_rows(value, j, value_stride, DIM, CHANNELS)), None)
            if row_keys is not None:
                kept = is_kept(tl.load(row_keys + of_head + i)[:, None], tl.load(column_keys + j)[None, :], threshold)
                of_weights = tl.where(kept, of_weights * factor, 0.0)
            of_scores = tl.exp2(scores - log_sum[:, None]) * (of_weights - delta[:, None])
            gradient = dot(rounded(of_scores, k.dtype), k, gradient)
    _store_rows(of_query + head * DIM, own, gradient * (1 / DIM**0.5), query_stop, HEADS * DIM, DIM, CHANNELS)


@triton.jit(do_not_specialize=_VARYING)
def attention_key_gradients(
    of_key, of_value, deltas, upstream, log_sums, query, key, value, query_stride, key_stride, value_stride,
    spans, depths, seen_until, slopes, row_keys, column_keys,
    first_query, query_stop, first_key, key_stop, tokens, window, threshold, factor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
    CHANNELS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Scores are [keys, queries] here."""
    own, kv_head = first_key + tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1)
    query, upstream = _from(query, first_query, query_stride), _from(upstream, first_query, HEADS * DIM)
    key, value = _from(key, first_key, key_stride), _from(value, first_key, value_stride)
    j = tl.minimum(own, key_stop - 1)
    low, high = _queries_of(j, spans, seen_until, window, CAUSAL)
    low = tl.maximum(low, first_query)
    high = tl.maximum(tl.minimum(high, query_stop), low)
    first, clear_from, clear, masked = _walk(low, high, depths, BLOCK)
    k = _rows(key + kv_head * DIM, j, key_stride, DIM, CHANNELS)
    v = _rows(value + kv_head * DIM, j, value_stride, DIM, CHANNELS)
    key_gradient, value_gradient = tl.full([TILE, CHANNELS], 0, tl.float32), tl.full([TILE, CHANNELS], 0, tl.float32)
    for MASKED in tl.static_range(2):
        # One loop serves all the query heads that share this key-value head, so that its loads are pipelined.
        for step in steps((masked if MASKED else clear) * GROUP):
            head = kv_head * GROUP + step % GROUP
            of_head = head.to(tl.int64) * tokens
            places, i = _block(step // GROUP, first, clear_from, clear, query_stop, BLOCK, MASKED)
            seen = (low[:, None] <= places[None, :]) & (places[None, :] < high[:, None])
            q = _rows(query + head * DIM, i, query_stride, DIM, CHANNELS)
            g = _rows(upstream + head * DIM, i, HEADS * DIM, DIM, CHANNELS)
            scores = _scores(k, q, i[None, :], j[:, None], seen, depths, seen_until, slopes, head, window, DIM, MASKED)
            weights = tl.exp2(scores - tl.load(log_sums + of_head + i)[None, :])
            of_weights, applied = dot(v, tl.trans(g), None), weights
            if row_keys is not None:
                kept = is_kept(tl.load(row_keys + of_head + i)[None, :], tl.load(column_keys + j)[:, None], threshold)
                of_weights, applied = tl.where(kept, of_weights * factor, 0.0), tl.where(kept, weights, 0.0)
            value_gradient = dot(rounded(applied, g.dtype), g, value_gradient)
            of_scores = weights * (of_weights - tl.load(deltas + of_head + i)[None, :])
            key_gradient = dot(rounded(of_scores, q.dtype), q, key_gradient)
    STRIDE: tl.constexpr = HEADS // GROUP * DIM
    of_key, of_value = _from(of_key, first_key, STRIDE), _from(of_value, first_key, STRIDE)
    _store_rows(of_key + kv_head * DIM, own, key_gradient * (1 / DIM**0.5), key_stop, STRIDE, DIM, CHANNELS)
    _store_rows(of_value + kv_head * DIM, own, value_gradient * factor, key_stop, STRIDE, DIM, CHANNELS)
