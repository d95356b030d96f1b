"""The prompts and chats in a record, whichever convention wrote them."""

import ast
import json
import re
from typing import Any

from anyshard.config.data import DataConfig
from anyshard.data.files.record import TURN, BadRecordError, Record, unescaped
from anyshard.data.text.chat.template import ChatTemplate, Conversation
from anyshard.data.text.turns import Turn, read_turn

Chat = list[Turn]
CHAT_KEYS = ("messages", "conversations", "conversation")
_PROMPT_KEYS = ("prompt", "instruction")
_SYSTEM_KEYS = ("system", "system_prompt")
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1""")
_LONGEST_LITERAL = 1 << 22


def first_key(record: Record, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if record.get(key) is not None), None)


def text_or_chat(record: Record, key: str) -> str | Chat:
    value = _unpacked(record.require(key), record)
    if isinstance(value, dict) and ("role" in value or "from" in value):
        value = [value]
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return [read_turn(turn, record) for turn in value]
    return record.text(key)


def conversation_of(chat: Chat, record: Record, template: ChatTemplate) -> Conversation:
    """Return the chat with the record's tools and template variables, in the form that the template reads."""
    tools = _json_under(record, "tools")
    if not tools and isinstance(functions := _json_under(record, "functions"), list):
        tools = [{"type": "function", "function": function} for function in functions]
    variables = _json_under(record, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadRecordError(f"its chat_template_kwargs are {variables!r:.60}, not an object")
    variables = {name: value for name, value in variables.items() if value is not None}
    if template.knows("documents") and isinstance(record.get("documents"), list):
        variables["documents"] = record.take("documents")
    conversation = template.adapted(Conversation(chat, tools or None, variables))
    for key in {key for message in conversation.messages for key in message} - {"role", "content", "weight"}:
        (record.used if template.knows(key) else record.unused_in_turns).add(TURN + key)
    return conversation


def _json_under(record: Record, key: str) -> Any:
    value = record.take(key)
    try:
        return (json.loads(value) if isinstance(value, str) and value.strip() else value) or None
    except ValueError:
        raise BadRecordError(f"its {key} are not valid JSON") from None


def _unpacked(value: Any, record: Record) -> Any:
    """Tables hold a chat as JSON text, or as Python prints it if pandas wrote them."""
    if not isinstance(value, str) or not (found := _CHAT_AS_TEXT.match(value)):
        return value
    try:
        if found[1] == '"':
            return json.loads(value)
        if len(value) <= _LONGEST_LITERAL:
            # NumPy prints an array with no commas. No string in it holds a real newline.
            return ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    record.remarks.add("had text that begins like a chat but cannot be read as one, and is taken as plain text")
    return value


def as_chat(value: str | Chat, role: str) -> Chat:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def with_system(chat: Chat, record: Record, config: DataConfig) -> Chat:
    if chat[0]["role"] == "system":
        return chat
    system = _own_system(record, config) or unescaped(config.system_prompt or "")
    return [{"role": "system", "content": system}, *chat] if system else chat


def _own_system(record: Record, config: DataConfig) -> str:
    key = first_key(record, _SYSTEM_KEYS[:1] if config.names_keys else _SYSTEM_KEYS)
    return record.text(key) if key and isinstance(record.get(key), str) else ""


def prompt_of(record: Record, config: DataConfig, has_chat_template: bool, key: str | None = None) -> str | Chat:
    """Return the prompt under --input-key, `key`, `prompt` or Alpaca's keys, wrapped as the flags ask."""
    key = config.input_key or key or first_key(record, _PROMPT_KEYS) or "prompt"
    template = config.prompt_template
    prompt = "" if template and "{input}" not in template else text_or_chat(record, key)
    wants_chat = config.apply_chat_template or config.system_prompt is not None
    history: Chat = []
    if isinstance(prompt, str) and key == "instruction" and not config.input_key:
        # Dolly calls it the context.
        details_keys = ("input",) if template or config.names_keys else ("input", "context")
        details = next((record.text(name) for name in details_keys if record.get(name)), "")
        wants_chat = wants_chat or (has_chat_template and template is None)
        history = _history(record)
        if template and "{instruction}" in template and "{input}" in template:
            prompt = details  # The template places Alpaca's two keys itself.
        elif wants_chat or template or history:
            prompt += f"\n\n{details}" if details else ""
        else:
            prompt = (
                f"### Instruction:\n{prompt}\n\n"
                + (f"### Input:\n{details}\n\n" if details else "")
                + "### Response:\n"
            )
    if template is not None:
        if not isinstance(prompt, str):
            raise BadRecordError("its prompt is a chat, which --prompt-template cannot wrap")
        prompt = filled(template, prompt, record)
    if isinstance(prompt, str) and not (wants_chat or history):
        return prompt
    return with_system(history + as_chat(prompt, "user"), record, config)


def after_system(prompt: str, record: Record, config: DataConfig) -> str:
    """Return a plain prompt after the record's system text, unless flags have said what the prompt is."""
    system = "" if config.names_keys or config.prompt_template else _own_system(record, config)
    return f"{system}\n\n{prompt}" if system and system.strip() not in prompt else prompt


def _history(record: Record) -> Chat:
    pairs = record.take("history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecordError("its history is not a list of [question, answer] pairs")
    turns = ({"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair))
    return [read_turn(turn, record) for turn in turns]


def filled(template: str, prompt: str, record: Record) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] == "input":
            return prompt
        # Beside {input}, braces that name no key are the prompt's own, as in \boxed{x}.
        return match[0] if record.get(match[1]) is None and "{input}" in template else record.text(match[1])

    return re.sub(r"\{(\w+)\}", value, unescaped(template))
