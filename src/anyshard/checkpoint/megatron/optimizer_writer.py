"""The optimizer's and the scheduler's entries of an export."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from anyshard.checkpoint.megatron.archive_writer import PendingTensor
from anyshard.checkpoint.megatron.export import Export
from anyshard.checkpoint.megatron.model import MASTER, STORED_STATE_NAMES
from anyshard.checkpoint.megatron.optimizer import VOCABULARY_MATRICES, RankParameter
from anyshard.config.progress import Progress, Schedule
from anyshard.optim.schedule import rates_at

ParamGroup = tuple[dict[str, Any], list[RankParameter]]


def _run(export: Export) -> tuple[Progress, Schedule]:
    progress = export.progress or Progress()
    return progress, progress.schedule or Schedule(lr=0.0, style="constant")


def parameter_groups(export: Export, held: Sequence[RankParameter]) -> list[ParamGroup]:
    """Return each group's settings and members: the matrices, the vectors, then those with a decoupled rate."""
    decoupled = _run(export)[1].decoupled_lr is not None
    vectors = [member for member in held if not member.decays(export.args)]
    apart = [member for member in held if decoupled and member.parameter.role in VOCABULARY_MATRICES]
    matrices = [member for member in held if member.decays(export.args) and member not in apart]
    half = len(matrices) // 2
    parts = [matrices[:half], matrices[half:]] if export.dialect == "bigscience" else [matrices]
    groups = [(_settings(export, decays=True), members) for members in parts]
    groups.append((_settings(export, decays=False), vectors))
    return [*groups, (_settings(export, decays=True, decoupled=True), apart)] if apart else groups


def chained_groups(export: Export) -> list[tuple[list[dict[str, Any]], tuple[str, ...]]]:
    """Return the groups' settings and the kinds of state of each optimizer in Megatron-Core's chain.

    Muon comes before Adam, and under expert parallelism each has a second one for the routed experts.
    """
    held = [member for rank in range(export.pp) for chunk in export.parameters(0, rank) for member in chunk]
    chain = []
    for is_muon, of_experts in product((True, False), (False, True)):
        members = [
            member
            for member in held
            if (export.with_muon and member.takes_muon, export.sharding.ep > 1 and member.is_expert)
            == (is_muon, of_experts)
        ]
        groups = [settings for settings, own in parameter_groups(export, members) if own]
        groups = [
            (_for_muon(export, group) if is_muon else group) | {"is_expert_parallel": of_experts} for group in groups
        ]
        if members:
            chain.append((groups, export.states_of(members[0])))
    return chain


def _for_muon(export: Export, settings: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if name not in ("betas", "eps", "bias_correction", "step")}
    return kept | {"momentum_beta": export.args.get("muon_momentum", 0.9)}


def _settings(export: Export, decays: bool, decoupled: bool = False) -> dict[str, Any]:
    (progress, schedule), args = _run(export), export.args
    rates = rates_at(schedule, progress.schedule_clock)
    settings: dict[str, Any] = {
        "wd_mult": float(decays),
        "lr_mult": 1.0,
        "lr": rates.decoupled_lr if decoupled else rates.lr,
        "weight_decay": rates.weight_decay * decays,
        "step": progress.optimizer_steps,
    }
    if progress.optimizer == "sgd":
        settings |= {"momentum": args.get("sgd_momentum", 0.9), "dampening": 0, "nesterov": False}
    else:
        betas = args.get("adam_beta1", 0.9), args.get("adam_beta2", 0.999)
        settings |= {"betas": betas, "eps": args.get("adam_eps", 1e-8), "bias_correction": True}
    if export.core or decoupled:
        floor = schedule.decoupled_min_lr if decoupled else None
        settings |= {
            "is_expert_parallel": False,
            "is_decoupled_lr": decoupled,
            "default_config": not decoupled,
            "max_lr": schedule.decoupled_lr if decoupled else schedule.lr,
            "min_lr": schedule.min_lr if floor is None else floor,
        }
    return settings


def step_tensor(export: Export) -> PendingTensor:
    """PyTorch's AdamW counts in a tensor for each parameter, and the fused optimizers in each group."""
    return PendingTensor.of(torch.tensor(float(_run(export)[0].optimizer_steps)))


def loss_scale_entry(export: Export) -> dict[str, Any]:
    state = _run(export)[0].loss_scale
    if state is None or export.dtype != torch.float16:
        return {}
    scale = PendingTensor.of(torch.tensor([state.scale], dtype=torch.float32))
    return {
        "grad_scaler": {"scale": scale, "growth_tracker": state.good_steps, "hysteresis_tracker": state.hysteresis_left}
    }


def ordinary_optimizer(export: Export, held: Sequence[RankParameter]) -> dict[str, Any]:
    """Return the `optimizer` entry of a rank's file, given its parameters in registration order."""
    groups, state, listed = parameter_groups(export, held), dict[int, Any](), []
    for settings, members in groups:
        listed.append(settings | {"params": list(range(len(state), len(state) + len(members)))})
        for member in members:
            entry = {STORED_STATE_NAMES.get(kind, kind): export.tensor(member.shard, kind) for kind in export.states}
            state[len(state)] = {"step": step_tensor(export)} | entry if export.core and "exp_avg" in entry else entry
    inner = {"state": state, "param_groups": listed}
    if not export.has_masters:
        return inner
    masters = [[export.tensor(member.shard, MASTER) for member in members] for _, members in groups]
    return {"optimizer": inner, "fp32_from_fp16_params": masters} | loss_scale_entry(export)


def scheduler_entry(export: Export) -> dict[str, Any]:
    progress, schedule = _run(export)
    if not export.states or progress.schedule is None:
        return {}
    warmup, decay, total = map(_whole, (schedule.warmup_samples, schedule.decay_samples, schedule.total_samples))
    common = {"max_lr": schedule.lr, "min_lr": schedule.min_lr, "num_steps": progress.schedule_clock}
    if export.dialect == "bigscience":
        length = progress.seq_length or 0
        tokens = {"warmup_tokens": min(warmup, progress.schedule_clock) * length}
        tokens["num_tokens"] = progress.schedule_clock * length
        curve = {"warmup_steps": warmup, "decay_style": schedule.style, "decay_steps": decay}
        return {"lr_scheduler": common | tokens | curve}
    curve = {"lr_warmup_steps": warmup, "lr_decay_style": schedule.style, "lr_decay_steps": decay}
    weight_decay = {
        "start_wd": schedule.start_weight_decay,
        "end_wd": schedule.end_weight_decay,
        "wd_incr_style": schedule.weight_decay_style,
        "wd_incr_steps": total,
    }
    return {"opt_param_scheduler": common | curve | weight_decay}


def _whole(samples: float) -> float:
    return int(samples) if samples % 1 == 0 else samples
