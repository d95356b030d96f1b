"""Time RL steps at --rollout-lag 1 against lag 0, with an environment that waits as long as a step computes.

python -m benchmarks.lag [--cases shared apart] [--rounds 2] [--steps 6] [--turns 2]

A first run, whose environment does not wait, gives the time that a step computes. Each rollout then waits that long,
spread over its turns. The runs come one after another: a run that paused would have its waits pass for free.
shared: one process draws and trains. apart: one process trains, and one draws (--rollout-ranks 1).
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import anyshard
from tests.support.alignment import QUESTIONS, save_chat_model, write_records

CASES = {"shared": 0, "apart": 1}
SIZES = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1024, "max_position_embeddings": 256}
WARM_UPS = 2


class Waits:
    def __init__(self, record: dict[str, Any]) -> None:
        self._seconds = record["seconds"]

    def step(self, reply: str) -> tuple[list[dict[str, str]], float, bool]:
        time.sleep(self._seconds)
        return [{"role": "user", "content": "the cat"}], len(reply) / 10, False


def seconds_per_step(flags: dict[str, Any], steps: int) -> float:
    with anyshard.RlTrainer(flags) as trainer:
        for _ in range(WARM_UPS):
            trainer.step()
        started = time.perf_counter()
        for _ in range(steps):
            trainer.step()
        return (time.perf_counter() - started) / steps


def one_round(folder: Path, apart: int, steps: int, turns: int) -> list[float]:
    """Return the seconds of a step without waits, at lag 0, and at lag 1."""
    flags = {"hf_model": folder / "model", "environment": f"{__file__}:Waits", "max_turns": turns}
    flags |= {"global_batch_size": 4, "samples_per_prompt": 4, "max_new_tokens": 8, "rollout_ranks": apart}
    # The run never nears its end, so the last timed steps draw ahead as the others do.
    flags |= {"train_iters": 1000, "lr": 1e-6, "quiet": True}

    def timed(lag: int, wait: float) -> float:
        records = [{"prompt": question, "seconds": wait / turns} for question in QUESTIONS]
        data = write_records(folder / "prompts.jsonl", records)
        return anyshard.spawn(seconds_per_step, 1 + apart, flags | {"data_path": data, "rollout_lag": lag}, steps)[0]

    computing = timed(0, 0.0)
    return [computing, timed(0, computing), timed(1, computing)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=6, help="timed steps of each run")
    parser.add_argument("--turns", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        save_chat_model(Path(name, "model"), stop_ids=0, **SIZES)
        for case in arguments.cases:
            rounds = [
                one_round(Path(name), CASES[case], arguments.steps, arguments.turns) for _ in range(arguments.rounds)
            ]
            computing, in_turns, ahead = map(statistics.median, zip(*rounds))
            ratio = statistics.median(each[2] / each[1] for each in rounds)
            print(
                f"{case:7} no wait {computing:.2f} s   lag 0 {in_turns:.2f} s   lag 1 {ahead:.2f} s   {ratio:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
