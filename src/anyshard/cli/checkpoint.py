"""anyshard checkpoint: inspect, verify, diff, convert and average, for every format."""

import gc
import importlib
import itertools
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, get_args

from anyshard.cli.usage import Usage, print_help, wants_help
from anyshard.config.convert import AverageConfig, ConvertConfig, Format
from anyshard.config.fields import Section, flag, settings_of
from anyshard.config.flags import from_argv, normalize, split_paths
from anyshard.config.hosted import Implementation
from anyshard.config.run import CheckpointStep, step_flag
from anyshard.errors import InputError
from anyshard.signals import interruptible
from anyshard.store.paths import path_of
from anyshard.terminal import say, warn

if TYPE_CHECKING:
    from anyshard.checkpoint.stored import Checkpoint

_SECONDS_BETWEEN_LINES = 5.0
_NUMBERS = re.compile(r"[-+\d.,e]*\d[.,]?")


@dataclass(frozen=True)
class ReadFlags(Section):
    """Flags"""

    ckpt_step: CheckpointStep | None = step_flag("This iteration, not the newest.")
    json: bool = flag(False, "Print JSON.")
    implementation: Implementation = field(default_factory=Implementation, kw_only=True)


@dataclass(frozen=True)
class DiffFlags(Section):
    """Flags"""

    true_vocab_size: int | None = flag(None, "Compare only this many rows of the vocabulary.", low=1)
    json: bool = flag(False, "Print JSON.")
    implementation: Implementation = field(default_factory=Implementation, kw_only=True)


def inspect(path: str, flags: ReadFlags) -> int:
    """Print the format, layout, iteration and architecture."""
    from anyshard.checkpoint.ema import has_average

    checkpoint = _open(path, flags.implementation, flags.ckpt_step)
    checkpoint.check_files(0, 1)
    progress, layout, names = checkpoint.progress, checkpoint.layout, checkpoint.weight_names
    dtype = checkpoint.compute_dtype or (checkpoint.dtype(names[0]) if names else None)
    facts = {
        "format": checkpoint.format,
        "path": str(checkpoint.path),
        "iteration": progress.iteration if progress else 0,
        "consumed_samples": progress.consumed_samples if progress else 0,
        "best_iteration": progress.best_iteration if progress else None,
        "best_valid_loss": progress.best_valid_loss if progress else None,
        "parameters": sum(math.prod(checkpoint.shape(name)) for name in names),
        "carried_tensors": len(checkpoint.carried_names) or None,
        "dtype": str(dtype).removeprefix("torch."),
        "layout": layout.record(),
        "has_optimizer": checkpoint.has_optimizer,
        "optimizer": progress.optimizer if progress else None,
        "has_ema": has_average(checkpoint) or None,
        "frozen": " ".join(checkpoint.settings.get("freeze") or ()) or None,
        "unreadable_state": checkpoint.unreadable_state,
        "architecture": checkpoint.architecture.to_json() if checkpoint.architecture else None,
    }
    if flags.json:
        print(json.dumps(facts))
        return 0
    facts |= {"layout": str(layout), "parameters": f"{facts['parameters']:,}"}
    architecture: Any = facts.pop("architecture") or {}
    if hosted := architecture.get("hosted"):
        # The other fields mean nothing for a class of transformers.
        own = {name: architecture[name] for name in ("vocab_size", "tied", "lm_head", "score_head", "lora")}
        architecture = {"implementation": "transformers", "remote_code": hosted["remote_code"]} | hosted["config"] | own
    for table in (facts, architecture):
        print(*(f"{name:<23} {value}" for name, value in table.items() if value not in (None, ())), "", sep="\n")
    return 0


