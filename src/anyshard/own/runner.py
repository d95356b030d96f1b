"""Running some of a model's sections.

The model's own forward method runs from its start, on ghosts. At the first wanted section the real weights are put
in, and the cut point returns what the stage before sent. At the cut after the last one, an exception ends the call.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from anyshard.errors import InputError
from anyshard.model.split_modules.splitter import Splitter
from anyshard.own.batches import Batch
from anyshard.own.draws import Draws
from anyshard.own.ghosts import Ghost, Ghosts, TensorForm, holds_ghost
from anyshard.own.task import CutPoint, Task

Place = tuple[dict[str, Any], str]
"""A module's parameters or buffers, and a key in them."""


class _Reached(BaseException):
    """Not an Exception, which the model's own code might catch."""

    def __init__(self, values: Any) -> None:
        self.values = values


def state_of(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, list[Place]]]:
    """Return the parameters and persistent buffers, a shared one under its first name, and where each is kept."""
    tensors: dict[str, Tensor] = {}
    places: dict[str, list[Place]] = {}
    first_names: dict[int, str] = {}
    for prefix, part in module.named_modules():
        for holder in (part._parameters, part._buffers):
            for key, tensor in holder.items():
                if tensor is not None and key not in part._non_persistent_buffers_set and tensor.numel():
                    name = first_names.setdefault(id(tensor), f"{prefix}.{key}" if prefix else key)
                    tensors[name] = tensor
                    places.setdefault(name, []).append((holder, key))
    return tensors, places


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Runner:
    def __init__(self, task: Task, module: nn.Module) -> None:
        self.module, self._loss = module, task.loss
        self.resting, self._places = state_of(module)
        """What the module holds between passes."""
        self._cuts = [part for part in module.modules() if isinstance(part, CutPoint)]
        # Parts that were put in evaluation mode on purpose, such as frozen batch norms, stay so.
        self._frozen = [part for part in module.modules() if module.training and not part.training]
        self._ghosts = Ghosts()
        self._absent = {name: self._ghosts.make(TensorForm(tensor), name) for name, tensor in self.resting.items()}
        self._shapes = {name: tuple(tensor.shape) for name, tensor in self.resting.items()}
        self.splitter: Splitter | None = None

    def become(self, splitter: Splitter | None, device: torch.device) -> None:
        """Make the module one tensor-parallel rank's, on a device. Stages bring the weights along."""
        if self.splitter:
            self.splitter.undo()
        self.splitter = splitter
        if splitter:
            splitter.apply(self.module)
        for name, ghost in self._absent.items():
            form, whole = copy.copy(ghost.form), self._shapes[name]
            form.shape, form.device = torch.Size(splitter.shape_of(name, whole) if splitter else whole), device
            self._absent[name] = self._ghosts.make(form, name)
        for part in self.module.modules():
            for key in part._non_persistent_buffers_set:
                if (buffer := part._buffers.get(key)) is not None and not isinstance(buffer, Ghost):
                    part._buffers[key] = buffer.to(device)

    def rest_with(self, state: Mapping[str, Tensor]) -> None:
        """Leave only these tensors in the module, so that the memory of the others can go."""
        self.resting = {**self._absent, **state}
        self._install(self.resting)
        for part in self.module.modules():
            if isinstance(part, nn.RNNBase):
                # It keeps a list of its weights besides.
                part._init_flat_weights()

    def set_mode(self, training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)
            for part in self._frozen:
                part.training = False

    def run(
        self,
        sections: range,
        batch: Batch,
        incoming: Sequence[Tensor],
        state: dict[str, Tensor],
        draws: Draws,
        watch: Callable[[Any], None] | None = None,
    ) -> Any:
        """Return what reaches the cut after `sections`, or the loss if none follows. An empty range only follows.

        state: the tensors of these sections; an entry that the model assigns anew is replaced.
        watch: is shown what passes each cut.
        """

        def begin() -> None:
            self._install(state)
            self._ghosts.allowed = False

        def at_cut(values: Any) -> Any:
            if watch:
                watch(values)
            if draws.section + 1 == sections.stop:
                raise _Reached(values)
            draws.section, draws.count = draws.section + 1, 0
            if draws.section != sections.start:
                return values
            begin()
            return _replaced(values, incoming, draws.section)

        # The batch may be run again, and the model may change it in place.
        inputs = tree_map_only(Tensor, Tensor.clone, batch.inputs)
        self._prepare(self._absent, at_cut, draws)
        try:
            if sections.start == 0:
                begin()
            try:
                with draws:
                    result = self._loss(self.module, inputs)
            except _Reached as reached:
                result = reached.values
            if sections:
                state.update({name: self._places[name][0][0][self._places[name][0][1]] for name in state})
                if holds_ghost(result):
                    raise _went_around(draws.section)
            return result
        finally:
            self._prepare(self.resting, None, None)

    def _prepare(self, state: Mapping[str, Tensor], listener: Any, draws: Draws | None) -> None:
        self._install(state)
        self._ghosts.draws, self._ghosts.allowed = draws, True
        for cut in self._cuts:
            cut.__dict__["_listener"] = listener

    def _install(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in state.items():
            for holder, key in self._places[name]:
                holder[key] = tensor


def _replaced(values: Any, incoming: Sequence[Tensor], cut: int) -> Any:
    if [tensor.shape for tensor in tensors_in(values)] != [tensor.shape for tensor in incoming]:
        raise shapes_depend_on_values(cut)
    remaining = iter(incoming)
    return tree_map_only(Tensor, lambda _: next(remaining), values)


def shapes_depend_on_values(cut: int) -> InputError:
    return InputError(
        f"what passes cut point {cut} has shapes that depend on the values in the batch, so the next stage cannot "
        "know what to receive; move the cut, or do the cropping in the task's collate function."
    )


def _went_around(section: int) -> InputError:
    return InputError(
        f"section {section} hands on a tensor that was computed before an earlier cut point and went around it; "
        "pass it through every cut on its way, as in `x, skip = self.cut(x, skip)`."
    )
