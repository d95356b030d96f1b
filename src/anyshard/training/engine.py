"""One model on one mesh: the training step, and passes without one."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.profiler import record_function

from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Wait
from anyshard.comm.mesh import Mesh
from anyshard.comm.readback import Readback
from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.kernels.interface import Kernels
from anyshard.optim.reduce import GradientReducer, WeightGatherer, sum_of_squares
from anyshard.optim.rules import Rates, Update, make_rule
from anyshard.pipeline.executor import Executor
from anyshard.pipeline.receives import receives_before
from anyshard.pipeline.schedules import actions_of_rank
from anyshard.state.flat import FlatWeights, Replicas
from anyshard.state.shard import Held, Shard, WeightGradients
from anyshard.training.ballot import Ballot
from anyshard.training.objectives import Objective, Preparing


class StagedModel(Protocol):
    """A rank's stages by their global number, each an nn.Module that is an `executor.Stage`, and their parameters."""

    @property
    def stages(self) -> Mapping[int, Any]: ...

    @property
    def shards(self) -> Sequence[Shard]: ...

    @property
    def weight_gradients(self) -> WeightGradients: ...


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]
    """The objective's, and always "loss"."""
    grad_norm: float
    tokens: int

    @property
    def skipped(self) -> bool:
        return not (math.isfinite(self.grad_norm) and math.isfinite(self.metrics["loss"]))


