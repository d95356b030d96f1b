"""Flags that are accepted and have no effect, because no result depends on them."""

# Kernels, rounding, communication, memory, input and output, monitoring, experts, DeepSpeed, Varuna.
SWITCHES = frozenset(
    """
    use_flash_attn use_flash_attn_v1 use_flash_attn_v2 use_flash_attn_triton use_mcore_models use_legacy_models
    no_masked_softmax_fusion no_bias_dropout_fusion no_bias_swiglu_fusion no_rope_fusion no_persist_layer_norm
    no_gradient_accumulation_fusion cross_entropy_loss_fusion variable_seq_lengths use_fused_weighted_squared_relu
    scaled_upper_triang_masked_softmax_fusion scaled_masked_softmax_fusion bias_dropout_fusion onnx_safe
    enable_cuda_graph external_cuda_graph te_rng_tracker use_te_activation_func disable_jit_fuser

    apply_query_key_layer_scaling no_query_key_layer_scaling attention_softmax_in_fp32 grad_reduce_in_bf16
    accumulate_allreduce_grads_in_fp32 fp32_residual_connection fp16_lm_cross_entropy fp32_allreduce
    disable_bf16_reduced_precision_matmul use_precision_aware_optimizer data_parallel_random_init fp8_param_gather

    no_scatter_gather_tensors_in_pipeline no_async_tensor_model_parallel_allreduce use_ring_exchange_p2p
    use_contiguous_buffers_in_ddp no_contiguous_buffers_in_local_ddp ddp_average_in_collective use_tp_pp_dp_mapping
    ddp_pad_buckets_for_high_nccl_busbw overlap_param_gather_with_optimizer_step no_align_grad_reduce
    no_align_param_gather no_delay_grad_reduce delay_param_gather overlap_p2p_communication_warmup_flush use_sharp
    use_nccl_ub defer_embedding_wgrad_compute delay_wgrad_compute disable_gloo_process_groups
    disable_tp_comm_overlap_ag disable_tp_comm_overlap_rs disable_tp_comm_split_ag disable_tp_comm_split_rs
    disable_tp_comm_bulk_dgrad disable_tp_comm_bulk_wgrad tp_comm_overlap_rs_dgrad standalone_embedding_stage
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split use_mp_args_from_checkpoint_args
    fsdp_double_buffer fsdp_manual_registration
    keep_fp8_transpose_cache enable_full_sharding_in_hsdp create_all_gather_group
    disable_symmetric_registration no_gradient_reduce_div_fusion reuse_grad_buf_for_mxfp8_param_ag
    no_clone_scatter_output_in_embedding enable_experimental fused_residual_rmsnorm no_bias_geglu_fusion
    cache_mla_latents

    distribute_saved_activations distribute_checkpointed_activations use_cpu_initialization no_initialization
    init_model_with_meta_device manual_gc no_manual_gc_eval overlap_cpu_optimizer_d2h_h2d
    no_mmap_bin_files mmap_warmup no_create_attention_mask_in_dataloader dist_ckpt_optim_fully_reshardable
    use_dist_ckpt auto_detect_ckpt_format ckpt_fully_parallel_save no_ckpt_fully_parallel_save
    ckpt_fully_parallel_load ckpt_assume_constant_structure use_persistent_ckpt_worker
    dataloader_fast_cache_load dataloader_defer_npy_index_mmap use_torch_optimizer_for_cpu_offload no_pin_cpu_grads
    no_pin_cpu_params disable_msc no_strict_fsdp_dtensor_load
    distrib_optim_fully_reshardable_mem_efficient check_for_spiky_loss check_for_large_grads log_device_memory_used

    log_progress log_straggler log_energy no_one_logger enable_one_logger use_pytorch_profiler record_memory_history
    no_barrier_with_level_1_timing no_check_for_nan_in_loss_and_grad no_log_loss_scale_to_tensorboard
    no_log_learnig_rate_to_tensorboard log_optimizer_states_to_tensorboard log_max_attention_logit wandb_resume

    moe_grouped_gemm moe_use_legacy_grouped_gemm moe_permute_fusion moe_router_fusion moe_shared_expert_overlap
    overlap_moe_expert_parallel_comm ep_overlap_early_attn_memory_release moe_enable_deepep moe_extended_tp
    moe_router_padding_for_quantization moe_router_padding_for_fp8 moe_pad_experts_for_cuda_graph_inference
    moe_layer_recompute mtp_standalone

    deepspeed deepspeed_mpi deepspeed_activation_checkpointing partition_activations contigious_checkpointing
    synchronize_each_layer profile_backward cpu_torch_adam use_pin_memory
    sync_tp_duplicated_parameters abort_on_unmet_fused_kernel_constraints no_pipeline_parallel ds_pipeline_enabled
    zero_reduce_scatter zero_contigious_gradients universal_checkpoint memory_centric_tiled_linear
    scattered_embeddings split_transformers
    """.split()  # noqa: SIM905
)

