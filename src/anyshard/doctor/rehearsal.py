"""A few steps of a shrunken copy of the model, under the run's layout and kernels, and plainly in one process."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch

from anyshard.checkpoint.initial import Initializer
from anyshard.comm.mesh import Mesh
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture
from anyshard.config.fields import defaults_tagged
from anyshard.config.layers import Latent
from anyshard.config.parallel import ParallelConfig
from anyshard.data.sample import Row, Sample
from anyshard.doctor.finding import Finding
from anyshard.engine.engine import Engine
from anyshard.engine.loader import micro_batches
from anyshard.kernels.choice import choose_kernels
from anyshard.kernels.interface import Kernels
from anyshard.kernels.reference import REFERENCE
from anyshard.layout.grid import Layout
from anyshard.layout.specs import tied_ranks
from anyshard.model.tensors import model_tensors
from anyshard.model.transformer import Transformer
from anyshard.objectives.causal import CrossEntropy, for_training
from anyshard.optim.update import Rates
from anyshard.run.kernel_choice import demands_of
from anyshard.run.plan import RunPlan

_STEPS = 3
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.05}


def shrunken(architecture: Architecture, tp: int) -> Architecture:
    """Keep the layers, heads, experts and every switch, which decide how a model is split. Make all widths small."""
    a, length = architecture, max(24, 2 * tp + 1)
    turned = {width: int(width * a.rotary_fraction) for width in (8, 16, 32, 64) if width < a.head_dim}
    head_dim = next((w for w, n in turned.items() if a.positions != "rope" or (n and n % 2 == 0)), a.head_dim)
    rotated, latent, experts, scaling = int(head_dim * a.rotary_fraction), a.latent, a.experts, a.rope_scaling
    if latent:
        latent = Latent(min(latent.query_rank, 16), 16, 8, 16, latent.norm_eps, latent.interleaved)
        head_dim, rotated = 24, latent.rotated_dim
    if experts:
        experts = dataclasses.replace(experts, width=max(8, tp), shared_width=experts.shared_width and max(13, tp))
    if scaling and scaling.kind == "longrope":
        # Some sequences are then long, and some short.
        short, long = scaling.short_factors[: rotated // 2], scaling.long_factors[: rotated // 2]
        scaling = dataclasses.replace(scaling, short_factors=short, long_factors=long, original_positions=length // 2)
    return dataclasses.replace(
        a, hidden_size=32, ffn_hidden_size=max(41, tp), head_dim=head_dim, vocab_size=max(131, tp),
        max_positions=length, sliding_window=a.sliding_window and 7, token_types=0,
        latent=latent, experts=experts, rope_scaling=scaling,
        delta=a.delta and dataclasses.replace(a.delta, key_dim=16, value_dim=16),
        lora=a.lora and dataclasses.replace(a.lora, tokens=(1,) if a.lora.tokens else ()),
        **defaults_tagged(a, "heads"),
    )  # fmt: skip


def check_layout(plan: RunPlan, world: World) -> Iterator[Finding]:
    layout, architecture = plan.execution.layout, shrunken(plan.architecture, plan.execution.layout.tp)
    # Compiling would take longer than all the rest.
    parallel = dataclasses.replace(plan.execution.parallel, compile=False, ddp_bucket_size=5000)
    # FP8's rounding would hide a fault of the layout.
    demands = dataclasses.replace(
        demands_of(plan), architecture=architecture, row_length=architecture.max_positions, precision=None
    )
    size = min(plan.execution.micro_batch_size, 2)
    count = min(plan.batch_sizes.final, size * layout.dp * layout.pp + 1)
    # Through many layers, large updates would magnify the rounding of 16 bits beyond the tolerance.
    lr = 1e-3 * min(1, 6 / architecture.num_layers)

    def steps(mesh: Mesh, config: ParallelConfig, dtype: torch.dtype, size: int, kernels: Kernels) -> list[float]:
        model = Transformer(architecture, architecture.max_positions, str(dtype).removeprefix("torch."))
        engine = Engine(model, mesh, config, plan.config.optimizer, kernels)
        engine.load(Initializer(0, 0.1).new_model(architecture))
        samples, figures = _Made(architecture), []
        for step in range(_STEPS):
            batches = micro_batches(samples, range(step * count, (step + 1) * count), mesh, size, 0, step)
            result = engine.train_step(
                batches, for_training(CrossEntropy(), architecture), Rates(lr, lr, 0.01), step + 1
            )
            figures += [result.metrics["loss"], result.grad_norm]
        engine.parameters.settle()
        return figures

    alone = Mesh(Layout(layer_split=(architecture.num_layers,)), world.device)
    plainly = None if world.rank else steps(alone, ParallelConfig(), torch.float32, count, REFERENCE)
    expected = world.host.broadcast_json(plainly, 0)
    with contextlib.closing(
        world.mesh(layout, tied_ranks(model_tensors(architecture).values(), layout), sharding=parallel)
    ) as mesh:
        for dtype in dict.fromkeys((torch.float32, plan.dtype)):
            kernels = choose_kernels(dataclasses.replace(demands, dtype=dtype), world.device, parallel, world.host)
            figures = steps(mesh, parallel, dtype, size, kernels)
            gaps = [abs(value / wanted - 1) for value, wanted in zip(figures, expected)]
            gap = max(world.host.gather_json(max(gap if math.isfinite(gap) else math.inf for gap in gaps)))
            what = f"{_STEPS} steps of a shrunken copy under {layout} in {str(dtype).removeprefix('torch.')}"
            if gap <= _TOLERANCES[dtype]:
                yield Finding("layout", "ok", f"{what} match one process: loss and gradient norm within {gap:.1g}")
            else:
                text = (
                    f"{what} differ from one process by {gap:.2g}, more than {_TOLERANCES[dtype]:g}; do not trust it."
                )
                yield Finding("layout", "failed", text)


@dataclasses.dataclass(frozen=True)
class _Made:
    """Random rows of unequal lengths, of two segments each, with some positions unscored."""

    architecture: Architecture

    def __getitem__(self, number: int) -> Sample:
        length, random = self.architecture.max_positions, np.random.default_rng(number)
        tokens, places = random.integers(self.architecture.vocab_size, size=length + 1), np.arange(length)
        border, end = random.integers(1, length // 2), length - random.integers(3)
        segments, positions = (1 + (places >= border)) * (places < end), places - border * (places >= border)
        weights = (random.random(length) < 0.8).astype(np.float32)
        return Sample((Row(tokens[:-1], tokens[1:], weights, segments, positions, np.zeros_like(places)),))
