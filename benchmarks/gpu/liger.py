"""transformers with Liger's kernels, and PEFT's LoRA on top of it."""

from contextlib import nullcontext

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.gpu.contenders import Step, check_size
from benchmarks.gpu.shapes import LORA_RANK, LR, Shape


def prepare(shape: Shape, device: str, lora: bool = False) -> Step:
    # Frozen weights need no float32 master. PEFT keeps the adapters in float32.
    model = _llama(shape, device, torch.bfloat16 if lora else torch.float32)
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
    # Triton's interpreter has no bf16 arithmetic and no libdevice, so a CPU gets only the fused head and loss.
    on_a_card = device == "cuda"
    apply_liger_kernel_to_llama(rope=on_a_card, rms_norm=on_a_card, swiglu=on_a_card, fused_linear_cross_entropy=True)
    config = LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.hidden,
        intermediate_size=shape.ffn,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.seq_length,
        tie_word_embeddings=False,
        use_cache=False,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
