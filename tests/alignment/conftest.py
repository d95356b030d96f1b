import contextlib
import itertools

import pytest

from tests.support.collecting import Bench
from tests.support.vllm_server import StandIn


@pytest.fixture
def bench(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as resources:
        yield lambda *args, **flags: Bench(tmp_path / str(next(numbers)), resources, *args, **flags)


@pytest.fixture
def server(policy):
    """A stand-in for vLLM that serves the module's `policy`."""
    with StandIn(policy["hf_model"]) as server:
        yield server
