"""What the path flags ask for: which part of which source goes into each set."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from anyshard.config.data import SETS, DataConfig
from anyshard.config.fields import dashed
from anyshard.errors import InputError
from anyshard.store.paths import path_of

MOCK = "mock data"


@dataclass(frozen=True)
class Share:
    """A source's part in one set."""

    path: str
    weight: float | None = None
    cuts: tuple[float, ...] = (0.0, 1.0)
    """Fractions of the source. This share lies between cut `part` and the next."""
    part: int = 0
    shares: tuple[float, ...] | None = None
    """The --split that the cuts come from, if any."""


Groups = dict[str, list[Share]]


def requested_sets(config: DataConfig, default_split: str, whole: bool) -> dict[str, Groups]:
    """Return the named groups of train, valid and test. With `whole`, only valid: all data, if none is held out."""
    sets = {name: _own_groups(config, name) for name in SETS}
    blend = [(MOCK, None)] if config.mock_data else parse_blend(config.data_path, "--data-path")
    if not blend and not any(sets.values()):
        raise InputError("there is no data; give --data-path, or --mock-data for random tokens.")
    if whole and config.holds_out:
        valid = requested_sets(config, default_split, whole=False)["valid"]
        if not valid:
            raise InputError(f"--split {config.split} holds nothing out; raise its second share, or leave it out.")
        return {"train": {}, "valid": valid, "test": {}}
    if whole:
        everything = {"": [Share(path) for path, _ in blend]} if blend else sets["test"] or sets["train"]
        return {"train": {}, "valid": everything, "test": {}}
    if len(sets["train"]) > 1:
        raise InputError("--train-weighted-split-paths takes one group; join them with commas.")
    shares = config.shares("1" if any(sets.values()) else default_split)
    cuts = (0.0, *itertools.accumulate(shares))
    for part, name in enumerate(SETS):
        if blend and shares[part]:
            sets[name] = {"": [Share(path, weight, cuts, part, shares) for path, weight in blend]}
    return sets


def parse_blend(words: Sequence[str], flag: str) -> list[tuple[str, float | None]]:
    if len(words) == 1 and not Path(words[0]).exists() and _number((words[0].split() or [""])[0]) is not None:
        words = words[0].split()
    weights = [_number(word) for word in words[::2]]
    if words and len(words) % 2 == 0 and None not in weights and not _all_numbered_paths(words):
        _check_weights(weights, flag)
        return [(path, weight) for path, weight in zip(words[1::2], weights) if weight]
    if stray := [word for word in words if _number(word) is not None and not Path(word).exists()]:
        raise InputError(f"{flag} has the weight {stray[0]}, but not one before every path; write WEIGHT PATH ...")
    # A shell's glob names both files of an indexed dataset.
    named = set(words)
    return [(word, None) for word in words if not (word.endswith(".idx") and word[:-4] + ".bin" in named)]


def _all_numbered_paths(words: Sequence[str]) -> bool:
    return all(_number(word) is not None and Path(word).exists() for word in words)


def doubtful_weights(config: DataConfig) -> list[str]:
    """Return a warning for each weight that is also the name of a file or a folder."""
    warnings = []
    for flag in ("data_path", *(f"{name}_data_path" for name in SETS)):
        words = getattr(config, flag)
        if any(weight is not None for _, weight in parse_blend(words, dashed(flag))):
            both = dict.fromkeys(word for word in words[::2] if os.path.exists(word))
            warnings += [f"{dashed(flag)} takes {word} as a weight; for that path, write ./{word}." for word in both]
    return warnings


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _check_weights(weights: list[float | None], flag: str) -> None:
    if not all(weight is not None and 0 <= weight < math.inf for weight in weights) or not any(weights):
        raise InputError(f"{flag}: weights must be 0 or more, and one must be above 0.")


def _own_groups(config: DataConfig, name: str) -> Groups:
    if words := getattr(config, f"{name}_data_path"):
        return {"": [Share(path, weight) for path, weight in parse_blend(words, f"--{name}-data-path")]}
    flag = f"{name}_weighted_split_paths"
    texts = getattr(config, flag)
    if file := getattr(config, f"{flag}_path"):
        try:
            texts = re.findall(r'"([^"]*)"', path_of(file).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"{dashed(flag)}-path {file} cannot be read ({error}).") from None
        if not texts:
            raise InputError(
                f'{file} holds no group; write each as "NAME: WEIGHT START:END PATH, ...", with the quotes.'
            )
    groups = dict(_parse_group(text, dashed(flag)) for text in texts)
    if len(groups) < len(texts):
        raise InputError(f"{dashed(flag)} has two groups of one name; rename one.")
    return groups


def _parse_group(text: str, flag: str) -> tuple[str, list[Share]]:
    name, _, entries = text.strip().strip('"').partition(":")
    shares = []
    for entry in entries.split(","):
        match = re.fullmatch(r"\s*(\S+)\s+([^\s:]+):(\S+)\s+(\S.*?)\s*", entry)
        weight, start, end = (_number(word) for word in match.groups()[:3]) if match else (None, None, None)
        if not match or weight is None or start is None or end is None or not 0 <= start < end <= 1:
            form = '"NAME: WEIGHT START:END PATH, ...", in quotes, with 0 <= START < END <= 1'
            raise InputError(f"{flag} has {text!r:.200}; write {form}.")
        shares.append(Share(match[4], weight, (start, end)))
    _check_weights([share.weight for share in shares], flag)
    return name.strip(), [share for share in shares if share.weight]
