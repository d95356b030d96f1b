import json
import shutil

import pytest

import anyshard
from anyshard.cli.main import main
from anyshard.doctor import checkup, disks, machines
from anyshard.doctor.rehearsal import shrunken
from anyshard.model.tensors import count_parameters
from anyshard.state import gradients
from tests.checkpoint.test_dense_releases import CONFIGS, read
from tests.support.releases import RELEASES
from tests.support.runs import AWKWARD, as_argv

FLAGS = AWKWARD | {"eval_iters": 0}


def doctor(capfd, **flags):
    status = main(["doctor", "--json", *as_argv(FLAGS | flags)])
    report = json.loads(capfd.readouterr().out)
    assert report["ready"] == (status == 0)
    return status, [f"{found['verdict']} {found['check']} {found['text']}" for found in report["findings"]]


def test_a_sound_job_passes_every_check_and_writes_nothing(tmp_path, capfd):
    files = {"save": tmp_path / "run", "metrics_file": tmp_path / "m.jsonl", "export_hf": tmp_path / "hf"}
    status, findings = doctor(capfd, tp=2, pp=2, sequence_parallel=True, bf16=True, save_interval=4, **files)
    assert status == 0 and list(tmp_path.iterdir()) == []
    passed = [text.split()[1] for text in findings if text.startswith("ok")]
    assert {"devices", "disk", "start", "data", "memory"} <= set(passed)
    assert passed.count("links") == passed.count("layout") == 2


@pytest.mark.parametrize("flags", [{}, {"keep_last": 2}, {"optimizer": "sgd"}, {"no_save_optim": True}])
def test_the_disk_estimate_is_what_the_run_writes(tmp_path, flags):
    with anyshard.Trainer(FLAGS | flags | {"save": tmp_path, "save_interval": 3, "hidden_size": 96}) as trainer:
        count, size = disks.checkpoints_at_once(trainer._run.plan), disks.checkpoint_bytes(trainer._run.plan)
        trainer.train()
    assert count == len(list(tmp_path.glob("iter_*"))) + ("keep_last" in flags)
    written = sum(file.stat().st_size for file in (tmp_path / "iter_0000010").glob("*.safetensors"))
    assert size == pytest.approx(written, rel=0.02)


def test_a_full_disk_fails_with_the_fix(tmp_path, capfd, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1 << 20))
    assert main(["doctor", *as_argv(FLAGS | {"save": tmp_path, "save_interval": 1})]) == 1
    printed = capfd.readouterr().out
    assert "failed   disk     10 checkpoints of" in printed and "--keep-last" in printed and "Not ready" in printed


def test_a_save_folder_that_cannot_be_made_fails(tmp_path, capfd):
    (tmp_path / "file").touch()
    status, findings = doctor(capfd, save=tmp_path / "file" / "run")
    assert status == 1 and any(text.startswith("failed disk") and "cannot be written" in text for text in findings)


def sabotaged(flags, folder):
    """Rank 1 reads other data, and shared key-value heads miss each other's gradients."""
    import torch.distributed as dist

    gradients.reduce_over_tp = lambda params, mesh: [param.zeroed_gradient() for param in params]
    config = anyshard.TrainConfig.from_dict(flags | {"data_path": [folder / f"{dist.get_rank()}.txt"]})
    return [finding for _, finding in checkup.examine_run(config)]


def test_a_wrong_gradient_and_hosts_with_other_data_are_found(tmp_path):
    for rank in range(2):
        (tmp_path / f"{rank}.txt").write_text(" ".join(str((n * (rank + 2)) % 100) for n in range(400)))
    flags = FLAGS | {"tp": 2, "sequence_parallel": True, "mock_data": False}
    failed = {f.check: f.text for f in anyshard.spawn(sabotaged, 2, flags, tmp_path)[0] if f.verdict == "failed"}
    assert "differ from one process" in failed["layout"] and "rank 1 reads other samples" in failed["data"]


def test_slow_wrong_and_mismatched_ranks_are_named():
    rank = {"host": "a", "device": "H100", "memory": 1 << 36, "software": "torch 2.13", "crowded": False}
    rank |= {"flops": 6e14, "problem": None}
    for change, verdict, text in [
        ({"flops": 2e14}, "warning", "33% of the usual speed"),
        ({"software": "torch 2.11"}, "failed", "torch 2.11, but rank 0 has torch 2.13"),
        ({"problem": "a matrix product is off by 3."}, "failed", "off by 3"),
    ]:
        *_, last = machines.judge_devices([rank, rank, rank | change | {"host": "b"}])
        assert last.verdict == verdict and last.text.startswith("rank 2 on b") and text in last.text
    link = {"ranks": [0, 1], "right": True, "latency": 1e-5, "rate": 4e10, "leads": True}
    *_, slow = machines.judge_links("replica", [link, link, link | {"ranks": [4, 5], "rate": 1e9}])
    (wrong,) = machines.judge_links("replica", [link, link | {"ranks": [2, 3], "right": False}])
    assert (slow.verdict, wrong.verdict) == ("warning", "failed") and "[4, 5]" in slow.text and "[2, 3]" in wrong.text


def test_bad_flags_are_bad_input(capfd):
    assert main(["doctor", *as_argv(FLAGS | {"lr": None})]) == 2
    assert "set --lr" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["phi-4-mini", "gemma-3-4b", *RELEASES])
def test_every_release_shrinks_to_what_one_process_can_train(tmp_path, name):
    real = read(tmp_path, (CONFIGS | RELEASES)[name])
    small = shrunken(real, tp=2)
    assert count_parameters(small) < 30_000_000 and small.block_pattern == real.block_pattern
