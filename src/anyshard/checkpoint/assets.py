"""The tokenizer and the other files that travel with a model."""

import json
from collections.abc import Mapping, Sequence

from anyshard.checkpoint.huggingface.files import PROCESSOR_FILES, locate, read_assets
from anyshard.checkpoint.huggingface.peft import adapter_folder
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.data import TokenizerConfig
from anyshard.config.fields import flatten
from anyshard.config.flags import from_values
from anyshard.data.text.tokenizer import Tokenizer, load_tokenizer
from anyshard.data.text.tokenizer_files import from_files, json_file
from anyshard.errors import InputError


def tokenizer_and_assets(
    flags: TokenizerConfig, hf_model: str | None, checkpoint: Checkpoint | None
) -> tuple[Tokenizer | None, dict[str, bytes]]:
    """Return the tokenizer, and all the files that travel with the model."""
    assets = dict(checkpoint.assets) if checkpoint else {}
    tokenizer = None if hf_model and not assets else load_tokenizer(flags, assets)
    if tokenizer is None and hf_model:
        assets = read_assets(adapter_folder(hf_model) or locate(hf_model, weights=False)) | assets
        tokenizer = load_tokenizer(flags, assets)
    if tokenizer is None and checkpoint:
        stored = {name: checkpoint.settings.get(name) for name in flatten(TokenizerConfig())}
        try:
            tokenizer = load_tokenizer(from_values(TokenizerConfig, {k: v for k, v in stored.items() if v}), {})
        except InputError:
            # Its files were on the machine that wrote the checkpoint. Data that is already tokenized needs none.
            tokenizer = None
    if tokenizer is None:
        return None, assets
    names = ("config.json", "generation_config.json", *PROCESSOR_FILES)
    about_model = {name: assets[name] for name in names if name in assets}
    assets = about_model | tokenizer.files()
    if flags.eos_token is not None:
        if "config.json" in assets:
            config = json_file(assets, "config.json") | {"eos_token_id": tokenizer.eos_id}
            assets["config.json"] = json.dumps(config, indent=2).encode()
        assets = with_stops(assets, tokenizer.stop_ids)
    return tokenizer, assets


def with_stops(assets: Mapping[str, bytes], stop_ids: Sequence[int]) -> dict[str, bytes]:
    """Return the files with a generation config that stops at these tokens, beside those that it lists."""
    generation = json_file(assets, "generation_config.json")
    listed = generation.get("eos_token_id")
    listed = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if set(stop_ids) <= set(listed):
        return dict(assets)
    stops = list(dict.fromkeys([*stop_ids, *listed]))
    generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    # With this mark, transformers would take the ids from config.json again.
    generation.pop("_from_model_config", None)
    return {**assets, "generation_config.json": json.dumps(generation, indent=2).encode()}


def tokenizer_doubts(flags: TokenizerConfig, tokenizer: Tokenizer | None, checkpoint: Checkpoint | None) -> list[str]:
    """Return a warning if the flags name another tokenizer than the model was trained with."""
    if not (tokenizer and checkpoint and checkpoint.pieces and (flags.tokenizer_model or flags.vocab_file)):
        return []
    try:
        stored = from_files(checkpoint.assets)
    except InputError:
        return []
    if stored is None or tokenizer.same_ids_as(stored.vocabulary):
        return []
    return [
        f"the tokenizer {flags.tokenizer_model or flags.vocab_file} gives its ids other meanings than the one in "
        f"{checkpoint.path}, and takes its place in checkpoints and exports. Leave the flag out to keep that one."
    ]
