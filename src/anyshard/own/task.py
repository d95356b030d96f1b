"""What a user writes: cut points in a model, and the task that joins it to its data."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset, default_collate

from anyshard.errors import InputError
from anyshard.model.split_modules.plan import Split


class CutPoint(nn.Module):
    """Marks a place where a model may be split between pipeline stages. It returns its arguments.

    All that the later part needs of the earlier part's results goes through it: `x, skips = self.cut(x, skips)`.
    Arguments are tensors, or lists, tuples and dicts of them. The batch itself is at hand on every stage.
    """

    _listener: Callable[[Any], Any] | None = None

    def forward(self, *values: Any) -> Any:
        passed = values[0] if len(values) == 1 else values
        return self._listener(passed) if self._listener else passed


def call_model(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


@dataclass(frozen=True, eq=False)
class Task:
    """A model of your own, with its data and its loss."""

    model: nn.Module | Callable[[], nn.Module]
    """The module, which the trainer takes over, or a function that builds it, which is called under --seed."""
    dataset: Any
    """Anything with a length and items by index."""
    _: KW_ONLY
    valid_dataset: Any = None
    loss: Callable[[Any, Any], Any] = call_model
    """(model, batch) -> the batch's mean loss, or a dict of "loss" and other means to report.

    By default the model returns that itself, given a dict as keyword arguments and a tuple as positional ones.
    """
    loss_weight: Callable[[Any], Any] | None = None
    """batch -> how many things the loss is a mean over, such as scored tokens. Default: the samples."""
    collate: Callable[[list[Any]], Any] = default_collate
    shuffle: bool = True
    workers: int = 0
    """Processes per rank that load batches ahead of the model."""
    weights: str | PathLike[str] | None = None
    """Starting values, by the names of the `state_dict`: a safetensors file, a folder of them, or a checkpoint."""
    init: Callable[[Any], Any] | None = None
    """model -> None: sets starting values in place. It is called for each module, while only that one has memory."""
    tensor_parallel: Mapping[str, int | Split] | None = None
    """Globs over the names of layers, tensors and counts, each with the dimension that --tp splits."""

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise InputError(f"the task's model is a {type(self.model).__name__}; give an nn.Module or a function.")
        _check_dataset("dataset", self.dataset)
        if self.valid_dataset is not None:
            _check_dataset("valid_dataset", self.valid_dataset)
        if self.workers < 0:
            raise InputError(f"the task's workers is {self.workers}; set it to 0 or more.")
        if self.init is not None and not callable(self.init):
            raise InputError(f"the task's init is a {type(self.init).__name__}; give a function of the model.")
        if self.weights is not None and not isinstance(self.weights, str | PathLike):
            raise InputError(f"the task's weights is a {type(self.weights).__name__}; give the path of a file.")
        splits = self.tensor_parallel or {}
        if not isinstance(splits, Mapping) or not all(
            isinstance(key, str) and type(value) in (int, Split) for key, value in splits.items()
        ):
            raise InputError("the task's tensor_parallel must map names to dimensions, as in {'*.up': 0, '*.down': 1}.")


def _check_dataset(name: str, dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"the task's {name} is a {type(dataset).__name__}, but samples are fetched by their number; "
            "give something with __len__ and __getitem__."
        )
    if not len(dataset):
        raise InputError(f"the task's {name} is empty; give at least one sample.")
