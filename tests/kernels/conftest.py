import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """On a CPU, Triton's interpreter runs the kernels with the very tiles that a GPU gets."""
    monkeypatch.setattr("anyshard.kernels.triton.tiles.INTERPRETER_TILE", 0)
    monkeypatch.setattr("anyshard.kernels.triton.attention.INTERPRETER_TILE", 0)
    return torch.device(request.param)
