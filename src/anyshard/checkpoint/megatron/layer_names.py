"""What Megatron-Core calls the parameters of one layer. Each table is in registration order, and `{}` is their kind."""

import re

from anyshard.config.architecture import Architecture

Table = dict[str, str]
"""Keys by module, or by role where the key does not end in the kind."""

EXPERT_MODULES = ("expert_fc1", "expert_fc2")
"""Of one expert."""
GROUPED_MODULES = ("grouped_fc1", "grouped_fc2")
"""Of all the experts of a rank, in the legacy grouped layout."""
LATENT_DOWN = "linear_kv_down_proj.weight"
DEPTH_BLOCK = "transformer_layer."
BEFORE_DEPTH = {"embedding_norm": "enorm.{}", "hidden_norm": "hnorm.{}", "merge": "eh_proj.{}"}
AFTER_DEPTH = {"final_norm": "final_layernorm.{}"}
EXPERT_KEY = re.compile(
    r"mlp\.experts\.(?:"
    r"(?:experts\.(?:(?P<number>\d{1,6})\.)?|local_experts\.(?P<local>\d{1,6})\.)?"
    r"linear_fc(?P<matrix>[12])\.(?P<kind>weight|bias)(?P<suffix>\d{1,6})?"
    r"|weight(?P<grouped>[12]))"
)

_NORMS = {"attention_norm": "input_layernorm.{}", "mlp_norm": "pre_mlp_layernorm.{}"}
_FUSED_NORMS = {"attention_norm": "self_attention.linear_qkv.layer_norm_{}", "mlp_norm": "mlp.linear_fc1.layer_norm_{}"}
_OUTPUT = {
    "sinks.weight": "self_attention.core_attention.softmax_offset",
    "attention_output": "self_attention.linear_proj.{}",
}
_ATTENTION = {
    "qkv": "self_attention.linear_qkv.{}",
    "query_norm": "self_attention.q_layernorm.{}",
    "key_norm": "self_attention.k_layernorm.{}",
}
_MLP = {"fc1": "mlp.linear_fc1.{}", "down": "mlp.linear_fc2.{}"}
_EXPERTS = {
    "router": "mlp.router.{}",
    "router.expert_bias": "mlp.router.expert_bias",
    "expert_fc1": "mlp.experts.experts.linear_fc1.{}",
    "expert_fc2": "mlp.experts.experts.linear_fc2.{}",
    "shared_gate.weight": "mlp.shared_experts.gate_weight",
    "shared_fc1": "mlp.shared_experts.linear_fc1.{}",
    "shared_fc2": "mlp.shared_experts.linear_fc2.{}",
}


def layer_table(a: Architecture, has_experts: bool, engine: bool, dist: bool = False) -> Table:
    """`engine` is Transformer Engine's spec. In `torch_dist`, the local one renames the norms of ordinary attention."""
    norms = _FUSED_NORMS if dist and not (engine or a.latent) else dict(_NORMS)
    if engine and not has_experts:
        norms["mlp_norm"] = _FUSED_NORMS["mlp_norm"]
    if a.latent:
        mixer = {"attention_norm": norms["attention_norm"]} | _OUTPUT | _latent(bool(a.latent.query_rank), engine)
    elif engine:
        mixer = _OUTPUT | {"attention_norm": _FUSED_NORMS["attention_norm"]} | _ATTENTION
    else:
        mixer = {"attention_norm": norms["attention_norm"]} | _OUTPUT | _ATTENTION
    return mixer | {"mlp_norm": norms["mlp_norm"]} | (_EXPERTS if has_experts else _MLP)


def _latent(has_query_rank: bool, engine: bool) -> Table:
    table, norms = {}, {}
    for ours, theirs in (("query", "q"), ("key_value", "kv")):
        up = f"self_attention.linear_{theirs}_up_proj."
        table[f"{ours}_down"] = f"self_attention.linear_{theirs}_down_proj.{{}}"
        if engine:
            table[f"{ours}_latent_norm"] = up + "layer_norm_{}"
        else:
            norms[f"{ours}_latent_norm"] = f"self_attention.{theirs}_layernorm.{{}}"
        table[ours] = up + "{}"
    if not has_query_rank:
        table["query"] = "self_attention.linear_q_proj.{}"
    return table | norms
