"""anyshard rl"""

import dataclasses
import os
import sys

from anyshard.cli.usage import Usage, names_of, print_help, wants_help
from anyshard.config.alignment import LearningConfig, RlConfig, RoleLayouts, RolloutConfig, ValueConfig
from anyshard.config.data import PATH_FLAGS, SOURCE_FLAGS, DataConfig
from anyshard.config.environment import Seat, seat_from_environment
from anyshard.config.environments import EnvironmentConfig
from anyshard.config.train import TrainConfig
from anyshard.launch.local import local_processes, on_all_ranks

_OF_PROMPTS = {*PATH_FLAGS, *SOURCE_FLAGS, "split", "seq_length", "source_flags"} - {
    *("text_key", "second_input_key", "choices_key", "chosen_key", "rejected_key", "split_turns")
}
_REFUSED = {"attention_dropout", "hidden_dropout", "lora_dropout"}
USAGE = Usage(
    "rl --algorithm ppo|grpo|online-dpo [--config FILE] FLAGS",
    (LearningConfig, RolloutConfig, EnvironmentConfig, ValueConfig, RoleLayouts),
    borrowed=names_of(TrainConfig) - names_of(DataConfig) - _REFUSED | _OF_PROMPTS,
)


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    config = RlConfig.from_argv(argv)
    config.check()
    USAGE.warn_of_idle_flags(argv)
    processes = config.parallel.nproc_per_node or config.fewest_processes
    parallel = dataclasses.replace(config.parallel, nproc_per_node=processes)
    if config.run.dry_run:
        from anyshard.alignment.plan import plan_rl
        from anyshard.alignment.user_files import check_user_files
        from anyshard.training.dry_run import dry_run

        size = local_processes(parallel)
        if (seat := seat_from_environment(os.environ) or Seat(0, size, 0, size)).rank == 0:
            check_user_files(config)
            sys.stdout.write(dry_run(config, seat, plan_rl))
    else:
        on_all_ranks(rl_on_rank, parallel, config)
    return 0


def rl_on_rank(config: RlConfig) -> None:
    from anyshard.alignment.trainer import RlTrainer

    with RlTrainer(config) as trainer:
        trainer.train()
