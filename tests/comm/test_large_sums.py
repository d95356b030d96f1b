import contextlib
from unittest import mock

import torch

import anyshard
from anyshard.comm.transports import gloo
from anyshard.comm.world import World
from anyshard.config.parallel import ParallelConfig

SHAPES = [(), (2, 3), (31,), (7, 5)]


def term(shape, rank):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank))


def sums_in_small_pieces():
    with contextlib.closing(World(ParallelConfig(threads=1))) as world, mock.patch.object(gloo, "_PIECE_BYTES", 16):
        whole = [world.host.all_reduce(term(shape, world.rank)).tolist() for shape in SHAPES]
        scattered = [term(shape, world.rank) for shape in SHAPES[1:]]
        for wait in [world.host.start_reduce_scatter(tensor) for tensor in scattered]:
            wait()
        spans = [world.host.spans(len(tensor))[world.rank] for tensor in scattered]
        return whole, [tensor[span.start : span.stop].tolist() for tensor, span in zip(scattered, spans)]


def test_a_sum_that_travels_in_pieces_is_the_sum_in_rank_order():
    expected = [(term(shape, 0) + term(shape, 1) + term(shape, 2)).tolist() for shape in SHAPES]
    whole, scattered = zip(*anyshard.spawn(sums_in_small_pieces, 3))
    assert list(whole) == [expected] * 3
    assert [[row for part in parts for row in part] for parts in zip(*scattered)] == expected[1:]
