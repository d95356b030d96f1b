"""Flash attention over a micro-batch's tokens laid end to end, for every mask that `AttentionMask` describes.

A program takes a tile of consecutive tokens, which may span several segments. Each of its tokens sees, or is seen by,
one range of the others, so the program walks only the blocks in the union of those ranges. It first takes the blocks
that lie in all of them, which need no mask. Tokens past the end repeat the last one, and are never stored.

The backward pass has one kernel for queries and one for keys and values. They use no atomics, so runs repeat exactly.
Scores are in units of log 2. Queries, keys and values are [tokens, heads, d] with a stride between tokens; the
per-token figures `log_sums`, `deltas` and `row_keys` are [heads, tokens]. Under context parallelism the queries start
at `first_query` and the keys at `first_key`; the kernels move their pointers back, and go on counting from token 0.

A tile's channels must be a power of two. Values of WIDTH channels are padded to VALUES. Queries and keys are held as
CHANNELS and, unless it is 0, a TAIL, so that heads of 192 do not cost what 256 would.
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
def load_rows(base, token, stride, DIM: tl.constexpr, CHANNELS: tl.constexpr):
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
def load_parts(base, token, stride, DIM: tl.constexpr, CHANNELS: tl.constexpr, TAIL: tl.constexpr):
    """Return rows of queries or keys, and their tail. Without one, the second result is not to be used."""
    if TAIL:
        rows = load_rows(base, token, stride, CHANNELS, CHANNELS)
        tail = load_rows(base + CHANNELS, token, stride, DIM - CHANNELS, TAIL)
    else:
        rows = load_rows(base, token, stride, DIM, CHANNELS)
        tail = rows
    return rows, tail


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
def scaled_products(a, a_tail, b, b_tail, cap, SCALE: tl.constexpr, TAIL: tl.constexpr):
    """Return a @ b.T, scaled and capped, and the cap's derivative there, which is not to be used without one."""
    products = dot(a, tl.trans(b), None)
    if TAIL:
        products = dot(a_tail, tl.trans(b_tail), products)
    if cap is not None:
        tanh = 1 - 2 / (tl.exp2(tl.minimum(products * (2 * _LOG2_E * SCALE / cap), 64.0)) + 1)
        products, slope = tanh * (_LOG2_E * cap), 1 - tanh * tanh
    else:
        products *= _LOG2_E * SCALE
        slope = products
    return products, slope


