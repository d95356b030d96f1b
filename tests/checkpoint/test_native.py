"""anyshard's own format."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from anyshard.checkpoint import tensorfile
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.native.manifest import VERSION, read_manifest
from anyshard.checkpoint.native.read import verify_checkpoint
from anyshard.checkpoint.native.write import write_checkpoint
from anyshard.checkpoint.stored import Checkpoint, by_name, piece_in_memory
from anyshard.errors import DamagedCheckpointError, InputError
from anyshard.layout.boxes import Box
from tests.support.damage import alter_manifest, assert_a_flipped_bit_is_found
from tests.support.runs import run

SAMPLE = Path(__file__).parent / "samples" / "version-1"
RESUME = {"load": SAMPLE, "data_path": SAMPLE / "corpus.txt", "quiet": True, "device": "cpu"}
LARGE = torch.arange(1500 * 1001, dtype=torch.float32).view(1500, 1001)


@pytest.mark.parametrize(("version", "kind"), [(1, ""), (2, ""), (2, "-cp"), (3, ""), (4, "")])
def test_a_checkpoint_of_each_version_resumes_as_it_did_when_it_was_written(version, kind):
    """Never write one anew: users hold checkpoints like it.

    The first is of TP 2 x DP 2, the third of CP 2 at ZeRO-3, and the fourth was saved in a store, with a paged index.
    The last has experts at EP 2, latent attention, a prediction depth and Muon.
    """
    sample = SAMPLE.with_name(f"version-{version}{kind}")
    data = {"data_path": (), "mock_data": True} if version > 1 else {}
    verify_checkpoint(open_checkpoint(sample))
    assert read_manifest(sample / "iter_0000002")["version"] == version
    expected = json.loads((sample / "next-steps.json").read_text())
    steps = run(RESUME | {"load": sample} | data).steps
    assert [step["iteration"] for step in steps] == [3, 4]
    for key, values in expected.items():
        assert [step[key] for step in steps] == pytest.approx(values, rel=1e-5)


def test_the_shards_are_plain_safetensors_that_hold_each_element_once():
    checkpoint, elements = open_checkpoint(SAMPLE), 0
    for file in checkpoint.path.glob("*.safetensors"):
        for key, tensor in safetensors.torch.load_file(file).items():
            name, offset = key.split("@")
            assert torch.equal(tensor, checkpoint.read(name, Box(tuple(map(int, offset.split(","))), tensor.shape)))
            elements += tensor.numel()
    assert elements == sum(checkpoint.read(name).numel() for name in checkpoint.pieces)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large") / "run"
    pieces = by_name([piece_in_memory("w", Box.whole(LARGE.shape), LARGE)])
    write_checkpoint(Checkpoint("memory", Path(), None, pieces), folder)
    return folder


@given(st.data())
def test_any_box_reads_back_across_blocks(large, data):
    offset = [data.draw(st.integers(0, length - 1)) for length in LARGE.shape]
    box = Box(tuple(offset), tuple(data.draw(st.integers(1, n - start)) for n, start in zip(LARGE.shape, offset)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensorfile, "_READ_BYTES", 1_500_000)
        assert torch.equal(open_checkpoint(large).read("w", box), LARGE[box.within(Box.whole(LARGE.shape))])


def test_a_read_verifies_the_blocks_that_it_needs_and_no_others(large, tmp_path):
    (file,) = shutil.copytree(large, tmp_path / "run").rglob("*.safetensors")
    with file.open("r+b") as stream:
        stream.seek(-10, 2)
        stream.write(b"?")
    checkpoint = open_checkpoint(tmp_path / "run")
    assert torch.equal(checkpoint.read("w", Box((0, 0), (1000, 1001))), LARGE[:1000])
    with pytest.raises(DamagedCheckpointError, match=file.name):
        checkpoint.read("w", Box((1490, 0), (1, 1)))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return shutil.copytree(SAMPLE / "iter_0000002", tmp_path_factory.mktemp("scratch") / "iter_0000002")


@given(st.data())
def test_any_flipped_bit_of_any_file_is_found(scratch, data):
    assert_a_flipped_bit_is_found(scratch, (path for path in scratch.rglob("*") if path.is_file()), data)


def rewritten(folder, change, original=SAMPLE / "iter_0000002"):
    return alter_manifest(folder, change, original)


@pytest.mark.parametrize("name", ["../outside", "/etc/hostname", "assets/../../outside"])
def test_a_manifest_cannot_point_outside_its_folder(tmp_path, name):
    folder = shutil.copytree(SAMPLE / "iter_0000002", tmp_path / "iter_0000002")
    for change in (
        lambda manifest: manifest["files"].update({name: {"size": 0}}),
        lambda manifest: manifest["files"].update({f"assets/{name}": {"size": 0}}),
    ):
        with pytest.raises(DamagedCheckpointError, match="not a file in its folder"):
            open_checkpoint(rewritten(folder, change))


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(version=VERSION + 1),
        lambda manifest: manifest["architecture"].update(hyperconnections=8),
        lambda manifest: manifest["architecture"].update(activation="a new one"),
        lambda manifest: manifest["layout"].update(new_axis=2),
        lambda manifest: manifest["progress"]["schedule"].update(new_phase=1),
    ],
)
def test_a_later_release_asks_for_an_upgrade_and_no_earlier_checkpoint_takes_its_place(tmp_path, change):
    run(RESUME | {"save": tmp_path, "save_interval": 1})
    rewritten(tmp_path / "iter_0000004", change, tmp_path / "iter_0000004")
    with pytest.raises(InputError, match=r"[Uu]pgrade anyshard") as raised:
        run(RESUME | {"save": tmp_path})
    assert not isinstance(raised.value, DamagedCheckpointError)


def test_a_run_that_uses_nothing_new_writes_the_fields_of_version_1(tmp_path):
    run(RESUME | {"save": tmp_path})
    written, released = read_manifest(tmp_path / "iter_0000004"), read_manifest(SAMPLE / "iter_0000002")
    assert written["version"] == 1
    for record in ("architecture", "progress", "layout"):
        assert written[record].keys() == released[record].keys()


@given(st.data())
def test_a_malformed_manifest_is_refused_or_harmless(tmp_path_factory, data):
    def spoil(node):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)):
            spoil(node[key])
        else:
            node[key] = data.draw(st.sampled_from([None, -1, 0, 10**15, 1.5, "x", [], [[1]], {}, {"a": 1}, True]))

    folder = shutil.copytree(SAMPLE / "iter_0000002", tmp_path_factory.mktemp("spoiled") / "iter_0000002")
    try:
        run(RESUME | {"load": rewritten(folder, spoil), "exit_interval": 1})
    except InputError as error:
        assert "\n" not in str(error)
