"""Finding a model's files in a folder, in the hub's cache or on the hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anyshard.data.text.ranked_bytes import KIMI_FILE
from anyshard.data.text.tokenizer_files import download_small, without_own_code
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.store.paths import AnyPath, entries_in, path_of

CONFIG = "config.json"
SAFETENSORS = "model.safetensors"
INDEX_SUFFIX = ".index.json"
_WEIGHTS = (SAFETENSORS, "pytorch_model.bin")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", KIMI_FILE)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_ASSETS = (
    CONFIG,
    *PROCESSOR_FILES,
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx"}
_HUB_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[\w./-]+))?")


def read_json(path: AnyPath) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path.") from None
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise DamagedCheckpointError(f"{path} should hold one JSON object.")
    return values


def read_assets(folder: AnyPath) -> dict[str, bytes]:
    paths = [path for pattern in _ASSETS for path in entries_in(folder, pattern)]
    try:
        assets = {"/".join(path.parts[len(folder.parts) :]): path.read_bytes() for path in paths}
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read ({error.strerror}).") from None
    return dict(without_own_code(assets))


def weight_files(folder: AnyPath) -> list[AnyPath]:
    """Return the files that should hold the weights; none if the folder describes an untrained model."""
    for name in _WEIGHTS:
        if files := _files_of(folder, name):
            return files
    # Starting from random weights when the user meant these would waste a whole run.
    if others := sorted(path.name for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES):
        raise InputError(
            f"{folder} has {others[0]} but no {' or '.join(_WEIGHTS)}, nor an index of their shards; "
            "save the model with save_pretrained."
        )
    return []


def locate(name_or_folder: str, weights: bool, check: Callable[[AnyPath], None] = lambda folder: None) -> AnyPath:
    """Return a folder with the model's files. The network is used only if the cache lacks some.

    `check` is shown the folder with the small files, and may refuse the model before its weights are downloaded.
    """
    folder = path_of(name_or_folder)
    if (folder / CONFIG).is_file():
        return folder
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{folder} holds only a PEFT adapter; merge it into its base model first.")
    if folder.exists():
        raise InputError(f"{folder} is no Hugging Face model: it is not a folder with a {CONFIG}.")
    if not (name := _HUB_NAME.fullmatch(name_or_folder)):
        raise InputError(f"{name_or_folder} does not exist; give a folder, or a name such as openai-community/gpt2.")
    return _from_hub(name["repository"], name["revision"], weights, check)


def _files_of(folder: AnyPath, name: str) -> list[AnyPath]:
    index = folder / (name + INDEX_SUFFIX)
    if (folder / name).exists():
        return [folder / name]
    if not index.exists():
        return []
    places = read_json(index).get("weight_map")
    if not (places and isinstance(places, dict) and all(Path(str(shard)).name == shard for shard in places.values())):
        raise DamagedCheckpointError(f"{index} needs a weight_map that names files in its own folder.")
    return [folder / shard for shard in sorted(set(places.values()))]


def _has_weights(folder: AnyPath) -> bool:
    return any((files := _files_of(folder, name)) and all(path.exists() for path in files) for name in _WEIGHTS)


def _from_hub(repository: str, revision: str | None, weights: bool, check: Callable[[AnyPath], None]) -> AnyPath:
    import huggingface_hub

    def download(*patterns: str) -> Path:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))

    def usable(folder: AnyPath) -> bool:
        return (folder / CONFIG).exists() and (not weights or _has_weights(folder))

    cached = None
    try:
        config = huggingface_hub.try_to_load_from_cache(repository, CONFIG, revision=revision)
        cached = Path(config).parent if isinstance(config, str) and usable(Path(config).parent) else None
        folder = download_small(repository, list(_ASSETS), revision)
        for name in _WEIGHTS:
            if (folder / CONFIG).exists() and not usable(folder):
                check(folder)
                folder = download(name, name + INDEX_SUFFIX)
                if not usable(folder) and (shards := _files_of(folder, name)):
                    folder = download(*(shard.name for shard in shards))
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library its version uses.
        if cached:
            return cached
        if isinstance(error, InputError):
            raise
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"{repository} is no folder here, and the Hugging Face hub did not give it ({reason}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from None
    if not usable(folder):
        raise InputError(f"{repository} lacks {CONFIG} or PyTorch weights, on the hub or (when offline) in the cache.")
    return folder
