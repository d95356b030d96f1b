"""The prompts that reinforcement learning continues."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anyshard.config.data import DataConfig
from anyshard.data.files.ledger import Ledger
from anyshard.data.files.listing import find_files
from anyshard.data.files.readers import Reader
from anyshard.data.files.record import BadRecordError, Record, folded
from anyshard.data.mixture.megatron_order import share_of
from anyshard.data.mixture.paths import Share, requested_sets
from anyshard.data.text.chat.omissions import omissions
from anyshard.data.text.chat.replies import continued
from anyshard.data.text.doubts import note_doubts
from anyshard.data.text.messages import (
    CHAT_KEYS,
    Chat,
    after_system,
    conversation_of,
    first_key,
    prompt_of,
    text_or_chat,
    with_system,
)
from anyshard.data.text.shapes import known_keys
from anyshard.data.text.sources import own_flags
from anyshard.data.text.tokenized import Resumed
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.data.text.vocabularies import UnreadableTextError
from anyshard.errors import InputError


class Prompt(NamedTuple):
    record: dict[str, Any]
    text: str
    """For a chat, its last turn."""
    ids: list[int]
    chat: Chat | None = None
    tools: Any = None
    variables: Mapping[str, Any] | None = None
    """With `tools`, what the record gives the chat template beside the chat."""


def read_prompts(
    config: DataConfig,
    tokenizer: Tokenizer,
    set_name: str = "train",
    ledgers: dict[str, Ledger] | None = None,
    resumed: Resumed = None,
) -> list[Prompt]:
    """Return the prompts of the train, valid or test set in file order. `ledgers` gets that of each path."""
    if config.mock_data:
        raise InputError("--mock-data has no prompts; give --data-path.")
    shares = [share for group in requested_sets(config, "1", whole=False)[set_name].values() for share in group]
    if len({share.weight for share in shares}) > 1:
        raise InputError("prompts cannot be weighted; list the files without weights.")
    prompts: list[Prompt] = []
    for share in shares:
        ledger = Ledger()
        prompts += _read(share, *own_flags(share.path, config, tokenizer), ledger, resumed)
        if ledgers is not None:
            ledgers[share.path] = ledger
    return prompts


def _read(
    share: Share, config: DataConfig, tokenizer: Tokenizer | None, ledger: Ledger, resumed: Resumed
) -> Sequence[Prompt]:
    assert tokenizer is not None
    if resumed == "released":
        config = dataclasses.replace(config, skip_bad_records=True)
    reader = Reader(config, known_keys(config), config.input_key or "prompt", lambda _: None, ledger)
    prompts = []
    for record in reader.read(find_files(share.path, ledger, bool(resumed))):
        try:
            prompts.append(_prompt(record, config, tokenizer))
        except (BadRecordError, UnreadableTextError) as error:
            reader.rejects.add(record.place, error)
        else:
            ledger.count(record)
            # A reward function gets every key, so a doubt is no reason to stop.
            note_doubts(record, "prompts", ledger)
    ledger.warnings[:0] = reader.rejects.notes()
    span = share_of(share, len(prompts), fork=False)
    if not span:
        raise InputError(f"a split of {share.path} is empty: it has {len(prompts)} prompts in all; check --split.")
    return prompts[span.start : span.stop]


def _prompt(record: Record, config: DataConfig, tokenizer: Tokenizer) -> Prompt:
    if record.unfinished:
        raise BadRecordError("it is too long for a prompt; divide a text file with --document-separator")
    key = None if config.input_key or record.get("prompt") is not None else first_key(record, CHAT_KEYS)
    if key:
        chat = text_or_chat(record, key)
        prompt = chat if isinstance(chat, str) else with_system(chat, record, config)
    else:
        prompt = prompt_of(record, config, tokenizer.has_chat_template)
    if isinstance(prompt, str):
        text = after_system(prompt, record, config)
        found = Prompt(dict(record.values), text, tokenizer.prompt_ids(text) if prompt else [])
    else:
        found = _chat_prompt(record, prompt, tokenizer, folded(key or config.input_key or "prompt") == "prompt")
    if not found.ids:
        raise BadRecordError("its prompt is empty")
    return found


def _chat_prompt(record: Record, chat: Chat, tokenizer: Tokenizer, prefills: bool) -> Prompt:
    """prefills: a last turn of the assistant is the start of its reply, as in TRL, and not an answer to leave out."""
    asked = chat
    while asked and asked[-1]["role"] == "assistant":
        asked = asked[:-1]
    if not asked:
        raise BadRecordError("its prompt is empty")
    template = tokenizer.chat
    if prefills and len(asked) < len(chat) and chat[-1]["content"].strip():
        conversation = conversation_of(chat, record, template)
        text = continued(template, conversation)
    else:
        if len(asked) < len(chat):
            record.remarks.add("ended with the assistant's answer, which is left out of the prompt")
        conversation = conversation_of(asked, record, template)
        text = template.render(conversation, prompt=True)
    record.remarks.update(omissions(template, conversation, text, ()))
    ids = tokenizer.vocabulary.encode([text])[0]
    return Prompt(dict(record.values), asked[-1]["content"], ids, asked, conversation.tools, conversation.variables)
