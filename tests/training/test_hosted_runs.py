"""Whole runs of models whose layers are those of transformers: the flags, resuming, and code that comes with one."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import anyshard
from anyshard import InputError
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from tests.checkpoint.test_huggingface import edit_config
from tests.support.hosted import VOCAB_SIZE, decoder_types, saved, tiny_config
from tests.support.hosted_sweep import check_each, verdicts, write_pairs
from tests.support.runs import as_argv, assert_identical, assert_same_steps, run

RUN = {
    "tokenizer_type": "NullTokenizer",
    "vocab_size": VOCAB_SIZE - 1,
    "mock_data": True,
    "seq_length": 12,
    "global_batch_size": 3,
    "train_iters": 3,
    "lr": 1e-2,
    "quiet": True,
    "threads": 1,
    "device": "cpu",
}
SAMPLE = Path(__file__).parents[1] / "checkpoint" / "samples" / "hosted-5"
OWN_CODE = """
import pathlib
from transformers import PhiConfig, PhiForCausalLM
from .own_marks import MARK

pathlib.Path(MARK).touch()

class OwnConfig(PhiConfig):
    model_type = "own"

class OwnForCausalLM(PhiForCausalLM):
    config_class = OwnConfig
"""


def test_a_sample_of_types_matches_transformers_under_fsdp(tmp_path):
    """drills/transformers_types.py tries them all. These have scaled logits, fused experts, and a state."""
    types = ["cohere2", "minimax_m2", "mamba2"]
    anyshard.spawn(check_each, 2, types, tmp_path, {"fsdp": True, **write_pairs(tmp_path)})
    found = verdicts(tmp_path)
    assert {name: verdict["verdict"] for name, verdict in found.items()} == dict.fromkeys(types, "matches"), found


def test_the_table_of_types_is_that_of_the_installed_transformers():
    page = (Path(__file__).parents[2] / "docs" / "transformers-types.md").read_text()
    if f"With transformers {transformers.__version__}," not in page:
        pytest.skip("the table was made with another version")
    assert [name for name in decoder_types() if f"| `{name}` |" not in page] == []


def test_a_stored_checkpoint_of_version_5_goes_on():
    expected = json.loads((SAMPLE / "next-steps.json").read_text())
    assert_same_steps(run(RUN | {"load": SAMPLE}).steps, expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"num_layers": 3, "swiglu": True},
            "--num-layers, --swiglu cannot change the model.*PhiForCausalLM; drop them",
        ),
        ({"mtp_num_layers": 1, "use_checkpoint_args": True}, "--mtp-num-layers cannot change"),
        ({"num_experts": 4, "moe_use_upcycling": True}, "--moe-use-upcycling"),
        ({"model_impl": "native"}, "--model-impl native cannot take the model.*phi is not built in"),
        ({"load": None, "num_layers": 2, "model_impl": "transformers"}, "give --hf-model a folder"),
    ],
)
def test_flags_that_a_class_cannot_follow_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        anyshard.Trainer(RUN | {"load": SAMPLE} | flags)


@pytest.mark.slow
def test_flags_reach_the_config_and_its_export(tmp_path):
    model = saved("phi", tmp_path / "in", attention_dropout=0.3, resid_pdrop=0.2)
    flags = {"attention_dropout": 0, "hidden_dropout": 0.1, "max_position_embeddings": 99, "num_layers": 4}
    run(RUN | flags | {"hf_model": model, "export_hf": tmp_path / "out", "train_iters": 1})
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.attention_dropout, config.resid_pdrop, config.max_position_embeddings) == (0, 0.1, 99)
    with pytest.raises(InputError, match="has learned 64 positions"):
        anyshard.Trainer(RUN | {"hf_model": saved("opt", tmp_path / "opt"), "max_position_embeddings": 99})


@pytest.mark.slow
def test_a_resumed_run_keeps_its_implementation_or_changes_it_without_the_optimizer(tmp_path):
    start = RUN | {"hf_model": saved("llama", tmp_path / "in"), "model_impl": "transformers"}
    whole = run(start)
    run(start | {"save": tmp_path / "run", "exit_interval": 2})
    assert_identical(run(RUN | {"load": tmp_path / "run"}).tensors(), whole.tensors())
    changed = RUN | {"load": tmp_path / "run", "model_impl": "native"}
    with pytest.raises(InputError, match=r"belongs to the other implementation.*--no-load-optim"):
        anyshard.Trainer(changed)
    native = run(changed | {"no_load_optim": True})
    assert "layers.0.query.weight" in native.saved
    assert native.column("loss") == pytest.approx(whole.column("loss")[2:], rel=1e-5)


@pytest.mark.slow
def test_a_config_alone_trains_alike_under_any_layout(tmp_path):
    tiny_config("minimax_m2").save_pretrained(tmp_path)
    flags = RUN | {"hf_model": tmp_path}
    assert_same_steps(run(flags | {"pp": 2, "fsdp": True}, 4).steps, run(flags).steps)


@pytest.mark.slow
def test_code_that_comes_with_a_model_runs_only_under_the_flag(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    model, mark = saved("phi", tmp_path / "in"), tmp_path / "ran"
    expected = run(RUN | {"hf_model": model}).steps
    (model / "own.py").write_text(OWN_CODE)
    (model / "own_marks.py").write_text(f"MARK = {str(mark)!r}\n")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(model, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    with pytest.raises(InputError, match="add --trust-remote-code"):
        anyshard.Trainer(RUN | {"hf_model": model})
    assert not mark.exists()

    flags = {"hf_model": model, "trust_remote_code": True, "save": tmp_path / "run", "export_hf": tmp_path / "out"}
    assert_same_steps(run(RUN | flags).steps, expected)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert torch.equal(exported.lm_head.weight, open_checkpoint(tmp_path / "run").read("head.weight"))
    # That the run was trusted allows nothing later, even in the same process.
    assert main(["checkpoint", "verify", str(tmp_path / "run")]) == 0
    for command in (
        ["train", *as_argv(RUN | {"load": tmp_path / "run", "train_iters": 4})],
        ["checkpoint", "convert", str(tmp_path / "run"), str(tmp_path / "again"), "--to", "hf"],
    ):
        assert main(command) == 2 and "add --trust-remote-code" in capsys.readouterr().err
        assert main([*command, "--trust-remote-code"]) == 0
