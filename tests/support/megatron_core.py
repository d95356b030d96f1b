"""The package megatron-core on a CPU, built from nothing but a checkpoint's own arguments."""

import contextlib
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from anyshard.checkpoint.stored import piece_in_memory


def on_cpu(patch, makers=("ones",)):
    """Import the package, or skip, and answer its calls to CUDA. It asks torch's `makers` for that device."""
    patch.setattr(torch, "compile", lambda function=None, **_: function or (lambda inner: inner))
    pytest.importorskip("megatron.core")
    from megatron.core import tensor_parallel
    from megatron.core.transformer import attention, dot_product_attention, multi_latent_attention
    from megatron.core.transformer.moe import grouped_gemm_util, moe_utils

    patch.setattr(torch.cuda, "current_device", lambda: "cpu")
    patch.setattr(torch.cuda, "synchronize", lambda *_: None)
    patch.setattr(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)
    patch.setattr(type(tensor_parallel.get_cuda_rng_tracker()), "fork", lambda *_: contextlib.nullcontext())
    for name in makers:
        patch.setattr(torch, name, _without_cuda(getattr(torch, name)))
    plain = dot_product_attention.DotProductAttention.__init__

    def with_latent_heads(self, config, *arguments, k_channels=None, v_channels=None, **keywords):
        """The local spec's attention does not take latent attention's sizes, and needs only that of the values."""
        plain(self, config, *arguments, **keywords)
        assert v_channels in (None, config.kv_channels)

    patch.setattr(multi_latent_attention, "HAVE_TE", False)
    patch.setattr(moe_utils, "te_general_gemm", None, raising=False)
    patch.setattr(grouped_gemm_util, "assert_grouped_gemm_is_available", lambda: None)
    patch.setattr(attention, "SplitAlongDim", None)
    patch.setattr(dot_product_attention.DotProductAttention, "__init__", with_latent_heads)


def _without_cuda(make):
    def on_the_host(*arguments, **keywords):
        return make(*arguments, **keywords | ({"device": "cpu"} if str(keywords.get("device")) == "cuda" else {}))

    return on_the_host


def scaled(source):
    """Make a random checkpoint's weights small enough for float32 to follow."""
    for key in source.weight_names:
        source.pieces[key] = [piece_in_memory(key, source.pieces[key][0].box, source.read(key) * 0.4)]
    return source


def config_from(args, **layout):
    """As Megatron's script does, pass every argument on that the config has a field for."""
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    stated = vars(args)
    kind = MLATransformerConfig if stated.get("multi_latent_attention") else TransformerConfig
    names = [field.name for field in dataclasses.fields(kind) if field.name in stated]
    fields = {name: stated[name] for name in names if "parallel_size" not in name}
    activation = functools.partial(F.gelu, approximate="tanh" if args.bias_gelu_fusion else "none")
    config = kind(
        **fields | layout,
        num_moe_experts=stated.get("num_experts"),
        gated_linear_unit=args.swiglu or stated.get("quick_geglu", False),
        activation_func=quick_gelu if stated.get("quick_geglu") else F.silu if args.swiglu else activation,
        pipeline_dtype=args.params_dtype,
        use_cpu_initialization=True,
    )
    vars(config).update({name: value for name, value in stated.items() if name.startswith("yarn_")})
    return config


def model_from(args, **layout):
    """Return this rank's part of the model, with the local layer spec."""
    from megatron.core import parallel_state
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    config = config_from(args, **layout)
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, args.normalization)
    depths = None
    if config.mtp_num_layers:
        depths = gpt_layer_specs.get_gpt_mtp_block_spec_for_backend(config, block, LocalSpecProvider())
    return GPTModel(
        config,
        block,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        mtp_block_spec=depths,
    ).eval()


def logits_of(model, tokens):
    """tokens: [rows, length] -> [rows, length, vocabulary]."""
    rows, length = tokens.shape
    # Without a mask, the layers that have a window make their own.
    mask = None if model.config.window_size else torch.ones(1, 1, length, length).triu(1).bool()
    model.mtp_process, depths, model.config.mtp_num_layers = False, model.config.mtp_num_layers, None
    logits = model(tokens, torch.arange(length).expand(rows, length), mask)
    model.mtp_process, model.config.mtp_num_layers = bool(depths), depths
    return logits