WITH_VALUES = frozenset(
    """
    attention_backend transformer_impl cross_entropy_fusion_impl cuda_graph_impl cuda_graph_scope
    cuda_graph_warmup_steps lazy_mpu_init

    pad_vocab_size_to main_grads_dtype

    cp_comm_type hierarchical_context_parallel_sizes local_rank rank DDP_impl ddp_num_buckets
    tp_comm_overlap_cfg tp_comm_bootstrap_backend nccl_communicator_config_path high_priority_stream_groups
    num_distributed_optimizer_instances wgrad_deferral_limit
    pipeline_model_parallel_layout sharp_enabled_group symmetric_ar_type suggested_communication_unit_size
    pipeline_model_parallel_comm_backend outer_dp_sharding_strategy
    microbatch_group_size_per_virtual_pipeline_stage distributed_timeout_seconds_after_init

    eval_micro_batch_size offload_modules min_offloaded_tensor_size object_storage_cache_path
    ckpt_fully_parallel_load_exchange_algo ckpt_fully_parallel_save_process_group per_dataset_sequences_path
    ckpt_fully_parallel_load_process_group log_memory_interval config_logger_dir
    recompute_modules empty_unused_memory_level manual_gc_interval optimizer_offload_fraction num_workers
    valid_num_workers num_dataset_builder_threads data_impl tensorboard_queue_size dist_ckpt_format
    dist_ckpt_strictness inference_batch_times_seqlen_threshold max_tokens_to_oom

    timing_log_level timing_log_option logging_level log_level log_level_replica profile_ranks memory_snapshot_path
    rerun_mode check_weight_hash_across_dp_replicas_interval straggler_minmax_count adlr_autoresume_interval
    one_logger_project one_logger_run_name app_tag_run_name app_tag_run_version codecarbon_dir wandb_api_key

    moe_token_dispatcher_type moe_flex_dispatcher_backend moe_deepep_num_sms moe_hybridep_num_sms

    pp_partition_method zero_reduce_bucket_size zero_allgather_bucket_size remote_device tile_factor

    code_dir env_file manager_ip
    """.split()  # noqa: SIM905
)

ALWAYS_ON = {
    "calculate_per_token_loss": "the loss is always averaged over all the scored tokens of a step",
    "exit_signal_handler": "SIGTERM always saves at the next step and exits",
    "adlr_autoresume": "SIGTERM always saves at the next step and exits, and the same command resumes",
    "log_batch_size_to_tensorboard": "the batch size is always logged",
    "log_learning_rate_to_tensorboard": "the learning rate is always logged",
    "moe_per_layer_logging": "the load of each layer's experts is always logged",
    "resume": "a checkpoint of this run under --save is always resumed",
}
"""Switches that ask for what anyshard does anyway."""

_PRESENT_SCALES = "each tensor's FP8 scale comes from its present values, as in the tensorwise recipe"
REMARKED = {
    **dict.fromkeys(
        ("fp8_recipe", "fp8_margin", "fp8_interval", "fp8_amax_history_len", "fp8_amax_compute_algo"), _PRESENT_SCALES
    ),
    "expert_tensor_parallel_size": "each expert is split over the tensor-parallel ranks that --ep leaves",
    "moe_router_dtype": "the router's logits and weights are always float32",
    "moe_token_drop_policy": "no token is dropped",
    "save_retain_interval": "every save is kept, unless --keep-last is given",
    "ckpt_format": "saves are in anyshard's format; `anyshard checkpoint convert` writes Megatron's",
    "padded_vocab_size": "a new model has just its tokenizer's ids, and a stored one keeps its rows",
    "exit_signal": "SIGTERM, SIGUSR1, SIGHUP and Ctrl-C all save at the next step and exit",
    "metrics": "validation reports the loss and perplexity; `anyshard eval` adds accuracy",
    "train_tokens": "the run's length comes from --train-iters or --train-samples, as in BigScience's fork",
}
"""Flags with values whose lack of effect is visible, so that the user is told why."""
