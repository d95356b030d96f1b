"""The tokenizer that a run uses: a vocabulary, its special tokens and its chat template."""

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from anyshard.config.data import TokenizerConfig
from anyshard.data.files.cache import digest
from anyshard.data.text import tokenizer_files
from anyshard.data.text.chat.replies import turn_ends
from anyshard.data.text.chat.template import CHATML, ChatTemplate, Conversation, Message
from anyshard.data.text.tokenizer_files import GENERIC_CLASS, OWN_KEY, OWN_VERSION, Loaded, json_file
from anyshard.data.text.vocabularies import FastVocabulary, NullVocabulary, UnreadableTextError, Vocabulary
from anyshard.errors import InputError
from anyshard.store.paths import path_of

_KEPT_SETTINGS = ("model_max_length", "model_input_names", "padding_side", "clean_up_tokenization_spaces")
_OF_PROCESSORS = ("processor_class", "image_token", "video_token", "boi_token", "eoi_token")
_NAMED_TOKENS = ("extra_special_tokens", "model_specific_special_tokens")
"""As dictionaries, these name the tokens that a vision model's processor asks its tokenizer for."""


class Tokenizer:
    def __init__(self, loaded: Loaded, config: TokenizerConfig) -> None:
        self.vocabulary, self._roles, self._files = loaded.vocabulary, dict(loaded.roles), dict(loaded.files)
        self._new_template = _read_template(config.chat_template) if config.chat_template else None
        self._templates = self._new_template or _templates_in(self._files)
        wanted = [f"<extra_id_{number}>" for number in range(config.vocab_extra_ids)]
        wanted += [*(config.vocab_extra_ids_list or "").split(","), *config.add_tokens]
        wanted += ["<|im_start|>", "<|im_end|>"] if config.chat_template == "chatml" else []
        known = self.vocabulary.added()
        new = [token for token in dict.fromkeys(wanted) if token and token not in known]
        if new:
            self.vocabulary.add(new)
        added = self.vocabulary.added() if new else {}
        self._added_ids, self._further_stop_ids = [added[token] for token in new if token in added], list[int]()
        self._first_eos_id = self.id_for("eos")
        self._variables = config.template_variables
        if config.eos_token is not None:
            if self.vocabulary.id_of(config.eos_token) is None:
                raise InputError(f"--eos-token {config.eos_token} is not one token; add it with --add-tokens.")
            self._roles["eos_token"] = config.eos_token
        self._altered = bool(new) or self._roles != loaded.roles or not self._files
        eos_id = self.id_for("eos") if "eos_token" in self._roles else self.id_for("sep")
        if eos_id is None:
            raise InputError("the tokenizer names no end token; choose one with --eos-token.")
        self.eos_id: int = eos_id
        pad_id = self.id_for("pad")
        self.pad_id: int = eos_id if pad_id is None else pad_id
        self._check_variables()

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._templates)

    def id_for(self, role: str) -> int | None:
        """Return the id of the bos, eos, pad, unk, sep, cls or mask token, if there is one."""
        token = self._roles.get(f"{role}_token")
        return None if token is None else self.vocabulary.id_of(token)

    @cached_property
    def sentinel_ids(self) -> list[int]:
        """<extra_id_0> and on, else the added tokens that have no other role."""
        added = self.vocabulary.added()
        numbered = [added[token] for number in range(len(added)) if (token := f"<extra_id_{number}>") in added]
        return numbered or [number for token, number in added.items() if token not in self._roles.values()]

    @property
    def stop_ids(self) -> list[int]:
        """The end token, those of the generation config, and those that end the turns of a trained or new template."""
        new = self.turn_end_ids if self._new_template else []
        return list(dict.fromkeys([*self._stored_stop_ids, *new, *self._further_stop_ids]))

    @cached_property
    def _stored_stop_ids(self) -> list[int]:
        listed = json_file(self._files, "generation_config.json").get("eos_token_id")
        return [self.eos_id, *(n for n in (listed if isinstance(listed, list) else [listed]) if isinstance(n, int))]

    @cached_property
    def turn_end_ids(self) -> list[int]:
        ids = (self.vocabulary.id_of(token) for token in turn_ends(self.chat)) if self._templates else ()
        return [number for number in ids if number is not None]

    def add_stops(self, ids: Iterable[int]) -> None:
        self._further_stop_ids += ids

    @property
    def new_ids(self) -> list[int]:
        """The tokens that the stored model has never had to read or write: added ones, and new ends of turns."""
        return sorted({*self._added_ids, *self.stop_ids} - set(self._stored_stop_ids[1:]) - {self._first_eos_id})

    def with_template(self, flags: TokenizerConfig) -> "Tokenizer":
        """Return the same vocabulary under another chat template, or with more variables for it."""
        other = copy.copy(self)
        for name in ("chat", "fingerprint", "turn_end_ids"):
            vars(other).pop(name, None)
        other._templates = _read_template(flags.chat_template) if flags.chat_template else self._templates
        inherited = {} if flags.chat_template else self._variables
        other._variables = inherited | flags.template_variables
        other._check_variables()
        return other

    def _check_variables(self) -> None:
        if self._variables and not self._templates:
            raise InputError("--chat-template-kwargs needs a chat template, and there is none; give --chat-template.")
        if unknown := [name for name in self._variables if not self.chat.knows(name)]:
            raise InputError(f"--chat-template-kwargs sets {unknown[0]!r:.60}, which the chat template does not read.")

    @cached_property
    def chat(self) -> ChatTemplate:
        if not self._templates:
            fix = "give --chat-template chatml, or a Jinja file, or use the model's instruct version"
            raise InputError(f"the data holds chats but the tokenizer has no chat template; {fix}.")
        stops = [token for number in self._stored_stop_ids if (token := self.vocabulary.token_of(number))]
        special = [*self.vocabulary.added(), *self._roles.values()]
        return ChatTemplate(self._templates, self._roles | self._variables, special, stops)

    @cached_property
    def lead(self) -> str:
        """A text to encode before one that continues another, where SentencePiece would put a space before that."""
        try:
            alone, newline, after = self.vocabulary.encode(["a", "\n", "\na"])
        except UnreadableTextError:
            return ""
        return "\n" if after != newline + alone and after[: len(newline)] == newline else ""

    @cached_property
    def _lead_ids(self) -> list[int]:
        return self.vocabulary.encode([self.lead])[0]

    def without_lead(self, text: str, ids: list[int]) -> list[int]:
        """Return the ids of `text`, given those of `lead + text`."""
        count = len(self._lead_ids)
        return ids[count:] if ids[:count] == self._lead_ids else self.vocabulary.encode([text])[0]

    def same_ids_as(self, other: Vocabulary) -> bool:
        """Whether the ids that both have stand for the same tokens."""
        shared = range(min(self.vocab_size, len(other), 1 << 20))
        return all(self.vocabulary.token_of(number) == other.token_of(number) for number in shared)

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever any text or chat would get other ids."""
        vocabulary = self.vocabulary
        chats = self._roles, self._templates, self._variables
        return digest(vocabulary.serialized(), vocabulary.added(), vocabulary.frame.start, *chats)

    def started(self, ids: list[int]) -> list[int]:
        """Return `ids` after the start token that the tokenizer adds by default, unless they begin with it."""
        start = list(self.vocabulary.frame.start)
        return ids if ids[: len(start)] == start else start + ids

    def encode(self, text: str) -> list[int]:
        """Return what transformers' `encode` does, with the special tokens that it adds by default."""
        frame = self.vocabulary.frame
        return [*frame.start, *self.vocabulary.encode([text])[0], *frame.end]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        skipped = {self.vocabulary.id_of(token) for token in self._roles.values()} if skip_special_tokens else set()
        skipped |= set(self.stop_ids if skip_special_tokens else ())
        return self.vocabulary.decode([int(number) for number in ids if int(number) not in skipped])

    def prompt_ids(self, prompt: str | Sequence[Message], tools: Any = None) -> list[int]:
        """Return the ids that a training row with this prompt begins with."""
        if isinstance(prompt, str):
            return self.started(self.vocabulary.encode([prompt])[0])
        return self.vocabulary.encode([self.chat.render(Conversation(prompt, tools), prompt=True)])[0]

    def files(self) -> dict[str, bytes]:
        """Return Hugging Face files that `load_tokenizer` turns back into this tokenizer."""
        files = dict(self._files)
        settings = json_file(files, "tokenizer_config.json")
        if self._altered:
            files = {name: content for name, content in files.items() if name == "generation_config.json"}
            named = [name for name in _NAMED_TOKENS if settings.get(name) and isinstance(settings[name], dict)]
            settings = {name: settings[name] for name in (*_KEPT_SETTINGS, *_OF_PROCESSORS, *named) if name in settings}
            settings |= self._roles | self._describe_vocabulary(files)
        if self._altered or self._new_template:
            files.pop("chat_template.json", None)
            files.pop("chat_template.jinja", None)
            settings.pop("chat_template", None)
            if len(self._templates) > 1:
                settings["chat_template"] = [{"name": name, "template": t} for name, t in self._templates.items()]
            elif self._templates:
                files["chat_template.jinja"] = self._templates["default"].encode()
            files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
            if len(self.stop_ids) > 1:
                generation = json_file(files, "generation_config.json") | {"eos_token_id": self.stop_ids}
                generation.pop("_from_model_config", None)
                files["generation_config.json"] = json.dumps(generation, indent=2).encode()
        return files

    def _describe_vocabulary(self, files: dict[str, bytes]) -> dict[str, Any]:
        """Add the vocabulary's file to `files`, and return the settings that go with it."""
        vocabulary = self.vocabulary
        if isinstance(vocabulary, NullVocabulary):
            return {OWN_KEY: {"version": OWN_VERSION, "null_size": len(vocabulary)}}
        if isinstance(vocabulary, FastVocabulary):
            files["tokenizer.json"] = vocabulary.serialized()
            typed = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
            return {
                "tokenizer_class": GENERIC_CLASS,
                **(typed if vocabulary.frame.middle[:1] == (self.id_for("sep"),) else {}),
            }
        files["tokenizer.model"] = vocabulary.serialized()
        added = {str(n): {"content": t, "special": True, "normalized": False} for t, n in vocabulary.added().items()}
        return {
            "tokenizer_class": "LlamaTokenizer",
            "add_bos_token": bool(vocabulary.frame.start),
            "added_tokens_decoder": added,
            OWN_KEY: {"version": OWN_VERSION},
        }


