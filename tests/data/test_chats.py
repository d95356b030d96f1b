"""Under the templates of today's models, just the assistant's words are scored, with a token that stops it."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from anyshard.config.data import DataConfig, TokenizerConfig
from anyshard.data.prompts import read_prompts
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.errors import InputError
from tests.data.test_tokenizer import in_transformers
from tests.support.tokenizers import CHAT_TEMPLATE

TEMPLATES = Path(importlib.util.find_spec("trl").submodule_search_locations[0], "chat_templates")
# By template: the tokens that end a last reply, and a turn of tool calls if it renders them.
STOPS = {
    "llama3": ("<|eot_id|>", None),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "qwen3_coder": ("<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": ("<|im_end|>", "<|im_end|>"),
    "mistral": ("<|endoftext|>", None),
    "gemma3": ("<end_of_turn>", None),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "deepseekv3": ("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "glm4moe": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "SCHEMA", "parameters": PARAMETERS}}]
# Two habits of Mistral's templates: roles must alternate, and the system text goes only before a last prompt.
MISTRAL = """
{%- set seen = namespace(turns=0) %}
{%- for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{%- if m.role != ['user', 'assistant'][seen.turns % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- set seen.turns = seen.turns + 1 %}
{%- endfor %}
{%- for m in messages if m.role != 'system' %}
{%- if m.role == 'user' %}[INST]{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}
{{- m.content }}[/INST]
{%- elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]
{%- elif m.tool_calls %}[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}
{%- else %}{{ m.content }}{{ eos_token }}
{%- endif %}
{%- endfor %}"""


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def tool_chat(arguments=None):
    call = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
    call["function"]["arguments"] = arguments or call["function"]["arguments"]
    result = say("tool", "RESULT", name="tide", tool_call_id="call00001")
    return [say("user", "ASK1"), say("assistant", "", tool_calls=[call]), result, say("assistant", "REPLY1")]


PLAIN = [say("user", "ASK1"), say("assistant", "REPLY1"), say("user", "ASK2"), say("assistant", "REPLY2")]


@pytest.fixture
def under(tokenizer_folder, tmp_path):
    """A tokenizer under a template, with the template's markers as special tokens."""

    def load(name, source=None, **flags):
        if source is None and not (TEMPLATES / f"{name}.jinja").exists():
            pytest.skip(f"this TRL has no {name}")
        source = source or (TEMPLATES / f"{name}.jinja").read_text()
        (path := tmp_path / "template.jinja").write_text(source.replace("+ bos_token", "").replace("bos_token +", ""))
        markers = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜]+｜>|<\w+_of_turn>|</?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]"
        tokens = tuple(dict.fromkeys(re.findall(markers, path.read_text())))
        config = TokenizerConfig(
            tokenizer_model=str(tokenizer_folder), chat_template=str(path), add_tokens=tokens, **flags
        )
        return load_tokenizer(config, {})

    return load


@pytest.fixture
def trained(jsonl, opened):
    def read(tokenizer, record, **flags):
        """Return the whole text and the scored spans of each example, and the warnings."""
        data = opened(jsonl([record]), 4096, tokenizer, **flags)
        source = data.portions["train", ""][0].source
        examples = [[tokenizer.decode(part) for part in source.parts(n)] for n in range(source.count())]
        return (
            ["".join(parts) for parts in examples],
            [s for parts in examples for s in parts[1::2]],
            " ".join(data.notes),
        )

    return read


@pytest.mark.parametrize("variant", ["", "_training"])
@pytest.mark.parametrize("name", STOPS)
def test_replies_are_scored_with_their_stop_token_and_nothing_else_is(under, trained, tmp_path, name, variant):
    tokenizer = under(name + variant)
    [text], spans, notes = trained(tokenizer, {"messages": PLAIN})
    assert [re.sub(r"<[^<>]*>|\s|final", "", span) for span in spans] == ["REPLY1", "REPLY2"] and not notes
    assert spans[1].endswith(STOPS[name][0]) and tokenizer.vocabulary.id_of(STOPS[name][0]) in tokenizer.stop_ids
    expected = in_transformers(tokenizer, tmp_path / "export").apply_chat_template(PLAIN, tokenize=False)
    without_dates = [re.sub(r"\d[\w -]*\d{4}|\d{4}-[\d-]+", "", each) for each in (text, expected)]
    assert without_dates[0].removesuffix("<|user|>") == without_dates[1].removesuffix("<|user|>")


