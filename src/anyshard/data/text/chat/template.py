"""A chat template, and what trial chats reveal about its conventions."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from anyshard.data.text.chat.sandbox import CLOSE, OPEN, SandboxedTemplate
from anyshard.data.text.vocabularies import UnreadableTextError

Message = Mapping[str, Any]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
STAND_IN = "\ud803"
USER, REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": STAND_IN}
# Mistral's templates insist on ids of nine characters.
RESULT = {"role": "tool", "name": "f", "tool_call_id": "call00001", "content": "b"}


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Any = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Further variables for the template, such as enable_thinking."""

    def holding(self, messages: Sequence[Message]) -> "Conversation":
        return dataclasses.replace(self, messages=messages)

    def before(self, turn: int, *then: Message) -> "Conversation":
        return self.holding([*self.messages[:turn], *then])


def calling(arguments: Any, count: int = 1) -> Message:
    """Return an assistant's turn that calls a tool."""
    call = {"id": RESULT["tool_call_id"], "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def function_of(call: Any) -> Mapping[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def with_function(call: Any, **changes: Any) -> Any:
    function = {**function_of(call), **changes}
    return {**call, "function": function} if "function" in call else function


def calls_of(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


class ChatTemplate:
    def __init__(
        self, sources: Mapping[str, str], variables: Mapping[str, Any], special: Iterable[str], stops: Sequence[str]
    ) -> None:
        """`sources` holds the template named default, and may hold tool_use. `stops` begin with the end token."""
        self._templates = {name: SandboxedTemplate(source) for name, source in sources.items()}
        self._variables, self.stops = variables, stops
        tokens = "|".join(re.escape(t) for t in sorted(special, key=len, reverse=True) if t.strip()) or "(?!)"
        self.special = re.compile(tokens)
        self.next_special = re.compile(rf"\s*({tokens})")
        self.last_special = re.compile(rf"(?:{tokens})(?=\s*\Z)")

    def knows(self, name: str) -> bool:
        """Whether the template mentions a variable or a key at all."""
        return any(name in template.names for template in self._templates.values())

    def render(self, chat: Conversation, prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant's next reply would begin."""
        return self.marked(chat, prompt).replace(OPEN, "").replace(CLOSE, "")

    def marked(self, chat: Conversation, prompt: bool = False) -> str:
        """Return the text with its generation marks, if the template has any."""
        template = self._templates.get("tool_use" if chat.tools else "default") or self._templates["default"]
        variables = {"tools": None, "documents": None, **self._variables, **chat.variables}
        variables |= {"tools": chat.tools} if chat.tools else {}
        return template.render(variables | {"messages": chat.messages, "add_generation_prompt": prompt})

    def trial(self, *messages: Message, prompt: bool = False) -> str:
        """Return the text of a chat that the template is free to refuse: then it is empty."""
        try:
            return self.render(Conversation(messages), prompt)
        except UnreadableTextError:
            return ""

    def after_last_reply(self) -> str:
        return self.trial(USER, REPLY).partition(STAND_IN)[2]

    @cached_property
    def open_ended(self) -> bool:
        """Whether a reply gets no end token until the next turn begins, as under GLM's templates."""
        return not self.special.search(self.after_last_reply())

    @cached_property
    def end_of_reply(self) -> str | None:
        """The special token after a reply that the user then answers."""
        found = self.next_special.match(self.trial(USER, REPLY, USER).partition(STAND_IN)[2])
        return found[1] if found else None

    @cached_property
    def has_generation_prompt(self) -> bool:
        return self.trial(USER, prompt=True) != self.trial(USER)

    def adapted(self, chat: Conversation) -> Conversation:
        """Return the chat with its reasoning and its calls' arguments in the form that this template reads."""
        return chat.holding([self._adapted(message) for message in chat.messages])

    def _adapted(self, message: Message) -> Message:
        given = [key for key in REASONING_KEYS if message.get(key)]
        if given and not any(map(self.knows, given)) and (known := next(filter(self.knows, REASONING_KEYS), None)):
            message = {key: value for key, value in message.items() if key != given[0]} | {known: message[given[0]]}
        if calls := calls_of(message):
            message = {**message, "tool_calls": [self._adapted_call(call) for call in calls]}
        return message

    def _adapted_call(self, call: Any) -> Any:
        arguments = function_of(call).get("arguments")
        if isinstance(arguments, str) and not self._takes_text_arguments:
            try:
                return with_function(call, arguments=json.loads(arguments or "{}"))
            except ValueError:
                raise UnreadableTextError(f"a tool call's arguments are not valid JSON: {arguments!r:.60}") from None
        if isinstance(arguments, Mapping) and self._takes_only_text_arguments:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call

    @cached_property
    def _takes_text_arguments(self) -> bool:
        """OpenAI's format holds them as JSON text, which most templates would quote once more."""
        text = '{"key":  "value"}'
        return text in self.trial(USER, calling(text)) or "value" not in self.trial(USER, calling(json.loads(text)))

    @cached_property
    def _takes_only_text_arguments(self) -> bool:
        arguments = {"key": "value"}
        rendered = self.trial(USER, calling(arguments))
        return self._takes_text_arguments and (not rendered or str(arguments) in rendered)
