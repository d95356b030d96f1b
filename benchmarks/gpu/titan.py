"""torchtitan 0.3.0's own trainer, compiled, on one device."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.components import metrics
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optimizer import LRSchedulersContainer, default_adamw
from torchtitan.components.quantization import Float8LinearConverter
from torchtitan.components.quantization.utils import has_quantization
from torchtitan.config import CompileConfig, Configurable, ParallelismConfig, TrainingConfig
from torchtitan.distributed import parallel_dims
from torchtitan.models import llama3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.protocols.model_spec import ModelSpec
from torchtitan.tools import utils
from torchtitan.trainer import Trainer

from benchmarks.gpu.contenders import Step, check_size
from benchmarks.gpu.shapes import LR, MAX_STEPS, Shape


class Unused(Configurable):
    """Stands in for the tokenizer and the data loader, which would both read files."""

    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config: Config, **ignored: Any) -> None:
        pass


class LossKeepingTrainer(Trainer):
    """The stock trainer gives out its loss only by logging, which also resets the card's peak of memory."""

    loss: Tensor

    def forward_backward_step(self, **arguments: Any) -> Tensor:
        loss = super().forward_backward_step(**arguments)
        self.loss += loss.detach()
        return loss


def prepare(shape: Shape, device: str, fp8: bool = False, lean: bool = False) -> Step:
    """`lean` trades speed for memory: the loss goes in chunks, and there are no CUDA graphs."""
    if device == "cpu":
        _pretend_the_cpu_is_a_card()
    os.environ["LOCAL_RANK"] = "0"
    # What torchtitan's own start does, without the port that its rendezvous would open.
    torch.autograd.set_multithreading_enabled(False)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = _qwen3_moe(shape) if shape.experts else _llama(shape, fp8, emulate=device == "cpu")
    for layer in model.layers:
        # Whole rows need no mask, so it can have cuDNN's kernel, as anyshard does, in place of flex_attention.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    trainer = LossKeepingTrainer(_config(shape, model, lean))
    check_size("parameters", sum(weight.numel() for weight in trainer.model_parts[0].parameters()), shape.parameters())
    batches = _micro_batches(shape)
    trainer.step = 1  # Step 1 always logs.

    def step() -> tuple[int, Tensor]:
        trainer.step += 1
        trainer.loss = torch.zeros((), device=device)
        trainer.train_step(batches)
        return shape.tokens_per_step, trainer.loss

    return step


def _config(shape: Shape, model: llama3.Llama3Model.Config | qwen3.Qwen3Model.Config, lean: bool) -> Trainer.Config:
    loss = CrossEntropyLoss.Config(global_vocab_size=shape.vocab)
    spec = ModelSpec(
        name="qwen3" if shape.experts else "llama3",
        flavor="benchmark",
        model=model,
        parallelize_fn=qwen3.parallelize_qwen3 if shape.experts else llama3.parallelize_llama,
        pipelining_fn=None,
        post_optimizer_build_fn=None,
        state_dict_adapter=None,
    )
    training = TrainingConfig(
        local_batch_size=shape.micro_batch,
        global_batch_size=shape.global_batch,
        seq_len=shape.seq_length,
        steps=MAX_STEPS,
        disable_cuda_graphs=lean,
    )
    return Trainer.Config(
        model_spec=spec,
        training=training,
        loss=ChunkedLossWrapper.Config(loss_fn=loss) if lean else loss,
        optimizer=default_adamw(lr=LR),
        lr_scheduler=LRSchedulersContainer.Config(warmup_steps=0),
        compile=CompileConfig(enable=True),
        activation_checkpoint=None,
        # Resharding on one device would only cast the weights to bf16 a second time.
        parallelism=ParallelismConfig(fsdp_reshard_after_forward="never"),
        metrics=metrics.MetricsProcessor.Config(log_freq=2 * MAX_STEPS),
        tokenizer=Unused.Config(),
        dataloader=Unused.Config(),
    )


def _llama(shape: Shape, fp8: bool, emulate: bool) -> llama3.Llama3Model.Config:
    """Put together as torchtitan's own sizes of Llama 3 are, from helpers that only the pinned release promises."""
    layers = llama3._build_llama3_layers(
        n_layers=shape.layers,
        dim=shape.hidden,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        hidden_dim=shape.ffn,
        rope=ComplexRoPE.Config(dim=shape.head_dim, max_seq_len=shape.seq_length, theta=500000),
        attn_backend="flex",
    )
    model = llama3.Llama3Model.Config(
        dim=shape.hidden,
        vocab_size=shape.vocab,
        tok_embeddings=Embedding.Config(
            num_embeddings=shape.vocab, embedding_dim=shape.hidden, param_init=llama3._EMBEDDING_INIT
        ),
        layers=layers,
        norm=RMSNorm.Config(normalized_shape=shape.hidden, param_init=llama3._NORM_INIT),
        lm_head=Linear.Config(
            in_features=shape.hidden, out_features=shape.vocab, param_init=llama3._output_linear_init(shape.hidden)
        ),
    )
    if fp8:
        converter = Float8LinearConverter.Config(
            filter_fqns=["lm_head"], model_compile_enabled=not emulate, emulate=emulate
        )
        model = converter.build().convert(model)
        if not has_quantization(model):
            raise RuntimeError("torchtitan converted no layer to float8")
    return model


def _qwen3_moe(shape: Shape) -> qwen3.Qwen3Model.Config:
    layers = qwen3._build_qwen3_moe_layers(
        n_layers=shape.layers,
        dim=shape.hidden,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        moe_hidden_dim=shape.ffn,
        num_experts=shape.experts,
        top_k=shape.top_k,
        rope=CosSinRoPE.Config(dim=shape.head_dim, max_seq_len=shape.seq_length, theta=1e6),
        attn_backend="flex",
        moe_comm_backend="standard",
    )
    for layer in layers:
        # No contender balances the load.
        layer.moe.load_balance_coeff = None
    return qwen3.Qwen3Model.Config(
        dim=shape.hidden,
        vocab_size=shape.vocab,
        tok_embeddings=Embedding.Config(
            num_embeddings=shape.vocab, embedding_dim=shape.hidden, param_init=qwen3._EMBEDDING_INIT
        ),
        layers=layers,
        norm=qwen3._qwen3_norm(shape.hidden),
        lm_head=Linear.Config(in_features=shape.hidden, out_features=shape.vocab, param_init=qwen3._LINEAR_INIT),
    )


def _micro_batches(shape: Shape) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
    while True:
        ids = torch.randint(shape.vocab, (shape.micro_batch, shape.seq_length + 1))
        yield {"input": ids[:, :-1].contiguous()}, ids[:, 1:].contiguous()


def _pretend_the_cpu_is_a_card() -> None:
    """torchtitan has no CPU mode. This is enough of one to try the harness."""
    card = SimpleNamespace(
        set_device=lambda device: None,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda device: "CPU",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    for module in (utils, metrics, parallel_dims):
        module.device_type = "cpu"
    utils.device_module = metrics.device_module = card