@pytest.mark.parametrize("arguments", [None, '{"port": "Brest"}'], ids=["object", "text"])
@pytest.mark.parametrize("name", [name for name, (_, call) in STOPS.items() if call])
def test_calls_are_scored_and_results_are_not(under, trained, name, arguments):
    tokenizer = under(name)
    [text], (call, reply), _ = trained(tokenizer, {"messages": tool_chat(arguments), "tools": TOOLS})
    assert "tide" in call and "Brest" in call and "\\" not in call and "'" not in call and call.endswith(STOPS[name][1])
    assert "REPLY1" in reply and "RESULT" in text and not re.search("RESULT|ASK|SCHEMA|assistant", call + reply)
    assert tokenizer.vocabulary.id_of(STOPS[name][1]) in tokenizer.stop_ids
    _, (last,), _ = trained(tokenizer, {"messages": tool_chat(arguments)[:2], "tools": TOOLS})
    assert last.endswith(STOPS[name][1])


@pytest.mark.parametrize("name", ["gemma4", "qwen3", "gptoss", "llama3_1"])
def test_generation_marks_score_what_transformers_masks(under, trained, tmp_path, name):
    tokenizer, chat = under(f"{name}_training"), [*tool_chat(), *PLAIN[2:]]
    reference = in_transformers(tokenizer, tmp_path / "export")
    masked = reference.apply_chat_template(chat, tools=TOOLS, return_dict=True, return_assistant_tokens_mask=True)
    expected = tokenizer.decode(n for n, mask in zip(masked["input_ids"], masked["assistant_masks"]) if mask)
    assert "".join("".join(trained(tokenizer, {"messages": chat, "tools": TOOLS})[1]).split()) == "".join(
        expected.split()
    )
    chat[-3]["weight"] = 0
    assert "REPLY1" not in "".join(trained(tokenizer, {"messages": chat, "tools": TOOLS})[1])


def test_a_template_that_insists_on_alternating_roles_takes_calls(under, trained):
    _, spans, _ = trained(under("", MISTRAL), {"messages": tool_chat()})
    assert spans == ['[CALLS][{"name": "tide", "arguments": {"port": "Brest"}}]<|endoftext|>', "REPLY1<|endoftext|>"]


def test_the_space_between_a_prompt_and_its_reply_is_scored(under, trained):
    assert trained(under("mistral"), {"messages": PLAIN[:2]})[1] == [" REPLY1<|endoftext|>"]


def test_a_system_turn_that_the_template_drops_is_named_and_can_be_trained(under, trained):
    tokenizer, record = under("", MISTRAL), {"messages": [say("system", "COOK"), *PLAIN[:2]]}
    assert "1 record had text in a turn of the role system that the chat" in trained(tokenizer, record)[2]
    assert trained(tokenizer, record, split_turns=True) == (
        ["[INST]COOK ASK1[/INST]REPLY1<|endoftext|>"],
        ["REPLY1<|endoftext|>"],
        "",
    )


@pytest.mark.parametrize(
    ("name", "key"),
    [("qwen3", None), ("qwen3", "reasoning_content"), ("deepseek_r1_distill", None), ("gptoss", "reasoning_content")],
)
def test_reasoning_that_the_template_drops_is_counted_and_split_turns_trains_it(under, trained, name, key):
    tokenizer, chat = under(name), [dict(turn) for turn in PLAIN]
    for turn, thought in zip(chat[1::2], ("THOUGHT1", "THOUGHT2")):
        turn |= {key: thought} if key else {"content": f"<think>\n{thought}\n</think>\n\n{turn['content']}"}
    assert (
        "1 record had reasoning that the chat template leaves out; --split" in trained(tokenizer, {"messages": chat})[2]
    )
    texts, spans, notes = trained(tokenizer, {"messages": chat}, split_turns=True)
    assert [re.findall(r"THOUGHT\d|REPLY\d", span) for span in spans] == [
        ["THOUGHT1", "REPLY1"],
        ["THOUGHT2", "REPLY2"],
    ]
    assert "THOUGHT1" not in texts[1] and not notes
    assert texts[1].rstrip() == tokenizer.decode(tokenizer.prompt_ids(chat[:3])) + spans[1]


