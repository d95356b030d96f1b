import dataclasses
from unittest import mock

import pytest
import torch

from anyshard import Generator, Sampling
from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture, pattern_of
from anyshard.config.generate import CapacityConfig
from anyshard.config.layers import Delta, Experts, Latent
from anyshard.config.parallel import ParallelConfig
from anyshard.inference.batching import Scheduler
from anyshard.inference.cache import KeyValueCache
from anyshard.inference.capacity import Budget, Capacity
from anyshard.inference.gathering import _runs
from anyshard.inference.graphs import bucket_for
from anyshard.inference.passes import StaticInputs, inputs_of
from anyshard.inference.recurrent import RecurrentCache
from anyshard.inference.rows import Row
from anyshard.inference.sampler import sample
from anyshard.inference.stops import Stops
from anyshard.layout.grid import Layout
from benchmarks.meta_step import triton_launches

GIB = 2**30
MODEL = Architecture(2, 24, 37, 6, 2, 4, 131, 64, sliding_window=3, full_attention_layers=(0,))
MIXED = dataclasses.replace(
    MODEL, num_kv_heads=6, head_dim=8, positions="rope", latent=Latent(0, 6, 4, 4), delta=Delta(2, 4, 4, 4),
    experts=Experts(4, 2, 8), block_pattern=pattern_of(["delta", "latent"], ["experts", "mlp"]),
)  # fmt: skip


@pytest.mark.parametrize("model", [dataclasses.replace(MODEL, positions="alibi"), MIXED], ids=["alibi", "mixed"])
def test_a_pass_makes_no_tensor_on_the_wrong_device_and_reads_no_value(model):
    device, devices = torch.device("meta"), set()
    generator = Generator(model, Mesh(Layout(layer_split=(2,)), device), torch.bfloat16, ParallelConfig())
    stage, kernels = generator._model.stages[0], generator._setup.kernels
    scheduler, cache = Scheduler(1, 8, 9, True, bool(model.delta), None), KeyValueCache()
    scheduler.fit(Capacity(3, 9, 3))
    for prompt in ([1, 2, 3], [1, 2, 3], [1, 2, 4, 5, 6, 7]):
        scheduler.add(Row(0, 0, prompt, 9))
    step, states = scheduler.next_step(0), RecurrentCache(4, device)
    cache.grow(9)
    states.prepare(4, [])
    with triton_launches(lambda _, given: devices.update(x.device for x in given.values() if torch.is_tensor(x))):
        for kernel in (None, kernels.paged_attention):
            stage(None, *inputs_of(step, cache, states, kernel, device))
        for row in step.rows:
            row.add(1, 0.0, Stops(Sampling(), None))
        static = StaticInputs(4, 2, cache, states, kernels.paged_attention, device)
        static.load(scheduler.next_step(0, 2))
        output, keys = stage(None, *static.inputs), torch.arange(3, dtype=torch.int32, device=device)
        static.feed(1, sample(output.logits(keys), keys, Sampling(top_k=4, top_p=0.5), kernels.draw)[:, 0])
    assert devices == {device}
    for sampling in (Sampling(top_k=4), Sampling(temperature=0)):
        assert sample(output.logits(keys), keys, sampling).is_meta


def test_one_long_row_does_not_pad_the_others_and_a_run_has_a_limit():
    runs = _runs([10, 12, 4000, 11, 9, 30, 30], call_cost=400, most=100)
    found = [(run.rows.start, run.rows.stop, run.stop) for run in runs]
    assert found == [(0, 2, 12), (2, 3, 4000), (3, 6, 30), (6, 7, 30)]


def test_graphs_come_in_few_sizes():
    assert sorted({bucket_for(rows, 70) for rows in range(1, 71)}) == [1, 2, 4, 8, 16, 32, 48, 64, 70]
    assert all(bucket_for(rows, 70) >= rows for rows in range(1, 99))


@pytest.mark.parametrize(("free", "limit", "room"), [(50, None, 47), (50, 4.0, 4), (1, None, 3), (1, 9.0, 3)])
def test_a_cards_cache_may_take_what_is_free_or_cached_or_its_own_but_for_a_tenth(free, limit, room):
    budget = Budget(
        MODEL, Layout(layer_split=(2,)), torch.bfloat16, torch.device("cuda"), CapacityConfig(cache_gib=limit)
    )
    figures = {"mem_get_info": (free * GIB, 80 * GIB), "memory_reserved": 20 * GIB, "memory_allocated": 17 * GIB}
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in figures.items()}):
        assert budget.room(held=2 * GIB) == room * GIB
    assert budget.capacity(GIB).blocks == GIB // (2 * 2 * 2 * 4 * 2 * 16)
