"""A user's module: making it fit for training, and matching it with stored tensors."""

import torch
from torch import Tensor, nn

from anyshard.checkpoint.ema import averaged_weights
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.stored import Checkpoint
from anyshard.errors import InputError
from anyshard.own.ghosts import Ghost
from anyshard.own.runner import state_of
from anyshard.store.paths import AnyPath


def load_weights(model: nn.Module, path: str | AnyPath, *, ema: bool = False) -> None:
    """Fill a whole model's parameters and buffers from a checkpoint that it was trained into, under any layout.

    ema: take the moving average of the weights, which a run keeps under --ema-decay.
    """
    stored, (tensors, _) = open_checkpoint(str(path)), state_of(model)
    stored = averaged_weights(stored) if ema else stored
    _check_not_taken(tensors)
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise InputError(f"{empty[0]} is on the meta device, which has no values; build the model on the CPU.")
    if wrong := mismatches(stored, {name: tuple(tensor.shape) for name, tensor in tensors.items()}):
        raise InputError(f"{stored.path} holds another model: {first_few(wrong)}. Check the path.")
    for name, tensor in tensors.items():
        tensor.detach().copy_(stored.read(name))


def mismatches(stored: Checkpoint, shapes: dict[str, tuple[int, ...]]) -> dict[str, str]:
    """Return what is wrong with each tensor that the checkpoint cannot fill."""
    return {
        name: f"{name} is {list(stored.shape(name))} there, not {list(shape)}"
        if name in stored.pieces
        else f"it has no {name}"
        for name, shape in shapes.items()
        if name not in stored.pieces or stored.shape(name) != shape
    }


def first_few(problems: dict[str, str]) -> str:
    return "; ".join(list(problems.values())[:3]) + (f"; and {len(problems) - 3} more" if len(problems) > 3 else "")


def prepared(module: object) -> nn.Module:
    """Return the module in float32, on the CPU or meta, without the features that flat buffers cannot serve."""
    if not isinstance(module, nn.Module):
        raise InputError(f"the task's model function returned a {type(module).__name__}; return an nn.Module.")
    if lazy := [name for name, tensor in module.named_parameters() if nn.parameter.is_lazy(tensor)]:
        raise InputError(f"{lazy[0]} has no shape yet; call the model once before handing it over.")
    tensors, _ = state_of(module)
    _check_not_taken(tensors)
    for name, tensor in tensors.items():
        if tensor.is_complex() or (tensor.requires_grad and tensor.dtype == torch.float64):
            raise InputError(f"{name} is {tensor.dtype}, but the optimizers work in float32; convert the model.")
        if "/" in name:
            raise InputError(f"{name} has a slash, which checkpoints keep for the optimizer's state; rename it.")
    for part in module.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.sparse = False
        if isinstance(part, nn.RNNBase):
            # On a GPU it would move the weights out of the optimizer's buffers.
            part.__dict__["flatten_parameters"] = _do_nothing
    return module._apply(_on_cpu_in_float32)


def _on_cpu_in_float32(tensor: Tensor) -> Tensor:
    tensor = tensor if tensor.is_meta else tensor.cpu()
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _check_not_taken(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Ghost):
            raise InputError(f"an earlier trainer took this model apart and dropped {name}; build a new one.")


def _do_nothing() -> None:
    pass
