"""The ids that lie between two replies.

The chat is never rendered again as a whole: that would tokenize the replies anew, and templates such as Qwen3's rewrite
earlier turns. Only the new messages are rendered, after a stand-in for the reply, and what follows that is kept.
"""

import re
from collections.abc import Sequence
from typing import Any

from anyshard.data.prompts import Prompt
from anyshard.data.text.chat.template import REPLY, RESULT, STAND_IN, Conversation, Message
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.data.text.vocabularies import UnreadableTextError

_PROBE = "anyshardprobe"


def observation_ids(tokenizer: Tokenizer, prompt: Prompt, last_token: int, messages: Sequence[Message]) -> list[int]:
    """Return the ids that close a reply, show the messages and open the next reply.

    Raises UnreadableTextError if the chat template refuses the messages, or would leave one out.
    """
    stopped = last_token in tokenizer.stop_ids
    if prompt.chat is None:
        return _continuing(tokenizer, "".join(message["content"] for message in messages))
    template, text = tokenizer.chat, _after_reply(tokenizer, prompt, messages)
    closing = template.next_special.match(text)
    # Under an open-ended template, the token that ends a reply says who speaks next.
    if stopped and closing and (not template.open_ended or tokenizer.vocabulary.id_of(closing[1]) == last_token):
        ids = tokenizer.vocabulary.encode([text[closing.start(1) :]])[0]
        return ids[ids.index(tokenizer.vocabulary.id_of(closing[1]) or 0) + 1 :]
    return _continuing(tokenizer, text)


def _continuing(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.without_lead(text, tokenizer.vocabulary.encode([tokenizer.lead + text])[0]) if text else []


def _after_reply(tokenizer: Tokenizer, prompt: Prompt, messages: Sequence[Message]) -> str:
    """Return the text from the end of a reply's own words up to the start of the next reply."""
    messages = [
        {"name": RESULT["name"], "tool_call_id": f"call{number:05}", **each} if each["role"] == "tool" else each
        for number, each in enumerate(messages)
    ]
    probes = [{**message, "content": f"{_PROBE}{number}x"} for number, message in enumerate(messages)]
    # Many templates show a tool's result only after a call of it.
    replies = [_calls_of(messages), REPLY] if messages and messages[0]["role"] == "tool" else [REPLY]
    problem = ""
    for reply in replies:
        try:
            probed = _rendered_after(tokenizer, prompt, reply, probes)
        except UnreadableTextError as error:
            problem = str(error)
            continue
        if lost := [probe["role"] for probe in probes if probe["content"] not in probed]:
            problem = f"the chat template leaves out a message of the role {lost[0]!r}"
        else:
            return _rendered_after(tokenizer, prompt, reply, messages)
    raise UnreadableTextError(problem)


def _calls_of(messages: Sequence[Message]) -> Message:
    """Return a stand-in for the reply that the tools' messages answer."""
    calls: list[dict[str, Any]] = [
        {
            "id": each["tool_call_id"],
            "type": "function",
            "function": {"name": each["name"], "arguments": {"a": STAND_IN}},
        }
        for each in messages
        if each["role"] == "tool"
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _rendered_after(tokenizer: Tokenizer, prompt: Prompt, reply: Message, messages: Sequence[Message]) -> str:
    template = tokenizer.chat
    chat = Conversation([*(prompt.chat or ()), reply, *messages], prompt.tools, prompt.variables or {})
    _, found, text = template.render(template.adapted(chat), prompt=True).rpartition(STAND_IN)
    if not found:
        raise UnreadableTextError("the chat template leaves out the assistant's reply")
    if reply is REPLY:
        return text
    # The end of the call is the model's to write. The turn ends with the first token at which it would stop.
    ends = [*map(tokenizer.vocabulary.token_of, [*tokenizer.turn_end_ids, *tokenizer.stop_ids]), template.end_of_reply]
    special = (found for found in re.finditer(template.special, text) if found[0] in ends)
    if not (end := next(special, None)):
        raise UnreadableTextError("the chat template has no token that ends a call of a tool")
    return text[end.start() :]
