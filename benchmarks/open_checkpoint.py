"""One rank of a 405B Llama on 16,384 devices opens its checkpoint, and loads its part.

The index is the real one of a run at ZeRO stage 3. The tensors are zeros in sparse files, which take no room.
"""

import argparse
import dataclasses
import functools
import gc
import itertools
import multiprocessing
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.native.folder import TRACKER, iteration_folder
from anyshard.checkpoint.native.index import finish_index, write_boxes_pages
from anyshard.checkpoint.native.manifest import MANIFEST, file_record
from anyshard.checkpoint.native.write import write_description
from anyshard.checkpoint.stored import Checkpoint
from anyshard.checkpoint.tensorfile import block_checksums
from anyshard.comm.mesh import Mesh
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.config.progress import Progress
from anyshard.engine.engine import Engine
from anyshard.kernels.reference import REFERENCE
from anyshard.layout.boxes import Box, share
from anyshard.layout.grid import Layout
from anyshard.layout.specs import TensorSpec
from anyshard.model.tensors import count_parameters, model_tensors
from anyshard.model.transformer import Transformer
from benchmarks.scale import LLAMA_70B

RANK, WORLD, LENGTH = 9333, 16384, 8192
LLAMA_405B = dataclasses.replace(LLAMA_70B, num_layers=126, hidden_size=16384, ffn_hidden_size=53248, num_heads=128)
FILE_OF_PREFIX = {"": "weights", "exp_avg/": "optimizer", "exp_avg_sq/": "optimizer"}


@functools.cache
def checksums_of_zeros(size: int) -> str:
    return block_checksums(memoryview(bytes(size)))


def saved_boxes(unit: list[TensorSpec], layout: Layout) -> Iterator[tuple[int, str, Box]]:
    """Yield the ranks and their boxes: a unit's tensors lie end to end, and each replica takes an equal stretch."""
    for ranks in layout.lines("dp"):
        at = layout.coordinate(ranks[0])
        if at.pp not in unit[0].holders(layout):
            continue
        held = [(spec.name, spec.box(layout, at)) for spec in unit if at.tp == 0 or spec.split_axis is not None]
        total, first = sum(box.numel for _, box in held), 0
        stretches = [share(total, len(ranks), replica) for replica in range(len(ranks))]
        for name, box in held:
            for rank, own in zip(ranks, stretches):
                for part in box.cut_flat(max(own.start - first, 0), min(own.stop - first, box.numel)):
                    yield rank, name, part
            first += box.numel


def write(root: Path, layout: Layout) -> None:
    # It would spend most of the time walking through millions of rows.
    gc.disable()
    (folder := iteration_folder(root, 1)).mkdir()
    sizes, written, count = defaultdict(int), [], 0
    units = itertools.groupby(model_tensors(LLAMA_405B).values(), lambda spec: re.match(r"\w+\.\d*", spec.name)[0])
    for writer, (_, unit) in enumerate(units):
        rows = defaultdict(list)
        for rank, name, box in saved_boxes(list(unit), layout):
            size = 4 * box.numel
            for prefix, kind in FILE_OF_PREFIX.items():
                file = f"{kind}-{rank:05d}.safetensors"
                rows[prefix + name].append([box.offset, box.size, "F32", sizes[file], checksums_of_zeros(size), file])
                sizes[file] += size
        count += sum(map(len, rows.values()))
        written.append(write_boxes_pages(folder, writer, [rows]))
    for file, size in sizes.items():
        with (folder / file).open("wb") as stream:
            stream.truncate(size)
    listed = finish_index(folder, [{file: file_record(b"", size) for file, size in sizes.items()}], written)
    write_description(folder, Checkpoint("", folder, LLAMA_405B, {}, Progress(1), layout), listed)
    (root / TRACKER).write_text("1")
    index, manifest = (sum(f.stat().st_size for f in folder.glob(name)) / 2**20 for name in ("index-*", MANIFEST))
    print(f"saved at TP {layout.tp}, PP {layout.pp}, DP {layout.dp}: {sum(sizes.values()) / 1e12:.1f} TB", end=" ")
    print(f"in {len(sizes):,} files and {count:,} boxes; index {index:.0f} MiB, manifest {manifest:.1f} MiB")


def status_mib(key: str) -> float:
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def load(root: Path, tp: int, pp: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=RANK, world_size=WORLD, store=FakeStore())
    config, model = ParallelConfig(tp, pp, zero_stage=3), Transformer(LLAMA_405B, LENGTH, "bfloat16")
    mesh = Mesh(model.layout(config, WORLD), torch.device("meta"), backend="fake", sharding=config)
    owned = Engine(model, mesh, config, OptimizerConfig(), REFERENCE).parameters.owned()
    wanted = [(name, box, torch.ones(box.size)) for name, box, _ in owned]
    # Forgets the peak so far.
    Path("/proc/self/clear_refs").write_text("5")
    idle, started = status_mib("VmRSS"), time.perf_counter()

    def so_far() -> str:
        return f"{time.perf_counter() - started:.2f} s and {status_mib('VmHWM') - idle:.0f} MiB"

    checkpoint = open_checkpoint(root)
    checkpoint.check_files(RANK, WORLD)
    opened = so_far()
    checkpoint.read_all(wanted)
    loaded, size = so_far(), sum(tensor.nbytes for _, _, tensor in wanted) / 2**20
    assert not any(tensor.any() for _, _, tensor in wanted), "a box was not filled"
    print(f"rank {RANK} at TP {tp}, PP {pp}: open in {opened}; with its {size:.0f} MiB of tensors read, {loaded}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--pp", type=int, default=16)
    options = parser.parse_args()
    print(f"{count_parameters(LLAMA_405B) / 1e9:.1f}B parameters")
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch), Transformer(LLAMA_405B, LENGTH).layout(ParallelConfig(options.tp, options.pp), WORLD))
        for tp, pp in ((options.tp, options.pp), (4, 8)):
            # In a new process, which has no freed memory to use again.
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                fresh.apply(load, (Path(scratch), tp, pp))


if __name__ == "__main__":
    main()
