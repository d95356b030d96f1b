"""Running a drill's random draws, one for each seed."""

import argparse
import traceback
from collections.abc import Callable


def seed_parser(description: str | None, draws: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--draws", type=int, default=draws)
    parser.add_argument("--first-seed", type=int, default=0)
    return parser


def check_seeds(options: argparse.Namespace, check: Callable[[int], None]) -> int:
    """Return the exit status. A draw that fails does not stop the others."""
    failed = []
    for seed in range(options.first_seed, options.first_seed + options.draws):
        try:
            check(seed)
        except Exception:
            traceback.print_exc(limit=-1)
            failed.append(seed)
    print(f"{options.draws - len(failed)} of {options.draws} draws match the one-process run; failed seeds: {failed}")
    return bool(failed)
