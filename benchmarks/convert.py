"""Convert a synthetic checkpoint from TP 4 x PP 2 to TP 2 x PP 3, against a synced copy of its files.

python -m benchmarks.convert [--gigabytes 2] [--formats megatron-core ...] [--folder DIR]

Both sides read from the page cache and end with everything on disk. The conversion is the whole command in a new
process, so its time includes starting Python and importing torch.
"""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from anyshard.checkpoint.convert import convert
from anyshard.checkpoint.stored import Checkpoint, Piece, by_name
from anyshard.config.architecture import Architecture
from anyshard.config.convert import ConvertConfig
from anyshard.layout.boxes import Box
from anyshard.model.tensors import model_tensors

# The child reports its own high-water mark: the one that wait4 gives starts from the parent's.
COMMAND = """
import sys
from anyshard.cli.main import main
status = main(sys.argv[1:])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


def synthetic_llama(gigabytes: float) -> Checkpoint:
    """A bfloat16 model whose values are made when they are read. A layer has 88 MB, and the vocabulary 413 MB."""
    architecture = Architecture(
        num_layers=6 * max(1, round((gigabytes - 0.413) / 0.088 / 6)),
        hidden_size=2048,
        ffn_hidden_size=5632,
        num_heads=32,
        num_kv_heads=4,
        head_dim=64,
        vocab_size=50688,
        max_positions=2048,
        norm="rmsnorm",
        activation="silu",
        gated=True,
        positions="rope",
        tied=False,
        **dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias"), False),
    )
    noise = torch.randn(1 << 24).bfloat16()

    def fill(box: Box, out: torch.Tensor) -> None:
        out.copy_(noise[: box.numel].view(box.size))

    specs = model_tensors(architecture).values()
    pieces = by_name(Piece(spec.name, Box.whole(spec.shape), torch.bfloat16, fill) for spec in specs)
    return Checkpoint("anyshard", Path("synthetic"), architecture, pieces)


def synced_copy(source: Path, destination: Path) -> float:
    def copy(origin: str, target: str) -> None:
        shutil.copyfile(origin, target)
        with open(target, "rb") as file:
            os.fsync(file.fileno())

    start = time.perf_counter()
    shutil.copytree(source, destination, copy_function=copy)
    return time.perf_counter() - start


def run_conversion(source: Path, destination: Path, to: str) -> tuple[float, int]:
    """Return the command's seconds and its peak resident bytes."""
    words = ["checkpoint", "convert", str(source), str(destination), "--to", to, "--tp", "2", "--pp", "3"]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", COMMAND, *words], capture_output=True, text=True, check=True)
    return time.perf_counter() - start, int(done.stdout) * 1024


def remove(folder: Path) -> None:
    shutil.rmtree(folder)
    os.sync()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--formats", nargs="+", default=["megatron-legacy", "megatron-core", "megatron-dist", "epfllm"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; the default is the temporary folder")
    options = parser.parse_args()
    model = synthetic_llama(options.gigabytes)
    sizes = [2 * math.prod(model.shape(name)) for name in model.pieces]
    print(f"{sum(sizes) / 1e9:.2f} GB; memory limit {(2**30 + 2 * max(sizes)) / 2**20:.0f} MiB; time limit 3x the copy")
    print(f"{'format':<18}{'copy s':>8}{'convert s':>11}{'ratio':>7}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        source, out = Path(name, "source"), Path(name, "out")
        for to in options.formats:
            convert(model, source, ConvertConfig(to=to, tp=4, pp=2))
            copies, runs = [], []
            for _ in range(options.repeats):
                copies.append(synced_copy(source, out))
                remove(out)
                runs.append(run_conversion(source, out, to))
                remove(out)
            remove(source)
            copy, seconds = statistics.median(copies), statistics.median(seconds for seconds, _ in runs)
            peak = max(peak for _, peak in runs) / 2**20
            print(f"{to:<18}{copy:>8.2f}{seconds:>11.2f}{seconds / copy:>7.2f}{peak:>10.0f}", flush=True)


if __name__ == "__main__":
    main()
