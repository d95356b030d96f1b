"""Running the user's code inside a step, so that its failure on one rank leaves no other rank waiting.

A call that fails gives zeros, and so does its backward pass. The step goes through all its collectives and makes no
update. Then all ranks raise the error together, with the weights as the last finished step left them.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from anyshard.errors import InputError

T = TypeVar("T")


class Faults:
    """What has gone wrong in the user's code on this rank, and has not been raised yet."""

    def __init__(self) -> None:
        self.gradients_may_overflow = False
        """Under a loss scale, a gradient that is not finite is nobody's mistake."""
        self.stopped_update = False
        """Set on all ranks by an update rule that has failed on any."""
        self._deferring = False
        self._error: BaseException | None = None
        self._not_finite: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Outside this, errors are raised at once."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def attempt(self, code: Callable[[], T]) -> T | None:
        """Return `code()`, or None if it or an earlier call has failed."""
        if not self._deferring:
            return code()
        if self._error is None:
            try:
                return code()
            except (Exception, SystemExit) as error:
                self._error = error
        return None

    def watch(self, what: str, results: Sequence[Tensor], given: Sequence[Tensor] = ()) -> None:
        """Note on the device whether finite tensors have led to others."""
        if self._deferring and results:
            bad = _finite(given, results[0]) & ~_finite(results, results[0])
            self._not_finite[what] = self._not_finite[what] | bad if what in self._not_finite else bad

    def flag(self, device: torch.device) -> Tensor:
        """-> a boolean scalar: whether there is a fault."""
        failed = torch.full((), self._error is not None, dtype=torch.bool, device=device)
        return torch.stack([failed, *self._not_finite.values()]).any()

    def raise_first(self) -> None:
        error, flags = self._error, self._not_finite
        self._error, self._not_finite, self.stopped_update = None, {}, False
        if error:
            raise error
        for what, bad in flags.items():
            if bad:
                raise InputError(
                    f"{what} has a NaN or an infinity, though its inputs were finite. This step made no update; "
                    "look for a division by 0, or the logarithm or root of 0 or less."
                )


@dataclass(frozen=True)
class Guarded:
    """A differentiable function of the user's. Every input that requires a gradient gets one, whatever happens."""

    faults: Faults
    name: str
    function: Callable[..., Tensor]
    zeros: Callable[[], Tensor]
    """Gives what stands in for the result of a failed call."""
    data: int
    """The first so many inputs are data. The others are weights, which are taken to be finite."""
    again: bool = False
    """Keep only the inputs, and run it again in the backward pass."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and any(each.requires_grad for each in inputs):
            return _Contained.apply(self, *inputs)
        return self.checked(self.faults.attempt(lambda: self.function(*inputs)), inputs)

    def checked(self, result: Tensor | None, inputs: Sequence[Tensor]) -> Tensor:
        """Return a copy, since collectives and fused kernels write to what they are given."""
        if result is None:
            return self.zeros()
        self.faults.watch(f"the result of {self.name}", [result], inputs[: self.data])
        return result.detach().clone(memory_format=torch.contiguous_format)

    def traced(self, inputs: Sequence[Tensor], needs: Sequence[bool]) -> tuple[list[Tensor], Tensor | None]:
        """Run it in a graph of its own. Returns that graph's leaves and its result."""
        leaves = [each.detach().requires_grad_(needed) for each, needed in zip(inputs, needs)]
        with torch.enable_grad():
            return leaves, self.faults.attempt(lambda: self.function(*leaves))


class _Contained(torch.autograd.Function):
    """Autograd cannot go on after an error, so the user's operations get a backward pass of their own."""

    @staticmethod
    def forward(ctx: Any, call: Guarded, *inputs: Tensor) -> Tensor:
        ctx.call = call
        if call.again:
            ctx.save_for_backward(*inputs)
            return call.checked(call.faults.attempt(lambda: call.function(*inputs)), inputs)
        ctx.graph = call.traced(inputs, ctx.needs_input_grad[1:])
        return call.checked(ctx.graph[1], inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        call, needs = ctx.call, ctx.needs_input_grad[1:]
        leaves, result = call.traced(ctx.saved_tensors, needs) if call.again else ctx.graph
        ctx.graph = None
        wanted, found = [leaf for leaf in leaves if leaf.requires_grad], None
        if result is not None and result.requires_grad:
            own = gradient.clone()
            found = call.faults.attempt(lambda: torch.autograd.grad(result, wanted, own, materialize_grads=True))
        if found and not call.faults.gradients_may_overflow:
            call.faults.watch(f"the gradient of {call.name}", found, [gradient, *leaves[: call.data]])
        gradients = iter(found or map(torch.zeros_like, wanted))
        return None, *(next(gradients) if needed else None for needed in needs)


def shaped(what: str, result: object, shape: Sequence[int], meaning: str) -> Tensor:
    """Return the result of the user's code, if it is a tensor of that shape."""
    if isinstance(result, Tensor) and tuple(result.shape) == tuple(shape):
        return result
    found = f"has the shape {list(result.shape)}" if isinstance(result, Tensor) else f"is a {type(result).__name__}"
    raise InputError(f"{what} {found}; it must be a tensor of the shape {list(shape)}, {meaning}.")


def _finite(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    sums = [each.detach().sum(dtype=torch.float32) for each in tensors]
    return torch.stack([like.new_zeros((), dtype=torch.float32), *sums]).isfinite().all()
