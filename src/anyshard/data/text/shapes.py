"""Recognising what a record is, and turning it into the sequences that the cache stores.

An example is stored as one document whose sequences alternate: unscored, scored, unscored, and so on.
A preference is two examples. A labelled record is its class, then its texts. An example with a verdict is that
class, then the example.
"""

import re
from dataclasses import replace
from os.path import commonprefix
from typing import Any, Literal

from anyshard.config.data import KEY_FLAGS, PAIRWISE, DataConfig
from anyshard.data.files.record import BadRecordError, Record, checked_text, folded
from anyshard.data.text.chat.scoring import Scored, score_each_reply, score_whole
from anyshard.data.text.encoding import Document, DocumentFormat, Draft, Ids
from anyshard.data.text.messages import (
    CHAT_KEYS,
    Chat,
    after_system,
    as_chat,
    conversation_of,
    filled,
    first_key,
    prompt_of,
    text_or_chat,
    with_system,
)
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError

RecordKind = Literal["documents", "examples", "preferences", "verdicts", "classes", "choices"]
_TEXT_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
_SINGLE_TEXTS = ("text", "sentence", "question", "context", "prompt")
_CHOICES = ("choices", "options", "endings")
_LABELS = ("label", "answer")
_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_VERDICTS = ("label", "kto_tag")
_QUESTIONS = ("prompt", "instruction", "question", "query", "input", *CHAT_KEYS)
_OF_DOCUMENTS = ("causal", "prefix-lm", "span-corruption", "masked-lm")


def known_keys(config: DataConfig) -> set[str]:
    usual = ["prompt", "completion", "instruction", "output", "input_ids", "label", *CHAT_KEYS, *_CHOICES]
    usual += [*_SINGLE_TEXTS, *(key for pair in _TEXT_PAIRS for key in pair)]
    return {*usual, *filter(None, (getattr(config, name) for name in KEY_FLAGS))}


def kind_of(record: Record, config: DataConfig, encoder: bool) -> RecordKind:
    objective, text_key = config.objective, config.text_key or "text"
    if record.raw_text:
        return "documents"
    if objective == "classification" or (objective is None and _looks_labelled(record, config, encoder)):
        return "choices" if config.choices_key or first_key(record, _CHOICES) else "classes"
    if objective == "kto":
        paired = first_key(record, (config.chosen_key,)) and first_key(record, (config.rejected_key,))
        return "preferences" if paired else "verdicts"
    if objective in PAIRWISE:
        return "preferences"
    if config.text_key or (objective in _OF_DOCUMENTS and not config.input_key and first_key(record, (text_key,))):
        return "documents"
    if config.target_key:
        return "examples"
    if objective is None and first_key(record, (config.chosen_key,)) and first_key(record, (config.rejected_key,)):
        return "preferences"
    if config.input_key or first_key(record, CHAT_KEYS) or _answer_key(record):
        return "examples"
    if first_key(record, ("input_ids",)):
        return "examples" if first_key(record, _MASKS) else "documents"
    if first_key(record, (text_key,)):
        return "documents"
    raise BadRecordError(
        f"it has no key 'text', 'messages' or 'prompt' and 'completion'; its keys are {record.keys_present()}. "
        "Name a document's key with --text-key, or a pair's with --input-key and --target-key"
    )


def _looks_labelled(record: Record, config: DataConfig, encoder: bool) -> bool:
    if config.num_labels or config.label_names or config.choices_key or config.second_input_key:
        return True
    return encoder and not config.text_key and bool(config.target_key or first_key(record, ("label",)))


def _answer_key(record: Record) -> str | None:
    if first_key(record, ("prompt",)):
        return first_key(record, ("completion",))
    return first_key(record, ("output", "response")) if first_key(record, ("instruction",)) else None


def needs_tokenizer(record: Record, config: DataConfig) -> bool:
    """False for a record that holds ids already, unless the flags name its text."""
    return bool(config.text_key or config.input_key) or record.get("input_ids") is None


def draft_ids(record: Record, kind: RecordKind) -> Draft:
    ids = record.require("input_ids")
    if not isinstance(ids, list) or not all(type(number) is int and 0 <= number < 1 << 31 for number in ids):
        raise BadRecordError("its input_ids are not a list of token ids")
    visible = record.take("attention_mask") or [1] * len(ids)
    key = first_key(record, _MASKS) if kind == "examples" else None
    marks = record.take(key) if key else [1] * len(ids)
    if not all(isinstance(values, list) and len(values) == len(ids) for values in (marks, visible)):
        raise BadRecordError("its labels or masks are not as long as its input_ids")
    if key == "labels" and any(mark not in (-100, number) for mark, number in zip(marks, ids)):
        raise BadRecordError("each of its labels must be -100 or the input id at the same place, not shifted")
    parts: Document = [[]]
    for number, mark, shown in zip(ids, marks, visible):
        if shown:
            if kind == "examples" and (mark != -100 if key == "labels" else bool(mark)) == len(parts) % 2:
                parts.append([])
            parts[-1].append(number)
    return Draft([], lambda _: [parts if any(parts) else []])


