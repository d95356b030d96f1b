"""Sync SmolLM2-135M in float32 from PP 2 to TP 2, against a plain send and against saving and loading.

python -m benchmarks.sync [--repeats 9] [--folder DIR]

The plain send moves, in one contiguous message for each pair of ranks, just the bytes that change rank. Where both
models share the ranks, the sync also copies the part that stays, and the plain send does not. The save is anyshard's
own, of the weights alone, and the load reads from the page cache. Each time is the best of several.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import anyshard
from anyshard import Generator, WeightSync
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.checkpoint.native.save import Saver
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.world import World
from anyshard.config.parallel import ParallelConfig
from anyshard.config.progress import Progress
from anyshard.layout.grid import Layout
from anyshard.layout.reshard import plan_reshard
from benchmarks.placing import placed_weights

MODEL = "HuggingFaceTB/SmolLM2-135M"
PIPELINED, SPLIT = Layout(pp=2, layer_split=(15, 15)), Layout(tp=2, layer_split=(30,))


def plain_send(world: World, stored: Checkpoint, first_target: int) -> tuple[Callable[[], object], int]:
    """Return the send, and the bytes that it moves in all."""
    wanted = (place._replace(rank=place.rank + first_target) for place in placed_weights(stored.architecture, SPLIT))
    elements = torch.zeros(world.size, world.size, dtype=torch.int64)
    for source, target, box in plan_reshard(placed_weights(stored.architecture, PIPELINED), wanted):
        elements[source.rank, target.rank] += box.numel * (source.rank != target.rank)
    sends, receives = (
        [(torch.ones(count), peer) for peer, count in enumerate(counts.tolist())]
        for counts in (elements[world.rank], elements[:, world.rank])
    )
    return lambda: world.host.start_exchange(sends, receives)(), 4 * int(elements.sum())


def measure(first_target: int, repeats: int, folder: Path) -> tuple[dict[str, float], int]:
    config, stored = ParallelConfig(), open_huggingface(MODEL)
    world = World(config)
    meshes = world.mesh(PIPELINED), world.mesh(SPLIT, ranks=[first_target, first_target + 1])
    source, target = (Generator(stored.architecture, m, torch.float32, config) if m.member else None for m in meshes)
    if source:
        source.load(stored)

    def timed(action: Callable[[], object]) -> float:
        world.host.all_reduce(torch.zeros(1))
        started = time.perf_counter()
        action()
        world.host.all_reduce(torch.zeros(1))
        return time.perf_counter() - started

    def through_disk() -> None:
        if source:
            about = Checkpoint("anyshard", folder, stored.architecture, {}, Progress(), PIPELINED)
            Saver(folder / "run", source.mesh.host).save(source._parameters.owned(optimizer=False), about)
        world.host.all_reduce(torch.zeros(1))
        if target:
            target.load(open_checkpoint(folder / "run"))

    syncs = []
    seconds = {"plan": timed(lambda: syncs.append(WeightSync(source, target, world)))}
    send, moved = plain_send(world, stored, first_target)
    pairs = [(timed(syncs[0].run), timed(send)) for _ in range(repeats + 1)][1:]
    seconds["sync"], seconds["send"] = map(min, zip(*pairs))
    saves = []
    for _ in range(3):
        saves.append(timed(through_disk))
        world.host.on_first(lambda: shutil.rmtree(folder / "run"))
    return seconds | {"disk": min(saves)}, moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--folder", help="where to save; default: the system's temporary folder")
    arguments = parser.parse_args()
    for name, first_target in (("same ranks", 0), ("separate ranks", 2)):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            s, moved = anyshard.spawn(measure, first_target + 2, first_target, arguments.repeats, Path(folder))[0]
        print(
            f"{name:15} {moved / 1e6:.0f} MB move   sync {s['sync'] * 1e3:.0f} ms   "
            f"plain send {s['send'] * 1e3:.0f} ms ({s['sync'] / s['send']:.2f}x)   "
            f"save and load {s['disk'] * 1e3:.0f} ms ({s['sync'] / s['disk']:.2f}x)   plan {s['plan'] * 1e3:.0f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
