"""A tiny tensor-parallel GPT with Megatron-DeepSpeed's parameter names, for DeepSpeed to train.

It shares no code with anyshard. `args` is the Namespace that goes into the checkpoint.
"""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, TiedLayerSpec
from torch import Tensor, nn

Group = dist.ProcessGroup
MODULES = {
    "word_embeddings": "embedding",
    "word_embeddings.norm": "embedding_norm",
    "position_embeddings": "position_embedding",
    "input_layernorm": "attention_norm",
    "self_attention.query_key_value": "qkv",
    "self_attention.dense": "attention_output",
    "post_attention_layernorm": "mlp_norm",
    "mlp.dense_h_to_4h": "up",
    "mlp.dense_4h_to_h": "down",
    "lm_head": "head",
    "": "final_norm",
}
"""anyshard's name for each module of an embedding, a block or a head."""


def all_reduce(x: Tensor, group: Group) -> Tensor:
    total = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def reduce_forward(x: Tensor, group: Group) -> Tensor:
    return all_reduce(x, group) + (x - x.detach())


def reduce_backward(x: Tensor, group: Group) -> Tensor:
    x = x.clone()
    x.register_hook(lambda gradient: all_reduce(gradient, group))
    return x


def logits(x: Tensor, weight: Tensor, group: Group) -> Tensor:
    rows, rank = len(weight), group.rank()
    own = F.linear(reduce_backward(x, group), weight)
    return reduce_forward(F.pad(own, (rank * rows, (group.size() - rank - 1) * rows)), group)


def cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(scores.float().flatten(0, 1), labels.flatten())


def is_llama(args: Namespace) -> bool:
    return getattr(args, "swiglu", False)


def norm(args: Namespace) -> nn.Module:
    return (nn.RMSNorm if is_llama(args) else nn.LayerNorm)(args.hidden_size, eps=args.layernorm_epsilon)


class RowParallel(nn.Linear):
    def forward(self, x: Tensor, group: Group) -> Tensor:
        total = reduce_forward(F.linear(x, self.weight), group)
        return total if self.bias is None else total + self.bias


