"""The rollouts that a metrics file has logged, as text for people."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anyshard.curves.history import read_records
from anyshard.terminal import printable

Sample = dict[str, Any]
_NUMBER = (int, float, type(None))
_SAMPLE = {"prompt": (str,), "completion": (str,), "reward": _NUMBER}
_WITH_TURNS: dict[str, Any] = {"context": (str,), "turns": (list,), "ending": (str,), "reward_parts": (dict,)}
_WITH_TURNS |= {"scored": (bool,), "left_out": (bool,), "failure": (str,), "notes": (dict,)}
_TURN = {"reply": (str,), "observation": (str,), "tokens": (list,), "stopped": (bool,), "reward": _NUMBER}


@dataclass
class Transcripts:
    samples: dict[int, list[Sample]] = field(default_factory=dict)
    """By the iteration. Of a step that was taken again after a resume, those of the last time."""
    unreadable_lines: int = 0


def read_transcripts(path: Path) -> Transcripts:
    found = Transcripts()
    for record in read_records(path):
        if record is None:
            found.unreadable_lines += 1
        elif record.get("event") == "resume" and type(record.get("iteration")) is int:
            found.samples = {at: samples for at, samples in found.samples.items() if at <= record["iteration"]}
        elif record.get("event") == "completions":
            if _has(record, {"iteration": (int,), "samples": (list,)}) and all(map(_is_sample, record["samples"])):
                found.samples[record["iteration"]] = record["samples"]
            else:
                found.unreadable_lines += 1
    return found


def transcript(sample: Sample, title: str, marks: tuple[str, str]) -> Iterator[str]:
    """Yield the lines of one rollout. marks: what opens and closes a run of scored tokens."""

    def reply(text: str) -> str:
        return marks[0] + printable(text) + marks[1] if sample.get("scored", True) else printable(text)

    yield printable(f"=== {', '.join([title, *_facts(sample)])}")
    yield "--- prompt"
    # Earlier releases logged only these two texts, without the template and the stop token.
    if "turns" not in sample:
        yield from (printable(sample["prompt"]), "--- reply 1", reply(sample["completion"]))
        return
    yield printable(sample["context"])
    for number, turn in enumerate(sample["turns"], 1):
        facts = [f"reply {number}", f"{len(turn['tokens'])} token{'' if len(turn['tokens']) == 1 else 's'}"]
        if not turn["stopped"]:
            facts.append("cut")
        if turn["reward"]:
            facts.append(f"reward {_shown(turn['reward'])}")
        yield f"--- {', '.join(facts)}"
        yield reply(turn["reply"])
        if turn["observation"]:
            yield from (f"--- observation {number}", printable(turn["observation"]))
    if sample["failure"]:
        yield printable(f"--- the environment {sample['failure']}")
    for name, note in sample["notes"].items():
        yield printable(f"--- {name}: {note}")


def _facts(sample: Sample) -> list[str]:
    if "turns" not in sample:
        return [f"reward {_shown(sample['reward'])}"]
    parts = ", ".join(f"{name} {_shown(value)}" for name, value in sample["reward_parts"].items())
    reward = "left out" if sample["left_out"] else f"reward {_shown(sample['reward'])}"
    facts = [f"{reward} ({parts})" if parts else reward, f"ended by {sample['ending']}"]
    return facts if sample["scored"] else [*facts, "not scored"]


def _shown(value: float | None) -> str:
    """The file has null for what was not finite."""
    return f"{value:.4g}" if value is not None and abs(value) < 1e100 else "nan"


def _has(value: Any, kinds: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(key in value and type(value[key]) in kind for key, kind in kinds.items())


def _is_sample(sample: Any) -> bool:
    if not _has(sample, _SAMPLE):
        return False
    return "turns" not in sample or (
        _has(sample, _WITH_TURNS)
        and all(_has(turn, _TURN) for turn in sample["turns"])
        and all(type(value) in _NUMBER for value in sample["reward_parts"].values())
    )
