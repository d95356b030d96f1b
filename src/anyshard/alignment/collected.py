"""What a collection has gathered, and its form as JSON."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anyshard.alignment.trajectory import Trajectory, Turn
from anyshard.data.prompts import Prompt


@dataclass(frozen=True)
class Collected:
    trajectories: Sequence[Trajectory]
    """The samples of each prompt, next to each other."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """For the metrics file: only what the trajectories cannot tell."""

    def to_json(self) -> dict[str, Any]:
        """Samples share one copy of their prompt. A value of a record that JSON lacks, such as a date, becomes text."""
        prompts = {id(each.prompt): each.prompt for each in self.trajectories}
        places = {key: place for place, key in enumerate(prompts)}
        trajectories = [
            vars(each) | {"prompt": places[id(each.prompt)], "turns": [_write_turn(turn) for turn in each.turns]}
            for each in self.trajectories
        ]
        written = json.loads(json.dumps([prompt._asdict() for prompt in prompts.values()], default=str, skipkeys=True))
        return {"prompts": written, "trajectories": trajectories, "figures": dict(self.figures)}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Collected":
        prompts = [Prompt(**prompt) for prompt in value["prompts"]]
        trajectories = [
            Trajectory(**each | {"prompt": prompts[each["prompt"]], "turns": list(map(_read_turn, each["turns"]))})
            for each in value["trajectories"]
        ]
        return cls(trajectories, value["figures"])


def _write_turn(turn: Turn) -> dict[str, Any]:
    return vars(turn) | {"messages": list(turn.messages), "routing": base64.b64encode(turn.routing).decode()}


def _read_turn(turn: dict[str, Any]) -> Turn:
    decoded: dict[str, Any] = {"messages": tuple(turn["messages"]), "routing": base64.b64decode(turn["routing"])}
    return Turn(**turn | decoded)
