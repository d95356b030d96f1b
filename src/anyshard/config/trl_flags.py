"""The settings of transformers, TRL, PEFT and their relatives, and what to write here in their place."""

_BATCH = "--global-batch-size is the whole step's, over all devices and accumulation"
_TRAINING = {
    "output_dir": "use --save for checkpoints, and --export-hf for the finished model",
    "resume_from_checkpoint": "the same command resumes from --save; --load names another checkpoint",
    "ignore_data_skip": "a resume takes no time to find its place; --reset-progress starts the data again",
    "max_steps": "use --train-iters",
    "num_train_epochs num_epochs": "use --epochs",
    "learning_rate": "use --lr",
    "lr_scheduler_type lr_scheduler": "use --lr-decay-style",
    "lr_scheduler_kwargs": "use --min-lr, or --lr-wsd-decay-iters",
    "warmup_steps": "use --lr-warmup-iters, or for a share of the run --lr-warmup-fraction",
    "warmup_ratio": "use --lr-warmup-fraction",
    "max_grad_norm": "use --clip-grad",
    "adam_epsilon": "use --adam-eps",
    "optim optim_args": "use --optimizer",
    "optim_target_modules": "use --param-groups",
    "gradient_accumulation_steps": f"accumulation is automatic: {_BATCH}",
    "per_device_train_batch_size per_device_eval_batch_size": f"use --micro-batch-size; {_BATCH}",
    "auto_find_batch_size": "without --micro-batch-size, one that fits is chosen",
    "gradient_checkpointing activation_checkpointing": "use --recompute-granularity full",
    "gradient_checkpointing_kwargs activation_checkpointing_kwargs": "see --recompute-method",
    "activation_offloading": "use --activation-cpu-offload",
    "torch_compile torch_compile_backend torch_compile_mode": "use --compile",
    "use_liger_kernel liger_kernel_config attn_implementation": "the fastest kernels are the default; see --kernels",
    "torch_dtype dtype bf16_full_eval fp16_full_eval": "use --bf16 or --fp16",
    "full_determinism": "use --deterministic-mode",
    "data_seed": "--seed also decides the order of the data",
    "use_cpu": "use --device cpu",
    "fsdp_config accelerator_config": "use --fsdp, or --zero-stage",
    "parallelism_config": "use --tp, --pp, --cp and --ep",
    "ddp_bucket_cap_mb": "use --ddp-bucket-size, which counts elements",
    "ddp_backend": "--device decides it",
    "ddp_timeout": "use --distributed-timeout-minutes",
    "logging_steps logging_strategy": "use --log-interval",
    "disable_tqdm": "use --quiet",
    "report_to": "use --tensorboard-dir, --wandb-project or --metrics-file",
    "logging_dir": "use --tensorboard-dir",
    "project": "use --wandb-project",
    "run_name": "use --wandb-exp-name",
    "save_steps save_strategy": "use --save-interval",
    "save_total_limit": "use --keep-last",
    "save_only_model": "use --no-save-optim",
    "enable_jit_checkpoint": "with --save, a stop signal always saves first",
    "load_best_model_at_end metric_for_best_model greater_is_better": "use --keep-best, which goes by the loss",
    "eval_steps eval_strategy evaluation_strategy eval_delay": "use --eval-interval",
    "do_eval eval_on_start": "data that --split or --valid-data-path holds out is validated at the start and the end",
    "do_predict": "the data of --test-data-path is measured at the end",
    "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision": (
        "upload the folder of --export-hf with `hf upload`"
    ),
}
_MODEL_AND_DATA = {
    "model_name_or_path model base_model base_model_name_or_path": "use --hf-model",
    "model_revision revision": "write --hf-model NAME@REVISION",
    "router_aux_loss_coef": "use --moe-aux-loss-coeff",
    "dataset_name dataset train_file": "use --data-path",
    "dataset_config dataset_train_split": "write --data-path ORG/NAME:SUBSET:SPLIT",
    "validation_file eval_dataset dataset_test_split": "use --valid-data-path, which takes ORG/NAME:SUBSET:SPLIT too",
    "dataset_text_field": "use --text-key",
    "chat_template_path": "use --chat-template",
    "max_length max_seq_length block_size cutoff_len sequence_len": "use --seq-length",
    "truncation_mode max_prompt_length": "use --truncate; keep_start is --truncate end",
    "packing packing_strategy eval_packing": "examples are packed unless --no-packing is given",
    "assistant_only_loss completion_only_loss": "only answers are scored, unless --objective causal is given",
}
_ADAPTERS = {
    "lora_r r use_peft": "use --lora-rank",
    "lora_target_modules target_modules exclude_modules": "use --lora-targets",
    "lora_target_parameters target_parameters": "use --lora-targets, whose gate, up and down take in the experts",
    "modules_to_save": "use --lora-modules-to-save",
    "trainable_token_indices": "under LoRA, the rows of --add-tokens train by themselves",
    "layers_to_transform layers_pattern": "leave the other layers' adapters at zero with --freeze 'layers.0-15.*'",
    "use_rslora": "multiply --lora-alpha by the root of the rank",
    "load_in_4bit bnb_4bit_quant_type": "use --lora-base-bits 4, which is NF4",
    "load_in_8bit": "use --lora-base-bits 8",
    "bnb_4bit_compute_dtype": "a quantised base computes in the run's precision; see --bf16",
}
_PREFERENCES = {
    "beta": "use --dpo-beta, --kto-beta, --orpo-beta or --simpo-beta, or for rl --kl-coef",
    "loss_type": "use --objective, and for IPO --dpo-loss",
    "label_smoothing": "use --dpo-label-smoothing, which is conservative DPO's",
    "desirable_weight": "use --kto-desirable-weight",
    "undesirable_weight": "use --kto-undesirable-weight",
    "ref_model ref_model_name_or_path": "use --reference-model",
    "disable_dropout": "use --hidden-dropout 0 --attention-dropout 0",
    "num_generations": "use --samples-per-prompt",
    "max_completion_length": "use --max-new-tokens",
}
FROM_TRANSFORMERS = _TRAINING | _MODEL_AND_DATA | _ADAPTERS | _PREFERENCES
"""By their names there: what to write here."""

