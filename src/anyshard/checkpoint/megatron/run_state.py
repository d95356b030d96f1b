"""What a Megatron checkpoint says about its run: the settings, the schedule and how far it has come."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from anyshard.checkpoint.megatron.archive import StoredTensor
from anyshard.checkpoint.megatron.arguments import Args, first
from anyshard.checkpoint.megatron.unpickle import attributes
from anyshard.config.progress import LossScaleState, Progress, Schedule

SETTINGS = (
    *("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size", "vocab_extra_ids"),
    *("make_vocab_size_divisible_by", "init_method_std", "fp16", "bf16"),
    *("data_path", "split", "seq_length", "seed", "dataloader_type"),
    *("eod_mask_loss", "reset_position_ids", "reset_attention_mask"),
    *("train_iters", "train_samples", "global_batch_size", "micro_batch_size", "rampup_batch_size"),
    *("step_batch_size_schedule", "null_tokenizer_eod_id", "null_tokenizer_pad_id"),
    *("optimizer", "adam_beta1", "adam_beta2", "adam_eps", "sgd_momentum", "clip_grad"),
    *("muon_momentum", "muon_use_nesterov", "muon_scale_mode", "muon_extra_scale_factor", "muon_num_ns_steps"),
    *("muon_coefficient_type", "muon_fp32_matmul_prec", "apply_wd_to_qk_layernorm"),
    *("lr", "min_lr", "lr_decay_style", "weight_decay"),
    *("loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis"),
    *("use_distributed_optimizer", "dist_ckpt_optim_fully_reshardable", "transformer_impl"),
)
"""The arguments that have the same name and meaning in anyshard."""
BALANCES_MICRO_BATCHES = "balances_micro_batches"
"""A setting of a run that only Megatron has trained. Its aux_loss follows the line's --micro-batch-size, as there."""
RECORDED_PROGRESS = ("data_order", "data_position", "dropout_seed", "best_valid_loss", "best_iteration", "extra")
"""The fields of Progress that only an export's own record can hold."""


def read_settings(args: Args, dialect: str, record: Mapping[str, Any]) -> dict[str, Any]:
    if "settings" in record:
        return {"dialect": dialect} | dict(record["settings"])
    settings = {name: args[name] for name in SETTINGS if name in args} | {"dialect": dialect}
    if "muon" in str(args.get("optimizer")):
        settings |= {"muon_use_nesterov": bool(first(args, "muon_use_nesterov", "muon_nesterov"))}
        settings |= {"muon_no_split_qkv": not args.get("muon_split_qkv", True)}
    else:
        settings = {name: value for name, value in settings.items() if not name.startswith("muon_")}
    if args.get("no_weight_decay_cond_type") == "apply_wd_to_qk_layernorm":
        settings["apply_wd_to_qk_layernorm"] = True
    if isinstance(args.get("num_experts"), int):
        settings |= {BALANCES_MICRO_BATCHES: True, "moe_layer_freq": str(args.get("moe_layer_freq", 1))}
        settings["moe_grouped_gemm"] = bool(args.get("moe_grouped_gemm"))
    if "train_samples" in settings:
        settings.pop("train_iters", None)  # Megatron derives it.
    if args.get("tokenizer_type") == "PretrainedFromHF" and "tokenizer_name_or_path" in args:
        settings |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": args["tokenizer_name_or_path"]}
    return settings


def read_progress(saved: Mapping[str, Any], args: Args, record: Mapping[str, Any]) -> Progress:
    """Describe the run from a file's top-level dict, all but the optimizer's kind and steps."""
    iteration = int(first(saved, "iteration", "total_iters", default=0))
    batch = args.get("global_batch_size")
    if batch is None and "batch_size" in args:
        batch = int(args["batch_size"]) * data_parallel_size(args)
    batch = None if batch is None else int(batch)
    progress = Progress(
        iteration=iteration,
        consumed_samples=int(args.get("consumed_train_samples", iteration * (batch or 0))),
        consumed_valid_samples=int(args.get("consumed_valid_samples", 0)),
        loss_scale=_loss_scale(next(iter(chain_of(saved.get("optimizer"))), None)),
        seed=int(args["seed"]) if "seed" in args else None,
        global_batch_size=batch,
        seq_length=int(args["seq_length"]) if "seq_length" in args else None,
        data_order="megatron",
    )
    if scheduler := first(saved, "opt_param_scheduler", "lr_scheduler"):
        schedule, clock = _schedule(scheduler, args, batch or 1)
        progress = dataclasses.replace(progress, schedule=schedule, schedule_clock=clock)
    recorded = record.get("progress", {})
    return dataclasses.replace(progress, **{name: recorded[name] for name in RECORDED_PROGRESS if name in recorded})


