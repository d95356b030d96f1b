"""The trainers that users would pick instead, each at its best documented settings."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.speed.turns import Turn

LR = 1e-5


def transformers_loop(
    model_name: str, rows: list[list[int]], batch_size: int, variant: str, experts: str | None = None
) -> Turn:
    """variant: eager, compile, autocast, ddp, fsdp2 or fsdp2-reshard. rows: seq_length + 1 ids each.

    experts: the `experts_implementation` of a mixture.
    """
    model = bare = _load(model_name)
    if experts:
        bare.set_experts_implementation(experts)
    if "fsdp2" in variant:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(bare.device.type, (dist.get_world_size(),))
        for module in [*(m for m in bare.modules() if type(m).__name__ in bare._no_split_modules), bare]:
            fully_shard(module, mesh=mesh, reshard_after_forward="reshard" in variant and module is not bare)
    optimizer = torch.optim.AdamW(bare.parameters(), lr=LR, fused=True)
    if variant == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(bare, gradient_as_bucket_view=True)
    if "compile" in variant:
        model = torch.compile(bare)
    batches = _batches(rows, batch_size, bare.device)

    def turn() -> float:
        with torch.autocast(bare.device.type, torch.bfloat16, enabled="autocast" in variant):
            loss = _loss(model, next(batches))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(bare.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return batch_size * (len(rows[0]) - 1)

    return turn


def deepspeed_zero1(model_name: str, rows: list[list[int]], batch_size: int) -> Turn:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    model = _load(model_name)
    config = {"train_batch_size": batch_size, "gradient_clipping": 1.0, "zero_optimization": {"stage": 1}}
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    batches = _batches(rows, batch_size, model.device)

    def turn() -> float:
        engine.backward(_loss(engine, next(batches)))
        engine.step()
        return batch_size * (len(rows[0]) - 1)

    return turn


def trl_sft(model_name: str, data: str, packing: bool, seq_length: int, rows: int) -> Turn:
    """Steps of TRL's own trainer, from its own loader. As it comes, a step is 8 padded examples."""
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    records = map(json.loads, Path(data).read_text().splitlines())
    pairs = datasets.Dataset.from_list([{"prompt": r["question"], "completion": r["answer"]} for r in records])
    tuned = {
        "packing": True,
        "max_length": seq_length,
        "per_device_train_batch_size": rows,
        "gradient_checkpointing": False,
    }
    config = SFTConfig(
        "trl",
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
        learning_rate=LR,
        **(tuned if packing else {}),
    )
    trainer = SFTTrainer(_load(model_name), config, train_dataset=pairs)
    if config.gradient_checkpointing:
        trainer.model.gradient_checkpointing_enable(config.gradient_checkpointing_kwargs)
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    batches = iter(trainer.get_train_dataloader())

    def turn() -> float:
        batch = next(batches)
        examples = int((batch["position_ids"] == 0).sum()) if "position_ids" in batch else len(batch["input_ids"])
        trainer.training_step(trainer.model, batch)
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), config.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        return examples

    return turn


MIXTURES = {"4 of 32 experts": (8, 32, 4, 384), "8 of 128 experts": (4, 128, 8, 192)}
"""Layers, experts, choices and an expert's width. The second has the routing and proportions of Qwen3-30B-A3B."""


def save_mixture(folder: str, name: str) -> None:
    """Write a Qwen3-MoE of about 190M random parameters."""
    import transformers

    layers, count, top_k, width = MIXTURES[name]
    sizes = {"hidden_size": 512, "num_hidden_layers": layers, "num_attention_heads": 8, "num_key_value_heads": 2}
    experts = {
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }
    config = transformers.Qwen3MoeConfig(vocab_size=32768, head_dim=64, router_aux_loss_coef=0.0, **sizes, **experts)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)


def _load(name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    return model.to("cuda" if torch.cuda.is_available() else "cpu").train()


def _batches(rows: list[list[int]], batch_size: int, device: torch.device) -> Iterator[Tensor]:
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return itertools.cycle(batch.chunk(size)[rank] for batch in torch.tensor(rows, device=device).split(batch_size))


def _loss(model: Callable[..., Any], batch: Tensor) -> Tensor:
    inputs, labels = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
    return model(input_ids=inputs, labels=labels, shift_labels=labels, use_cache=False).loss
