import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from anyshard.launch import pool

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=60
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# PyTorch's recomputation imports it, which would cost each rank of each test two seconds.
pool._PRELOAD.append("torch._dynamo")


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party fixtures and data sets beside the checkout. Tests that need it skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "fixtures").is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYSHARD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_finish(session):
    # Each full collection would otherwise walk all that the tests have imported.
    gc.freeze()


def pytest_configure(config):
    # Idle threads that spin would take the cores of the tests that run beside them.
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
    # Only `-m gpu` sees the GPUs, so that every other test gives the same result on any machine.
    if config.option.markexpr != "gpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `-m gpu`")
