"""Reward functions in the forms that people write them, over a scripted sampler."""

import pytest

from anyshard.config.alignment import LearningConfig, RlConfig
from anyshard.errors import InputError, TrainingError

RECORDS = [{"prompt": "a", "answer": 3, "truth": {"value": "7"}}, {"prompt": "b", "answer": 5, "truth": {"value": "8"}}]


def rewards(bench, source, names="f", records=RECORDS, **flags):
    functions = [f"FILE:{name}" for name in names.split()]
    return bench(source, records, reward_function=functions, **flags).collect()


@pytest.mark.parametrize(
    ("parameters", "answers"),
    [
        ("prompts, completions, records", "[r['answer'] for r in records]"),
        ("a, b, c", "[r['answer'] for r in c]"),
        ("prompts, completions, answer", "[r['answer'] for r in answer]"),
        ("prompts, completions, rows, **more", "[r['answer'] for r in rows]"),
        ("prompts, completions, records, answer=1", "[r['answer'] * answer for r in records]"),
        ("*args, **kwargs", "[r['answer'] for r in args[2]]"),
        ("prompts, completions, answer, **kwargs", "answer"),
        ("prompts, completions, level=None, **kwargs", "level or kwargs['answer']"),
        ("prompts, completions, **kwargs", "kwargs['answer']"),
        ("prompts, completions, completion_ids, answer", "answer"),
        ("completions, answer, **kwargs", "answer"),
        ("completions, *, records", "[r['answer'] for r in records]"),
        ("**kwargs", "kwargs['answer']"),
    ],
)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_the_parameters_say_how_a_function_is_called(bench, kind, parameters, answers):
    collected = rewards(bench, f"{kind} f({parameters}):\n    return {answers}")
    assert [each.reward for each in collected.trajectories] == [3, 3, 5, 5]


SEEING = """
def f(prompts, completions, records, completion_ids, finish_reasons):
    return [{"score": 0, "saw": list(row)} for row in zip(prompts, completions, completion_ids, finish_reasons)]

def g(prompts, completions, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("saw", list(zip(prompts, completions)))
    return [0] * len(prompts)
"""


@pytest.mark.parametrize("chat", [False, True])
def test_what_functions_are_told(bench, chat):
    collected = rewards(bench, SEEING, "f g", apply_chat_template=chat, samples_per_prompt=6)
    for each in collected.trajectories:
        reason = "stop" if each.tokens[-1] == 2 else "length"
        assert each.notes["f/saw"] == [each.prompt.text, each.text, each.tokens, reason]
        as_chats = [[{"role": "user", "content": each.prompt.text}], [{"role": "assistant", "content": each.text}]]
        assert each.notes["g/saw"] == (as_chats if chat else [each.prompt.text, each.text])
    assert {each.ending for each in collected.trajectories} == {"stop", "length"}
    assert collected.figures == {"logged/progress": 3 / 9}


def test_trl_s_own_reward_functions_run_as_they_are(bench):
    source = "from trl.rewards import get_soft_overlong_punishment, think_format_reward\n"
    source += "f = get_soft_overlong_punishment(4, 2)"
    for each in rewards(bench, source, "f think_format_reward", apply_chat_template=True).trajectories:
        assert each.reward_parts == {"f": min(0, (2 - len(each.tokens)) / 2), "think_format_reward": 0}


SEVERAL = """
import numpy, signal, torch

def f(completions):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # as answer checkers do; only the main thread may
    return [1.0, None, numpy.float32(2), None]

async def g(completions):
    return [{"a": 1, "b": {"c": 2, "d": None}}, {"score": 5, "acc": True, "pred": "x"}, {}, {"reward": None}]

def h(completions):
    return {"a": torch.tensor([1, 2, 3, 4]), "b": {"c": [10, None, 10, 10]}}
"""