class Drafter:
    """Turns the records of one kind into drafts."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, kind: RecordKind, sentences: bool) -> None:
        self._config, self._tokenizer, self._kind = config, tokenizer, kind
        self.saw_chats = False
        keys, start = (config.text_key or "text",), tokenizer.vocabulary.frame.start
        self._documents = (
            DocumentFormat(keys, split_sentences=True)
            if sentences
            else DocumentFormat(keys, start, (tokenizer.eos_id,), single_end=True)
        )

    def __call__(self, record: Record) -> Draft:
        if self._kind == "documents":
            return self._documents.draft(record)
        if self._kind == "examples":
            return Draft([], lambda _: []) if self._is_rejected(record) else self._example(record)
        if self._kind == "verdicts":
            verdict = _verdict(record)
            return replace(self._example(record), label=verdict)
        return self._preference(record) if self._kind == "preferences" else self._labelled(record)

    def _is_rejected(self, record: Record) -> bool:
        """KTO's data marks each answer as good or bad."""
        key = None if self._config.names_keys else first_key(record, _VERDICTS)
        if key is None or str(record.get(key)).lower() not in ("true", "false"):
            return False
        if str(record.take(key)).lower() == "true":
            return False
        record.remarks.add(
            f"had {key} false, which marks a bad answer in KTO's data (left out; --objective kto learns from it)"
        )
        record.used.update(record.values)
        return True

    def _example(self, record: Record) -> Draft:
        config = self._config
        chat_key = config.input_key or first_key(record, CHAT_KEYS)
        answered = config.target_key or (chat_key and folded(chat_key) == "prompt" and _answer_key(record))
        if chat_key and not answered:
            chat = text_or_chat(record, chat_key)
            if not isinstance(chat, str):
                if config.prompt_template:
                    raise InputError("--prompt-template wraps plain prompts, and the data holds chats; leave it out.")
                chat = with_system(chat, record, config)
                # A verdict is on the answer to the last question alone.
                asked = [place for place, turn in enumerate(chat) if turn["role"] == "user"]
                return self._chats(record, [chat], asked[-1] if asked and self._kind == "verdicts" else 0)
            if not _answer_key(record):
                raise BadRecordError(
                    f"{chat_key!r} is no chat, so give --target-key; its keys are {record.keys_present()}"
                )
        prompt = prompt_of(record, config, self._tokenizer.has_chat_template)
        return self._answers(
            record, prompt, [text_or_chat(record, config.target_key or _answer_key(record) or "completion")]
        )

    def _preference(self, record: Record) -> Draft:
        config = self._config
        chosen, rejected = (text_or_chat(record, key) for key in (config.chosen_key, config.rejected_key))
        if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] in ("system", "user"):
            chosen, rejected = with_system(chosen, record, config), with_system(rejected, record, config)
            shared = next((place for place, (a, b) in enumerate(zip(chosen, rejected)) if a != b), None)
            last = min(len(chosen), len(rejected)) - 1
            return self._chats(record, [chosen, rejected], last if shared is None else shared)
        key = first_key(record, _QUESTIONS[:2]) or self._question_key(record, chosen, rejected)
        if config.input_key or config.prompt_template or key:
            prompt = prompt_of(record, config, self._tokenizer.has_chat_template, key)
            return self._answers(record, prompt, [chosen, rejected])
        if not (isinstance(chosen, str) and isinstance(rejected, str)):
            raise BadRecordError(f"it has no prompt, so give --input-key; its keys are {record.keys_present()}")
        # The prompt is the whole words that both texts begin with.
        common = re.match(r"(?s).*\S(?=\s)", commonprefix([chosen, rejected]))  # noqa: RUF071
        cut = common.end() if common else 0
        return self._answers(record, chosen[:cut], [chosen[cut:], rejected[cut:]])

    def _question_key(self, record: Record, chosen: str | Chat, rejected: str | Chat) -> str | None:
        """Return the key of a preference's prompt, unless the answers begin with that prompt themselves."""
        key = next((key for key in _QUESTIONS if record.get(key)), None)
        question = record.get(key) if key else None
        if isinstance(question, str):
            both = isinstance(chosen, str) and isinstance(rejected, str)
            return None if both and question.strip() in commonprefix([str(chosen), str(rejected)]) else key  # noqa: RUF071
        last = question[-1] if isinstance(question, list) else None
        answered = isinstance(last, dict) and (last.get("role") or last.get("from")) in ("assistant", "gpt")
        return None if answered else key

    def _answers(self, record: Record, prompt: str | Chat, answers: list[str | Chat]) -> Draft:
        texts = [text for text in (prompt, *answers) if isinstance(text, str)]
        if len(texts) <= len(answers):
            context = with_system(as_chat(prompt, "user"), record, self._config)
            return self._chats(record, [context + as_chat(answer, "assistant") for answer in answers], len(context))
        tokenizer, end = self._tokenizer, [self._tokenizer.eos_id]
        context_text, replies = after_system(texts[0], record, self._config), texts[1:]
        if not all(replies):
            record.remarks.add("had an empty answer, so teach only to stop")
        lead = tokenizer.lead if context_text else ""

        def finish(ids: list[Ids]) -> list[Document]:
            endings = [tokenizer.without_lead(reply, own) if lead else own for reply, own in zip(replies, ids[1:])]
            return [[tokenizer.started(ids[0]), own if own[-1:] == end else own + end] for own in endings]

        return Draft([context_text, *(lead + reply for reply in replies)], finish)

    def _chats(self, record: Record, chats: list[Chat], first_scored: int) -> Draft:
        template, scored = self._tokenizer.chat, list[Scored]()
        for chat in (conversation_of(chat, record, template) for chat in chats):
            if self._config.split_turns and self._kind == "examples":
                scored += score_each_reply(template, chat, first_scored)
            else:
                scored.append(score_whole(template, chat, first_scored))
        documents = []
        for text, spans, remarks in scored:
            places = [place for span in spans for place in (span.start, span.stop)]
            ids, cuts = self._tokenizer.vocabulary.locate(checked_text(text), places)
            if cuts != sorted(cuts):
                raise BadRecordError("its assistant turns cannot be found in what the chat template makes of it")
            documents.append([ids[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(ids)])])
            record.remarks |= remarks
        self.saw_chats = True
        return Draft([], lambda _: documents)

    def _labelled(self, record: Record) -> Draft:
        config = self._config
        pair = next((keys for keys in _TEXT_PAIRS if all(record.get(key) is not None for key in keys)), None)
        keys = [config.input_key or (pair[0] if pair else first_key(record, _SINGLE_TEXTS) or "text")]
        if second := config.second_input_key or (pair[1] if pair and not config.input_key else None):
            keys.append(second)
        texts = [record.text(key) for key in keys]
        if config.prompt_template:
            texts[0] = filled(config.prompt_template, texts[0], record)
        label = record.require(config.target_key or first_key(record, _LABELS) or "label")
        name = _class_name(label)
        if self._kind == "choices":
            choices = record.require(config.choices_key or first_key(record, _CHOICES) or "choices")
            if not (isinstance(choices, list) and len(choices) > 1 and all(isinstance(c, str) for c in choices)):
                raise BadRecordError(f"its choices are {choices!r:.60}, not a list of texts")
            name = str(_choice_number(label, choices))
            texts = [" ".join(texts), *map(checked_text, choices)]
        elif config.label_names and name not in config.label_names and not name.isdecimal():
            raise BadRecordError(f"its class {name!r:.40} is not among --label-names")
        elif re.fullmatch(r"-\d+", name) and not config.label_names:
            raise BadRecordError(f"its class is {name}; if that is a real class, list them all in --label-names")
        return Draft(texts, lambda ids: [ids], label=name)


