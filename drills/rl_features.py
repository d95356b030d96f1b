"""The features of RL together: random runs, stopped under one layout and resumed under another, against one process."""

import random
import tempfile
from pathlib import Path
from typing import Any

import pytest

import anyshard
from anyshard.alignment.algorithm import SHIPPED
from drills.features import LAYERS, draw_balancing, draw_layout
from drills.seeds import check_seeds, seed_parser
from tests.support.alignment import QUESTIONS, REWARDS, save_chat_model, write_records
from tests.support.lagging import steps_of

STEPS = 3
DENSE, MIXTURES = ("llama", "gemma2", "qwen3.5"), ("mixtral", "qwen3-moe", "deepseek-v3", "gpt-oss")
COMPARED = ("reward", "completion_length", "turns", "left_out", "lag", "kl", "entropy", "loss", "grad_norm")


class Echo:
    """Answers with the reply's length, and now and then fails."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.turns = 0

    def step(self, reply: str) -> tuple[list[dict[str, str]], float, bool]:
        self.turns += 1
        code = sum(map(ord, reply))
        if self.turns == 2 and code % 5 == 1:
            raise ValueError("the tool broke")
        return [{"role": "user", "content": str(len(reply))}], code % 7 / 7, code % 3 == 0


def model_folder(folder: Path, family: str, seed: int = 0) -> Path:
    if not (path := folder / f"{family}-{seed}").exists():
        save_chat_model(path, family, seed=seed, num_hidden_layers=LAYERS, max_position_embeddings=256)
    return path


def draw_run(draw: random.Random, folder: Path, algorithm: str) -> dict[str, Any]:
    """Return the flags that decide the result."""
    family, prompts = draw.choice(DENSE + MIXTURES), [{"q": question} for question in QUESTIONS]
    flags: dict[str, Any] = {"hf_model": model_folder(folder, family), "algorithm": algorithm, "input_key": "q"}
    flags |= {"data_path": write_records(folder / "prompts.jsonl", prompts), "reward_function": f"{REWARDS}:letters"}
    # Adam would magnify rounding until it tipped a draw, from which two runs part ways.
    flags |= {"optimizer": "sgd", "lr": 0.01, "train_iters": STEPS, "quiet": True, "threads": 1, "device": "cpu"}
    flags |= {"global_batch_size": draw.choice([2, 5]), "samples_per_prompt": draw.choice([2, 3]), "max_new_tokens": 4}
    flags |= {"minibatches": draw.choice([1, 1, 2]), "rollout_epochs": draw.choice([1, 1, 2])}
    flags |= {"rollout_lag": draw.choice([0, 1, 2]), "lora_rank": draw.choice([None, None, 2])}
    flags |= {"entropy_coef": draw.choice([0, 0.1]), "overlong_buffer": draw.choice([0, 2])}
    flags |= {"mask_truncated": draw.random() < 0.3, "temperature": draw.choice([1, 0.7])}
    if draw.random() < 0.5:
        flags |= {"environment": f"{__file__}:Echo", "max_turns": 3, "apply_chat_template": True, "seq_length": 200}
    if algorithm == "distill":
        flags |= {"teacher_model": model_folder(folder, draw.choice(DENSE + MIXTURES), 1), "reward_function": None}
    if family in MIXTURES:
        flags["replay_routing"] = draw.random() < 0.6
        flags |= draw_balancing(draw, False) if draw.random() < 0.3 else {}
    return flags


def draw_placement(draw: random.Random, run: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Return the layouts of all of a run's models, and its processes."""
    flags, ranks = draw_layout(draw)
    roles = ["generator", "reference", *{"ppo": ["value"], "distill": ["teacher"]}.get(run["algorithm"], [])]
    if "replay_routing" in run:
        flags["ep"] = draw.choice([size for size in range(1, 5) if ranks // flags["pp"] % size == 0])
    if ranks < 4 and draw.random() < 0.4:
        flags["rollout_ranks"] = draw.randint(1, 4 - ranks)
        roles.remove("generator")
    for role in roles:
        if draw.random() < 0.5:
            flags[f"{role}_{draw.choice(['tp', 'pp'])}"] = draw.choice([n for n in (1, 2, 3) if ranks % n == 0])
    return flags, ranks + flags.get("rollout_ranks", 0)


def steps_on(processes: int, flags: dict[str, Any]) -> list[dict[str, Any]]:
    return steps_of(flags) if processes == 1 else anyshard.spawn(steps_of, processes, flags)[0]


def check(seed: int, folder: Path) -> None:
    """Raise if the run that this seed draws depends on its layouts. The algorithms take turns."""
    draw = random.Random(seed)
    config = draw_run(draw, folder, SHIPPED[seed % len(SHIPPED)]) | {"seed": seed}
    (first, before), (second, after) = draw_placement(draw, config), draw_placement(draw, config)
    stop = draw.randint(1, STEPS - 1)
    with tempfile.TemporaryDirectory(dir=folder) as save:
        try:
            steps = steps_on(before, config | first | {"save": save, "exit_interval": stop})
            steps += steps_on(after, config | second | {"save": save})
            expected = steps_of(config)
            for key in COMPARED:
                wanted = pytest.approx([step[key] for step in expected], rel=2e-4, abs=1e-5)
                assert [step[key] for step in steps] == wanted, (
                    f"{key} is {[step[key] for step in steps]}, not {wanted}"
                )
            gaps = [step["logprob_gap"] for step in steps if not step["lag"]]
            assert max(gaps) < 1e-4, f"logprob_gap is {gaps}"
        except Exception as error:
            error.add_note(f"seed {seed}: {config}\nuntil step {stop} on {before}: {first}\nthen on {after}: {second}")
            raise


def main() -> int:
    options = seed_parser(__doc__, draws=48).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return check_seeds(options, lambda seed: check(seed, Path(folder)))


if __name__ == "__main__":
    raise SystemExit(main())
