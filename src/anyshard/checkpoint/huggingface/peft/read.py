"""Opening a PEFT folder as a checkpoint: its base model with those adapters."""

import dataclasses
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from anyshard.checkpoint.base import LINK, hub_name_of, unchecked
from anyshard.checkpoint.huggingface.files import (
    _ASSETS,
    _HUB_NAME,
    _VOCABULARIES,
    CONFIG,
    PROCESSOR_FILES,
    read_assets,
)
from anyshard.checkpoint.huggingface.peft.adapters import Translation
from anyshard.checkpoint.huggingface.peft.config import ADAPTER_CONFIG, PeftConfig, read_config
from anyshard.checkpoint.huggingface.peft.contents import WEIGHT_FILES, read_contents
from anyshard.checkpoint.huggingface.peft.names import names_of
from anyshard.checkpoint.huggingface.peft.weights import Changes
from anyshard.checkpoint.stored import Checkpoint, by_name
from anyshard.config.architecture import Architecture
from anyshard.config.lora import ALL_LINEAR, Adapter, Lora
from anyshard.config.lora_flags import all_targets
from anyshard.data.text.tokenizer_files import download_small
from anyshard.errors import InputError
from anyshard.model.tensors import model_tensors
from anyshard.store.paths import AnyPath, path_of

_ABOUT_THE_MODEL = (CONFIG, "generation_config.json", *PROCESSOR_FILES)
_HOW_TO_NAME_A_BASE = "Give it as --hf-model beside --load {folder}, or make {link} a symbolic link to it."


def adapter_folder(name_or_folder: str | AnyPath) -> AnyPath | None:
    """Return the folder of the adapters that this names, here or from the hub. None if it names something else."""
    folder, name = path_of(name_or_folder), _HUB_NAME.fullmatch(str(name_or_folder))
    if folder.exists() or not name:
        return folder if (folder / ADAPTER_CONFIG).is_file() else None
    try:
        folder = download_small(name["repository"], [CONFIG, ADAPTER_CONFIG], name["revision"])
    except Exception:
        # Opening it as a whole model falls back on the cache, or says what is wrong.
        return _cached(name)
    return _download(name) if (folder / ADAPTER_CONFIG).is_file() else None


def open_peft(folder: AnyPath, open_base: Callable[[str], Checkpoint], named_base: str | None = None) -> Checkpoint:
    """named_base: takes the place of the base that the folder names."""
    config = read_config(folder)
    base = _open_base(folder, config, open_base, named_base)
    names = names_of(base)
    contents = read_contents(folder, names)
    translation, changes = Translation(config, names), Changes(base, config, names, contents)
    translation.add(contents.pairs)
    changes.apply(translation.to_merge)
    if not (contents.pairs or contents.whole or contents.token_rows):
        raise InputError(f"{contents.file} holds no tensors; under DeepSpeed or FSDP, gather them before saving.")
    if fixed := [pair.written for pair, _ in translation.to_merge.values()]:
        more = f" and {len(fixed) - 2} more" if len(fixed) > 2 else ""
        logging.getLogger(__name__).warning(
            f"note: the adapters of {folder} on {', '.join(fixed[:2])}{more} are merged into the frozen weights. "
            "They count in full, and would not train further."
        )
    a = _with_adapters(changes, config, translation.adapters)
    own, specs = changes.pieces | by_name(translation.pieces), model_tensors(a)
    if missing := [name for name in specs if name not in own and name not in base.pieces]:
        raise InputError(f"neither {folder} nor its base {base.path} has {missing[0]}; merge them with PEFT.")
    pieces = {name: own.get(name) or base.pieces[name] for name in specs} | base.carried
    opened = Checkpoint("peft", folder, a, pieces, assets=_assets(folder, base), notes=base.notes)
    for name in own.keys() & specs.keys():
        if opened.shape(name) != specs[name].shape:
            shapes = f"{list(opened.shape(name))}, but its base {base.path} calls for {list(specs[name].shape)}"
            raise InputError(f"{contents.file} makes {name} {shapes}; check that the base is the right one.")
    return dataclasses.replace(opened, base=unchecked(base, [name for name in pieces if name not in own]))


