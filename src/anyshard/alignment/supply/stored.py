"""The rollouts that a checkpoint holds for the steps after it."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard.alignment.supply.queue import Drawn
from anyshard.config.alignment import RlConfig
from anyshard.config.fields import dashed
from anyshard.config.records import check_version
from anyshard.errors import DamagedCheckpointError
from anyshard.run.plan import RunPlan

FILE = "rollouts.json"
VERSION = 1
_DRAWN_UNDER = (
    *("algorithm", "samples_per_prompt", "max_new_tokens", "temperature", "top_k", "top_p", "stop_strings"),
    *("reward_function", "reward_model", "reward_weights", "environment", "max_turns", "max_sampling_rounds"),
    "replay_routing",
)


@dataclass
class Ahead:
    """The rollouts of one step, from the moment that they are started."""

    numbers: range
    drawn_at: int
    """The step whose starting weights draw them."""
    outcome: Drawn | Exception | None = None
    raised: bool = False
    """The step has failed with this outcome. If it is tried again, they are drawn anew."""


def write_ahead(plan: RunPlan, finished: Mapping[int, Ahead], unfinished: Sequence[int]) -> bytes:
    steps = [
        {"step": step, "numbers": [each.numbers.start, each.numbers.stop], "drawn_at": each.drawn_at}
        | each.outcome.to_json()
        for step, each in finished.items()
        if isinstance(each.outcome, Drawn)
    ]
    content = {"version": VERSION, "drawn_under": _drawn_under(plan), "steps": steps, "unfinished": list(unfinished)}
    return json.dumps(content, separators=(",", ":")).encode()


def read_ahead(plan: RunPlan, wanted: Mapping[int, range]) -> tuple[dict[int, Ahead], list[str]]:
    """Return the stored rollouts that a resumed run can use, and warnings of those that it must draw again.

    wanted: the prompts of each step that may have been drawn ahead.
    """
    stored, progress = plan.origin.checkpoint, plan.progress
    if not (plan.trains and stored and stored.progress and FILE in stored.attachments):
        return {}, []
    if not plan.origin.progress or stored.progress.iteration != progress.iteration:
        return {}, []
    steps, unfinished, changed = _parse(stored.attachments[FILE](), stored.path / FILE, _drawn_under(plan))
    assert isinstance(plan.config, RlConfig)
    lag, lost = plan.config.rollout.rollout_lag, dict.fromkeys(unfinished, "were unfinished at that save")
    for step, each in steps.items():
        if changed:
            lost[step] = f"were drawn under another {changed[0]}"
        elif step - each.drawn_at > lag:
            lost[step] = f"are older than --rollout-lag {lag} allows"
        elif wanted.get(step) != each.numbers:
            lost[step] = "are of other prompts than the step now has"
    warnings = [
        f"the rollouts of step {step} in {stored.path} {why}; the checkpoint's own weights draw them again."
        for step, why in sorted(lost.items())
        if step <= plan.last_iteration and step not in plan.config.run.iterations_to_skip
    ]
    return {step: each for step, each in steps.items() if step not in lost}, warnings


def _parse(text: bytes, path: object, now: Mapping[str, Any]) -> tuple[dict[int, Ahead], list[int], list[str]]:
    try:
        content = json.loads(text)
        check_version(content["version"], VERSION, path)
        steps = {
            int(each["step"]): Ahead(range(*each["numbers"]), int(each["drawn_at"]), Drawn.from_json(each))
            for each in content["steps"]
        }
        changed = [name for name, value in content["drawn_under"].items() if now.get(name, value) != value]
        return steps, list(map(int, content["unfinished"])), changed
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is malformed ({type(error).__name__}: {error}).") from None


def _drawn_under(plan: RunPlan) -> dict[str, Any]:
    """Return all that decides rollouts beside the weights. Files count by their names, since folders may move."""
    flags = plan.config.to_dict()
    settings = {dashed(name): flags[name] for name in _DRAWN_UNDER}
    for name in ("--algorithm", "--reward-function", "--reward-model", "--environment"):
        paths = [settings[name]] if isinstance(settings[name], str) else settings[name] or []
        settings[name] = [os.path.basename(path.rstrip("/")) for path in paths]
    settings |= {"--seq-length": plan.progress.seq_length, "set of prompts": plan.data.fingerprint}
    settings |= {"vocabulary": plan.architecture.vocab_size}
    return dict(json.loads(json.dumps(settings)))
