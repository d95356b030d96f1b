"""Plans for people and for scripts: flags, a table, and the timeline of a step."""

import bisect
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from anyshard.config.fields import dashed, defaults_tagged, flatten
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import AnyshardError, InputError
from anyshard.planner.choice import Choice
from anyshard.planner.search import Plan
from anyshard.planner.timing import Timeline

_KINDS = {
    "F": ("forward", "#4c78a8", "blue"),
    "B": ("backward", "#54a24b", "green"),
    "W": ("weight gradients", "#b279a2", "magenta"),
    "R": ("recomputation", "#f2a93b", "yellow"),
    "U": ("update", "#79706e", "white"),
}
_MOST_LABELS = 400


def flags_of(plan: Plan, kept: Mapping[str, int], overruled: Collection[str] = ()) -> list[str]:
    """Return the words to add to a command line. kept: `Job.kept_flags`. overruled: the layout flags it may have."""
    choice, predictor, plain = plan.choice, plan.predictor, flatten(ParallelConfig())
    layout, settings = choice.layout, choice.settings()
    values = {"tp": settings.pop("tensor_model_parallel_size"), "pp": settings.pop("pipeline_model_parallel_size")}
    if settings.pop("context_parallel_size") > 1 or "context_parallel_size" in overruled:
        values["cp"] = layout.cp
    if settings.pop("expert_model_parallel_size") > 1 or "expert_model_parallel_size" in overruled:
        values["ep"] = layout.ep
    if predictor.machine.local_ranks(layout.world_size) < layout.world_size:
        # Over several hosts, the launcher starts the processes.
        del settings["nproc_per_node"]
    values |= {name: value for name, value in settings.items() if value != plain[name]}
    if not defaults_tagged(ParallelConfig, "stages").keys().isdisjoint(overruled):
        overruled = [*overruled, "layer_split"]
    undoing: dict[str, Any]
    undoing = {"pipeline_schedule": "1f1b", "layer_split": layout.layer_split, "recompute_granularity": "none"}
    undoing |= {"recompute_method": "uniform", "recompute_num_layers": 1, "zero_stage": 0}
    undoing |= dict.fromkeys(
        ("use_distributed_optimizer", "sequence_parallel", "recompute_activations", "fsdp"), "false"
    )
    values |= {name: value for name, value in undoing.items() if name in overruled and name not in values}
    values |= kept
    return [word for name, value in values.items() for word in _words(name, value)]


def _words(name: str, value: Any) -> list[str]:
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return [dashed(name)] if value is True else [dashed(name), text]


def as_json(plan: Plan, kept: Mapping[str, int], overruled: Collection[str] = ()) -> dict[str, Any]:
    choice, layout = plan.choice, plan.choice.layout
    return {
        **layout.record(),
        "micro_batch_size": choice.micro_batch_size,
        "step_seconds": plan.step_seconds,
        "memory_bytes": plan.memory.total,
        "flags": flags_of(plan, kept, overruled),
        "schedule": choice.schedule if layout.pp > 1 else None,
        "layer_split": list(layout.layer_split),
        "recompute": str(choice.recompute),
        "distributed_optimizer": choice.zero >= 1,
        "zero_stage": choice.zero,
        "sequence_parallel": choice.sequence_parallel,
        "offloaded": _offloaded(choice),
        "memory": {part: int(size) for part, size in plan.memory._asdict().items()},
    }


def _offloaded(choice: Choice) -> list[str]:
    return [
        name for name, on in (("optimizer", choice.optimizer_offload), ("activations", choice.recompute.offload)) if on
    ]


