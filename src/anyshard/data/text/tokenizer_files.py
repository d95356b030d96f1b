"""Every kind of tokenizer, read from Hugging Face's files or from the files that Megatron's flags name."""

import base64
import contextlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from anyshard.config.data import TokenizerConfig
from anyshard.data.files.cache import Cache, digest, local_file
from anyshard.data.text.ranked_bytes import KIMI_CLASS, KIMI_FILE, kimi_tokenizer_json, ranked_backend
from anyshard.data.text.vocabularies import FastVocabulary, NullVocabulary, SentencePieceVocabulary, Vocabulary
from anyshard.errors import AnyshardError, InputError
from anyshard.store.paths import path_of
from anyshard.store.url import Url

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", "spiece.model")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json"),
)
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
GENERIC_CLASS = "PreTrainedTokenizerFast"
OWN_KEY = "anyshard"
"""In tokenizer_config.json: what Hugging Face's files cannot say about a SentencePiece or null tokenizer."""
OWN_VERSION = 1
_TIKTOKEN_PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


@dataclass
class Loaded:
    vocabulary: Vocabulary
    roles: dict[str, str]
    """The token in each of ROLES that has one."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The Hugging Face files that it came from, if any."""


def json_file(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        content = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise InputError(f"the tokenizer's {name} is not valid JSON ({error}); fetch or export it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"the tokenizer's {name} does not hold a JSON object; fetch or export it again.")
    return content


def fetch(name: str, flag: str) -> dict[str, bytes]:
    """Return the tokenizer's files from a folder, from beside a tokenizer.json, or from the Hugging Face Hub."""
    path, wanted = path_of(name), (*TOKENIZER_FILES, KIMI_FILE, "config.json")
    if path.is_file():
        beside = fetch(str(path.parent), flag) if path.name == "tokenizer.json" else {}
        return {**beside, "tokenizer.json": path.read_bytes()}
    if not path.is_dir():
        if isinstance(path, Url):
            raise InputError(f"{flag} {name} does not exist; check the path.")
        try:
            repository, _, revision = name.partition("@")
            path = download_small(repository, list(wanted), revision or None)
        except Exception as error:  # The Hub's client raises its HTTP library's errors too.
            cause = " ".join(str(error).split())[:160]
            raise InputError(f"{flag} {name} is no file or folder, nor a model on the Hub ({cause}).") from None
    return {file: (path / file).read_bytes() for file in wanted if (path / file).is_file()}


def download_small(repository: str, files: list[str], revision: str | None = None) -> Path:
    """The Hub limits requests, so one process at a time asks, and only until the cache is known to have the files."""
    from huggingface_hub import constants, try_to_load_from_cache

    def cached() -> Path | None:
        found = (try_to_load_from_cache(repository, name, revision=revision) for name in files)
        return next((Path(path).parent for path in found if isinstance(path, str)), None)

    def record(folder: Path) -> None:
        snapshot = _download(repository, files, revision)
        (folder / "files.json").write_text(json.dumps([str(snapshot), [n for n in files if (snapshot / n).exists()]]))

    def whole(folder: Path) -> bool:
        try:
            snapshot, names = json.loads((folder / "files.json").read_text())
        except (OSError, ValueError):
            return False
        return str(cached()) == snapshot and all(Path(snapshot, name).exists() for name in names)

    if constants.HF_HUB_OFFLINE:
        return _download(repository, files, revision)
    with contextlib.suppress(InputError):
        Cache.at().folder("hub", [repository, revision, files], record, whole)
        if snapshot := cached():
            return snapshot
    return _download(repository, files, revision)


def _download(repository: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        """The files are small, and the Hub's client would draw its bar even when it has them all."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return Path(snapshot_download(repository, revision=revision, allow_patterns=files, tqdm_class=NoBar))


def without_own_code(files: Mapping[str, bytes]) -> Mapping[str, bytes]:
    """Return the files, with Kimi's tokenizer as a tokenizer.json."""
    if (
        KIMI_FILE not in files
        or (settings := json_file(files, "tokenizer_config.json")).get("tokenizer_class") != KIMI_CLASS
    ):
        return files
    key = [digest(files[KIMI_FILE]), digest(files["tokenizer_config.json"])]
    converted = Cache.at().json("tokenizer", key, lambda: kimi_tokenizer_json(files[KIMI_FILE], settings))
    generic = {key: value for key, value in settings.items() if key != "auto_map"} | {"tokenizer_class": GENERIC_CLASS}
    others = {name: content for name, content in files.items() if name != KIMI_FILE}
    return others | {"tokenizer.json": converted.encode(), "tokenizer_config.json": json.dumps(generic).encode()}


def from_files(files: Mapping[str, bytes]) -> Loaded | None:
    files = without_own_code(files)
    settings = json_file(files, "tokenizer_config.json")
    kept = {name: files[name] for name in TOKENIZER_FILES if name in files}
    named = {**json_file(files, "special_tokens_map.json"), **settings}
    roles = {role: t["content"] if isinstance(t, dict) else t for role in ROLES if (t := named.get(role))}
    if own := settings.get(OWN_KEY):
        if own["version"] > OWN_VERSION:
            raise InputError("this tokenizer was saved by a newer anyshard; upgrade to read it.")
        if "null_size" in own:
            return Loaded(NullVocabulary(own["null_size"]), roles, kept)
        pieces = SentencePieceVocabulary(files["tokenizer.model"], settings["add_bos_token"])
        pieces.add([token["content"] for token in settings["added_tokens_decoder"].values()])
        return Loaded(pieces, roles, kept)
    if not any(name in files for name in VOCABULARY_FILES):
        return None
    if plain := _as_written(files, settings, roles):
        return Loaded(plain, roles, kept)
    # A model's own tokenizer class may rebuild what tokenizer.json says, so only transformers knows the ids.
    model_type = json_file(files, "config.json").get("model_type")
    key = [version("transformers"), model_type, {name: digest(content) for name, content in kept.items()}]
    resolved = Cache.at().json("tokenizer", key, lambda: _resolve(files))
    if "tokenizer_class" not in settings:
        kept["tokenizer_config.json"] = json.dumps({**settings, "tokenizer_class": resolved["class"]}).encode()
    return Loaded(FastVocabulary(tokenizers.Tokenizer.from_str(resolved["backend"])), resolved["roles"], kept)


def _as_written(files: Mapping[str, bytes], settings: dict[str, Any], roles: dict[str, str]) -> FastVocabulary | None:
    """Return tokenizer.json itself, if transformers would change nothing in it."""
    generic = settings.get("tokenizer_class", None if "config.json" in files else GENERIC_CLASS)
    if "tokenizer.json" not in files or generic not in (GENERIC_CLASS, "TokenizersBackend"):
        return None
    if any(settings.get(name) is not None for name in ("add_bos_token", "add_eos_token", "add_prefix_space")):
        return None
    try:
        vocabulary = FastVocabulary(tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]))
    except Exception as error:
        raise InputError(f"the tokenizer's tokenizer.json cannot be read ({error}); fetch it again.") from None
    listed = [*settings.get("added_tokens_decoder", {}).values(), *roles.values()]
    listed += [*(settings.get("additional_special_tokens") or ()), *(settings.get("extra_special_tokens") or ())]
    contents = {token["content"] if isinstance(token, dict) else token for token in listed}
    return vocabulary if contents <= set(vocabulary.added()) else None


def _resolve(files: Mapping[str, bytes]) -> dict[str, Any]:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name in (*TOKENIZER_FILES, "config.json"):
            if name in files:
                (Path(folder) / name).write_bytes(files[name])
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            backend = loaded.backend_tokenizer.to_str()
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"transformers cannot load the tokenizer ({cause}); give --tokenizer-model.") from None
    roles = {role: str(token) for role, token in loaded.special_tokens_map.items() if role in ROLES and token}
    return {"backend": backend, "roles": roles, "class": type(loaded).__name__}


