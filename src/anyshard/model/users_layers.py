"""Describing a user's layer for the architecture, and holding the class to what a checkpoint says of it."""

from torch import nn

from anyshard.config.architecture import Architecture
from anyshard.errors import InputError
from anyshard.extension.bundle import as_users_mistake
from anyshard.extension.kinds import mistake
from anyshard.extension.layer import Layer, built
from anyshard.model.sublayers.extension import Described, StoredTensor, sizes_of, users_layers


def describe(kind: type[Layer], a: Architecture, layer: int) -> Described:
    try:
        parameters = dict(built(kind, sizes_of(a, layer)).named_parameters())
    except (Exception, SystemExit) as error:
        raise as_users_mistake(f"{kind.__name__}(sizes)", error) from None
    if not set(kind.splits) <= set(parameters):
        raise mistake(kind, "splits", f"its parameters are {', '.join(parameters)}")
    mixes = kind.replaces == "attention" if kind.mixes_tokens is None else bool(kind.mixes_tokens)
    return Described(kind.__name__, mixes, tuple(_tensor(kind, *named) for named in parameters.items()))


def check_users_layers(a: Architecture) -> None:
    """Raise InputError unless the architecture's extensions have the class of each of its layers, as it was."""
    for layer in range(a.num_layers):
        for stored in users_layers(a, layer):
            now = describe(a.extensions.layer(stored.name), a, layer)
            if set(now.tensors) != set(stored.tensors) or now.mixes_tokens != stored.mixes_tokens:
                changed = sorted({tensor.name for tensor in set(now.tensors) ^ set(stored.tensors)})
                raise InputError(
                    f"{stored.name} differs from the stored layer of that name in "
                    f"{', '.join(changed) or 'mixes_tokens'}; give the --extension that it was trained with."
                )


def _tensor(kind: type[Layer], name: str, parameter: nn.Parameter) -> StoredTensor:
    if isinstance(parameter, nn.UninitializedParameter) or not (parameter.numel() and parameter.is_floating_point()):
        raise InputError(f"the parameter {name} of {kind.__name__} must hold floating-point values once it is built.")
    shape = tuple(parameter.shape)
    if name not in kind.splits:
        return StoredTensor(name, shape, trainable=parameter.requires_grad)
    match kind.splits[name]:
        case int(axis):
            granule = 1
        case (int(axis), int(granule)):
            pass
        case _:
            raise mistake(kind, "splits", f"give {name} a dimension, or (dimension, size of a head)")
    if not -len(shape) <= axis < len(shape) or granule < 1 or shape[axis] % granule:
        raise mistake(kind, "splits", f"{name} has the shape {list(shape)}, which cannot be split so")
    return StoredTensor(name, shape, axis % len(shape), granule, parameter.requires_grad)
