"""The flags that choose the tokenizer and the samples."""

import codecs
import dataclasses
import json
import math
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal

from anyshard.config.fields import Section, dashed, flag, settings_of
from anyshard.config.flags import normalize, parse_value, split_flags
from anyshard.config.progress import MAX_BATCH_DIMENSION
from anyshard.errors import InputError

ObjectiveName = Literal[
    "causal", "sft", "prefix-lm", "span-corruption", "masked-lm", "classification", "reward", "dpo", "orpo", "simpo",
    "kto", "distill",
]  # fmt: skip
PAIRWISE = ("reward", "dpo", "orpo", "simpo")
"""The objectives whose samples are a chosen and a rejected answer."""
TokenizerType = Literal[
    "HuggingFaceTokenizer",
    "PretrainedFromHF",
    "FalconTokenizer",
    "GPT2BPETokenizer",
    "BertWordPieceLowerCase",
    "BertWordPieceCase",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "TikTokenizer",
    "NullTokenizer",
]
SETS = ("train", "valid", "test")
KEY_FLAGS = ("text_key", "input_key", "target_key", "second_input_key", "choices_key", "chosen_key", "rejected_key")
SOURCE_FLAGS = (
    *KEY_FLAGS,
    *("ignore_keys", "document_separator", "data_encoding", "data_quoting", "skip_bad_records", "max_record_bytes"),
    *("prompt_template", "apply_chat_template", "system_prompt", "split_turns"),
)
"""How one source is read. With `_TEMPLATE_FLAGS`, these are what --source-flags can set."""
_TEMPLATE_FLAGS = ("chat_template", "chat_template_kwargs")
PATH_FLAGS = (
    "data_path",
    *(f"{name}_{form}" for name in SETS for form in ("data_path", "weighted_split_paths", "weighted_split_paths_path")),
)


@dataclass(frozen=True)
class TokenizerConfig(Section):
    """Tokenizer"""

    tokenizer_type: TokenizerType | None = flag(None, "Megatron's name for it. The default follows the files given.")
    tokenizer_model: str | None = flag(
        None,
        "A Hugging Face tokenizer (name or folder), or a SentencePiece or tiktoken file.",
        aliases=("tokenizer_name_or_path",),
        form="path",
    )
    vocab_file: str | None = flag(None, "GPT-2 or WordPiece vocabulary, or a SentencePiece file.", form="path")
    merge_file: str | None = flag(None, "GPT-2 merges.", form="path")
    vocab_size: int | None = flag(
        None, "With NullTokenizer: ids 0 to N - 1, and N to end a document.", low=1, high=(1 << 31) - 2
    )
    null_tokenizer_eod_id: int | None = flag(None, "The id that ends a document, in place of N.", low=0)
    null_tokenizer_pad_id: int | None = flag(None, "The id that pads, and is never scored; -1 is none.", low=-1)
    add_tokens: tuple[str, ...] = flag((), "New special tokens; the embedding grows to hold them.")
    vocab_extra_ids: int = flag(
        0, "Add this many sentinels, <extra_id_0> and on, for span corruption.", low=0, high=100_000
    )
    vocab_extra_ids_list: str | None = flag(None, "New special tokens, separated by commas.")
    no_new_tokens: bool = flag(False, "Keep SentencePieceTokenizer from adding <CLS>, <SEP>, <EOD>, <MASK> and <PAD>.")
    eos_token: str | None = flag(None, "The token that ends documents and answers. Default: the tokenizer's.")
    chat_template: str | None = flag(
        None,
        "A Jinja file, a Hugging Face model whose template to borrow, or chatml. Default: the tokenizer's.",
        form="path",
    )
    chat_template_kwargs: str | None = flag(
        None, """Variables for the chat template, as JSON: '{"enable_thinking": false}'.""", form="json"
    )
    tiktoken_pattern: Literal["v1", "v2"] | None = flag(None, "TikTokenizer's rule for splitting text.")
    tiktoken_num_special_tokens: int = flag(
        1000, "Ids that TikTokenizer keeps for special tokens.", low=3, high=100_000
    )
    tiktoken_special_tokens: tuple[str, ...] = flag(("<unk>", "<s>", "</s>"), "TikTokenizer's named special tokens.")

    def check(self) -> None:
        for name in ("null_tokenizer_eod_id", "null_tokenizer_pad_id"):
            if self.vocab_size and (getattr(self, name) or 0) > self.vocab_size:
                raise InputError(f"{dashed(name)} is beyond --vocab-size {self.vocab_size}; lower it.")

    @property
    def template_variables(self) -> dict[str, Any]:
        return dict(json.loads(self.chat_template_kwargs or "{}"))


