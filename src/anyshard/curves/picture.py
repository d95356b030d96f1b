"""Drawing the courses of runs."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from anyshard.config.plot import PlotConfig
from anyshard.curves.history import History, Numbers

_PANELS = {"loss": "loss", "grad_norm": "gradient norm", "learning_rate": "learning rate", "speed": "tokens per second"}
_LOADS = {"expert_load_max": "fullest expert over the mean", "expert_load_min": "emptiest expert over the mean"}
_OPTIONAL_PANELS = {
    "drawn_reward": "reward before dynamic sampling",
    "entropy": "entropy of a token, in nats",
    "kl": "KL to the reference",
    "lag": "lag: steps since the weights that drew",
    "logprob_gap": "largest gap to the generator's log-probability",
    "load_balancing_loss": "balancing loss",
    "seq_load_balancing_loss": "balancing loss per sequence",
    "global_load_balancing_loss": "balancing loss over the step",
    "pooled_load_balancing_loss": "balancing loss over all layers",
    "z_loss": "z-loss",
    "router_z_loss": "router z-loss",
    "mtp_1_loss": "loss of the first extra prediction depth",
}
_BY_SOURCE, _BY_PART = "loss by source", "parts of the reward"
_LENGTHS, _SHARES = "tokens in a rollout", "share that is cut or clipped"
_LINE_NAMES = {
    _LENGTHS: {"completion_length": "drawn", "completion_length_max": "longest", "observation_length": "observed"},
    _SHARES: {
        "truncated_fraction": "rollouts truncated",
        "clip_fraction": "ratios clipped",
        "importance_capped": "importance weights capped",
    },
    "seconds for a step's rollouts": {"generation_seconds": "drawing", "wait_seconds": "the trainer's wait"},
}
_MOST_SOURCE_NAMES = 16
_COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf")
_MOST_LAYOUT_NAMES = 12
_RESUME: dict[str, Any] = {"marker": "^", "markersize": 6, "linestyle": "none"}
_CHANGE: dict[str, Any] = {"linestyle": ":", "linewidth": 1}
_HELD_OUT: dict[str, Any] = {"marker": "o", "markerfacecolor": "white", "linestyle": "none"}
_AVERAGE: dict[str, Any] = {"marker": "x", "markersize": 5, "linestyle": "none"}
_KEY: dict[str, Any] = {"color": "0.3"}
_UNDONE: dict[str, Any] = {"color": "0.6", "linewidth": 0.8}


def draw(runs: Mapping[str, History], config: PlotConfig) -> Figure:
    groups = _groups(list(runs.values()))
    panels = _panels(list(runs.values()), groups)
    rows = -(-len(panels) // 2)
    figure = Figure(figsize=(11, 0.8 + 3 * rows), dpi=config.dpi, layout="constrained")
    grid = figure.subplots(rows, 2, sharex=True, height_ratios=[1.5] + [1] * (rows - 1))
    axes = dict(zip(panels, grid.flat))
    if len(panels) % 2:
        grid[-1, -1].remove()
    legend = []
    for index, (name, run) in enumerate(runs.items()):
        # Later runs are thinner, so that one which lies on another leaves it visible.
        style = {"color": _COLOURS[index % len(_COLOURS)], "linewidth": 1.2 if index or len(runs) == 1 else 2.6}
        _draw_run(axes, run, config, style, index)
        if run.expert_layers:
            _draw_loads(figure, axes, run, config, style if len(runs) > 1 else None)
        legend.append((Line2D([], [], **style), _literal(name)))  # type: ignore[arg-type]
    for title, names in groups.items():
        _draw_group(axes[title], names, list(runs.values()), config)
    for key, panel in axes.items():
        panel.set_title(panels[key], loc="left", fontsize=11)
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    for key in axes.keys() & {"learning_rate", "speed", *_LINE_NAMES}:
        axes[key].set_ylim(bottom=0)
    if "lag" in axes:
        axes["lag"].yaxis.set_major_locator(MaxNLocator(integer=True))
    for key, least_spread in {"grad_norm": 20, "loss": 1 if config.log_loss else np.inf}.items():
        values = [step[key] for run in runs.values() for step in run.steps if step.get(key, 0) > 0]
        if values and max(values) >= least_spread * min(values):
            axes[key].set_yscale("log")
    for panel in list(axes.values())[-2:]:
        panel.tick_params(labelbottom=True)
        panel.set_xlabel("seconds in steps" if config.x == "seconds" else config.x)
    figure.legend(*zip(*legend, *_keys(list(runs.values()))), loc="outside lower center", ncols=6, frameon=False)
    if config.title:
        figure.suptitle(_literal(config.title))
    return figure


def _groups(runs: Sequence[History]) -> dict[str, dict[str, str]]:
    """Return the panels that have several lines for a run: by their title, the name of each key."""
    groups = {
        _BY_PART: {key: key.partition("/")[2] for key in sorted({key for run in runs for key in run.reward_parts})},
        **{title: {k: n for k, n in names.items() if _ever_nonzero(runs, k)} for title, names in _LINE_NAMES.items()},
        _BY_SOURCE: {key: key.partition("/")[2] for key in sorted({key for run in runs for key in run.sources})},
    }
    return {title: names for title, names in groups.items() if names}


def _panels(runs: Sequence[History], groups: Collection[str]) -> dict[str, str]:
    """Return each panel's title by its key, in order. Where there is a reward, it comes before the loss."""
    reported = set().union(*(run.keys for run in runs))
    # A run without a lag or a reference still reports them, as 0 and null.
    reported -= {key for key in ("lag", "kl") if not _ever_nonzero(runs, key)}
    first = ["reward"] if _ever_nonzero(runs, "reward") else []
    panels = {key: key for key in (*first, *(title for title in (_BY_PART, _LENGTHS) if title in groups))} | _PANELS
    panels |= _LOADS if any(run.expert_layers for run in runs) else {}
    panels |= {key: title for key, title in _OPTIONAL_PANELS.items() if key in reported}
    return panels | {title: title for title in groups}


