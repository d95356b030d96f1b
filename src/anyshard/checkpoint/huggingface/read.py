"""Opening a Hugging Face model as a checkpoint."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from anyshard.checkpoint.huggingface.experts import DOWN, GATE_UP, one_piece
from anyshard.checkpoint.huggingface.families import FAMILIES
from anyshard.checkpoint.huggingface.family import Family, Json, Rows
from anyshard.checkpoint.huggingface.files import CONFIG, locate, read_assets, read_json, weight_files
from anyshard.checkpoint.huggingface.heads import read_heads
from anyshard.checkpoint.stored import Checkpoint, Piece, by_name, piece_in_memory
from anyshard.checkpoint.tensorfile import TensorFile
from anyshard.config.architecture import Architecture
from anyshard.data.files.cache import local_file
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box, Shape
from anyshard.store.paths import AnyPath

_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True)
class _Stored:
    file: AnyPath
    shape: Shape
    dtype: torch.dtype
    copy_to: Callable[[Box, Tensor], object]

    def last_rows(self) -> Tensor:
        box = Box.whole(self.shape).narrow(0, range(self.shape[0])[-64:])
        rows = torch.empty(box.size)
        self.copy_to(box, rows)
        return rows


def is_huggingface(path: AnyPath) -> bool:
    return (path / CONFIG).is_file()


def open_huggingface(name_or_folder: str) -> Checkpoint:
    """Open a folder, or NAME[@REVISION] on the hub. A folder with a config and no weights has no pieces."""
    folder = locate(name_or_folder, weights=True)
    family, config = _read_family(folder)
    stored = {_full_name(family, name): tensor for file in weight_files(folder) for name, tensor in _tensors_in(file)}
    if not stored:
        return Checkpoint("hf", folder, _architecture(folder, family, config, None), {}, assets=read_assets(folder))
    config |= _settle_tying(family, config, stored)
    architecture = _architecture(folder, family, config, {name: tensor.shape for name, tensor in stored.items()})
    pieces = by_name(_pieces(folder, family, architecture, stored))
    for name in (name for name in pieces if name.endswith((GATE_UP + ".weight", DOWN + ".weight"))):
        pieces[name] = [one_piece(folder, pieces[name])]
    return Checkpoint("hf", folder, architecture, pieces, assets=read_assets(folder))


def huggingface_assets(name_or_folder: str) -> tuple[Architecture, dict[str, bytes]]:
    """Return the model, with the heads that its config names, and its tokenizer's files. No weights are fetched."""
    folder = locate(name_or_folder, weights=False)
    return _architecture(folder, *_read_family(folder), None), read_assets(folder)


def _read_family(folder: AnyPath) -> tuple[Family, Json]:
    config = read_json(folder / CONFIG)
    if (model_type := str(config.get("model_type"))) not in FAMILIES:
        raise InputError(
            f"{folder / CONFIG}: model_type {model_type:.80} is not supported; anyshard has {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type], config


def _architecture(folder: AnyPath, family: Family, config: Json, shapes: Mapping[str, Shape] | None) -> Architecture:
    try:
        fields = family.read_config(config)
        return Architecture(**fields, **read_heads(family, config, fields, shapes))
    except InputError as error:
        raise InputError(f"{folder / CONFIG}: {error}") from None
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise InputError(f"{folder / CONFIG} has a value of the wrong kind ({error}); correct it.") from None


def _tensors_in(path: AnyPath) -> Iterator[tuple[str, _Stored]]:
    if not path.is_file():
        raise DamagedCheckpointError(f"{path} is missing; download or copy the model again.")
    if path.suffix == ".safetensors":
        file = TensorFile(path)
        for name, entry in file.entries.items():
            yield name, _Stored(path, entry.shape, entry.dtype, functools.partial(file.copy_to, name))
        return
    local = local_file(path)
    try:
        with local.open("rb") as start:
            # Files from before PyTorch 1.6 are no zip archives, and cannot be mapped.
            tensors = torch.load(local, map_location="cpu", weights_only=True, mmap=start.read(2) == b"PK")
        for name, tensor in tensors.items():
            piece = piece_in_memory(name, Box.whole(tensor.shape), tensor.detach())
            yield str(name), _Stored(path, piece.box.size, piece.dtype, piece.copy_to)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise DamagedCheckpointError(
            f"{path} is damaged, or holds more than named tensors ({type(error).__name__}); use a safetensors copy."
        ) from None


def _full_name(family: Family, name: str) -> str:
    """Return the name as a model with a head has it today."""
    module, _, kind = name.rpartition(".")
    name = f"{module}.{_OLD_NORM_NAMES.get(kind, kind)}" if module else name
    if module == "lm_head":
        return f"{_stored_name(family.heads, 'head')}.{kind}"
    roots = {module.split(".")[0] for module in (*family.trunk, family.layer_prefix)}
    return family.base + name if name.split(".")[0] in roots else name


def _stored_name(modules: Mapping[str, str], source: str) -> str:
    return next(name for name in modules if modules[name] == source)


def _settle_tying(family: Family, config: Json, stored: dict[str, _Stored]) -> Json:
    """Drop the second copy of a tied embedding. If it is no copy, return the setting that unties the two."""
    head = _stored_name(family.heads, "head") + ".weight"
    embedding = family.base + _stored_name(family.trunk, "embedding") + ".weight"
    if head not in stored or not config.get("tie_word_embeddings", family.keys.get("tie_word_embeddings", (0, 1))[1]):
        return {}
    first, second = stored.setdefault(embedding, stored[head]), stored[head]
    if first.shape == second.shape != () and torch.equal(first.last_rows(), second.last_rows()):
        del stored[head]
        return {}
    return {"tie_word_embeddings": False}


def _pieces(
    folder: AnyPath, family: Family, architecture: Architecture, stored: Mapping[str, _Stored]
) -> Iterator[Piece]:
    if architecture.num_layers > len(stored):
        raise DamagedCheckpointError(f"{folder} has too few tensors for the {architecture.num_layers} layers it names.")
    views = family.views(architecture, stored)
    for name, tensor in stored.items():
        if name not in views and not name.endswith(family.derived):
            raise InputError(f"{tensor.file} has a tensor {name}, which is no part of the model in its {CONFIG}.")
    for name, view in views.items():
        if name not in stored:
            raise DamagedCheckpointError(f"{folder} lacks the tensor {name}, which its {CONFIG} calls for.")
        tensor = stored[name]
        if tensor.shape != view.shape:
            raise DamagedCheckpointError(
                f"{tensor.file}: {name} has shape {list(tensor.shape)}, but {CONFIG} calls for {list(view.shape)}."
            )
        if not tensor.dtype.is_floating_point or tensor.dtype.itemsize == 1:
            raise InputError(f"{tensor.file}: {name} is quantized ({tensor.dtype}); use the model's original weights.")
        for part in cast(tuple[Rows, ...], view.parts):
            yield Piece(part.name, part.box, tensor.dtype, functools.partial(part.copy_from, tensor.copy_to))
