"""The results as lines of Markdown."""

from collections.abc import Iterator

from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.runs import Result, Results, measurement_of
from benchmarks.gpu.targets import TARGETS

GIB = 2**30
_NAME_WIDTH = 140
# For each quantity of a target: how its bound is worded, and how a figure is written.
_WORDING = {
    "mfu": ("MFU of at least {bound:.0%}", "{:.1%}"),
    "speed": ("at least {bound:g}x the tokens/s of {against}", "{:.3f}x"),
    "time": ("a token in at most {bound:g}x the time of {against}", "{:.2f}x"),
    "memory": ("at most {bound:g}x the memory of {against}", "{:.3f}x"),
    "start": ("first step in under {bound:g} s", "{:.1f} s"),
}


def speed_header() -> str:
    return _header("Shape", "Contender", "Tokens/s", "MFU", "Peak GiB", "First step, s", "Loss", "Ratio or failure")


def speed_row(result: Result, results: Results, peak_tflops: float | None) -> str:
    """A peer's row gives anyshard's tokens/s as a multiple of the peer's, if `results` has them."""
    own, notes = result.measurement, []
    figures = [""] * 5
    if own:
        mfu = result.mfu(peak_tflops)
        figures = [
            f"{own.tokens_per_second:,.0f}",
            "" if mfu is None else f"{mfu:.1%}",
            f"{own.peak_bytes / GIB:.1f}",
            f"{own.first_step_seconds:.1f}",
            f"{own.loss:.2f}" if CONTENDERS[result.contender].trains else "",
        ]
        counterpart = CONTENDERS[result.contender].counterpart
        if ours := measurement_of(results, result.shape, counterpart):
            notes.append(f"{counterpart} is {ours.tokens_per_second / own.tokens_per_second:.2f}x as fast")
    if result.failure:
        notes.append(f"**failed**: {result.failure}")
    return _row(result.shape, result.contender, *figures, "; ".join(notes))


def kernel_section(result: Result, top: int) -> Iterator[str]:
    if result.measurement is None or result.breakdown is None:
        return
    breakdown, step_seconds = result.breakdown, result.measurement.step_seconds
    yield f"\n### {result.shape}, {result.contender}\n"
    if not breakdown.launches:
        yield "The profiler recorded no kernels."
        return
    # Against the timed steps, since the profiler slows the host and would add idle time of its own.
    yield (
        f"Kernels take {breakdown.seconds * 1e3:,.1f} ms in {breakdown.launches:,} launches. "
        f"The device is idle for {breakdown.idle_share(step_seconds):.0%} of a step of {step_seconds * 1e3:,.1f} ms.\n"
    )
    rows = [(f"`{name[:_NAME_WIDTH]}`", seconds, count) for name, seconds, count in breakdown.by_kernel[:top]]
    if rest := breakdown.by_kernel[top:]:
        rows.append((f"{len(rest)} others", sum(row[1] for row in rest), sum(row[2] for row in rest)))
    yield _header("ms", "Share", "Launches", "Kernel")
    for name, seconds, count in rows:
        yield _row(f"{seconds * 1e3:.1f}", f"{seconds / breakdown.seconds:.1%}", f"{count:,}", name)


def target_table(results: Results, peak_tflops: float | None) -> Iterator[str]:
    shapes = {shape for shape, _ in results}
    targets = [target for target in TARGETS if target.shape in shapes]
    if not targets:
        yield "These shapes have no targets."
        return
    yield _header("Shape", "Contender", "Target", "Measured", "Holds")
    for target in targets:
        wording, form = _WORDING[target.quantity]
        figure = target.measured(results, peak_tflops)
        verdict = ["", "not measured"]
        if figure is not None:
            verdict = [form.format(figure), "yes" if target.holds(figure) else "**no**"]
        yield _row(target.shape, target.contender, wording.format(bound=target.bound, against=target.against), *verdict)


def _header(*titles: str) -> str:
    return _row(*titles) + "\n|" + "---|" * len(titles)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
