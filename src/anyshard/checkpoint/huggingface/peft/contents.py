"""The tensors in a PEFT folder, sorted by what they are."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from anyshard.checkpoint.huggingface.peft.names import PREFIX, Names
from anyshard.checkpoint.huggingface.tensors import Stored, tensors_in
from anyshard.checkpoint.stored import Piece
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box
from anyshard.store.paths import AnyPath

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_HALF = re.compile(r"(?P<module>.+)\.lora_(?:(?P<half>[AB])(?:\.default)?\.weight|embedding_(?P<of_table>[AB]))")
_ROWS = re.compile(r"(?P<module>.+?)(\.token_adapter)?\.trainable_tokens_delta")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.|$)")


@dataclass(frozen=True)
class Pair:
    """One of PEFT's adapters."""

    module: str
    """As `Names` has it."""
    written: str
    """As the file and the config's patterns have it."""
    down: Stored
    up: Stored
    of_table: bool
    """An embedding's term is [h, ids], the transpose of its table."""


@dataclass
class Contents:
    file: AnyPath
    pairs: list[Pair] = field(default_factory=list)
    whole: dict[str, tuple[str, Stored]] = field(default_factory=dict)
    """The tensors that replace the base's, each with its name as written."""
    token_rows: dict[str, tuple[str, Stored]] = field(default_factory=dict)
    """The same for some rows of a table, by its module."""


def read_contents(folder: AnyPath, names: Names) -> Contents:
    file = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if file is None:
        raise InputError(f"{folder} has no {' or '.join(WEIGHT_FILES)}; save the adapters with save_pretrained.")
    contents, halves, foreign = Contents(file), dict[tuple[str, bool], dict[str, Stored]](), {}
    idle = set[str]()
    for key, tensor in tensors_in(file):
        name = key.removeprefix(PREFIX)
        if _HALF.fullmatch(name) and len(tensor.shape) == 2 and 0 in tensor.shape:
            # Some layers have no channels, such as the shared experts of a model without any.
            idle.add(name.partition(".lora_")[0])
            continue
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1 or 0 in tensor.shape:
            raise InputError(f"{file}: {key} is empty or quantised ({tensor.dtype}); save it in 16 or 32 bits.")
        if half := _HALF.fullmatch(name):
            which = half["half"] or half["of_table"]
            halves.setdefault((half["module"], half["of_table"] is not None), {})[which] = tensor
        elif rows := _ROWS.fullmatch(name):
            contents.token_rows[_own_module(names, rows["module"]) or name] = rows["module"], tensor
        elif ".original_module." not in name:
            # The original is the base's own copy of a module that trains whole. PEFT never runs it.
            name = _WRAPPERS.sub("", name)
            contents.whole[names.own(name) or name] = name, tensor
    for (wrapped, of_table), pair in halves.items():
        if wrapped in idle:
            continue
        if len(pair) < 2 or any(len(half.shape) != 2 for half in pair.values()):
            raise DamagedCheckpointError(f"{file} needs two matrices for {wrapped}, lora_A and lora_B; save it again.")
        written = _WRAPPERS.sub("", wrapped)
        if module := _own_module(names, written):
            contents.pairs.append(Pair(module, written, pair["A"], pair["B"], of_table))
        else:
            foreign[written] = pair["B"]
    _leave_out(file, foreign)
    return contents


def values_of(tensor: Stored) -> Tensor:
    return tensor.read(Box.whole(tensor.shape)).float()


def computed(name: str, box: Box, compute: Callable[[], Tensor]) -> Piece:
    """Return a small piece that is worked out whenever it is read, so that opening takes no memory."""
    return Piece(name, box, torch.float32, lambda part, out: out.copy_(compute().reshape(box.size)[part.within(box)]))


def row_blocks(tensor: Stored) -> Iterator[Box]:
    whole = Box.whole(tensor.shape)
    return (whole.narrow(0, whole.along(0)[start : start + 4096]) for start in range(0, tensor.shape[0], 4096))


def _own_module(names: Names, written: str) -> str | None:
    name = names.own(f"{written}.weight")
    return name and name.removesuffix(".weight")


def _leave_out(file: AnyPath, ups: dict[str, Stored]) -> None:
    """Training on text gives all-linear's adapters on a vision tower no gradient, so they still add nothing."""
    if used := next((name for name, up in ups.items() if values_of(up).any()), None):
        raise InputError(
            f"{file} has a trained adapter on {used}, which is no part of the text model. "
            "Merge it with PEFT's merge_and_unload, and give the result."
        )
    if ups:
        logging.getLogger(__name__).warning(
            f"note: {file} has {len(ups)} adapters outside the text model. They are zero, and are left out."
        )
