import random

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import mixture
from tests.support.runs import read_steps


def test_the_mixture_learns_through_a_change_of_ep_and_shows_its_load(tmp_path, monkeypatch, capfd):
    words = random.Random(0).choices(["to", "be", "or", "not", "that", "is", "the", "question", "\n"], k=3000)
    (tmp_path / "text.txt").write_text(" ".join(words))
    small = "--num-layers 2 --hidden-size 16 --seq-length 8 --threads 1 --log-interval 1"
    monkeypatch.setattr(mixture, "TRAINING", f"{mixture.TRAINING} {small} --tensorboard-dir {tmp_path / 'board'}")
    _, *table = mixture.train(tmp_path / "text.txt", tmp_path, 3, mixture.LAYOUTS[:2])
    steps = read_steps(tmp_path / "mixture.jsonl")
    assert [step.get("ep", 1) for step in steps] == [1, 1, 1, 2, 2, 2] and steps[-1]["loss"] < steps[0]["loss"]
    assert [line.split()[-1] for line in table] == [f"{step['expert_load_max']:.2f}x" for step in steps[2::3]]
    assert (tmp_path / "mixture.png").read_bytes().startswith(b"\x89PNG")

    line = [line for line in capfd.readouterr().err.splitlines() if "consumed samples" in line][-1]
    shown = dict(field.strip().split(": ") for field in line.split("|")[1:-1])
    assert float(shown["seq_load_balancing_loss"]) == pytest.approx(steps[-1]["seq_load_balancing_loss"])
    assert [key for key in shown if "expert" in key] == ["expert load max"]
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    loads = [step["expert_load_min/1"] for step in steps]
    assert [point.value for point in events.Scalars("expert_load_min/1")] == pytest.approx(loads)
    assert not {"ep", "expert_load_min/1 vs samples"} & set(events.Tags()["scalars"])
