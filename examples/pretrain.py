"""Pretrain a small GPT on a text file through several layouts, beside the same model in plain transformers.

    python examples/pretrain.py TEXT_FILE --output FOLDER

Both start from the same weights and see the same samples. FOLDER gets their metrics, a picture of them, the
checkpoints and the trained model.
"""

import argparse
import contextlib
import io
import json
import math
import time
from pathlib import Path

import tokenizers
import torch
import torch.nn.functional as F
import transformers

from anyshard.cli.main import main as anyshard_main

LAYOUTS = [
    "--tp 1",
    "--tp 2 --sequence-parallel",
    "--pp 2 --pipeline-schedule interleaved",
    "--nproc-per-node 2 --use-distributed-optimizer",
    "--tp 2 --pp 2",
]
MODEL = "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --hidden-dropout 0 --attention-dropout 0"
BATCH, LENGTH, VOCABULARY, LR, WEIGHT_DECAY = 16, 64, 512, 1e-3, 0.1


def anyshard(*words: object) -> str:
    """Run an anyshard command, and return what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if status := anyshard_main([str(word) for word in words]):
            raise SystemExit(status)
    return printed.getvalue()


def write_tokenizer(text: Path, folder: Path) -> None:
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train([str(text)], VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
    whole = tokenizers.Tokenizer.from_str(pieces.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=whole, eos_token="<|endoftext|>").save_pretrained(folder)


def train_plainly(start: Path, samples: list[dict], steps: int, metrics_file: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(start).train()
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": others, "weight_decay": 0}], weight_decay=WEIGHT_DECAY
    )
    tokens, labels = (torch.tensor([sample[key] for sample in samples]).split(BATCH) for key in ("tokens", "labels"))
    with metrics_file.open("w") as file:
        for step in range(steps):
            started, warmup = time.perf_counter(), steps // 10
            cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
            for group in optimizer.param_groups:
                group["lr"] = lr = LR * (step / warmup if step < warmup else cosine)
            loss = F.cross_entropy(model(tokens[step]).logits.flatten(0, 1), labels[step].flatten())
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            record = {"iteration": step + 1, "loss": loss.item(), "grad_norm": norm.item(), "learning_rate": lr}
            print(
                json.dumps(record | {"tokens": BATCH * LENGTH, "step_seconds": time.perf_counter() - started}),
                file=file,
            )


def losses(metrics_file: Path) -> list[float]:
    return [record["loss"] for record in map(json.loads, metrics_file.read_text().splitlines()) if "loss" in record]


def compare(text: Path, folder: Path, steps_per_layout: int, layouts: list[str] = LAYOUTS) -> list[float]:
    """Return the relative difference between the two losses at each step."""
    steps, ours, theirs = steps_per_layout * len(layouts), folder / "anyshard.jsonl", folder / "transformers.jsonl"
    write_tokenizer(text, folder / "tokenizer")
    flags = [*MODEL.split(), "--tokenizer-model", folder / "tokenizer", "--data-path", text, "--split", "95,5,0"]
    flags += f"--seq-length {LENGTH} --global-batch-size {BATCH} --lr {LR} --weight-decay {WEIGHT_DECAY}".split()
    anyshard("train", *flags, "--train-iters", 0, "--eval-iters", 0, "--quiet", "--export-hf", folder / "start")

    flags += f"--train-iters {steps} --lr-warmup-iters {steps // 10} --lr-decay-style cosine --eval-iters 10".split()
    flags += ["--eval-interval", steps_per_layout, "--exit-interval", steps_per_layout, "--log-interval", 100]
    shown = anyshard("data", "show", *flags, "--samples", steps * BATCH, "--json")
    for layout in layouts:
        # The same command each time: it finds the checkpoint in --save, and loads it under the new layout.
        saving = "--save", folder / "checkpoints", "--metrics-file", ours, "--export-hf", folder / "model"
        anyshard("train", *flags, *saving, *layout.split())

    train_plainly(folder / "start", [json.loads(line) for line in shown.splitlines()], steps, theirs)
    anyshard("plot", ours, theirs, "--output", folder / "curves.png", "--smooth", 9, "--dpi", 80)
    return [abs(a / b - 1) for a, b in zip(losses(ours), losses(theirs), strict=True)]


def parse_arguments(description: str, output: Path) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="A plain text file.")
    parser.add_argument("--output", type=Path, default=output, help="A new folder for the results.")
    parser.add_argument("--steps-per-layout", type=int, default=100)
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file.")
    if args.output.exists() and any(args.output.iterdir()):
        parser.error(f"{args.output} is not empty; name a new folder with --output.")
    if args.steps_per_layout < 1:
        parser.error("--steps-per-layout must be 1 or more.")
    return args


if __name__ == "__main__":
    args = parse_arguments(__doc__, Path("pretraining"))
    gaps = compare(args.text, args.output, args.steps_per_layout)
    print(f"Over {len(gaps)} steps, the two losses differ by at most {max(gaps):.1e} (relative).")
