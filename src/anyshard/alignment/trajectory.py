"""What one rollout of a prompt has drawn, and what it earned."""

from dataclasses import dataclass

from anyshard.data.prompts import Prompt


@dataclass(frozen=True)
class Trajectory:
    prompt: Prompt
    tokens: list[int]
    log_probs: list[float]
    text: str
    """Without the stop token."""
    stopped: bool
    reward: float = 0.0
