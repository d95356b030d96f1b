"""Rollouts of several turns and dynamic sampling, over a scripted sampler."""

import json
import time

import pytest

from anyshard.alignment.collected import Collected
from anyshard.errors import InputError, StoppedError, TrainingError
from anyshard.training import watchdog

HEAD = "import asyncio, random, sqlite3, sys, threading, time\n"
ECHO = """
class Env:
    def __init__(self, record):
        self.left = record.pop("turns")

    {kind}def step(self, reply):
        {pause}
        self.left -= 1
        return [{{"role": "tool", "content": reply.upper()}}], len(reply), not self.left
"""
PLAIN = HEAD + ECHO.format(kind="", pause="pass")
FLAGS = {"environment": "FILE:Env", "apply_chat_template": True}


def records(*turns):
    return [{"prompt": f"q{number}", "turns": count} for number, count in enumerate(turns)]


def test_a_context_is_the_drawn_ids_and_the_template_s_text_between_them(bench):
    made = bench(PLAIN, records(1, 3, 9, 3), max_turns=4, **FLAGS)
    drawn = made.collect().trajectories
    assert [(len(each.turns), each.ending) for each in drawn[::2]] == [
        (1, "stop"),
        (3, "stop"),
        (4, "turns"),
        (3, "stop"),
    ]
    assert {turn.stopped for each in drawn for turn in each.turns} == {True, False}
    contexts = []
    for each in drawn:
        ids, text = list(each.prompt.ids), f"<|im_start|>user\n{each.prompt.text}<|im_end|>\n<|im_start|>assistant\n"
        for turn in each.turns:
            assert made.tokenizer.decode(ids) == text
            contexts.append(list(ids))
            ids += turn.tokens + turn.observation
            text += f"{turn.text}<|im_end|>\n<|im_start|>tool\n{turn.text.upper()}<|im_end|>\n<|im_start|>assistant\n"
        assert each.reward == sum(len(turn.text) for turn in each.turns) == each.reward_parts["environment"]
    assert sorted(contexts) == sorted(request.tokens for request in made.sampler.requests)
    assert any(made.tokenizer.encode(made.tokenizer.decode(ids)) != ids for ids in contexts)
    assert len({request.seed for request in made.sampler.requests}) == len(contexts)


def test_timing_and_the_number_of_open_environments_change_nothing(bench):
    expected = bench(PLAIN, records(2, 3, 4), **FLAGS).collect()
    slow = HEAD + ECHO.format(kind="", pause="time.sleep(random.random() / 100)")
    awaits = HEAD + ECHO.format(kind="async ", pause="await asyncio.sleep(random.random() / 100)")
    assert bench(slow, records(2, 3, 4), **FLAGS).collect(shuffle=1) == expected
    assert bench(awaits, records(2, 3, 4), max_open_environments=2, **FLAGS).collect(shuffle=2) == expected
    assert Collected.from_json(json.loads(json.dumps(expected.to_json()))) == expected


@pytest.mark.parametrize(("kind", "wait"), [("", "ALL.wait(30)"), ("async ", "await asyncio.to_thread(ALL.wait, 30)")])
def test_hundreds_of_blocking_steps_run_at_once(bench, kind, wait):
    source = HEAD + "ALL = threading.Barrier(400)\n" + ECHO.format(kind=kind, pause=wait)
    drawn = bench(source, records(*[1] * 50), samples_per_prompt=8, **FLAGS).collect().trajectories
    assert [each.ending for each in drawn] == ["stop"] * 400


def test_a_rollout_does_not_wait_for_another(bench):
    pause = "OTHER.wait(30) if self.slow else self.left == 1 and OTHER.set()"
    source = HEAD + "OTHER = threading.Event()\n" + ECHO.format(kind="", pause=pause)
    source = source.replace('("turns")', '("turns"); self.slow = self.left == 1')
    drawn = bench(source, records(1, 5), environment_timeout=20, **FLAGS).collect().trajectories
    assert [each.ending for each in drawn] == ["stop"] * 4


@pytest.mark.parametrize("context", range(44, 100, 7))
def test_a_rollout_ends_where_the_context_does(bench, context):
    for each in bench(PLAIN, records(9, 9), context=context, **FLAGS).collect().trajectories:
        length = len(each.prompt.ids) + sum(len(turn.tokens) + len(turn.observation) for turn in each.turns)
        assert (each.ending, each.left_out, each.turns[-1].observation) == ("context", False, [])
        assert context - 30 < length <= context


FAILING = """
class Env:
    def __init__(self, record):
        self.does, self.log, self.base = record["prompt"], record["log"], sqlite3.connect(":memory:")
        self.freed = threading.Event()
        assert self.does != "unmade"

    def step(self, reply):
        self.base.execute("select 1")
        if self.does == "hang":
            self.freed.wait()
        if self.does == "exit":
            sys.exit(3)
        return self.sleep() if self.does == "sleep" else ([], 1 / (self.does != "raise"), True)

    async def sleep(self):
        await asyncio.sleep(999)

    def close(self):
        self.freed.set()
        with open(self.log, "a") as file:
            file.write(self.does + " ")
"""


def failing(tmp_path, *kinds):
    return [{"prompt": kind, "log": str(tmp_path / "closed")} for kind in kinds]