def from_flags(config: TokenizerConfig) -> Loaded | None:
    """Return the tokenizer that the flags name, or None if they name no files."""
    kind, path = config.tokenizer_type, config.tokenizer_model or config.vocab_file
    if kind == "NullTokenizer":
        if (size := config.vocab_size) is None:
            return None
        end, pad = config.null_tokenizer_eod_id, config.null_tokenizer_pad_id
        roles = {"eos_token": str(size if end is None else end)} | (
            {} if pad in (None, -1) else {"pad_token": str(pad)}
        )
        return Loaded(NullVocabulary(size + 1), roles)
    if path is None:
        return None
    guess = (
        "GPT2BPETokenizer" if config.merge_file else "GPTSentencePieceTokenizer" if path.endswith(".model") else None
    )
    name = kind or guess or ("HuggingFaceTokenizer" if config.tokenizer_model else "BertWordPieceLowerCase")
    if name in ("HuggingFaceTokenizer", "PretrainedFromHF", "FalconTokenizer"):
        if loaded := from_files(fetch(path, "--tokenizer-model")):
            return loaded
        raise InputError(f"--tokenizer-model {path} holds no tokenizer; it needs one of {', '.join(VOCABULARY_FILES)}.")
    if name == "GPT2BPETokenizer" and not (config.vocab_file and config.merge_file):
        raise InputError("GPT2BPETokenizer needs both --vocab-file and --merge-file.")
    for file in filter(None, (path, config.merge_file)):
        if not path_of(file).is_file():
            raise InputError(f"the tokenizer file {file} does not exist; check the path.")

    def local(file: str | None) -> str:
        return str(local_file(path_of(str(file))))

    try:
        if name == "GPT2BPETokenizer":
            return _gpt2(local(config.vocab_file), local(config.merge_file))
        if name.startswith("Bert"):
            return _wordpiece(local(path), lowercase=name == "BertWordPieceLowerCase")
        return _tiktoken(local(path), config) if name == "TikTokenizer" else _sentencepiece(local(path), name, config)
    except AnyshardError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as a {name} ({error}); check --tokenizer-type.") from None


