"""Running the class's own forward method, with a say at each block and an end before the logits.

A pass has sections: `BEFORE` the first call of a block, one from each call to the next, and one after the last.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from anyshard.model.hosted.skeleton import Skeleton

BEFORE = -1
Site = tuple[int, int]
"""A section, and how often the same thing has happened in it before."""


@dataclass(frozen=True)
class BlockCall:
    layer: int
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs[self._key]

    def with_hidden(self, hidden: Tensor) -> "BlockCall":
        if self.args:
            return replace(self, args=(hidden, *self.args[1:]))
        return replace(self, kwargs={**self.kwargs, self._key: hidden})

    def with_copied_containers(self) -> "BlockCall":
        """Blocks add to the lists and dicts that they are given, which a second run must find as the first did."""
        kwargs = {key: _copied(value) for key, value in self.kwargs.items()}
        return replace(self, args=tuple(map(_copied, self.args)), kwargs=kwargs)

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)

    @property
    def _key(self) -> str:
        if "hidden_states" in self.kwargs:
            return "hidden_states"
        return next(key for key, value in self.kwargs.items() if isinstance(value, Tensor))


class Reached(BaseException):
    """Ends a pass. It is not an Exception, which the class might catch."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Pass:
    """What one forward pass does at the points where the class hands over. This one runs it all."""

    def __init__(self) -> None:
        self.section = BEFORE
        self._counts: dict[str, int] = {}

    def enter(self, section: int) -> None:
        self.section, self._counts = section, {}

    def site(self, kind: str) -> Site:
        count = self._counts.get(kind, 0)
        self._counts[kind] = count + 1
        return self.section, count

    def block(self, call: BlockCall) -> Any:
        self.enter(self.section + 1)
        return call.run()

    def head(self, hidden: Tensor) -> Tensor:
        raise Reached(hidden)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Mapping[str, Any]) -> Tensor:
        """query: [rows, heads, length, d], key and value: [rows, kv heads, length, d] -> [rows, length, heads, d]."""
        raise NotImplementedError


class Runner:
    def __init__(self, skeleton: Skeleton, lm_head: bool = True) -> None:
        """Without `lm_head`, a pass ends at the base model's last hidden state, which score heads read."""
        self.skeleton, self.current = skeleton, Pass()
        module, anatomy = skeleton.module, skeleton.anatomy
        for part in module.modules():
            # The attention function is given its module, and nothing else that could lead here.
            part.__dict__["_runner"] = self
        for layer, path in enumerate(anatomy.blocks):
            block = module.get_submodule(path)
            block.forward = partial(self._block, layer, block.forward)
        head = module.get_submodule(anatomy.head)
        self.own_head: Callable[[Tensor], Tensor] = head.forward
        head.forward = lambda hidden: self.current.head(hidden)
        if not lm_head and anatomy.base:
            module.get_submodule(anatomy.base).register_forward_hook(lambda *call: self.current.head(call[-1][0]))

    def run(self, current: Pass, inputs: Mapping[str, Any]) -> Any:
        """Return the hidden state at which `current` ends the pass, or else the class's own result."""
        with self.within(current):
            try:
                return self.skeleton.module(**{"use_cache": False, **inputs})
            except Reached as reached:
                return reached.hidden

    @contextlib.contextmanager
    def within(self, current: Pass) -> Iterator[None]:
        before, self.current = self.current, current
        try:
            yield
        finally:
            self.current = before

    def _block(self, layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.current.block(BlockCall(layer, forward, args, kwargs))


def hidden_of(result: Any) -> Tensor:
    """Return the hidden state in what a block has returned."""
    return result if isinstance(result, Tensor) else result[0]


def with_hidden(result: Any, hidden: Tensor) -> Any:
    if isinstance(result, Tensor):
        return hidden
    return [hidden, *result[1:]] if isinstance(result, list) else (hidden, *result[1:])


def _copied(value: Any) -> Any:
    return type(value)(value) if type(value) in (list, dict) else value