def test_failures_are_counted_and_named_once_and_every_environment_is_closed(bench, tmp_path, capsys):
    kinds = ["fine", "hang", "sleep", "raise", "exit", "unmade"]
    made = bench(HEAD + FAILING, failing(tmp_path, *kinds), environment_timeout=0.5, **FLAGS)
    drawn = made.collect().trajectories[::2]
    assert [each.ending for each in drawn] == ["stop", "timeout", "timeout", "error", "error", "error"]
    assert [each.left_out for each in drawn] == [False] + [True] * 5
    assert drawn[1].failure == "timed out in a step after 0.5 s, in step (line 12)"
    assert drawn[2].failure == "timed out in a step after 0.5 s, in sleep (line 18)"
    warnings = capsys.readouterr().err
    assert warnings.count("ZeroDivisionError: division by zero (line 15)") == warnings.count("timed out") == 1
    deadline = time.monotonic() + 30
    while sorted((tmp_path / "closed").read_text().split()) != sorted(kinds[:-1] * 2):
        assert time.monotonic() < deadline


def test_a_time_out_measures_the_step_and_not_the_trainer(bench):
    made = bench(PLAIN, records(1), environment_timeout=0.3, max_turns=1, **FLAGS)
    collection = made.start()
    while collection.draws_more:
        collection.advance()
    time.sleep(0.4)
    assert [each.ending for each in made.finish(collection).trajectories] == ["stop", "stop"]


def test_a_step_in_which_all_fail_ends_the_run_and_so_does_a_stop_signal(bench, tmp_path, monkeypatch):
    with pytest.raises(TrainingError, match=r"all 2 rollouts of a step.*line 12.*raise --environment-timeout"):
        bench(HEAD + FAILING, failing(tmp_path, "hang"), limit=0.3, **FLAGS).collect()
    with pytest.raises(InputError, match=r"all 2 rollouts of a step\. In the first, it raised AssertionError"):
        bench(HEAD + FAILING, failing(tmp_path, "unmade"), **FLAGS).collect()
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0.2)
    with pytest.raises(StoppedError, match="after a stop signal"):
        bench(HEAD + FAILING, failing(tmp_path, "hang"), signalled_at=0, **FLAGS).collect()


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("None", "returned None, not (messages, reward, done)"),
        ("[], 0.0, False, {}", "not (messages, reward, done)"),
        ("'text', 0.0, False", "returned 'text' as its messages"),
        ("['text'], 0.0, False", 'not a dict with a "role"'),
        ("[{'role': 'tool', 'content': 7}], 0.0, False", "whose content is 7, not text"),
        ("[{'role': 'tool', 'content': '', 'at': {1}}], 0.0, False", "is not JSON"),
        ("[], float('nan'), True", "returned nan as its reward"),
        ("[], None, True", "returned None as its reward"),
        ("[], True, 0.5", "returned 0.5 as `done`"),
    ],
)
def test_nonsense_is_named(bench, returned, words):
    source = f"class Env:\n    def __init__(self, record): pass\n    def step(self, reply): return {returned}\n"
    with pytest.raises(InputError, match=r"--environment .*user\.py:Env returned") as caught:
        bench(source, records(1), **FLAGS).collect()
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("source", "flags", "words"),
    [
        ("Env = len", {}, "made 2, which has no method step"),
        ("class Env: pass", {}, r"cannot be called as Env\(record\)"),
        ("", {}, "has no class or function Env"),
        ("", {"environment": "FILE"}, "give FILE.py:NAME"),
        ("", {"environment": None, "max_turns": 3}, "--max-turns has no meaning without --environment"),
    ],
)
def test_a_wrong_environment_is_named(bench, source, flags, words):
    with pytest.raises(InputError, match=words):
        bench(source, records(1), **FLAGS | flags).collect()


MIXED = "def mixed(prompts, completions, records):\n    return [r['mixed'] * (n % 2) for n, r in enumerate(records)]"


def test_dynamic_sampling_replaces_the_prompts_whose_samples_agree(bench):
    data = [{"prompt": f"q{number}", "mixed": number % 3 == 0} for number in range(13)]
    made = bench(MIXED, data, algorithm="dapo", reward_function="FILE:mixed")
    collected = made.collect(range(4))
    assert [each.reward for each in collected.trajectories] == [0, 1] * 4
    assert [each.prompt.text for each in collected.trajectories[:4]] == ["q0", "q0", "q3", "q3"]
    figures, groups = collected.figures, len(made.sampler.requests) // 2
    assert (
        figures["sampling_rounds"] > 1 and figures["drawn_reward"] == (groups - figures["dropped_groups"]) / groups / 2
    )
    assert made.collect(range(4), shuffle=5) == collected


def test_dynamic_sampling_gives_up_after_its_rounds(bench):
    data = [{"prompt": f"q{number}", "mixed": False} for number in range(5)]
    collected = bench(MIXED, data, algorithm="dapo", reward_function="FILE:mixed", max_sampling_rounds=3).collect(
        [1, 2]
    )
    assert [each.prompt.text for each in collected.trajectories] == ["q1", "q1", "q2", "q2"]
    assert collected.figures == {"sampling_rounds": 3, "dropped_groups": 6, "drawn_reward": 0}
