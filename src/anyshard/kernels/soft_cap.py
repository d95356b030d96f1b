"""A soft cap c turns x into c tanh(x / c), which is near x for small values and never passes c."""

from torch import Tensor


def soft_capped(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap


def cap_in_place(x: Tensor, cap: float) -> Tensor:
    """Cap x, for a caller with its own backward pass. Returns the derivative at each element."""
    squashed = x.div_(cap).tanh_()
    slope = squashed.square().neg_().add_(1)
    squashed.mul_(cap)
    return slope
