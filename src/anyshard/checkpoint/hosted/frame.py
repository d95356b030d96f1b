"""The module that a model's files are written for: the text model itself, or a wrapper with a vision tower."""

from dataclasses import dataclass
from typing import Any

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.model.hosted.anatomy import anatomy_of
from anyshard.model.hosted.classes import config_of
from anyshard.model.hosted.describe import architecture_of


@dataclass(frozen=True)
class Frame:
    module: Any
    """On `meta`."""
    keys: dict[str, tuple[str, ...]]
    """For each logical tensor, its keys in the module's `state_dict`."""


def frame_of(hosted: Hosted, module: Any, wraps: bool) -> Frame:
    anatomy = anatomy_of(hosted)
    if not wraps:
        return Frame(module, {name: weight.paths for name, weight in anatomy.weights.items()})
    paths = {part: path for path, part in module.named_modules()}
    ours, theirs = anatomy.embedding.split("."), paths[module.get_input_embeddings()].split(".")
    while ours and theirs and ours[-1] == theirs[-1]:
        del ours[-1], theirs[-1]
    inner, outer = ("".join(f"{word}." for word in words) for words in (ours, theirs))
    head, state = paths.get(module.get_output_embeddings(), ""), module.state_dict()

    def key_of(path: str) -> str:
        if path.startswith(f"{anatomy.head}."):
            return head + path.removeprefix(anatomy.head)
        return outer + path.removeprefix(inner)

    keys = {name: tuple(map(key_of, weight.paths)) for name, weight in anatomy.weights.items()}
    if strange := [own[0] for own in keys.values() if own[0] not in state]:
        raise InputError(
            f"{type(module).__name__} has no {strange[0]}, so its text model is no {anatomy.class_name}; "
            "train it as a module of your own (docs/own-models.md)."
        )
    return Frame(module, keys)


def current(a: Architecture) -> Hosted:
    """Return the class with the vocabulary that the model has by now."""
    assert a.hosted is not None
    if not (added := a.vocab_size - architecture_of(a.hosted).vocab_size):
        return a.hosted
    config = config_of(a.hosted)
    sizes = {key: getattr(config, key, None) for key in ("vocab_size", "unpadded_vocab_size")}
    changes = {key: size + added for key, size in sizes.items() if size}
    if (getattr(config, "pad_token_id", None) or 0) >= a.vocab_size:
        changes["pad_token_id"] = None
    return type(a.hosted)({**a.hosted.config, **changes}, a.hosted.remote_code)
