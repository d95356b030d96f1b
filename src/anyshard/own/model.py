"""A task's module as a `Model`, once it is built and examined."""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Group
from anyshard.comm.mesh import Mesh
from anyshard.config.fields import dashed
from anyshard.config.parallel import ParallelConfig
from anyshard.config.train import TrainConfig
from anyshard.cost.layers import ModelCost, powers_of_two_to
from anyshard.cost.machine import Speeds
from anyshard.cost.splits import partition
from anyshard.errors import InputError
from anyshard.kernels.demands import Demands
from anyshard.kernels.interface import Kernels
from anyshard.layout.grid import Layout
from anyshard.layout.specs import TensorSpec
from anyshard.layout.stages import grid_of, virtual_stages
from anyshard.model.protocol import Subject
from anyshard.own.anatomy import examine, scored_numbers
from anyshard.own.batches import Batch, Examples, keeping_generators, seed_generators, seed_of
from anyshard.own.costs import estimated_costs, tied_elements
from anyshard.own.runner import Runner
from anyshard.own.split import TaskSplit
from anyshard.own.stages import OwnStages
from anyshard.own.starting import StartingValues
from anyshard.own.task import Task
from anyshard.own.weights import first_few, mismatches, prepared
from anyshard.state.parameters import Parameters
from anyshard.terminal import abbreviated

_ONLY_FOR_TRANSFORMERS = {
    "export_hf": "call anyshard.load_weights on the checkpoint",
    "export_peft": "call anyshard.load_weights on the checkpoint",
    "hf_model": "load it in the function that builds the model",
    "decoupled_lr": "drop it",
    "z_loss_coeff": "add the term in the task's loss",
    "teacher_model": "run the teacher in the task's loss",
    "data_order": "drop it",
    "bitwise": "drop it",
    "fp8": "drop it",
    "fp8_format": "drop it",
}