def verify(path: str, flags: ReadFlags) -> int:
    """Check every byte; exit 0 only if the checkpoint is whole."""
    from anyshard.checkpoint.megatron.read import FORMATS, check_archives
    from anyshard.checkpoint.native.read import verify_checkpoint

    checkpoint = _open(path, flags.implementation, flags.ckpt_step)
    if checkpoint.format in FORMATS:
        check_archives(checkpoint)
    verify_checkpoint(checkpoint)
    if checkpoint.unreadable_state:
        warn(f"the optimizer state cannot be read: {checkpoint.unreadable_state}.")
    unchecked = checkpoint.format in ("hf", "peft")
    limit = " The format has no checksums, so a changed value would go unseen." if unchecked else ""
    whole = {"path": str(checkpoint.path), "format": checkpoint.format, "whole": True}
    print(json.dumps(whole) if flags.json else f"{checkpoint.path} is whole.{limit}")
    return 0


def diff(first: str, second: str, flags: DiffFlags) -> int:
    """Compare the weights of two checkpoints; exit 0 if they are equal, else 1."""
    from anyshard.checkpoint.compare import compare_weights
    from anyshard.checkpoint.convert import without_padding

    sides = [without_padding(_open(path, flags.implementation), flags.true_vocab_size) for path in (first, second)]
    differences = compare_weights(*sides)
    # JSON has no infinity.
    gaps = [min(difference.max_abs_diff, sys.float_info.max) for difference in differences]
    if flags.json:
        tensors = [vars(difference) | {"max_abs_diff": gap} for difference, gap in zip(differences, gaps)]
        print(json.dumps({"max_abs_diff": max(gaps, default=0.0), "equal": not differences, "tensors": tensors}))
        return int(bool(differences))
    for difference in differences:
        ours, theirs = (list(shape) if shape is not None else "missing" for shape in difference.shapes)
        shapes = f"  {ours} against {theirs}" if ours != theirs else ""
        print(f"{difference.name:<44}{difference.max_abs_diff:<12.4g}{shapes}".rstrip())
    largest = max((difference.max_abs_diff for difference in differences), default=0.0)
    print(
        f"{len(differences)} tensors differ; max_abs_diff {largest:.4g}." if differences else "The weights are equal."
    )
    return int(bool(differences))


def convert(source: str, destination: str, config: ConvertConfig) -> int:
    """Write a checkpoint in another format or layout."""
    from anyshard.checkpoint.destination import check_destination

    check_destination(path_of(destination))
    checkpoint = _open(source, config.implementation, config.ckpt_step)
    return _write(checkpoint, destination, config, f"{checkpoint.format} to {config.to}")


def average(paths: Sequence[str], config: AverageConfig) -> int:
    """Write the weighted mean of the weights of checkpoints of one model."""
    from anyshard.checkpoint.average import averaged
    from anyshard.checkpoint.convert import without_padding
    from anyshard.checkpoint.destination import check_destination
    from anyshard.checkpoint.ema import averaged_weights

    weights = config.weights_for(len(paths))
    assert config.output
    check_destination(path_of(config.output))
    sources = [without_padding(_open(path, config.implementation), config.true_vocab_size) for path in paths]
    sources = [averaged_weights(source) if config.use_ema else source for source in sources]
    for source in sources:
        source.check_understood(config.ignore_checkpoint_args)
        source.check_files(0, 1)
        if not source.pieces:
            raise InputError(f"{source.path} holds no weights; name checkpoints that have some.")
    places = [source.path.resolve() for source in sources]
    if twice := next((source.path for source, place in zip(sources, places) if places.count(place) > 1), None):
        warn(f"{twice} is named more than once. A run's folder stands for its newest checkpoint alone.")
    written = ConvertConfig(to=config.to, dtype=config.dtype)
    return _write(averaged(sources, weights), config.output, written, f"mean of {len(paths)}")


def _open(path: str, implementation: Implementation, step: CheckpointStep | None = None) -> "Checkpoint":
    from anyshard.checkpoint.formats import open_checkpoint

    checkpoint = open_checkpoint(path, step, implementation=implementation)
    for note in checkpoint.notes:
        warn(note)
    return checkpoint