def test_weights_parts_and_none(bench, capsys):
    drawn = rewards(bench, SEVERAL, "f g", reward_weights=[2, -0.5]).trajectories
    assert [(each.reward, each.left_out) for each in drawn] == [(0.5, False), (-2.5, False), (4, False), (0, True)]
    assert drawn[0].reward_parts == {"f": 1, "g": 3, "g/a": 1, "g/b/c": 2}
    assert (drawn[1].reward_parts, drawn[1].notes) == ({"g": 5, "g/acc": 1}, {"g/pred": "x"})
    assert "every reward is None" in capsys.readouterr().err
    drawn = rewards(bench, SEVERAL, "h h").trajectories
    assert [each.reward for each in drawn] == [22, 4, 26, 28]
    assert drawn[1].reward_parts == {"h": 2, "h/a": 2, "h_2": 2, "h_2/a": 2}


JUDGED = """
class Env:
    def __init__(self, record):
        self.answer = record["answer"]

    def step(self, reply):
        return [{"role": "user", "content": "again"}], 1 / (self.answer - 3), False

def f(completions, transcripts, finish_reasons):
    assert finish_reasons == ["turns"] * 2 and all(t[1:] == c for t, c in zip(transcripts, completions))
    return [len(messages) for messages in completions]
"""


@pytest.mark.parametrize(("weights", "expected"), [([], 5), ([3], 13), ([3, 10], 22)])
def test_functions_judge_the_rollouts_that_have_not_failed(bench, weights, expected):
    flags = {"environment": "FILE:Env", "max_turns": 2, "apply_chat_template": True, "reward_weights": weights}
    drawn = rewards(bench, JUDGED, **flags).trajectories
    assert [(each.left_out, each.reward) for each in drawn] == [(True, 0)] * 2 + [(False, expected)] * 2


def test_final_number_reads_a_nested_key(bench):
    function = bench(
        "", RECORDS, reward_function="final-number", target_key="truth.value"
    ).collector._rewards._functions
    assert function[0].function(["a", "b"], ["it is 7", "it is 7"], RECORDS) == [1, 0]


@pytest.mark.parametrize(
    ("source", "flags", "words"),
    [
        ("def f(completions, solution, **kwargs): pass", {}, "parameter 'solution', which nothing would fill.*answer"),
        ("def f(completions): return [{'a': 'x'}] * 4", {}, "returned 'x' under 'a' for the completion"),
        ("def f(completions): return {'a': [1]}", {}, "returned 1 rewards under 'a' for 4 completions"),
        ("async def f(completions):\n    return 1 / 0", {}, r"raised ZeroDivisionError.*\(line 2\)"),
        ("def f(log_extra): log_extra('a', [1])", {}, "log_extra got 1 values of 'a' for 4"),
        ("", {"reward_weights": [1, 2]}, "--reward-weights has 2 numbers for 1"),
    ],
)
def test_mistakes_are_named(bench, source, flags, words):
    with pytest.raises(InputError, match=words):
        rewards(bench, source, **flags)


def test_an_async_function_goes_on_in_the_background_and_has_a_time_limit(bench):
    made = bench(
        "import asyncio\nasync def f(completions):\n    await asyncio.sleep(99)",
        RECORDS,
        limit=0.5,
        reward_function="FILE:f",
    )
    collection = made.start()
    while collection.advance():
        pass
    assert not (collection.done or collection.draws_more)
    with pytest.raises(TrainingError, match=r"user\.py:f timed out after 0 s, in f \(line 3\)"):
        made.finish(collection)


def test_a_single_function_or_model_stays_plain_text(tmp_path):
    (tmp_path / "one.yaml").write_text("reward-function: a.py:f\nreward-model: [m, n]\nreward-weights: [1, -2, 3]")
    flags = RlConfig.from_argv(["--config", str(tmp_path / "one.yaml")]).rl
    assert flags == LearningConfig("grpo", "a.py:f", ("m", "n"), reward_weights=(1, -2, 3))
    assert (flags.reward_function, flags.reward_functions, flags.reward_models) == ("a.py:f", ("a.py:f",), ("m", "n"))