WITHOUT_EQUAL = {
    "average_tokens_across_devices": "the loss is always the mean over the tokens of the whole step",
    "padding_free pad_to_multiple_of pad_token train_sampling_strategy length_column_name group_by_length": (
        "padding is never computed, so there is nothing to save"
    ),
    "shuffle_dataset dataloader_drop_last": "samples are shuffled anew in each epoch, and every step is full",
    "dataset_streaming dataset_num_proc dataset_kwargs remove_unused_columns dataloader_num_workers "
    "dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor dataloader_in_order "
    "dataloader_multiprocessing_context": "data is tokenized once into a cache, and loaded one step ahead",
    "logging_first_step log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen skip_memory_metrics "
    "debug trackio_space_id trackio_bucket_id trackio_static_space_id": (
        "the metrics file has every step, and the first rank alone reports"
    ),
    "prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics "
    "batch_eval_metrics": "validation adds up the objective's metrics and keeps no predictions",
    "ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph ignore_bias_buffers": (
        "gradients are not reduced by PyTorch's DDP"
    ),
    "do_train tf32 use_cache torch_empty_cache_steps save_on_each_node restore_callback_states_from_checkpoint "
    "model_init_kwargs": "anyshard has no such setting",
    "task_type lora_task_type peft_type auto_mapping peft_version fan_in_fan_out megatron_config megatron_core "
    "runtime_config ensure_weight_tying": "this follows from the model and the objective",
    "use_bnb_nested_quant bnb_4bit_use_double_quant bnb_4bit_quant_storage llm_int8_threshold llm_int8_skip_modules "
    "llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight": (
        "a quantised base always has one float32 scale for each 64 weights of the blocks' matrices"
    ),
    "use_dora bias lora_bias init_lora_weights rank_pattern alpha_pattern loftq_config eva_config corda_config "
    "astra_config lora_ga_config velora_config alora_invocation_tokens use_qalora qalora_group_size monteclora_config "
    "layer_replication use_bdlora arrow_config kasa_config": "only plain LoRA of one rank is supported",
    "precompute_ref_log_probs precompute_ref_batch_size": "the reference model runs in each step",
    "loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau sync_ref_model "
    "ref_model_mixup_alpha ref_model_sync_steps": "this variant of DPO is not supported",
    "label_smoothing_factor neftune_noise_alpha": "it is not supported",
}
"""By their names there: why nothing takes their place."""

OTHER_VALUES = {
    "fsdp": "Here --fsdp takes no strategy: alone it is full_shard, --zero-stage 2 is shard_grad_op, and --shard-size "
    "makes either hybrid.",
    "deepspeed": "In place of transformers' --deepspeed FILE, use --zero-stage and --optimizer-cpu-offload.",
}
"""Flags that have the same name there, but other values."""
