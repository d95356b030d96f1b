"""What a run will ask of its kernels, which decides the ones to choose and the shapes to try them on."""

from dataclasses import dataclass

import torch

from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import PrecisionConfig


@dataclass(frozen=True)
class Demands:
    architecture: Architecture | None
    """None for a user's own model, which takes only the optimizer's kernel."""
    dtype: torch.dtype
    row_length: int | None = None
    """None for a generator, which attends to its cache and has no loss."""
    prefixes: bool = False
    trees: bool = False
    strips: bool = False
    """Whether context-parallel ranks may run out of heads."""
    adamw: bool = False
    precision: PrecisionConfig | None = None
    """For its FP8 flags."""
    distillation: float | None = None
    """The beta of its divergence, if it has a teacher."""

    @property
    def operations(self) -> list[str]:
        """The fields of `Kernels` that the run calls, but for attention and FP8."""
        a, names = self.architecture, []
        if a:
            names += ["products", "add_norm", "activate"]
            if a.positions == "rope" or a.qk_norm:
                names.append("rotate_last" if a.latent else "split_heads")
            if a.experts:
                names += ["grouped", "shuffling"]
        if a and a.delta:
            names += ["convolve", "delta_rule", "gated_norm"]
        if a and self.row_length is None:
            names += ["paged_attention", "draw"]
        if a and self.row_length:
            names.append("softmax")
            if a.hidden_dropout or a.embedding_dropout or (a.lora and a.lora.dropout):
                names.append("dropout")
        if a and a.lora and a.lora.base_bits:
            names.append("dequantize")
        if self.distillation is not None:
            names.append("divergence")
        if self.adamw:
            names.append("adamw")
        return names
