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
from anyshard.engine.objective import Forward
from anyshard.errors import InputError
from anyshard.model.heads import Output


def with_rollouts(batch: EpisodeBatch, rollouts: Rollouts, count: Callable[[Rollouts], float]) -> EpisodeBatch:
    """Give a micro-batch its part of the step's rollouts, which are on the CPU."""
    own, device = rollouts.map(lambda tensor: tensor[batch.episodes.start : batch.episodes.stop]), batch.tokens.device
    places = own.mask.flatten().nonzero()[:, 0].to(device)
    return dataclasses.replace(batch, rollouts=own.map(lambda t: t.to(device)), places=places, count=count(own))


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

    def __init__(self, algorithm: Algorithm, temperature: float, device: torch.device) -> None:
        self._algorithm, self._temperature = algorithm, temperature
        self.metrics = ("loss", *algorithm.metrics)
        self.gap = torch.zeros((), device=device)
        """The largest difference so far, on this rank, from the log-probabilities that the tokens were drawn with."""

    def counts(self, batch: EpisodeBatch) -> Mapping[str, float]:
        return dict.fromkeys(self.metrics, batch.count)

    def log_probs(self, output: Output, batch: EpisodeBatch) -> Tensor:
        """-> [n, T]"""
        assert batch.rollouts is not None
        log_probs = batch.padded(output.log_probs(self._temperature))
        self.gap = self.gap.maximum((log_probs.detach() - batch.rollouts.old_log_probs).abs().max())
        return log_probs

    def compare(self, output: Output, batch: EpisodeBatch) -> None:
        self.log_probs(output, batch)

    def shares(
        self, output: Output, batch: EpisodeBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        assert batch.rollouts is not None
        sums = self._algorithm.loss(self.log_probs(output, batch), batch.rollouts)
        if not isinstance(sums, Mapping) or set(sums) != set(self.metrics) or any(s.ndim for s in sums.values()):
            name = type(self._algorithm).__name__
            raise InputError(f"{name}.loss must return a dict with one summed tensor for each of {self.metrics}.")
        return {name: total * per[name] for name, total in sums.items()}


class ValueObjective:
    metrics = losses = ("loss",)

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    def counts(self, batch: EpisodeBatch) -> Mapping[str, float]:
        return {"loss": batch.weight_sum}

    def shares(
        self, output: Output, batch: EpisodeBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        assert batch.rollouts is not None
        values = batch.padded(output.scores(batch.scored))
        return {"loss": self._algorithm.value_loss(values, batch.rollouts) * per["loss"]}
