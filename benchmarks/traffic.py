"""python -m benchmarks.traffic counts a GPU step's bytes, launches and waits on `meta` tensors. It needs no GPU.

Each operation counts every tensor that it reads or writes once, and twice if it does both. No cache is modelled.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anyshard import TrainConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.run.plan import plan_model
from benchmarks.gpu.shapes import SHAPES
from benchmarks.meta_step import meta_batch, meta_engine, step, training, triton_launches

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "_scaled_mm", "_grouped_mm"}
_PRODUCTS |= {"grouped_product", "grouped_weight_product", "grouped_fp8_weight_product"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_unsafe_view"}
_ONLY_WRITE = {"copy_", "zero_", "fill_"}
_READ_ONLY_THEIR_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_INDEXED = {"index_select", "gather", "index_add_", "scatter_add_"}
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select"}


@dataclass
class Traffic:
    """By the name of the operation."""

    bytes: Counter[str] = field(default_factory=Counter)
    launches: Counter[str] = field(default_factory=Counter)
    waits: int = 0

    def add(self, name: str, size: int) -> None:
        self.bytes[name] += size
        self.launches[name] += 1

    def between_products(self) -> Counter[str]:
        """Return the bytes of all but products and attention, whose time goes with their arithmetic."""
        return Counter({n: size for n, size in self.bytes.items() if n not in _PRODUCTS and "attention" not in n})

    def add_triton(self, name: str, arguments: dict[str, Any]) -> None:
        sizes = (_size(x) * (1 + key.endswith("_")) for key, x in arguments.items() if isinstance(x, Tensor))
        self.add(name, sum(sizes))


class Counting(TorchDispatchMode):
    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self._traffic = traffic

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        self._traffic.waits += name in _WAITS and args[0].is_meta
        result = function(*args, **kwargs)
        if not (function.is_view or name in _ALLOCATIONS) and (
            size := sum(_moved(function, name, args, kwargs, result))
        ):
            self._traffic.add(name, size)
        return result


def _moved(function: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> Iterator[int]:
    given = dict(zip((argument.name for argument in function._schema.arguments), args)) | kwargs
    if name in _INDEXED:
        # Only the indexed part of the table moves.
        part = given.get("source", given.get("src", result))
        yield _size(given["index"]) + _size(part) * (3 if name.endswith("_") else 2)
        return
    written = [a for a in function._schema.arguments if a.alias_info and a.alias_info.is_write]
    unread = {a.name for a in written if a.is_out or name in _ONLY_WRITE}
    if name not in _READ_ONLY_THEIR_SHAPE:
        yield from (_size(x) for key, value in given.items() if key not in unread for x in tree_leaves(value))
    yield from map(_size, tree_leaves([given[argument.name] for argument in written] or result))


def _size(x: Any) -> int:
    if not (isinstance(x, Tensor) and x.is_meta):
        return 0
    return x.element_size() * torch.Size(size for size, stride in zip(x.shape, x.stride()) if stride).numel()


def fused_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
    """On `meta` tensors PyTorch spells attention out, where a GPU runs one kernel."""
    if value.shape[-1] != query.shape[-1]:
        return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, True)[0]
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, True)[0]


def fused_norm(x: Tensor, shape: Any, gain: Tensor, eps: float) -> Tensor:
    """Likewise for RMSNorm, whose kernel moves the bytes that LayerNorm's does."""
    return torch.nn.functional.layer_norm(x, shape, gain, None, eps)


def count(shape: str, triton: bool = True, fp8: bool = False) -> Traffic:
    """Count a step on an H100. Without `triton`, what lies between the products is what a GPU falls back to."""
    config = TrainConfig.from_dict(SHAPES[shape].flags())
    model, batch_size = plan_model(config, replicas=1)
    architecture, length = model.architecture, model.seq_length
    rows, traffic = config.parallel.micro_batch_size or 1, Traffic()
    with nullcontext() if triton else mock.patch("anyshard.kernels.choice._triton_operations", dict):
        engine = meta_engine(training(architecture, torch.bfloat16, length, fp8), ParallelConfig())
    batches = [meta_batch(rows, [length])] * (batch_size // rows)
    with (
        mock.patch("torch.nn.functional.scaled_dot_product_attention", fused_attention),
        mock.patch("torch.nn.functional.rms_norm", fused_norm),
        triton_launches(traffic.add_triton),
        Counting(traffic),
    ):
        step(engine, batches)
    return traffic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["135m", "1b", "8b8", "moe4"], help=f"Any of {', '.join(SHAPES)}.")
    print("| Shape | Kernels | GB outside products and attention | Ratio | Launches | Waits | The largest, in GB |")
    print("|---|---|---|---|---|---|---|")
    for shape in parser.parse_args().shapes:
        counts = {"PyTorch": count(shape, triton=False), "Triton": count(shape), "FP8": count(shape, fp8=True)}
        for name, traffic in counts.items():
            rest = traffic.between_products()
            ratio = rest.total() / counts["PyTorch"].between_products().total()
            largest = ", ".join(f"`{operation}` {size / 1e9:.0f}" for operation, size in rest.most_common(6))
            cells = shape, name, f"{rest.total() / 1e9:.0f}", f"{ratio:.2f}", traffic.launches.total(), traffic.waits
            print("|", " | ".join(map(str, [*cells, largest])), "|", flush=True)


if __name__ == "__main__":
    main()
