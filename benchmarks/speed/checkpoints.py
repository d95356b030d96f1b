"""Saving and loading beside torch.distributed.checkpoint: the same weights and Adam state, on the same two ranks."""

import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import anyshard
from anyshard.checkpoint.formats import open_checkpoint


def measure(flags: dict[str, Any], folder: Path, rounds: int) -> dict[str, tuple[float, float]]:
    """Return our median seconds and the peer's. Both save shards of rows, and load them as shards of columns."""
    sharded = flags | {"use_distributed_optimizer": True, "async_save": True, "save": folder / "async", "keep_last": 1}
    with anyshard.Trainer(sharded) as saver, anyshard.Trainer(flags | {"tp": 2}) as loader:
        saver.step()
        saver.save(folder / "first")
        first, mesh = open_checkpoint(folder / "first"), init_device_mesh("cpu", (2,))
        by_rows, by_columns = {}, {}
        for name in first.pieces:
            whole = first.read(name)
            by_rows[name] = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None).clone()
            # Tensor parallelism splits only these by columns.
            axis = int(name.endswith(("attention_output.weight", "down.weight")))
            by_columns[name] = distribute_tensor(whole, mesh, [Shard(axis)], src_data_rank=None).clone()
        pending = []
        contests = {
            "save": (lambda: saver.save(folder / "ours"), lambda: dcp.save(by_rows, checkpoint_id=folder / "peer")),
            "load": (
                lambda: loader._run.engine.load(open_checkpoint(folder / "ours"), optimizer=True),
                lambda: dcp.load(by_columns, checkpoint_id=folder / "peer"),
            ),
            "stall": (saver.save, lambda: pending.append(dcp.async_save(by_rows, checkpoint_id=folder / "peer-async"))),
        }
        seconds: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in contests}
        for _ in range(rounds):
            for name, sides in contests.items():
                for side, times in zip(sides, seconds[name]):
                    if name == "load":
                        # Once untimed, so that both sides read from the page cache.
                        side()
                    times.append(_timed(side))
                    saver._storage.wait()
                    while pending:
                        pending.pop().result()
            dist.barrier()
            for written in folder.glob("*") if dist.get_rank() == 0 else ():
                shutil.rmtree(written)
    return {name: (statistics.median(ours), statistics.median(theirs)) for name, (ours, theirs) in seconds.items()}


def _timed(action: Callable[[], object]) -> float:
    dist.barrier()
    started = time.perf_counter()
    action()
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)
