"""The tensors in a model's weight files, under their stored names."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.checkpoint.stored import piece_in_memory
from anyshard.checkpoint.tensorfile import TensorFile
from anyshard.data.files.cache import local_file
from anyshard.errors import DamagedCheckpointError
from anyshard.layout.boxes import Box, Shape
from anyshard.store.paths import AnyPath


@dataclass(frozen=True, slots=True)
class Stored:
    file: AnyPath
    shape: Shape
    dtype: torch.dtype
    copy_to: Callable[[Box, Tensor], object]

    def read(self, box: Box) -> Tensor:
        self.copy_to(box, values := torch.empty(box.size, dtype=self.dtype))
        return values

    def last_rows(self) -> Tensor:
        return self.read(Box.whole(self.shape).narrow(0, range(self.shape[0])[-64:])).float()


def tensors_in(path: AnyPath) -> Iterator[tuple[str, Stored]]:
    if not path.is_file():
        raise DamagedCheckpointError(f"{path} is missing; download or copy the model again.")
    if path.suffix == ".safetensors":
        file = TensorFile(path)
        for name, entry in file.entries.items():
            yield name, Stored(path, entry.shape, entry.dtype, functools.partial(file.copy_to, name))
        return
    local = local_file(path)
    try:
        with local.open("rb") as start:
            # Files from before PyTorch 1.6 are no zip archives, and cannot be mapped.
            tensors = torch.load(local, map_location="cpu", weights_only=True, mmap=start.read(2) == b"PK")
        for name, tensor in tensors.items():
            piece = piece_in_memory(name, Box.whole(tensor.shape), tensor.detach())
            yield str(name), Stored(path, piece.box.size, piece.dtype, piece.copy_to)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise DamagedCheckpointError(
            f"{path} is damaged, or holds more than named tensors ({type(error).__name__}); use a safetensors copy."
        ) from None
