"""One turn of a chat, whichever convention wrote it."""

import json
from typing import Any

from anyshard.data.files.record import TURN, BadRecordError, Record, checked_text, folded

Turn = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", "ipython")},
}
# OpenAI's, ms-swift's, LLaMA-Factory's, slime's and Axolotl's. Under each, 0 or false keeps a turn out of the loss.
_LOSS_MARKS = ("weight", "loss", "loss_weight", "step_loss_mask", "loss_mask", "train", "training")


def read_turn(turn: dict[str, Any], record: Record) -> Turn:
    """Return it with a role, text as its content, any calls under tool_calls, and weight 0 if it is not scored."""
    # Parquet gives every turn the keys of every other, as nulls.
    message = {key: value for key, value in turn.items() if value is not None and key not in ("from", "value")}
    for key in [key for key in message if folded(str(key)) in record.ignored]:
        record.unused_in_turns.add(TURN + key)
        del message[key]
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise BadRecordError(f"a turn has the role {speaker!r:.40}, not system, user, assistant or tool")
    message["role"], content = _ROLES[speaker], message.get("content", turn.get("value"))
    if isinstance(message.get("tool_calls"), str):
        message["tool_calls"] = _calls(message["tool_calls"] or "[]")
    if (call := message.pop("function_call", None)) and not message.get("tool_calls"):
        record.used.add(TURN + "function_call")
        message["tool_calls"] = _calls(call)
    if content is None and "tool_calls" not in message:
        raise BadRecordError(f"a turn has no content; its keys are {', '.join(map(repr, turn))}")
    if isinstance(content, list) and all(_text_of(part) is not None for part in content):
        content = _joined(content, message)
    elif isinstance(content, dict | list) and message["role"] == "tool":
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str | None):
        raise BadRecordError(f"a turn's content is {content!r:.100}, not text; only text is trained")
    message["content"] = checked_text(content or "")
    if speaker == "function_call":
        message |= {"content": "", "tool_calls": _calls(message["content"])}
    _read_loss_marks(message, record)
    return message


def _text_of(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    typed = part.get("type") in ("text", "reasoning", "thinking", "tool_call")
    texts = [part.get("text"), *((part.get("value"), part.get(part["type"])) if typed else ())]
    return next((text for text in texts if isinstance(text, str)), None)


def _joined(parts: list[dict[str, Any]], message: Turn) -> str:
    """Return the text of a content's parts, having moved reasoning and calls to their own keys."""
    content = ""
    for part in parts:
        text = _text_of(part) or ""
        if part.get("type") in ("reasoning", "thinking"):
            message["reasoning_content"] = message.get("reasoning_content", "") + text
        elif part.get("type") == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", ()), *_calls(text)]
        else:
            content += text
    return content


def _calls(given: Any) -> list[Any]:
    try:
        calls = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        raise BadRecordError(f"a function_call is not valid JSON: {given!r:.60}") from None
    return [
        call if isinstance(call, dict) and "function" in call else {"type": "function", "function": call}
        for call in (calls if isinstance(calls, list) else [calls])
    ]


def _read_loss_marks(message: Turn, record: Record) -> None:
    marks = {key: message.pop(key) for key in _LOSS_MARKS if isinstance(message.get(key), int | float)}
    record.used.update(TURN + key for key in marks)
    if "weight" in message:
        record.unused_in_turns.add(TURN + "weight")
    if message["role"] != "assistant":
        if any(value for key, value in marks.items() if key not in ("weight", "step_loss_mask")):
            record.remarks.add("marked a turn for the loss that is not the assistant's, and so is not scored")
    elif 0 in marks.values():
        message["weight"] = 0
    elif any(value != 1 for value in marks.values()):
        record.remarks.add("gave a turn a weight other than 0 or 1, which counts as 1")
