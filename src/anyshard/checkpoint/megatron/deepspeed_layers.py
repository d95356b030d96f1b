"""The layers of Megatron-DeepSpeed's pipeline: each has a numbered slot, and a file per tensor-parallel rank."""

from collections.abc import Mapping

from anyshard.store.paths import AnyPath

EMBEDDING_SLOT = 1
_TIED_EMBEDDING = "tied_modules.embed."


def layer_path(folder: AnyPath, slot: int, tp_rank: int) -> AnyPath:
    return folder / f"layer_{slot:02d}-model_{tp_rank:02d}-model_states.pt"


def slot_prefixes(folder: AnyPath, layers: int, tied: bool, dialect: str) -> dict[int, str]:
    """Return, for each slot that has weights, what Megatron-LM puts before the keys in its file."""

    def has_file(slot: int) -> bool:
        return any(folder.glob(f"layer_{slot:02d}-model_*-model_states.pt"))

    # BigScience transposes in a slot before the blocks and one after them. Microsoft's fork stopped that in 2023.
    compact = has_file(2) or (dialect != "bigscience" and not has_file(layers + 4))
    first_block, final_norm = (2, layers + 2) if compact else (3, layers + 4)
    prefixes = {EMBEDDING_SLOT: "embedding."}
    prefixes |= {first_block + layer: f"encoder.layers.{layer}." for layer in range(layers)}
    prefixes[final_norm] = "encoder.final_layernorm."
    if not tied:
        prefixes[final_norm + 1] = "output_layer."
    return {slot: "language_model." + prefix for slot, prefix in prefixes.items()}


def key_in_slot(prefix: str, name: str) -> str:
    """Return Megatron-LM's key for a name in a layer's file."""
    return prefix + name.removeprefix("lm_head.")


def key_of_parameter(name: str, prefixes: Mapping[int, str]) -> str:
    """Return Megatron-LM's key for the name under which DeepSpeed's engine knows a parameter."""
    slot, _, rest = name.partition(".")
    if name.startswith(_TIED_EMBEDDING):
        slot, rest = str(EMBEDDING_SLOT), name.removeprefix(_TIED_EMBEDDING)
    if slot.isdecimal() and int(slot) in prefixes:
        return key_in_slot(prefixes[int(slot)], rest)
    return name.removeprefix("module.")
