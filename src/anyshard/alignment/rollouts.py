"""A step's completions as an algorithm sees them."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

_NOT_GIVEN = torch.empty(0)


@dataclass(frozen=True)
class Rollouts:
    """n completions, those of one prompt next to each other, padded with zeros to T tokens. All is float32.

    A completion of several turns is its replies, joined. The observations between them are not here.
    """

    mask: Tensor
    """[n, T]: 1 for each drawn token, the stop token included. All 0 for a completion that is not to be learned."""
    old_log_probs: Tensor
    """[n, T]: under the policy that drew them; with importance correction, under the one that the step began with."""
    reference_log_probs: Tensor
    """[n, T]; with --no-reference, those that they were drawn with."""
    values: Tensor
    """[n, T]: the value model's estimate before each token; zeros if there is none."""
    rewards: Tensor
    """[n]. A completion that has none holds the mean of its group's."""
    targets: Mapping[str, Tensor] = field(default_factory=dict)
    """Each [n, ...]: what `Algorithm.prepare` returned."""
    _: KW_ONLY
    has_reward: Tensor = _NOT_GIVEN
    """[n]: 0 for a completion that was left out, and so belongs in no statistics."""
    truncated: Tensor = _NOT_GIVEN
    """[n]: 1 if a reply was cut, or the context ran out."""
    drawn_log_probs: Tensor = _NOT_GIVEN
    """[n, T]: the generator's own."""
    teacher_log_probs: Tensor = _NOT_GIVEN
    """[n, T]: those of --teacher-model; zeros if there is none."""
    entropy: Tensor = _NOT_GIVEN
    """[n, T]: of the policy before each token, in nats. In `loss` it is differentiable. See `prepare_needs`."""

    def __post_init__(self) -> None:
        zero = self.mask.new_zeros(())
        defaults = {
            "has_reward": (zero + 1).expand_as(self.rewards),
            "truncated": zero.expand_as(self.rewards),
            "drawn_log_probs": self.old_log_probs,
            "teacher_log_probs": zero.expand_as(self.mask),
            "entropy": zero.expand_as(self.mask),
        }
        for name, default in defaults.items():
            if getattr(self, name) is _NOT_GIVEN:
                object.__setattr__(self, name, default)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rollouts":
        tensors: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if name != "targets"}
        return dataclasses.replace(self, **tensors, targets={name: change(t) for name, t in self.targets.items()})

    @property
    def lengths(self) -> Tensor:
        """[n]: the tokens that each is learned from."""
        return self.mask.sum(1)

    def centered(self, scores: Tensor, group: int) -> tuple[Tensor, Tensor]:
        """Compare scores: [n] within each run of `group` completions, over those that have a reward.

        Returns each score less their mean, and how many they are: both [n / group, group], float64.
        """
        counted, scores = self.has_reward.double().view(-1, group), scores.double().view(-1, group)
        count = counted.sum(1, keepdim=True)
        # In float64 a group of equal rewards is exactly its mean, and so has no advantage.
        mean = (scores * counted).sum(1, keepdim=True) / count.clamp(min=1)
        return (scores - mean) * counted, count.expand_as(scores)