def data_parallel_size(args: Args) -> int:
    model_ranks = int(first(args, "tensor_model_parallel_size", "model_parallel_size", default=1))
    model_ranks *= int(args.get("pipeline_model_parallel_size", 1))
    return max(1, int(args.get("data_parallel_size", int(args.get("world_size", 1)) // model_ranks)))


def chain_of(optimizer: Any) -> list[Any]:
    """Return the states of the optimizers that share a rank's parameters, such as one more for the experts."""
    if isinstance(optimizer, dict) and optimizer and all(type(key) is int for key in optimizer):
        optimizer = [optimizer[key] for key in sorted(optimizer)]
    return [link for link in (optimizer if isinstance(optimizer, list) else [optimizer]) if link is not None]


def number(value: Any) -> float:
    """Return a scalar that may be stored as a tensor."""
    if isinstance(value, StoredTensor) and value.span == 1:
        return float(value.load().flatten()[0])
    return float(value)


def _schedule(saved: Mapping[str, Any], args: Args, batch: int) -> tuple[Schedule, int]:
    # Until the end of 2020 the scheduler counted iterations, along the curve that Varuna kept.
    in_iterations = "num_iters" in saved
    unit = batch if in_iterations else 1
    decay = float(first(saved, "lr_decay_steps", "decay_steps", "end_iter")) * unit
    if args.get("lr_decay_tokens"):
        decay = float(args["lr_decay_tokens"]) / int(args["seq_length"])
    warmup = float(first(saved, "lr_warmup_steps", "warmup_steps", "warmup_iter")) * unit
    if args.get("lr_warmup_tokens"):
        warmup = float(args["lr_warmup_tokens"]) / int(args["seq_length"])
    wsd = args.get("lr_wsd_decay_samples") or int(args.get("lr_wsd_decay_iters", 0)) * batch
    weight_decay = args.get("weight_decay", 0.01)
    total = args.get("train_samples") or int(args.get("train_iters", 0)) * batch or decay
    schedule = Schedule(
        lr=float(first(saved, "max_lr", "start_lr")),
        min_lr=float(saved.get("min_lr", 0)),
        style=_word(first(saved, "lr_decay_style", "decay_style")),
        warmup_samples=warmup,
        decay_samples=decay,
        warmup_init=float(args.get("lr_warmup_init", 0)),
        wsd_decay_samples=float(wsd) if wsd else None,
        wsd_style=_word(args.get("lr_wsd_decay_style", "exponential")),
        decoupled_lr=float(args["decoupled_lr"]) if "decoupled_lr" in args else None,
        decoupled_min_lr=float(args["decoupled_min_lr"]) if "decoupled_min_lr" in args else None,
        start_weight_decay=float(saved.get("start_wd", weight_decay)),
        end_weight_decay=float(saved.get("end_wd", weight_decay)),
        weight_decay_style=_word(saved.get("wd_incr_style", "constant")),
        total_samples=float(saved.get("wd_incr_steps", total)),
        varuna_batch_size=batch if in_iterations else None,
    )
    return schedule, int(first(saved, "num_steps", "num_iters")) * unit


def _word(value: Any) -> Any:
    if not isinstance(value, str):
        raise TypeError("a style of its schedule is no word")
    return value


def _loss_scale(optimizer: Any) -> LossScaleState | None:
    if not isinstance(optimizer, dict):
        return None
    if scaler := optimizer.get("grad_scaler"):
        return LossScaleState(
            number(scaler["scale"]), int(scaler["growth_tracker"]), max(0, int(scaler["hysteresis_tracker"]))
        )
    old = attributes(optimizer.get("loss_scaler"))
    if "cur_iter" not in old:
        return None
    good_steps = (int(old["cur_iter"]) - int(old["last_overflow_iter"]) - 1) % int(old["scale_window"])
    return LossScaleState(number(old["cur_scale"]), good_steps, int(old.get("cur_hysteresis", 1)))
