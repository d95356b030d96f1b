"""What a chat template leaves out of a chat."""

import json
import re
from collections.abc import Collection, Iterator

from anyshard.data.text.chat.template import REASONING_KEYS, ChatTemplate, Conversation, calls_of, function_of

_THINKING = re.compile(r"</?think>")
_SPLIT = "; --split-turns trains each reply in its own context"


def shown(part: str, text: str) -> bool:
    """Templates may trim a part, quote it as JSON, or change its spaces."""
    part = part.strip()
    if part in text or any(json.dumps(part, ensure_ascii=only)[1:-1] in text for only in (False, True)):
        return True
    return "".join(part.split()) in "".join(text.split())


def reasoning_in(content: str) -> str:
    return "".join(_THINKING.split(content.rpartition("</think>")[0])[-1:])


def omissions(template: ChatTemplate, chat: Conversation, text: str, scored: Collection[int]) -> Iterator[str]:
    """Yield a remark for each kind of thing that is not in `text`. Only the reasoning of `scored` turns counts."""
    for turn, message in enumerate(chat.messages):
        role, content = message["role"], message["content"]
        if role == "assistant":
            thoughts = {key: message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)}
            if turn in scored:
                for key, thought in {"content": reasoning_in(content), **thoughts}.items():
                    if not shown(thought, text):
                        fix = _SPLIT if template.knows(key) else f"; it does not read {key!r}, so see --chat-template"
                        yield f"had reasoning that the chat template leaves out{fix}"
            content = content.rpartition("</think>")[2]
        if not shown(content, text):
            fix = _SPLIT if role == "system" and _in_prompt(template, chat, content) else ""
            yield f"had text in a turn of the role {role} that the chat template leaves out{fix}"
        if any(str(function_of(call).get("name", "")) not in text for call in calls_of(message)):
            yield "had tool calls that the chat template leaves out"
    if chat.tools and not template.knows("tools"):
        yield "had tools that the chat template leaves out"
    for name in chat.variables:
        if not template.knows(name):
            yield f"set the template variable {name!r:.60}, which the chat template does not read"


def _in_prompt(template: ChatTemplate, chat: Conversation, part: str) -> bool:
    roles = [message["role"] for message in chat.messages]
    return "user" in roles and shown(part, template.trial(*chat.messages[: roles.index("user") + 1], prompt=True))
