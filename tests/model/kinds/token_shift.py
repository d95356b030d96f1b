"""A kind of sublayer that anyshard lacks: each channel blends a token with the one before it."""

from dataclasses import dataclass

import torch

from anyshard.config.records import read_record
from anyshard.layout.specs import Dim, TensorSpec
from anyshard.model.linear import Linear, linear_tensors
from anyshard.model.sublayer import Sublayer, Work


@dataclass(frozen=True)
class Settings:
    channels: int
    penalty: float = 0.0
    meets: bool = False
    """Holds a collective among the DP ranks in each pass, as sharded weights and experts do."""


def settings_of(a, layer):
    return read_record(Settings, dict(a.block_spec(layer).mixer.settings))


def channels_of(a, layer):
    return Dim(settings_of(a, layer).channels, "tp", name="shifted channels")


class TokenShift(Sublayer):
    output_name, terms = "shift_out", ("shift_penalty", "shift_layers")

    @staticmethod
    def tensors(a, layer):
        prefix, width, channels = f"layers.{layer}.", Dim(a.hidden_size), channels_of(a, layer)
        return [
            *linear_tensors(a, prefix + "shift_in", channels, width, bias=True),
            TensorSpec(prefix + "shift_share", (channels,), "gain", "ones"),
            *linear_tensors(a, prefix + "shift_out", width, channels, bias=True),
        ]

    @staticmethod
    def work(a, layer, seq_length, layout):
        return Work(activations=3 * channels_of(a, layer).widest(layout))

    def __init__(self, builder, layer):
        super().__init__(builder, layer)
        self.settings, self.mesh = settings_of(builder.architecture, layer), builder.mesh
        self.into = Linear(builder, [f"layers.{layer}.shift_in"], layer)
        self.share = builder.param(f"layers.{layer}.shift_share")
        self.out = Linear(builder, [f"layers.{layer}.shift_out"], layer)

    def forward(self, x, context):
        if self.settings.meets:
            self.mesh.batch.all_reduce(torch.ones(1))
        own = self.into(x, context).tanh()
        earlier = own.roll(1, dims=0) * (context.batch.positions > 0)[:, None]
        mixed = own + self.share.parameter * earlier
        context.add_metric(self, "shift_layers", torch.tensor(len(x) / self.mesh.tp.size))
        mixed = context.add_loss(self, "shift_penalty", self.settings.penalty * mixed.square().sum(), mixed)
        return self.out(mixed, context)
