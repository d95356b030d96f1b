"""One model on one mesh: the training step, and passes without one."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from anyshard.checkpoint.quantized_base import with_codes
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.mesh import Mesh
from anyshard.comm.peers import Wait
from anyshard.comm.readback import Readback
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.engine.ballot import Ballot
from anyshard.engine.extended import Extended, reported
from anyshard.engine.objective import Objective, Preparing
from anyshard.extension.bundle import NO_EXTENSIONS
from anyshard.kernels.interface import Kernels
from anyshard.layout.codes import is_codes
from anyshard.layout.grid import Layout
from anyshard.layout.specs import tied_ranks
from anyshard.model.protocol import Model
from anyshard.optim.averaging import with_averaging
from anyshard.optim.freezing import first_trained_stage, freeze, with_frozen
from anyshard.optim.rules import make_rule
from anyshard.optim.update import Rates, Update
from anyshard.pipeline.executor import Executor
from anyshard.pipeline.receives import receives_before
from anyshard.pipeline.schedules import actions_of_rank
from anyshard.state.param import Held
from anyshard.state.parameters import Parameters
from anyshard.state.sums import PlainSums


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
    """All ranks of the mesh make the same calls, each with its share of the micro-batches, which may be none."""

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        config: ParallelConfig,
        optimizer: OptimizerConfig | None,
        kernels: Kernels,
        unfrozen_at: Mapping[str, int] | None = None,
    ) -> None:
        """The model has no values until a `load`. Without `optimizer` it is frozen. See `Progress.unfrozen_at`."""
        self.model, self.mesh, self.config = model, mesh, config
        self.dropout = True
        """Turned off, steps run the model as it is evaluated."""
        self.granule = 1
        """Set by an owner whose micro-batches never cut a run of this many consecutive samples."""
        self.counts_zeros = False
        """Turned on, steps count what `zeros_in_gradient` returns, before the update spoils the gradients."""
        self.extensions = NO_EXTENSIONS
        """Set by the owner of the model that a run trains. Their objectives join whichever it is given."""
        self._zeros = torch.zeros((), dtype=torch.int64, device=mesh.device)
        self.changed = False
        """Set just before an update touches the weights. The owner clears it once its own records have followed."""
        self.staged = staged = model.build(mesh, config, kernels)
        patterns = optimizer.frozen if optimizer else ()
        freeze(patterns, staged.units)
        specs = with_frozen(patterns, model.tensors())
        self._first_trained = first_trained_stage(specs, mesh.layout)
        self.parameters = Parameters(
            staged.units, mesh, staged.weight_dtype, config, bool(optimizer), staged.weight_gradients
        )
        self.staged.after_allocation()
        self.parameters.optimizer_state.unfrozen_at = unfrozen_at or {}
        self._faults = faults = staged.terms.faults
        self._rule = make_rule(optimizer, mesh, self.parameters, kernels, specs, faults) if optimizer else None
        if optimizer and optimizer.ema_decay and self._rule:
            self.parameters.optimizer_state.allocate_averages()
            self._rule = with_averaging(optimizer, self._rule)
        self._tallies = 0
        self._clip = optimizer.clip_grad if optimizer else 0.0
        # Results are the same on a replica's tensor- and context-parallel ranks, so one of them speaks for all.
        self._speaks = mesh.at.tp == mesh.at.cp == 0 and mesh.at.pp == mesh.layout.pp - 1

    @property
    def architecture(self) -> Architecture | None:
        return self.model.architecture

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
        objective, changed = self._extended(objective), self.changed
        *values, tokens, norm = self.launch_step(batches, objective, rates, number, loss_scale, ballot).tolist()
        names = (*objective.metrics, *self.staged.terms.names)
        tallied = len(names) + self._tallies
        if ballot:
            ballot.count(values[tallied:])
        result = StepResult(_with_loss(objective, dict(zip(names, values))), norm, int(tokens))
        if self._runs_users_code and (result.skipped or self._faults.stopped_update):
            self.changed = changed
            self._raise_faults()
            self.changed = True
        result.metrics.update(self.staged.follow(values[len(names) : tallied], updated=not result.skipped))
        self.staged.after_step(batches, updated=not result.skipped)
        return result

    def launch_step(
        self,
        batches: Sequence[Any],
        objective: Objective,
        rates: Rates,
        number: int,
        loss_scale: float,
        ballot: Ballot | None = None,
    ) -> Readback:
        """Run the step without waiting for the device. Returns the metrics, tallies, votes, tokens and norm."""
        assert self._rule is not None, "the model is frozen"
        batches = objective.prepare(batches) if isinstance(objective, Preparing) else batches
        self.staged.survey(batches, self.granule, lambda: self._run("forward", batches, lambda *_: None, self.dropout))
        totals, terms, device = self._counts(batches, objective), self.staged.terms, self.mesh.device
        sums, shares, counted = self.parameters.sums, torch.zeros_like(totals[:-1]), self._start_counting(totals)

        @functools.cache
        def per() -> Tensor:
            """-> [metrics + 1]: one over each global count, and over the tokens."""
            counted()
            counts = sums.total(totals)
            return torch.where(counts > 0, 1 / counts, 0.0).float()

        def finish(output: Any, batch: Any) -> Tensor:
            weights = torch.zeros_like(per()) if batch.filler else per()
            values = objective.shares(output, batch, dict(zip(objective.metrics, weights)), loss_scale)
            shares.add_(sums.terms(torch.stack([values[name].detach() for name in objective.metrics])))
            loss = torch.stack([values[name] for name in objective.losses]).sum() * loss_scale
            self.staged.units[-1].ends_with(loss)
            return loss

        self._faults.gradients_may_overflow = loss_scale != 1
        self.parameters.begin_step(len(batches), loss_scale)
        terms.begin(lambda: per()[-1] * loss_scale)
        self._run(self.config.pipeline_schedule or "1f1b", batches, finish, self.dropout)
        per_token, squares = per()[-1], self.parameters.finish_gradients()
        with record_function("anyshard.optimizer"), torch.no_grad():
            if self._runs_users_code:
                squares = squares.masked_fill(self._faults.flag(device), math.nan)
            votes = torch.tensor(ballot.cast() if ballot else [], dtype=torch.float64).to(device, non_blocking=True)
            tokens = totals[-1:] * (self.mesh.rank == 0)
            tallies = self.staged.tallies(device)
            counts, self._tallies = sums.terms(torch.cat([tallies.double(), votes])), len(tallies)
            own = [shares * self._speaks, terms.finish(sums, device), counts, tokens, squares[None]]
            summary = sums.total(self.mesh.world.all_reduce(torch.cat(own)))
            if terms.names:
                summary[len(shares) : len(shares) + len(terms.names)] *= per_token
            norm = summary[-1].sqrt_().div_(loss_scale)
            loss = torch.stack([summary[objective.metrics.index(name)] for name in objective.losses]).sum()
            clipping = ((norm + 1e-6) / self._clip).clamp(min=1) if self._clip else torch.ones_like(norm)
            update = Update(number, rates, (clipping * loss_scale).float(), (~(norm + loss).isfinite()).float())
            # The host gets the figures while the update runs, and has the next step queued before that ends.
            figures = Readback(summary)
            if self.counts_zeros:
                self._count_zeros()
            self.changed = True
            self.parameters.update(functools.partial(self._rule, update=update))
        return figures

    def evaluate(self, rounds: Iterable[Sequence[Any]], objective: Objective) -> dict[str, float]:
        """Return the objective's metrics over all the rounds of micro-batches, and the scored "tokens"."""
        objective = self._extended(objective)
        totals, device = self._counts([], objective), self.mesh.device
        sums = self.parameters.sums
        shares, per = torch.zeros_like(totals), dict.fromkeys(objective.metrics, torch.ones((), device=device))

        def finish(output: Any, batch: Any) -> None:
            values = objective.shares(output, batch, per, 1.0)
            if not batch.filler:
                shares[:-1] += sums.terms(torch.stack([values[name] for name in objective.metrics]))
                shares[-1] += sums.terms(totals.new_full((), len(batch.scored)))

        for batches in rounds:
            self.forward(objective.prepare(batches) if isinstance(objective, Preparing) else batches, finish)
            totals += self._counts(batches, objective)
        values, counts = sums.total(self.mesh.world.all_reduce(torch.stack([shares, totals]) * self._speaks)).tolist()
        means = {name: total / count if count else 0.0 for name, total, count in zip(objective.metrics, values, counts)}
        return _with_loss(objective, means) | {"tokens": int(values[-1])}

    def forward(self, batches: Sequence[Any], finish: Callable[[Any, Any], None]) -> None:
        """Run without dropout or gradients. The last stage's ranks get `finish(output, batch)` calls, in order."""
        self._run("forward", batches, finish, training=False)
        if self._runs_users_code:
            self._raise_faults()

    def load(self, source: Checkpoint, optimizer: bool = False) -> None:
        """Read just this rank's boxes from a checkpoint of any format and layout."""
        self.parameters.fill(with_codes(source, self.architecture).read_all, optimizer)

    def weights(self) -> list[Held]:
        return self.parameters.weights()

    def close(self) -> None:
        self.mesh.close()
        self.parameters.close()
        # Muon's plan holds views of the gradients.
        self._rule = None

    def weight_norm(self) -> float:
        runs = ((0, held.tensor.view(-1)) for held in self.parameters.owned(optimizer=False) if not is_codes(held.name))
        return math.sqrt(self.mesh.world.all_reduce(PlainSums().squares(runs, self.mesh.device)))

    def zeros_in_gradient(self) -> int:
        return int(self.mesh.host.all_reduce(self._zeros.to("cpu", copy=True)))

    @property
    def _runs_users_code(self) -> bool:
        return bool(self.extensions or (self.architecture and self.architecture.extensions))

    def _extended(self, objective: Objective) -> Objective:
        own = self.extensions.loaded.objectives
        return Extended(objective, own, self._faults) if own else objective

    def _raise_faults(self) -> None:
        self.mesh.host.together(self._faults.raise_first, users_code=True)

    def _count_zeros(self) -> None:
        self._zeros.zero_()
        for run in self.parameters.optimizer_state.runs:
            for part in run.bucket.cut(run.gradients, run.elements, counted_only=True):
                self._zeros += part.box.numel - part.tensor.count_nonzero()

    def _run(
        self, schedule: str, batches: Sequence[Any], finish: Callable[[Any, Any], Tensor | None], training: bool
    ) -> None:
        for stage in self.staged.stages.values():
            if stage.training != training:
                stage.train(training)
        layout, staged = self.mesh.layout, self.staged
        shape = schedule, layout.pp, layout.virtual, len(batches), self.mesh.at.pp
        posts = receives_before(*shape) if self.mesh.backend == "nccl" and layout.pp > 1 else ()
        actions, early = actions_of_rank(*shape), self.config.overlap_p2p_communication and not posts
        queue, done = staged.weight_gradients, self.parameters.end_backward
        with self._faults.deferred():
            Executor(
                self.mesh, staged.stages, queue, actions, batches, finish, early, posts, done, self._first_trained
            ).run()
        self.parameters.end_passes()

    def _start_counting(self, counts: Tensor) -> Wait:
        """On the DP ranks' own group, NCCL would queue this behind the weights that are still being gathered."""
        if self.mesh.batch.size == 1:
            return lambda: None
        return self.mesh.world.start_all_reduce(counts.mul_(self._speaks))

    def _counts(self, batches: Sequence[Any], objective: Objective) -> Tensor:
        """-> [metrics + 1, digits]: the terms of this rank's count for each, and of its tokens."""
        counts = [(objective.counts(batch), batch.real_tokens) for batch in batches if not batch.filler]
        rows = [[*(count[name] for name in objective.metrics), tokens] for count, tokens in counts]
        table = torch.tensor(rows, dtype=torch.float64, device="cpu").view(len(rows), len(objective.metrics) + 1)
        return self.parameters.sums.terms(table).sum(dim=0).to(self.mesh.device, non_blocking=True)


def _with_loss(objective: Objective, metrics: dict[str, float]) -> dict[str, float]:
    return reported(objective, metrics) | {"loss": sum(metrics[name] for name in objective.losses)}


def build_engine(
    model: Model,
    layout: Layout,
    world: World,
    config: ParallelConfig,
    optimizer: OptimizerConfig | None,
    kernels: Kernels,
    unfrozen_at: Mapping[str, int] | None = None,
) -> Engine:
    """Return an engine on all ranks, with a mesh of its own."""
    mesh = world.mesh(layout, tied_ranks(model.tensors().values(), layout), sharding=config)
    return Engine(model, mesh, config, optimizer, kernels, unfrozen_at)