def _write(checkpoint: "Checkpoint", destination: str, config: ConvertConfig, title: str) -> int:
    from anyshard.checkpoint.convert import convert as write

    start = time.monotonic()
    with interruptible(), _progress_display(title) as progress:
        write(checkpoint, path_of(destination), config, progress)
    say(f"Wrote {destination} ({config.to}) in {time.monotonic() - start:.1f} s.")
    return 0


@contextmanager
def _progress_display(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, and a line every few seconds elsewhere. Both start with the first block."""
    if sys.stderr.isatty():
        from rich import progress as bars
        from rich.console import Console

        columns = title, bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
        bar = bars.Progress(*columns, console=Console(stderr=True))
        task = bar.add_task(title)

        def update(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            bar.start()

        try:
            yield update
        finally:
            bar.live.stop()
        return
    due = 0.0

    def print_line(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            say(f"{title}: {done / max(total, 1):.0%} of {total / 1e6:,.1f} MB")

    yield print_line


_ACTIONS: dict[str, tuple[Callable[..., int], tuple[str, ...], type]] = {
    "inspect": (inspect, ("PATH",), ReadFlags),
    "verify": (verify, ("PATH",), ReadFlags),
    "diff": (diff, ("A", "B"), DiffFlags),
    "convert": (convert, ("SRC", "DST"), ConvertConfig),
    "average": (average, ("A", "B..."), AverageConfig),
}
USAGES = {
    name: Usage(f"checkpoint {name} {' '.join(paths)} [FLAGS]\n\n{action.__doc__}", (config,))
    for name, (action, paths, config) in _ACTIONS.items()
}


def run(argv: Sequence[str]) -> int:
    if not argv or argv[0] not in _ACTIONS:
        if not wants_help(argv[:1]):
            unknown = f"unknown {'flag' if argv[0].startswith('-') else 'action'} {argv[0]}" if argv else "no action"
            raise InputError(f"{unknown}; `anyshard checkpoint` takes {', '.join(_ACTIONS)}.")
        lines = [f"  {' '.join((name, *paths)):<18}{action.__doc__}" for name, (action, paths, _) in _ACTIONS.items()]
        print("usage: anyshard checkpoint ACTION [FLAGS]\n", *lines, "\n`ACTION --help` lists its flags.", sep="\n")
        return 0
    action, expected, config = _ACTIONS[argv[0]]
    usage = USAGES[argv[0]].line.partition("\n")[0]
    if wants_help(argv):
        return print_help(USAGES[argv[0]])
    paths, words = _take_paths(argv[1:], config)
    flags: Any = from_argv(config, words)
    if config is AverageConfig:
        flags.weights_for(len(paths))
        _import_torch()
        return action(paths, flags)
    if len(paths) != len(expected):
        raise InputError(f"expected {' and '.join(expected)} but got {len(paths)} paths; usage: anyshard {usage}")
    if config is ConvertConfig and flags.to is None:
        raise InputError(f"--to is missing; choose from {', '.join(get_args(Format))}.")
    _import_torch()
    return action(*paths, flags)


def _import_torch() -> None:
    """Keep the garbage collector off torch's many objects, which saves a third of a short command's time."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("torch")
        finally:
            gc.freeze()
            gc.enable()


def _take_paths(argv: Sequence[str], config: type) -> tuple[list[str], list[str]]:
    """Separate the paths from the flags, among which they may stand."""
    switches = {name for each in settings_of(config) if each.kind is bool for name in (each.name, *each.aliases)}
    lists = {each.name for each in settings_of(config) if each.is_list and config is AverageConfig}
    paths, flags = split_paths(argv)
    words = []
    for name, values in flags:
        taken = int(normalize(name) not in switches or values[:1] in (["true"], ["false"]))
        taken = len(values) if normalize(name) in lists else taken
        if normalize(name) == "weights":
            # The checkpoints may follow their weights.
            taken = 1 + len(list(itertools.takewhile(_NUMBERS.fullmatch, values[1:])))
        words += [name, *values[:taken]]
        paths += values[taken:]
    return paths, words
