"""Unused keys whose names say that the model was meant to see them, or to be trained by them."""

from collections.abc import Iterator, Mapping
from typing import Any

from anyshard.config.data import DataConfig
from anyshard.data.files.ledger import Ledger
from anyshard.data.files.record import TURN, Record, folded
from anyshard.errors import InputError

_PROMPTS = {
    *("prompt", "instruction", "question", "query", "problem", "input", "inputs", "context", "passage"),
    *("system", "system_prompt", "history", "messages", "conversation", "conversations"),
}
_ANSWERS = {"answer", "completion", "output", "response", "target", "targets", "chosen", "rejected"}
_LABELS = {"label", "labels", "kto_tag"}
_LOSS_MARKS = {"weight", "weights", "sample_weight", "mask", "masked", "train", "trainable", "train_detail"}
_MEDIA = {"image", "images", "image_url", "video", "videos", "audio", "audios"}


def note_doubts(record: Record, kind: str, ledger: Ledger) -> None:
    """kind: what the record was read as: documents, examples, preferences, classes, choices or prompts."""
    for key in record.unused_keys():
        name = folded(key.removeprefix(TURN))
        if key in ledger.doubtful or name in record.ignored or not (doubt := _doubt(name, kind)):
            continue
        # Many datasets hold the prompt twice: in a key of its own, and in the chat.
        if name in _PROMPTS | _ANSWERS and (key.startswith(TURN) or _is_repeated(record, key)):
            continue
        looks, fix = doubt
        ledger.doubtful[key] = f"it looks like {looks}. {fix}--ignore-keys {key.removeprefix(TURN)} goes on without it"


def refuse_doubts(name: str, ledger: Ledger, config: DataConfig) -> None:
    """A user who has named the keys has chosen, and so only gets a warning."""
    for key, doubt in ledger.doubtful.items():
        if not config.names_keys and not (config.objective and folded(key) in _LABELS):
            raise InputError(f"{name} has the key {key!r:.60}, which would not be used, though {doubt}.")


def _doubt(name: str, kind: str) -> tuple[str, str] | None:
    if name in _MEDIA:
        return "a picture, a video or a sound", "Only text is trained; "
    if name in _PROMPTS and kind != "documents":
        second = "--second-input-key or " if kind in ("classes", "choices") else ""
        return "part of the prompt", f"Name it with {second}--input-key, or as {{{name}}} in --prompt-template; "
    if kind == "prompts":
        return None
    if name in _PROMPTS | _ANSWERS and kind == "documents":
        return "half of a pair", "Name a pair's keys with --input-key and --target-key; "
    if name in _LABELS and kind not in ("classes", "choices"):
        return "a label", "To learn it, give --objective classification; "
    if name in _LOSS_MARKS or "loss" in name.split("_"):
        return "a mark for the loss", 'A turn with "weight": 0 is not scored; '
    return None


def _is_repeated(record: Record, key: str) -> bool:
    used = "\n".join(text for name in record.used for text in _texts(record.values.get(name)))
    texts = list(_texts(record.values[key]))
    return bool(texts) and all(text.strip() in used for text in texts)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str | int | float):
        yield str(value)
    elif isinstance(value, Mapping):
        yield from (text for key, item in value.items() if key not in ("role", "from") for text in _texts(item))
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
