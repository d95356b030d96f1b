"""The flags that make a mixture of experts out of a dense checkpoint."""

import dataclasses
from dataclasses import dataclass

from anyshard.config.architecture import Architecture
from anyshard.config.experts import ExpertConfig
from anyshard.config.fields import Section, flag
from anyshard.errors import InputError


@dataclass(frozen=True)
class UpcyclingConfig(Section):
    """Upcycling"""

    moe_use_upcycling: bool = flag(
        False, "Start a new run whose experts are copies of a dense checkpoint's MLPs. A restart resumes that run."
    )
    moe_upcycling_granularity: int | None = flag(
        None, "Cut each MLP into this many experts. Default: as --moe-ffn-hidden-size implies, or 1.", low=1
    )

    def check(self) -> None:
        if (self.moe_upcycling_granularity or 1) > 1 and not self.moe_use_upcycling:
            raise InputError("--moe-upcycling-granularity has no effect without --moe-use-upcycling; add that.")

    def applied_to(self, stored: Architecture, flags: ExpertConfig, adapters: bool) -> Architecture:
        """Return the mixture that a stored dense model becomes, if the flags ask for one."""
        if not self.moe_use_upcycling or stored.experts:
            return stored
        if not flags.is_mixture:
            raise InputError("--moe-use-upcycling needs --num-experts of 2 or more; add that.")
        if adapters:
            raise InputError(
                "--moe-use-upcycling cannot go with LoRA, which would freeze the new routers. Drop --lora-rank, and "
                "merge any stored adapters with `anyshard checkpoint convert --merge-lora`."
            )
        dense, granularity = stored.ffn_hidden_size, self.moe_upcycling_granularity
        width = flags.moe_ffn_hidden_size or dense // (granularity or 1)
        if not width or dense % width or granularity not in (None, dense // width):
            raise InputError(
                f"the model's MLPs of {dense} channels cannot be cut into {granularity or 'equal'} experts of {width}; "
                "change --moe-upcycling-granularity or --moe-ffn-hidden-size."
            )
        if (flags.num_experts or 1) % (dense // width):
            raise InputError(
                f"each copy of an MLP becomes {dense // width} experts; make --num-experts a multiple of that."
            )
        mixture = dataclasses.replace(flags, moe_ffn_hidden_size=width).with_experts(stored)
        return dataclasses.replace(mixture, family=None)

    def means_an_expert(self, ffn_hidden_size: int | None, stored: Architecture) -> bool:
        """On Megatron's line for upcycling, --ffn-hidden-size is the width of an expert."""
        return self.moe_use_upcycling and stored.experts is not None and ffn_hidden_size == stored.experts.width
