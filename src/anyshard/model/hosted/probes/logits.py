"""What a class does from its output matrix on, which anyshard's chunked loss must do in its place."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.model.hosted.anatomy import kind_of
from anyshard.model.hosted.probes.stand_in import StandIn

_SMALL, _HUGE = 2.0**-12, 2.0**30


class LogitTransform(NamedTuple):
    """As in `Architecture`."""

    scale: float
    cap: float | None
    rows: int
    """The leading rows of the output matrix that give a logit. The others only pad it."""


def check_head(hosted: Hosted, model: StandIn) -> None:
    head = model.skeleton.module.get_submodule(model.skeleton.anatomy.head)
    hidden = torch.linspace(-1, 1, head.weight.shape[1])[None, None]
    plain = F.linear(hidden, head.weight, getattr(head, "bias", None))
    if not torch.allclose(model.own_head(hidden), plain, rtol=1e-4, atol=1e-5):
        raise InputError(
            f"the output layer of {kind_of(hosted)}, {type(head).__name__}, does more than multiply by a matrix, "
            "which the chunked loss cannot follow; train it as a Task."
        )


def made_up_logits(*shape: int) -> Tensor:
    """Return values from which `transform_of` can tell a scale and a cap, and see that nothing else is done."""
    logits = torch.linspace(-200, 200, math.prod(shape)).view(shape)
    logits.view(-1)[:2] = torch.tensor([_SMALL, _HUGE])
    return logits


def transform_of(hosted: Hosted, given: Tensor, logits: Tensor) -> LogitTransform:
    """given: what the output matrix returned. logits: what the class made of that."""
    if logits.shape[:-1] == given.shape[:-1] and 2 <= logits.shape[-1] <= given.shape[-1]:
        small, huge = logits.flatten()[:2].tolist()
        scale = float(f"{small / _SMALL:.7g}")
        cap = float(f"{huge:.7g}") if huge < scale * _HUGE / 2 else None
        expected = given[..., : logits.shape[-1]] * scale
        expected = cap * torch.tanh(expected / cap) if cap else expected
        if scale > 0 and torch.allclose(logits.float(), expected, rtol=1e-5, atol=1e-5):
            return LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, cap, logits.shape[-1])
    raise InputError(
        f"{kind_of(hosted)} changes its logits by more than a scale and a soft cap, which the chunked loss cannot "
        "follow; train it as a Task."
    )
