"""Checkpoints and exports in a store."""

import contextlib
import itertools
import json
import tarfile
import threading
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard.checkpoint.formats import holds_checkpoint, open_checkpoint
from anyshard.checkpoint.native.read import verify_checkpoint
from anyshard.checkpoint.native.save import Saver, lock_folder
from anyshard.checkpoint.native.write import write_checkpoint
from anyshard.checkpoint.stored import Checkpoint, by_name, piece_in_memory
from anyshard.cli.main import main
from anyshard.comm.group import Group
from anyshard.config.progress import Progress
from anyshard.errors import AnyshardError, TrainingError
from anyshard.layout.boxes import Box
from anyshard.state.param import Held
from anyshard.store import lease
from anyshard.store.files import copy, same_content
from anyshard.store.paths import path_of
from tests.checkpoint.test_wrappers import FLAGS as WRAPPED
from tests.checkpoint.test_wrappers import assert_carried, save_gemma3
from tests.support.models import save_tiny_model
from tests.support.runs import AWKWARD, as_argv, assert_identical, assert_same_steps, read_steps, run
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer

SMALL = AWKWARD | {"num_layers": 1, "train_iters": 4}


def stored(path):
    checkpoint = open_checkpoint(path)
    return {name: checkpoint.read(name) for name in checkpoint.pieces}


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


def save(root, iteration, value, **options):
    """Save a model and a companion, whose one tensor each holds `value`."""
    held = [Held("w", Box.whole([2]), torch.full([2], float(value)))]
    about = Checkpoint(
        "", Path(), None, {}, Progress(iteration), companions={"value": Checkpoint("", Path(), None, {})}
    )
    Saver(root, Group(), **options).save(held, about, {"value": held})


def value_in(path):
    checkpoint = open_checkpoint(path)
    values = {*checkpoint.read("w").tolist(), *checkpoint.companions["value"].read("w").tolist()}
    assert len(values) == 1, "the files of two saves are mixed"
    return values.pop()


def test_ranks_save_in_the_background_and_the_run_resumes_under_another_layout(bucket, tmp_path):
    flags = SMALL | {"save": bucket / "run", "save_interval": 1, "keep_last": 2, "metrics_file": tmp_path / "steps"}
    anyshard.train(flags | {"tp": 2, "async_save": True, "exit_interval": 2})
    anyshard.train(flags)
    assert_same_steps(read_steps(tmp_path / "steps"), run(SMALL).steps)
    assert names_in(bucket / "run") == [".lease", "iter_0000003", "iter_0000004", "latest_checkpointed_iteration.txt"]
    copy(bucket / "run/iter_0000004", tmp_path / "downloaded")
    assert main(["checkpoint", "verify", str(tmp_path / "downloaded")]) == 0


def test_a_run_in_a_store_that_keeps_failing_ends_at_the_undisturbed_weights(bucket, proxy):
    faults = itertools.cycle([None, None, "fail", None, None, None, "lose", None, None, "cut", None])
    proxy.fault = lambda request: next(faults)
    for _ in range(2):
        anyshard.train(SMALL | {"save": bucket / "run", "exit_interval": 2, "keep_last": 1})
    assert_identical(stored(bucket / "run"), run(SMALL).tensors())


def test_any_other_file_system_of_fsspec_works_too(tmp_path):
    root = path_of(f"memory://{tmp_path.name}")
    for _ in range(2):
        anyshard.train(SMALL | {"save": root / "run", "exit_interval": 2, "keep_last": 1, "export_hf": root / "hf"})
    assert_identical(stored(root / "run"), run(SMALL).tensors())
    assert main(["checkpoint", "diff", str(root / "run"), str(root / "hf")]) == 0


@pytest.mark.parametrize("iteration", [2, 1], ids=["next", "again"])
def test_between_any_two_writes_of_a_save_a_reader_finds_the_old_or_the_new(bucket, proxy, iteration):
    save(bucket, 1, 1)
    seen, one_at_a_time = [], threading.Lock()

    def look(request):
        if request.changes:
            with one_at_a_time:
                seen.append("unreadable")
                seen[-1] = value_in(bucket)

    proxy.fault = look
    save(bucket, iteration, 2, keep_last=1)
    assert [value for value, _ in itertools.groupby(seen)] == [1, 2]


