"""The flags of `anyshard preprocess`."""

from dataclasses import dataclass
from typing import Literal

from anyshard.config.data import ReadConfig, TokenizerConfig
from anyshard.config.fields import flag
from anyshard.errors import InputError


@dataclass(frozen=True)
class PreprocessConfig(ReadConfig, TokenizerConfig):
    """Flags"""

    input: tuple[str, ...] = flag((), "Raw files, folders or globs to tokenize, or indexed datasets to merge.")
    output_prefix: str = flag("", "P gives P_KEY_document.bin and .idx; when merging, P.bin and P.idx.", form="path")
    hf_model: str | None = flag(None, "Use this Hugging Face model's tokenizer.", form="path")
    json_keys: tuple[str, ...] = flag(("text",), "The keys to tokenize, each into its own dataset.")
    append_eod: bool = flag(False, "End each document with the end-of-document token.")
    append_bos: bool = flag(False, "End each document with the start token, unless --append-eod is given.")
    prepend_space: bool = flag(False, "Put a space before each text.")
    split_sentences: bool = flag(False, "Store each sentence as a sequence, in P_KEY_sentence.")
    keep_newlines: bool = flag(False, "Keep the newlines between sentences.")
    workers: int | None = flag(None, "Threads that tokenize. Default: one per core.", low=1)
    json: bool = flag(False, "Print what was written as JSON lines.")
    dataset_impl: Literal["mmap"] = flag("mmap", "The format written.")
    log_interval: int | None = flag(None, "Records between progress lines, when stderr is no terminal.", low=1)
    partitions: int = flag(1, "Accepted from Megatron's command lines; records always keep their order.", low=1)
    keep_sequential_samples: bool = flag(False, "Accepted likewise.")
    chunk_size: int | None = flag(None, "Accepted likewise.", low=1)

    def check(self) -> None:
        super().check()
        if not self.input or not self.output_prefix:
            raise InputError("preprocess needs --input FILE... and --output-prefix PREFIX.")
        if len(set(self.json_keys)) < len(self.json_keys):
            raise InputError("--json-keys names a key twice; keep one.")
