"""Tensors with a shape but no values, which carry a model's Python code through the sections of other stages.

An operation on ghosts runs once, on zeros, to learn what it returns. From then on it costs a look-up.
"""

import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from anyshard.errors import InputError
from anyshard.own.draws import Draws

_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "__len__"),
}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_TAKE_FORM_OF_SECOND = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_RETURN_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence"}
_SHAPED_BY_VALUES = {"__getitem__", "masked_select", "repeat_interleave", "tensor_split", *_RETURN_LENGTHS}
_MOST_REMEMBERED = 100_000
_OUR_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


class TensorForm:
    """What there is to know of a tensor besides its values."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device


class _Known(NamedTuple):
    forms: Any
    draws: int
    returns_first: bool


class Ghost(Tensor):
    form: TensorForm
    owner: "Ghosts"
    name_in_model: str | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _METADATA or (name == "__get__" and func.__self__.__name__ not in _VALUE_PROPERTIES):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if needs_no_values(name) or (name in _TAKE_FORM_OF_SECOND and not isinstance(args[0], Ghost)):
            args, kwargs = tree_map_only(Ghost, lambda g: _zeros(g.form, ()).expand(g.form.shape), (args, kwargs))
            return func(*args, **kwargs or {})
        ghosts: list[Ghost] = []
        key = _signature((args, tuple((kwargs or {}).items())), ghosts, name in _SHAPED_BY_VALUES)
        result = ghosts[0].owner.follow(func, args, kwargs or {}, key, ghosts[0])
        if args and type(args[0]) is Tensor and (name == "__setitem__" or (result is args[0] and name.endswith("_"))):
            # A real tensor that a ghost was to fill may hold anything, and then be used as an index.
            args[0].detach().zero_()
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(func, types, args, kwargs)


class Ghosts:
    """Makes ghosts, and answers for them."""

    def __init__(self) -> None:
        self.draws: Draws | None = None
        """Those of the pass under way."""
        self.allowed = False
        """Whether the pass is in a section that this stage only follows."""
        self._known: dict[Any, _Known] = {}

    def make(self, form: TensorForm, name: str | None = None) -> Ghost:
        ghost: Any = Tensor._make_wrapper_subclass(Ghost, form.shape, dtype=form.dtype, device=form.device)
        ghost.form, ghost.owner, ghost.name_in_model = form, self, name
        return ghost

    def follow(self, func: Any, args: Any, kwargs: dict[str, Any], signature: Any, first: Ghost) -> Any:
        if not (self.allowed and self.draws):
            raise self._refusal(first)
        key = func, signature, torch.is_autocast_enabled(first.form.device.type)
        if known := self._known.get(key):
            # Skipped draws are counted, so that the later ones keep their numbers.
            self.draws.count += known.draws
        else:
            before = self.draws.count
            real, real_kwargs = tree_map_only(Ghost, lambda g: _zeros(g.form, g.form.shape), (args, kwargs))
            result = func(*real, **real_kwargs)
            if getattr(func, "__name__", "") in _RETURN_LENGTHS:
                return self.make(TensorForm(result[0])), result[1]
            same = bool(args) and isinstance(result, Tensor) and result is real[0] and result.shape == args[0].shape
            known = _Known(tree_map_only(Tensor, TensorForm, result), self.draws.count - before, same)
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known[key] = known
        if known.returns_first:
            return args[0]
        return (
            self.make(known.forms)
            if isinstance(known.forms, TensorForm)
            else tree_map_only(TensorForm, self.make, known.forms)
        )

    def _refusal(self, ghost: Ghost) -> InputError:
        if self.draws is None:
            return InputError(
                f"this process does not hold {ghost.name_in_model or 'that tensor'}, which another stage runs or "
                "several ranks share; "
                "to use the whole model, build it anew and call anyshard.load_weights."
            )
        if ghost.name_in_model:
            return InputError(
                f"{users_line()} uses {ghost.name_in_model} in section {self.draws.section}, which did not use it on "
                "the first samples; a weight must serve the same sections for every batch."
            )
        return InputError(
            f"{users_line()} uses a tensor of shape {list(ghost.form.shape)} that was computed before cut point "
            f"{self.draws.section} and went around it; pass it through every cut on its way, as in "
            "`x, skip = self.cut(x, skip)`, and go on with what the cut returns."
        )


def needs_no_values(operation: str) -> bool:
    return operation.startswith("new_") or operation.endswith("_like")


def holds_ghost(values: Any) -> bool:
    return any(isinstance(leaf, Ghost) for leaf in tree_leaves(values))


def users_line() -> str:
    """Return the innermost line on the stack that is neither PyTorch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OUR_FOLDERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno},"


def _zeros(form: TensorForm, shape: tuple[int, ...]) -> Tensor:
    return torch.zeros(shape, dtype=form.dtype, device=form.device)


def _signature(value: Any, ghosts: list[Ghost], by_value: bool) -> Any:
    """Return a key for all of `value` that can decide a result's form, and collect its ghosts."""
    if isinstance(value, Ghost):
        ghosts.append(value)
        return value.form.shape, value.form.dtype, value.form.device
    if isinstance(value, tuple | list):
        return type(value), *[_signature(item, ghosts, by_value) for item in value]
    if isinstance(value, Tensor):
        is_size = value.ndim == 0 and not value.is_floating_point()
        return object() if by_value or is_size else (value.shape, value.dtype, value.device)
    if isinstance(value, slice):
        return _signature((value.start, value.stop, value.step), ghosts, by_value)
    return (type(value), value) if isinstance(value, Hashable) else object()