@inlined
def _scores(scores, i, j, seen, depths, seen_until, slopes, head, window, MASKED: tl.constexpr):
    """Add ALiBi's term, and mask. i and j: the queries' and the keys' tokens, shaped to broadcast over the scores."""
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
    out, log_sums, sinks, query, key, value, query_stride, key_stride, value_stride,
    spans, depths, seen_until, slopes, row_keys, column_keys,
    first_query, query_stop, first_key, key_stop, tokens, window, threshold, factor, cap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr,
    SCALE: tl.constexpr, CHANNELS: tl.constexpr, TAIL: tl.constexpr, VALUES: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Late queries see the most keys, so they start first.
    own = first_query + (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE + tl.arange(0, TILE)
    head = tl.program_id(1)
    query, out = _from(query, first_query, query_stride), _from(out, first_query, HEADS * WIDTH)
    key, value = _from(key, first_key, key_stride), _from(value, first_key, value_stride)
    i, of_head = tl.minimum(own, query_stop - 1), head.to(tl.int64) * tokens
    low, high = _keys_of(i, spans, depths, window, CAUSAL)
    first, clear_from, clear, masked = _walk(low, high, depths, BLOCK)
    q, q_tail = load_parts(query + head * DIM, i, query_stride, DIM, CHANNELS, TAIL)
    key, value = key + head // GROUP * DIM, value + head // GROUP * WIDTH
    # A finite start keeps NaN out of a query that sees nothing in the first blocks.
    peak, total = tl.full([TILE], -1e30, tl.float32), tl.full([TILE], 0, tl.float32)
    if sinks is not None:
        peak, total = total + tl.load(sinks + head) * _LOG2_E, total + 1
    mixed = tl.full([TILE, VALUES], 0, tl.float32)
    for MASKED in tl.static_range(2):
        for step in steps(masked if MASKED else clear):
            places, j = _block(step, first, clear_from, clear, key_stop, BLOCK, MASKED)
            seen = (low[:, None] <= places[None, :]) & (places[None, :] < high[:, None])
            k, k_tail = load_parts(key, j, key_stride, DIM, CHANNELS, TAIL)
            scores, _ = scaled_products(q, q_tail, k, k_tail, cap, SCALE, TAIL)
            scores = _scores(scores, i[:, None], j[None, :], seen, depths, seen_until, slopes, head, window, MASKED)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * fade + tl.sum(weights, 1)
            if row_keys is not None:
                kept = is_kept(tl.load(row_keys + of_head + i)[:, None], tl.load(column_keys + j)[None, :], threshold)
                weights = tl.where(kept, weights, 0.0)
            v = load_rows(value, j, value_stride, WIDTH, VALUES)
            mixed = dot(rounded(weights, v.dtype), v, mixed * fade[:, None])
    _store_rows(out + head * WIDTH, own, mixed * (factor / total)[:, None], query_stop, HEADS * WIDTH, WIDTH, VALUES)
    tl.store(log_sums + of_head + own, peak + tl.log2(total), own < query_stop)


@triton.jit(do_not_specialize=_VARYING)
def attention_query_gradient(
    of_query, deltas, upstream, out, log_sums, query, key, value, query_stride, key_stride, value_stride,
    spans, depths, seen_until, slopes, row_keys, column_keys,
    first_query, query_stop, first_key, key_stop, tokens, window, threshold, factor, cap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr,
    SCALE: tl.constexpr, CHANNELS: tl.constexpr, TAIL: tl.constexpr, VALUES: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Also writes `deltas`, the dot product of each output with its gradient, for the other kernel."""
    own = first_query + (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE + tl.arange(0, TILE)
    head = tl.program_id(1)
    query, out = _from(query, first_query, query_stride), _from(out, first_query, HEADS * WIDTH)
    key, value = _from(key, first_key, key_stride), _from(value, first_key, value_stride)
    i, of_head = tl.minimum(own, query_stop - 1), head.to(tl.int64) * tokens
    low, high = _keys_of(i, spans, depths, window, CAUSAL)
    first, clear_from, clear, masked = _walk(low, high, depths, BLOCK)
    q, q_tail = load_parts(query + head * DIM, i, query_stride, DIM, CHANNELS, TAIL)
    of_query, upstream = _from(of_query, first_query, HEADS * DIM), _from(upstream, first_query, HEADS * WIDTH)
    g = load_rows(upstream + head * WIDTH, i, HEADS * WIDTH, WIDTH, VALUES)
    delta = tl.sum(g.to(tl.float32) * load_rows(out + head * WIDTH, i, HEADS * WIDTH, WIDTH, VALUES).to(tl.float32), 1)
    tl.store(deltas + of_head + own, delta, own < query_stop)
    key, value = key + head // GROUP * DIM, value + head // GROUP * WIDTH
    log_sum, gradient = tl.load(log_sums + of_head + i), tl.full([TILE, CHANNELS], 0, tl.float32)
    if TAIL:
        tail_gradient = tl.full([TILE, TAIL], 0, tl.float32)
    for MASKED in tl.static_range(2):
        for step in steps(masked if MASKED else clear):
            places, j = _block(step, first, clear_from, clear, key_stop, BLOCK, MASKED)
            seen = (low[:, None] <= places[None, :]) & (places[None, :] < high[:, None])
            k, k_tail = load_parts(key, j, key_stride, DIM, CHANNELS, TAIL)
            scores, slope = scaled_products(q, q_tail, k, k_tail, cap, SCALE, TAIL)
            scores = _scores(scores, i[:, None], j[None, :], seen, depths, seen_until, slopes, head, window, MASKED)
            of_weights = dot(g, tl.trans(load_rows(value, j, value_stride, WIDTH, VALUES)), None)
            if row_keys is not None:
                kept = is_kept(tl.load(row_keys + of_head + i)[:, None], tl.load(column_keys + j)[None, :], threshold)
                of_weights = tl.where(kept, of_weights * factor, 0.0)
            of_scores = tl.exp2(scores - log_sum[:, None]) * (of_weights - delta[:, None])
            of_scores = rounded(of_scores if cap is None else of_scores * slope, k.dtype)
            gradient = dot(of_scores, k, gradient)
            if TAIL:
                tail_gradient = dot(of_scores, k_tail, tail_gradient)
    of_query += head * DIM
    _store_rows(of_query, own, gradient * SCALE, query_stop, HEADS * DIM, DIM, CHANNELS)
    if TAIL:
        _store_rows(of_query + CHANNELS, own, tail_gradient * SCALE, query_stop, HEADS * DIM, DIM - CHANNELS, TAIL)


@triton.jit(do_not_specialize=_VARYING)
def attention_key_gradients(
    of_key, of_value, deltas, upstream, log_sums, query, key, value, query_stride, key_stride, value_stride,
    spans, depths, seen_until, slopes, row_keys, column_keys,
    first_query, query_stop, first_key, key_stop, tokens, window, threshold, factor, cap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr,
    SCALE: tl.constexpr, CHANNELS: tl.constexpr, TAIL: tl.constexpr, VALUES: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Scores are [keys, queries] here."""
    own, kv_head = first_key + tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1)
    query, upstream = _from(query, first_query, query_stride), _from(upstream, first_query, HEADS * WIDTH)
    key, value = _from(key, first_key, key_stride), _from(value, first_key, value_stride)
    j = tl.minimum(own, key_stop - 1)
    low, high = _queries_of(j, spans, seen_until, window, CAUSAL)
    low = tl.maximum(low, first_query)
    high = tl.maximum(tl.minimum(high, query_stop), low)
    first, clear_from, clear, masked = _walk(low, high, depths, BLOCK)
    k, k_tail = load_parts(key + kv_head * DIM, j, key_stride, DIM, CHANNELS, TAIL)
    v = load_rows(value + kv_head * WIDTH, j, value_stride, WIDTH, VALUES)
    key_gradient, value_gradient = tl.full([TILE, CHANNELS], 0, tl.float32), tl.full([TILE, VALUES], 0, tl.float32)
    if TAIL:
        tail_gradient = tl.full([TILE, TAIL], 0, tl.float32)
    for MASKED in tl.static_range(2):
        # One loop serves all the query heads that share this key-value head, so that its loads are pipelined.
        for step in steps((masked if MASKED else clear) * GROUP):
            head = kv_head * GROUP + step % GROUP
            of_head = head.to(tl.int64) * tokens
            places, i = _block(step // GROUP, first, clear_from, clear, query_stop, BLOCK, MASKED)
            seen = (low[:, None] <= places[None, :]) & (places[None, :] < high[:, None])
            q, q_tail = load_parts(query + head * DIM, i, query_stride, DIM, CHANNELS, TAIL)
            g = load_rows(upstream + head * WIDTH, i, HEADS * WIDTH, WIDTH, VALUES)
            scores, slope = scaled_products(k, k_tail, q, q_tail, cap, SCALE, TAIL)
            scores = _scores(scores, i[None, :], j[:, None], seen, depths, seen_until, slopes, head, window, MASKED)
            weights = tl.exp2(scores - tl.load(log_sums + of_head + i)[None, :])
            of_weights, applied = dot(v, tl.trans(g), None), weights
            if row_keys is not None:
                kept = is_kept(tl.load(row_keys + of_head + i)[None, :], tl.load(column_keys + j)[:, None], threshold)
                of_weights, applied = tl.where(kept, of_weights * factor, 0.0), tl.where(kept, weights, 0.0)
            value_gradient = dot(rounded(applied, g.dtype), g, value_gradient)
            of_scores = weights * (of_weights - tl.load(deltas + of_head + i)[None, :])
            of_scores = rounded(of_scores if cap is None else of_scores * slope, q.dtype)
            key_gradient = dot(of_scores, q, key_gradient)
            if TAIL:
                tail_gradient = dot(of_scores, q_tail, tail_gradient)
    KEY_STRIDE: tl.constexpr = HEADS // GROUP * DIM
    VALUE_STRIDE: tl.constexpr = HEADS // GROUP * WIDTH
    of_key = _from(of_key, first_key, KEY_STRIDE) + kv_head * DIM
    of_value = _from(of_value, first_key, VALUE_STRIDE) + kv_head * WIDTH
    _store_rows(of_key, own, key_gradient * SCALE, key_stop, KEY_STRIDE, DIM, CHANNELS)
    if TAIL:
        _store_rows(of_key + CHANNELS, own, tail_gradient * SCALE, key_stop, KEY_STRIDE, DIM - CHANNELS, TAIL)
    _store_rows(of_value, own, value_gradient * factor, key_stop, VALUE_STRIDE, WIDTH, VALUES)
