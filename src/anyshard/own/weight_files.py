"""The tensors that a task's `weights` names, matched with those of its module."""

from functools import partial
from os import PathLike

from torch import Tensor, nn

from anyshard.checkpoint.formats import holds_checkpoint, open_checkpoint
from anyshard.checkpoint.huggingface.files import weight_files
from anyshard.checkpoint.stored import Piece
from anyshard.checkpoint.tensorfile import TensorFile
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.own.runner import state_of
from anyshard.own.weights import first_few
from anyshard.store.paths import AnyPath, entries_in, path_of


def pieces_in_files(path: str | PathLike[str], module: nn.Module, notes: list[str]) -> dict[str, Piece]:
    """Return a piece for each of the module's tensors that the files hold, under any of its names. Reads no values."""
    place, (tensors, _) = path_of(str(path)), state_of(module)
    stored, names = _stored(place), {id(tensor): name for name, tensor in tensors.items()}
    pieces, lacking = {}, {name: f"it has no {name}" for name in tensors}
    for alias, tensor in (*module.named_parameters(remove_duplicate=False), *module.named_buffers("", True, False)):
        name = names.get(id(tensor))
        if name is None or (piece := stored.pop(alias, None)) is None or name in pieces:
            continue
        if piece.box.size != tensor.shape:
            lacking[name] = f"{alias} is {list(piece.box.size)} there, not {list(tensor.shape)}"
            continue
        _check_type(place, piece, tensor)
        pieces[name] = Piece(name, piece.box, tensor.dtype, piece.copy_to)
        del lacking[name]
    if not pieces:
        found = f" Its names are like {', '.join(list(stored)[:2])}." if stored else ""
        raise InputError(f"{place} holds another model: {first_few(lacking)}.{found} Check the task's weights.")
    if lacking:
        notes.append(f"some tensors keep the model's own values and not those of {place}: {first_few(lacking)}.")
    if stored:
        notes.append(f"the model has no place for some tensors of {place}: {first_few({n: n for n in stored})}.")
    return pieces


def _stored(place: AnyPath) -> dict[str, Piece]:
    if not place.exists():
        raise InputError(f"the task's weights, {place}, do not exist; give a safetensors file or a folder.")
    files = entries_in(place, "*.safetensors") if place.is_dir() else [place]
    if place.is_dir() and holds_checkpoint(place) and not (place / "config.json").exists():
        run = open_checkpoint(place)
        return {n: Piece(n, Box.whole(run.shape(n)), run.dtype(n), partial(run.read_into, n)) for n in run.weight_names}
    if place.is_dir() and entries_in(place, "model.safetensors*"):
        files = weight_files(place)
    if not files or any(file.suffix != ".safetensors" for file in files):
        raise InputError(
            f"the task's weights, {place}, are neither safetensors nor a checkpoint of anyshard; "
            "save the state_dict with safetensors.torch.save_file."
        )
    pieces = {}
    for file in map(TensorFile, files):
        for name, entry in file.entries.items():
            if name in pieces:
                raise InputError(f"several files in {place} hold {name}; name one file as the task's weights.")
            pieces[name] = Piece(name, Box.whole(entry.shape), entry.dtype, partial(file.copy_to, name))
    return pieces


def _check_type(place: AnyPath, piece: Piece, tensor: Tensor) -> None:
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    if is_weight and (not piece.dtype.is_floating_point or piece.dtype.itemsize == 1):
        raise InputError(f"{place} holds {piece.name} quantised, as {piece.dtype}; give weights of 16 or 32 bits.")
