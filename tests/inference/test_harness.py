"""The adapter's own logic. `tests/training/test_benchmarks.py` compares it with the harness itself."""

import random

import pytest
import torch
import transformers

from anyshard import Generator, InputError
from anyshard.inference.harness.answers import Answers, chat_text, rolling_windows, sampling_of
from tests.support.benchmarks import save_reader


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    model = save_reader(folder, adds_start=True)
    with Generator.from_flags({"hf_model": str(folder)}) as generator:
        yield Answers(generator, generator.tokenizer, 16), model, transformers.AutoTokenizer.from_pretrained(folder)


def total(model, ids, count):
    with torch.no_grad():
        log_probs = model(torch.tensor([ids[:-1]])).logits[0, -count:].log_softmax(-1)
    return log_probs[range(count), ids[-count:]].sum().item()


def test_rolling_windows_predict_each_token_once_from_a_full_context():
    draw = random.Random(0)
    for _ in range(300):
        ids, length = list(range(draw.randint(1, 30))), draw.randint(1, 9)
        windows = list(rolling_windows(ids, length))
        assert [token for _, continuation in windows for token in continuation] == ids[1:]
        for context, continuation in windows:
            assert context and context + continuation == ids[context[0] : continuation[-1] + 1]
            assert len(context + continuation) == min(len(ids), length + 1)


def test_a_long_context_loses_its_start(reader):
    answers, model, tokenizer = reader
    pairs = [("xyz" * 9 + " ", "in"), ("<s>x", "yz"), ("", "yz")]
    ids = [tokenizer.encode("xyz" * 9 + " in")[-17:], tokenizer.encode("xyz"), tokenizer.encode("yz")]
    assert [value for value, _ in answers.loglikelihood(pairs)] == pytest.approx(
        [total(model, each, 2) for each in ids], abs=1e-4
    )
    with pytest.raises(InputError, match="continuation has 17 tokens"):
        answers.loglikelihood([("x", "y" * 17)])


def test_a_text_is_scored_in_windows(reader):
    answers, model, tokenizer = reader
    ids = [tokenizer.bos_token_id, *tokenizer.encode("xyz" * 7)]
    expected = [total(model, ids[:17], 16) + total(model, ids[-17:], 6), total(model, ids[:3], 2)]
    assert answers.loglikelihood_rolling(["xyz" * 7, "x"]) == pytest.approx(expected, abs=1e-4)


def test_generated_text_is_cut_before_its_stop_string(reader):
    answers, model, tokenizer = reader
    for prompt in (f"{letter}{letter}z" * 5 for letter in "abcdefgh"):
        drawn = model.generate(torch.tensor([tokenizer.encode(prompt)[-6:]]), max_new_tokens=10)[0, 6:]
        whole = tokenizer.decode(drawn, skip_special_tokens=True)
        if stop := whole[2:].replace("\ufffd", "")[:1]:
            break
    assert stop
    asked = [(prompt, {"max_gen_toks": 10, "until": until}) for until in (stop, [""], ["never", stop])]
    assert answers.generate_until(asked) == [whole.split(stop)[0], whole, whole.split(stop)[0]]


def test_repeats_of_a_sampled_prompt_differ_and_runs_agree(reader):
    asked = [("x", {"max_gen_toks": 8, "do_sample": True, "temperature": 1.0})] * 3
    texts = reader[0].generate_until(asked)
    assert len(set(texts)) == 3 and texts == reader[0].generate_until(asked)


def test_settings_that_the_sampler_lacks_are_refused(reader):
    tokenizer = reader[0].tokenizer
    assert sampling_of({"num_beams": 1, "do_sample": False, "temperature": 0.7}, tokenizer, 300).temperature == 0
    with pytest.raises(InputError, match="num_beams=4"):
        sampling_of({"num_beams": 4}, tokenizer, 300)
    with pytest.raises(InputError, match="max_gen_toks is 256"):
        sampling_of({}, tokenizer, 256)


@pytest.mark.parametrize("reply", [True, False])
def test_chats_are_written_as_transformers_writes_them(reader, reply):
    answers, _, tokenizer = reader
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So "}][: 2 - reply]
    options = {"add_generation_prompt": reply, "continue_final_message": not reply}
    assert chat_text(answers.tokenizer, chat, reply) == tokenizer.apply_chat_template(chat, tokenize=False, **options)
