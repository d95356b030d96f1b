"""Giving a planned run its kernels."""

import dataclasses

import torch

from anyshard.comm.group import Group
from anyshard.kernels.choice import EMULATED, choose_kernels
from anyshard.kernels.demands import Demands
from anyshard.training.plan import RunPlan


def demands_of(plan: RunPlan) -> Demands:
    config, objective = plan.config, plan.data.objective
    return Demands(
        plan.architecture,
        plan.dtype if plan.architecture else torch.float32,
        plan.progress.seq_length or 1,
        prefixes=config.data.prefixlm or objective == "prefix-lm",
        trees=objective == "rl",
        adamw=plan.trains and config.optimizer.name == "adam",
        precision=config.precision,
    )


def with_kernels(plan: RunPlan, device: torch.device, ranks: Group | None = None) -> RunPlan:
    """All of `ranks` call this together. Without them, the kernels are named but not tried."""
    plan = dataclasses.replace(plan, kernels=choose_kernels(demands_of(plan), device, plan.config.parallel, ranks))
    return dataclasses.replace(plan, notes=tuple(dict.fromkeys([*plan.notes, *_notes(plan)])))


def _notes(plan: RunPlan) -> list[str]:
    notes, kernels, a = [], plan.kernels, plan.architecture
    if kernels.names.get("fp8") == EMULATED:
        notes.append("FP8 is emulated here: the blocks' linear layers round as FP8 does, and run slower, not faster.")
    elif kernels.fp8 and min(a.hidden_size, a.ffn_hidden_size, a.num_heads * a.head_dim) < kernels.fp8.narrowest:
        which = "all of this model's matrices, which have" if a.hidden_size < kernels.fp8.narrowest else "matrices with"
        notes.append(f"--fp8 leaves out {which} a side under {kernels.fp8.narrowest}: it would slow them down.")
    if a and plan.config.parallel.compile and "torch.compile" not in kernels.names.values():
        notes.append("--compile has nothing left to fuse beside the Triton kernels.")
    return notes
