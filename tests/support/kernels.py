"""Comparing a kernel with its twin: the same rounded inputs, the twin in float32, outputs and gradients alike."""

import dataclasses

import torch

from anyshard.config.architecture import Architecture, pattern_of
from anyshard.config.layers import Latent

LLAMA = Architecture(
    4, 48, 40, 6, 2, 8, 131, 64, norm="rmsnorm", activation="silu", gated=True, positions="rope",
    qkv_bias=False, attention_output_bias=False, mlp_bias=False,
)  # fmt: skip
LATENT = dataclasses.replace(
    LLAMA, num_kv_heads=6, head_dim=24, latent=Latent(16, 16, 8, 16), block_pattern=pattern_of(["latent"], ["mlp"])
)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""Of a tensor's largest value: for 16 bits, twice the spacing of the type."""


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def assert_close(got, expected, tolerance):
    assert got.shape == expected.shape
    if got.numel():
        error = (got.detach().cpu().double() - expected.detach().cpu().double()).abs().max()
        assert error <= tolerance * max(expected.detach().abs().max().item(), 1e-2)


def assert_twins(kernel, twin, shapes, dtype, device):
    """Call both on random tensors of these shapes, where None stays None, and backpropagate through all outputs."""
    results = []
    for function, kind in ((kernel, dtype), (twin, torch.float32)):
        leaves = [
            shape and normal(*shape, seed=seed).to(dtype).to(device, kind).requires_grad_()
            for seed, shape in enumerate(shapes)
        ]
        outputs = function(*(None if leaf is None else leaf.clone() for leaf in leaves))
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        assert all(output.dtype == kind for output in outputs)
        upstream = [normal(*y.shape, seed=50 + seed).to(dtype).to(device, kind) for seed, y in enumerate(outputs)]
        results.append([*outputs, *torch.autograd.grad(outputs, [x for x in leaves if x is not None], upstream)])
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, TOLERANCES[dtype])
