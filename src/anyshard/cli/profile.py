"""anyshard profile"""

from pathlib import Path

from anyshard.cli.usage import Usage, print_help, wants_help
from anyshard.config.flags import take_flags
from anyshard.config.planner import ProfileOptions
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.launch.planning import profile

USAGE = Usage("profile TRAIN_FLAGS --output FILE", (ProfileOptions,))


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    options, rest = take_flags(ProfileOptions, argv)
    config = TrainConfig.from_argv(rest)
    if not options.output:
        raise InputError("profile needs --output, the JSON file to write.")
    profile(config, Path(options.output), options.seconds_per_measurement)
    return 0