@pytest.mark.parametrize(
    ("before", "iteration"),
    [(None, 1), pytest.param(1, 2, marks=pytest.mark.slow), pytest.param(1, 1, marks=pytest.mark.slow)],
    ids=["first", "next", "again"],
)
def test_a_save_that_is_cut_off_at_any_write_leaves_the_old_or_the_new(bucket, proxy, impatient, before, iteration):
    outcomes = []
    for allowed in itertools.count():
        root, writes, dead = bucket / str(allowed), itertools.count(), []
        if before:
            save(root, before, 1)

        def dying(request, allowed=allowed, writes=writes, dead=dead):
            if request.changes and next(writes) == allowed:
                dead.append(request)
            return "fail" if dead else None

        proxy.fault = dying
        with contextlib.suppress(TrainingError):
            save(root, iteration, 2, keep_last=1)
        proxy.fault = lambda request: None
        outcomes.append(value_in(root) if holds_checkpoint(root) else None)
        if not dead:
            break
        lock_folder(root).close()
        assert (value_in(root) if outcomes[-1] else None) == outcomes[-1]
        for folder in root.glob("iter_???????"):
            assert len(names_in(folder)) == 2, "it holds a manifest and one attempt"
        assert not list(root.glob("*.unfinished"))
    assert [value for value, _ in itertools.groupby(outcomes)] == [before, 2]


def test_a_damaged_checkpoint_is_passed_over_and_then_kept_aside(bucket, capfd):
    flags = SMALL | {"save": bucket / "run", "save_interval": 2}
    anyshard.train(flags)
    (file,) = (bucket / "run/iter_0000004").glob("*/optimizer-*")
    file.write_bytes(file.read_bytes()[:-1])
    anyshard.train(flags)
    assert f"{file} has" in capfd.readouterr().err
    assert (bucket / "run/iter_0000004.damaged" / file.parent.name / file.name).is_file()
    assert not file.resolve().exists()
    assert_identical(stored(bucket / "run"), run(SMALL).tensors())


def test_an_outage_is_not_taken_for_damage(bucket, proxy, impatient, capsys):
    anyshard.train(flags := SMALL | {"save": bucket / "run", "save_interval": 1, "exit_interval": 2})
    proxy.fault = lambda request: "fail" if "iter_0000002/attempt" in request.path else None
    assert main(["train", *as_argv(flags)]) == 1
    assert "the store has failed" in (error := capsys.readouterr().err) and "earlier checkpoint" not in error


def test_a_job_that_was_replaced_while_it_wrote_commits_nothing(bucket, proxy, monkeypatch):
    monkeypatch.setattr(lease, "LOOKS_UNTIL_LAPSED", 1)

    def replace(request):
        if request.changes and "weights-" in request.path:
            lock_folder(bucket / "run").close()

    proxy.fault = replace
    with pytest.raises(TrainingError, match="taken over by another job"):
        anyshard.train(SMALL | {"save": bucket / "run"})
    assert not holds_checkpoint(bucket / "run")


def test_a_late_file_of_a_dead_job_takes_the_place_of_no_checkpoint_that_is_to_be_kept(bucket):
    save(bucket, 1, 1)
    (bucket / "iter_0000002/attempt-0123456789ab/weights-00000.safetensors").write_bytes(b"late")
    save(bucket, 3, 3, keep_last=2)
    assert [folder.name for folder in bucket.glob("iter_*")] == ["iter_0000001", "iter_0000003"]


def test_a_save_leaves_no_upload_open(bucket, proxy):
    def begin_another(request):
        if request.changes and "weights-" in request.path:
            proxy.fault = lambda request: None
            bucket.client.call("", "create_multipart_upload", Key=request.path.split("/", 2)[2])

    proxy.fault = begin_another
    save(bucket, 1, 1)
    assert not bucket.client.call("", "list_multipart_uploads").get("Uploads")