def _ever_nonzero(runs: Sequence[History], key: str) -> bool:
    return any(abs(step.get(key, 0)) > 0 for run in runs for step in run.steps)


def _draw_run(axes: Mapping[str, Any], run: History, config: PlotConfig, style: dict[str, Any], index: int) -> None:
    place, colour = _placing(run, config.x), style["color"]
    window, x = _window(run, config), place(_column(run.steps, "iteration"))
    for key, panel in axes.items():
        if key not in (*_LOADS, *_LINE_NAMES, _BY_PART, _BY_SOURCE):
            values = _column(run.steps, key)
            if window > 1 and key not in ("learning_rate", "lag"):
                panel.plot(x, values, color=colour, alpha=0.18, linewidth=0.6)
                values = running_mean(values, window)
            panel.plot(x, values, marker="." if len(x) == 1 else "", **style)
            for steps in run.undone:
                panel.plot(place(_column(steps, "iteration")), _column(steps, key), zorder=1, **_UNDONE)
        for iteration, _ in run.layouts[1:]:
            panel.axvline(place([iteration])[0], color=colour, **_CHANGE)
        floor = {"transform": panel.get_xaxis_transform(), "clip_on": False}
        panel.plot(
            place(run.resumes), [0] * len(run.resumes), color=colour, **floor, **_RESUME
        ) if run.resumes else None
    loss = axes["loss"]
    size, rewards = 4 if index else 6, run.more_validations.get("reward", {})
    if rewards and "reward" in axes:
        axes["reward"].plot(place(list(rewards)), list(rewards.values()), color=colour, markersize=size, **_HELD_OUT)
    for name, losses in run.validations.items():
        # In reinforcement learning without a teacher, the held-out loss only mirrors the reward.
        if rewards and losses == {at: -reward for at, reward in rewards.items()}:
            continue
        loss.plot(place(list(losses)), list(losses.values()), color=colour, markersize=size, **_HELD_OUT)
        if name and losses:
            last = place([max(losses)])[0], losses[max(losses)]
            loss.annotate(_literal(name), last, (-4, 6), textcoords="offset points", ha="right", color=colour, size=8)
    if averaged := run.more_validations.get("ema_loss"):
        loss.plot(place(list(averaged)), list(averaged.values()), color=colour, **_AVERAGE)
    if 1 < len(run.layouts) <= _MOST_LAYOUT_NAMES:
        for iteration, name in run.layouts:
            where = place([iteration])[0], 1 - 0.06 * index
            text = {"textcoords": "offset points", "va": "top", "color": colour, "size": 8}
            loss.annotate(name, where, (4, -1), xycoords=loss.get_xaxis_transform(), **text)


