"""All features together: random runs, stopped under one layout and resumed under another, against one process."""

import functools
import itertools
import json
import math
import random
import tempfile
from pathlib import Path
from typing import Any

import pytest

from anyshard.checkpoint.huggingface.read import huggingface_assets
from anyshard.config.experts import LOSSES
from drills.additions import assert_same_terms, draw_additions, draw_teachers_layout
from drills.hosted_features import as_hosted
from drills.seeds import check_seeds, seed_parser
from tests.support.models import DECODERS, MODELS, save_tiny_model
from tests.support.runs import Run, assert_identical, assert_same_steps, run
from tests.support.tokenizers import VOCAB_SIZE, write_bert_tokenizer, write_tokenizer

LAYERS, STEPS = 4, 3
DECODER_TASKS = {
    "causal": ("documents", {}),
    "documents apart": ("documents", {"reset_attention_mask": True, "reset_position_ids": True, "eod_mask_loss": True}),
    "prefix-lm": ("documents", {"objective": "prefix-lm", "loss_on_targets_only": True}),
    "span-corruption": ("documents", {"objective": "span-corruption", "vocab_extra_ids": 8}),
    "sft": ("pairs", {}),
    "multitask": ("pairs", {"prefixlm": True, "norm_target_loss": True}),
    "chat": ("pairs", {"apply_chat_template": True, "no_packing": True, "seq_length": 60}),
    "new tokens": ("pairs", {"add_tokens": ["the", "<new>"], "eos_token": "<new>"}),
    "each reply": ("pairs", {"apply_chat_template": True, "split_turns": True, "seq_length": 60}),
    "reward": ("preferences", {"objective": "reward"}),
    "dpo": ("preferences", {"objective": "dpo"}),
    "orpo": ("preferences", {"objective": "orpo"}),
    "simpo": ("preferences", {"objective": "simpo"}),
    "kto": ("verdicts", {"objective": "kto"}),
}
ENCODER_TASKS = {
    "masked-lm": ("documents", {"objective": "masked-lm"}),
    "classification": ("classes", {"objective": "classification", "input_key": "text", "target_key": "label"}),
}


def write_data(folder: Path) -> None:
    draw = random.Random(0)

    def words() -> str:
        return " ".join(draw.choices(["the", "an", "in", "her", "a", "thin"], k=draw.randint(1, 3))) + "."

    makers = {
        "documents": lambda: {"text": " ".join(words() for _ in range(draw.randint(2, 5)))},
        "pairs": lambda: {"prompt": words(), "completion": words()},
        "preferences": lambda: {"prompt": words(), "chosen": words(), "rejected": "no " + words()},
        "classes": lambda: {"text": words(), "label": draw.randrange(3)},
        "verdicts": lambda: {"prompt": words(), "completion": words(), "label": draw.random() < 0.5},
    }
    for name, make in makers.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(make()) + "\n" for _ in range(40)))


def model_folder(folder: Path, family: str) -> Path:
    path = folder / family
    if not path.exists():
        depth = "n_layer" if family == "bloom" else "num_hidden_layers"
        save_tiny_model(family, path, vocab_size=VOCAB_SIZE, **{depth: LAYERS})
        (write_tokenizer if family in DECODERS else write_bert_tokenizer)(path)
    return path


