"""NCCL's C functions, with the signatures of nccl.h, over a queue in this process. Nothing here needs a GPU."""

import ctypes
import math
import os
import queue
import threading
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p

import torch

TYPES = {1: torch.uint8, 6: torch.float16, 7: torch.float32, 9: torch.bfloat16}
HANDLE = 0x7F00_0000_1234
"""It does not fit in a C int, as a real pointer would not."""


class Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class FakeNccl:
    """The trainer calls the `nccl` functions, which block as the real ones do. The server calls the others."""

    def __init__(self):
        self.aborted, self.result, self._sent = threading.Event(), 0, queue.Queue()
        collective = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
        self.ncclGetUniqueId = _unchecked(CFUNCTYPE(c_int, POINTER(Id))(self._unique_id))
        self.ncclCommInitRank = _unchecked(CFUNCTYPE(c_int, POINTER(c_void_p), c_int, Id, c_int)(self._init))
        self.ncclAllReduce = _unchecked(collective(lambda *arguments: self._collective("sum", *arguments)))
        self.ncclBroadcast = _unchecked(collective(lambda *arguments: self._collective("broadcast", *arguments)))
        self.ncclCommAbort = _unchecked(CFUNCTYPE(c_int, c_void_p)(self._abort))
        self.ncclGetErrorString = lambda result: b"invalid usage"

    def join(self, unique_id, size):
        assert self._take() == ("init", unique_id, size, 0)
        assert self._take() == ("sum", HANDLE, 0, torch.float32, bytes(4))

    def receive(self, shape, dtype):
        *call, content = self._take()
        assert call == ["broadcast", HANDLE, 0, dtype] and len(content) == math.prod(shape) * dtype.itemsize
        return torch.frombuffer(bytearray(content), dtype=dtype).view(shape)

    def _unique_id(self, out):
        ctypes.memmove(out, b"\0" + os.urandom(127), 128)
        self.aborted, self._sent = threading.Event(), queue.Queue()
        return 0

    def _init(self, out, size, unique_id, rank):
        out[0] = HANDLE
        return self.result or self._give(("init", bytes(unique_id), size, rank))

    def _collective(self, name, source, target, count, kind, operation_or_root, handle, stream):
        content = ctypes.string_at(source, count * TYPES[kind].itemsize)
        return self._give((name, handle, operation_or_root, TYPES[kind], content))

    def _abort(self, handle):
        if handle == HANDLE:
            self.aborted.set()
        return 0

    def _give(self, call):
        aborted, taken = self.aborted, threading.Event()
        self._sent.put((call, taken))
        while not taken.wait(0.01):
            if aborted.is_set():
                return 6
        return 0

    def _take(self):
        call, taken = self._sent.get(timeout=5)
        taken.set()
        return call


def _unchecked(callback):
    """As a function of a loaded library, which knows no types of arguments."""
    function = CFUNCTYPE(c_int)(ctypes.cast(callback, c_void_p).value)
    function.argtypes, function.callback = None, callback
    return function
