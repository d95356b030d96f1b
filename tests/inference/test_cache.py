import dataclasses
from collections import deque

import pytest
import torch

from anyshard import Generator, Sampling
from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.config.parallel import ParallelConfig
from anyshard.inference.batching import DecodeBatch, Decoding
from anyshard.inference.cache import CachedAttention, KeyValueCache, _runs
from anyshard.inference.sampler import sample
from anyshard.layout.grid import Layout
from benchmarks.meta_step import triton_launches

MODEL = Architecture(2, 24, 37, 6, 2, 4, 131, 64, sliding_window=3, full_attention_layers=(0,))


@pytest.mark.parametrize("positions", ["rope", "alibi"])
def test_a_pass_makes_no_tensor_on_the_wrong_device_and_reads_no_value(positions):
    device, devices = torch.device("meta"), set()
    mesh = Mesh(Layout(layer_split=(2,)), device)
    generator = Generator(dataclasses.replace(MODEL, positions=positions), mesh, torch.bfloat16, ParallelConfig())
    rows = deque(Decoding(0, 0, prompt, 9) for prompt in ([1, 2, 3], [1, 2, 4, 5, 6, 7]))
    attention = CachedAttention(KeyValueCache(2, 9), DecodeBatch(rows, 2, 8).next_step(), device)
    with triton_launches(
        lambda name, arguments: devices.update(x.device for x in arguments.values() if torch.is_tensor(x))
    ):
        output = generator._model.stages[0](None, attention.batch, attention)
    assert devices == {device}
    keys = torch.arange(2, dtype=torch.int32, device=device)
    for sampling in (Sampling(top_k=4), Sampling(temperature=0)):
        assert sample(output.logits(keys), keys, sampling).is_meta


def test_one_long_row_does_not_pad_the_others():
    runs = _runs([10, 12, 4000, 11, 9, 30], call_cost=400)
    assert [(run.slots.start, run.slots.stop, run.stop) for run in runs] == [(0, 2, 12), (2, 3, 4000), (3, 6, 30)]
