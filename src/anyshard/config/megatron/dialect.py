"""Telling which of Megatron's forks a line was written for, and what that fork assumes."""

from collections.abc import Collection, Mapping
from typing import Any

from anyshard.config.fields import dashed

SIGNS = {
    "epfllm": (
        *("model_name", "use_bias", "use_rms_norm", "no_tie_embed_logits", "num_attention_heads_kv", "load_iters"),
        *("sliding_window_size", "skip_iters", "metrics", "wandb_logger", "variable_seq_lengths"),
    ),
    "bigscience": (
        *("deepspeed", "deepspeed_config", "zero_stage", "deepspeed_activation_checkpointing", "pp_partition_method"),
        *("partition_activations", "cpu_optimizer", "sync_tp_duplicated_parameters", "pad_vocab_size_to"),
        *("abort_on_unmet_fused_kernel_constraints", "skip_train_iteration_range", "lr_decay_tokens", "train_tokens"),
    ),
    "varuna": (
        *("varuna", "nstages", "chunk_size", "stage_to_rank_map", "batch_size", "warmup", "model_parallel_size"),
        *("bias_gelu_fusion", "resume_step", "profiling", "no_morphing", "gpus_per_node"),
    ),
}
"""Flags that only one fork has."""

_EPFLLM_AS_TYPED = (
    *("--parallel_attn", "--parallel_layernorm", "--use_post_ln", "--lima_dropout", "--rope_theta"),
    *("--no_new_tokens", "--vocab_extra_ids_list", "--scalar_loss_mask", "--data_type", "--glu_activation"),
)
"""anyshard's own flags too, so they point to epfLLM only in its spelling, with underscores."""

_LLAMA = {
    "normalization": ("RMSNorm", "--use_rms_norm"),
    "glu_activation": ("swiglu", "--glu_activation swiglu"),
    "untie_embeddings_and_output_weights": (True, "--no_tie_embed_logits"),
    "position_embedding_type": ("rotary", "--position_embedding_type rotary"),
}
_FALCON = {"parallel_attn": (True, "--parallel_attn"), "position_embedding_type": _LLAMA["position_embedding_type"]}
_MISTRAL_WINDOW = (4096, 0)


def dialect_signs(flags: Mapping[str, Any], spellings: Collection[str]) -> dict[str, str]:
    """Return the forks that the flags point to, each with a flag that does."""
    # Only the fork's own stages point to it.
    flags = {name: value for name, value in flags.items() if not (name == "zero_stage" and value in (2, 3))}
    signs = {}
    for dialect, names in SIGNS.items():
        if found := [name for name in names if flags.get(name) not in (None, False, ())]:
            signs[dialect] = dashed(found[0])
    if signs or flags.get("use_rope_scaling"):
        return signs
    if typed := [spelling for spelling in (*_EPFLLM_AS_TYPED, "--rope_scaling_factor") if spelling in spellings]:
        return {"epfllm": typed[0]}
    return {"bigscience": "--embed-layernorm"} if flags.get("embed_layernorm") else {}


def run_defaults(dialect: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the training settings that a fork assumes where NVIDIA's assumes others."""
    defaults: dict[str, Any] = {} if dialect == "nvidia" else {"eval_interval": 1000}
    if dialect == "bigscience" and flags.get("finetune"):
        defaults["finetune_keeps"] = "data-and-optimizer" if flags.get("deepspeed") else "data"
        if flags.get("train_iters") and "lr_decay_samples" not in flags:
            # The samples consumed before would otherwise count towards the run's length.
            defaults["lr_decay_iters"] = flags["train_iters"]
    if dialect == "varuna":
        defaults["initial_loss_scale"] = 2.0**17
        if flags.keys().isdisjoint(("lr_warmup_iters", "lr_warmup_samples")):
            defaults["lr_warmup_fraction"] = 0.01
    return defaults


def model_defaults(dialect: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a fork assumes of a model that the flags describe."""
    defaults: dict[str, Any] = {}
    if dialect == "epfllm":
        defaults["disable_bias_linear"] = not flags.get("use_bias")
        defaults["rotary_interleaved"] = flags.get("position_embedding_type") in ("rope", "rotary")
    if dialect == "varuna":
        defaults["no_bias_gelu_fusion"] = not flags.get("bias_gelu_fusion")
    if flags.get("model_name") == "mistral":
        defaults["window_size"] = _MISTRAL_WINDOW
    return defaults


def missing_for_model_name(flags: Mapping[str, Any]) -> list[str]:
    """Return the flags that epfLLM's --model_name calls for and the line lacks."""
    needs = {"gpt": {}, "falcon": _FALCON}.get(flags.get("model_name", "gpt"), _LLAMA)
    stated = dict(flags)
    if flags.get("swiglu"):
        stated["glu_activation"] = "swiglu"
    if flags.get("position_embedding_type") == "rope":
        stated["position_embedding_type"] = "rotary"
    missing = [spelling for name, (value, spelling) in needs.items() if stated.get(name) != value]
    if flags.get("model_name") == "mistral" and flags.get("window_size") not in (None, _MISTRAL_WINDOW):
        missing.append("--sliding_window_size 4096")
    return missing
