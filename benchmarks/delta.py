"""A gated-delta layer between its projections, forward and backward, beside transformers': python -m benchmarks.delta.

On a GPU it takes the Triton kernels in bfloat16, and transformers takes flash-linear-attention's if that is installed.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.models.qwen3_next import modeling_qwen3_next as peer

from anyshard.config.layers import Delta
from anyshard.kernels.reference_delta import heads_of
from anyshard.kernels.sequences import Sequences

SHAPE = Delta(16, 32, 128, 128)
"""Of Qwen3-Next, and of Qwen3.5-35B-A3B."""


def ours(x: Tensor, filters: Tensor, gate: Tensor, gain: Tensor, log_decays: Tensor, writes: Tensor) -> Tensor:
    if x.is_cuda:
        from anyshard.kernels.triton.convolution import convolve, gated_norm
        from anyshard.kernels.triton.delta import delta_rule
    else:
        from anyshard.kernels.eager.convolution import convolve, gated_norm
        from anyshard.kernels.eager.delta import delta_rule
    sequences = Sequences([len(x)], x.device)
    mixed = delta_rule(convolve(x, filters, sequences, SHAPE), log_decays, writes, sequences, SHAPE)
    return gated_norm(mixed, gate, gain, 1e-6)


def theirs(x: Tensor, filters: Tensor, gate: Tensor, gain: Tensor, log_decays: Tensor, writes: Tensor) -> Tensor:
    heads = heads_of(peer.causal_conv1d_fn(x.T[None], filters[:, 0], activation="silu").mT, SHAPE)
    mixed, _ = peer.torch_chunk_gated_delta_rule(*heads, log_decays[None], writes[None], use_qk_l2norm_in_kernel=True)
    inputs = (mixed[0], gate.view_as(mixed[0]))
    return torch.func.functional_call(peer.Qwen3NextRMSNormGated(len(gain)), {"weight": gain}, inputs).flatten(1)


def measure(layer: Callable[..., Tensor], leaves: list[Tensor], repeats: int) -> tuple[float, int, Tensor]:
    """Return the best time, the bytes kept for the backward pass, and the first input's gradient."""
    kept, times, on_gpu = dict[int, int](), [], leaves[0].is_cuda
    # On a CPU, one thread's own time does not count what else the machine runs.
    clock = time.perf_counter if on_gpu else time.process_time

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    for _ in range(repeats):
        kept.clear()
        started = clock()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            out = layer(*leaves)
        gradient = torch.autograd.grad(out, leaves, leaves[2].detach())[0]
        if on_gpu:
            torch.cuda.synchronize()
        times.append(clock() - started)
    return min(times), sum(kept.values()), gradient.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    options, on_gpu = parser.parse_args(), torch.cuda.is_available()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokens, channels, device = options.tokens, sum(SHAPE.widths), "cuda" if on_gpu else "cpu"
    shapes = [(tokens, channels), (channels, 1, SHAPE.taps), (tokens, SHAPE.widths[2]), (SHAPE.value_dim,)]
    leaves = [torch.randn(shape).to(device, torch.bfloat16 if on_gpu else torch.float32) for shape in shapes]
    rates, writes = torch.rand(2, tokens, SHAPE.value_heads, device=device)
    leaves = [leaf.requires_grad_() for leaf in (*leaves, -0.1 * rates, writes)]
    (seconds, kept, got), (peer_seconds, peer_kept, expected) = (
        measure(f, leaves, options.repeats) for f in (ours, theirs)
    )
    figures = {"tokens_per_second": tokens / seconds, "speed_ratio": peer_seconds / seconds}
    figures |= {"kept_mib": kept / 2**20, "peer_kept_mib": peer_kept / 2**20}
    print(json.dumps(figures | {"gradient_gap": float((got - expected).norm() / expected.norm())}))


if __name__ == "__main__":
    main()
