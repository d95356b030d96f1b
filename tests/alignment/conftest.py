import contextlib
import itertools

import pytest

from tests.support.collecting import Bench


@pytest.fixture
def bench(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as resources:
        yield lambda *args, **flags: Bench(tmp_path / str(next(numbers)), resources, *args, **flags)