def _fast(backend: tokenizers.Tokenizer, **roles: str) -> Loaded:
    backend.add_special_tokens(list(dict.fromkeys(roles.values())))
    return Loaded(FastVocabulary(backend), roles)


def _gpt2(vocab_file: str, merge_file: str) -> Loaded:
    backend = tokenizers.Tokenizer(models.BPE.from_file(vocab_file, merge_file))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _fast(backend, eos_token="<|endoftext|>")


def _wordpiece(vocab_file: str, lowercase: bool) -> Loaded:
    backend = tokenizers.Tokenizer(models.WordPiece.from_file(vocab_file, max_input_chars_per_word=200))
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    if missing := [token for token in roles.values() if backend.token_to_id(token) is None]:
        raise InputError(f"{vocab_file} lacks {missing[0]}, so it is not BERT's; for GPT-2 add --merge-file.")
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    ids = backend.get_vocab()
    backend.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    return _fast(backend, **roles)


def _sentencepiece(path: str, kind: str, config: TokenizerConfig) -> Loaded:
    vocabulary = SentencePieceVocabulary(Path(path).read_bytes(), adds_start=kind == "Llama2Tokenizer")
    ids = {role: getattr(vocabulary.processor, f"{role}_id")() for role in ("pad", "bos", "eos", "unk")}
    roles = {f"{role}_token": vocabulary.processor.id_to_piece(number) for role, number in ids.items() if number >= 0}
    if kind == "SentencePieceTokenizer" and not config.no_new_tokens:
        pad, bos, eos = (roles.get(f"{role}_token", f"<{role.upper()}>") for role in ("pad", "bos", "eos"))
        vocabulary.add(["<CLS>", "<SEP>", "<EOD>", "<MASK>", pad, bos, eos])
        roles |= {"cls_token": "<CLS>", "sep_token": "<SEP>", "eos_token": "<EOD>", "mask_token": "<MASK>"}
        roles |= {"pad_token": pad, "bos_token": bos}
    return Loaded(vocabulary, roles)


def _tiktoken(path: str, config: TokenizerConfig) -> Loaded:
    """Read Megatron's JSON list of ranked byte strings. The special tokens take the first ids."""
    if config.tiktoken_pattern is None:
        raise InputError("TikTokenizer needs --tiktoken-pattern, v1 or v2.")
    named, reserved = config.tiktoken_special_tokens, config.tiktoken_num_special_tokens
    specials = [*named, *(f"<SPECIAL_{number}>" for number in range(len(named), reserved))]
    entries = json.loads(Path(path).read_bytes())[: (config.vocab_size or 1 << 17) - reserved]
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] + reserved for entry in entries}
    special_ids = {token: number for number, token in enumerate(specials)}
    backend = ranked_backend(ranks, special_ids, _TIKTOKEN_PATTERNS[config.tiktoken_pattern])
    backend.add_special_tokens(specials)
    return _fast(backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