class OwnModel:
    """It holds the starting values that the module was built with until `release`."""

    architecture, seq_length, largest_cp, largest_ep, largest_zero = None, None, 1, 1, 3
    survey_free_size = 1

    def __init__(self, task: Task, seed: int, dtype: str = "float32", stored: Checkpoint | None = None) -> None:
        """stored: what the run will start from, if anything."""
        self.task, self.dtype = task, dtype
        with keeping_generators():
            seed_generators(seed_of(seed))
            module = prepared(task.model if isinstance(task.model, nn.Module) else task.model())
            self._start = StartingValues(task, module, seed)
            self._start.fill_for_examining(module, stored)
            self.runner, examples = Runner(task, module), Examples(task, task.dataset, seed, shuffle=False)
            self.anatomy = examine(self.runner, examples)
            pair = examples.batch(scored_numbers(examples)[:2])
            self._split = TaskSplit(task, self.runner, self.anatomy, pair)
        if self._start.on_meta:
            self.runner.rest_with({})
        self.filler, self.largest_tp = dataclasses.replace(pair, weight=0, filler=True), self._split.plan.narrowest()[1]
        self.name, self.mixes = type(module).__name__, self.anatomy.mixes
        self.flops_per_token = 3 * sum(section.operations for section in self.anatomy.sections) / self.anatomy.weight

    def tensors(self) -> dict[str, TensorSpec]:
        return {name: self._split.spec(name) for name in self.anatomy.weights}

    def describe(self) -> str:
        weights, sections = self.anatomy.weights, len(self.anatomy.sections)
        text = "1 section" if sections == 1 else f"{sections} sections"
        if shared := [name for name, weight in weights.items() if len(weight.sections) > 1 and weight.trainable]:
            text += f", which share {', '.join(shared[:3])}" + (f" and {len(shared) - 3} more" if shared[3:] else "")
        parameters = sum(weight.numel for weight in weights.values() if weight.is_parameter)
        return f"{self.name}, {abbreviated(parameters)} parameters, {text}"

    def identity(self) -> dict[str, Any]:
        """Under "task" are each section's parameters, and the bytes that a sample hands on."""
        sections = [
            [
                sum(weight.numel for weight in self.anatomy.weights.values() if index in weight.sections),
                seen.output_bytes,
            ]
            for index, seen in enumerate(self.anatomy.sections)
        ]
        return {"task": sections, "tied": tied_elements(self.anatomy), "dtype": self.dtype}

    def with_length(self, seq_length: int | None) -> Self:
        return self

    def demands(self) -> Demands:
        return Demands(None, torch.float32)

    def check(self, config: TrainConfig) -> None:
        check_task_flags(config, self.task)

    def layout(self, config: ParallelConfig, ranks: int) -> Layout:
        """The split follows counted operations and no timing, so that all ranks find the same."""
        _check_tp(config, self.task)
        self._split.check(config.tp)
        sections = len(self.anatomy.sections)
        stages = config.pp * virtual_stages(config, sections)
        if stages > sections:
            raise InputError(
                f"--pp {config.pp} makes {stages} stages, but the model passes {sections - 1} cut points and so has "
                f"{sections} sections; add anyshard.CutPoint modules, or use fewer stages."
            )
        split = config.layer_split or partition([1 + section.operations for section in self.anatomy.sections], stages)
        if sum(split) != sections or len(split) != stages or 0 in split:
            raise InputError(
                f"--layer-split {','.join(map(str, split))} must deal out the model's {sections} sections to "
                f"{stages} stages, at least one to each."
            )
        return dataclasses.replace(grid_of(config, ranks, self.largest_cp), layer_split=split)

    def micro_batch_sizes(self, global_batch_size: int, on_cpu: bool) -> list[int]:
        return powers_of_two_to(global_batch_size)

    def preferred_micro_batch_size(self, samples_per_replica: int, pp: int, on_cpu: bool) -> int:
        return -(-samples_per_replica // (4 * pp)) if pp > 1 else samples_per_replica

    def costs(
        self,
        speeds: Speeds,
        on_cpu: bool,
        tp: int,
        sequence_parallel: bool,
        sizes: Sequence[int],
        cp: int = 1,
        ep: int = 1,
    ) -> ModelCost:
        return estimated_costs(self.anatomy, self.tensors(), self.dtype, speeds, sizes, tp)

    def build(self, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> OwnStages:
        return OwnStages(self.runner, self.anatomy, self._split, mesh, getattr(torch, self.dtype), config)

    def subject(self, section: str, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> Subject:
        index, device = int(section.split()[-1]), mesh.device
        only, all_sections = range(index, index + 1), (len(self.anatomy.sections),)
        alone = copy.copy(mesh) if mesh.tp.size > 1 else Mesh(Layout(), device)
        alone.layout = dataclasses.replace(alone.layout, layer_split=all_sections)
        stages = OwnStages(self.runner, self.anatomy, self._split, alone, getattr(torch, self.dtype), config, only)
        Parameters(stages.units, alone, torch.float32, config).fill(
            self.starting_weights(None, False, []).read_all, optimizer=False
        )
        examples = Examples(self.task, self.task.dataset, 0, shuffle=False)

        def inputs(size: int) -> tuple[Tensor | None, Batch]:
            batch = examples.batch(range(size)).to(device)
            return stages.wire(index, True, batch).made_up(device) if index else None, batch

        def run(hidden: Tensor | None, batch: Batch) -> Tensor:
            output = stages.run(only, True, batch, hidden)
            return output[0] if only.stop == len(self.anatomy.sections) else output

        return Subject(run, inputs, stages.weight_gradients)

    def agree(self, group: Group) -> None:
        """Take rank 0's starting values, since a module that was built outside --seed differs between processes."""
        if isinstance(self.task.model, nn.Module) and group.size > 1:
            self._start.agree(group)

    def starting_weights(self, stored: Checkpoint | None, resuming: bool, notes: list[str]) -> Checkpoint:
        """Return the stored tensors, and the module's own for those that a fine-tuning run adds."""
        weights = self.anatomy.weights
        new = mismatches(stored, {name: weight.shape for name, weight in weights.items()}) if stored else {}
        if stored and resuming:
            new |= {name: f"the model has no {name}" for name in stored.weight_names if name not in weights}
        if stored and new and (resuming or len(new) == len(weights)):
            fix = "add --finetune to take those that fit" if len(new) < len(weights) else "check the path"
            raise InputError(f"{stored.path} holds another model: {first_few(new)}. Choose another folder, or {fix}.")
        if stored and new:
            notes.append(f"some tensors keep the model's own values and not those of {stored.path}: {first_few(new)}.")
        pieces = {name: [self._start.piece(name)] for name in (new if stored else weights)}
        notes += self._start.notes() if pieces else []
        if stored is None:
            return Checkpoint("new", Path(f"a new {self.name}"), None, pieces)
        return dataclasses.replace(stored, architecture=None, pieces={**stored.pieces, **pieces})

    def release(self) -> None:
        self._start.release()


def check_task_flags(config: TrainConfig, task: Task) -> None:
    _check_tp(config.parallel, task)
    given, defaults = config.to_dict(), TrainConfig().to_dict()
    for name, fix in _ONLY_FOR_TRANSFORMERS.items():
        if given[name] != defaults[name]:
            raise InputError(f"{dashed(name)} serves only anyshard's own transformer, not a task's model; {fix}.")


def _check_tp(config: ParallelConfig, task: Task) -> None:
    if config.tp > 1 and not task.tensor_parallel:
        raise InputError(
            "--tensor-model-parallel-size serves only a task that says how its model splits; give it a "
            "`tensor_parallel` map, or use --pp and replicas."
        )
