"""Trying users' code on a few made-up values, for what would make the layout show or the loss lie.

Code that fails here may only need its device, so errors are left to the first step, which reports them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.errors import InputError
from anyshard.extension.kinds import OBJECTIVE_ARGUMENTS, RULE_ARGUMENTS, Objective, UpdateRule, arguments_of
from anyshard.extension.layer import Layer, built
from anyshard.layout.specs import Dim
from anyshard.model.sublayers.extension import Described, sizes_of
from anyshard.model.users_layers import describe


def try_objective(own: Objective, hidden_size: int) -> None:
    names = arguments_of(type(own), "terms", OBJECTIVE_ARGUMENTS)
    with _trial():
        values = {"log_probs": -torch.rand(5), "entropy": torch.rand(5), "logsumexp": torch.rand(5) + 1}
        values |= {"hidden": torch.randn(5, hidden_size), "labels": torch.tensor([0, 1, 1, 0, 1])}
        values |= {"weights": torch.ones(5), "positions": torch.tensor([0, 1, 2, 0, 1])}

        def terms(start: int, segments: list[int]) -> Any:
            offered: dict[str, Any] = {name: v[start : start + len(segments)].clone() for name, v in values.items()}
            offered |= {"segments": torch.tensor(segments), "segment_count": segments[-1] + 1}
            return own.terms(**{name: offered[name] for name in names})

        both, first, second = terms(0, [0, 0, 0, 1, 1]), terms(0, [0, 0, 0]), terms(3, [0, 0])
        for name in own.coefficients:
            if _differ(both[name], torch.cat([first[name], second[name]])):
                raise InputError(
                    f"the term {name!r} of {type(own).__name__} gives an example other values beside another example, "
                    "so the micro-batch size would change the run. Sum only within segments, and draw nothing."
                )


def try_rule(own: UpdateRule) -> None:
    names = arguments_of(type(own), "direction", (*RULE_ARGUMENTS, *own.state))
    with _trial():
        values = {"gradient": torch.randn(8), "weight": torch.randn(8), **dict.fromkeys(own.state, torch.zeros(8))}

        def direction(part: slice) -> Tensor:
            offered: dict[str, Any] = {name: each[part].clone() for name, each in values.items()}
            offered |= {"step": 1, "lr": 1e-3, "name": "layers.0.up.weight"}
            return own.direction(**{name: offered[name] for name in names})

        if _differ(direction(slice(8)), torch.cat([direction(slice(3)), direction(slice(3, 8))])):
            raise InputError(
                f"{type(own).__name__}.direction does not work element by element, so sharding would change the run. "
                "Draw no random numbers, and move norms and products into its method `matrix`."
            )


def try_layer(kind: type[Layer], a: Architecture, layer: int) -> None:
    own, module = describe(kind, a, layer), built(kind, sizes_of(a, layer))
    with _trial():
        # A layer that starts as zeros would hide its faults.
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
        x, buffers = torch.randn(2, 6, a.hidden_size), [buffer.clone() for buffer in module.buffers()]
        whole = module(x.clone())
        if _differ(whole, module(x.clone())):
            raise _shows(own, "draws random numbers", "Drop its dropout; --hidden-dropout acts on its result")
        if not all(map(torch.equal, buffers, module.buffers())):
            raise _shows(own, "changes its buffers", "Keep them constant, and use no batch norm")
        if _differ(whole[:1], module(x[:1].clone())):
            raise _shows(own, "mixes the examples of a batch", "Keep dimension 0 apart")
        changed = module(torch.cat([x[:, :3], torch.randn(2, 3, a.hidden_size)], dim=1))
        if not own.mixes_tokens and _differ(whole[:, 2:4], module(x[:, 2:4].clone())):
            raise _shows(own, "mixes tokens", "Set mixes_tokens = True")
        if a.causal and _differ(whole[:, :3], changed[:, :3]):
            raise InputError(f"{own.name} lets a token see later ones, which it is to predict; make the layer causal.")
    if own.is_split:
        _try_splits(own, module, a.hidden_size)


def _try_splits(own: Described, module: Layer, width: int) -> None:
    def part(rank: int) -> dict[str, Tensor]:
        parts = {}
        for tensor in own.tensors:
            if tensor.split is not None:
                span = Dim(tensor.shape[tensor.split], "tp", tensor.granule).span(2, rank)
                parts[tensor.name] = module.get_parameter(tensor.name).narrow(tensor.split, span.start, len(span))
        return parts

    with _trial():
        x = torch.randn(2, 6, width)
        whole = module(x.clone())
        try:
            halves = [torch.func.functional_call(module, part(rank), (x.clone(),)) for rank in range(2)]
        except Exception as error:
            raise InputError(
                f"{own.name}.forward fails on half of its `splits`: {error}. Take sizes from the tensors, and split "
                "all parameters that share a dimension."
            ) from None
        if _differ(whole, halves[0] + halves[1]):
            fix = "Split the inner channels of all its parameters, and give the last product no bias"
            raise _shows(own, "has `splits` whose results do not add up to that of the whole", fix)


def _shows(own: Described, fault: str, fix: str) -> InputError:
    return InputError(f"{own.name} {fault}, so the layout would change the run. {fix}.")


@contextlib.contextmanager
def _trial() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        try:
            yield
        except InputError:
            raise
        except (Exception, SystemExit):
            return


def _differ(first: Tensor, second: Tensor) -> bool:
    """Wrong shapes and NaNs get their own messages, in the step."""
    if first.shape != second.shape:
        return False
    first, second = first.double(), second.double()
    return bool((first - second).abs().max() > 1e-3 * first.abs().max() + 1e-12)
