"""anyshard launch"""

import dataclasses
import functools
import importlib
import os
import runpy
import sys
from pathlib import Path

from anyshard.cli.usage import Usage, print_help, wants_help
from anyshard.config.alignment import RlConfig
from anyshard.config.flags import from_argv
from anyshard.config.launch import LaunchConfig
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError, TrainingError
from anyshard.launch.elastic.host import Command, launch

USAGE = Usage("launch --machine-list FILE [FLAGS] -- (train FLAGS | rl FLAGS | SCRIPT.py ARGS)", (LaunchConfig,))
_COMMANDS: dict[str, tuple[type[TrainConfig], list[str]]] = {
    "train": (TrainConfig, ["anyshard.cli.train"]),
    "rl": (RlConfig, ["anyshard.cli.rl", "anyshard.alignment.trainer"]),
}


def run(argv: list[str]) -> int:
    flags, words = _split(argv)
    if wants_help(flags):
        return print_help(USAGE)
    config = from_argv(LaunchConfig, flags)
    if not words or not (words[0] in _COMMANDS or words[0].endswith(".py")):
        found = f"{words[0]!a:.80} is no command to launch" if words else "there is no command to launch"
        raise InputError(f"{found}; write `anyshard {USAGE.line}`.")
    if words[0] in _COMMANDS and (wants_help(words) or {"--dry-run", "--dry_run", "--profiling"} & set(words)):
        return _run_command(words)
    config = _in_code_dir(config)
    config, command = _script(config, words) if words[0].endswith(".py") else _own_command(config, words)
    if not config.machine_list:
        raise InputError("--machine-list is missing; give a file with one line per host, such as `localhost 2`.")
    launch(config, command)
    return 0


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Return the launcher's flags and the command. As in Varuna, a script needs no `--` before it."""
    at = next((at for at, word in enumerate(argv) if word == "--" or word.endswith(".py")), len(argv))
    return argv[:at], argv[at + (argv[at : at + 1] == ["--"]) :]


def _in_code_dir(config: LaunchConfig) -> LaunchConfig:
    """Enter the command's folder. The launcher's own files are named from where it was started."""
    files = {name: os.path.abspath(path) for name in ("machine_list", "env_file") if (path := getattr(config, name))}
    try:
        os.chdir(config.code_dir or ".")
    except OSError as error:
        raise InputError(f"--code-dir {config.code_dir} cannot be entered ({error.strerror}); check it.") from None
    return dataclasses.replace(config, code_dir=None, **files)  # type: ignore[arg-type]


def _script(config: LaunchConfig, words: list[str]) -> tuple[LaunchConfig, Command]:
    if not Path(words[0]).is_file():
        raise InputError(f"the script {words[0]} does not exist; check the path, which starts at --code-dir if given.")
    return config, Command(words, functools.partial(_run_script, words), ["anyshard.launch.tasks"])


def _own_command(config: LaunchConfig, words: list[str]) -> tuple[LaunchConfig, Command]:
    """Check the command's flags before any host is started. Varuna's launcher flags may stand among them."""
    kind, modules = _COMMANDS[words[0]]
    train = kind.from_argv(words[1:])
    among = {name: getattr(train.machines, name) for name in ("machine_list", "gpus_per_node", "no_morphing")}
    config = dataclasses.replace(config, **{name: getattr(config, name) or value for name, value in among.items()})
    entry = functools.partial(_run_command, words)
    return config, Command(words, entry, modules, train.log.metrics_file)


def _run_command(words: list[str]) -> int:
    return int(importlib.import_module(f"anyshard.cli.{words[0]}").run(words[1:]))


def _run_script(words: list[str]) -> None:
    sys.argv, sys.path[0] = list(words), str(Path(words[0]).resolve().parent)
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            # argparse ends with status 2, as anyshard does for bad input.
            kind = InputError if end.code == InputError.exit_status else TrainingError
            raise kind(f"{words[0]} exited with {end.code!r} on rank {os.environ['RANK']}.") from None
