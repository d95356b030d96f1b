import pytest

from drills import rl_features
from drills.features import check, write_data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_data(path := tmp_path_factory.mktemp("features"))
    return path


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_random_run_does_not_depend_on_its_layouts(folder, seed):
    check(seed, folder)


def test_a_random_rl_run_does_not_depend_on_its_layouts(tmp_path):
    """This draw has expert parallelism with fillers, which must stay out of `logprob_gap`."""
    rl_features.check(26, tmp_path)
