"""Check that a change to the code changes no bit of any result, on this CPU.

python -m drills.same_bits OTHER

OTHER is a checkout of the earlier commit. Both train the same runs through the public API, and every record of the
metrics and every saved tensor must be equal. The earlier results are kept in OTHER, and reused.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from drills.features import model_folder, write_data
from examples.unet import make_task
from tests.support.alignment import REWARDS
from tests.support.runs import AWKWARD, GPT2
from tests.support.tasks import noisy_task, normed_task, tied_task

TASKS = {"unet": make_task, "tied": tied_task, "noisy": noisy_task, "normed": normed_task}
LAYOUTS: dict[int, list[dict[str, Any]]] = {
    1: [{}, {"recompute_granularity": "full", "micro_batch_size": 2}, {"bf16": True}],
    2: [
        {"tp": 2, "sequence_parallel": True, "recompute_granularity": "selective"},
        {"pp": 2, "pipeline_schedule": "zero-bubble", "recompute_granularity": "full"},
        {"use_distributed_optimizer": True, "ddp_bucket_size": 3000},
    ],
    4: [{"tp": 2, "pp": 2, "pipeline_schedule": "interleaved"}, {"pp": 2, "pipeline_schedule": "varuna"}, {"tp": 4}],
}


def runs(folder: Path) -> dict[str, dict[str, Any]]:
    common = {"train_iters": 3, "lr": 3e-3, "global_batch_size": 5, "quiet": True, "threads": 1, "device": "cpu"}
    stored = common | {"seq_length": 33, "hf_model": folder / "llama", "data_path": folder / "pairs.jsonl"}
    rewarded = {"reward_function": f"{REWARDS}:letters", "max_new_tokens": 6, "algorithm": "ppo"}
    return {
        "awkward": AWKWARD | common | {"global_batch_size": 7},
        "lamb": AWKWARD | common | {"optimizer": "lamb", "qk_layernorm": True, "window_size": "5,0"},
        "gpt2": GPT2 | common | {"optimizer": "sgd", "init_method_xavier_uniform": True},
        "parallel": stored | {"hf_model": folder / "falcon-40b", "split": "80,20"},
        "bert": stored | {"hf_model": folder / "bert", "data_path": folder / "documents.jsonl"},
        "lora": stored | {"lora_rank": 2, "lora_dropout": 0.1, "add_tokens": ["<new>"], "eos_token": "<new>"},
        "dpo": stored | {"data_path": folder / "preferences.jsonl"},
        "ppo": stored | rewarded,
    } | {name: common | {"eval_interval": 2, "global_batch_size": 6} for name in TASKS}


def digest_of(name: str, config: dict[str, Any]) -> dict[str, Any]:
    records: list[dict[str, Any]] = []
    callbacks = [lambda _, record: records.append(record)]
    if name in TASKS:
        trainer: anyshard.Trainer = anyshard.TaskTrainer(config, TASKS[name](), callbacks)
    else:
        trainer = (anyshard.RlTrainer if name == "ppo" else anyshard.Trainer)(config, callbacks)
    with trainer:
        trainer.train()
    saved, tensors = open_checkpoint(config["save"]), hashlib.sha256()
    for model in (saved, *saved.companions.values()):
        for tensor in sorted(model.pieces):
            tensors.update(tensor.encode() + model.read(tensor).double().numpy().tobytes())
    figures = [{key: value for key, value in r.items() if "seconds" not in key and key != "path"} for r in records]
    return {"records": figures, "tensors": tensors.hexdigest()}


def train_all(folder: Path, saves: Path, processes: int) -> dict[str, Any]:
    results = {}
    for name, config in runs(folder).items():
        for number, layout in enumerate(LAYOUTS[processes]):
            if name not in TASKS or "tp" not in layout:
                save = saves / f"{name}-{processes}-{number}"
                results[f"{name} on {processes}: {layout}"] = digest_of(name, config | layout | {"save": save})
    return results


def record(folder: Path, saves: Path) -> dict[str, Any]:
    results = train_all(folder, saves, 1)
    for processes in (2, 4):
        results |= anyshard.spawn(train_all, processes, folder, saves, processes)[0]
    return json.loads(json.dumps(results))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.other.resolve() / "same-bits"
    folder.mkdir(exist_ok=True)
    if options.record:
        write_data(folder)
        for family in ("llama", "falcon-40b", "bert"):
            model_folder(folder, family)
    elif not (folder / "results.json").exists():
        earlier = os.environ | {"PYTHONPATH": f"{folder.parent / 'src'}{os.pathsep}{folder.parent}"}
        subprocess.run([sys.executable, __file__, "--record", options.other], env=earlier, check=True)
    with tempfile.TemporaryDirectory() as saves:
        results = record(folder, Path(saves))
    if options.record:
        (folder / "results.json").write_text(json.dumps(results))
        return 0
    expected = json.loads((folder / "results.json").read_text())
    differing = [name for name in expected if results[name] != expected[name]]
    print(*differing, f"{len(expected) - len(differing)} of {len(expected)} runs are the same, bit for bit", sep="\n")
    return bool(differing)


if __name__ == "__main__":
    raise SystemExit(main())