def _draw_group(panel: Any, names: Mapping[str, str], runs: Sequence[History], config: PlotConfig) -> None:
    """Here a colour stands for a key, and runs differ by their dashes."""
    keys = list(names)
    colours = {key: colormaps["tab10" if len(keys) <= 10 else "tab20"](n % 20) for n, key in enumerate(keys)}
    for run, dashes in zip(runs, itertools.cycle(("-", "--", ":", "-."))):
        place, iterations = _placing(run, config.x), _column(run.steps, "iteration")
        for key in sorted(names.keys() & {*run.keys, *run.more_validations}, key=keys.index):
            # A rare source is missing from most steps.
            losses, held_out = _column(run.steps, key), run.more_validations.get(key, {})
            seen = np.isfinite(losses)
            mean = running_mean(losses[seen], _window(run, config))
            look = {"color": colours[key], "linestyle": dashes, "linewidth": 1, "marker": "." * (len(mean) == 1)}
            panel.plot(place(iterations[seen]), mean, **look)
            panel.plot(place(list(held_out)), list(held_out.values()), color=colours[key], markersize=5, **_HELD_OUT)
    if len(keys) <= _MOST_SOURCE_NAMES:
        lines = [Line2D([], [], color=colours[key]) for key in keys]
        panel.legend(lines, [_literal(names[key][-40:]) for key in keys], fontsize=8, frameon=False, ncols=2)


def _draw_loads(
    figure: Figure, axes: Mapping[str, Any], run: History, config: PlotConfig, style: dict[str, Any] | None
) -> None:
    """Draw a line for each layer. Among other runs, whose colours tell them apart, draw the worst layer in `style`."""
    layers, x = run.expert_layers, _placing(run, config.x)(_column(run.steps, "iteration"))
    colours = ScalarMappable(Normalize(layers[0] - 0.5, layers[-1] + 0.5), "viridis")
    for key, worst in zip(_LOADS, (np.fmax, np.fmin)):
        loads = np.array([_column(run.steps, f"{key}/{layer}") for layer in layers])
        if style:
            lines = [(worst.reduce(loads), style)]
        else:
            lines = [(own, {"color": colours.to_rgba(n), "linewidth": 1}) for n, own in zip(np.array(layers), loads)]
        for values, look in lines:
            axes[key].plot(x, running_mean(values, _window(run, config)), marker="." if len(x) == 1 else "", **look)
        axes[key].axhline(1, color="0.3", linewidth=0.6)
    if not style:
        scale = axes["expert_load_min"].inset_axes([1.02, 0, 0.03, 1])
        figure.colorbar(colours, cax=scale, label="layer", ticks=MaxNLocator(5, integer=True, min_n_ticks=1))


def _window(run: History, config: PlotConfig) -> int:
    return config.smooth or max(1, len(run.steps) // 100)


def running_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Return the mean of the finite values around each; of fewer at the ends, so a steep start keeps its height."""
    places, finite = np.arange(len(values)), np.isfinite(values)
    reach = np.minimum(window // 2, np.minimum(places, len(values) - 1 - places))
    sums, counts = (np.concatenate([[0], np.cumsum(each)]) for each in (np.where(finite, values, 0), finite))
    low, high = places - reach, places + reach + 1
    return np.where(finite, (sums[high] - sums[low]) / np.maximum(counts[high] - counts[low], 1), np.nan)


def _column(steps: Sequence[Numbers], key: str) -> np.ndarray:
    if key == "speed":
        seconds = _column(steps, "step_seconds")
        return _column(steps, "tokens") / np.where(seconds > 0, seconds, np.nan)
    return np.array([step.get(key, np.nan) for step in steps], dtype=np.float64)


def _placing(run: History, axis: str) -> Callable[[Any], np.ndarray]:
    """Return the function from iterations to the horizontal axis. Tokens and seconds count from the file's start."""
    if axis == "iteration" or not run.steps:
        return np.asarray
    iterations = _column(run.steps, "iteration")
    if axis == "samples":
        totals = _column(run.steps, "consumed_samples")
        start = totals[0] * (iterations[0] - 1) / max(iterations[0], 1)
    else:
        totals, start = np.nancumsum(_column(run.steps, "tokens" if axis == "tokens" else "step_seconds")), 0
    return lambda wanted: np.interp(wanted, [iterations[0] - 1, *iterations], [start, *totals])


def _keys(runs: Sequence[History]) -> list[tuple[Line2D, str]]:
    marks = [
        (
            any(run.validations for run in runs),
            _HELD_OUT,
            "held out" if _ever_nonzero(runs, "reward") else "held-out loss",
        ),
        (any("ema_loss" in run.more_validations for run in runs), _AVERAGE, "of the weights' average"),
        (any(run.resumes for run in runs), _RESUME, "resumed"),
        (any(len(run.layouts) > 1 for run in runs), _CHANGE, "new layout"),
        (any(run.undone for run in runs), _UNDONE, "steps taken again"),
    ]
    return [(Line2D([], [], **(_KEY | style)), name) for present, style, name in marks if present]


def _literal(text: str) -> str:
    """Matplotlib would read text between dollar signs as a formula."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:120]).replace("$", r"\$")