class Engine:
    """All ranks of the mesh make the same calls, each with its replica's micro-batches: any number, also none."""

    def __init__(
        self,
        model: StagedModel,
        mesh: Mesh,
        dtype: torch.dtype,
        config: ParallelConfig,
        optimizer: OptimizerConfig | None,
        kernels: Kernels,
    ) -> None:
        """Without `optimizer` the model is frozen."""
        self.model, self.mesh, self.config = model, mesh, config
        self.dropout = True
        """Turned off, steps run the model as it is evaluated."""
        self.changed = False
        """Set just before an update touches the weights. The owner clears it once its own records have followed."""
        replicas = Replicas(mesh.dp.size, mesh.dp.rank, config.use_distributed_optimizer)
        self.flat = FlatWeights(
            model.shards, dtype, mesh.device, replicas, bucket_size=config.ddp_bucket_size, trainable=bool(optimizer)
        )
        self._reducer = GradientReducer(self.flat, mesh, config.overlap_grad_reduce)
        self._gatherer = WeightGatherer(self.flat, mesh, config.overlap_param_gather)
        self._rule = make_rule(optimizer, mesh, self.flat.trainable, kernels) if optimizer else None
        self._clip = optimizer.clip_grad if optimizer else 0.0
        self._counted = [bucket.gradients[run] for bucket in self.flat.trainable for run in bucket.counted_runs()]
        # Results are the same on a replica's tensor-parallel ranks, so one of them speaks for all.
        self._speaks = mesh.at.tp == 0 and mesh.at.pp == mesh.layout.pp - 1

    @property
    def architecture(self) -> Architecture | None:
        """None for a user's own model."""
        return getattr(self.model, "architecture", None)

    def train_step(
        self,
        batches: Sequence[Any],
        objective: Objective,
        rates: Rates,
        number: int,
        loss_scale: float = 1.0,
        ballot: Ballot | None = None,
    ) -> StepResult:
        """Make update `number`, unless the loss or a gradient is not finite on some rank."""
        *values, tokens, norm = self.launch_step(batches, objective, rates, number, loss_scale, ballot).tolist()
        if ballot:
            ballot.count(values[len(objective.metrics) :])
        return StepResult(_with_loss(objective, dict(zip(objective.metrics, values))), norm, int(tokens))

    def launch_step(
        self,
        batches: Sequence[Any],
        objective: Objective,
        rates: Rates,
        number: int,
        loss_scale: float,
        ballot: Ballot | None = None,
    ) -> Readback:
        """Run the step without waiting for the device. Returns the metrics, votes, tokens and gradient norm."""
        assert self._rule is not None, "the model is frozen"
        batches = objective.prepare(batches) if isinstance(objective, Preparing) else batches
        totals = self._counts(batches, objective)
        shares, summed = torch.zeros_like(totals), self._start_sum_over_replicas(totals)

        @functools.cache
        def per() -> dict[str, Tensor]:
            summed()
            return dict(zip(objective.metrics, torch.where(totals > 0, 1 / totals, 0.0).float()))

        def finish(output: Any, batch: Any) -> Tensor:
            values = objective.shares(output, batch, per(), loss_scale)
            shares.add_(torch.stack([values[name].detach() for name in objective.metrics]))
            return torch.stack([values[name] for name in objective.losses]).sum() * loss_scale

        self._reducer.begin(len(batches))
        self._run(self.config.pipeline_schedule or "1f1b", batches, finish)
        per()
        self._gatherer.finish()
        self._reducer.finish()
        with record_function("anyshard.optimizer"), torch.no_grad():
            tokens = shares.new_full((1,), sum(batch.real_tokens for batch in batches))
            squares = sum_of_squares(self._counted, self.mesh.device)[None]
            votes = torch.tensor(ballot.cast() if ballot else [], dtype=torch.float64)
            own = [shares * self._speaks, votes.to(self.mesh.device, non_blocking=True), tokens * self._speaks, squares]
            summary = self.mesh.world.all_reduce(torch.cat(own))
            norm = summary[-1].sqrt_().div_(loss_scale)
            loss = torch.stack([summary[objective.metrics.index(name)] for name in objective.losses]).sum()
            clipping = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else torch.ones_like(norm)
            skip = (~(norm + loss).isfinite()).float()
            # The host gets the figures while the update runs, and has the next step queued before that ends.
            figures = Readback(summary)
            self.changed = True
            self._rule(self.flat.trainable, Update(number, rates, (clipping * loss_scale).float(), skip))
            self._gatherer.start()
        return figures

    def evaluate(self, rounds: Iterable[Sequence[Any]], objective: Objective) -> dict[str, float]:
        """Return the objective's metrics over all the rounds of micro-batches, and the scored "tokens"."""
        sums = self._counts([], objective)
        totals, scored = torch.zeros_like(sums), sums.new_zeros(1)
        per = dict.fromkeys(objective.metrics, torch.ones((), device=self.mesh.device))

        def finish(output: Any, batch: Any) -> None:
            values = objective.shares(output, batch, per, 1.0)
            sums.add_(torch.stack([values[name] for name in objective.metrics]))

        for batches in rounds:
            self.forward(objective.prepare(batches) if isinstance(objective, Preparing) else batches, finish)
            totals += self._counts(batches, objective)
            scored += sum(len(batch.scored) for batch in batches)
        *values, tokens = self.mesh.world.all_reduce(torch.cat([sums, totals, scored]) * self._speaks).tolist()
        pairs = zip(objective.metrics, values, values[len(objective.metrics) :])
        means = {name: total / count if count else 0.0 for name, total, count in pairs}
        return _with_loss(objective, means) | {"tokens": int(tokens)}

    def forward(self, batches: Sequence[Any], finish: Callable[[Any, Any], None]) -> None:
        """Run without dropout or gradients. The last stage's ranks get `finish(output, batch)` calls, in order."""
        self._run("forward", batches, finish)

    def load(self, source: Checkpoint, optimizer: bool = False) -> None:
        """Read just this rank's boxes from a checkpoint of any format and layout."""
        self.settle()
        self.flat.fill(source.read_into, optimizer)

    def weights(self) -> list[Held]:
        self.settle()
        return self.flat.weights()

    def settle(self) -> None:
        """Wait for updated weights that are still on their way from other replicas."""
        self._gatherer.finish()

    def weight_norm(self) -> float:
        squares = sum_of_squares((held.tensor.view(-1) for held in self.flat.owned(optimizer=False)), self.mesh.device)
        return math.sqrt(self.mesh.world.all_reduce(squares))

    def zeros_in_gradient(self) -> int:
        held = (part for b in self.flat.trainable for part in b.cut(b.own_gradients, b.updated, counted_only=True))
        zeros = sum(part.box.numel - int(part.tensor.count_nonzero()) for part in held)
        return int(self.mesh.host.all_reduce(torch.tensor(zeros)))

    def _run(self, schedule: str, batches: Sequence[Any], finish: Callable[[Any, Any], Tensor | None]) -> None:
        training = self.dropout and schedule != "forward"
        for stage in self.model.stages.values():
            if stage.training != training:
                stage.train(training)
        layout, model = self.mesh.layout, self.model
        shape = schedule, layout.pp, layout.virtual, len(batches), self.mesh.at.pp
        posts = receives_before(*shape) if self.mesh.backend == "nccl" and layout.pp > 1 else ()
        actions, early = actions_of_rank(*shape), self.config.overlap_p2p_communication and not posts
        Executor(self.mesh, model.stages, model.weight_gradients, actions, batches, finish, early, posts).run()

    def _start_sum_over_replicas(self, counts: Tensor) -> Wait:
        """On the replicas' own group, NCCL would queue this behind the weights that are still being gathered."""
        if self.mesh.dp.size == 1:
            return lambda: None
        return self.mesh.world.start_all_reduce(counts.mul_(self._speaks))

    def _counts(self, batches: Sequence[Any], objective: Objective) -> Tensor:
        counts = [objective.counts(batch) for batch in batches]
        totals = torch.tensor([sum(c[name] for c in counts) for name in objective.metrics], dtype=torch.float64)
        return totals.to(self.mesh.device, non_blocking=True)


def _with_loss(objective: Objective, metrics: dict[str, float]) -> dict[str, float]:
    return metrics | {"loss": sum(metrics[name] for name in objective.losses)}
