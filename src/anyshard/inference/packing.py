"""A second copy of a generator's matrices, in the order that a CPU reads fastest."""

from collections.abc import Callable

from torch import Tensor

from anyshard.config.architecture import Architecture
from anyshard.config.environment import usable_memory
from anyshard.model.expert_linear import ExpertLinear
from anyshard.model.hosted.stages import HostedStages
from anyshard.model.linear import Linear
from anyshard.model.stages import TransformerStages

_SHARE_OF_MEMORY = 0.2


def has_room_to_pack(architecture: Architecture, weight_bytes: int, element_bytes: int) -> bool:
    """weight_bytes: of all the ranks."""
    if (lora := architecture.lora) and lora.base_bits:
        # The copy is not quantised.
        weight_bytes *= 8 * element_bytes // lora.base_bits
    return weight_bytes < _SHARE_OF_MEMORY * usable_memory()


def pack_matrices(model: TransformerStages | HostedStages, packed: Callable[[Tensor], Tensor]) -> None:
    for stage in model.stages.values():
        for module in stage.modules():
            if isinstance(module, Linear | ExpertLinear):
                module.pack(packed)
        if stage.heads and stage.heads.vocabulary:
            stage.heads.vocabulary.weight.packed = packed(stage.heads.vocabulary.weight.parameter)
