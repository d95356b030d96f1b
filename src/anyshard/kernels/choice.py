"""Choosing a run's kernels. One that is particular to the device must first match its plain twin there, on all ranks.

The choice follows from the hardware and the flags, never from a timing, so that runs repeat exactly.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl

from anyshard.comm.group import Group
from anyshard.config.optimizer import PrecisionConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import InputError
from anyshard.kernels import compiled, fp8, logit_blocks
from anyshard.kernels.checks import WHOLE_ROW, Checker, trial_masks
from anyshard.kernels.cuda.attention import cudnn_route, flash_route, newer_flash
from anyshard.kernels.cuda.grouped import CutlassProducts
from anyshard.kernels.cuda.products import CudaProducts, fp8_multiply
from anyshard.kernels.demands import Demands
from anyshard.kernels.eager import adamw, attention, convolution, delta, pointwise, softmax
from anyshard.kernels.eager.experts import CpuGroupedProducts, CpuShuffling
from anyshard.kernels.eager.products import CpuProducts, can_pack, packed
from anyshard.kernels.interface import TITLES, AttentionRoute, GroupedFp8, Kernels, suits_everything
from anyshard.kernels.mask import AttentionMask
from anyshard.kernels.reference import REFERENCE
from anyshard.kernels.reference_experts import EmulatedFp8

TRITON, EAGER, EMULATED = "Triton", "PyTorch", "emulation"
_CUDNN_WINS_ON = (9, 10)
"""Major versions of cards. On an A100 the flash kernel is the faster."""
_HAS_CUTLASS_GROUPS = (9, 10)
_FIRST_WITH_FP8 = (8, 9)
_NARROWEST_FOR_FP8 = 1024


def choose_kernels(
    demands: Demands, device: torch.device, config: ParallelConfig, ranks: Group | None = None
) -> Kernels:
    """All of `ranks` call this together. Without them nothing is tried: that tells what a run would choose."""
    chooser = _Chooser(demands, device, config, ranks)
    kernels = chooser.with_fp8(chooser.with_attention(chooser.with_operations(chooser.plainest())))
    kernels = chooser.with_grouped_fp8(chooser.with_grouped(kernels))
    return dataclasses.replace(kernels, warnings=tuple(chooser.warnings))


def check_flag(device_type: str, config: ParallelConfig) -> None:
    """Refuse --kernels triton where it cannot run."""
    if config.kernels != "triton":
        return
    if problem := _triton_problem():
        raise InputError(f"--kernels triton needs Triton, which {problem}. Run `pip install triton`, or drop the flag.")
    if device_type == "cpu" and not _triton_interprets():
        raise InputError(
            "--kernels triton needs a GPU. To run those kernels on a CPU, slowly, start with TRITON_INTERPRET=1."
        )


def card_capability(device: torch.device) -> tuple[int, int]:
    """Return an NVIDIA card's compute capability, and zeros for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.version.cuda else (0, 0)


def _triton_problem() -> str | None:
    try:
        _triton_operations()
    except Exception as error:
        return f"cannot be loaded ({type(error).__name__}: {error})"
    return None


def _triton_interprets() -> bool:
    from anyshard.kernels.triton.tiles import INTERPRETED

    return bool(INTERPRETED)


def _triton_operations() -> dict[str, Any]:
    from anyshard.kernels.triton import (
        activation,
        adamw,
        convolution,
        delta,
        divergence,
        drawing,
        dropout,
        latent_rotation,
        norm,
        paged_attention,
        quantized_base,
        rotation,
        shuffling,
        softmax,
    )

    return {
        "add_norm": norm.add_norm,
        "split_heads": rotation.split_heads,
        "rotate_last": latent_rotation.rotate_last,
        "activate": activation.activate,
        "dropout": dropout.dropout,
        "softmax": softmax.Softmax,
        "divergence": divergence.Divergence,
        "convolve": convolution.convolve,
        "delta_rule": delta.delta_rule,
        "gated_norm": convolution.gated_norm,
        "adamw": adamw.adamw,
        "dequantize": quantized_base.dequantize,
        "shuffling": shuffling.Shuffling(),
        "paged_attention": paged_attention.paged_attention,
        "draw": drawing.draw,
    }


