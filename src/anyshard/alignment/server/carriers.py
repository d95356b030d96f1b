"""The two ways for weights to reach a server. Only the first rank has a carrier, and the server is paused."""

import base64
import contextlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from anyshard.alignment.server.client import NEEDED, Client, ServerFailure
from anyshard.alignment.server.nccl import Communicator
from anyshard.checkpoint.tensorfile import TensorFileWriter
from anyshard.errors import AnyshardError, TrainingError

BUCKET_BYTES = 1 << 30
_SECONDS_TO_PART = 5.0


class Carrier(Protocol):
    def send(self, tensors: Iterable[tuple[str, Tensor]], label: str) -> None:
        """Replace all of the server's weights, and give them the label."""

    def close(self) -> None:
        """Give up what it holds. A later `send` starts afresh."""


class ByFolder:
    """Safetensors files, which the server's workers load as they would a model."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._root = client, folder.absolute()
        self._folder: Path | None = None

    def send(self, tensors: Iterable[tuple[str, Tensor]], label: str) -> None:
        # Under a new name each time, since a network file system may serve old content under an old one.
        folder = self._folder = self._root / label
        try:
            folder.mkdir(parents=True)
            for number, bucket in enumerate(buckets(tensors)):
                declared = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in bucket.items()}
                with TensorFileWriter(folder / f"model-{number:05}.safetensors", declared) as file:
                    for name in file.entries:
                        file.write(name, bucket.pop(name))
        except OSError as error:
            raise TrainingError(
                f"--rollout-server-folder {self._root} cannot be written ({error.strerror or error}); "
                "it needs room for one copy of the weights."
            ) from None
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        try:
            self._client.call("POST", "/collective_rpc", reload)
        except ServerFailure as failure:
            if failure.status is None:
                raise
            needs = f"It must serve the policy's model, and all of its hosts must see {self._root} under that path."
            raise ServerFailure(f"{failure} {needs}") from None
        self._client.call("POST", "/update_weight_version", {"new_version": label})
        self.close()

    def close(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None


class ByNccl:
    """vLLM's weight transfer with the backend "nccl": a request names the tensors that a broadcast brings."""

    def __init__(self, client: Client, library: Any, device: torch.device) -> None:
        self._client, self._library, self._device = client, library, device
        self._communicator: Communicator | None = None
        self._in_order = False

    def send(self, tensors: Iterable[tuple[str, Tensor]], label: str) -> None:
        self._in_order = False
        communicator = self._communicator or self._connect()
        self._start()
        for bucket in buckets(tensors):
            self._update(communicator, bucket)
            bucket.clear()
        self._client.call("POST", "/finish_weight_update", {"weight_version": label})
        self._in_order = True

    def close(self) -> None:
        communicator, self._communicator = self._communicator, None
        if communicator is None:
            return
        if self._in_order:
            with contextlib.suppress(ServerFailure, AnyshardError):
                path = "/shutdown_weight_transfer_engine"
                self._client.call("POST", path, beside=communicator.abort, most_seconds=_SECONDS_TO_PART)
        communicator.abort()

    def _connect(self) -> Communicator:
        workers = self._client.call("GET", "/get_world_size")
        if not (isinstance(workers, dict) and isinstance(workers.get("world_size"), int)):
            raise ServerFailure(f"does not tell how many workers it has; it must be {NEEDED}.")
        size = 1 + workers["world_size"]
        communicator = self._communicator = Communicator(self._library, self._device)
        unique_id = base64.b64encode(communicator.unique_id).decode()
        info = {"nccl_unique_id_b64": unique_id, "rank_offset": 1, "world_size": size, "packed": False}
        self._client.call("POST", "/init_weight_transfer_engine", {"init_info": info}, lambda: communicator.join(size))
        return communicator

    def _start(self) -> None:
        try:
            self._client.call("POST", "/start_weight_update")
        except ServerFailure as failure:
            if failure.status is None:
                raise
            # A run that was stopped in its update has left that open. Finishing ends it, even where that fails.
            try:
                self._client.call("POST", "/finish_weight_update")
            except ServerFailure as second:
                if second.status is None:
                    raise
            self._client.call("POST", "/start_weight_update")

    def _update(self, communicator: Communicator, bucket: dict[str, Tensor]) -> None:
        tensors = list(bucket.values())
        info = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        self._client.call("POST", "/update_weights", {"update_info": info}, lambda: communicator.broadcast(tensors))


def buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """So that the first rank's host never holds the whole model."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        bucket[name] = tensor
        size += tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket
