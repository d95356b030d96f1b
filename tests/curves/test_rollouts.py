"""What a reinforcement-learning run logs, as a picture and as text."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyshard
from anyshard.alignment.figures import describe, log_completions
from anyshard.alignment.trajectory import Trajectory, Turn
from anyshard.cli.main import main
from anyshard.config.plot import PlotConfig
from anyshard.curves.history import History
from anyshard.curves.picture import draw
from anyshard.curves.transcripts import read_transcripts, transcript
from anyshard.data.prompts import Prompt
from tests.curves.test_plot import curves_of, step

PROMPT = Prompt({}, "2+2?", list(b"<user>2+2?<bot>"))
TURNS = [Turn(list(b"add(2,"), [], "add(2,", False, list(b"<tool>\x1b[4<bot>"), reward=-0.5)]
TURNS += [Turn(list(b"$"), [], "", True)]
DRAWN = [
    Trajectory(PROMPT, TURNS, "stop", 1.5, {"right": 1, "tidy": 0.5}, notes={"judge": "fine"}),
    Trajectory(PROMPT, TURNS[1:], "timeout", 9, left_out=True, failure="took too long"),
    Trajectory(PROMPT, TURNS[1:], "stop", 0.5, {"right": 0}),
    Trajectory(PROMPT, [], "error", left_out=True),
]


def logged(iteration, drawn):
    events, plan = [], SimpleNamespace(tokenizer=SimpleNamespace(decode=lambda ids: bytes(ids).decode()))
    run = SimpleNamespace(progress=SimpleNamespace(iteration=iteration - 1), plan=plan, emit=events.append)
    log_completions(run, anyshard.RlConfig.from_dict({"log_interval": 1}), drawn)
    return events[0]


@pytest.fixture
def metrics(tmp_path):
    """Step 1 is as the first release logged it. Steps 2 and 3 were undone by a resume."""
    released = {"event": "completions", "iteration": 1, "samples": [{"prompt": "a", "completion": "b", "reward": 1}]}
    records = [released, logged(2, DRAWN[2:]), logged(3, DRAWN), {"event": "resume", "iteration": 1}]
    records += [logged(2, DRAWN[:2]), {"event": "completions", "iteration": 4, "samples": [{}]}]
    (path := tmp_path / "run.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def test_the_last_rollouts_are_printed_turn_by_turn_with_the_scored_tokens_marked(metrics, capsys):
    assert main(["rollouts", metrics]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines() == [
        *("=== step 2, rollout 1, reward 1.5 (right 1, tidy 0.5), ended by stop", "--- prompt", "<user>2+2?<bot>"),
        *("--- reply 1, 6 tokens, cut, reward -0.5", "⟦add(2,⟧", "--- observation 1", r"<tool>\x1b[4<bot>"),
        *("--- reply 2, 1 token", "⟦$⟧", "--- judge: fine", ""),
        *("=== step 2, rollout 2, left out, ended by timeout, not scored", "--- prompt", "<user>2+2?<bot>"),
        *("--- reply 1, 1 token", "$", "--- the environment took too long", ""),
    ]
    assert "skipped 1 broken line" in err
    assert main(["rollouts", metrics, "--iteration", "1"]) == 0
    assert capsys.readouterr().out == "=== step 1, rollout 1, reward 1\n--- prompt\na\n--- reply 1\n⟦b⟧\n\n"
    assert main(["rollouts", metrics, "--all", "--json"]) == 0
    assert [json.loads(line)["iteration"] for line in capsys.readouterr().out.splitlines()] == [1, 2, 2]


def test_bad_input_is_refused(metrics, capsys):
    cases = [
        ([], "needs one metrics file"),
        ([metrics + "x"], "cannot be read"),
        ([__file__], "holds no rollouts"),
        ([metrics, "--iteration", "3"], "the nearest are at --iteration 2"),
        ([metrics, "--iteration", "1", "--all"], "exclude each other"),
    ]
    for words, message in cases:
        assert main(["rollouts", *words]) == 2
        assert message in capsys.readouterr().err


@given(st.data(), st.sampled_from([None, True, 10**400, float("nan"), "x", [], [1], {}, {"a": "b"}, {"a": 10**400}]))
def test_a_sample_with_any_wrong_value_is_printed_or_skipped(tmp_path_factory, data, value):
    event, path = logged(1, DRAWN), tmp_path_factory.getbasetemp() / "wrong.jsonl"
    place = data.draw(st.sampled_from([event, event["samples"][0], event["samples"][0]["turns"][0]]))
    place[data.draw(st.sampled_from(sorted(place.keys() - {"event"})))] = value
    path.write_text(json.dumps(event))
    found = read_transcripts(path)
    assert len(found.samples) + found.unreadable_lines == 1
    assert all(len(list(transcript(each, "", ("", "")))) > 2 for own in found.samples.values() for each in own)


def test_rewards_are_described_without_the_trajectories_that_have_none():
    assert describe(DRAWN) == {
        "reward": 1,
        "reward_std": 0.5,
        "reward/right": 0.5,
        "reward/tidy": 0.5,
        "completion_length": 9 / 4,
        "completion_length_max": 7,
        "observation_length": 14 / 4,
        "turns": 1,
        "stop_fraction": 0.5,
        "truncated_fraction": 0.25,
        "left_out": 2,
        "timeouts": 1,
        "errors": 1,
    }


def test_the_picture_has_reward_parts_lengths_entropy_and_the_lag():
    history = History()
    for n in (1, 2, 3):
        history.add(step(n, **describe(DRAWN), entropy=1 / n, lag=min(n - 1, 1), kl=None))
    history.add({"iteration": 3, "valid_loss": -0.7, "valid_reward": 0.7})
    panels = {panel.get_title("left").split(":")[0]: panel for panel in draw({"run": history}, PlotConfig()).axes}
    assert curves_of(panels["parts of the reward"]) == [[0.5] * 3] * 2
    assert [text.get_text() for text in panels["parts of the reward"].get_legend().texts] == ["right", "tidy"]
    assert curves_of(panels["tokens in a rollout"]) == [[9 / 4] * 3, [7] * 3, [14 / 4] * 3]
    assert curves_of(panels["entropy of a token, in nats"]) == [[1, 1 / 2, 1 / 3]]
    assert curves_of(panels["lag"]) == [[0, 1, 1]]
    assert [list(line.get_ydata()) for line in panels["reward"].lines] == [[1, 1, 1], [0.7]]
    assert len(panels["loss"].lines) == 1 and "KL to the reference" not in panels
