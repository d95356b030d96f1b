"""Requests to a store that fails, and the lease."""

import itertools
import json
import os
import random
import subprocess
import sys
import threading

import pytest

from anyshard.cli.main import main
from anyshard.errors import InputError, StoreError, TrainingError
from anyshard.store import client, lease, s3
from anyshard.store.files import blocks_of, remove, writing
from anyshard.store.lease import Lease
from anyshard.store.paths import lies_in, path_of
from tests.support.jobs import wait_until
from tests.support.runs import AWKWARD, as_argv

LARGE = random.Random(0).randbytes(11 << 20)


@pytest.mark.parametrize("fault", ["fail", "throttle", "lose", "cut"])
def test_an_object_of_several_parts_survives_a_fault_in_every_request(bucket, proxy, monkeypatch, fault):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    seen = set()
    proxy.fault = lambda request: None if request in seen else seen.add(request) or fault
    with writing(bucket / "large") as file:
        file.write(LARGE[:100])
        file.write(LARGE[100:])
    assert b"".join(blocks_of(bucket / "large")) == LARGE
    assert len([request for request in seen if "partNumber" in request.query]) == 3


def test_an_upload_that_is_not_finished_leaves_nothing_and_stops_trying(bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 10**9)
    proxy.fault = lambda request: "fail" if "partNumber" in request.query else None
    with pytest.raises(KeyError), writing(bucket / "large") as file:
        file.write(LARGE)
        raise KeyError
    assert not bucket.files() and not bucket.client.call("", "list_multipart_uploads").get("Uploads")
    wait_until(lambda: not any("anyshard-upload" in thread.name for thread in threading.enumerate()), "its threads")


def test_a_removed_folder_leaves_no_empty_ones_to_be_listed(bucket):
    for key in ("old/", "old/attempt/", "old/attempt/file", "older/file"):
        bucket.client.call(key, "put_object", Key=key, Body=b"")
    remove([bucket / "old"])
    assert [entry["Key"] for entry in bucket.client.call("", "list_objects_v2")["Contents"]] == ["older/file"]


def test_a_stalled_request_is_made_again_and_a_stalled_server_is_given_up(bucket, proxy, monkeypatch):
    (bucket / "a").write_text("text")
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.1)
    faults = iter(["stall"])
    proxy.fault = lambda request: next(faults, None)
    assert (bucket / "a").read_text() == "text"
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0)
    proxy.fault = lambda request: "stall"
    for request in ((bucket / "a").read_text, (bucket / "a").exists, bucket.files):
        with pytest.raises(StoreError, match=r"no answer in .*check AWS_ENDPOINT_URL"):
            request()


@pytest.mark.parametrize("flag", ["save", "load", "export_hf", "data_path", "hf_model"])
@pytest.mark.parametrize("cause", ["access is denied", "the bucket no-such-bucket does not exist"])
def test_wrong_credentials_or_a_missing_bucket_get_one_message_before_training(proxy, tmp_path, capsys, flag, cause):
    proxy.fault = lambda request: "deny" if "denied" in cause else None
    flags = {flag: "s3://no-such-bucket/run", "mock_data": flag != "data_path", "metrics_file": tmp_path / "steps"}
    assert main(["train", *as_argv(AWKWARD | flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "check" in line
    assert not any(path.stat().st_size for path in tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["save", "export_hf"])
def test_credentials_that_may_only_read_are_refused_before_training(bucket, proxy, capsys, flag):
    proxy.fault = lambda request: "deny" if request.changes else None
    assert main(["train", *as_argv(AWKWARD | {flag: bucket / "run", "train_iters": 10**9})]) == 2
    assert "cannot be written: access is denied" in capsys.readouterr().err


def test_missing_credentials_or_s3fs_are_named(proxy, monkeypatch, capsys):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("RELATIVE_URI", "FULL_URI"):
        monkeypatch.delenv(f"AWS_CONTAINER_CREDENTIALS_{name}", raising=False)
    monkeypatch.delenv("AWS_WEB_IDENTITY_TOKEN_FILE", raising=False)
    assert main(["checkpoint", "inspect", "s3://one/run"]) == 2
    assert "there are no credentials; set AWS_ACCESS_KEY_ID" in capsys.readouterr().err
    monkeypatch.delitem(sys.modules, "anyshard.store.s3")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert main(["checkpoint", "inspect", "s3://another/run"]) == 2
    assert "pip install 'anyshard[s3]'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"save": "s3:/bucket/run"}, "lacks a slash"),
        ({"save": "s3:///run"}, "names no bucket"),
        ({"save": "nothing://bucket/run"}, "check the URL"),
        ({"profile_file": "s3://bucket/profile.json"}, "takes no URL"),
        ({"metrics_file": "s3://bucket/steps"}, "takes no URL"),
        ({"data_cache_path": "s3://bucket/cache", "mock_data": False, "data_path": __file__}, "name a local folder"),
    ],
)
def test_a_url_that_cannot_work_never_becomes_a_local_folder(proxy, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *as_argv(AWKWARD | flags)]) == 2
    assert message in capsys.readouterr().err and not os.listdir()


