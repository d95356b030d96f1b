"""anyshard train"""

import os

from anyshard.cli import launch
from anyshard.cli.usage import Usage, print_help, wants_help
from anyshard.config.environment import seat_from_environment
from anyshard.config.train import TrainConfig
from anyshard.launch.jobs import train

USAGE = Usage("train [--config FILE] FLAGS", (TrainConfig,))


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    config = TrainConfig.from_argv(argv)
    trains = not (config.run.dry_run or config.machines.profiling)
    if config.machines.machine_list and trains and not seat_from_environment(os.environ):
        return launch.run(["--", "train", *argv])
    train(config)
    return 0
