"""The flags of a mixture of experts, with Megatron's names and defaults, and what they make of an Architecture."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from anyshard.config.architecture import Architecture, pattern_of
from anyshard.config.fields import Section, dashed, flag, settings_of
from anyshard.config.layer_pattern import check_length, read_layer_pattern
from anyshard.config.layers import Experts
from anyshard.errors import InputError

DEFAULT_BIAS_RATE = 1e-3
LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss", "pooled_aux_loss")
_FIELDS = {
    "num_experts": "count",
    "moe_router_topk": "top_k",
    "moe_ffn_hidden_size": "width",
    "moe_router_score_function": "scores",
    "moe_router_topk_scaling_factor": "scale",
    "moe_router_num_groups": "groups",
    "moe_router_group_topk": "top_groups",
    "moe_router_enable_expert_bias": "bias",
    "moe_shared_expert_intermediate_size": "shared_width",
    "moe_shared_expert_gate": "shared_gate",
}
"""The field of `Experts` that each flag states."""


@dataclass(frozen=True)
class ExpertConfig(Section):
    """Mixture of experts"""

    num_experts: int | None = flag(None, "Experts in each layer that has some. 1 is a dense model.", low=1)
    moe_router_topk: int | None = flag(None, "Experts that each token passes. Default: 2.", low=1)
    moe_ffn_hidden_size: int | None = flag(None, "An expert's width. Default: --ffn-hidden-size.", low=1)
    moe_layer_freq: str | None = flag(
        None, "N: every Nth layer, from the first, has experts. Or a list such as '[0]*3+[1]*58'. Default: 1."
    )
    moe_router_score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] | None = flag(None, "Default: softmax.")
    moe_router_pre_softmax: bool = flag(False, "Take the softmax over all experts, not over the chosen ones.")
    moe_router_topk_scaling_factor: float | None = flag(None, "Multiplies the chosen experts' weights.", low=1e-9)
    moe_router_num_groups: int | None = flag(None, "The experts form this many equal groups ...", low=1)
    moe_router_group_topk: int | None = flag(None, "... and a token chooses within this many of them.", low=1)
    moe_shared_expert_intermediate_size: int | None = flag(None, "Width of an MLP that every token passes.", low=1)
    moe_shared_expert_gate: bool = flag(False, "Multiply that MLP's output by a learned sigmoid.")
    moe_router_enable_expert_bias: bool = flag(
        False, "Balance by a bias on each expert's score, which moves after every step. Not with softmax."
    )
    moe_router_bias_update_rate: float | None = flag(None, "How far it moves. Default: 0.001.", low=0)
    moe_router_load_balancing_type: tuple[str, ...] = flag(
        (), f"Any of {', '.join(LOSSES)}, or none. Default: the stored ones, or aux_loss."
    )
    moe_aux_loss_coeff: tuple[float, ...] = flag((), "The coefficient of each of those. Default: stored, or 0.", low=0)
    moe_aux_loss_samples: int | None = flag(
        None, "Consecutive samples over which aux_loss balances. Default: stored, or --micro-batch-size, or 1.", low=1
    )
    moe_z_loss_coeff: float | None = flag(None, "Keeps the router's logits small. Default: stored, or 0.", low=0)

    def check(self) -> None:
        kinds, coefficients = self.moe_router_load_balancing_type, self.moe_aux_loss_coeff
        if "sinkhorn" in kinds:
            raise InputError(
                "--moe-router-load-balancing-type sinkhorn is unsupported: it routes by the tokens that a rank happens "
                "to hold, so the layout would change the result. Use aux_loss, or --moe-router-enable-expert-bias."
            )
        if not set(kinds) <= {*LOSSES, "none"} or len(set(kinds)) < len(kinds):
            raise InputError(
                f"--moe-router-load-balancing-type is {' '.join(kinds):.100}; "
                f"name each of {', '.join(LOSSES)} at most once, or none."
            )
        if coefficients and len(coefficients) != max(len(kinds), 1):
            raise InputError(
                f"--moe-aux-loss-coeff has {len(coefficients)} values; "
                f"give one for each of the {max(len(kinds), 1)} in --moe-router-load-balancing-type."
            )
        if self.moe_router_num_groups and self.moe_router_num_groups > 1 and not self.moe_router_group_topk:
            raise InputError("--moe-router-num-groups needs --moe-router-group-topk; add that, or drop it.")
        if self.moe_router_group_topk and not self.moe_router_num_groups:
            raise InputError("--moe-router-group-topk needs --moe-router-num-groups; add that, or drop it.")
        if self.moe_layer_freq is not None:
            read_layer_pattern("--moe-layer-freq", self.moe_layer_freq)

    @property
    def is_mixture(self) -> bool:
        return (self.num_experts or 1) > 1

    def with_experts(self, dense: Architecture) -> Architecture:
        """Return a dense model with the experts that the flags ask for, if any. `with_balancing` comes later."""
        if not self.is_mixture:
            return dense
        values: dict[str, Any] = {"top_k": 2, "width": dense.ffn_hidden_size, "scores": "softmax"} | self._stated()
        is_softmax, top_k = values["scores"] == "softmax", values["top_k"]
        if is_softmax and top_k == 1 and not self.moe_router_pre_softmax:
            raise InputError(
                "with --moe-router-topk 1 the one weight would always be 1, and the router could not learn; "
                "add --moe-router-pre-softmax."
            )
        if is_softmax and self.moe_router_enable_expert_bias:
            raise InputError("--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid; add that.")
        normalized = not self.moe_router_pre_softmax if is_softmax else top_k > 1
        experts = Experts(**values, normalized=normalized, group_best=top_k // values.get("top_groups", 1))
        mixers = [dense.block_spec(layer).mixer.name for layer in range(dense.num_layers)]
        kinds = ["experts" if has else "mlp" for has in self._layers(dense.num_layers)]
        return dataclasses.replace(dense, experts=experts, block_pattern=pattern_of(mixers, kinds))

    def conflicts(self, stored: Architecture) -> list[str]:
        """Return what the flags say against a stored model's experts."""
        if stored.experts is None:
            fix = "add --moe-use-upcycling to make them from its MLPs"
            return [f"--num-experts asks for {self.num_experts}, but it has none ({fix})"] if self.is_mixture else []
        stated, found = self._stated(), []
        if stated.get("groups") == stated.get("top_groups"):
            stated |= {name: 1 for name in ("groups", "top_groups") if name in stated}
        for name, field in _FIELDS.items():
            if stated.get(field) not in (None, value := getattr(stored.experts, field)):
                found.append(f"{dashed(name)} asks for {stated[field]}, but it has {value}")
        if self.moe_router_pre_softmax and stored.experts.scores == "softmax" and stored.experts.normalized:
            found.append("--moe-router-pre-softmax asks for weights that do not sum to 1, but its own do")
        has = [layer in stored.expert_layers for layer in range(stored.num_layers)]
        if self.moe_layer_freq is not None and self._layers(stored.num_layers) != has:
            found.append(f"--moe-layer-freq asks for other layers than its {stored.expert_layers!r:.100}")
        return found

    def with_balancing(self, a: Architecture, micro_batch_size: int | None) -> Architecture:
        """Apply the balancing flags. What they leave open stays as it is stored."""
        if a.experts is None:
            return a
        before, changes = a.balancing, dict[str, Any]()
        kinds, coefficients = self.moe_router_load_balancing_type, self.moe_aux_loss_coeff
        if coefficients and not kinds:
            stored = tuple(name for name in LOSSES if getattr(before, name))
            kinds = stored if len(stored) == 1 else ("aux_loss",)
        if kinds:
            given = dict(zip(kinds, coefficients or [getattr(before, kind, 0.0) for kind in kinds]))
            changes = {name: given.get(name, 0.0) for name in LOSSES}
        if self.moe_z_loss_coeff is not None:
            changes["z_loss"] = self.moe_z_loss_coeff
        if self.moe_router_bias_update_rate is not None and a.experts.bias:
            changes["bias_rate"] = self.moe_router_bias_update_rate
        elif self.moe_router_enable_expert_bias and not before.bias_rate:
            changes["bias_rate"] = DEFAULT_BIAS_RATE
        after = dataclasses.replace(before, **changes)
        samples = before.samples if before.has_sets else micro_batch_size or 1
        after = dataclasses.replace(after, samples=self.moe_aux_loss_samples or samples if after.has_sets else 1)
        if a.lora and after.bias_rate:
            if "bias_rate" in changes and not before.bias_rate:
                raise InputError(
                    "LoRA freezes the expert bias, which adapters could not carry; add --moe-router-bias-update-rate 0."
                )
            after = dataclasses.replace(after, bias_rate=0.0)
        return dataclasses.replace(a, balancing=after)

    def without_effect(self, a: Architecture) -> list[str]:
        """Return a warning for each flag that is given and does nothing to this model."""
        given = [s.name for s in settings_of(self) if getattr(self, s.name) != s.default and s.name != "num_experts"]
        if a.experts is None:
            names = " ".join(map(dashed, ["num_experts", *given] if self.is_mixture else given))
            fix = "--moe-use-upcycling with --num-experts makes some from a dense checkpoint"
            return [f"the model has no experts, so {names} has no effect; {fix}."] if names else []
        idle_kinds = [k for k in self.moe_router_load_balancing_type if k != "none" and not getattr(a.balancing, k)]
        reasons = {
            "moe_router_pre_softmax": a.experts.scores != "softmax" and "the router has no softmax",
            "moe_router_bias_update_rate": not a.experts.bias and "the router has no expert bias",
            "moe_aux_loss_samples": not a.balancing.has_sets and "aux_loss is off",
            "moe_router_load_balancing_type": idle_kinds
            and f"--moe-aux-loss-coeff is 0 for {' and '.join(idle_kinds)}",
            "moe_aux_loss_coeff": self.moe_router_load_balancing_type == ("none",)
            and any(self.moe_aux_loss_coeff)
            and "the balancing type is none",
        }
        return [f"{dashed(name)} has no effect: {why}." for name, why in reasons.items() if why and name in given]

    def _stated(self) -> dict[str, Any]:
        values = {field: getattr(self, name) for name, field in _FIELDS.items()}
        return {field: value for field, value in values.items() if value is not None and value is not False}

    def _layers(self, count: int) -> list[bool]:
        pattern = read_layer_pattern("--moe-layer-freq", self.moe_layer_freq or "1")
        if isinstance(pattern, int):
            return [layer % pattern == 0 for layer in range(count)]
        check_length("--moe-layer-freq", pattern, count)
        if not any(pattern):
            raise InputError("--moe-layer-freq gives no layer experts; put a 1 in it, or drop --num-experts.")
        return [bool(entry) for entry in pattern]
