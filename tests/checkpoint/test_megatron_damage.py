"""Damaged and hostile files get a message that names them, soon, and nothing in them runs."""

import collections
import contextlib
import os
import pickle
import random
import shutil
import zipfile
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard.checkpoint.megatron.archive import Archive
from anyshard.checkpoint.megatron.read import check_archives, is_megatron, open_megatron
from anyshard.checkpoint.megatron.unpickle import Instance, PickleError, unpickle
from anyshard.cli.main import main
from anyshard.errors import DamagedCheckpointError, InputError
from tests.support.megatron import GPT, PROGRESS, export, random_checkpoint, rewrite, torch_load

SMALL = replace(GPT, num_layers=2)
RANK_FILE = "iter_0000005/mp_rank_01_001/model_optim_rng.pt"


def saved_as(folder, to, progress=PROGRESS, **flags):
    export(random_checkpoint(SMALL, progress), folder, to, **{"tp": 2, "pp": 2} | flags)
    return folder


@pytest.mark.parametrize("damage", ["missing", "cut", "empty"])
@pytest.mark.parametrize("to", ["megatron-core", "megatron-dist"])
def test_each_missing_or_truncated_file_is_named(tmp_path, to, damage):
    folder = saved_as(tmp_path, to, use_distributed_optimizer=True) / "iter_0000005"
    for path in [path for path in folder.rglob("*") if path.is_file() and path.name != "metadata.json"]:
        content = path.read_bytes()
        path.unlink()
        if damage != "missing":
            path.write_bytes(content[: len(content) // 2 if damage == "cut" else 0])
        with pytest.raises(DamagedCheckpointError) as error:
            check_archives(open_megatron(tmp_path))
        assert str(path) in str(error.value)
        path.write_bytes(content)


def test_a_file_of_another_iteration_is_named(tmp_path):
    later = saved_as(tmp_path / "later", "megatron-legacy", replace(PROGRESS, iteration=6))
    folder = saved_as(tmp_path / "run", "megatron-legacy")
    shutil.copy(later / RANK_FILE.replace("5", "6"), folder / RANK_FILE)
    with pytest.raises(DamagedCheckpointError, match=f"{RANK_FILE} has iteration 6, but .* has 5"):
        open_megatron(folder)


def test_common_state_of_another_iteration_is_named(tmp_path):
    later = saved_as(tmp_path / "later", "megatron-dist", replace(PROGRESS, iteration=6))
    folder = saved_as(tmp_path / "run", "megatron-dist")
    shutil.copy(later / "iter_0000006/common.pt", folder / "iter_0000005")
    with pytest.raises(DamagedCheckpointError, match=r"common\.pt has iteration 6, but .*metadata has 5"):
        open_megatron(folder)


@pytest.mark.parametrize(("to", "name"), [("epfllm", RANK_FILE), ("megatron-dist", "iter_0000005/__0_0.distcp")])
def test_one_changed_bit_of_a_tensor_is_found(tmp_path, to, name):
    path = saved_as(tmp_path, to) / name
    content = bytearray(path.read_bytes())
    content[content.index(random_checkpoint(SMALL).read("final_norm.bias").numpy().tobytes())] ^= 1
    check_archives(open_megatron(tmp_path))
    path.write_bytes(content)
    with pytest.raises(DamagedCheckpointError, match=f"{name}.*checksum"):
        check_archives(open_megatron(tmp_path))


def test_the_tracker_chooses_the_iteration(tmp_path):
    folder = saved_as(tmp_path, "megatron-core") / "iter_0000005"
    assert is_megatron(tmp_path) and is_megatron(folder) and not is_megatron(folder / "mp_rank_00_000")
    for content, message in (("7", "iter_0000007, which is missing.*iter_0000005"), ("../x", "names no iteration")):
        (tmp_path / "latest_checkpointed_iteration.txt").write_text(content)
        with pytest.raises(DamagedCheckpointError, match=message):
            open_megatron(tmp_path)
    assert open_megatron(tmp_path, 5).path == open_megatron(folder).path == folder
    for path in (tmp_path, folder):
        with pytest.raises(InputError, match="6"):
            open_megatron(path, 6)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_a_file_runs(tmp_path):
    folder, trace = saved_as(tmp_path / "run", "megatron-legacy"), tmp_path / "ran"
    rewrite(folder, lambda saved: saved.update(rng_state=RunsCode(trace)))
    assert open_megatron(folder).has_optimizer and not trace.exists()
    torch_load(folder / RANK_FILE)
    assert trace.exists()


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.floats(allow_nan=False) | st.text(max_size=300),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(-9, 9), inner),
)


@given(PLAIN, st.integers(2, 5))
def test_plain_values_read_as_pickle_reads_them(value, protocol):
    data = pickle.dumps([value, collections.OrderedDict(same=value)], protocol)
    assert unpickle(data + b"next") == ([value, {"same": value}], len(data))


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04\x96" + (1 << 60).to_bytes(8, "little"),
        b"\x80\x02X\xff\xff\xff\x7f",
        b"\x80\x02\x8b\xff\xff\xff\x7f",
        b"\x80\x02c" + b"x" * 10**5,
        b"\x80\x02" + b"}" * 10**5,
        b"\x80\x02ccollections\nOrderedDict\nq\x00](" + b"NN\x86" * 999 + b"e\x85q\x01" + b"h\x00h\x01R" * 999 + b".",
        b"cos\nsystem\n(S'true'\ntR.",
    ],
    ids=["bytes", "text", "number", "name", "objects", "copies", "protocol 0"],
)
def test_a_pickle_cannot_ask_for_more_than_it_holds(data):
    with pytest.raises(PickleError):
        unpickle(data, max_opcodes=50_000)


