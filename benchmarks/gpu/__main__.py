"""python -m benchmarks.gpu prints Markdown: anyshard beside its peers on one GPU, time by kernel, and the targets."""

import argparse
import sys
from importlib import metadata

import torch

from anyshard.training.report.console import PEAK_TFLOPS
from benchmarks.gpu import report
from benchmarks.gpu.contenders import CONTENDERS, line_up
from benchmarks.gpu.runs import Results, run
from benchmarks.gpu.shapes import MAX_STEPS, SHAPES, TOYS

PACKAGES = ("anyshard", "torch", "triton", "torchtitan", "torchao", "transformers", "liger-kernel", "peft")


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, help="Default: all but the toys; with --device cpu, the toys.")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"Default: {', '.join(CONTENDERS)}.")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the harness, on the toy shapes.")
    add("--peak-tflops", type=float, help="The card's dense bf16 peak, for MFU. Default: known for common cards.")
    add("--warmups", type=int, default=3, help="Steps before the timed ones. Default: %(default)s.")
    add("--steps", type=int, default=5, help="Timed steps, of which the median counts. Default: %(default)s.")
    add("--top", type=int, default=20, help="Kernels to list for each contender. Default: %(default)s.")
    add("--timeout", type=float, default=900, help="Seconds that a contender may take. Default: %(default)s.")
    options = parser.parse_args(argv)
    for name in ("peak_tflops", "warmups", "steps", "top", "timeout"):
        value = getattr(options, name)
        if value is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} is {value}; it must be positive.")
    if options.warmups + options.steps >= MAX_STEPS:
        parser.error(f"--warmups and --steps must come to less than {MAX_STEPS}.")
    if options.device == "cpu":
        options.shapes = options.shapes or TOYS
        if set(options.shapes) - set(TOYS):
            parser.error("--device cpu takes only the toy shapes; python -m benchmarks.speed measures a CPU.")
    return options


def versions() -> str:
    found = []
    for package in PACKAGES:
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(found)


def show(*lines: str) -> None:
    for line in lines:
        print(line, flush=True)


def main(argv: list[str] | None = None) -> int:
    options = parse_options(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        print("This benchmark needs a CUDA GPU, and PyTorch finds none. --device cpu tries it out.", file=sys.stderr)
        return 1
    card = torch.cuda.get_device_name() if options.device == "cuda" else "a CPU"
    peak = options.peak_tflops or next((tflops for name, tflops in PEAK_TFLOPS.items() if name in card), None)
    about_mfu = f"MFU is of {peak:g} TFLOP/s, with causal attention at half." if peak else "MFU needs --peak-tflops."
    show(f"# anyshard on {card}\n", f"{versions()}.\n")
    show(f"Tokens/s is the median of {options.steps} steps, after {options.warmups} to warm up. {about_mfu}\n")

    results: Results = {}
    show("## Speed\n", report.speed_header())
    for shape, contender in line_up(options.shapes, options.contenders):
        result = run(shape, contender, options.device, options.warmups, options.steps, options.timeout)
        results[shape, contender] = result
        show(report.speed_row(result, results, peak))

    show("\n## Time by kernel, for one step")
    for result in results.values():
        show(*report.kernel_section(result, options.top))
    show("\n## Targets for one H100 or H200\n", *report.target_table(results, peak))
    return 1 if any(result.failure for result in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
