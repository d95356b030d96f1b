"""A task's map of tensor parallelism, tried against the whole model section by section."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.errors import InputError
from anyshard.layout.specs import TensorSpec
from anyshard.model.split_modules.check import Mismatch, Trial, compare, partial_names
from anyshard.model.split_modules.plan import SplitPlan, plan_of
from anyshard.model.split_modules.splitter import Splitter, Team
from anyshard.model.split_modules.stand_ins import StandIns, copy_with, like
from anyshard.model.split_modules.turns import Seat, in_turns
from anyshard.own.anatomy import Anatomy, metrics_of
from anyshard.own.batches import Batch, keeping_generators
from anyshard.own.draws import Axes, Draws, Share, Site, shape_of_draw
from anyshard.own.ghosts import Ghost
from anyshard.own.runner import Runner, tensors_in
from anyshard.own.task import Task

Shares = Mapping[bool, Mapping[Site, Share]]
"""A rank's part of each split draw, in training (True) and in evaluation."""


class TaskSplit:
    def __init__(self, task: Task, runner: Runner, anatomy: Anatomy, batch: Batch) -> None:
        """runner: with the whole model in it."""
        self._task, self._anatomy, self._batch = task, anatomy, batch
        self.plan = plan_of(runner.module, task.tensor_parallel) if task.tensor_parallel else SplitPlan()
        self._shares: dict[int, list[Shares]] = {1: [{False: {}, True: {}}]}
        self.partial = frozenset[str]()
        """The unsplit weights that serve split work, so that each rank has a part of their gradient."""
        if not task.tensor_parallel:
            return
        runner.set_mode(True)
        self._empty = copy_with(runner.module, lambda tensor: like(tensor, tensor.detach().to("meta")))
        self._kept = {n: tensor.detach().clone() for n, tensor in runner.resting.items() if not _is_weight(tensor)}
        if self.plan.narrowest()[1] > 1:
            self.partial = self._try(2)

    def check(self, ranks: int) -> None:
        if ranks in self._shares:
            return
        name, most = self.plan.narrowest()
        if ranks > most:
            raise InputError(f"--tp {ranks} is more than the {most} granules of {name}; set it to {most} or less.")
        if differing := self._try(ranks) ^ self.partial:
            del self._shares[ranks]
            raise InputError(f"the gradient of {min(differing)} is wrong under --tp {ranks}; use --tp 2.")

    def spec(self, name: str) -> TensorSpec:
        spec = self._anatomy.weights[name].spec(name)
        if cut := self.plan.tensors.get(name):
            return cut.applied_to(spec)
        return dataclasses.replace(spec, partial="always") if name in self.partial else spec

    def splitter(self, team: Team, device: torch.device) -> Splitter:
        plan = self.plan if team.size > 1 else SplitPlan()
        return Splitter(plan, team, device, absent=lambda tensor: isinstance(tensor, Ghost))

    def shares(self, team: Team) -> Shares:
        self.check(team.size)
        return self._shares[team.size][team.rank]

    def _try(self, ranks: int) -> frozenset[str]:
        """Only one section's activations, and one weight's gradient, exist at a time."""
        weights, summed = self._anatomy.weights, dict[str, bool]()
        stand_ins = StandIns({name: weight.shape for name, weight in weights.items() if name not in self._kept})
        whole, *parts = (
            _Rank(self._task, copy_with(self._empty), self._anatomy, self._batch) for _ in range(ranks + 1)
        )
        for training in (True, False) if self._anatomy.axes[False] else (True,):
            inputs: list[Tensor] = []
            for section in range(len(self._anatomy.sections)):
                own = [name for name, weight in weights.items() if section in weight.sections]
                values = {n: self._kept[n] if n in self._kept else stand_ins.of(n).to(weights[n].dtype) for n in own}
                whole.drawn.clear()
                run = partial(_Rank.run, split=self, section=section, training=training, values=values, inputs=inputs)
                try:
                    with keeping_generators():
                        expected = run(whole, None, whole.drawn)
                        got = in_turns(ranks, lambda seat, run=run: run(parts[seat.rank], seat, whole.drawn))  # type: ignore[misc]
                    verdicts = compare(expected, got, self.plan.tensors)
                    if mixed := [
                        name for name in verdicts if summed.setdefault(name, verdicts[name]) != verdicts[name]
                    ]:
                        raise Mismatch(f"{mixed[0]} serves both split and unsplit work")
                except Exception as error:
                    raise _refusal(ranks, section, error) from error
                inputs = expected.outputs
        self._shares[ranks] = [part.shares for part in parts]
        return partial_names(summed, [name for name in weights if name not in self.plan.tensors])


