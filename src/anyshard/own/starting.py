"""The starting values of a user's model, made or read one module at a time and the same under every layout."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyshard.checkpoint.stored import Checkpoint, Piece
from anyshard.comm.group import Group
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.model.split_modules.stand_ins import StandIns, copy_with, like
from anyshard.own.batches import keeping_generators, seed_generators, seed_of
from anyshard.own.runner import Place, state_of
from anyshard.own.task import Task
from anyshard.own.weight_files import pieces_in_files


class StartingValues:
    """A tensor comes from the task's `weights`, or else from the module, or else from the module's rules."""

    def __init__(self, task: Task, module: nn.Module, seed: int) -> None:
        self._task, self._seed, self._lock = task, seed, threading.Lock()
        tensors, _ = state_of(module)
        self._forms = {name: tensor.detach().to("meta") for name, tensor in tensors.items()}
        self._built = {name: tensor.detach() for name, tensor in tensors.items() if not tensor.is_meta}
        self.on_meta = len(self._built) < len(tensors)
        self._read: dict[str, Piece] | None = None
        self._notes: list[str] = []
        self._made: tuple[str, dict[str, Tensor]] | None = None
        if self.on_meta or task.init or task.weights or any(_unstored_on_meta(module)):
            self._empty = copy_with(module, lambda tensor: like(tensor, tensor.detach().to("meta")))
            self._places = state_of(self._empty)[1] | {name: [at] for name, at in _unstored_on_meta(self._empty)}

    def fill_for_examining(self, module: nn.Module, stored: Checkpoint | None) -> None:
        """Replace what is on the meta device: parameters by stand-ins, and all else by its true values."""
        tensors, places = state_of(module)
        stand_ins = StandIns({name: tuple(tensor.shape) for name, tensor in tensors.items() if tensor.is_meta})
        for name, tensor in tensors.items():
            if not tensor.is_meta:
                continue
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                values = stand_ins.of(name).to(tensor.dtype)
            elif stored and name in stored.pieces and stored.shape(name) == tensor.shape:
                values = stored.read(name, dtype=tensor.dtype)
            else:
                values = torch.empty(tensor.shape, dtype=tensor.dtype)
                self.piece(name).copy_to(Box.whole(tensor.shape), values)
            _put(places[name], like(tensor, values))
        for name, (holder, key) in list(_unstored_on_meta(module)):
            holder[key] = self._value(name)

    def piece(self, name: str) -> Piece:
        if self._task.weights and self._read is None:
            self._read = pieces_in_files(self._task.weights, self._empty, self._notes)
        if self._read and name in self._read:
            return self._read[name]
        form = self._forms[name]
        return Piece(name, Box.whole(form.shape), form.dtype, partial(self._copy, name))

    def notes(self) -> list[str]:
        """Return what did not fit in the files that were read."""
        return self._notes

    def agree(self, group: Group) -> None:
        for tensor in self._built.values():
            tensor.copy_(group.broadcast(tensor.contiguous(), 0))

    def release(self) -> None:
        self._built.clear()
        self._made = None

    def _copy(self, name: str, part: Box, out: Tensor) -> None:
        whole = self._built[name] if name in self._built and not self._task.init else self._value(name)
        out.copy_(whole[part.within(Box.whole(whole.shape))])

    def _value(self, name: str) -> Tensor:
        owner = name.rpartition(".")[0]
        with self._lock:
            if self._made is None or self._made[0] != owner:
                self._made = None
                self._made = owner, self._make(owner)
            values = self._made[1]
        if name not in values:
            raise InputError(
                f"{name} is on the meta device, and nothing gives it values. Fill it in the task's `init`, or give "
                f"{type(self._empty.get_submodule(owner)).__name__} a reset_parameters method that does."
            )
        return values[name]

    @torch.no_grad()
    def _make(self, owner: str) -> dict[str, Tensor]:
        """Run the model's rules while only this module's own tensors have memory. Returns those that got values."""
        before = {name: places[0][0][places[0][1]] for name, places in self._places.items()}
        own = {name: _unset(tensor) for name, tensor in before.items() if name.rpartition(".")[0] == owner}
        try:
            for name, tensor in own.items():
                _put(self._places[name], tensor)
            with keeping_generators(), _SkippingMeta():
                seed_generators(seed_of(self._seed, owner))
                if not self._built.keys() >= own.keys():
                    _reset(self._empty, owner)
                for name in own.keys() & self._built.keys():
                    _put(self._places[name], like(own[name], self._built[name].clone()))
                if self._task.init:
                    self._task.init(self._empty)
            after = {name: self._places[name][0][0][self._places[name][0][1]] for name in own}
        finally:
            for name, tensor in before.items():
                _put(self._places[name], tensor)
        return {name: tensor.detach() for name, tensor in after.items() if _is_set(tensor, own[name])}


class _SkippingMeta(TorchFunctionMode):
    """Passes over the rules for other modules' tensors, which would each take long to do nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        if isinstance(first, Tensor) and first.is_meta and name.endswith("_") and not name.endswith("__"):
            return first
        if kwargs.get("generator") is not None:
            raise InputError(
                "the model's starting values are drawn from a generator of its own, which would start anew for every "
                "module; use PyTorch's default one, which --seed sets."
            )
        return func(*args, **kwargs)


def _reset(model: nn.Module, owner: str) -> None:
    """Apply the rules of a module and of those around it, innermost first, as their constructors would."""
    words = owner.split(".") if owner else []
    chain: list[Any] = [model.get_submodule(".".join(words[:depth])) for depth in range(len(words), -1, -1)]
    for part in chain:
        if reset := getattr(part, "reset_parameters", None) or getattr(part, "_reset_parameters", None):
            reset()
    # The convention of transformers, timm and nanoGPT: the model has one rule, which it applies to each module.
    for depth, part in enumerate(chain):
        if rule := next(filter(None, map(_rule_for_modules, chain[depth:])), None):
            rule(part)


def _rule_for_modules(part: nn.Module) -> Any:
    if rule := getattr(part, "_init_weights", None):
        with contextlib.suppress(TypeError):
            inspect.signature(rule).bind(part)
            return rule
    return None


def _unstored_on_meta(module: nn.Module) -> Iterator[tuple[str, Place]]:
    """Yield the tensors that no checkpoint holds, such as rotary frequencies, and that have no values."""
    for prefix, part in module.named_modules():
        places: list[Place] = [(part._buffers, key) for key in sorted(part._non_persistent_buffers_set)]
        for holder, key in (*places, *((vars(part), key) for key in vars(part))):
            if isinstance(tensor := holder.get(key), Tensor) and tensor.is_meta:
                yield f"{prefix}.{key}" if prefix else key, (holder, key)


def _put(places: list[Place], tensor: Tensor) -> None:
    for holder, key in places:
        holder[key] = tensor


def _mark(dtype: torch.dtype) -> float | int:
    return float("nan") if dtype.is_floating_point else True if dtype == torch.bool else torch.iinfo(dtype).max


def _unset(form: Tensor) -> Tensor:
    return like(form, torch.empty(form.shape, dtype=form.dtype).fill_(_mark(form.dtype)))


def _is_set(tensor: Tensor, given: Tensor) -> bool:
    if tensor.is_meta or tensor.shape != given.shape:
        return False
    if tensor.is_floating_point():
        return not (tensor.numel() and tensor.max().isnan())
    # Filling it with the mark was its first change.
    return tensor is not given or tensor._version > 1 or bool((tensor != _mark(tensor.dtype)).any())
