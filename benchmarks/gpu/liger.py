"""transformers with Liger's kernels, and PEFT's LoRA on top of it."""

from contextlib import nullcontext
from typing import Any

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama, apply_liger_kernel_to_qwen3_moe
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

from benchmarks.gpu.contenders import Step, check_size
from benchmarks.gpu.shapes import LORA_RANK, LR, Shape


def prepare(shape: Shape, device: str, lora: bool = False, own_experts: bool = False) -> Step:
    """`own_experts` keeps the grouped products of transformers in place of Liger's expert layer."""
    # Frozen weights need no float32 master. PEFT keeps the adapters in float32.
    dtype = torch.bfloat16 if lora else torch.float32
    model = _qwen3_moe(shape, device, own_experts) if shape.experts else _llama(shape, device, dtype)
    check_size("parameters", sum(weight.numel() for weight in model.parameters()), shape.parameters())
    if lora:
        import peft
        from peft.helpers import disable_input_dtype_casting

        adapters = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
        check_size("adapter parameters", model.get_nb_trainable_parameters()[0], shape.lora_parameters())
    model.train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, fused=True)

    def step() -> tuple[int, Tensor]:
        batch = torch.randint(shape.vocab, (shape.global_batch, shape.seq_length), device=device)
        total = torch.zeros((), device=device)
        # Otherwise PEFT widens each adapter's input to float32, only for autocast to narrow it again.
        with disable_input_dtype_casting(model) if lora else nullcontext():
            for ids in batch.split(shape.micro_batch):
                with torch.autocast(device, torch.bfloat16):
                    loss = model(input_ids=ids, labels=ids).loss * (len(ids) / len(batch))
                loss.backward()
                total += loss.detach()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return batch.numel(), total

    return step


def _llama(shape: Shape, device: str, dtype: torch.dtype) -> nn.Module:
    apply_liger_kernel_to_llama(**_liger_kernels(device))
    return _built(LlamaConfig(**_sizes(shape), intermediate_size=shape.ffn), device, dtype)


def _qwen3_moe(shape: Shape, device: str, own_experts: bool) -> nn.Module:
    apply_liger_kernel_to_qwen3_moe(**_liger_kernels(device) | ({"swiglu": False} if own_experts else {}))
    experts = {"num_experts": shape.experts, "num_experts_per_tok": shape.top_k, "moe_intermediate_size": shape.ffn}
    config = Qwen3MoeConfig(**_sizes(shape), **experts, norm_topk_prob=True, experts_implementation="grouped_mm")
    model = _built(config, device, torch.float32)
    # Autocast reaches neither kind of expert layer, and in float32 PyTorch's grouped product loops on the host.
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: (inputs[0].bfloat16(), *inputs[1:]))
        for name in ("gate_up_proj", "down_proj"):
            parametrize.register_parametrization(layer.mlp.experts, name, _InBfloat16(), unsafe=True)
    return model


class _InBfloat16(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()


def _liger_kernels(device: str) -> dict[str, bool]:
    # Triton's interpreter has no bf16 arithmetic and no libdevice, so a CPU gets only the fused head and loss.
    return dict.fromkeys(("rope", "rms_norm", "swiglu"), device == "cuda") | {"fused_linear_cross_entropy": True}


def _sizes(shape: Shape) -> dict[str, Any]:
    return {
        "vocab_size": shape.vocab,
        "hidden_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": shape.seq_length,
        "tie_word_embeddings": False,
        "use_cache": False,
    }


def _built(config: Any, device: str, dtype: torch.dtype) -> nn.Module:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
