"""anyshard plot"""

from pathlib import Path

from anyshard.cli.usage import Usage, print_help, wants_help
from anyshard.config.flags import from_values, split_paths
from anyshard.config.plot import PlotConfig
from anyshard.curves.history import read_history
from anyshard.errors import AnyshardError, InputError
from anyshard.planner.display import check_can_draw
from anyshard.planner.profile import check_writable
from anyshard.store.paths import is_url
from anyshard.terminal import say, warn

USAGE = Usage("plot METRICS_FILE... [FLAGS]", (PlotConfig,))


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    files, flags = split_paths(argv)
    config, paths = from_values(PlotConfig, dict(flags)), [Path(file) for file in files]
    if not paths:
        raise InputError("plot needs one or more metrics files, before its flags.")
    if url := next(filter(is_url, files), None):
        raise InputError(f"{url} is a URL, but plot reads local files; download it.")
    labels = config.labels or _labels(paths)
    if not len(paths) == len(labels) == len(set(labels)):
        raise InputError(f"{len(paths)} files need {len(paths)} different names; give those with --labels.")
    check_writable(output := Path(config.output))
    check_can_draw("plot")
    runs = {label: read_history(path) for label, path in zip(labels, paths)}
    for path, history in zip(paths, runs.values()):
        if history.unreadable_lines:
            warn(f"{path}: skipped {history.unreadable_lines} broken line(s).")
    from anyshard.curves.picture import draw

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        draw(runs, config).savefig(output)
    except OSError as error:
        raise AnyshardError(f"{output} was not written: {error.strerror}.") from None
    say(f"wrote {output}")
    return 0


def _labels(paths: list[Path]) -> tuple[str, ...]:
    """Return the shortest of the usual names that tell the files apart."""
    for names in ([path.stem for path in paths], [path.absolute().parent.name for path in paths]):
        if len(set(names)) == len(paths):
            return tuple(names)
    return tuple(map(str, paths))