class _Chooser:
    def __init__(self, demands: Demands, device: torch.device, config: ParallelConfig, ranks: Group | None) -> None:
        check_flag(device.type, config)
        self._demands, self._device, self._config, self._ranks = demands, device, config, ranks
        self._checker, self._capability = Checker(demands, device), card_capability(device)
        self._newer_flash = newer_flash(self._capability[0])
        if ranks and device.type == "cuda" and ranks.size > 1:
            # Hosts may differ, and all ranks must try the same kernels in the same order.
            seen = ranks.gather_json([self._capability, self._newer_flash])
            self._capability = min(tuple(capability) for capability, _ in seen)
            self._newer_flash = self._newer_flash if all(name == self._newer_flash for _, name in seen) else None
        self.warnings: list[str] = []
        self._triton = config.kernels == "triton"
        if config.kernels == "auto" and device.type != "cpu":
            problem = _triton_problem()
            self._triton = self._passes("Triton", lambda: problem) and not problem

    def plainest(self) -> Kernels:
        """Return kernels that need no check."""
        on_cpu, reference = self._device.type == "cpu", self._config.kernels == "reference"
        names = dict.fromkeys(self._demands.operations, "reference" if reference else EAGER)
        if reference:
            return dataclasses.replace(REFERENCE, names=names)
        return Kernels(
            products=CpuProducts() if on_cpu else REFERENCE.products,
            add_norm=pointwise.add_norm,
            split_heads=pointwise.split_heads,
            rotate_last=REFERENCE.rotate_last,
            activate=pointwise.activate,
            dropout=pointwise.dropout,
            softmax=softmax.Softmax,
            logit_blocks=logit_blocks.CACHED if on_cpu else logit_blocks.COPIED,
            adamw=adamw.adamw,
            attention_routes=(AttentionRoute(EAGER, suits_everything, attention.attention),),
            grouped=CpuGroupedProducts() if on_cpu else REFERENCE.grouped,
            shuffling=CpuShuffling() if on_cpu else REFERENCE.shuffling,
            convolve=convolution.convolve,
            delta_rule=delta.delta_rule,
            gated_norm=convolution.gated_norm,
            pack=packed if on_cpu and can_pack(self._demands.dtype) else None,
            names=names,
        )

    def with_operations(self, kernels: Kernels) -> Kernels:
        names, changes = dict(kernels.names), dict[str, Any]()
        for operation, name, kernel in self._candidates():
            check = partial(self._checker.operation, operation, kernel)
            if operation in names and self._passes(f"the {name} kernel for {TITLES[operation]}", check):
                names[operation], changes[operation] = name, kernel
        if "softmax" in changes and ("divergence" in changes or "divergence" not in names):
            changes["logit_blocks"] = logit_blocks.IN_PLACE
        if self._config.compile:
            for operation in compiled.OPERATIONS:
                if operation in names and operation not in changes:
                    names[operation], changes[operation] = "torch.compile", compiled.compiled(operation)
        return dataclasses.replace(kernels, names=names, **changes)

    def with_attention(self, kernels: Kernels) -> Kernels:
        """Take the routes that some mask of the run would reach. The last resort takes what they leave."""
        a, row_length = self._demands.architecture, self._demands.row_length
        if not (a and row_length):
            return kernels
        empty = partial(torch.empty, 0, a.num_heads, dtype=self._demands.dtype, device="meta")
        query, value = empty(a.head_dim), empty(a.value_dim)
        masks = trial_masks(self._demands, self._device if self._ranks else query.device)
        routes, names = [], dict.fromkeys(masks, kernels.attention_routes[-1].name)
        for route, on_trial in zip(self._routes(row_length), self._routes(WHOLE_ROW, on_trial=True)):
            reached = {kind: mask for kind, mask in masks.items() if on_trial.suits(query, value, mask)}
            if reached and (name := self._try_route(on_trial, list(reached.values()))):
                routes.append(route._replace(name=name))
                names |= dict.fromkeys(reached, name)
                masks = {kind: mask for kind, mask in masks.items() if kind not in reached}
        return dataclasses.replace(
            kernels, attention_routes=(*routes, *kernels.attention_routes), attention_names=names
        )

    def with_fp8(self, kernels: Kernels) -> Kernels:
        precision = self._demands.precision
        if not (precision and precision.uses_fp8):
            return kernels
        plain = _emulated_fp8(precision, torch.float32 if self._device.type == "cpu" else self._demands.dtype)
        chosen, names = plain, {"fp8": EMULATED}
        if self._capability >= _FIRST_WITH_FP8 and self._config.kernels != "reference":
            native = dataclasses.replace(plain, multiply=fp8_multiply, storage=None, narrowest=_NARROWEST_FOR_FP8)
            if self._passes("the cuBLAS kernel for FP8 products", lambda: self._checker.fp8(native)):
                chosen, names = native, {"fp8": "cuBLAS"}
        if self._triton:
            from anyshard.kernels.triton.fp8 import cast

            fused = dataclasses.replace(chosen, cast=cast)
            if self._passes("the Triton kernel for FP8 casts", lambda: self._checker.fp8(fused)):
                chosen, names = fused, names | {"fp8_cast": TRITON}
        return dataclasses.replace(kernels, fp8=chosen, names={**kernels.names, **names})

    def with_grouped(self, kernels: Kernels) -> Kernels:
        if "grouped" not in kernels.names:
            return kernels
        grouped, name, major = kernels.grouped, kernels.names["grouped"], self._capability[0]
        if self._triton:
            from anyshard.kernels.triton.grouped import GroupedProducts

            ours = GroupedProducts(major, steady=self._config.deterministic)
            if self._passes("the Triton kernel for expert products", partial(self._checker.operation, "grouped", ours)):
                grouped, name, kernels = ours, TRITON, dataclasses.replace(kernels, pack=None)
        # It takes only large groups, so the rounding of a row would depend on how many others there are.
        allowed = self._config.kernels == "auto" and not self._config.deterministic
        if allowed and major in _HAS_CUTLASS_GROUPS and self._demands.dtype == torch.bfloat16:
            both = CutlassProducts(grouped)
            if self._passes(
                "the CUTLASS kernel for expert products", partial(self._checker.operation, "grouped", both)
            ):
                grouped, name = both, f"CUTLASS and {name}"
        return dataclasses.replace(kernels, grouped=grouped, names={**kernels.names, "grouped": name})

    def with_grouped_fp8(self, kernels: Kernels) -> Kernels:
        if not (kernels.fp8 and "grouped" in kernels.names):
            return kernels
        storage, name = kernels.fp8.storage or fp8.wide_type(self._demands.dtype), EMULATED
        chosen: GroupedFp8 = EmulatedFp8(kernels.grouped, storage)
        if self._triton and (self._capability >= _FIRST_WITH_FP8 or self._device.type == "cpu"):
            from anyshard.kernels.triton import grouped_fp8

            native = grouped_fp8.GroupedFp8(self._capability[0])
            check = partial(self._checker.grouped_fp8, native, kernels.fp8.gradient_format)
            if self._passes("the Triton kernel for FP8 expert products", check):
                chosen, name = native, TRITON
        return dataclasses.replace(kernels, grouped_fp8=chosen, names={**kernels.names, "grouped_fp8": name})

    def _candidates(self) -> Iterator[tuple[str, str, Any]]:
        if self._device.type != "cpu" and self._config.kernels != "reference":
            yield "products", "cuBLAS", CudaProducts()
        if self._triton:
            yield from ((operation, TRITON, kernel) for operation, kernel in _triton_operations().items())

    def _routes(self, row_length: int, on_trial: bool = False) -> Iterator[AttentionRoute]:
        major = self._capability[0]
        # The libraries' backward passes add with atomics, in no fixed order.
        if self._config.kernels == "auto" and major >= 8 and not self._config.deterministic:
            if major in _CUDNN_WINS_ON:
                yield cudnn_route(row_length, major, or_flash=not on_trial)
            yield flash_route()
        if self._triton:
            from anyshard.kernels.triton.attention import triton_route

            yield triton_route(major)

    def _try_route(self, route: AttentionRoute, masks: list[AttentionMask]) -> str | None:
        """Return the name of the kernel behind the route, if it passes."""

        def check() -> str | None:
            return self._checker.attention(route.attend, masks)

        if route.name == "flash" and (newer := self._newer_flash):
            if self._passes(f"the {newer} kernel for attention", lambda: _activate(newer) or check()):
                return newer
            restore_flash_attention_impl(False)
        return route.name if self._passes(f"the {route.name} kernel for attention", check) else None

    def _passes(self, what: str, check: Callable[[], str | None]) -> bool:
        """Ranks must agree: they cut logits alike, and replicas' weights stay equal only under the same rounding."""
        if self._ranks is None:
            return True
        problem = check()
        if not self._ranks.all_reduce(torch.tensor([int(problem is not None)])).item():
            return True
        rank, problem = next((rank, text) for rank, text in enumerate(self._ranks.gather_json(problem)) if text)
        where = f" on rank {self._ranks.ranks[rank]}" if self._ranks.size > 1 else ""
        self.warnings.append(f"{what}{where} {problem.rstrip('.')}; a slower kernel takes its place.")
        return False


def _activate(flash: str) -> str | None:
    try:
        activate_flash_attention_impl(flash)
    except Exception as error:
        return f"cannot be loaded: {error}"
    return None


def _emulated_fp8(precision: PrecisionConfig, dtype: torch.dtype) -> fp8.Fp8:
    kept = precision.first_last_layers_bf16
    return fp8.Fp8(
        fp8.cast,
        fp8.emulated_multiply,
        storage=fp8.wide_type(dtype),
        gradient_format=fp8.E4M3 if precision.fp8_format == "e4m3" else fp8.E5M2,
        weight_gradients=not precision.no_fp8_wgrad,
        first_layers_kept=precision.num_layers_at_start_in_bf16 if kept else 0,
        last_layers_kept=precision.num_layers_at_end_in_bf16 if kept else 0,
    )
