import json
import random
import time
from typing import ClassVar

import pytest
import torch.distributed as dist

import anyshard
from anyshard import Generator, InputError
from anyshard.cli.main import main
from anyshard.inference.harness import leading
from anyshard.inference.harness.answers import Answers
from anyshard.training import benchmarks
from tests.support.benchmarks import TASKS, save_reader, write_tasks
from tests.support.runs import as_argv, read_records

TRAINING = {"mock_data": True, "seq_length": 16, "global_batch_size": 4, "train_iters": 5, "lr": 1e-2}
TRAINING |= {"eval_iters": 0, "threads": 1}


class OneTask:
    """Stands for the harness, which the quick tests run without. Its second and third runs fail."""

    def __init__(self, config, warn):
        self.runs = 0

    def check(self, tokenizer, max_length):
        pass

    def run(self, model, tokenizer, max_length):
        self.runs += 1
        scores = self.scores(Answers(model, tokenizer, max_length))
        time.sleep(0.05)
        if self.runs == 2:
            raise ZeroDivisionError("a metric's own mistake")
        if self.runs == 3:
            model.score([([1], [10**6])])
        return scores

    @staticmethod
    def scores(answers):
        totals = answers.loglikelihood_rolling(["the inn", "an ant", "her tin"])
        (text,) = answers.generate_until([("the", {"max_gen_toks": 6})])
        return {"one/first": totals[0], "one/last": totals[-1], "one/written": float(sum(text.encode()))}


def train_with_one_task(cases):
    benchmarks.Tasks, leading._HEARTBEAT_SECONDS, leading._REQUESTS_PER_RANK = OneTask, 0.01, 1
    results = []
    for flags in cases:
        records = []
        with anyshard.Trainer(flags, [lambda _, record, records=records: records.append(record)]) as trainer:
            trainer.train()
        results.append(records)
    return results


def test_a_run_reports_benchmarks_of_its_live_weights_and_outlives_their_failures(tmp_path):
    save_reader(tmp_path / "model")
    flags = TRAINING | {"hf_model": str(tmp_path / "model"), "quiet": True}
    tasks = {"lm_eval_tasks": ["one"], "lm_eval_interval": 2}
    files = {"export_hf": str(tmp_path / "out"), "metrics_file": str(tmp_path / "metrics.jsonl")}
    cases = [flags | tasks | files | {"fsdp": True, "lm_eval_tp": 2}, flags | tasks | {"pp": 2}, flags | {"pp": 2}]
    (sharded, piped, plain), _ = anyshard.spawn(train_with_one_task, 2, cases)
    assert [r["loss"] for r in piped if "loss" in r] == [r["loss"] for r in plain if "loss" in r]
    for records in (sharded, piped, read_records(tmp_path / "metrics.jsonl")):
        failures = {r["iteration"]: r["reason"] for r in records if r.get("event") == "lm_eval_failed"}
        assert list(failures) == [2, 4] and "a metric's own mistake" in failures[2] and "id 1000000" in failures[4]
        found = {record["iteration"]: record for record in records if "lm_eval_seconds" in record}
        assert list(found) == [0, 5]
        for iteration, folder in ((0, "model"), (5, "out")):
            with Generator.from_flags({"hf_model": str(tmp_path / folder)}) as generator:
                expected = OneTask.scores(Answers(generator, generator.tokenizer, 64))
            assert {name: found[iteration][f"lm_eval/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lm_eval_tasks": [], "lm_eval_interval": 2}, "--lm-eval-interval needs tasks"),
        ({"lm_eval_tp": 2}, "--lm-eval-tasks cannot run"),
        ({"lm_eval_max_length": 65}, "more than the model's context of 64"),
    ],
)
def test_what_cannot_run_is_refused_before_the_first_step(tmp_path, monkeypatch, flags, message):
    save_reader(tmp_path)
    monkeypatch.setattr(benchmarks, "Tasks", OneTask)
    with pytest.raises(InputError, match=message):
        anyshard.Trainer(TRAINING | {"hf_model": str(tmp_path), "quiet": True, "lm_eval_tasks": ["one"]} | flags)


def harness_results(model, folder, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)


def of_transformers(export, folder, **options):
    from lm_eval.models.huggingface import HFLM

    return harness_results(HFLM(str(export), device="cpu", dtype="float32"), folder, **options)