def table(plans: Sequence[Plan], tokens_per_step: int | None = None) -> str:
    rows = [
        [
            "#",
            "TP",
            "CP",
            "PP",
            "DP",
            "EP",
            "micro",
            "schedule",
            "recompute",
            "shared",
            "offloaded",
            "step s",
            "tokens/s",
            "GiB",
        ]
    ]
    for number, plan in enumerate(plans, 1):
        choice, layout = plan.choice, plan.choice.layout
        schedule = "-" if layout.pp == 1 else choice.schedule + (f" x{layout.virtual}" if layout.virtual > 1 else "")
        shared = [("optimizer", "gradients", "weights")[choice.zero - 1]] if choice.zero else []
        if choice.zero and choice.shards < layout.copies:
            shared[0] += f" by {choice.shards}"
        if choice.sequence_parallel:
            shared.append("sequence")
        cells = [
            number,
            layout.tp,
            layout.cp,
            layout.pp,
            layout.dp,
            layout.ep,
            choice.micro_batch_size,
            schedule,
            choice.recompute,
        ]
        rate = f"{tokens_per_step / plan.step_seconds:,.0f}" if tokens_per_step else "-"
        figures = [f"{plan.step_seconds:.4g}", rate, f"{plan.memory.total / 2**30:.2f}"]
        rows.append([*map(str, cells), ", ".join(shared) or "-", ", ".join(_offloaded(choice)) or "-", *figures])
    columns = [
        column
        for column in zip(*rows)
        if (column[0], *set(column[1:])) not in (("CP", "1"), ("EP", "1"), ("offloaded", "-"))
    ]
    padded = []
    for column in columns:
        pad = str.ljust if column[0] in ("schedule", "recompute", "shared", "offloaded") else str.rjust
        padded.append([pad(cell, max(map(len, column))) for cell in column])
    return "\n".join("  ".join(row) for row in zip(*padded))


def _bars(timeline: Timeline, rank: int) -> list[tuple[float, float, str, int]]:
    """Return the start, end, kind and micro-batch of all that a rank does."""
    pairs = zip(timeline.spans[rank], timeline.schedule[rank])
    return [
        (0.0, timeline.updates[rank], "U", 0),
        *((*span, action.kind, action.micro_batch) for span, action in pairs),
    ]


def text_timeline(timeline: Timeline, width: int) -> str:
    """Return a row of letters per pipeline rank, in rich's markup. Their case changes with each micro-batch."""
    lines, kinds = [], set()
    for rank in range(len(timeline.spans)):
        bars, cells = _bars(timeline, rank), []
        kinds |= {bar[2] for bar in bars}
        for column in range(width):
            now = (column + 0.5) / width * timeline.seconds
            _, end, kind, micro_batch = bars[bisect.bisect_right(bars, now, key=lambda bar: bar[0]) - 1]
            letter = kind.lower() if micro_batch % 2 else kind
            cells.append(f"[{_KINDS[kind][2]}]{letter}[/]" if now < end else ".")
        lines.append(f"rank {rank:<3}{''.join(cells)}")
    legend = ", ".join(f"{kind} {name}" for kind, (name, *_) in _KINDS.items() if kind in kinds)
    return "\n".join([*lines, f"{'':8}{legend}, . waiting or summing gradients"])


def check_can_draw(what: str) -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InputError(f"{what} needs matplotlib; install it with `pip install 'anyshard[plot]'`.") from None


def draw_timeline(timeline: Timeline, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ranks = [_bars(timeline, rank) for rank in range(len(timeline.spans))]
    figure = Figure(figsize=(12, 1.5 + min(0.4 * len(ranks), 12)), layout="constrained")
    axes, few, labelled = figure.add_subplot(), sum(map(len, ranks)) <= _MOST_LABELS, set()
    for rank, bars in enumerate(ranks):
        for kind, (name, colour, _) in _KINDS.items():
            if spans := [(start, end - start) for start, end, other, _ in bars if other == kind]:
                label = None if kind in labelled else name
                axes.broken_barh(spans, (rank - 0.4, 0.8), fc=colour, ec="white", lw=0.6 if few else 0.1, label=label)
                labelled.add(kind)
        if few:
            for start, end, _, micro_batch in bars[1:]:
                if end - start > timeline.seconds / 90:
                    axes.text(
                        (start + end) / 2, rank, str(micro_batch), ha="center", va="center", color="white", size=8
                    )
    axes.set(xlim=(0, timeline.seconds), ylim=(len(ranks) - 0.5, -0.5), title=title, xlabel="seconds")
    axes.set(ylabel="pipeline rank", yticks=range(0, len(ranks), 1 + len(ranks) // 33))
    figure.legend(loc="outside lower center", ncols=len(labelled), frameon=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise AnyshardError(f"{path} was not written: {error.strerror}.") from None
