"""Every decoder-only text type of the installed transformers: a step under --fsdp on two ranks, against the class.

One pair of ranks serves all types. Verdicts are kept in --folder, so a sweep that was stopped goes on where it was.
"""

import argparse
import collections
import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # Some config classes would ask the hub for their defaults.

import transformers

import anyshard
from anyshard.checkpoint.huggingface.families import FAMILIES
from anyshard.checkpoint.huggingface.wrapper import WRAPPERS
from tests.support.hosted import NOT_TEXT_DECODERS, decoder_types
from tests.support.hosted_sweep import check_each, verdicts, write_pairs

MARK = "<!-- The rest is written by drills/transformers_types.py. -->"
SPLITS = {"pp": "pipeline parallelism", "tp": "tensor parallelism"}


def sweep(types: list[str], folder: Path, ranks: int, flags: dict[str, Any]) -> None:
    flags = flags | write_pairs(folder)
    while left := sorted(set(types) - verdicts(folder).keys()):
        try:
            anyshard.spawn(check_each, ranks, left, folder, flags)
        except Exception as error:  # The type that ended the ranks has its verdict, and the others go on.
            if left[0] not in verdicts(folder):
                raise
            if "stopped by a signal" in str(error):
                max(folder.glob("*.json"), key=lambda path: path.stat().st_mtime).unlink()
                raise
            print(f"the ranks ended: {str(error).splitlines()[-1]:.200}", file=sys.stderr)


def _abilities(verdict: dict[str, Any]) -> list[str]:
    """Return what the run's summary said of packing and attention, and whether it matched at PP 2 and at TP 2."""
    if "runs" not in verdict:
        return [""] * 4
    attention = verdict["runs"].removeprefix("with ").removeprefix("the class's ").partition(" attention")[0]
    splits = ["yes" if verdict.get(axis) == "matches" else "no" for axis in SPLITS]
    return ["yes" if "on packed" in verdict["runs"] else "no", attention, *splits]


def _verdicts_on(types: list[str], folder: Path, ranks: int, flags: dict[str, Any], again: bool) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    for name, verdict in verdicts(folder).items():
        if again and name in types and verdict["verdict"] != "matches":
            (folder / f"{name}.json").unlink()
    sweep(types, folder.resolve(), ranks, flags)
    found = {name: verdict for name, verdict in verdicts(folder).items() if name in types}
    for name, verdict in found.items():
        if verdict["verdict"] != "matches":
            print(name, *verdict.values())
    print(flags, dict(collections.Counter(verdict["verdict"] for verdict in found.values())))
    return found


def table(found: dict[str, Any]) -> str:
    counts = collections.Counter(verdict["verdict"] for verdict in found.values())
    lines = [
        f"With transformers {transformers.__version__}, {counts['matches']} of {len(found)} types match "
        f"({counts['matches'] / len(found):.0%}).",
        "",
        "| `model_type` | Built in too | Result | Largest gradient error | Packed | Attention | PP | TP |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for name, verdict in sorted(found.items()):
        result = verdict["verdict"] + (f": {verdict['detail'].partition('; ')[0]}" if "detail" in verdict else "")
        error = f"{verdict['gradient_error']:.0e}" if "gradient_error" in verdict else ""
        built_in = "yes" if name in (*FAMILIES, *WRAPPERS) else ""
        lines.append("| " + " | ".join([f"`{name}`", built_in, result, error, *_abilities(verdict)]) + " |")
    lines += [
        "",
        "transformers lists these as causal language models too. They are no decoder-only models of text:",
        "",
    ]
    for reason in dict.fromkeys(NOT_TEXT_DECODERS.values()):
        names = ", ".join(f"`{name}`" for name, own in NOT_TEXT_DECODERS.items() if own == reason)
        lines.append(f"- Each of {names} is {reason}.")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="default: all")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--again", action="store_true", help="try again those that have not matched")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--flags", type=json.loads, default={"fsdp": True}, help="the layout, as JSON")
    parser.add_argument("--table", type=Path, help="the page whose table to write: docs/transformers-types.md")
    args = parser.parse_args()
    types = args.types or decoder_types()
    found = _verdicts_on(types, args.folder, args.ranks, args.flags, args.again)
    results = [verdict["verdict"] for verdict in found.values()]
    too_few = results.count("matches") < 0.9 * len(found)
    if args.table:
        for axis, words in SPLITS.items():
            offered = [name for name, own in found.items() if "runs" in own and words not in own["lacks"]]
            for name, own in _verdicts_on(offered, args.folder / axis, 2, {axis: 2}, args.again).items():
                found[name][axis] = own["verdict"]
                results.append(own["verdict"])
        args.table.write_text(f"{args.table.read_text().partition(MARK)[0]}{MARK}\n\n{table(found)}")
    return int(too_few or "wrong" in results or "crashed" in results)


if __name__ == "__main__":
    sys.exit(main())
