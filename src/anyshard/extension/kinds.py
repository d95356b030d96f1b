"""The base classes of users' objectives, update rules and families. That of layers, which needs torch, is next door."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from anyshard.errors import InputError

OBJECTIVE_ARGUMENTS = (
    *("log_probs", "entropy", "logsumexp", "hidden"),
    *("labels", "weights", "positions", "segments", "segment_count"),
)
RULE_ARGUMENTS = ("gradient", "weight", "step", "lr", "name")


class Objective:
    """Terms of your own in the loss. Write `terms`, which takes by name any of these, for the n scored tokens:

    log_probs, entropy, logsumexp: [n], float32. hidden: [n, hidden size], float32, after the final norm.
    labels, weights, positions: [n]. segments: [n], each token's example, from 0 to segment_count - 1.

    It returns a tensor [n] for each key of `coefficients`. A term is its weighted mean over the global batch.
    """

    coefficients: ClassVar[Mapping[str, float]] = {}
    """What each term is multiplied by in the loss. One at 0 is only reported."""
    per_segment: ClassVar[Collection[str]] = ()
    """The terms that are [segment_count] instead, and are averaged over the examples of the global batch."""
    replaces_loss: ClassVar[bool] = False
    """Whether the terms take the place of the cross-entropy. Otherwise they are added to the run's loss."""

    terms: Callable[..., Mapping[str, Any]]

    @classmethod
    def _check(cls) -> None:
        arguments_of(cls, "terms", OBJECTIVE_ARGUMENTS)
        given = cls.coefficients
        if not (given and _maps_names_to(given, int | float) and all(abs(c) < float("inf") for c in given.values())):
            raise mistake(cls, "coefficients", 'give each term a number, as in {"entropy": -0.01}')
        if isinstance(cls.per_segment, str) or not set(cls.per_segment) <= set(given):
            raise mistake(cls, "per_segment", "give a tuple of keys of its coefficients")
        if cls.replaces_loss and not any(given.values()):
            raise mistake(cls, "coefficients", "with replaces_loss, one of them must be other than 0")


class UpdateRule:
    """An optimizer of your own: weight -= lr * (direction + weight decay * weight).

    Write `direction`, which works element by element on flat float32 pieces of the tensors. It takes by name any of
    gradient (clipped), weight, step (from 1), lr, name (the tensor's), and the names in `state`, to change in place.

    With `matrix(direction)`, the rule takes only the blocks' matrices, and leaves the rest to AdamW. That method gets
    the direction of one whole matrix, [outputs, inputs], and returns the one to step along.
    """

    state: ClassVar[Sequence[str]] = ()
    """The tensors that it keeps for each weight. They start as zeros."""

    direction: Callable[..., Any]
    matrix: Callable[..., Any] | None = None

    @classmethod
    def _check(cls) -> None:
        names = cls.state
        usable = isinstance(names, tuple | list) and all(isinstance(n, str) and n.isidentifier() for n in names)
        if not usable or len(set(names)) < len(names) or set(names) & {*RULE_ARGUMENTS, "carried", "ema", "average"}:
            raise mistake(cls, "state", 'give a tuple of new, different names, such as ("momentum",)')
        arguments_of(cls, "direction", (*RULE_ARGUMENTS, *names))


class Family:
    """A Hugging Face `model_type` that computes what a built-in family can, under other names."""

    model_type: ClassVar[str]
    like: ClassVar[str]
    """The `model_type` of the built-in family."""
    class_name: ClassVar[str]
    """What comes before ForCausalLM in the name of its class."""
    keys: ClassVar[Mapping[str, str]] = {}
    """Its keys of config.json that `like` spells otherwise, each with that spelling."""
    modules: ClassVar[Mapping[str, str | Sequence[str]]] = {}
    """The same for modules: full names outside the blocks, and names within the block inside them.

    A tuple stands for the modules whose rows this one stacks.
    """

    def read_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return config.json as `like` would have it. `keys` are renamed already."""
        return config

    def write_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """The way back. `keys` are renamed afterwards."""
        return config

    @classmethod
    def _check(cls) -> None:
        for name in ("model_type", "like", "class_name"):
            if not isinstance(getattr(cls, name, None), str):
                raise mistake(cls, name, "give it as a string")
        if not _maps_names_to(cls.keys, str):
            raise mistake(cls, "keys", f"map each of its keys to one of {cls.like}")
        if not _maps_names_to(cls.modules, str | tuple | list):
            raise mistake(cls, "modules", f"map each of its modules to one of {cls.like}, or to a tuple of them")


def arguments_of(kind: type, method: str, offered: Sequence[str]) -> tuple[str, ...]:
    """Return the names that a user's method asks for."""
    function = getattr(kind, method, None)
    if not callable(function):
        raise InputError(f"{kind.__name__} has no method {method}; see docs/extending.md.")
    parameters = list(inspect.signature(function).parameters.values())
    if inspect.isfunction(inspect.getattr_static(kind, method)):
        if parameters and parameters[0].name in offered:
            raise InputError(f"{kind.__name__}.{method} lacks `self`; add it as the first argument.")
        parameters = parameters[1:]
    for parameter in parameters:
        by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not by_name or (parameter.name not in offered and parameter.default is parameter.empty):
            raise InputError(
                f"{kind.__name__}.{method} takes `{parameter}`, which anyshard cannot give; "
                f"name any of {', '.join(offered)}."
            )
    return tuple(parameter.name for parameter in parameters if parameter.name in offered)


def mistake(kind: type, attribute: str, fix: str) -> InputError:
    found = f"is {getattr(kind, attribute)!r:.200}" if hasattr(kind, attribute) else "is missing"
    return InputError(f"{kind.__name__}.{attribute} {found}; {fix}.")


def _maps_names_to(values: object, kind: Any) -> bool:
    return isinstance(values, Mapping) and all(isinstance(k, str) and isinstance(v, kind) for k, v in values.items())
