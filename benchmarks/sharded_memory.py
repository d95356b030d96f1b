"""The peak memory of a rank under --fsdp, for a class of transformers and for a user's module built on meta.

A peak runs from before the model is built to the end of two steps, and leaves out what the imports take. With the
matrices frozen there is hardly anything but weights, so a rank that ever held them all would show. Needs Linux.
"""

import argparse
import importlib
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyshard

WIDTH, BLOCKS = 768, 30
FLAGS = {"global_batch_size": 4, "micro_batch_size": 1, "train_iters": 2, "lr": 1e-5, "quiet": True, "threads": 1}
TEXT = {"model_impl": "transformers", "mock_data": True, "seq_length": 32, "device": "cpu"}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cut, self.norm = anyshard.CutPoint(), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cut(x)
        return x + self.down(F.gelu(self.up(self.norm(x))))


def build() -> nn.Module:
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(8, WIDTH), *(Block() for _ in range(BLOCKS)), nn.Linear(WIDTH, 8))


def restore(model: nn.Module, x: Tensor) -> Tensor:
    return F.mse_loss(model(x), x)


def status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak(flags: dict[str, Any]) -> tuple[int, int]:
    """Return this rank's peak, and the size of the weights that it holds."""
    hosted = "hf_model" in flags
    for module in ("transformers.models.auto.modeling_auto", "transformers.modeling_utils") if hosted else ():
        importlib.import_module(module)
    importlib.import_module("torch._dynamo")
    task = anyshard.Task(build, list(torch.ones(8, 32, 8)), loss=restore)
    make = anyshard.Trainer if hosted else lambda flags: anyshard.TaskTrainer(flags, task)
    before = status("VmRSS")
    with make(flags) as trainer:
        for _ in range(FLAGS["train_iters"]):
            trainer.step()
        used = status("VmHWM") - before
        return used, sum(held.tensor.nbytes for held in trainer.live_model.weights())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hf-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--only", choices=["class", "module"])
    args = parser.parse_args()
    models = {
        "class": (FLAGS | TEXT | {"hf_model": args.hf_model}, ["embedding.*", "layers.*"]),
        "module": (FLAGS | {"device": "cpu"}, ["*.up.*", "*.down.*"]),
    }
    for name, (flags, frozen) in models.items():
        if args.only not in (None, name):
            continue
        ((whole, weights),) = anyshard.spawn(peak, 1, flags)
        print(f"{name}: {weights >> 20} MiB of weights; one process peaks at {whole >> 20} MiB", flush=True)
        for label, changes, against, size in (
            ("AdamW", {}, "one process", whole),
            ("frozen", {"freeze": frozen}, "the weights", weights),
        ):
            most = max(own for own, _ in anyshard.spawn(peak, args.ranks, flags | changes | {"fsdp": True}))
            print(f"  {args.ranks} ranks, {label}: {most >> 20} MiB, {most / size:.2f} of {against}", flush=True)


if __name__ == "__main__":
    main()