class _Rank:
    """A copy of the model that plays one rank, or the whole."""

    def __init__(self, task: Task, module: nn.Module, anatomy: Anatomy, batch: Batch) -> None:
        self._runner, self._anatomy, self._batch = Runner(task, module), anatomy, batch
        self.drawn: dict[Site, tuple[int, ...]] = {}
        self.shares: dict[bool, dict[Site, Share]] = {False: {}, True: {}}

    def run(
        self,
        seat: Seat | None,
        whole_draws: dict[Site, tuple[int, ...]],
        split: TaskSplit,
        section: int,
        training: bool,
        values: Mapping[str, Tensor],
        inputs: list[Tensor],
    ) -> Trial:
        cpu, trial, state = torch.device("cpu"), Trial(seat.size, seat.rank) if seat else Trial(), {}
        self._runner.become(split.splitter(seat, cpu) if seat else None, cpu)
        self._runner.set_mode(training)
        for name, whole in values.items():
            cut, weight = split.plan.tensors.get(name), self._anatomy.weights[name]
            if weight.is_parameter:
                state[name] = trial.parameter(name, whole, cut, weight.trainable and training)
            else:
                state[name] = (cut.take(whole, trial.ranks, trial.rank) if cut else whole).clone()  # type: ignore[assignment]
        draws = _Comparing(self._batch, self._anatomy.axes[training], self.shares[training], seat, whole_draws, section)

        def forward(incoming: list[Tensor]) -> list[Tensor]:
            result = self._runner.run(range(section, section + 1), self._batch, incoming, dict(state), draws)
            if section + 1 < len(self._anatomy.sections):
                return tensors_in(result)
            return [metrics_of(result)[name] for name in self._anatomy.metrics]

        return trial.run(forward, inputs)


class _Comparing(Draws):
    """The whole model notes the shapes of a section's draws, from which each rank then learns its shares."""

    def __init__(
        self,
        batch: Batch,
        axes: Axes,
        shares: dict[Site, Share],
        seat: Seat | None,
        whole: dict[Site, tuple[int, ...]],
        section: int,
    ) -> None:
        super().__init__(batch, axes, shares)
        self._found, self._seat, self._whole, self._tried = shares, seat, whole, section

    def _draw(self, func: Any, given: dict[str, Any], site: Site) -> Any:
        shape = shape_of_draw(given)
        if self._seat is None:
            self._whole[site] = shape
        elif site[0] == self._tried and (whole := self._whole.get(site, shape)) != shape:
            axis = next(axis for axis, size in enumerate(shape) if size != whole[axis])
            sizes = self._seat.stack(torch.tensor(shape[axis])).tolist()
            self._found[site] = Share(axis, sum(sizes[: self._seat.rank]), shape[axis], whole[axis])
        return super()._draw(func, given, site)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_floating_point()


def _refusal(ranks: int, section: int, error: Exception) -> InputError:
    where = f"split over {ranks} ranks by the task's tensor_parallel, section {section} of the model"
    if not isinstance(error, Mismatch):
        return InputError(
            f"{where} fails ({type(error).__name__}: {str(error).rstrip('.')}). Split the layers on both sides of "
            "split channels in the same granules, and name in the map each attribute that counts them or heads."
        )
    if "gradient" in str(error):
        fix = "If an unsplit module feeds split work, name it, or the module around both, with Split(None)"
    else:
        fix = "Give heads as a `granule`, packed projections as `parts`, and a norm over split channels `whole=True`"
    return InputError(f"{where} is not the same as in one piece: {error}. {fix}.")
