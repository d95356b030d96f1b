"""`anyshard.train` with a model, records and callbacks that a script holds."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import anyshard
from anyshard.cli.main import main
from tests.support.runs import assert_identical, assert_same_steps, read_records, read_steps


@pytest.fixture
def objects(flags, pairs):
    folder = flags["hf_model"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return {"model": model, "tokenizer": transformers.AutoTokenizer.from_pretrained(folder), "train_data": pairs}


@pytest.fixture
def bare(flags):
    return {name: value for name, value in flags.items() if name not in ("hf_model", "data_path")}


def weights(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def stop_after_two(trainer, record):
    if record.get("iteration") == 2 and "loss" in record:
        trainer.log({"twice": 2 * torch.tensor(record["loss"], dtype=torch.float64), "word": "ok"})
        trainer.stop()


def test_objects_train_as_their_files_do_and_the_model_gets_the_weights(flags, bare, objects, pairs, tmp_path):
    anyshard.train(flags | {"metrics_file": tmp_path / "files.jsonl", "export_hf": tmp_path / "export"})
    own = bare | {"metrics_file": tmp_path / "objects.jsonl", "save": tmp_path / "run"}
    anyshard.train(own, **objects | {"train_data": datasets.Dataset.from_list(pairs)}, callbacks=[stop_after_two])
    steps = read_steps(own["metrics_file"])
    logged = [record for record in read_records(own["metrics_file"]) if record.get("event") == "log"]
    assert logged == [{"event": "log", "iteration": 2, "twice": 2 * steps[1]["loss"], "word": "ok"}]
    assert not torch.equal(objects["model"].lm_head.weight, weights(flags["hf_model"])["lm_head.weight"])

    again = objects | {"model": transformers.AutoModelForCausalLM.from_pretrained(flags["hf_model"])}
    anyshard.train(own, **again)
    assert_same_steps(read_steps(own["metrics_file"]), read_steps(tmp_path / "files.jsonl"), rel=0)
    assert_identical(again["model"].state_dict(), weights(tmp_path / "export"))


def test_a_model_that_no_longer_fits_stays_and_the_result_is_kept(flags, bare, objects, examples, capsys):
    anyshard.train(bare | {"add_tokens": [f"<{n}>" for n in range(9)], "train_iters": 1}, **objects)
    assert_identical(objects["model"].state_dict(), weights(flags["hf_model"]))
    folder = capsys.readouterr().err.partition("The trained model is in ")[2].splitlines()[0].removesuffix(".")
    assert len(weights(folder)["lm_head.weight"]) > len(objects["model"].lm_head.weight)
    with pytest.raises(anyshard.InputError, match=r"no place for the layer GatedConv.* give `save`"):
        anyshard.train(bare, **objects, extensions=[examples["gated_conv"]])


def test_bad_objects_are_named(bare, objects, flags):
    for message, change, settings in [
        ("train_data is a str", {"train_data": "pairs.jsonl"}, {}),
        ("train_data has no length", {"train_data": iter([])}, {}),
        ("train_data has no records", {"train_data": []}, {}),
        ("train_data[1] is a str", {"train_data": [{"q": "a", "a": "a"}, "a"]}, {}),
        ("train_data[0] cannot be written as JSON", {"train_data": [{"q": object()}]}, {}),
        ("trains as an anyshard.Task", {"model": torch.nn.Linear(2, 2)}, {}),
        ("the argument model and --hf-model exclude", {}, {"hf_model": flags["hf_model"]}),
        ("give a list of functions", {"callbacks": stop_after_two}, {}),
        ("give a class itself", {"extensions": [3]}, {}),
        ("<lambda> cannot be sent to 2 processes", {"callbacks": [lambda trainer, record: None]}, {"tp": 2}),
        ("the key 'loss', which the run's own", {"callbacks": [lambda trainer, _: trainer.log({"loss": 1})]}, {}),
    ]:
        with pytest.raises(anyshard.InputError) as refusal:
            anyshard.train(bare | settings, **objects | change)
        assert message in str(refusal.value)


def test_the_manuals_callback_logs(flags, examples, tmp_path):
    anyshard.train(flags | {"extension": examples["spikes"], "metrics_file": tmp_path / "run.jsonl"})
    norms = [step["grad_norm"] for step in read_steps(tmp_path / "run.jsonl")]
    logged = [record["mean_grad_norm"] for record in read_records(tmp_path / "run.jsonl") if "event" in record]
    assert logged == pytest.approx([sum(norms[:n]) / n for n in (1, 2, 3)])


def log_by_rank(trainer, record):
    if "loss" in record:
        rank = torch.distributed.get_rank()
        trainer.log({"shared": rank, f"of_{rank}": trainer.iteration})


@pytest.mark.slow
def test_what_any_rank_logs_reaches_the_file_once(bare, objects, tmp_path):
    anyshard.train(bare | {"pp": 2, "metrics_file": tmp_path / "run.jsonl"}, **objects, callbacks=[log_by_rank])
    logged = [record for record in read_records(tmp_path / "run.jsonl") if record.get("event") == "log"]
    expected = [values for step in (1, 2, 3) for values in ({"shared": 0, "of_0": step}, {"of_1": step})]
    assert [{k: v for k, v in record.items() if k not in ("event", "iteration")} for record in logged] == expected


@pytest.mark.slow
def test_the_manuals_script_runs(flags, examples, tmp_path):
    script = Path(examples["script"]).read_text().replace('"HuggingFaceTB/SmolLM2-135M"', json.dumps(flags["hf_model"]))
    (tmp_path / "script.py").write_text(script)
    (tmp_path / "confidence.py").write_text(Path(examples["confidence"]).read_text())
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True, timeout=250)
    records = read_records(tmp_path / "sums.jsonl")
    gaps = [record["valid_loss"] - record["valid_entropy"] for record in records if "valid_loss" in record]
    assert len(gaps) == 2 and [record["gap"] for record in records if "gap" in record] == gaps
    assert [step["pp"] for step in read_steps(tmp_path / "sums.jsonl")] == [2] * 4
    assert main(["checkpoint", "diff", str(tmp_path / "runs/sums"), str(tmp_path / "sums-hf")]) == 0
