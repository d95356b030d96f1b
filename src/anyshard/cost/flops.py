"""Arithmetic per token, and the pipeline split that balances it."""

import heapq

from anyshard.config.architecture import Architecture


def seen_positions(causal: bool, window: int | None, seq_length: int) -> float:
    """Return how many positions the average token attends to."""
    return min(seq_length / 2 if causal else seq_length, window or seq_length)


def layer_flops(architecture: Architecture, seq_length: int) -> float:
    """Return the forward pass's operations per token in the mean block. The backward pass costs twice that."""
    a = architecture
    projections = a.hidden_size * a.head_dim * 2 * (a.num_heads + a.num_kv_heads)
    mlp = a.hidden_size * a.ffn_hidden_size * (3 if a.gated else 2)
    seen = sum(seen_positions(a.causal, a.window(layer), seq_length) for layer in range(a.num_layers)) / a.num_layers
    return 2 * (projections + mlp) + 4 * seen * a.num_heads * a.head_dim


def head_flops(architecture: Architecture) -> float:
    return 2 * architecture.hidden_size * architecture.vocab_size * architecture.lm_head


def training_flops(architecture: Architecture, seq_length: int) -> float:
    """Return the operations per token of a forward and backward pass, recomputation not counted."""
    return 3 * (architecture.num_layers * layer_flops(architecture, seq_length) + head_flops(architecture))


def balanced_split(architecture: Architecture, seq_length: int, pp: int, virtual: int) -> tuple[int, ...]:
    """Return the layers of each stage that make the slowest rank fastest, with embedding and head counted."""
    layer = layer_flops(architecture, seq_length)
    # Looking up a token and adding to its row moves bytes; that takes about as long as 50 operations each.
    first, last = 200 * architecture.hidden_size, head_flops(architecture)
    return split_layers(architecture.num_layers, pp * virtual, first / layer, last / layer, pp)


def split_layers(
    layers: int, stages: int, first_extra: float, last_extra: float, ranks: int | None = None
) -> tuple[int, ...]:
    """Deal out equal layers, given what the two end stages cost besides, in layers. The last may get none."""
    ranks = ranks or stages
    split = [1] * (stages - 1) + [int(last_extra < 1)]
    loads = [float(count) for count in split]
    loads[0] += first_extra
    loads[-1] += last_extra
    # Ties go to later ranks and stages, which hold fewer micro-batches at once.
    lightest = [(sum(loads[rank::ranks]), -rank) for rank in range(ranks)]
    heapq.heapify(lightest)
    for _ in range(layers - sum(split)):
        load, rank = lightest[0]
        heapq.heapreplace(lightest, (load + 1, rank))
        stage = min(reversed(range(-rank, stages, ranks)), key=loads.__getitem__)
        split[stage] += 1
        loads[stage] += 1
    return tuple(split)
