"""The flags of `anyshard checkpoint convert` and `average`."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from anyshard.config.fields import Section, dashed, flag
from anyshard.config.hosted import Implementation
from anyshard.config.run import CheckpointStep, ignored_arguments_flag, step_flag, use_ema_flag
from anyshard.errors import InputError

Format = Literal["anyshard", "hf", "peft", "megatron-legacy", "megatron-core", "megatron-dist", "epfllm"]
Dtype = Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"]
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CORE = ("megatron-core", "megatron-dist")
_MEGATRON = ("megatron-legacy", "epfllm", *_CORE)
_TARGETS_OF = {
    "max_shard_gb": ("hf",),
    "make_vocab_size_divisible_by": _MEGATRON,
    "tokenizer_type": _MEGATRON,
    "num_layers_per_virtual_pipeline_stage": _MEGATRON,
    "decoder_first_pipeline_num_layers": _CORE,
    "decoder_last_pipeline_num_layers": _CORE,
    "transformer_impl": _CORE,
    "use_distributed_optimizer": _CORE,
    "dist_ckpt_optim_fully_reshardable": ("megatron-dist",),
    "expert_tensor_parallel_size": ("megatron-dist",),
    "moe_grouped_gemm": ("megatron-dist",),
}


@dataclass(frozen=True)
class ConvertConfig(Section):
    """Conversion"""

    to: Format | None = flag(None, "The format to write.")
    tp: int = flag(
        1, "Tensor-parallel size.", aliases=("target_tensor_parallel_size", "tensor_model_parallel_size"), low=1
    )
    pp: int = flag(
        1, "Pipeline size.", aliases=("target_pipeline_parallel_size", "pipeline_model_parallel_size"), low=1
    )
    true_vocab_size: int | None = flag(None, "Drop the vocabulary's padding rows beyond this.", low=1)
    dtype: Dtype | None = flag(None, "Of the weights. Default: the source's.")
    ckpt_step: CheckpointStep | None = step_flag("Convert this iteration, not the newest.")
    ignore_checkpoint_args: tuple[str, ...] = ignored_arguments_flag()
    no_load_optim: bool = flag(False, "Leave out the optimizer's state and the schedule.", aliases=("no_save_optim",))
    weights_only: bool = flag(False, "Also leave out the iteration and data position: a Megatron `release`.")
    merge_lora: bool = flag(False, "Add LoRA adapters into the weights, as all formats but anyshard and peft need.")
    max_shard_gb: float | None = flag(None, "For hf: the size of a file. Default: 5.", low=1e-9)
    make_vocab_size_divisible_by: int | None = flag(None, "Pad to this times TP. Default: the source's, or 128.", low=1)
    tokenizer_type: str | None = flag(None, "The name to record, which Megatron compares with its own flag.")
    num_layers_per_virtual_pipeline_stage: int | None = flag(None, "Write interleaved stages of this size.", low=1)
    decoder_first_pipeline_num_layers: int | None = flag(None, "Layers of the first pipeline rank.", low=1)
    decoder_last_pipeline_num_layers: int | None = flag(None, "Layers of the last pipeline rank.", low=1)
    transformer_impl: Literal["local", "transformer_engine"] | None = flag(
        None, "The layer spec that will load the export. Default: the source's, or local."
    )
    use_distributed_optimizer: bool | None = flag(None, "Write that optimizer's flat buffers. Default: as the source.")
    dist_ckpt_optim_fully_reshardable: bool | None = flag(
        None, "Write the distributed optimizer's state so that Megatron loads it at any TP and PP."
    )
    _: KW_ONLY
    use_ema: bool = use_ema_flag()
    ep: int = flag(
        1, "Expert-parallel size.", aliases=("target_expert_parallel_size", "expert_model_parallel_size"), low=1
    )
    expert_tensor_parallel_size: int | None = flag(
        None, "Ranks that split each expert. Default: --tp, or 1 if experts have biases.", low=1
    )
    moe_grouped_gemm: bool | None = flag(
        None, "Order the distributed optimizer's buffers as grouped experts do. Default: as the source."
    )
    implementation: Implementation = field(default_factory=Implementation)

    def check(self) -> None:
        if self.merge_lora and self.to == "peft":
            raise InputError("--merge-lora leaves no adapters for --to peft; drop it, or use --to hf.")
        for name, targets in _TARGETS_OF.items():
            if getattr(self, name) is not None and self.to not in (None, *targets):
                raise InputError(f"{dashed(name)} has no meaning for --to {self.to}, only for {', '.join(targets)}.")

    @property
    def dtype_name(self) -> str | None:
        return self.dtype and _DTYPES.get(self.dtype, self.dtype)


@dataclass(frozen=True)
class AverageConfig(Section):
    """Averaging"""

    output: str | None = flag(None, "The new folder.", form="path")
    weights: tuple[float, ...] = flag((), "One for each checkpoint; only their ratios count. Default: equal.", low=0)
    to: Literal["anyshard", "hf"] = flag("anyshard", "The format to write.")
    dtype: Dtype | None = flag(
        None, "Of the weights. Default: the sources' widest; for hf, the first one's in training."
    )
    true_vocab_size: int | None = flag(None, "Drop the vocabulary's padding rows beyond this.", low=1)
    ignore_checkpoint_args: tuple[str, ...] = ignored_arguments_flag()
    use_ema: bool = use_ema_flag()
    implementation: Implementation = field(default_factory=Implementation, kw_only=True)

    def weights_for(self, checkpoints: int) -> tuple[float, ...]:
        """Return a weight for each, having checked the line."""
        if checkpoints < 2:
            raise InputError("average needs two checkpoints or more; name them before the flags.")
        if not self.output:
            raise InputError("average needs --output, the folder to write.")
        if self.weights and (len(self.weights) != checkpoints or not any(self.weights)):
            raise InputError(f"--weights must have one number for each of the {checkpoints} checkpoints, not all 0.")
        return self.weights or (1.0,) * checkpoints
