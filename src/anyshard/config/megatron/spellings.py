"""Flags that are honoured under another name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from anyshard.config.fields import Setting
from anyshard.errors import InputError

MAX_SKIPPED_ITERATIONS = 1_000_000


@dataclass(frozen=True)
class Spelling:
    kind: Any
    meaning: str
    becomes: Callable[[Any], dict[str, Any]] | None = None
    """From the flag's value to anyshard's settings; None if that takes the rest of the line too."""
    low: int | None = None

    def setting(self, name: str) -> Setting:
        return Setting(name, self.kind, False, None, self.meaning, (), self.low, None)


def _same_as(name: str, kind: Any = int, low: int | None = None) -> Spelling:
    return Spelling(kind, "--" + name.replace("_", "-"), lambda value: {name: value}, low)


def _switch(**settings: Any) -> Spelling:
    words = (f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in settings.items())
    return Spelling(bool, " ".join(words), lambda on: dict(settings))


def _skipped_ranges(ranges: tuple[str, ...]) -> dict[str, Any]:
    steps: list[int] = []
    for text in ranges:
        first, _, last = text.partition("-")
        last = last or first
        whole = all(end.isdecimal() and len(end) < 19 for end in (first, last))
        if not whole or not 0 <= int(last) - int(first) < MAX_SKIPPED_ITERATIONS:
            raise InputError(
                f"--skip-train-iteration-range has {text!r:.80}; "
                f"give FIRST-LAST, in rising order and at most {MAX_SKIPPED_ITERATIONS} steps apart."
            )
        steps += range(int(first), int(last) + 1)
    return {"iterations_to_skip": steps}


def _stage_map(text: str) -> dict[str, Any]:
    stages = [stage.split(",") for stage in text.split(";") if stage]
    if len({len(ranks) for ranks in stages}) != 1:
        raise InputError(f"--stage_to_rank_map is {text!r:.80}; give every stage as many ranks, as in '0,2;1,3;'.")
    return {"pipeline_model_parallel_size": len(stages)}


def _muon_tp_mode(mode: str) -> dict[str, Any]:
    if mode == "blockwise":
        raise InputError(
            "--muon-tp-mode blockwise is unsupported: it takes each rank's shard for a matrix, so the result would "
            "depend on --tp. Drop it; matrices are always taken whole, which is the same at --tp 1."
        )
    return {}


_RECOMPUTE_ALL = {"recompute_granularity": "full"}
SHARDING_STRATEGIES: dict[str, dict[str, Any]] = {
    "no_shard": {},
    "optim": {"use_distributed_optimizer": True},
    "optim_grads": {"zero_stage": 2},
    "optim_grads_params": {"zero_stage": 3},
}
SPELLINGS = {
    # NVIDIA, mostly its older versions
    "use_rotary_position_embeddings": _switch(position_embedding_type="rope"),
    "no_position_embedding": Spelling(bool, "--position-embedding-type none, unless the line gives another"),
    "encoder_num_layers": _same_as("num_layers", low=1),
    "encoder_seq_length": _same_as("seq_length", low=1),
    "no_overlap_p2p_communication": _switch(overlap_p2p_communication="false"),
    "fp8_e4m3": _switch(fp8_format="e4m3"),
    "fp8_hybrid": _switch(fp8_format="hybrid"),
    "checkpoint_activations": _switch(**_RECOMPUTE_ALL),
    "checkpoint_num_layers": _same_as("recompute_num_layers", low=1),
    "activations_checkpoint_num_layers": _same_as("recompute_num_layers", low=1),
    "activations_checkpoint_method": Spelling(
        Literal["uniform", "block"],
        "--recompute-granularity full --recompute-method",
        lambda method: {**_RECOMPUTE_ALL, "recompute_method": method},
    ),
    "dataloader_inter_document_masking": _switch(reset_attention_mask=True, reset_position_ids=True),
    "fine_grained_activation_offloading": _switch(activation_cpu_offload=True),
    "cpu_offloading_num_layers": Spelling(
        int, "--activation-cpu-offload, if above 0", lambda count: {"activation_cpu_offload": True} if count else {}
    ),
    "yarn_correction_range_round_to_int": Spelling(bool, "What YaRN does here anyway"),
    "muon_tp_mode": Spelling(
        Literal["blockwise", "duplicated", "distributed"],
        "duplicated and distributed take whole matrices, as happens here anyway; blockwise is refused",
        _muon_tp_mode,
    ),
    "muon_scalar_optimizer": Spelling(Literal["adam"], "What Muon leaves goes to AdamW anyway"),
    "no_weight_decay_cond_type": Spelling(
        Literal["apply_wd_to_qk_layernorm"], "--apply-wd-to-qk-layernorm", lambda _: {"apply_wd_to_qk_layernorm": True}
    ),
    # epfLLM
    "model_name": Spelling(
        Literal["gpt", "llama", "llama2", "codellama", "falcon", "mistral"],
        "Checks the flags of a new model; mistral also sets a window of 4096",
    ),
    "use_bias": Spelling(bool, "Biases in linear layers, which epfllm leaves out by default"),
    "use_rms_norm": _switch(normalization="RMSNorm"),
    "no_tie_embed_logits": _switch(untie_embeddings_and_output_weights=True),
    "num_attention_heads_kv": Spelling(
        int,
        "--group-query-attention --num-query-groups",
        lambda heads: {"group_query_attention": True, "num_query_groups": heads},
        low=1,
    ),
    "sliding_window_size": Spelling(int, "--window-size W,0", lambda size: {"window_size": (size, 0)}, low=0),
    "skip_iters": _same_as("iterations_to_skip", tuple[int, ...], low=1),
    "load_iters": _same_as("ckpt_step", low=0),
    "eval_only": _switch(skip_train=True),
    "wandb_logger": Spelling(bool, "--wandb-project anyshard, unless the line gives another"),
    # BigScience
    "deepspeed_config": Spelling(str, "Its batch sizes, clipping, precision, ZeRO stage and offloading replace flags"),
    "cpu_optimizer": _switch(optimizer_cpu_offload=True),
    "checkpoint_in_cpu": _switch(activation_cpu_offload=True),
    "use_torch_fsdp2": _switch(fsdp=True),
    "torch_fsdp2_no_reshard_after_forward": _switch(keep_gathered=True),
    "use_megatron_fsdp": Spelling(bool, "--fsdp, or the stage of --data-parallel-sharding-strategy"),
    "use_custom_fsdp": Spelling(bool, "--use-megatron-fsdp"),
    "data_parallel_sharding_strategy": Spelling(
        Literal["no_shard", "optim", "optim_grads", "optim_grads_params"], "ZeRO stage 0 to 3, with --use-megatron-fsdp"
    ),
    "skip_train_iteration_range": Spelling(tuple[str, ...], "--iterations-to-skip, as FIRST-LAST", _skipped_ranges),
    "lr_decay_tokens": Spelling(int, "--lr-decay-samples, after dividing by --seq-length", low=1),
    # Varuna
    "model_parallel_size": _same_as("tensor_model_parallel_size", low=1),
    "nstages": _same_as("pipeline_model_parallel_size", low=1),
    "stage_to_rank_map": Spelling(str, "--pipeline-model-parallel-size, as the number of stages in it", _stage_map),
    "chunk_size": _same_as("micro_batch_size", low=1),
    "batch_size": Spelling(
        int,
        "--global-batch-size on a line for Varuna's launcher; one replica's share of it on a line for a Varuna "
        "worker; otherwise --micro-batch-size",
        low=1,
    ),
    "warmup": _same_as("lr_warmup_fraction", float, low=0),
    "bias_gelu_fusion": Spelling(bool, "The tanh form of GELU, where varuna's default is the exact one"),
    "resume_step": _same_as("ckpt_step", low=0),
    "varuna": Spelling(bool, "Marks the line as Varuna's; --pipeline-schedule varuna selects its schedule"),
}
