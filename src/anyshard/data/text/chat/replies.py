"""Finding the assistant's replies in a rendered chat.

A template's generation marks say where they are. Without marks, the chat is rendered once more with a tag at the end
of each turn's text, which leaves its structure as it is. A reply then runs from the end of the generation prompt,
past its tag, to the token that ends it.
"""

import bisect
import re
from collections.abc import Collection
from os.path import commonprefix
from typing import NamedTuple

from anyshard.data.text.chat.sandbox import CLOSE, OPEN
from anyshard.data.text.chat.template import (
    REPLY,
    RESULT,
    STAND_IN,
    USER,
    ChatTemplate,
    Conversation,
    Message,
    calling,
    calls_of,
    function_of,
    with_function,
)
from anyshard.data.text.vocabularies import UnreadableTextError

_TAG = re.compile("\ud804(\\d+)(c?)\ud805")


class Reply(NamedTuple):
    turn: int
    span: range
    """Its characters, with the token that ends it. A turn whose tool results lie inside it has several replies."""


class _Anchor(NamedTuple):
    place: int
    turn: int
    in_call: bool
    """It follows the name of the turn's last call, and not the turn's text."""


def find_replies(template: ChatTemplate, chat: Conversation) -> tuple[str, list[Reply]]:
    """Return the text and its replies. The last gets a stop token if the template gives it none."""
    pieces = re.split(f"[{OPEN}{CLOSE}]", template.marked(chat))
    finder = _Finder(template, chat, "".join(pieces))
    replies = finder.from_marks(pieces) if len(pieces) > 1 else finder.from_tags()
    if not replies or replies[-1].turn < len(chat.messages) - 1:
        return finder.text, replies
    turn, span = replies[-1]
    if not (stop := finder.missing_stop(span)):
        return finder.text, replies
    return finder.text[: span.stop] + stop, [*replies[:-1], Reply(turn, range(span.start, span.stop + len(stop)))]


def turn_ends(template: ChatTemplate) -> list[str]:
    """Return the tokens at which the model must stop: those that end a plain reply, and a turn of tool calls."""
    ends = []
    # With two calls, a token that only closes a call shows up twice. Some templates allow just one.
    for trials in ([{"role": "assistant", "content": "b"}], [calling({"a": 1}, 2), calling({"a": 1})]):
        for message in trials:
            try:
                text, replies = find_replies(template, template.adapted(Conversation([USER, message])))
            except UnreadableTextError:
                continue
            if not replies:
                continue
            reply = text[replies[-1].span.start : replies[-1].span.stop]
            if (last := template.last_special.search(reply)) and reply.count(last[0]) == 1:
                ends.append(last[0])
            break
    return ends


def continued(template: ChatTemplate, chat: Conversation) -> str:
    """Return the text up to the end of the assistant's last words, for the model to go on from."""
    words = chat.messages[-1]["content"]
    text, tag, after = template.render(_tagged(chat, [len(chat.messages) - 1])).partition(_tag(len(chat.messages) - 1))
    if not tag:
        raise UnreadableTextError("the chat template leaves out the assistant's last turn, which is to be continued")
    spaces = words[len(words.rstrip()) :]
    return text + (spaces if after.startswith(spaces) else "")