def test_bombs_for_pythons_own_unpickler_are_cheap():
    assert unpickle(b"\x80\x02Nr\xff\xff\xff\xff.")[0] is None
    doubling, nested = b")" + b"q\x00h\x00\x86" * 200, b")" + b"\x85" * 200_000
    for key in (doubling, nested):
        assert [type(found) for found in unpickle(b"\x80\x02}" + key + b"Ns.")[0]] == [Instance]


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([bytes([code]) for code in b"()]}0NRQabestuq\x81\x85\x86\x93\x94\x00\x01hK."])
        | st.binary(max_size=4)
    )
)
def test_any_opcodes_give_a_value_or_a_refusal(opcodes):
    with contextlib.suppress(PickleError):
        assert unpickle(b"\x80\x04" + b"".join(opcodes))[1] <= 2 + sum(map(len, opcodes))


def test_a_tensor_cannot_be_larger_than_its_data(tmp_path):
    torch.save(torch.zeros(1).expand(10**6, 10**6), tmp_path / "wide.pt")
    with pytest.raises(DamagedCheckpointError, match="larger than its data"):
        Archive(tmp_path / "wide.pt").load()
    with zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", b"N" * 10**6)
    with pytest.raises(DamagedCheckpointError, match="compressed"):
        Archive(tmp_path / "packed.pt").load()


@pytest.mark.parametrize("value", [10**9, 2**70, -1, 0, 1.5, "many", [3] * 3, True])
def test_absurd_arguments_are_refused_or_do_no_harm(tmp_path, value):
    path = saved_as(tmp_path, "megatron-dist", use_distributed_optimizer=True) / "iter_0000005/common.pt"
    saved = torch_load(path)
    names = [name for name, usual in vars(saved["args"]).items() if type(usual) is int or "pipeline" in name]
    refused = set()
    for name in names:
        usual = getattr(saved["args"], name)
        setattr(saved["args"], name, value)
        torch.save(saved, path)
        try:
            open_megatron(tmp_path)
        except InputError as error:
            assert str(tmp_path) in str(error)
            refused.add(name)
        setattr(saved["args"], name, usual)
    assert {"num_layers", "hidden_size", "num_attention_heads", "kv_channels"} <= refused


@pytest.mark.parametrize(
    ("to", "name"), [("megatron-legacy", "mp_rank_00/model_optim_rng.pt"), ("megatron-dist", ".metadata")]
)
def test_random_changes_to_a_pickle_give_a_checkpoint_or_a_message(tmp_path, to, name):
    export(random_checkpoint(replace(GPT, num_layers=1)), tmp_path, to)
    path, generator, refusals = tmp_path / "iter_0000005" / name, random.Random(0), 0
    rewrite(tmp_path, lambda saved: None, _use_new_zipfile_serialization=False)  # This format has no checksums.
    content = path.read_bytes()
    length = content.find(random_checkpoint(GPT).read("embedding.weight")[0].numpy().tobytes()) % len(content)
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 150))):
        changed = bytearray(content)
        changed[generator.randrange(min(length, 12_000))] = generator.choice([generator.choice(content), 0, 1, 255])
        path.write_bytes(changed)
        try:
            checkpoint = open_megatron(tmp_path)
            for tensor in checkpoint.weight_names:
                checkpoint.read(tensor)
        except InputError as error:
            assert str(tmp_path) in str(error)
            refusals += 1
    assert refusals > 30


@pytest.mark.parametrize(
    ("name", "value", "known"),
    [
        ("use_mup", True, True),
        ("hybrid_layer_pattern", "M*M*", True),
        ("enable_mhc_connections", True, True),
        ("sandwich_norm", True, False),
        ("residual_multiplier", 0.22, False),
    ],
)
def test_a_setting_that_changes_the_maths_is_refused_whether_it_is_known_or_not(tmp_path, capsys, name, value, known):
    folder = saved_as(tmp_path / "run", "megatron-core", tp=1, pp=1)
    harmless = {"use_new_fused_attention": True, "other_norm": False, "logit_scale": 1.0}
    rewrite(folder, lambda saved: vars(saved["args"]).update(harmless | {name: value}))
    convert = ["checkpoint", "convert", str(folder), str(tmp_path / "out"), "--to", "anyshard"]
    assert main(convert) == 2 and name in capsys.readouterr().err.replace("-", "_")
    assert main([*convert, "--ignore-checkpoint-args", name]) == (2 if known else 0)


def test_megatrons_other_distributed_formats_are_refused_by_name(tmp_path, capsys):
    (folder := tmp_path / "iter_0000005").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("5")
    for name in (".metadata", "__0_0.distcp"):
        (folder / name).touch()
    assert main(["checkpoint", "inspect", str(tmp_path)]) == 2 and "fsdp_dtensor" in capsys.readouterr().err