def test_split_turns_changes_nothing_where_the_template_keeps_earlier_turns_as_they_were(tiny, trained):
    assert trained(tiny, {"messages": PLAIN}, split_turns=True) == trained(tiny, {"messages": PLAIN})


def test_reasoning_under_a_key_that_the_template_does_not_read_is_counted(tiny, trained):
    chat = [PLAIN[0], say("assistant", "REPLY1", reasoning_content="THOUGHT")]
    assert "does not read 'reasoning_content'" in trained(tiny, {"messages": chat})[2]


def test_openais_older_function_call_is_a_tool_call(under, trained):
    tokenizer, call = under("qwen2_5"), {"name": "tide", "arguments": '{"port": "Brest"}'}
    chat = [PLAIN[0], say("assistant", None, function_call=call), say("function", "RESULT", name="tide"), PLAIN[1]]
    old = trained(tokenizer, {"messages": chat, "functions": [TOOLS[0]["function"]]})
    assert old == trained(tokenizer, {"messages": tool_chat(), "tools": TOOLS})


def test_template_variables_come_from_the_flag_and_from_the_record(under, trained):
    low, record = under("gptoss", chat_template_kwargs='{"reasoning_effort": "low"}'), {"messages": PLAIN}
    assert "Reasoning: low" in trained(low, record)[0][0] and "Reasoning: low" in low.decode(low.prompt_ids(PLAIN[:1]))
    texts, _, notes = trained(low, record | {"chat_template_kwargs": {"reasoning_effort": "high", "mood": 1}})
    assert "Reasoning: high" in texts[0] and "'mood', which the chat template does not read" in notes
    with pytest.raises(InputError, match="sets 'enable_thinking', which the chat template does not read"):
        under("gptoss", chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"step_loss_mask": 0}, {"loss_weight": 0.0}])
def test_each_convention_keeps_a_marked_turn_out_of_the_loss(tiny, trained, mark):
    assert trained(tiny, {"messages": [PLAIN[0], PLAIN[1] | mark, *PLAIN[2:]]})[1:] == (["REPLY2<|im_end|>"], "")


@pytest.mark.parametrize("key", ["text", "value"])
def test_content_in_typed_parts_is_plain_content(tiny, trained, key):
    parts = [say(turn["role"], [{"type": "text", key: turn["content"]}]) for turn in PLAIN]
    assert trained(tiny, {"messages": parts}) == trained(tiny, {"messages": PLAIN})


def test_a_last_turn_of_the_assistant_under_prompt_is_continued(tiny, jsonl):
    chat = [say("user", "Q"), say("assistant", "Let me see: ")]
    prefilled, answered = read_prompts(DataConfig(data_path=jsonl([{"prompt": chat}, {"messages": chat}])), tiny)
    assert tiny.decode(prefilled.ids) == tiny.decode(answered.ids) + "Let me see: "


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10**11 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_would_not_end_is_refused(under, trained, monkeypatch, source):
    monkeypatch.setattr("anyshard.data.text.chat.sandbox._STEPS", 2000)
    monkeypatch.setattr("anyshard.data.text.chat.sandbox._LONGEST", 1 << 20)
    with pytest.raises(InputError, match="than any chat needs"):
        trained(under("", source + CHAT_TEMPLATE), {"messages": PLAIN})


def test_each_source_of_a_blend_has_its_own_keys_and_template(tiny, jsonl, opened, tmp_path):
    sums = jsonl([{"question": "1+1?", "answer": "2"}], "sums.jsonl")
    chats = jsonl([{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}], "chats.jsonl")
    (tmp_path / "own.jinja").write_text("OWN" + CHAT_TEMPLATE)
    own = [f"{sums} --input-key question --target-key answer --prompt-template 'Q: {{input}} A: '"]
    own += [f"*/chats.jsonl --chat-template {tmp_path}/own.jinja"]
    data = opened((sums, chats), source_flags=own)
    rows = [data.train[number].rows[0] for number in range(2)]
    assert sorted(tiny.decode(row.tokens[row.segment_ids > 0]) for row in rows) == [
        "OWN<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n",
        "Q: 1+1? A: 2<|endoftext|>",
    ]
    assert data.stop_ids == [2] and json.dumps(data.ledgers[str(sums)].to_json())
