"""Which parts of a model have LoRA adapters, what else trains, and how the frozen rest is held."""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from anyshard.config.records import later_field
from anyshard.errors import InputError

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Adapter:
    """The adapter of one projection."""

    module: str
    """Its logical name, such as layers.3.query."""
    rank: int
    alpha: float | None = None
    """None for that of the whole `Lora`."""
    down_of: str | None = None
    """The projection whose A it shares. Where transformers fuses several, PEFT gives them one adapter."""

    @property
    def down(self) -> str:
        return f"{self.down_of or self.module}.lora_a"

    @property
    def up(self) -> str:
        return f"{self.module}.lora_b"


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters on the named projections of every layer. All other block weights are frozen."""

    rank: int
    alpha: float
    dropout: float = 0.0
    targets: tuple[str, ...] = ("query", "key", "value", "attention_output", "gate", "up", "down")
    tokens: tuple[int, ...] = later_field((), version=2)
    """The ids whose rows of the embedding and the output matrix train too, since the base has never seen them."""
    _: KW_ONLY
    adapters: tuple[Adapter, ...] = later_field((), version=5)
    """Every adapter, where `rank` and `targets` cannot say what a PEFT folder holds."""
    rank_stabilized: bool = later_field(False, version=5)
    """rsLoRA: a term is scaled by alpha / sqrt(rank), not by alpha / rank."""
    trained: tuple[str, ...] = later_field((), version=5)
    """The logical tensors that train whole beside the adapters."""
    base_bits: int | None = later_field(None, version=5)
    """Devices hold the frozen matrices of the blocks in 4 or 8 bits."""

    def __post_init__(self) -> None:
        if self.base_bits not in (None, 4, 8) or 0 in (self.rank, *(each.rank for each in self.adapters)):
            raise InputError("the model's adapters have a rank of 0, or a base of other than 4 or 8 bits.")

    def adapter(self, module: str, targeted: bool = True) -> Adapter | None:
        """Return a projection's adapter. targeted: whether `targets` ask for one."""
        if self.adapters:
            return self._by_module.get(module)
        return Adapter(module, self.rank) if targeted else None

    def aims_at(self, names: Sequence[str]) -> bool:
        return any(name in self.targets for name in names)

    def scale(self, adapter: Adapter) -> float:
        alpha = self.alpha if adapter.alpha is None else adapter.alpha
        return alpha / (math.sqrt(adapter.rank) if self.rank_stabilized else adapter.rank)

    @property
    def base(self) -> "Lora | None":
        """What is left of it in a model without the adapters: at most the quantisation."""
        if not self.base_bits:
            return None
        return replace(self, targets=(), tokens=(), adapters=(), trained=())

    @functools.cached_property
    def _by_module(self) -> dict[str, Adapter]:
        return {adapter.module: adapter for adapter in self.adapters}
