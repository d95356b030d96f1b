"""A stand-in for CUDA graphs on a CPU. Like them, it repeats operations on the very tensors that it has seen."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anyshard.inference import generator


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replays = [], [], 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.overloadpacket in (torch.ops.aten.item, torch.ops.aten._local_scalar_dense):
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation._schema.is_mutable:
            self.overwritten.append((arguments[0], arguments[0].clone()))
        result = operation(*arguments, **options or {})
        self.calls.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operation, arguments, options, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options))):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


class TapeRecorder:
    def __init__(self):
        self.tapes = []

    def warm_up(self, run):
        return run()

    def capture(self, run, beside):
        with Tape() as tape:
            result = run()
        # Capturing computes nothing.
        for tensor, before in reversed(tape.overwritten):
            tensor.copy_(before)
        self.tapes.append(tape)
        return tape, result


def record_with(recorder, monkeypatch):
    monkeypatch.setattr(generator, "recorder_for", lambda *_: recorder)
    return recorder


def without_graphs_but_static(own):
    """For passes whose collectives, or loops over experts, a tape would miss."""
    own._setup = own._setup._replace(static=True)
