import pytest


@pytest.fixture
def no_fallback(capfd):
    """A kernel that falls back gives the right run too, so the runs alone would not tell."""
    yield
    assert "a slower kernel takes its place" not in capfd.readouterr().err
