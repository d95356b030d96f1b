"""Bringing a few numbers from a device to the host, without waiting for the work that is queued after them."""

import torch
from torch import Tensor


class Readback:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._copied = tensor, None
        if tensor.is_cuda:
            self.tensor, self._copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
            self._copied.record(torch.cuda.current_stream(tensor.device))

    def tolist(self) -> list[float]:
        if self._copied:
            self._copied.synchronize()
        return self.tensor.tolist()
