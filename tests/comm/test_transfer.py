import random
from collections import Counter, defaultdict
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anyshard
from anyshard.comm import transfer
from anyshard.comm.routing import Offer, Route, address_offers, plan_offers, read_routes
from anyshard.comm.transfer import Transfer, schedule_rounds
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.layout.boxes import Box
from anyshard.layout.grid import Layout
from benchmarks.placing import placed_weights

SIZES = st.lists(st.integers(1, 9), max_size=3)
TRAFFIC = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), SIZES, st.sampled_from([torch.float32, torch.half])))


@given(TRAFFIC, st.integers(4, 300), st.integers(1, 4))
def test_rounds_end_where_sends_block_until_matched_and_stay_within_the_bound(traffic, bound, peers):
    routes = [Route(a, b, n, n, Box.whole(size), dtype) for n, (a, b, size, dtype) in enumerate(traffic)]
    rounds = [
        [*schedule_rounds([r for r in routes if rank in r[:2]], rank, 5, bound, peers).values()] for rank in range(5)
    ]
    arrived = Counter()
    for turn in (turn for own in rounds for turn in own):
        for side in (turn.sends, turn.receives):
            assert sum(r.box.numel * r.dtype.itemsize for message in side for r in message.routes) <= bound * peers
    while any(rounds):
        # As under NCCL: a rank is at its first unfinished round only, and order alone pairs the messages.
        posted = [(own[0].sends, own[0].receives) if own else ([], []) for own in rounds]
        sent = {message.routes[0][:2]: message for sends, _ in posted for message in reversed(sends)}
        awaited = {message.routes[0][:2]: message for _, receives in posted for message in reversed(receives)}
        assert sent.keys() & awaited.keys(), "deadlock"
        for sender, receiver in sent.keys() & awaited.keys():
            message = sent[sender, receiver]
            assert message == awaited[sender, receiver]
            posted[sender][0].remove(message)
            posted[receiver][1].remove(message)
            for route in message.routes:
                arrived[route.target] += route.box.numel
        rounds = [own[1:] if own and not (own[0].sends or own[0].receives) else own for own in rounds]
    assert arrived == {route.target: route.box.numel for route in routes if route.sender != route.receiver}


def test_in_a_large_job_each_rank_plans_little_and_replicas_share_the_sending():
    model, ranks = Architecture(8, 64, 128, 8, 8, 8, 96, 16), 128
    offers = [defaultdict(list), defaultdict(list)]
    for side, layout, first in zip(offers, (Layout(2, 4, 8, (2,) * 4), Layout(4, 1, 16, (8,))), (0, 64)):
        for rank, name, box in placed_weights(model, layout):
            side[first + rank].append(Offer(name, box, torch.float32))
    heard, told = defaultdict(dict), defaultdict(list)
    for rank in range(ranks):
        for planner, letter in address_offers(ranks, offers[0][rank], offers[1][rank]).items():
            heard[planner][rank] = letter
    for letters in heard.values():
        for rank, letter in plan_offers(letters).items():
            told[rank].append(letter)
    loads = [sum(map(len, letters.values())) for letters in heard.values()]
    assert max(loads) < sum(loads) / 20
    routes = {rank: read_routes(letters) for rank, letters in told.items()}
    assert all(rank in route[:2] for rank, own in routes.items() for route in own)
    for rank in range(64, 128):
        assert sum(route.box.numel for route in routes[rank]) == sum(offer.box.numel for offer in offers[1][rank])
    sent = [sum(route.box.numel for route in routes[rank]) for rank in range(16, 32)]
    assert max(sent) <= 2 * sum(sent) / len(sent)


def move_random_boxes():
    transfer._SMALL_BYTES = 64
    world, crossed = World(ParallelConfig(threads=1)), 0
    through_sockets, through_memory = world.host, world.host.with_shared_memory()
    for seed in range(12):
        world.device_group = lambda seed=seed: through_memory if seed % 2 else through_sockets
        chance, held, wanted, expected = random.Random(seed), [], [], []
        for name, shape in {"scalar": (), "row": (50,), "matrix": (11, 13), "cube": (3, 4, 5)}.items():
            whole = Box.whole(shape)
            values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(
                chance.choice([torch.float32, torch.bfloat16])
            )
            cuts = [0, *sorted(chance.choices(range(whole.numel), k=3)), whole.numel]
            for box in (box for start, stop in pairwise(cuts) for box in whole.cut_flat(start, stop)):
                if world.rank in chance.sample(range(3), chance.randint(1, 2)):
                    held.append((name, box, values[box.within(whole)].clone()))
            for rank in chance.choices(range(3), k=4):
                offset = tuple(chance.randrange(length) for length in shape)
                box = Box(offset, tuple(chance.randint(1, length - at) for length, at in zip(shape, offset)))
                dtype = chance.choice([torch.float32, torch.bfloat16, torch.float16])
                if rank == world.rank:
                    wanted.append((name, box, torch.zeros(box.size, dtype=dtype)))
                    expected.append(values[box.within(whole)].to(dtype))
        planned = Transfer(world, held, wanted, chance.choice([8, 100, None]))
        for sign in (1, -1):
            planned.run()
            assert all(torch.equal(tensor, sign * values) for (_, _, tensor), values in zip(wanted, expected))
            for _, _, tensor in held:
                tensor.neg_()
        crossed += planned.sent_bytes
    with pytest.raises(anyshard.InputError, match="absent has no data"):
        Transfer(world, [], [("absent", Box.whole([2]), torch.zeros(2))] if world.rank == 1 else [])
    return crossed


def test_any_boxes_arrive_cast_and_at_every_run():
    assert all(anyshard.spawn(move_random_boxes, 3))
