"""anyshard rl"""

import dataclasses
import os
import sys

from anyshard.cli.usage import Usage, names_of, print_help, wants_help
from anyshard.config.alignment import LearningConfig, RlConfig, RoleLayouts, RolloutConfig, ValueConfig
from anyshard.config.data import PATH_FLAGS, SOURCE_FLAGS, DataConfig
from anyshard.config.environment import Seat, seat_from_environment
from anyshard.config.environments import EnvironmentConfig
from anyshard.config.parallel import UNSPLIT
from anyshard.config.placement import PlacementConfig
from anyshard.config.policy_loss import PolicyLossConfig
from anyshard.config.train import TrainConfig
from anyshard.launch.local import on_all_ranks

_OF_PROMPTS = {*PATH_FLAGS, *SOURCE_FLAGS, "split", "seq_length", "source_flags"} - {
    *("text_key", "second_input_key", "choices_key", "chosen_key", "rejected_key", "split_turns")
}
_REFUSED = {"attention_dropout", "hidden_dropout", "lora_dropout"}
USAGE = Usage(
    "rl --algorithm grpo|ppo|dapo|gspo|dr-grpo|rloo|online-dpo|distill [--config FILE] FLAGS",
    (LearningConfig, PolicyLossConfig, RolloutConfig, EnvironmentConfig, PlacementConfig, ValueConfig, RoleLayouts),
    borrowed=names_of(TrainConfig) - names_of(DataConfig) - _REFUSED | _OF_PROMPTS,
)


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    config = RlConfig.from_argv(argv)
    config.check()
    USAGE.warn_of_idle_flags(argv)
    processes = config.parallel.nproc_per_node or config.fewest_processes
    seat = seat_from_environment(os.environ)
    # An elastic job fits the layout to its ranks first.
    if config.run.dry_run or not seat:
        config.check_ranks(seat.size if seat else processes)
    if config.run.dry_run:
        from anyshard.alignment.supply.planning import plan_placed
        from anyshard.alignment.user_files import check_user_files
        from anyshard.training.dry_run import dry_run

        seat = seat or Seat(0, processes, 0, processes)
        if seat.rank == 0:
            check_user_files(config)
            sys.stdout.write(
                dry_run(config, seat._replace(size=seat.size - config.placement.rollout_ranks), plan_placed)
            )
    else:
        on_all_ranks(rl_on_rank, dataclasses.replace(config.parallel, **UNSPLIT, nproc_per_node=processes), config)
    return 0


def rl_on_rank(config: RlConfig) -> None:
    from anyshard.alignment.trainer import RlTrainer

    with RlTrainer(config) as trainer:
        trainer.train()
