"""anyshard eval"""

import dataclasses
import json

from anyshard.cli.usage import ONLY_FOR_TRAINING, JsonFlag, Usage, names_of, print_help, wants_help
from anyshard.config.benchmarks import BenchmarkConfig
from anyshard.config.data import DataConfig, TokenizerConfig
from anyshard.config.losses import DistillationConfig
from anyshard.config.model import ModelConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.config.planner import PlannerConfig
from anyshard.config.preference import PreferenceConfig
from anyshard.config.train import TrainConfig
from anyshard.launch.jobs import evaluate

USAGE = Usage(
    "eval (--load DIR | --hf-model NAME) (--data-path PATH | --lm-eval-tasks TASK) [--json] FLAGS",
    (JsonFlag,),
    borrowed={
        *names_of(BenchmarkConfig) - {"lm_eval_interval"},
        *("hf_model", "load", "ckpt_step", "true_vocab_size", "ignore_checkpoint_args", "max_position_embeddings"),
        *("eval_iters", "eval_global_batch_size", "full_validation", "global_batch_size", "seed", "dialect"),
        *("bf16", "fp16", "dry_run", "quiet"),
        *names_of(TokenizerConfig, DataConfig, PreferenceConfig, ParallelConfig, PlannerConfig) - ONLY_FOR_TRAINING,
        *names_of(DistillationConfig),
    },
)
# These describe the stored model once more, or stretch its positions.
_CHECKED = dataclasses.replace(USAGE, borrowed=USAGE.borrowed | names_of(ModelConfig) | {"use_checkpoint_args", "fp8"})


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    config = TrainConfig.from_argv([word for word in argv if word != "--json"])
    metrics = evaluate(config)
    _CHECKED.warn_of_idle_flags(argv)
    if metrics and "--json" in argv:
        print(json.dumps(metrics))
    elif metrics:
        print(
            ("\n" if config.benchmarks.task_names else "  ").join(
                f"{name} {value if isinstance(value, int) else f'{value:.4f}'}" for name, value in metrics.items()
            )
        )
    return 0
