"""Each source of a blend has the loss that it would have alone, whatever the objective and the layout."""

import json
import random
from unittest import mock

import numpy as np
import pytest

import anyshard
from anyshard.config.plot import PlotConfig
from anyshard.curves.history import History
from anyshard.curves.picture import draw
from anyshard.model.vocabulary import VocabParallelHead
from anyshard.training.report.sinks import scalars
from anyshard.training.sources import short_names
from tests.support.runs import AWKWARD, run, run_all
from tests.support.tokenizers import write_tokenizer

SOURCES = {"web.jsonl": (5, ["the", "an", "in"]), "code/py.jsonl": (2, ["her thin", "a"])}
KINDS = {
    "sft": lambda words: {"prompt": words(), "completion": words()},
    "preferences": lambda words: {"prompt": words(), "chosen": words(), "rejected": "no " + words()},
}


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    """Returns the flags of a run whose every step, and every validation, is all of the given sources."""
    folder, draw = tmp_path_factory.mktemp("blend"), random.Random(0)
    write_tokenizer(folder)
    for kind, make in KINDS.items():
        for name, (count, words) in SOURCES.items():
            (path := folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
            records = (make(lambda w=words: " ".join(draw.choices(w, k=draw.randint(1, 3)))) for _ in range(count))
            path.write_text("".join(json.dumps(record) + "\n" for record in records))

    def config(objective="sft", names=tuple(SOURCES), **changes):
        paths = [folder / ("sft" if objective == "sft" else "preferences") / name for name in names]
        flags = {"tokenizer_type": None, "vocab_size": None, "mock_data": False, "tokenizer_model": folder}
        flags |= {"train_data_path": paths, "valid_data_path": paths, "objective": objective, "no_packing": True}
        flags |= {"global_batch_size": sum(SOURCES[name][0] for name in names), "seq_length": 60, "train_iters": 1}
        return AWKWARD | flags | {"num_layers": 2, "hidden_dropout": 0, "attention_dropout": 0} | changes

    return config


def by_source(record):
    return {key.partition("loss/")[2]: value for key, value in record.items() if "loss/" in key and "ema" not in key}


@pytest.mark.parametrize(
    ("objective", "flags"),
    [
        ("sft", {"z_loss_coeff": 0.1}),
        ("simpo", {}),
        pytest.param("sft", {"mtp_num_layers": 1}, marks=pytest.mark.slow),
        pytest.param("reward", {}, marks=pytest.mark.slow),
    ],
)
def test_a_source_has_the_loss_that_it_has_alone(blend, objective, flags):
    both = run(blend(objective, micro_batch_size=3, **flags))
    alone = {name: run(blend(objective, [name], **flags)).steps[0] for name in SOURCES}
    assert [by_source(step) for step in alone.values()] == [{}, {}]
    expected = pytest.approx({name: step["loss"] for name, step in alone.items()}, rel=1e-5)
    assert by_source(both.steps[0]) == expected and by_source(both.validations[0]) == expected
    assert abs(alone["web.jsonl"]["loss"] - alone["code/py.jsonl"]["loss"]) > 1e-3


def test_it_changes_nothing_and_takes_no_further_product(blend):
    def counted(config):
        product = VocabParallelHead.block_of_logits
        with mock.patch.object(VocabParallelHead, "block_of_logits", autospec=True, side_effect=product) as calls:
            return run(config), calls.call_count

    (on, products), (off, without) = (counted(blend(loss_per_source=asked)) for asked in (True, False))
    assert products == without > 0 and not by_source(off.steps[0])
    assert on.steps[0].keys() - off.steps[0].keys() == {"loss/web.jsonl", "loss/code/py.jsonl"}
    assert all(np.array_equal(values, off.saved[name]) for name, values in on.saved.items())


@pytest.mark.slow
def test_a_source_that_a_step_lacks_has_no_figure_and_the_others_are_drawn(blend):
    config = blend(global_batch_size=1, train_iters=7, ema_decay=0.5)
    done, history = run(config), History()
    assert [list(by_source(step).values()) for step in done.steps] == [[pytest.approx(s["loss"])] for s in done.steps]
    assert "valid_loss/web.jsonl" in scalars(done.validations[0], anyshard.TrainConfig().log)
    for record in done.records:
        history.add(record)
    figure = draw({"run": history}, PlotConfig())
    panel = next(axes for axes in figure.axes if axes.get_title("left") == "loss by source")
    assert [text.get_text() for text in panel.get_legend().texts] == ["code/py.jsonl", "web.jsonl"]
    rare = [step["loss"] for step in done.steps if "loss/code/py.jsonl" in step]
    np.testing.assert_allclose(panel.lines[0].get_ydata(), rare, rtol=1e-6)
    crosses = next(line for line in figure.axes[0].lines if line.get_marker() == "x")
    assert list(crosses.get_ydata()) == [record["valid_ema_loss"] for record in done.validations]


def test_names_lose_only_the_folders_that_all_share():
    assert list(short_names(["d/a/x", "d/b/x", "d/c/"]).values()) == ["a/x", "b/x", "c"]
    assert list(short_names(["d/a", "d/a/"]).values()) == ["d/a", "d/a/"]


@pytest.mark.slow
def test_the_layout_does_not_show(blend):
    layouts = [{"tp": 2, "cp": 2}, {"pp": 2, "fsdp": True, "micro_batch_size": 1}, {"micro_batch_size": 2}]
    cases = [(name, layout) for name in ("sft", "dpo") for layout in layouts]
    exact = blend(train_iters=3, bitwise=True, micro_batch_size=2)
    *runs, bitwise = run_all(4, [*(blend(name, train_iters=3, **layout) for name, layout in cases), exact])
    for (name, _), found in zip(cases, runs):
        expected = run(blend(name, train_iters=3))
        for ours, theirs in zip(found.steps + found.validations, expected.steps + expected.validations):
            assert len(by_source(ours)) == 2 and by_source(ours) == pytest.approx(by_source(theirs), rel=1e-4)
    assert [by_source(step) for step in bitwise.steps] == [by_source(step) for step in run(exact).steps]