def load_tokenizer(config: TokenizerConfig, assets: Mapping[str, bytes]) -> Tokenizer | None:
    """Return the tokenizer that the flags name, else the one in `assets`, the files of a model or a checkpoint."""
    loaded = tokenizer_files.from_flags(config) or tokenizer_files.from_files(assets)
    if loaded is None and config.tokenizer_type == "FalconTokenizer":
        loaded = tokenizer_files.from_files(tokenizer_files.fetch("tiiuae/falcon-40b", "FalconTokenizer's"))
    if loaded is not None:
        return Tokenizer(loaded, config)
    if config.tokenizer_type is not None:
        by_file = config.tokenizer_type.startswith(("GPT2", "Bert"))
        need = "--vocab-size" if config.tokenizer_type == "NullTokenizer" else "--tokenizer-model"
        raise InputError(f"--tokenizer-type {config.tokenizer_type} needs {'--vocab-file' if by_file else need}.")
    if any(
        (
            config.add_tokens,
            config.chat_template,
            config.chat_template_kwargs,
            config.vocab_extra_ids,
            config.vocab_extra_ids_list,
        )
    ):
        raise InputError("there is no tokenizer to add tokens or a chat template to; give --tokenizer-model.")
    return None


def _templates_in(files: Mapping[str, bytes]) -> dict[str, str]:
    if "chat_template.jinja" in files:
        return {"default": files["chat_template.jinja"].decode()}
    stored = (json_file(files, "chat_template.json") | json_file(files, "tokenizer_config.json")).get("chat_template")
    if isinstance(stored, list):
        named = {entry["name"]: entry["template"] for entry in stored}
        return {"default": next(iter(named.values())), **named} if named else {}
    return {"default": stored} if stored else {}


def _read_template(name: str) -> dict[str, str]:
    if name == "chatml":
        return {"default": CHATML}
    if path_of(name).is_file():
        try:
            return {"default": path_of(name).read_text("utf-8-sig")}
        except (OSError, ValueError) as error:
            raise InputError(f"--chat-template {name} cannot be read as UTF-8 text ({error}).") from None
    if name.endswith((".jinja", ".j2", ".txt")):
        raise InputError(f"--chat-template {name} does not exist; check the path.")
    if templates := _templates_in(tokenizer_files.fetch(name, "--chat-template")):
        return templates
    raise InputError(f"--chat-template {name} has no chat template; name an instruct model or a Jinja file.")