def draw_layout(draw: random.Random, fixed: tuple[int, int] | None = None) -> tuple[dict[str, Any], int]:
    """fixed: the TP and CP, if they may not be drawn."""
    grids = [
        grid for grid in itertools.product(range(1, 5), range(1, 5), range(1, 4), range(1, 5)) if math.prod(grid) <= 4
    ]
    tp, cp, pp, dp = draw.choice([grid for grid in grids if fixed in (None, grid[:2])])
    schedules = ["1f1b", "gpipe", "zero-bubble", "varuna"] + ["interleaved"] * (2 * pp <= LAYERS)
    switches = ("sequence_parallel", "use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
    switches += ("tp_comm_overlap", "overlap_p2p_communication", "async_save")
    switches += ("optimizer_cpu_offload", "activation_cpu_offload")
    flags = {"tp": tp, "cp": cp, "pp": pp, "pipeline_schedule": draw.choice(schedules)}
    flags |= {"micro_batch_size": draw.randint(1, 5), "recompute_granularity": draw.choice([None, "full", "selective"])}
    flags |= {"ddp_bucket_size": draw.choice([3000, 10**7])} | {name: draw.random() < 0.5 for name in switches}
    if cp * dp > 1 and draw.random() < 0.6:
        flags |= {"zero_stage": draw.choice([2, 3, 3]), "keep_gathered": draw.choice([None, False, True])}
    if cp * dp == 4:
        flags["shard_size"] = draw.choice([None, 2])
    return flags, tp * cp * pp * dp


def draw_balancing(draw: random.Random, moves_bias: bool) -> dict[str, Any]:
    kinds = [kind for kind in LOSSES if draw.random() < 0.4]
    flags: dict[str, Any] = {"moe_router_load_balancing_type": kinds, "moe_aux_loss_coeff": [0.1] * len(kinds)}
    flags |= {"moe_aux_loss_samples": draw.randint(1, 3), "moe_z_loss_coeff": draw.choice([0, 0.01])}
    return flags | ({"moe_router_bias_update_rate": 0.01} if moves_bias else {})


def draw_tuning(draw: random.Random, data: Path) -> dict[str, Any]:
    """Frozen tensors, a moving average, and a blend. Layer 3 always trains."""
    flags: dict[str, Any] = {}
    if draw.random() < 0.4:
        patterns = ["embedding.*", "layers.0.*", "layers.0-2.*", "@gain", "layers.1-2.*[ey].weight", "layers.2.*[ep].*"]
        flags["freeze"] = draw.sample(patterns, draw.randint(1, 3))
    if draw.random() < 0.3:
        flags |= {"ema_decay": 0.6, "ema_warmup": draw.random() < 0.5}
    if draw.random() < 0.3:
        if not (other := data.with_stem(f"more-{data.stem}")).exists():
            other.write_text("".join(reversed(data.read_text().splitlines(keepends=True)[5:])))
        flags["data_path"] = [2, data, 1, other]
    return flags


def assert_same_tuning(steps: list[dict[str, Any]], tensors: dict[str, Any], expected: Run) -> None:
    for step, wanted in zip(steps, expected.steps):
        ours, theirs = ({key: value for key, value in record.items() if "loss/" in key} for record in (step, wanted))
        assert ours == pytest.approx(theirs, rel=1e-4)
    wanted = expected.tensors()
    assert tensors.keys() == wanted.keys()
    for name in (name for name in wanted if name.startswith("ema/")):
        # Adam magnifies rounding in some weights, and their average can be no nearer than they are.
        gaps = [float((tensors[key] - wanted[key]).norm()) for key in (name, name.removeprefix("ema/"))]
        assert gaps[0] <= 3 * gaps[1] + 1e-6 * float(wanted[name].norm()), name


def check(seed: int, folder: Path, triton: bool = False, hosted: bool = False) -> None:
    """Raise if the run that this seed draws depends on its layouts. `folder` holds the files of `write_data`."""
    draw = random.Random(seed)
    family = "llama" if hosted else draw.choice(list(MODELS))
    tasks = DECODER_TASKS if family in DECODERS else ENCODER_TASKS
    if "linear_attention" in MODELS[family][1].get("layer_types", ()):
        tasks = {name: task for name, task in tasks.items() if name not in ("prefix-lm", "multitask")}
    data, task = draw.choice(list(tasks.values()))
    config = {"hf_model": model_folder(folder, family), "data_path": folder / f"{data}.jsonl", "seq_length": 33, **task}
    config |= {
        "optimizer": draw.choice(["adam", "sgd", "lamb", "muon"]),
        "lr": 1e-3,
        "seed": seed,
        "train_iters": STEPS,
    }
    config |= {"global_batch_size": draw.choice([2, 5]), "lora_rank": draw.choice([None, None, None, 2])}
    config |= {name: draw.choice([0, 0.1]) for name in ("attention_dropout", "hidden_dropout")}
    config["param_groups"] = draw.choice([(), (), ("*.query.*,layers.2.*:lr-mult=0.5,wd-mult=3",)])
    config |= {"quiet": True, "threads": 1, "device": "cpu"}
    (first, before), bitwise, stop = draw_layout(draw), draw.random() < 0.25, draw.randint(1, STEPS - 1)
    second, after = draw_layout(draw, (first["tp"], first["cp"]) if bitwise else None)
    first["kernels"], second["kernels"] = (draw.choice(["auto", "reference"]) for _ in range(2))
    if triton:
        draw.choice([first, second])["kernels"] = "triton"
    if draw.random() < 0.15:
        # FP8 magnifies any last bit. So the micro-batches, shards, kernels and weights stay fixed.
        config |= {"fp8": True, "micro_batch_size": first["micro_batch_size"], "lr": 0}
        same = {"tp": 1, "cp": 1, "micro_batch_size": first["micro_batch_size"], "kernels": "auto"}
        first, second, before, after = first | same, second | same, first["pp"], second["pp"]
    if draw.random() < 0.2:
        config |= {"global_batch_size": None, "step_batch_size_schedule": "0:2 100:5"}
    if family in DECODERS and not config["lora_rank"]:
        config["mtp_num_layers"] = draw.choice([None, None, None, 1, 2])
        if not any("expert" in key for key in MODELS[family][1]) and draw.random() < 0.2:
            config |= {"moe_use_upcycling": True, "num_experts": 4, "moe_upcycling_granularity": draw.choice([1, 2])}
    # Drawn apart, so that a seed keeps the rest of its run.
    config |= draw_tuning(random.Random(f"tuning {seed}"), folder / f"{data}.jsonl")
    more, model_of = random.Random(f"additions {seed}"), functools.partial(model_folder, folder)
    config |= draw_additions(more, config, folder, model_of, family in DECODERS)
    if "teacher_model" in config and not (bitwise or "fp8" in config):
        first, second = first | draw_teachers_layout(more, before), second | draw_teachers_layout(more, after)
    experts = huggingface_assets(str(config["hf_model"]))[0].experts
    if hosted:
        as_hosted(random.Random(f"hosted {seed}"), folder, config, (first, second))
    kept = {name: first[name] for name in ("tp", "cp", "micro_batch_size", "sequence_parallel", "kernels")}
    if experts or "num_experts" in config:
        config |= draw_balancing(draw, bool(experts and experts.bias and not config["lora_rank"]))
        stages = [before // first["pp"], after // second["pp"]]
        for layout, ranks in zip((first, second), stages):
            layout["ep"] = draw.choice([size for size in range(1, 5) if ranks % size == 0])
        kept["ep"] = math.gcd(first["ep"], stages[1])
    if bitwise:
        first, second = (layout | kept | {"bitwise": True} for layout in (first, second))
    with tempfile.TemporaryDirectory(dir=folder) as save:
        try:
            steps = run(config | first | {"save": save, "exit_interval": stop}, before).steps
            resumed = run(config | second | {"save": save}, after)
            tensors = resumed.tensors()
            if bitwise:
                exact = run(config | kept | {"bitwise": True})
                assert_identical(tensors, exact.tensors())
            # --bitwise cuts a batch into other micro-batches, and FP8's scales follow those.
            expected = exact if bitwise and "fp8" in config else run(config)
            assert_same_steps(steps + resumed.steps, expected.steps)
            assert_same_terms(steps + resumed.steps, expected.steps)
            assert_same_tuning(steps + resumed.steps, tensors, expected)
        except Exception as error:
            error.add_note(f"seed {seed}: {config}\nuntil step {stop} on {before}: {first}\nthen on {after}: {second}")
            raise


def main() -> int:
    parser = seed_parser(__doc__, draws=300)
    parser.add_argument("--triton", action="store_true", help="Run one half of each draw under TRITON_INTERPRET=1.")
    parser.add_argument("--hosted", action="store_true", help="Draw classes of transformers, not built-in models.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        return check_seeds(options, lambda seed: check(seed, Path(folder), options.triton, options.hosted))


if __name__ == "__main__":
    raise SystemExit(main())