def named(results):
    scores = ((task, key, value) for task, each in results["results"].items() for key, value in each.items())
    return {f"{task}/{key[:-5]}": value for task, key, value in scores if key.endswith(",none") and value != "N/A"}


def responses(results):
    return {task: [sample["resps"] for sample in samples] for task, samples in results["samples"].items()}


def flattened(value):
    return [leaf for part in value for leaf in flattened(part)] if isinstance(value, list | tuple) else [value]


def from_python(flags, folder, options):
    with Generator.from_flags(flags) as generator:
        results = harness_results(generator.for_lm_eval(), folder, **options)
    return None if dist.get_rank() else responses(results)


@pytest.mark.slow
class TestWithTheHarness:
    CHAT: ClassVar = {"apply_chat_template": True, "num_fewshot": 2, "system_instruction": "Hi."}

    @pytest.fixture(autouse=True)
    def installed(self):
        pytest.importorskip("lm_eval")

    @pytest.mark.parametrize("options", [{}, CHAT])
    def test_scores_at_tp_2_are_those_of_its_own_back_end_on_the_export(self, tmp_path, capfd, options):
        save_reader(tmp_path / "model", adds_start=not options)
        folder, export, metrics = write_tasks(tmp_path / "tasks"), tmp_path / "out", tmp_path / "metrics.jsonl"
        tasks = {"lm_eval_tasks": list(TASKS), "lm_eval_include_path": folder, "tp": 2}
        tasks |= {f"lm_eval_{name}": value for name, value in options.items()}
        run = {"hf_model": tmp_path / "model", "export_hf": export, "save": tmp_path / "run", "metrics_file": metrics}
        assert main(["train", *as_argv(TRAINING | tasks | run)]) == 0
        assert "benchmarks at iteration 5: choose/acc" in capfd.readouterr().err
        assert main(["eval", "--json", *as_argv(tasks | {"load": tmp_path / "run"})]) == 0
        stored, live = json.loads(capfd.readouterr().out), read_records(metrics)[-1]
        theirs = of_transformers(export, folder, **options)
        expected = named(theirs)
        assert len(expected) == 7
        assert {name: stored[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert {name: live[f"lm_eval/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
        ours, _ = anyshard.spawn(from_python, 2, {"load": str(tmp_path / "run"), "tp": 2}, folder, options)
        for task, answers in responses(theirs).items():
            expected = [pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for x in flattened(answers)]
            assert flattened(ours[task]) == expected, task

    def test_eval_measures_data_and_tasks_together_and_leaves_the_seeds_alone(self, tmp_path):
        save_reader(tmp_path / "model")
        folder, state = write_tasks(tmp_path / "tasks"), random.getstate()
        flags = {"hf_model": str(tmp_path / "model"), "lm_eval_tasks": [str(folder / "read.yaml")], "lm_eval_limit": 3}
        alone = anyshard.evaluate(flags)
        assert random.getstate() == state
        both = anyshard.evaluate(flags | {"data_path": [str(folder / "rows.jsonl")], "text_key": "page"})
        assert both["read/bits_per_byte"] == pytest.approx(alone["read/bits_per_byte"]) and both["loss"] > 0

    @pytest.mark.parametrize(
        ("old", "new", "message"),
        [
            ("task: write", "task: wrote", "names write, which the harness does not know; did you mean wrote"),
            ("rows.jsonl", "absent.jsonl", "cannot be loaded: FileNotFoundError"),
            ("{{question}}", "{{absent}}", "absent"),
            ("do_sample: false", "num_beams: 3", "task write cannot run: generation_kwargs has num_beams=3"),
            ("task: write", "task: write\nunsafe_code: true", "executes what the model writes"),
        ],
    )
    def test_a_bad_task_is_refused_before_the_first_step(self, tmp_path, old, new, message):
        save_reader(tmp_path / "model")
        path = write_tasks(tmp_path / "tasks") / "write.yaml"
        path.write_text(path.read_text().replace(old, new))
        tasks = {"lm_eval_tasks": ["write"], "lm_eval_include_path": str(path.parent)}
        with pytest.raises(InputError, match=message):
            anyshard.Trainer(TRAINING | tasks | {"hf_model": str(tmp_path / "model")})