class Embedding(nn.Module):
    def __init__(self, args: Namespace, group: Group) -> None:
        super().__init__()
        self.group = group
        self.word_embeddings = nn.Embedding(args.padded_vocab_size // group.size(), args.hidden_size)
        if getattr(args, "embed_layernorm", False):
            self.word_embeddings.norm = norm(args)
        if not is_llama(args):
            self.position_embeddings = nn.Embedding(args.max_position_embeddings, args.hidden_size)

    @property
    def word_embeddings_weight(self) -> Tensor:
        return self.word_embeddings.weight

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.word_embeddings.num_embeddings
        own = tokens // rows == self.group.rank()
        x = reduce_forward(self.word_embeddings(tokens % rows) * own[..., None], self.group)
        if hasattr(self.word_embeddings, "norm"):
            x = self.word_embeddings.norm(x)
        if hasattr(self, "position_embeddings"):
            x = x + self.position_embeddings(torch.arange(tokens.shape[1]))
        return x


class Block(nn.Module):
    def __init__(self, args: Namespace, group: Group) -> None:
        super().__init__()
        self.args, self.group = args, group
        width, bias, tp = args.hidden_size, not is_llama(args), group.size()
        self.kv_heads = getattr(args, "num_key_value_heads", args.num_attention_heads)
        fused = (args.num_attention_heads + 2 * self.kv_heads) * args.kv_channels
        self.input_layernorm = norm(args)
        self.self_attention = nn.Module()
        self.self_attention.query_key_value = nn.Linear(width, fused // tp, bias)
        self.self_attention.dense = RowParallel(width // tp, width, bias)
        self.post_attention_layernorm = norm(args)
        self.mlp = nn.Module()
        self.mlp.dense_h_to_4h = nn.Linear(width, args.ffn_hidden_size // tp * (2 if is_llama(args) else 1), bias)
        self.mlp.dense_4h_to_h = RowParallel(args.ffn_hidden_size // tp, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        fused = self.self_attention.query_key_value(reduce_backward(self.input_layernorm(x), self.group))
        fused = fused.unflatten(2, (self.kv_heads // self.group.size(), -1, self.args.kv_channels))
        query = fused[:, :, :, :-2].flatten(2, 3).transpose(1, 2)
        key, value = fused[:, :, :, -2].transpose(1, 2), fused[:, :, :, -1].transpose(1, 2)
        if is_llama(self.args):
            query, key = self.rotate(query), self.rotate(key)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.self_attention.dense(mixed.transpose(1, 2).flatten(2), self.group)
        hidden = self.mlp.dense_h_to_4h(reduce_backward(self.post_attention_layernorm(x), self.group))
        if is_llama(self.args):
            gate, up = hidden.chunk(2, -1)
            return x + self.mlp.dense_4h_to_h(F.silu(gate) * up, self.group)
        return x + self.mlp.dense_4h_to_h(F.gelu(hidden, approximate="tanh"), self.group)

    def rotate(self, x: Tensor) -> Tensor:
        """x: [batch, heads, positions, channels]."""
        channels = x.shape[-1]
        rates = self.args.rope_theta ** -(torch.arange(0, channels, 2) / channels)
        angles = torch.outer(torch.arange(x.shape[2]).float(), rates).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


class Head(nn.Module):
    def __init__(self, args: Namespace, group: Group) -> None:
        super().__init__()
        self.group = group
        self.lm_head = nn.Linear(args.hidden_size, args.padded_vocab_size // group.size(), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return logits(x, self.lm_head.weight, self.group)


def pipeline_layers(args: Namespace, group: Group) -> list[Any]:
    """A function takes a slot like a layer. BigScience has two that Microsoft's later versions lack."""
    extra = [torch.clone] if hasattr(args, "embed_layernorm") else []
    if is_llama(args):
        first, last = LayerSpec(Embedding, args, group), LayerSpec(Head, args, group)
    else:

        def tied_head(embedding: Embedding, x: Tensor) -> Tensor:
            return logits(x, embedding.word_embeddings_weight, group)

        first = TiedLayerSpec("embed", Embedding, args, group, tied_weight_attr="word_embeddings_weight")
        last = TiedLayerSpec(
            "embed", Embedding, args, group, tied_weight_attr="word_embeddings_weight", forward_fn=tied_head
        )
    blocks = [LayerSpec(Block, args, group) for _ in range(args.num_layers)]
    return [torch.clone, first, *extra, *blocks, *extra, norm(args), last]


class WholeModel(nn.Module):
    """The model under --no-pipeline-parallel."""

    def __init__(self, args: Namespace, group: Group) -> None:
        super().__init__()
        self.group = group
        self.language_model = nn.Module()
        self.language_model.embedding = Embedding(args, group)
        self.language_model.encoder = nn.Module()
        self.language_model.encoder.layers = nn.ModuleList(Block(args, group) for _ in range(args.num_layers))
        self.language_model.encoder.final_layernorm = norm(args)
        if is_llama(args):
            self.language_model.output_layer = Head(args, group).lm_head

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        parts = self.language_model
        x = parts.embedding(tokens)
        for block in parts.encoder.layers:
            x = block(x)
        head = getattr(parts, "output_layer", parts.embedding.word_embeddings)
        return cross_entropy(logits(parts.encoder.final_layernorm(x), head.weight, self.group), labels)

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        """Nested, as Megatron saves it."""
        parts = {name: part.state_dict() for name, part in self.language_model.named_children()}
        parts["embedding"] = {name: part.state_dict() for name, part in self.language_model.embedding.named_children()}
        return {"language_model": parts}


def labelled_parameters(model: nn.Module, args: Namespace) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield a rank's parameters under anyshard's names, with fused ones still fused."""
    first_block = 3 if hasattr(args, "embed_layernorm") else 2
    for path, module in model.named_modules():
        if isinstance(module, Block):
            number = int(path.rpartition(".")[2])
            prefix = f"layers.{number if isinstance(model, WholeModel) else number - first_block}."
        elif isinstance(module, Embedding | Head):
            prefix = ""
        elif path == "language_model.output_layer":
            yield "head.weight", module.weight
            continue
        elif path.isdecimal() or path.endswith("final_layernorm"):
            prefix = ""
        else:
            continue
        for name, parameter in module.named_parameters():
            owner, _, kind = name.rpartition(".")
            yield f"{prefix}{MODULES[owner]}.{kind}", parameter


def split_axis(label: str) -> int | None:
    module, kind = label.split(".")[-2:]
    if module in ("embedding", "head", "qkv", "up"):
        return 0
    return 1 if module in ("attention_output", "down") and kind == "weight" else None


def logical_tensors(label: str, shards: list[Tensor], args: Namespace) -> dict[str, Tensor]:
    """Join a parameter's tensor-parallel shards, and take a fused one apart."""
    axis = split_axis(label)
    whole = shards[0] if axis is None else torch.cat(shards, axis)
    if ".qkv." in label:
        kv_heads = getattr(args, "num_key_value_heads", args.num_attention_heads)
        heads = whole.unflatten(0, (kv_heads, -1, args.kv_channels))
        parts = {"query": heads[:, :-2], "key": heads[:, -2:-1], "value": heads[:, -1:]}
        return {label.replace("qkv", name): part.flatten(0, 2).clone() for name, part in parts.items()}
    if ".up." in label and is_llama(args):
        gates, ups = zip(*(shard.chunk(2) for shard in shards))
        return {label.replace("up", "gate"): torch.cat(gates), label: torch.cat(ups)}
    return {label: whole}
