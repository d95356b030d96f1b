"""Between two replies stands what transformers' rendering of the whole chat has there."""

import pytest

from anyshard.alignment.environments.observations import observation_ids
from anyshard.config.data import TokenizerConfig
from anyshard.data.prompts import Prompt
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.data.text.vocabularies import UnreadableTextError
from tests.data.test_chats import MISTRAL, PLAIN, STOPS, TEMPLATES, TOOLS, say, tool_chat, under  # noqa: F401
from tests.data.test_tokenizer import in_transformers
from tests.support.tokenizers import write_tokenizer

ASKED = Prompt({}, "ASK1", [5], PLAIN[:1])
WORD = 70
"""A token that ends nothing."""


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def assert_like_the_whole_chat(tokenizer, reference):
    """Return the kinds of answer that the template shows."""
    shown = []
    for chat, tools in ((PLAIN[:3], None), (tool_chat()[:3], TOOLS)):
        try:
            whole = reference.apply_chat_template(chat, tools, add_generation_prompt=True, return_dict=False)
        except Exception:
            continue
        text, last_words = tokenizer.decode(whole), "Brest" if tools else "REPLY1"
        if last_words not in text or chat[2]["content"] not in text:
            continue
        prompt = ASKED._replace(tools=tools)
        cut = observation_ids(tokenizer, prompt, WORD, chat[2:])
        assert whole[-len(cut) :] == cut and chat[2]["content"] in tokenizer.decode(cut)
        before = tokenizer.decode(whole[: -len(cut)])
        if tools:
            ending = tokenizer.vocabulary.encode([before.rpartition(last_words)[2]])[0]
            assert last_words in before and not set(ending) & set(tokenizer.turn_end_ids)
        else:
            assert before.endswith(last_words)
        if cut[0] in tokenizer.stop_ids:
            assert observation_ids(tokenizer, prompt, cut[0], chat[2:]) == cut[1:]
        shown.append(chat[2]["role"])
    return shown


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen3", "gemma4", "glm4moe", "gptoss"])
def test_an_answer_has_the_ids_that_it_has_in_the_whole_chat(under, tmp_path, name):  # noqa: F811
    tokenizer = under(name)
    shown = assert_like_the_whole_chat(tokenizer, in_transformers(tokenizer, tmp_path / "export"))
    assert shown == (["user", "tool"] if name in STOPS else ["user"])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(p.stem for p in TEMPLATES.glob("*.jinja") if "_training" not in p.stem))
def test_so_it_has_under_every_template_that_trl_ships(under, tmp_path, name):  # noqa: F811
    tokenizer = under(name)
    if not assert_like_the_whole_chat(tokenizer, in_transformers(tokenizer, tmp_path / "export")):
        pytest.skip("the template takes no chats of plain text")


@pytest.mark.parametrize(
    ("name", "stop", "variables", "messages", "expected"),
    [
        ("smollm2", "<|im_end|>", None, [say("tool", "7")], "\n<|im_start|>tool\n7<|im_end|>\n<|im_start|>assistant\n"),
        ("smollm2", None, None, [], "<|im_end|>\n<|im_start|>assistant\n"),
        (
            "qwen3",
            "<|im_end|>",
            {"enable_thinking": False},
            [say("tool", "7"), say("tool", "8")],
            "\n<|im_start|>user\n<tool_response>\n7\n</tool_response>\n<tool_response>\n8\n</tool_response><|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n",
        ),
        ("glm4moe", "<|user|>", None, [say("user", "7")], "\n7<|assistant|>"),
        ("glm4moe", "<|observation|>", None, [say("user", "7")], "<|user|>\n7<|assistant|>"),
    ],
)
def test_answers_in_full(under, name, stop, variables, messages, expected):  # noqa: F811
    tokenizer = under(name)
    last = tokenizer.vocabulary.id_of(stop) if stop else WORD
    assert tokenizer.decode(observation_ids(tokenizer, ASKED._replace(variables=variables), last, messages)) == expected


def test_without_a_chat_the_messages_are_plain_text(tmp_path):
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=str(write_tokenizer(tmp_path, chat_template=None))), {})
    ids = observation_ids(tokenizer, Prompt({}, "Q", [5]), WORD, [say("tool", " 7\n"), say("user", "A:")])
    assert tokenizer.decode(ids) == " 7\nA:"


def test_a_message_that_the_template_drops_or_refuses_is_an_error(under):  # noqa: F811
    with pytest.raises(UnreadableTextError, match="leaves out a message of the role 'system'"):
        observation_ids(under("mistral", MISTRAL), ASKED, WORD, [say("system", "7")])
    with pytest.raises(UnreadableTextError, match="must alternate"):
        observation_ids(under("gemma3"), ASKED, WORD, [say("user", "7"), say("user", "8")])