@dataclass(frozen=True)
class ReadConfig(Section):
    """Reading raw files"""

    document_separator: str | None = flag(None, r"What divides a text file into documents, such as '\n\n'.")
    data_encoding: str | None = flag(None, "The files' encoding, such as cp1252. Default: UTF-8, -16 or -32.")
    data_quoting: Literal["double", "none"] | None = flag(
        None, "Whether double quotes enclose a table's cells. Default: they do, unless a TSV only parses without."
    )
    ignore_keys: tuple[str, ...] = flag((), "Keys of the records, or of their turns, to treat as absent.")
    skip_bad_records: bool = flag(False, "Skip and count the records that cannot be read, instead of stopping.")
    max_record_bytes: int = flag(64 << 20, "A larger JSON, CSV or Parquet record is a bad record.", low=1)

    def check(self) -> None:
        if self.document_separator == "":
            raise InputError(r"--document-separator is empty; give the text between documents, such as '\n\n'.")
        try:
            "".encode(codecs.lookup(self.data_encoding or "utf-8").name)
        except LookupError:
            raise InputError(f"--data-encoding {self.data_encoding} is unknown; try utf-8 or cp1252.") from None


@dataclass(frozen=True)
class DataConfig(ReadConfig):
    """Data"""

    data_path: tuple[str, ...] = flag(
        (), "Raw files or Megatron datasets, by path or URL, each optionally after its weight."
    )
    split: str | None = flag(None, "Shares for training, validation and test, such as 98,2,0.")
    train_data_path: tuple[str, ...] = flag((), "Like --data-path, but used whole for training.")
    valid_data_path: tuple[str, ...] = flag((), "Like --data-path, but used whole for validation.")
    test_data_path: tuple[str, ...] = flag((), "Like --data-path, but used whole for the test.")
    train_weighted_split_paths: tuple[str, ...] = flag((), 'One group, "NAME: WEIGHT START:END PATH, ...".')
    valid_weighted_split_paths: tuple[str, ...] = flag((), "Such groups for validation, each reported by its name.")
    test_weighted_split_paths: tuple[str, ...] = flag((), "Such groups for the test.")
    train_weighted_split_paths_path: str | None = flag(
        None, "A file that holds the training group, in quotes.", form="path"
    )
    valid_weighted_split_paths_path: str | None = flag(None, "A file that holds the validation groups.", form="path")
    test_weighted_split_paths_path: str | None = flag(None, "A file that holds the test groups.", form="path")
    mock_data: bool = flag(False, "Train on seeded random tokens.")
    data_cache_path: str | None = flag(
        None, "Folder for tokenized data. Default: $ANYSHARD_CACHE, or ~/.cache.", form="path"
    )
    data_type: Literal["gpt", "instruction"] | None = flag(None, "instruction: epfLLM's datasets. Default: detected.")

    seq_length: int | None = flag(None, "Tokens in a row.", low=1, high=MAX_BATCH_DIMENSION)
    objective: ObjectiveName | None = flag(None, "What is learned. The default follows the data's shape.")
    data_order: Literal["anyshard", "megatron"] | None = flag(None, "megatron gives Megatron-Core's sample order.")
    dataloader_type: Literal["single", "cyclic"] = flag("single", "cyclic reshuffles each pass of Megatron's order.")
    mid_level_dataset_surplus: float = flag(0.005, "Spare samples per corpus of a blend, in Megatron's order.", low=0)

    text_key: str | None = flag(None, "The key that holds a document. Default: text.", aliases=("json_keys",))
    input_key: str | None = flag(None, "The key that holds the prompt, the chat, or the text to classify.")
    target_key: str | None = flag(None, "The key that holds the answer or the class.", aliases=("label_key",))
    second_input_key: str | None = flag(None, "The key that holds the second text of a pair to classify.")
    choices_key: str | None = flag(None, "The key that holds the list of a multiple choice.")
    chosen_key: str = flag("chosen", "The key that holds the preferred answer.")
    rejected_key: str = flag("rejected", "The key that holds the other answer.")
    prompt_template: str | None = flag(None, r"Wraps the prompt, as in 'Q: {input}\nA: '. {KEY} is any other key.")
    apply_chat_template: bool = flag(False, "Make plain prompts and answers a user's and an assistant's turns.")
    system_prompt: str | None = flag(None, "A system turn for the chats that have none.")
    split_turns: bool = flag(False, "Train each reply of a chat after the very prompt that it answers.")
    source_flags: tuple[str, ...] = flag(
        (), "'PATH FLAGS' ...: a source's own keys and templates, as in 'gsm8k.jsonl --input-key question'."
    )

    no_packing: bool = flag(False, "One example per row.")
    truncate: Literal["keep-target", "end", "drop"] | None = flag(
        None, "An example longer than a row loses the start of its prompt (the default), loses its end, or is dropped."
    )
    prefixlm: bool = flag(False, "Inputs attend both ways.")
    norm_target_loss: bool = flag(False, "Each example weighs the same, whatever the length of its target.")
    loss_on_targets_only: bool = flag(False, "Leave a prefix unscored. The default for pairs and chats.")
    scalar_loss_mask: float = flag(0.0, "The loss weight of prompts and of users' turns.", low=0)

    eod_mask_loss: bool = flag(False, "Do not score the prediction made from an end-of-document token.")
    reset_attention_mask: bool = flag(False, "No attention across documents.")
    reset_position_ids: bool = flag(False, "Positions restart with each document.")
    reweight_loss_based_on_position_frequency: bool = flag(False, "prefix-lm: weigh early positions more.")
    noise_density: float | None = flag(None, "span-corruption: the share of tokens hidden [0.15].", low=0, high=1)
    mean_noise_span_length: float | None = flag(None, "span-corruption: tokens in a hidden span [3].", low=1)
    mask_prob: float = flag(0.15, "masked-lm: the share of tokens predicted.", low=0, high=1)
    short_seq_prob: float = flag(0.1, "masked-lm: the chance of a short sample.", low=0, high=1)
    bert_no_binary_head: bool = flag(False, "masked-lm: no sentence-order loss.")
    num_labels: int | None = flag(None, "classification: how many classes. Default: as in the data.", low=1)
    label_names: tuple[str, ...] = flag((), "classification: the classes in order. Default: sorted.")

    def check(self) -> None:
        super().check()
        per_set = []
        for name in SETS:
            forms = (f"{name}_data_path", f"{name}_weighted_split_paths", f"{name}_weighted_split_paths_path")
            self.at_most_one(*forms)
            per_set += [form for form in forms if getattr(self, form)]
        for form in per_set:
            self.at_most_one("mock_data", form)
            if form.startswith("train"):
                self.at_most_one("data_path", form)
            if self.split is not None and (not self.data_path or self.shares()[SETS.index(form.split("_")[0])]):
                raise InputError(f"--split and {dashed(form)} both say what that set holds; keep one.")
        self.at_most_one("mock_data", "data_path")
        self.at_most_one("text_key", "input_key")
        self.at_most_one("loss_on_targets_only", "scalar_loss_mask")
        self.shares()
        _ = self._by_source
        if self.prompt_template is not None and not re.search(r"\{\w+\}", self.prompt_template):
            raise InputError("--prompt-template has no {input}; put it where the prompt goes.")
        if self.label_names and self.num_labels not in (None, len(self.label_names)):
            raise InputError(f"--num-labels is {self.num_labels} but --label-names has {len(self.label_names)}.")

    @property
    def names_keys(self) -> bool:
        return any(getattr(self, name) != getattr(DataConfig, name) for name in KEY_FLAGS)

    @property
    def holds_out(self) -> bool:
        """Whether the flags say which data is for validation."""
        return self.split is not None or any(getattr(self, name) for name in PATH_FLAGS if name.startswith("valid"))

    @property
    def has_paths(self) -> bool:
        return any(getattr(self, name) for name in PATH_FLAGS)

    def for_source(self, path: str) -> tuple["DataConfig", TokenizerConfig]:
        """Return the flags for one path, and any that change its chat template."""
        own: dict[str, Any] = {}
        for pattern, values in self._by_source:
            own |= values if _names(pattern, path) else {}
        if not own:
            return self, _NO_TEMPLATE
        template = TokenizerConfig(**{name: own.pop(name) for name in _TEMPLATE_FLAGS if name in own})
        # Keys belong together, so a source that names any takes none from the others.
        keys = {name: getattr(DataConfig, name) for name in KEY_FLAGS if own.keys() & KEY_FLAGS}
        return dataclasses.replace(self, source_flags=(), **keys | own), template

    def check_source_flags(self, paths: Collection[str]) -> None:
        for pattern, _ in self._by_source:
            if not any(_names(pattern, path) for path in paths):
                raise InputError(f"--source-flags names {pattern}, which is no path of the data; spell it as there.")

    @cached_property
    def _by_source(self) -> list[tuple[str, dict[str, Any]]]:
        return [_read_source_flags(entry) for entry in self.source_flags]

    def shares(self, default: str = "1") -> tuple[float, ...]:
        """Return the fractions that --split gives to training, validation and test."""
        # Megatron's example scripts pass the quotes around it on as part of the value.
        text = (default if self.split is None else self.split).strip().strip("'\"")
        try:
            parts = [float(part) for part in re.split(r"[,/]", text)]
        except ValueError:
            parts = []
        if not 1 <= len(parts) <= 3 or min(parts) < 0 or not 0 < sum(parts) < math.inf:
            raise InputError(f"--split is {self.split!r}; give up to three shares, such as 98,2,0.")
        return tuple(part / sum(parts) for part in [*parts, 0.0, 0.0][:3])


_NO_TEMPLATE = TokenizerConfig()


def _names(pattern: str, path: str) -> bool:
    return pattern == path or fnmatchcase(path, pattern)


def _read_source_flags(entry: str) -> tuple[str, dict[str, Any]]:
    try:
        paths, flags = split_flags(shlex.split(entry))
    except ValueError as error:
        raise InputError(f"--source-flags has {entry!r:.200}, which a shell could not read ({error}).") from None
    if len(paths) != 1 or not flags:
        raise InputError(f"--source-flags has {entry!r:.200}; put a path and its flags in one pair of quotes.")
    settings = {setting.name: setting for config in (DataConfig, TokenizerConfig) for setting in settings_of(config)}
    values = {}
    for spelling, words in flags:
        if (name := normalize(spelling)) not in (allowed := (*SOURCE_FLAGS, *_TEMPLATE_FLAGS)):
            raise InputError(f"--source-flags cannot set {spelling}; it takes {', '.join(map(dashed, allowed))}.")
        values[name] = parse_value(settings[name], words)
    return paths[0], values
