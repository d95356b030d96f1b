"""Rank 0 of an NCCL communicator whose other ranks are not PyTorch's.

vLLM's workers call the library directly, so no process group of torch.distributed can meet them.
"""

import ctypes
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anyshard.alignment.server.client import ServerFailure
from anyshard.errors import InputError

_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_BYTES, _SUM, _ROOT = 1, 0, 0
_SECONDS_TO_ABORT = 5.0


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def load_library(on_cpu: bool) -> Any:
    fix = "give --rollout-server-folder DIR, a folder that the server sees too"
    if on_cpu or not torch.cuda.is_available():
        raise InputError(f"weights go to --rollout-server by NCCL, which needs a trainer on GPUs; {fix}.")
    try:
        # By this name the loader hands out the copy that PyTorch has loaded.
        return ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2")
    except OSError as error:
        raise InputError(f"weights go to --rollout-server by NCCL, which does not load ({error}); {fix}.") from None


class Communicator:
    """`join` and `broadcast` wait for the other ranks without limit, so call them in a thread that can be left."""

    def __init__(self, library: Any, device: torch.device) -> None:
        self._library, self._device = library, device
        library.ncclGetErrorString.restype = ctypes.c_char_p
        # A broadcast that hangs must not hold up the stream that a save reads the weights on.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._id, self._handle = UniqueId(), ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))

    @property
    def unique_id(self) -> bytes:
        return bytes(self._id)

    def join(self, size: int) -> None:
        self._use_device()
        handle = ctypes.c_void_p()
        self._call("ncclCommInitRank", ctypes.byref(handle), size, self._id, _ROOT)
        self._handle = handle
        with torch.cuda.stream(self._stream):
            # Each worker warms its communicator up with this sum, and waits for every rank's part.
            self._collective("ncclAllReduce", torch.zeros(1, device=self._device), _SUM)
            self._synchronize()

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        self._use_device()
        with torch.cuda.stream(self._stream):
            for tensor in tensors:
                # The copy's memory is reused only by later work of this same stream.
                self._collective("ncclBroadcast", tensor.to(self._device).contiguous(), _ROOT)
            self._synchronize()

    def abort(self) -> None:
        """End what is running, and free the communicator."""
        handle, self._handle = self._handle, ctypes.c_void_p()

        def run() -> None:
            self._use_device()
            self._library.ncclCommAbort(handle)

        if handle:
            thread = threading.Thread(target=run, name="anyshard-server", daemon=True)
            thread.start()
            thread.join(_SECONDS_TO_ABORT)

    def _collective(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        if not (handle := self._handle):
            raise ServerFailure("has lost its NCCL communicator.")
        count, kind = (tensor.numel(), _TYPES[tensor.dtype]) if tensor.dtype in _TYPES else (tensor.nbytes, _BYTES)
        data = ctypes.c_void_p(tensor.data_ptr())
        stream = ctypes.c_void_p(self._stream.cuda_stream if self._stream else None)
        self._call(name, data, data, ctypes.c_size_t(count), kind, operation_or_root, handle, stream)

    def _call(self, name: str, *arguments: Any) -> None:
        if result := getattr(self._library, name)(*arguments):
            raise ServerFailure(
                f"cannot be sent weights, since {name} fails ({self._library.ncclGetErrorString(result).decode()}). "
                "Keep it off rank 0's GPU. NCCL_DEBUG=WARN tells more, and --rollout-server-folder needs no NCCL."
            )

    def _use_device(self) -> None:
        """Each thread has its own current device."""
        if self._stream:
            torch.cuda.set_device(self._device)

    def _synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()
