"""What one rollout of a prompt has drawn, and what it earned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from anyshard.data.prompts import Prompt

Ending = Literal["stop", "length", "turns", "context", "timeout", "error"]
"""Without an environment, "stop" or "length" as its one reply ended. With one, "stop" if it said that it was done."""


@dataclass(frozen=True)
class Turn:
    """A reply of the model, and what followed it."""

    tokens: list[int]
    """As they were drawn, with the stop token if one came. Only these are scored."""
    log_probs: list[float]
    text: str
    """Without the stop token."""
    stopped: bool
    observation: list[int] = field(default_factory=list)
    """The ids between this reply and the next."""
    messages: Sequence[Mapping[str, Any]] = ()
    """What the environment answered."""
    reward: float = 0.0
    """What the environment gave for this reply."""
    routing: bytes = b""
    """With --replay-routing: `Completion.routing` as little-endian int16, for the positions that no turn before fed."""


@dataclass(frozen=True)
class Trajectory:
    prompt: Prompt
    turns: Sequence[Turn]
    ending: Ending
    reward: float = 0.0
    reward_parts: Mapping[str, float] = field(default_factory=dict)
    """Before their weights."""
    left_out: bool = False
    """It has no reward, and nothing is learned from it. Only then may it have no turns."""
    failure: str = ""
    """How its environment failed, as words that follow the environment's name."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What reward functions have said of it beside numbers."""

    @property
    def tokens(self) -> list[int]:
        """Those that were drawn, in all turns."""
        return [token for turn in self.turns for token in turn.tokens]

    @property
    def log_probs(self) -> list[float]:
        return [value for turn in self.turns for value in turn.log_probs]

    @property
    def text(self) -> str:
        """The last reply."""
        return self.turns[-1].text if self.turns else ""

    @property
    def transcript(self) -> list[Mapping[str, Any]]:
        """The whole chat: the prompt, and each reply with the environment's answer."""
        chat: list[Mapping[str, Any]] = [*(self.prompt.chat or [{"role": "user", "content": self.prompt.text}])]
        for turn in self.turns:
            chat += [{"role": "assistant", "content": turn.text}, *turn.messages]
        return chat

    @property
    def stopped(self) -> bool:
        """Whether no reply was cut."""
        return all(turn.stopped for turn in self.turns)
