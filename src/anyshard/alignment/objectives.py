"""An algorithm's losses as objectives of the training step, and forward passes over a step's episodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.alignment.algorithm import Algorithm
from anyshard.alignment.batches import EpisodeBatch
from anyshard.alignment.rollouts import Rollouts
from anyshard.comm.mesh import Mesh
from anyshard.config.alignment import RlConfig
from anyshard.engine.objective import Forward
from anyshard.errors import InputError
from anyshard.model.heads import Output


def with_rollouts(batch: EpisodeBatch, rollouts: Rollouts, count: Callable[[Rollouts], float]) -> EpisodeBatch:
    """Give a micro-batch its part of the step's rollouts, which are on the CPU."""
    own, device = rollouts.map(lambda tensor: tensor[batch.episodes.start : batch.episodes.stop]), batch.tokens.device
    # A completion that is all masked has a stand-in of one token.
    places = own.mask.index_fill(1, torch.tensor([0]), 1).flatten().nonzero()[:, 0].to(device)
    moved, tokens = own.map(lambda tensor: tensor.to(device)), float(own.mask.sum())
    return dataclasses.replace(batch, rollouts=moved, places=places, count=count(own), learned_tokens=tokens)


def read_everywhere(
    forward: Forward, mesh: Mesh, batches: Sequence[Any], read: Callable[[Output, Any], Tensor]
) -> Tensor:
    """Run a model over each replica's micro-batches. Returns what `read` gave for them all, in order, on all ranks."""
    parts: list[Tensor] = []
    forward(batches, lambda output, batch: None if batch.filler else parts.append(read(output, batch)))
    own = torch.cat(parts).cpu() if parts and mesh.at.tp == mesh.at.cp == 0 else torch.zeros(0)
    sizes = mesh.host.stack(torch.tensor([len(own)]))[:, 0].tolist()
    everything = torch.zeros(sum(sizes))
    everything.split(sizes)[mesh.host.rank].copy_(own)
    return mesh.host.all_reduce(everything)


class PolicyObjective:
    losses = ("loss",)

    def __init__(
        self, algorithm: Algorithm, config: RlConfig, device: torch.device, corrects: bool, has_read: bool
    ) -> None:
        """corrects: whether tokens get importance weights. has_read: whether the policy has read the rollouts yet."""
        self._algorithm, self._temperature, self._flags = algorithm, config.rollout.temperature, config.policy_loss
        self._corrects, self._has_read = corrects, has_read
        self._own = ("loss", *algorithm.metrics)
        by_token = ("entropy", "importance_weight", "importance_capped") if corrects else ("entropy",)
        # An algorithm may report one of these itself, and then its own figure is the one logged.
        self._by_token = {name: f"policy_{name}" if name in self._own else name for name in by_token}
        self.metrics = (*self._own, *self._by_token.values())
        self.gap = torch.zeros((), device=device)
        """The largest difference so far, on this rank, from the log-probabilities that the tokens were drawn with."""

    def counts(self, batch: EpisodeBatch) -> Mapping[str, float]:
        per_token = (*self._algorithm.metrics_per_token, *self._by_token.values())
        return {name: batch.learned_tokens if name in per_token else batch.count for name in self.metrics}

    def compare(self, output: Output, batch: EpisodeBatch) -> None:
        self._log_probs(output, batch)

    def _log_probs(self, output: Output, batch: EpisodeBatch) -> Tensor:
        """-> [n, T]"""
        assert batch.rollouts is not None
        log_probs = batch.padded(output.log_probs(self._temperature))
        # A filler's tokens go to no expert of another rank.
        if not batch.filler:
            self.gap = self.gap.maximum((log_probs.detach() - batch.rollouts.drawn_log_probs).abs().max())
        return log_probs

    def shares(
        self, output: Output, batch: EpisodeBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        assert batch.rollouts is not None
        rollouts = dataclasses.replace(batch.rollouts, entropy=batch.padded(output.entropy(self._temperature)))
        log_probs, by_token = self._log_probs(output, batch), {"entropy": rollouts.entropy}
        if self._corrects:
            fixed = log_probs.detach()
            if not self._has_read:
                rollouts = dataclasses.replace(rollouts, old_log_probs=fixed)
            ratio = (rollouts.old_log_probs - rollouts.drawn_log_probs).exp()
            weights = ratio.clamp(max=self._flags.importance_cap)
            # The values stay, and each token's gradient is weighted, whatever the algorithm makes of them.
            log_probs = fixed + weights * (log_probs - fixed)
            by_token |= {"importance_weight": weights * rollouts.mask, "importance_capped": ratio > weights}
        sums = self._algorithm.loss(log_probs, rollouts)
        if not isinstance(sums, Mapping) or set(sums) != set(self._own) or any(s.ndim for s in sums.values()):
            name = type(self._algorithm).__name__
            raise InputError(f"{name}.loss must return a dict with one summed tensor for each of {self._own}.")
        sums = {**sums, **{self._by_token[name]: values.sum() for name, values in by_token.items()}}
        shares = {name: total * per[name] for name, total in sums.items()}
        if self._flags.entropy_coef:
            shares["loss"] = shares["loss"] - self._flags.entropy_coef * shares[self._by_token["entropy"]]
        return shares


class ValueObjective:
    metrics = losses = ("loss",)

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    def counts(self, batch: EpisodeBatch) -> Mapping[str, float]:
        return {"loss": batch.learned_tokens}

    def shares(
        self, output: Output, batch: EpisodeBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        assert batch.rollouts is not None
        values = batch.padded(output.scores(batch.scored))
        return {"loss": self._algorithm.value_loss(values, batch.rollouts) * per["loss"]}
