"""A task's module as a `Model`, once it is built and examined."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from anyshard.checkpoint.stored import Checkpoint, Piece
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
from anyshard.layout.boxes import Box
from anyshard.layout.grid import Layout
from anyshard.layout.specs import TensorSpec
from anyshard.layout.stages import grid_of, virtual_stages
from anyshard.model.protocol import Subject
from anyshard.own.anatomy import examine
from anyshard.own.batches import Batch, Examples, keeping_generators, seed_generators, seed_of
from anyshard.own.costs import estimated_sections, tied_elements
from anyshard.own.runner import Runner
from anyshard.own.stages import OwnStages
from anyshard.own.task import Task
from anyshard.own.weights import first_few, mismatches, prepared
from anyshard.state.parameters import Parameters
from anyshard.terminal import abbreviated

_ONLY_FOR_TRANSFORMERS = {
    "tensor_model_parallel_size": "use --pp and replicas",
    "export_hf": "call anyshard.load_weights on the checkpoint",
    "export_peft": "call anyshard.load_weights on the checkpoint",
    "hf_model": "load it in the function that builds the model",
    "decoupled_lr": "drop it",
    "data_order": "drop it",
    "bitwise": "drop it",
    "fp8": "drop it",
    "fp8_format": "drop it",
}


class OwnModel:
    """It holds the whole model's starting values until `release`."""

    architecture, seq_length, largest_tp, largest_cp, largest_ep, largest_zero = None, None, 1, 1, 1, 1
    survey_free_size = 1

    def __init__(self, task: Task, seed: int, dtype: str = "float32") -> None:
        self.task, self.dtype = task, dtype
        with keeping_generators():
            seed_generators(seed_of(seed))
            module = prepared(task.model if isinstance(task.model, nn.Module) else task.model())
            self.runner = Runner(task, module)
            self.anatomy = examine(self.runner, Examples(task, task.dataset, seed, shuffle=False))
        self._initial = {name: tensor.detach() for name, tensor in self.runner.resting.items()}
        self.name, self.mixes = type(module).__name__, self.anatomy.mixes
        self.flops_per_token = 3 * sum(section.operations for section in self.anatomy.sections) / self.anatomy.weight

    def tensors(self) -> dict[str, TensorSpec]:
        return {name: weight.spec(name) for name, weight in self.anatomy.weights.items()}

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
        check_task_flags(config)

    def layout(self, config: ParallelConfig, ranks: int) -> Layout:
        """The split follows counted operations and no timing, so that all ranks find the same."""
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
        return ModelCost(estimated_sections(self.anatomy, self.dtype, speeds, sizes), tied=tied_elements(self.anatomy))

    def build(self, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> OwnStages:
        return OwnStages(self.runner, self.anatomy, mesh, getattr(torch, self.dtype), config)

    def subject(self, section: str, mesh: Mesh, config: ParallelConfig, kernels: Kernels) -> Subject:
        index, device = int(section.split()[-1]), mesh.device
        alone, only = Mesh(Layout(layer_split=(len(self.anatomy.sections),)), device), range(index, index + 1)
        stages = OwnStages(self.runner, self.anatomy, alone, getattr(torch, self.dtype), config, only)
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
            for tensor in self._initial.values():
                tensor.copy_(group.broadcast(tensor.contiguous(), 0))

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
        pieces = {
            name: [Piece(name, Box.whole(weights[name].shape), weights[name].dtype, partial(self._copy, name))]
            for name in (new if stored else weights)
        }
        if stored is None:
            return Checkpoint("new", Path(f"a new {self.name}"), None, pieces)
        return dataclasses.replace(stored, architecture=None, pieces={**stored.pieces, **pieces})

    def release(self) -> None:
        self._initial.clear()

    def _copy(self, name: str, part: Box, out: Tensor) -> None:
        out.copy_(self._initial[name][part.within(Box.whole(self._initial[name].shape))])


def check_task_flags(config: TrainConfig) -> None:
    given, defaults = config.to_dict(), TrainConfig().to_dict()
    for name, fix in _ONLY_FOR_TRANSFORMERS.items():
        if given[name] != defaults[name]:
            raise InputError(f"{dashed(name)} serves only anyshard's own transformer, not a task's model; {fix}.")
