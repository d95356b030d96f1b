"""Open and read the largest released mixtures of experts, whose files here are sparse and hold zeros.

python -m benchmarks.releases [--models Kimi-K2 ...] [--folder DIR]

Each is opened at full size, and two experts of a layer are read and expanded. The export is of a copy with
as many tensors but narrow ones, so it shows the cost of their number. Times are processor seconds.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.checkpoint.huggingface.write import export_dtype, huggingface_views, write_huggingface
from anyshard.checkpoint.tensorfile import TensorFileWriter
from anyshard.layout.boxes import Box, Shape
from tests.support.releases import RELEASES

TENSORS_IN_A_FILE = 1000
NARROWED = ("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank")


def as_stored(name: str, shape: Shape, method: str | None) -> dict[str, tuple[Shape, torch.dtype]]:
    if method == "fp8" and "_proj" in name:
        blocks = tuple(math.ceil(size / 128) for size in shape)
        return {name: (shape, torch.float8_e4m3fn), name + "_scale_inv": (blocks, torch.float32)}
    if method == "mxfp4" and len(shape) == 3:
        blocks = shape[0], shape[2], shape[1] // 32
        return {name + "_blocks": ((*blocks, 16), torch.uint8), name + "_scales": (blocks, torch.uint8)}
    return {name: (shape, export_dtype(name, torch.bfloat16))}


def write_sparse(folder: Path, config: dict[str, Any]) -> int:
    """Return the number of stored tensors."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    method, places = config.get("quantization_config", {}).get("quant_method"), {}
    views = huggingface_views(open_huggingface(str(folder)).transformer)
    stored = [item for name, view in views.items() for item in as_stored(name, view.shape, method).items()]
    for start in range(0, len(stored), TENSORS_IN_A_FILE):
        path = folder / f"model-{start}.safetensors"
        writer = TensorFileWriter(path, dict(stored[start : start + TENSORS_IN_A_FILE]))
        with path.open("r+b") as file:
            file.write(writer.header)
            file.truncate(writer.size)
        places |= dict.fromkeys(writer.entries, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return len(stored)


def measure(name: str, folder: Path) -> str:
    tensors = write_sparse(folder / "whole", RELEASES[name])
    start = time.process_time()
    source = open_huggingface(str(folder / "whole"))
    opening = time.process_time() - start
    weight = f"layers.{source.transformer.num_layers - 1}.experts.gate_up.weight"
    share = Box.whole(source.shape(weight)).narrow(0, range(2, 4))
    start = time.process_time()
    source.read(weight, share)
    rate = share.numel / (time.process_time() - start)
    narrow = {key: 32 for key in NARROWED if key in RELEASES[name]} | {"quantization_config": {}}
    write_sparse(folder / "narrow", RELEASES[name] | narrow)
    source, start = open_huggingface(str(folder / "narrow")), time.process_time()
    write_huggingface(source, folder / "export")
    return f"{name:<16}{tensors:>9}{opening:>8.1f}{rate / 1e6:>20.0f}{time.process_time() - start:>10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["gpt-oss-20b", "DeepSeek-V3", "Kimi-K2"], choices=RELEASES)
    parser.add_argument("--folder", help="where to write; the default is the temporary folder")
    options = parser.parse_args()
    print(f"{'model':<16}{'tensors':>9}{'open s':>8}{'million weights/s':>20}{'export s':>10}")
    for name in options.models:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            print(measure(name, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
