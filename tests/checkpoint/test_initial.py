import zlib

import numpy as np
import pytest
import torch

from anyshard.checkpoint.initial import Initializer
from anyshard.config.architecture import Architecture
from anyshard.layout.boxes import Box


@pytest.mark.parametrize("threads", [1, 3])
def test_starting_values_do_not_depend_on_the_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    model = Initializer(7, 0.5).new_model(Architecture(1, 520, 8, 1, 1, 8, 2600, 8))
    got = model.read("embedding.weight", Box((5, 3), (2590, 500)))
    blocks = (np.random.default_rng([7, zlib.crc32(b"embedding.weight"), block]) for block in range(21))
    whole = np.concatenate([block.standard_normal((128, 520), dtype=np.float32) for block in blocks]) * 0.5
    assert np.array_equal(got.numpy(), whole[5:2595, 3:503])