class _Finder:
    def __init__(self, template: ChatTemplate, chat: Conversation, text: str) -> None:
        self._template, self._chat, self.text = template, chat, text
        self._roles = [message["role"] for message in chat.messages]
        self._openings: dict[str, str] = {}

    def from_marks(self, pieces: list[str]) -> list[Reply]:
        blocks, place = [], 0
        for number, piece in enumerate(pieces):
            if number % 2:
                blocks.append(range(place, place + len(piece)))
            place += len(piece)
        turns = [turn for turn, role in enumerate(self._roles) if role == "assistant"]
        if len(blocks) != len(turns):
            anchors = self._anchors()
            turns = [self._owner(block, anchors) for block in blocks]
        replies: list[Reply] = []
        for turn, block in zip(turns, blocks):
            if replies and replies[-1].turn == turn and replies[-1].span.stop == block.start:
                block = range(replies.pop().span.start, block.stop)
            if block and turn >= 0:
                replies.append(Reply(turn, block))
        limits = [*(reply.span.start for reply in replies[1:]), len(self.text)]
        return [Reply(turn, self._closed(span, limit)) for (turn, span), limit in zip(replies, limits)]

    def from_tags(self) -> list[Reply]:
        anchors, start = self._anchors(), 0
        replies: list[Reply] = []
        for number, anchor in enumerate(anchors):
            if self._roles[anchor.turn] != "assistant":
                continue
            before = anchors[number - 1] if number else None
            after = anchors[number + 1] if number + 1 < len(anchors) else None
            if before is None or before.turn != anchor.turn:
                start = max(self._start(anchor, before), replies[-1].span.stop if replies else 0)
            if after is None or after.turn != anchor.turn:
                replies.append(Reply(anchor.turn, range(start, self._end(anchor, after))))
        return [reply for reply in replies if reply.span]

    def missing_stop(self, span: range) -> str:
        template, last = self._template, self._template.last_special.search(self.text, span.start, span.stop)
        if last and (not template.open_ended or last[0] in (*template.stops, template.end_of_reply)):
            return ""
        if calls_of(self._chat.messages[-1]):
            answered = self._trial(self._chat.before(len(self._roles), RESULT))
            if answered.startswith(self.text[: span.stop]) and (
                found := template.next_special.match(answered, span.stop)
            ):
                return "" if last and last[0] == found[1] else found[1]
        return template.end_of_reply or template.stops[0]

    def _anchors(self) -> list[_Anchor]:
        self._tagged = _tagged(self._chat, range(len(self._roles)))
        rendered = self._trial(self._tagged)
        if _TAG.sub("", rendered) != self.text:
            # The template looks into some turn's text, and so renders it in another way once it has a tag.
            turns = range(len(self._roles))
            calm = [turn for turn in turns if _TAG.sub("", self._trial(_tagged(self._chat, [turn]))) == self.text]
            self._tagged = _tagged(self._chat, calm)
            rendered = self._trial(self._tagged)
            if _TAG.sub("", rendered) != self.text:
                raise UnreadableTextError("its assistant turns cannot be found in what the chat template makes of it")
        anchors: dict[str, _Anchor] = {}
        removed = 0
        for tag in _TAG.finditer(rendered):
            # A tool's name may be printed again with its result.
            anchors.setdefault(tag[0], _Anchor(tag.start() - removed, int(tag[1]), bool(tag[2])))
            removed += len(tag[0])
        return list(anchors.values())

    def _owner(self, block: range, anchors: list[_Anchor]) -> int:
        """Return the turn of a marked block: that of a tag in it, else of the assistant's nearest one, else -1."""
        first = bisect.bisect_right(anchors, block.start, key=lambda anchor: anchor.place)
        earlier, later = anchors[max(first - 1, 0) : first], anchors[first : first + 1]
        inside = [anchor for anchor in later if anchor.place <= block.stop]
        return next((a.turn for a in inside + earlier + later if self._roles[a.turn] == "assistant"), -1)

    def _closed(self, block: range, limit: int) -> range:
        """Marks may take in the newline after the end token, or leave the end token out."""
        template = self._template
        last = template.last_special.search(self.text, block.start, block.stop)
        if last and (not template.open_ended or last[0] in (*template.stops, template.end_of_reply)):
            return range(block.start, last.end())
        following = template.next_special.match(self.text, block.stop, limit)
        return range(block.start, following.end() if following else block.stop)

    def _start(self, anchor: _Anchor, before: _Anchor | None) -> int:
        place, opening = before.place if before else 0, self._opening(anchor.turn, before)
        between = self.text[place : anchor.place]
        shared = commonprefix([opening, between])  # noqa: RUF071
        if len(shared) < len(opening) and not self._template.special.search(shared):
            # The template adds something to a prompt's last turn, which is gone once a reply follows.
            opening = _after(self._before_a_reply(self._context(anchor.turn, before)), before) or opening
            shared = commonprefix([opening, between])  # noqa: RUF071
        if len(shared) < len(opening):
            # The prompt opens what this reply does not, such as <think>. Go back to a token's edge.
            edges = [found.end() for found in self._template.special.finditer(shared)]
            shared = shared[: max([0, *edges, *(found.end() for found in re.finditer(r"[\s>\]]", shared))])]
        start = place + len(shared)
        if before and before.turn > anchor.turn:
            # The template prints the turn's text after the results of its calls.
            words = self._chat.messages[anchor.turn]["content"].strip()
            if self.text.endswith(words, place, anchor.place):
                return anchor.place - len(words)
        return start

    def _opening(self, turn: int, before: _Anchor | None) -> str:
        """Return the text from the tag before a reply to where the model would begin to write."""
        role = self._roles[turn - 1] if before and before.turn == turn - 1 and not before.in_call else ""
        if role and role in self._openings:
            return self._openings[role]
        context = self._context(turn, before)
        head = self._trial(context, prompt=True) if turn else ""
        prompted = self._template.has_generation_prompt if role == "user" else head != self._trial(context)
        if not (head and prompted):
            head = self._before_a_reply(context) or head
        opening = self._openings[role] = _after(head, before)
        return opening

    def _context(self, turn: int, before: _Anchor | None) -> Conversation:
        return self._tagged.before(max(turn, before.turn + 1) if before else turn)

    def _before_a_reply(self, context: Conversation) -> str:
        head, shown, _ = self._trial(context.before(len(context.messages), REPLY)).partition(STAND_IN)
        # A space before the reply is the first thing that the model writes.
        return head.rstrip(" ") if shown else ""

    def _end(self, anchor: _Anchor, after: _Anchor | None) -> int:
        template, text, limit = self._template, self.text, after.place if after else len(self.text)
        if not anchor.in_call and (first := template.next_special.match(text, anchor.place, limit)):
            second = template.special.match(text, first.end(), limit)
            wrapped = second and second[0] in template.stops and first[1] not in template.stops
            return second.end() if second and wrapped else first.end()
        # What the turn ends with where it is the last, and where the next turn follows it, is its own.
        tail = _after(self._trial(self._tagged.before(anchor.turn + 1)), anchor)
        end = anchor.place + len(commonprefix([tail, text[anchor.place : limit]]))  # noqa: RUF071
        for token in template.special.finditer(text, anchor.place, limit):
            if token.start() >= end:
                break
            if token.end() > end or token[0] in (*template.stops, template.end_of_reply):
                return token.end()
        following = template.next_special.match(text, end, limit)
        if following and (template.open_ended or tail[end - anchor.place :].strip()):
            return following.end()
        last = template.last_special.search(text, anchor.place, end)
        return last.end() if last else end

    def _trial(self, chat: Conversation, prompt: bool = False) -> str:
        try:
            return self._template.render(chat, prompt)
        except UnreadableTextError:
            return ""


def _tag(turn: int, in_call: bool = False) -> str:
    return f"\ud804{turn}{'c' if in_call else ''}\ud805"


def _after(tagged_text: str, anchor: _Anchor | None) -> str:
    return _TAG.sub("", tagged_text.partition(_tag(anchor.turn, anchor.in_call))[2] if anchor else tagged_text)


def _tagged(chat: Conversation, turns: Collection[int]) -> Conversation:
    return chat.holding([_with_tags(m, turn) if turn in turns else m for turn, m in enumerate(chat.messages)])


def _with_tags(message: Message, turn: int) -> Message:
    content, calls, changes = message.get("content") or "", calls_of(message), dict[str, object]()
    if words := content.rstrip():
        changes["content"] = words + _tag(turn) + content[len(words) :]
    elif message["role"] == "assistant" and not calls:
        changes["content"] = _tag(turn) + content
    if calls and isinstance(name := function_of(calls[-1]).get("name"), str):
        changes["tool_calls"] = [*calls[:-1], with_function(calls[-1], name=name + _tag(turn, in_call=True))]
    return {**message, **changes}
