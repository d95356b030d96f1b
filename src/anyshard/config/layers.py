"""The settings of the kinds of layer beyond attention and an MLP, as an Architecture stores them."""

from dataclasses import dataclass
from typing import Literal

from anyshard.errors import InputError


@dataclass(frozen=True)
class Experts:
    """A router chooses `top_k` of `count` MLPs for each token. They have the model's activation and `mlp_bias`."""

    count: int
    top_k: int
    width: int
    scores: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    """Of the logits of all experts. The chosen ones' scores are their weights."""
    normalized: bool = True
    """The weights are divided by their sum. With softmax, that equals a softmax over the chosen logits."""
    scale: float = 1.0
    """Multiplies the weights last."""
    groups: int = 1
    top_groups: int = 1
    """The experts form equal consecutive groups, and a token chooses within this many."""
    group_best: int = 1
    """A group's score is the sum of this many of its experts' best."""
    bias: bool = False
    """An expert bias is added to the scores for the choice alone. No gradient moves it."""
    shared_width: int = 0
    """Of an MLP without biases that every token passes."""
    shared_gate: bool = False
    """Multiplies that MLP's output by a sigmoid of the input."""

    def __post_init__(self) -> None:
        sizes = (self.count, self.top_k, self.width, self.groups, self.top_groups)
        if not all(type(size) is int and 1 <= size <= 2**31 for size in sizes):
            raise InputError(f"no model can have {self!r:.200}; its sizes must be whole numbers from 1.")
        if self.top_k > self.count:
            raise InputError(f"a token cannot choose {self.top_k} of {self.count} experts; lower --moe-router-topk.")
        if self.top_groups == self.groups:
            # Keeping all groups is having none, and one model has one description.
            for name in ("groups", "top_groups", "group_best"):
                object.__setattr__(self, name, 1)
        size = self.count // self.groups
        if self.count % self.groups or self.top_groups > self.groups or size * self.top_groups < self.top_k:
            raise InputError(
                f"a token cannot choose {self.top_k} of {self.count} experts within {self.top_groups} of {self.groups} "
                "equal groups; change --moe-router-num-groups or --moe-router-group-topk."
            )
        if not 1 <= self.group_best <= size:
            raise InputError(
                f"a group of {size} experts cannot be scored by its best {self.group_best}; "
                "keep --moe-router-group-topk at or below --moe-router-topk."
            )
        if self.shared_gate and not self.shared_width:
            raise InputError("--moe-shared-expert-gate needs --moe-shared-expert-intermediate-size; add that.")


@dataclass(frozen=True)
class Balancing:
    """How training spreads tokens over the experts. Each loss is a coefficient; they differ in their sets of tokens."""

    aux_loss: float = 0.0
    """Over each run of `samples` consecutive samples of a step."""
    seq_aux_loss: float = 0.0
    """Over each row."""
    global_aux_loss: float = 0.0
    """Over the whole step."""
    pooled_aux_loss: float = 0.0
    """That of `transformers`: over the sets of `aux_loss`, with all layers pooled, and not divided by `top_k`."""
    samples: int = 1
    z_loss: float = 0.0
    bias_rate: float = 0.0
    """How far each step moves the expert bias."""

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise InputError(f"a balancing loss cannot be taken over {self.samples} samples.")

    @property
    def has_sets(self) -> bool:
        """Whether `samples` counts."""
        return bool(self.aux_loss or self.pooled_aux_loss)


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. A head's queries and keys have `head_dim` channels: plain ones, then rotated."""

    query_rank: int
    """0 if one projection makes the queries."""
    key_value_rank: int
    rotated_dim: int
    value_dim: int
    norm_eps: float | None = 1e-6
    """Of the norms on the two latents; None if there are none."""
    interleaved: bool = True
    """The rotated channels pair with their neighbours, in the logical tensors as in the files."""

    def __post_init__(self) -> None:
        sizes = (self.key_value_rank, self.rotated_dim, self.value_dim, self.query_rank or 1)
        if not all(type(size) is int and 1 <= size <= 2**31 for size in sizes):
            raise InputError(f"no model can have {self!r:.200}; its sizes must be whole numbers from 1.")
        if self.rotated_dim % 2:
            raise InputError(f"{self.rotated_dim} channels cannot rotate in pairs; make --qk-pos-emb-head-dim even.")


@dataclass(frozen=True)
class Delta:
    """Gated-delta linear attention."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4
    """Of the causal convolution on queries, keys and values."""

    def __post_init__(self) -> None:
        sizes = (self.key_heads, self.value_heads, self.key_dim, self.value_dim, self.taps)
        if not all(type(size) is int and 1 <= size <= 2**20 for size in sizes):
            raise InputError(f"no model can have {self!r:.200}; its sizes must be whole numbers from 1.")
        if self.value_heads % self.key_heads:
            raise InputError(
                f"{self.value_heads} value heads of linear attention cannot share {self.key_heads} key heads; "
                "set --linear-num-key-heads to a divisor of --linear-num-value-heads."
            )

    @property
    def group(self) -> int:
        """The value heads that share a head of queries and keys."""
        return self.value_heads // self.key_heads

    @property
    def widths(self) -> list[int]:
        """The channels of the queries, the keys and the values."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]

    @property
    def state(self) -> tuple[int, int, int]:
        """The shape of what a sequence carries from token to token."""
        return self.value_heads, self.key_dim, self.value_dim
