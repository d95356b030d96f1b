"""Trying each way to split a module against the whole one, on what the stand-in gives that module."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from anyshard.config.hosted import Hosted
from anyshard.model.hosted.anatomy import stored_tensors
from anyshard.model.hosted.attention import OURS
from anyshard.model.hosted.classes import building
from anyshard.model.hosted.draws import is_draw
from anyshard.model.hosted.probes.manner import manner_of
from anyshard.model.hosted.probes.stand_in import StandIn
from anyshard.model.hosted.probes.trace import trace_of
from anyshard.model.hosted.runner import Pass
from anyshard.model.hosted.split_maps import EXPERT_INPUTS, EXPERT_OUTPUT, Way, ways_of
from anyshard.model.split_modules.check import Mismatch, Trial, compare
from anyshard.model.split_modules.plan import SplitPlan
from anyshard.model.split_modules.splitter import Splitter
from anyshard.model.split_modules.stand_ins import StandIns, copy_with
from anyshard.model.split_modules.turns import Seat, in_turns

_TOKENS = 2, 7
_LARGE = 1 << 22
"""A split weight of more elements gets no gradient here; that of the input depends on the same values."""
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Proven:
    way: Way
    plan: SplitPlan
    partial: frozenset[str]
    """The module's unsplit weights whose gradient is a sum over the ranks."""


@functools.lru_cache(maxsize=8)
def proven_splits(hosted: Hosted, seq_length: int, ranks: int) -> dict[str, Proven]:
    """Return the best way that is right for each module, by its path. Those without one stay whole."""
    ways, manner = ways_of(hosted), manner_of(hosted, seq_length)
    model = StandIn(hosted, manner.built_with)
    calls, verdicts, proven = _calls(model, list(ways)), dict[tuple[Any, ...], Proven | None](), {}
    anatomy, outer = model.skeleton.anatomy, trace_of(hosted).outer
    for path, call in calls.items():
        part = model.skeleton.module.get_submodule(path)
        names = [anatomy.logical_names[f"{path}.{own}"] for own, *_ in stored_tensors(part)]
        if any(name in outer or len(anatomy.weights[name].paths) > 1 for name in names):
            continue
        if (kind := _kind(part, call)) not in verdicts:
            with building(hosted.model_type), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
                safe = [(way, plan) for way, plan in ways[path] if way.hides_the_split or _is_transparent(call)]
                tried = (_tried(part, call, way, plan, ranks, manner.attention == OURS) for way, plan in safe)
                verdicts[kind] = next(filter(None, tried), None)
        if verdict := verdicts[kind]:
            proven[path] = verdict
    return proven


def _calls(model: StandIn, paths: list[str]) -> dict[str, Call]:
    calls: dict[str, Call] = {}

    def note(path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        calls.setdefault(path, tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, (args, kwargs)))

    module = model.skeleton.module
    hooks = [module.get_submodule(p).register_forward_pre_hook(partial(note, p), with_kwargs=True) for p in paths]
    with model.probing():
        model.run(Pass(), {"input_ids": model.ids(*_TOKENS)})
    for hook in hooks:
        hook.remove()
    for part in module.modules():
        # Copies of a module must not take the whole model along.
        vars(part).pop("_runner", None)
    return calls


def _is_transparent(call: Call) -> bool:
    """An object may carry a rank's heads to another module, such as keys that layers share, and no trial would see."""
    return all(isinstance(leaf, Tensor | int | float | str | None) for leaf in tree_leaves(call))


def _kind(part: nn.Module, call: Call) -> tuple[Any, ...]:
    """Return what two modules have in common if one trial speaks for both."""
    settings = [
        (path, type(each), key, value)
        for path, each in part.named_modules()
        for key, value in vars(each).items()
        if isinstance(value, int | float | str | None) and key not in ("layer_idx", "layer_id", "layer_number")
    ]
    shapes = [(path, tensor.shape) for path, *_, tensor in stored_tensors(part)]
    return (
        _is_transparent(call),
        *settings,
        *shapes,
        *(leaf.shape for leaf in tree_leaves(call) if isinstance(leaf, Tensor)),
    )


