"""Time GRPO steps on SmolLM2-135M-Instruct against TRL's GRPOTrainer, in turns.

python -m benchmarks.grpo [--cases short long] [--rounds 2] [--model NAME]

Both train all weights in float32 with AdamW and a reference model, without gradient checkpointing. A step is all of
it: sampling, rewards, the reference's pass and the update.
short: 4 prompts x 4 samples of up to 8 tokens. long: 2 prompts x 4 samples of up to 48 tokens.
"""

import argparse
import json
import queue
import tempfile
import threading
from pathlib import Path

from benchmarks.speed.turns import Contender, Turn, race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {"short": (4, 8), "long": (2, 48)}
SAMPLES, STEPS, LR, KL = 4, 1000, 1e-6, 0.04
PEOPLE, PLACES = ("a baker", "two pilots", "an old fox", "a shy robot"), ("in Lima", "at sea", "on the moon", "at noon")
RECORDS = [
    {"prompt": [{"role": "user", "content": f"Tell a long story about {who} {where}."}]}
    for who in PEOPLE
    for where in PLACES
]


def length(prompts: list, completions: list, *records: list, **columns: list) -> list[float]:
    return [float(len(text if isinstance(text, str) else text[0]["content"])) for text in completions]


def with_anyshard(model: str, folder: str, prompts: int, new_tokens: int) -> Turn:
    import anyshard

    (data := Path(folder, "prompts.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    trainer = anyshard.RlTrainer(
        {"hf_model": model, "data_path": data, "reward_function": f"{__file__}:length", "quiet": True}
        | {"global_batch_size": prompts, "samples_per_prompt": SAMPLES, "max_new_tokens": new_tokens}
        | {"train_iters": STEPS, "lr": LR, "kl_coef": KL}
    )

    def turn() -> float:
        trainer.step()
        return 1

    return turn


def with_trl(model: str, folder: str, prompts: int, new_tokens: int) -> Turn:
    import datasets
    import transformers
    import trl

    orders, finished = queue.SimpleQueue(), queue.SimpleQueue()

    class Pause(transformers.TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            finished.put(1)
            orders.get()

    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "max_steps": STEPS}
    settings |= {"per_device_train_batch_size": prompts * SAMPLES, "num_generations": SAMPLES}
    settings |= {"max_completion_length": new_tokens, "learning_rate": LR, "beta": KL}
    args = trl.GRPOConfig(folder, model_init_kwargs={"dtype": "float32"}, **settings)
    trainer = trl.GRPOTrainer(model, length, args, datasets.Dataset.from_list(RECORDS), callbacks=[Pause()])
    # Its own loop runs untouched, and waits between steps.
    threading.Thread(target=trainer.train, daemon=True).start()
    finished.get(timeout=600)

    def turn() -> float:
        orders.put(1)
        return finished.get(timeout=600)

    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["short"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--model", default=MODEL, help="a name or an absolute path; default: %(default)s")
    arguments = parser.parse_args()
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            kinds = {"anyshard": with_anyshard, "TRL": with_trl}
            given = arguments.model, folder, *CASES[case]
            contenders = [Contender(name, prepare, given) for name, prepare in kinds.items()]
            results = race(contenders, arguments.rounds)
        times = (f"{name} {1 / r.rate:5.2f} s, {r.peak_bytes[0] / 2**30:.1f} GiB" for name, r in results.items())
        print(f"{case:6}", *times, f"{results['anyshard'].speedup_over(results['TRL']):.2f}x", sep="   ", flush=True)


if __name__ == "__main__":
    main()
