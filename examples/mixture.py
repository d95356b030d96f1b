"""Pretrain a small mixture of experts on a text file with Muon, and change the expert parallelism on the way.

    python -m examples.mixture TEXT_FILE --output FOLDER

FOLDER gets the metrics, a picture of the loss and the experts' load, and the checkpoints.
"""

import json
from pathlib import Path

from examples.pretrain import anyshard, parse_arguments, write_tokenizer

LAYOUTS = ["--ep 1", "--ep 2 --fsdp", "--ep 3"]
MODEL = """
    --num-layers 4 --hidden-size 96 --num-attention-heads 4 --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0 --seq-length 64
    --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 64
"""
TRAINING = """
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001
    --optimizer muon --muon-momentum 0.95 --muon-use-nesterov --muon-extra-scale-factor 0.2
    --lr 0.01 --lr-decay-style cosine --lr-warmup-fraction 0.1 --weight-decay 0.1 --global-batch-size 16
    --split 95,5,0 --eval-iters 10 --log-interval 100
"""


def train(text: Path, folder: Path, steps_per_layout: int, layouts: list[str] = LAYOUTS) -> list[str]:
    """Return a table of where the run stood at the end of each layout."""
    metrics = folder / "mixture.jsonl"
    write_tokenizer(text, folder / "tokenizer")
    flags = [*MODEL.split(), *TRAINING.split(), "--tokenizer-model", folder / "tokenizer", "--data-path", text]
    flags += ["--train-iters", steps_per_layout * len(layouts), "--save", folder / "checkpoints"]
    flags += ["--eval-interval", steps_per_layout, "--exit-interval", steps_per_layout, "--metrics-file", metrics]
    for layout in layouts:
        # The same command each time. The experts and their momentum go to whichever ranks now hold them.
        anyshard("train", *flags, *layout.split())
    anyshard("plot", metrics, "--output", folder / "mixture.png", "--smooth", 9, "--dpi", 72)

    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    steps = {record["iteration"]: record for record in records if "loss" in record}
    held_out = {record["iteration"]: record["valid_loss"] for record in records if "valid_loss" in record}
    table = [f"{'step':>5}  {'layout':<16}{'held-out loss':>13}{'fullest expert':>16}"]
    for number, layout in enumerate(layouts, start=1):
        last = number * steps_per_layout
        table.append(f"{last:>5}  {layout:<16}{held_out[last]:>13.4f}{steps[last]['expert_load_max']:>15.2f}x")
    return table


if __name__ == "__main__":
    args = parse_arguments(__doc__, Path("mixture"))
    print(*train(args.text, args.output, args.steps_per_layout), sep="\n")