def _verdict(record: Record) -> str:
    key = first_key(record, _VERDICTS)
    if key is None:
        raise BadRecordError(
            "KTO needs the key 'label', true for a good answer and false for a bad one, or 'chosen' and 'rejected'; "
            f"its keys are {record.keys_present()}"
        )
    value = record.take(key)
    spelling = re.sub(r"[.,]0+$", "", str(value).strip().lower())
    if spelling not in ("true", "yes", "1", "false", "no", "0"):
        raise BadRecordError(f"its {key} is {value!r:.40}; write true for a good answer and false for a bad one")
    return "true" if spelling in ("true", "yes", "1") else "false"


def _class_name(label: Any) -> str:
    name = str(int(label) if isinstance(label, bool) else label).strip()
    if isinstance(label, list | dict) or name in ("", "nan") or re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name):
        raise BadRecordError(f"its class is {label!r:.60}; a class is a whole number or a name")
    return name.split(".")[0] if re.fullmatch(r"-?\d+\.0*", name) else name


def _choice_number(label: Any, choices: list[str]) -> int:
    if isinstance(label, str) and label in choices:
        return choices.index(label)
    name = _class_name(label)
    number = int(name) if name.isdecimal() else ord(name.upper()[0]) - ord("A") if len(name) == 1 else -1
    if not 0 <= number < len(choices):
        raise BadRecordError(f"its label {label!r:.40} is none of its {len(choices)} choices, counted from 0 or A")
    return number
