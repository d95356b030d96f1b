"""Trying the files of a run's rewards and environment, for a dry run."""

from anyshard.alignment.environments.dialogue import find_environment
from anyshard.alignment.rewards.functions import RewardFunction
from anyshard.config.alignment import RlConfig


def check_user_files(config: RlConfig) -> None:
    for given in config.rl.reward_functions:
        RewardFunction(given, config, None)
    if config.environments.environment:
        find_environment(config.environments.environment)
