"""Llama and Qwen3-MoE models and their batches, given by size alone, so that nothing is downloaded."""

from dataclasses import dataclass
from typing import Any

LR = 1e-4
LORA_RANK = 16
MAX_STEPS = 1000
PROMPT_TOKENS = 16
"""Of generation: few, since its target is for the tokens that follow."""


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    vocab: int
    seq_length: int
    micro_batch: int
    global_batch: int
    head_dim: int = 0
    """By default the heads share `hidden` out."""
    experts: int = 0
    """With any, it is a Qwen3-MoE: each is `ffn` wide, and queries and keys have norms."""
    top_k: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden // self.heads)

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch * self.seq_length

    @property
    def new_tokens(self) -> int:
        """Those that generation adds to each row."""
        return self.seq_length // 8

    def flags(self) -> dict[str, Any]:
        """anyshard's flags for training this shape from scratch on random tokens."""
        mixture = {"num_experts": self.experts, "moe_router_topk": self.top_k, "qk_layernorm": True}
        return (mixture if self.experts else {}) | {
            "num_layers": self.layers,
            "hidden_size": self.hidden,
            "ffn_hidden_size": self.ffn,
            "num_attention_heads": self.heads,
            "kv_channels": self.head_dim,
            "group_query_attention": True,
            "num_query_groups": self.kv_heads,
            "swiglu": True,
            "normalization": "RMSNorm",
            "position_embedding_type": "rope",
            "disable_bias_linear": True,
            "untie_embeddings_and_output_weights": True,
            "tokenizer_type": "NullTokenizer",
            "vocab_size": self.vocab - 1,  # NullTokenizer adds its end-of-document token.
            "mock_data": True,
            "seq_length": self.seq_length,
            "micro_batch_size": self.micro_batch,
            "global_batch_size": self.global_batch,
            "train_iters": MAX_STEPS,
            "lr": LR,
            "bf16": True,
            "hidden_dropout": 0,
            "attention_dropout": 0,
            "quiet": True,
        }

    def parameters(self) -> int:
        """The model's size, without adapters."""
        norms = (2 * self.layers + 1) * self.hidden
        if self.experts:
            norms += 2 * self.layers * self.head_dim
        return self._matrices(max(self.experts, 1)) + self.vocab * self.hidden + norms

    def lora_parameters(self) -> int:
        """The size of the adapters on every linear layer but the output head."""
        return self.layers * LORA_RANK * sum(inputs + outputs for inputs, outputs in self._linears(1))

    def flops_per_token(self, lora: bool = False) -> int:
        """A step's forward and backward FLOPs for each token, with causal attention counted at half.

        LoRA computes no gradient for the frozen weights. Its adapters, under 1% of the work at 8B, are not counted.
        """
        products_per_weight = 2 if lora else 3
        attention = 6 * self.layers * self.seq_length * self.heads * self.head_dim
        return 2 * products_per_weight * self._matrices(self.top_k) + attention

    def bytes_read_per_pass(self, rows: int) -> int:
        """A dense model's matrices, and the keys and values of that many rows half way through generation, in bf16."""
        positions = rows * (PROMPT_TOKENS + self.new_tokens // 2)
        return 2 * (self._matrices(1) + positions * self.layers * 2 * self.kv_heads * self.head_dim)

    def _linears(self, mlps: int) -> list[tuple[int, int]]:
        """The inputs and outputs of a layer's query, key, value and output projections, and each MLP's three."""
        hidden, queries, kv = self.hidden, self.head_dim * self.heads, self.head_dim * self.kv_heads
        attention = [(hidden, queries), (hidden, kv), (hidden, kv), (queries, hidden)]
        return attention + mlps * [(hidden, self.ffn), (hidden, self.ffn), (self.ffn, hidden)]

    def _matrices(self, mlps: int) -> int:
        """The weights of the output head, the routers and the layers, counting this many MLPs in each."""
        layer = sum(inputs * outputs for inputs, outputs in self._linears(mlps)) + self.experts * self.hidden
        return self.layers * layer + self.vocab * self.hidden


SHAPES = {
    # SmolLM2 135M, Llama 3.2 1B and Llama 3 8B. The output head is never tied, so the first two exceed their names.
    "135m": Shape(30, 576, 1536, 9, 3, vocab=49152, seq_length=2048, micro_batch=16, global_batch=32),
    "1b": Shape(16, 2048, 8192, 32, 8, vocab=128256, seq_length=4096, micro_batch=2, global_batch=16),
    # Eight layers of 8B, which fit on one 80 GB card with their optimizer. All 32 fit only when frozen, for LoRA.
    "8b8": Shape(8, 4096, 14336, 32, 8, vocab=128256, seq_length=8192, micro_batch=1, global_batch=4),
    "8b": Shape(32, 4096, 14336, 32, 8, vocab=128256, seq_length=4096, micro_batch=1, global_batch=4),
    # Four layers of Qwen3-30B-A3B.
    "moe4": Shape(4, 2048, 768, 32, 4, 151936, 4096, micro_batch=2, global_batch=8, head_dim=128, experts=128, top_k=8),
    "toy": Shape(2, 64, 256, 4, 2, vocab=512, seq_length=64, micro_batch=2, global_batch=4),
    "toy-moe": Shape(2, 64, 48, 4, 2, 512, 64, micro_batch=2, global_batch=4, head_dim=32, experts=8, top_k=2),
}
TOYS = ("toy", "toy-moe")
"""For trying the harness on a CPU."""