def test_a_config_is_read_from_a_store_and_a_file_is_no_folder_to_save_in(bucket, capsys):
    (bucket / "run.yaml").write_text(json.dumps(AWKWARD | {"save": str(bucket / "run.yaml")}))
    assert main(["train", "--config", str(bucket / "run.yaml")]) == 2
    assert "run.yaml is a file; name a folder" in capsys.readouterr().err and list(bucket.files()) == ["run.yaml"]


def test_a_path_lies_only_in_folders_of_its_own_store(tmp_path):
    run = path_of("s3://a/run/iter_1")
    assert lies_in(run, "s3://a/run/") and lies_in(tmp_path / "x", f"file://{tmp_path}")
    assert not any(lies_in(run, other) for other in ("s3://b/run", "s3://a/ru", "/run", "s3://a/run/iter_1/x"))


def test_a_lease_that_is_renewed_keeps_others_out_until_it_is_closed(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "LOOKS_UNTIL_LAPSED", 10**9)
    first = Lease(bucket / "lease", "the folder")
    with pytest.raises(InputError, match=rf"the folder is in use by another job \(process {os.getpid()} "):
        Lease(bucket / "lease", "the folder")
    first.close()
    Lease(bucket / "lease", "the folder").close()
    assert list((bucket / "lease").files()) == ["2"]


def test_a_silent_holder_is_replaced_and_finds_out_even_after_its_successor_has_ended(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LOOKS_UNTIL_LAPSED", 3)
    asleep = Lease(bucket / "lease", "the folder")
    Lease(bucket / "lease", "the folder").close()
    with pytest.raises(TrainingError, match="taken over"):
        asleep.renew()
    asleep.close()


def test_the_lease_of_a_dead_process_of_this_host_is_taken_at_once(bucket, monkeypatch):
    monkeypatch.setattr(lease, "LOOKS_UNTIL_LAPSED", 10**9)
    Lease(bucket / "lease", "the folder").close()
    with subprocess.Popen(["true"]) as ended:
        holder = json.loads((bucket / "lease/1").read_text()) | {"released": False, "pid": ended.pid}
    (bucket / "lease/1").write_text(json.dumps(holder))
    Lease(bucket / "lease", "the folder").close()
    assert list((bucket / "lease").files()) == ["2"]


def test_of_two_jobs_that_start_at_once_only_one_gets_the_lease(bucket, proxy, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "LOOKS_UNTIL_LAPSED", 10**9)
    writes, winners = itertools.count(), []

    def overtaken(request):
        if request.changes and next(writes) == 0:
            winners.append(Lease(bucket / "lease", "the folder"))

    proxy.fault = overtaken
    with pytest.raises(InputError, match="in use"):
        Lease(bucket / "lease", "the folder")
    winners[0].renew()
    winners[0].close()
