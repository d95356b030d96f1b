"""anyshard rollouts"""

import json
from dataclasses import dataclass
from pathlib import Path

from anyshard.cli.usage import Usage, print_help, wants_help
from anyshard.config.fields import Section, flag
from anyshard.config.flags import from_values, split_paths
from anyshard.curves.transcripts import read_transcripts, transcript
from anyshard.errors import InputError
from anyshard.store.paths import is_url
from anyshard.terminal import for_stdout, scored_marks, warn


@dataclass(frozen=True)
class RolloutsConfig(Section):
    """Rollouts to print"""

    iteration: tuple[int, ...] = flag((), "The steps whose rollouts to print. Default: the last that has any.", low=1)
    all: bool = flag(False, "Print those of every step.")
    json: bool = flag(False, "Print one JSON object for each rollout, with its replies' token ids.")

    def check(self) -> None:
        self.at_most_one("iteration", "all")


USAGE = Usage("rollouts METRICS_FILE [FLAGS]", (RolloutsConfig,))


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    files, flags = split_paths(argv)
    config = from_values(RolloutsConfig, dict(flags))
    if len(files) != 1:
        raise InputError("rollouts needs one metrics file, before its flags.")
    if is_url(files[0]):
        raise InputError(f"{files[0]} is a URL, but rollouts reads a local file; download it.")
    found = read_transcripts(Path(files[0]))
    if found.unreadable_lines:
        warn(f"{files[0]}: skipped {found.unreadable_lines} broken line(s).")
    logged = sorted(iteration for iteration, samples in found.samples.items() if samples)
    if not logged:
        raise InputError(f"{files[0]} holds no rollouts; name the --metrics-file of an rl run with --log-completions.")
    if missing := [iteration for iteration in config.iteration if iteration not in logged]:
        nearest = min(logged, key=lambda iteration: abs(iteration - missing[0]))
        raise InputError(f"{files[0]} has no rollouts of step {missing[0]}; the nearest are at --iteration {nearest}.")
    marks = scored_marks()
    for iteration in logged if config.all else config.iteration or logged[-1:]:
        for number, sample in enumerate(found.samples[iteration], 1):
            if config.json:
                print(json.dumps({"iteration": iteration, **sample}))
            else:
                text = "\n".join(transcript(sample, f"step {iteration}, rollout {number}", marks))
                print(for_stdout(text), end="\n\n")
    return 0
