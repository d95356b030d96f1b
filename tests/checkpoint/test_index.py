"""The paged index, which a checkpoint of many ranks has. Here the pages are tiny, so that a small one has many."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.native import index, read
from anyshard.checkpoint.native.folder import iteration_folder
from anyshard.checkpoint.native.read import verify_checkpoint
from anyshard.checkpoint.native.write import write_boxes, write_description
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Group
from anyshard.errors import DamagedCheckpointError
from anyshard.layout.boxes import Box, share
from tests.support.damage import alter_manifest, assert_a_flipped_bit_is_found
from tests.support.runs import AWKWARD, assert_identical, assert_same_steps, join_boxes, run

SMALL = AWKWARD | {"num_layers": 2, "train_iters": 4}
VALUES, RANKS = torch.arange(101 * 13, dtype=torch.float32).view(101, 13), 64


def page_everything(patch):
    for name, value in {"INLINE_BYTES": 0, "PAGE_BYTES": 300, "_BYTES_PER_WRITER": 1000}.items():
        patch.setattr(index, name, value)


def train_with_pages(config):
    with pytest.MonkeyPatch.context() as patch:
        page_everything(patch)
        anyshard.train(config)


def test_ranks_write_the_index_together_and_the_run_resumes_under_another_layout(tmp_path):
    anyshard.spawn(train_with_pages, 4, SMALL | {"tp": 2, "zero_stage": 3, "save": tmp_path, "exit_interval": 2})
    checkpoint = open_checkpoint(tmp_path)
    assert len(list(checkpoint.path.glob("index-0*"))) == 4
    verify_checkpoint(checkpoint)
    held = [
        (name, Box(tuple(map(int, offset.split(","))), tensor.shape), tensor.numpy())
        for file in checkpoint.path.glob("*.safetensors")
        for key, tensor in safetensors.torch.load_file(file).items()
        for name, offset in [key.split("@")]
    ]
    assert_identical({name: checkpoint.read(name) for name in checkpoint.pieces}, join_boxes(held))
    assert_same_steps(run(SMALL | {"load": tmp_path}).steps, run(SMALL).steps[2:])


@pytest.fixture(scope="module")
def paged(tmp_path_factory):
    """One tensor in the files of many ranks, cut by columns and then flat, as under TP 2 with ZeRO."""
    (folder := iteration_folder(tmp_path_factory.mktemp("paged"), 0)).mkdir()
    whole, records, alone = Box.whole(VALUES.shape), {}, Group()
    for rank in range(RANKS):
        columns = whole.narrow(1, share(VALUES.shape[1], 2, rank % 2))
        own = share(columns.numel, RANKS // 2, rank // 2)
        boxes = [("w", box, VALUES.dtype) for box in columns.cut_flat(own.start, own.stop)]
        records |= write_boxes(folder, rank, boxes, lambda at, boxes=boxes: VALUES[boxes[at][1].within(whole)])
    with pytest.MonkeyPatch.context() as patch:
        page_everything(patch)
        listed = index.describe_files(folder, records, alone, alone.together)
    write_description(folder, Checkpoint("", Path(), None, {}), listed)
    return folder


@given(st.data())
def test_any_box_reads_back_across_pages(paged, data):
    offset = [data.draw(st.integers(0, length - 1)) for length in VALUES.shape]
    box = Box(tuple(offset), tuple(data.draw(st.integers(1, n - start)) for n, start in zip(VALUES.shape, offset)))
    assert torch.equal(open_checkpoint(paged).read("w", box), VALUES[box.within(Box.whole(VALUES.shape))])


def test_opening_reads_no_page_and_a_box_reads_only_its_own(paged, monkeypatch):
    pages, read_range = [], index.read_range
    monkeypatch.setattr(index, "read_range", lambda *place: pages.append(place) or read_range(*place))
    checkpoint = open_checkpoint(paged)
    assert checkpoint.shape("w") == VALUES.shape and not pages
    checkpoint.read("w", Box((50, 0), (1, 6)))
    assert 1 <= len(pages) <= 3 and len((paged / "index-00000.jsonl").read_text().splitlines()) > 30


@pytest.mark.parametrize("ranks", [1, 7, 100])
def test_the_size_of_each_file_is_asked_by_one_rank(paged, monkeypatch, ranks):
    asked = [[] for _ in range(ranks)]
    for rank, own in enumerate(asked):
        monkeypatch.setattr(read, "retried", lambda path, stat, own=own: own.append(path) or stat())
        open_checkpoint(paged).check_files(rank, ranks)
    assert sorted(path for own in asked for path in own) == sorted(set(paged.iterdir()) - {paged / "manifest.json"})
    assert max(map(len, asked)) <= RANKS // ranks + 2


@pytest.fixture(scope="module")
def scratch(paged, tmp_path_factory):
    return shutil.copytree(paged, tmp_path_factory.mktemp("scratch") / paged.name)


@given(st.data())
def test_any_flipped_bit_of_the_index_is_found(scratch, data):
    assert_a_flipped_bit_is_found(scratch, scratch.glob("index-*"), data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pages: pages.pop(9), "is incomplete"),
        (lambda pages: pages[0][0].__setitem__(0, "../outside"), "is malformed"),
        (lambda pages: pages[0][0].__setitem__(2, 10**15), "a page does not fit"),
        (lambda pages: pages.clear(), "is malformed"),
    ],
)
def test_a_wrong_list_of_pages_is_refused(paged, tmp_path, change, message):
    folder = shutil.copytree(paged, tmp_path / paged.name)
    alter_manifest(folder, lambda manifest: change(manifest["index"]["tensors"]["w"]["pages"]), paged)
    with pytest.raises(DamagedCheckpointError, match=message):
        open_checkpoint(folder).read("w")
