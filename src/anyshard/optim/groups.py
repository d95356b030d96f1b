"""How the optimizer treats each logical tensor: by which rule, and with which multiples of the schedule's rates."""

from collections.abc import Iterable

from anyshard.config.optimizer import MUON_STATE, STATE_KINDS, OptimizerConfig
from anyshard.config.param_groups import ParamGroup
from anyshard.layout.specs import TensorSpec
from anyshard.optim.matrices import is_block_matrix
from anyshard.state.optimizer_state import Treatment

# Megatron calls the latent norms q_layernorm and kv_layernorm, and its switch finds only the first by that name.
_QK_NORMS = (".query_norm.", ".key_norm.", ".query_latent_norm.")
_UNGROUPED = ParamGroup("", ())


def group_of(config: OptimizerConfig, spec: TensorSpec) -> ParamGroup | None:
    """The first group that matches a tensor takes it."""
    return next((group for group in config.groups if group.matches(spec.name, spec.role)), None)


def is_qk_norm(spec: TensorSpec) -> bool:
    return any(norm in spec.name for norm in _QK_NORMS)


def treatment_of(config: OptimizerConfig, spec: TensorSpec) -> Treatment:
    group = group_of(config, spec) or _UNGROUPED
    wd_mult = group.wd_mult
    if wd_mult is None and config.apply_wd_to_qk_layernorm and is_qk_norm(spec):
        wd_mult = 1.0
    if config.rule and not group.adam and (config.rule.matrix is None or is_block_matrix(spec)):
        return Treatment(tuple(config.rule.state), True, group.lr_mult, wd_mult, group.weight_decay)
    if config.name == "muon" and is_block_matrix(spec) and not group.adam:
        return Treatment(MUON_STATE, True, group.lr_mult * config.muon_lr_mult, wd_mult, group.weight_decay)
    kinds = STATE_KINDS["adam" if config.name == "muon" else config.name]
    return Treatment(kinds, False, group.lr_mult, wd_mult, group.weight_decay)


def muon_tensors(config: OptimizerConfig, specs: Iterable[TensorSpec]) -> list[TensorSpec]:
    return [spec for spec in specs if spec.trainable and treatment_of(config, spec).muon]


def state_elements(config: OptimizerConfig, specs: Iterable[TensorSpec]) -> int:
    """Return the size of the optimizer's state and the moving average, without master weights."""
    trained = (spec for spec in specs if spec.trainable)
    return sum(spec.numel * (len(treatment_of(config, spec).kinds) + bool(config.ema_decay)) for spec in trained)
