"""What a draw of `features` adds to its run: the z-loss, a teacher, and the manual's extensions."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tests.support.extensions import write_examples

_TERMS = ("z_loss", "divergence", "lm_loss", "entropy", "example_loss")


def draw_additions(
    draw: random.Random, config: dict[str, Any], folder: Path, model_folder: Callable[[str], Path], causal: bool
) -> dict[str, Any]:
    """config: the rest of the run. causal: whether its model is a decoder."""
    objective, flags, names = config.get("objective"), dict[str, Any](), []
    plain = causal and objective is None
    if plain and not {"add_tokens", "prefixlm"} & config.keys() and draw.random() < 0.35:
        others = [name for name in ("llama", "gemma2", "pythia", "mixtral") if name != config["hf_model"].name]
        flags |= {"objective": "distill", "teacher_model": model_folder(draw.choice(others)), "mtp_num_layers": None}
        flags |= {"distill_loss": draw.choice(["forward-kl", "reverse-kl", "jsd"])}
        flags |= {"distill_temperature": draw.choice([1, 2]), "distill_ce_weight": draw.choice([0, 0.3])}
    elif plain and not config.get("mtp_num_layers") and draw.random() < 0.2:
        names.append("by_example")
    if objective not in ("reward", "classification"):
        if "by_example" not in names and draw.random() < 0.25:
            flags["z_loss_coeff"] = 0.01
        if draw.random() < 0.25:
            names.append("confidence")
    if draw.random() < 0.25:
        names.append("lion" if config["lora_rank"] else draw.choice(["lion", "polar"]))
        flags["optimizer"] = "adam"
    if not (config["lora_rank"] or "num_experts" in config) and draw.random() < 0.25:
        names.append("gated_conv")
    if draw.random() < 0.15:
        names.append("spikes")
    files = write_examples(folder)
    return flags | {"extension": [files[name] for name in names]}


def draw_teachers_layout(draw: random.Random, processes: int) -> dict[str, Any]:
    sizes = range(1, processes + 1)
    tp, pp = draw.choice([(None, None), *((tp, pp) for tp in sizes for pp in sizes if processes % (tp * pp) == 0)])
    return {"teacher_tp": tp, "teacher_pp": pp, "teacher_fsdp": draw.choice([None, False, True])}


def assert_same_terms(steps: list[dict[str, Any]], expected: list[dict[str, Any]]) -> None:
    for step, wanted in zip(steps, expected):
        ours, theirs = ({key: record[key] for key in _TERMS if key in record} for record in (step, wanted))
        assert ours == pytest.approx(theirs, rel=1e-4)