def _open_base(
    folder: AnyPath, config: PeftConfig, open_base: Callable[[str], Checkpoint], named: str | None
) -> Checkpoint:
    advice = _HOW_TO_NAME_A_BASE.format(folder=folder, link=folder / LINK)
    place = named or _place_of_base(folder, config)
    if not place:
        raise InputError(f"{folder / ADAPTER_CONFIG} names no base model. {advice}")
    try:
        base = open_base(place)
    except InputError as error:
        raise InputError(f"the base model of the adapters in {folder} cannot be opened: {error} {advice}") from None
    if not base.pieces or base.transformer.lora:
        problem = "has adapters of its own" if base.pieces else "holds no weights"
        raise InputError(f"{base.path}, the base of the adapters in {folder}, {problem}; name a whole model. {advice}")
    return base


def _place_of_base(folder: AnyPath, config: PeftConfig) -> str | None:
    """A folder that holds a whole model beside the adapters is its own base, as it is for transformers."""
    if (folder / LINK).exists():
        return str(folder / LINK)
    if (folder / CONFIG).is_file() and any(
        file.name.startswith(("model", "pytorch_model")) for file in folder.iterdir()
    ):
        return str(folder)
    name = config.base_model_name_or_path
    if not name or path_of(name).exists():
        return name
    if isinstance(folder, Path) and (folder / name).exists():
        return str(folder / name)
    # The cache of another machine still tells the name.
    return hub_name_of(name) or (f"{name}@{config.revision}" if config.revision else name)


def _with_adapters(changes: Changes, config: PeftConfig, adapters: Sequence[Adapter]) -> Architecture:
    """List the adapters only where a rank and targets do not describe them."""
    a, leaves = changes.architecture, {adapter.module.rpartition(".")[2] for adapter in adapters}
    targets = tuple(sorted(leaves) if a.hosted else (name for name in all_targets(a) if name in leaves))
    plain = Lora(
        config.r, config.lora_alpha, config.lora_dropout, targets, changes.tokens,
        rank_stabilized=config.use_rslora, trained=tuple(sorted(changes.trained)),
    )  # fmt: skip
    for lora in [dataclasses.replace(plain, targets=(ALL_LINEAR,)), plain] if a.hosted else [plain]:
        names = model_tensors(dataclasses.replace(a, lora=lora))
        implied = {Adapter(name.removesuffix(".lora_b"), lora.rank) for name in names if name.endswith(".lora_b")}
        if implied == set(adapters):
            return dataclasses.replace(a, lora=lora)
    ordered = tuple(sorted(adapters, key=lambda adapter: adapter.module))
    return dataclasses.replace(a, lora=dataclasses.replace(plain, adapters=ordered))


def _assets(folder: AnyPath, base: Checkpoint) -> dict[str, bytes]:
    """A tokenizer that was saved with the adapters replaces the base's, all of it."""
    own = {name: content for name, content in read_assets(folder).items() if name != CONFIG}
    has_tokenizer = any(name in own for name in _VOCABULARIES)
    return {name: text for name, text in base.assets.items() if name in _ABOUT_THE_MODEL or not has_tokenizer} | own


def _cached(name: re.Match[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name["repository"], ADAPTER_CONFIG, revision=name["revision"])
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _download(name: re.Match[str]) -> Path:
    try:
        for weights in WEIGHT_FILES:
            folder = download_small(name["repository"], [ADAPTER_CONFIG, *_ASSETS, weights], name["revision"])
            if (folder / weights).exists():
                break
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library its version uses.
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"the hub did not give the adapters {name[0]} ({reason}); check the network.") from None
    return folder
