"""The entry point: finds the command, and turns errors into messages and exit statuses."""

import difflib
import importlib
import sys
from collections.abc import Sequence

from anyshard.errors import AnyshardError, InputError
from anyshard.terminal import release_dead_streams, say

# Each command is the module of that name, with `run(argv) -> int`; it is imported only when asked for.
COMMANDS = {
    "train": "Pretrain, fine-tune or resume.",
    "eval": "Measure a model's loss on a dataset.",
    "generate": "Continue prompts, or answer them as a chat.",
    "data": "Show the samples that train would see, or their statistics.",
    "preprocess": "Tokenize text into Megatron's .bin and .idx files.",
    "rl": "Reinforcement learning: GRPO, DAPO, GSPO, PPO and others.",
    "rollouts": "Print the rollouts that rl has logged, turn by turn.",
    "checkpoint": "Inspect, verify, compare, convert or average checkpoints.",
    "launch": "Run an elastic job on the hosts of a machine list.",
    "profile": "Measure a model's parts and the links on this hardware.",
    "plan": "Rank the layouts of a model on a number of devices.",
    "doctor": "Check devices, links, disks, data and the layout before a long run.",
    "plot": "Draw loss, gradient norm, speed, rewards and more from metrics files.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(words)
    except AnyshardError as error:
        say(f"anyshard: error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        say("anyshard: interrupted")
        return 1
    except BrokenPipeError:
        # The reader, such as `head`, has had enough.
        return 1
    finally:
        release_dead_streams()


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help", "help"):
        lines = [f"  {name:<12}{job}" for name, job in COMMANDS.items()]
        print("usage: anyshard COMMAND [FLAGS]\n", *lines, "\n`anyshard COMMAND --help` lists its flags.", sep="\n")
        return 0
    if words[0] == "--version":
        from importlib.metadata import version

        print(version("anyshard"))
        return 0
    if words[0] not in COMMANDS:
        close = difflib.get_close_matches(words[0], COMMANDS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(COMMANDS)}."
        raise InputError(f"unknown {'flag' if words[0].startswith('-') else 'command'} {words[0]}; {hint}")
    return int(importlib.import_module(f"anyshard.cli.{words[0]}").run(words[1:]))