def _tried(part: nn.Module, call: Call, way: Way, plan: SplitPlan, ranks: int, keyed_scores: bool) -> Proven | None:
    """keyed_scores: anyshard's attention will run, whose dropout knows each head's number."""
    if plan.narrowest()[1] < ranks:
        return None
    part = _with_narrow_experts(part, way, ranks)
    stand_ins = StandIns({path: tuple(p.shape) for path, p in part.named_parameters() if p.is_floating_point()})
    values = {path: stand_ins.of(path) for path, p in part.named_parameters() if p.is_floating_point()}
    small = way.plan(part)
    run = partial(_run, part, call, way, small, values, keyed_scores)
    try:
        (expected, draws), got = run(None), in_turns(ranks, run)
        if any(own != draws for _, own in got):
            raise Mismatch("it draws for split channels")
        summed = compare(expected, [trial for trial, _ in got], small.tensors)
    except Exception:
        return None
    return Proven(way, plan, frozenset(name for name in summed if summed[name]))


def _run(
    whole: nn.Module,
    call: Call,
    way: Way,
    plan: SplitPlan,
    values: Mapping[str, Tensor],
    keyed_scores: bool,
    seat: Seat | None,
) -> tuple[Trial, list[torch.Size]]:
    part, trial = copy_with(whole).train(), Trial(seat.size, seat.rank) if seat else Trial()
    for path, owner, key, _ in list(stored_tensors(part)):
        if path in values:
            cut = plan.tensors.get(path)
            owner._parameters[key] = trial.parameter(path, values[path], cut, not cut or values[path].numel() < _LARGE)
    if seat:
        splitter = Splitter(plan, seat, torch.device("cpu"))
        splitter.apply(part)
        way.set_groups(part, splitter, seat)
    noting = _NotDrawing(keyed_scores)

    def forward(inputs: list[Tensor]) -> list[Tensor]:
        remaining = iter(inputs)
        args, kwargs = tree_map_only(Tensor, lambda _: next(remaining), call)
        with noting:
            first, *others = _tensors(part(*args, **kwargs))
        # Attention's weights are only for looking at. What it leaves in a dict is for later layers.
        left = [x for x in _tensors((args, kwargs)) if not any(x is given for given in inputs)]
        return [first, *itertools.filterfalse(_are_scores, others), *left]

    return trial.run(forward, _tensors(call)), noting.shapes


class _NotDrawing(TorchFunctionMode):
    """Notes the shape of each dropout, and leaves it out. Any other draw makes the trial fail."""

    def __init__(self, keyed_scores: bool) -> None:
        super().__init__()
        self._keyed_scores, self.shapes = keyed_scores, list[torch.Size]()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_draw(func, args, kwargs or {}):
            return func(*args, **kwargs or {})
        if func is not F.dropout:
            raise Mismatch("it draws noise")
        if not (self._keyed_scores and _are_scores(args[0])):
            self.shapes.append(args[0].shape)
        return args[0]


def _with_narrow_experts(part: nn.Module, way: Way, ranks: int) -> nn.Module:
    """A layer's experts may not fit in a host's memory, and their width changes nothing in how they are split."""
    down = part._parameters.get(EXPERT_OUTPUT)
    if down is None or down.numel() < _LARGE:
        return part
    part, channels = copy_with(part), min(way.splits[EXPERT_OUTPUT].granule * (ranks + 1), down.shape[2])
    for key in way.splits.keys() & {*EXPERT_INPUTS, EXPERT_OUTPUT}:
        stack, axis = part.get_parameter(key), 2 if key == EXPERT_OUTPUT else 1
        part._parameters[key] = stack.narrow(axis, 0, channels * stack.shape[axis] // down.shape[2])  # type: ignore[assignment]
    return part


def _are_scores(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.shape[2:] == (_TOKENS[1], _TOKENS[1]) and tensor.is_floating_point()


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