def test_deepspeeds_zero_files_are_read_in_a_store(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHARD_CACHE", str(tmp_path / "cache"))
    with tarfile.open(Path(__file__).parents[1] / "checkpoint/deepspeed/stage2-aligned.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    copy(tmp_path / "ckpt", bucket)
    assert open_checkpoint(bucket).has_optimizer
    assert_identical(stored(bucket), stored(tmp_path / "ckpt"))


def test_only_the_blocks_of_a_box_are_fetched(bucket, proxy):
    large = torch.arange(1500 * 1001, dtype=torch.float32).view(1500, 1001)
    write_checkpoint(
        Checkpoint("", Path(), None, by_name([piece_in_memory("w", Box.whole(large.shape), large)])), bucket
    )
    checkpoint = open_checkpoint(bucket)
    assert torch.equal(checkpoint.read("w", Box((600, 5), (100, 7))), large[600:700, 5:12])
    assert proxy.bytes_read(".safetensors") == 1 << 20
    assert not [request for request, _ in proxy.log if request.method == "HEAD" and ".safetensors" in request.path]
    assert torch.equal(checkpoint.read("w"), large)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    anyshard.train(SMALL | {"save": (folder := tmp_path_factory.mktemp("trained"))})
    return folder


@pytest.mark.parametrize("to", ["anyshard", "hf", "megatron-core", "megatron-dist"])
def test_every_format_is_written_to_a_store_and_read_from_it(bucket, trained, tmp_path, to):
    url = str(bucket / "out")
    assert main(["checkpoint", "convert", str(trained), url, "--to", to]) == 0
    assert main(["checkpoint", "diff", str(trained), url]) == 0
    assert main(["checkpoint", "convert", str(trained), url, "--to", to]) == 2
    copy(bucket / "out", tmp_path / "out")
    assert main(["checkpoint", "verify", str(tmp_path / "out")]) == 0
    assert not [name for name in names_in(tmp_path / "out") if name.startswith(".")]
    if to == "megatron-core":
        (file,) = (tmp_path / "out").rglob("*.pt")
        ours = torch.load(file, weights_only=False, mmap=True)["model"]["embedding.word_embeddings.weight"]
        assert torch.equal(ours[:131], stored(trained)["embedding.weight"])


def test_an_export_that_was_cut_off_is_no_model_and_the_next_takes_its_place(bucket, proxy, trained, impatient):
    words = ["checkpoint", "convert", str(trained), str(bucket / "hf"), "--to", "hf"]
    proxy.fault = lambda request: "fail" if "index.json" in request.path else None
    assert main([*words, "--max-shard-gb", "1e-5"]) == 1
    assert list((bucket / "hf").glob("model-0*")) and not holds_checkpoint(bucket / "hf")
    proxy.fault = lambda request: None
    (bucket / "hf/notes.txt").write_text("someone else's")
    assert main(words) == 0
    assert [name for name in names_in(bucket / "hf") if "token" not in name] == [
        *("config.json", "model.safetensors", "notes.txt")
    ]


def test_an_export_that_the_store_refuses_costs_no_step(bucket, proxy, tmp_path, monkeypatch, impatient):
    monkeypatch.chdir(tmp_path)

    def break_the_store(trainer, record):
        proxy.fault = lambda request: "fail"

    trainer = anyshard.Trainer(SMALL | {"export_hf": bucket / "hf"}, [break_the_store])
    with trainer, pytest.raises(AnyshardError, match="the store has failed"):
        trainer.train()
    assert_identical(stored(tmp_path / "hf-checkpoint"), run(SMALL).tensors())


def test_adapters_train_on_a_model_in_a_store_and_every_command_reads_them(bucket, tmp_path, capsys):
    save_tiny_model("llama", tmp_path / "base", vocab_size=VOCAB_SIZE, num_hidden_layers=1)
    copy(write_tokenizer(tmp_path / "base"), bucket / "base")

    def fine_tune(root):
        data = ["--mock-data", "--seq-length", "8"]
        flags = {"hf_model": root / "base", "save": root / "run", "export_peft": root / "peft", "lora_rank": 2}
        assert main(["train", *data, *as_argv(flags | {"train_iters": 1, "lr": 0.1, "quiet": True})]) == 0
        greedy = ["--prompt", "a", "--temperature", "0", "--max-new-tokens", "3"]
        assert main(["generate", "--load", str(root / "run"), *greedy]) == 0
        return capsys.readouterr().out

    assert fine_tune(bucket) == fine_tune(tmp_path)
    assert same_content(*(root / "peft/adapter_model.safetensors" for root in (bucket, tmp_path)))
    assert json.loads((bucket / "peft/adapter_config.json").read_text())["base_model_name_or_path"] == f"{bucket}/base"
    assert all(".lora_" in name for name in open_checkpoint(bucket / "run").pieces if "/" in name)
    verify_checkpoint(open_checkpoint(bucket / "run"))


def test_a_finished_run_can_be_run_again_and_leaves_its_export(bucket):
    flags = SMALL | {"save": bucket / "run", "export_hf": bucket / "hf"}
    anyshard.train(flags)
    exported = {name: file.stat() for name, file in (bucket / "hf").files().items()}
    anyshard.train(flags)
    assert {name: file.stat() for name, file in (bucket / "hf").files().items()} == exported
    assert names_in(bucket) == ["hf", "run"]


def test_the_doctor_tries_the_bucket_and_leaves_nothing(bucket, capsys):
    assert main(["doctor", "--json", *as_argv(SMALL | {"save": bucket / "run", "export_hf": bucket / "hf"})]) == 0
    assert any(f"all ranks see {bucket}/run" in f["text"] for f in json.loads(capsys.readouterr().out)["findings"])
    assert not bucket.files()


@pytest.mark.slow
def test_a_vision_tower_passes_through_a_store(bucket, tmp_path):
    save_gemma3(tmp_path / "in", odd=True)
    flags = WRAPPED | {"hf_model": tmp_path / "in", "save": str(bucket / "run"), "save_interval": 1, "keep_last": 1}
    for more in ({"exit_interval": 1}, {}):
        with anyshard.Trainer(flags | more) as trainer:
            trainer.train()
    assert main(["checkpoint", "convert", str(bucket / "run"), str(tmp_path / "out"), "--to", "hf"]) == 0
    assert_carried(tmp_path / "out", tmp_path / "in")
