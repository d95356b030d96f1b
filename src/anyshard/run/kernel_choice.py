"""Giving a planned run its kernels."""

import dataclasses

import torch

from anyshard.comm.group import Group
from anyshard.config.architecture import Architecture
from anyshard.kernels.choice import EMULATED, choose_kernels
from anyshard.kernels.demands import Demands
from anyshard.layout.grid import Layout
from anyshard.run.plan import RunPlan


def demands_of(plan: RunPlan) -> Demands:
    config, objective = plan.config, plan.data.objective
    return dataclasses.replace(
        plan.model.demands(),
        prefixes=config.data.prefixlm or objective == "prefix-lm",
        trees=objective == "rl",
        strips=_needs_strips(plan.model.architecture, plan.execution.layout),
        adamw=plan.trains and config.optimizer.name in ("adam", "muon"),
        precision=config.precision,
        distillation=config.distillation.beta if objective == "distill" else None,
    )


def _needs_strips(a: Architecture | None, layout: Layout) -> bool:
    return a is not None and layout.cp > 1 and a.num_heads % (layout.tp * layout.cp) > 0


def with_kernels(plan: RunPlan, device: torch.device, ranks: Group | None = None) -> RunPlan:
    """All of `ranks` call this together. Without them, the kernels are named but not tried."""
    plan = dataclasses.replace(plan, kernels=choose_kernels(demands_of(plan), device, plan.config.parallel, ranks))
    if teacher := plan.teacher:
        # It may have other kinds of layers than the student. It never takes FP8, which would blur what it teaches.
        strips = _needs_strips(teacher.model.architecture, teacher.layout)
        demands = dataclasses.replace(teacher.model.demands(), prefixes=plan.config.data.prefixlm, strips=strips)
        teacher = dataclasses.replace(teacher, kernels=choose_kernels(demands, device, teacher.parallel, ranks))
        warnings = tuple(dict.fromkeys([*plan.kernels.warnings, *teacher.kernels.warnings]))
        plan = dataclasses.replace(plan, teacher=teacher, kernels=dataclasses.replace(plan.kernels, warnings=warnings))
    return dataclasses.replace(plan, notes=tuple(dict.fromkeys([*plan.notes, *_notes(plan)])))


def _notes(plan: RunPlan) -> list[str]:
    notes, kernels = [], plan.kernels
    if kernels.names.get("fp8") == EMULATED:
        notes.append("FP8 is emulated here: the blocks' linear layers round as FP8 does, and run slower, not faster.")
    elif kernels.fp8:
        a, least = plan.architecture, kernels.fp8.narrowest
        narrowest_mlp = min(a.ffn_hidden_size, a.experts.width) if a.experts else a.ffn_hidden_size
        if min(a.hidden_size, narrowest_mlp, a.num_heads * a.head_dim) < least:
            which = "all of this model's matrices, which have" if a.hidden_size < least else "matrices with"
            notes.append(f"--fp8 leaves out {which} a side under {least}: it would slow them down.")
    if plan.config.parallel.compile and "activate" in kernels.names and "torch.compile" not in kernels.names.values():
        notes.append("--compile has nothing left to fuse beside the Triton kernels.")
    return notes
