"""The module that a model's files are written for: the text model itself, or a wrapper with a vision tower."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.model.hosted.anatomy import anatomy_of
from anyshard.model.hosted.classes import building, config_of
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


def check_same_logits(wrapper: Any, a: Architecture) -> None:
    """A wrapper has a head of its own, and may leave out the scale or the cap that its text model's class applies."""
    head = wrapper.get_output_embeddings()
    hidden = torch.linspace(-40, 40, 8).view(1, 1, 8)
    children: Any = dict(wrapper.named_children())
    if (a.logit_scale, a.logit_cap) == (1, None) or children.get("lm_head") is not head or "model" not in children:
        return
    head.forward, wrapper.model.forward = lambda states: states, lambda *_, **__: _Answer(hidden)
    try:
        with building(wrapper.config.model_type):
            found = wrapper(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits
    finally:
        del head.forward, wrapper.model.forward
    expected = hidden * a.logit_scale
    expected = a.logit_cap * torch.tanh(expected / a.logit_cap) if a.logit_cap else expected
    if found.shape != expected.shape or not torch.allclose(found, expected, rtol=1e-4):
        raise InputError(
            f"{type(wrapper).__name__} scales its logits otherwise than its text model does alone, so what is "
            "trained would not be what is served; train it as a module of your own (docs/own-models.md)."
        )


class _Answer:
    """What any base model might return."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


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
