import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.cli.main import main
from anyshard.config.plot import PlotConfig
from anyshard.curves.history import History, read_history
from anyshard.curves.picture import draw, running_mean


def step(iteration, pp=1, **changes):
    record = {"iteration": iteration, "loss": 10 / iteration, "grad_norm": 1.0, "learning_rate": 0.1, "tokens": 100}
    return record | {"consumed_samples": 4 * iteration, "step_seconds": 0.5, "tp": 1, "pp": pp, "dp": 1} | changes


@pytest.fixture
def crashed(tmp_path):
    """A run that died in the middle of a line after step 4, and went on from step 2 under another layout."""
    before = [{"iteration": 0, "valid_loss": 11}, *map(step, (1, 2, 3, 4)), {"iteration": 4, "valid_loss": 99}]
    after = [{"event": "round", "slots": 2}, {"event": "resume", "iteration": 2}, step(3, 2), step(4, 2, loss=None)]
    lines = [*map(json.dumps, before), '{"iteration": 5, "lo', *map(json.dumps, [*after, step(5, 2)])]
    (path := tmp_path / "run.jsonl").write_text("\n".join(lines))
    return path


def test_a_resume_undoes_the_steps_after_its_checkpoint(crashed):
    history = read_history(crashed)
    assert [(s["iteration"], s["pp"]) for s in history.steps] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert [[s["iteration"] for s in steps] for steps in history.undone] == [[3, 4]]
    assert history.layouts == [(0, "1 process"), (2, "PP 2")] and history.resumes == [2]
    assert history.validations == {"": {0: 11}} and history.unreadable_lines == 1


@pytest.mark.parametrize(("axis", "per_step"), [("iteration", 1), ("samples", 4), ("tokens", 100), ("seconds", 0.5)])
def test_the_picture_has_the_curves_and_the_marks(crashed, axis, per_step):
    loss, _, _, speed = draw({"run": read_history(crashed)}, PlotConfig(x=axis)).axes
    np.testing.assert_allclose(loss.lines[0].get_xdata(), per_step * np.arange(1, 6))
    np.testing.assert_allclose(loss.lines[0].get_ydata(), [10, 5, 10 / 3, np.nan, 2])
    np.testing.assert_allclose(speed.lines[0].get_ydata(), 200)
    marks = [line for line in speed.lines if line.get_linestyle() == ":" or line.get_marker() == "^"]
    assert [line.get_xdata()[0] for line in marks] == [2 * per_step] * 2
    assert [text.get_text() for text in loss.texts] == ["1 process", "PP 2"]


def mixture(factor, **layout):
    history = History()
    for n in (1, 2, 3):
        loads = {"expert_load_max/2": factor * n, "expert_load_max/10": 5, "expert_load_max/x": 9}
        loads |= {"expert_load_min/2": 0.5, "expert_load_min/10": 0.3 * n}
        history.add(step(n, **loads, **(layout | {"router_z_loss": n} if n > 1 else {})))
    return history


def curves_of(panel):
    return [list(line.get_ydata()) for line in panel.lines if len(line.get_ydata()) == 3]


def test_a_mixture_gets_the_load_of_each_layer_and_its_balancing_terms():
    loss, *_, fullest, emptiest, z_loss = draw({"run": mixture(2, dp=2, ep=2)}, PlotConfig()).axes
    assert curves_of(fullest) == [[2, 4, 6], [5, 5, 5]]
    np.testing.assert_allclose(curves_of(emptiest), [[0.5] * 3, [0.3, 0.6, 0.9]])
    np.testing.assert_allclose(curves_of(z_loss), [[np.nan, 2, 3]])
    assert [text.get_text() for text in loss.texts] == ["1 process", "DP 2 EP 2"]


def test_several_mixtures_get_their_worst_layers(crashed):
    runs = {"a": mixture(2), "dense": read_history(crashed), "b": mixture(3)}
    *_, fullest, emptiest, _ = draw(runs, PlotConfig()).axes
    assert curves_of(fullest) == [[5, 5, 6], [5, 6, 9]]
    np.testing.assert_allclose(curves_of(emptiest), [[0.3, 0.5, 0.5]] * 2)


def test_the_command_draws_several_files_and_keeps_their_names_as_text(crashed, tmp_path, capsys):
    (other := tmp_path / r"$\oops$.jsonl").write_text(json.dumps(step(1, reward=0.5, kl=0.0)))
    assert main(["plot", str(crashed), str(other), "--output", str(tmp_path / "new" / "a.png"), "--log-loss"]) == 0
    assert (tmp_path / "new" / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "skipped 1 broken line" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs one or more metrics files"),
        (["absent.jsonl"], "cannot be read"),
        (["notes.txt"], "holds no training step"),
        (["run.jsonl", "--output", "a.gif"], "end the name in"),
        (["run.jsonl", "--labels", "a", "b"], "different names"),
        (["run.jsonl", "--colour"], "unknown flag"),
    ],
)
def test_bad_input_is_refused(crashed, words, message, capsys, monkeypatch):
    monkeypatch.chdir(crashed.parent)
    (crashed.parent / "notes.txt").write_bytes(b"\xff\xfe[1]\n[1]\n")
    assert main(["plot", *words]) == 2
    assert message in capsys.readouterr().err


VALUES = st.none() | st.integers() | st.floats() | st.booleans() | st.just("resume") | st.lists(st.none(), max_size=1)


@given(st.lists(st.dictionaries(st.sampled_from([*step(1), "event", "valid_loss", "set"]), VALUES, min_size=6)))
def test_any_records_give_steps_in_order(records):
    history = History()
    for record in records:
        history.add(record)
    iterations = [step["iteration"] for step in history.steps]
    assert iterations == sorted(iterations) and len(history.layouts) <= len(iterations)


def test_the_running_mean_is_centred_and_skips_gaps():
    np.testing.assert_allclose(running_mean(np.array([9, 3, np.nan, 1, 2, 6]), 3), [9, 6, np.nan, 1.5, 3, 6])
