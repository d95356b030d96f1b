"""From a chat to the texts that are trained, each with the characters that are scored."""

from collections.abc import Iterator
from typing import NamedTuple

from anyshard.data.text.chat.omissions import omissions, reasoning_in, shown
from anyshard.data.text.chat.replies import Reply, find_replies
from anyshard.data.text.chat.template import ChatTemplate, Conversation


class Scored(NamedTuple):
    text: str
    spans: list[range]
    remarks: set[str]


def score_whole(template: ChatTemplate, chat: Conversation, first: int) -> Scored:
    """Score the assistant's turns from message `first` on."""
    text, replies = find_replies(template, chat)
    return _scored(template, chat, text, replies, _scored_turns(chat, first))


def score_each_reply(template: ChatTemplate, chat: Conversation, first: int) -> list[Scored]:
    """Score each reply after the very prompt that it answers. Replies share a text where that changes nothing."""
    groups: list[tuple[Conversation, str, list[Reply]]] = []
    for turn in reversed(_scored_turns(chat, first)):
        own = chat.before(turn + 1)
        text, replies = _as_last_turn(template, own)
        if groups and replies and groups[-1][1].startswith(text[: replies[-1].span.stop]):
            groups[-1][2][:0] = replies
        else:
            groups.append((own, text, replies))
    if not groups:
        return [score_whole(template, chat, first)]
    return [
        _scored(template, own, text, replies, [reply.turn for reply in replies] or [len(own.messages) - 1])
        for own, text, replies in reversed(groups)
    ]


def _scored_turns(chat: Conversation, first: int) -> list[int]:
    wanted = (m["role"] == "assistant" and m.get("weight", 1) != 0 for m in chat.messages)
    return [turn for turn, scored in enumerate(wanted) if scored and turn >= first]


def _as_last_turn(template: ChatTemplate, chat: Conversation) -> tuple[str, list[Reply]]:
    """Some templates drop the system turn, or all reasoning, from a chat that ends with the assistant."""
    turn = len(chat.messages) - 1
    text, replies = find_replies(template, chat)
    replies = [reply for reply in replies if reply.turn == turn]
    if len(replies) != 1 or not turn:
        return text, replies
    span, content = replies[0].span, chat.messages[turn]["content"]
    prompt, reply = template.render(chat.before(turn), prompt=True), text[span.start : span.stop]
    answer = content.rpartition("</think>")[2].strip()
    if answer and answer in reply and not shown(reasoning_in(content), reply):
        opened = prompt.rstrip().endswith("<think>")
        reply = (content.strip().removeprefix("<think>").lstrip() if opened else content.strip()) + (
            reply.partition(answer)[2]
        )
    elif all(shown(message["content"], text) for message in chat.messages if message["role"] == "system"):
        return text, replies
    return prompt + reply, [Reply(turn, range(len(prompt), len(prompt) + len(reply)))]


def _scored(template: ChatTemplate, chat: Conversation, text: str, replies: list[Reply], turns: list[int]) -> Scored:
    wanted = set(turns)
    replies = [reply for reply in replies if reply.turn in wanted]
    remarks = {*omissions(template, chat, text, wanted), *_flaws(template, text, replies, wanted)}
    return Scored(text, [reply.span for reply in replies], remarks)


def _flaws(template: ChatTemplate, text: str, replies: list[Reply], wanted: set[int]) -> Iterator[str]:
    last_spans = dict(replies)
    if wanted - last_spans.keys():
        yield "had an assistant's turn that cannot be found in what the chat template makes of it, and is not scored"
    if not all(template.last_special.search(text, span.start, span.stop) for span in last_spans.values()):
        yield "had a reply that the chat template ends with no special token, so it does not teach the model to stop"
