"""Users' models with a map for tensor parallelism. Nothing in them divides evenly."""

import torch
import torch.nn.functional as F
from torch import nn

from anyshard import CutPoint, Task
from anyshard.model.split_modules.plan import Split
from tests.support.tasks import Words, pad, scored

WIDTH, HEADS, KV_HEADS, HEAD = 10, 6, 2, 4


class Attention(nn.Module):
    """Packed projections, shared key-value heads, a norm and a gain for each head, and dropout on the scores."""

    def __init__(self, dropout):
        super().__init__()
        self.heads, self.kv_heads, self.dropout = HEADS, KV_HEADS, dropout
        self.qkv, self.out = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD), nn.Linear(HEADS * HEAD, WIDTH)
        self.query_norm, self.gains = nn.RMSNorm(HEAD), nn.Parameter(torch.ones(HEADS))
        self.register_buffer("slopes", torch.linspace(0.5, 1.5, HEADS), persistent=False)

    def reset_parameters(self):
        nn.init.uniform_(self.gains, 0.5, 1.5)
        self.slopes = torch.linspace(0.5, 1.5, HEADS)

    def forward(self, x):
        heads = F.pad(self.qkv(x), (0, 0, 0, 7 - x.shape[1])).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        q = self.query_norm(q) * (self.gains * self.slopes)[:, None, None]
        y = F.scaled_dot_product_attention(q, k.tanh(), v, None, self.dropout * self.training, True, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2)[:, : x.shape[1]])


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Parameter(torch.empty(3, 2 * 5, WIDTH)), nn.Parameter(torch.empty(3, WIDTH, 5))
        self.reset_parameters()

    def reset_parameters(self):
        for weight in (self.gate_up, self.down):
            nn.init.trunc_normal_(weight, std=0.3)

    def forward(self, x, weights):
        gate, up = torch.einsum("bth,eih->btei", x, self.gate_up).chunk(2, -1)
        return torch.einsum("btei,ehi,bte->bth", F.silu(gate) * up, self.down, weights)


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.cut, self.norm, self.attention = CutPoint(), nn.LayerNorm(WIDTH), Attention(dropout)
        self.up, self.middle, self.down = nn.Linear(WIDTH, 13), nn.LayerNorm(13), nn.Linear(13, WIDTH)
        self.router, self.experts = nn.Linear(WIDTH, 3), Experts()

    def forward(self, x):
        x = self.cut(x)
        x = x + self.attention(self.norm(x))
        x = x + self.down(self.middle(F.gelu(self.up(x))))
        return x + self.experts(x, self.router(x).softmax(-1))


class Decoder(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, WIDTH, padding_idx=9), nn.Linear(WIDTH, 11)
        self.head.weight = self.embedding.weight
        self.blocks, self.cut = nn.Sequential(Block(dropout), Block(dropout)), CutPoint()

    def forward(self, tokens, labels):
        logits = self.head(self.cut(self.blocks(self.embedding(tokens)))) / 4
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


DECODER = {
    "embedding": 0,
    "*.qkv": Split(0, granule=HEAD, parts=(HEADS, KV_HEADS, KV_HEADS)),
    "*.out": Split(1, granule=HEAD),
    **dict.fromkeys(("*.heads", "*.gains", "*.slopes", "*.up"), 0),
    "*.kv_heads": Split(0, serves=HEADS // KV_HEADS),
    "*.middle": Split(0, whole=True),
    "blocks.?.down": 1,
    "*.experts": Split(None, summed=True),
    "*.experts.gate_up": Split(1, parts=2),
    "*.experts.down": 2,
}


def decoder_on_meta(dropout=0.2):
    with torch.device("meta"):
        return Decoder(dropout)


def decoder_task(model=decoder_on_meta, **changes):
    options = {"valid_dataset": Words(9), "collate": pad, "loss_weight": scored, "shuffle": False}
    return Task(model, Words(), **options | {"tensor_parallel": DECODER} | changes)


class Noise(nn.Module):
    def forward(self, x):
        """Its draws run over samples and channels at once."""
        return F.dropout(x.flatten(0, 1), 0.2, self.training).view_as(x) + torch.randn(x.shape) / 10


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(2, 10, 3), nn.GroupNorm(5, 10), Noise(), nn.ConvTranspose2d(10, 3, 3), nn.ReLU(True), CutPoint()),
        *(nn.Conv2d(3, 5, 1), nn.Dropout2d(0.2), nn.Softmax(1), nn.Conv2d(5, 2, 1)),
    )


def restore(model, images):
    return F.mse_loss(model(images), images)


def convolution_task():
    images = list(torch.randn(12, 2, 5, 5, generator=torch.Generator().manual_seed(0)))
    pairs = {"[01]": Split(0, granule=2), "1.num_groups": 0, "3": Split(0, granule=2)}
    splits = pairs | {"6": Split(0, whole=True), "9": Split(1, whole=True)}
    return Task(convolutions, images, valid_dataset=images, loss=restore, tensor_parallel=splits)
