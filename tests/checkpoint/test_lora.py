"""Adapters-only checkpoints and LoRA's exports, against transformers and PEFT."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from tests.support.models import VOCAB_SIZE, save_tiny_model
from tests.support.runs import as_argv, assert_identical, assert_same_steps, run
from tests.support.tokenizers import VOCAB_SIZE as TEXT_VOCAB_SIZE
from tests.support.tokenizers import write_tokenizer

FLAGS = {"mock_data": True, "seq_length": 9, "global_batch_size": 3, "train_iters": 4, "lr": 0.02, "quiet": True}
FLAGS |= {"lora_rank": 3, "lora_alpha": 5, "eval_iters": 0, "threads": 1}
TOKENS = torch.arange(24).view(2, 12) * 7 % VOCAB_SIZE


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def load_hf(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")


def load_peft(base, folder):
    from peft import PeftModel

    return PeftModel.from_pretrained(base, folder)


def cli(*words):
    return main([str(word) for word in words])


@pytest.fixture
def trained(tmp_path):
    save_tiny_model("llama", tmp_path / "project/base")
    flags = FLAGS | {"hf_model": tmp_path / "project/base", "save": tmp_path / "project/run", "exit_interval": 2}
    run(flags)
    return flags


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tp": 2, "pp": 2}),
        ("gpt2", {}),
        ("pythia", {"lora_targets": ["query", "value"], "lr": 0.04}),
        ("falcon-40b", {}),
        ("deepseek-v3", {"lora_dropout": 0.1}),
        *(
            pytest.param(family, changes, marks=pytest.mark.slow)
            for family, changes in (
                ("mixtral", {"tp": 2, "ep": 2}),
                ("qwen2-moe", {"lora_targets": ["down"], "lr": 0.04}),
                ("granitemoe", {"lora_targets": ["gate", "up"], "lr": 0.1}),
                ("gpt-oss", {"tp": 2}),
            )
        ),
    ],
)
def test_peft_and_the_merged_export_compute_what_was_trained(tmp_path, family, changes):
    base = save_tiny_model(family, tmp_path / "base")
    before = logits(base)
    folders = {name: tmp_path / name for name in ("save", "export_hf", "export_peft")}
    run(FLAGS | {"hf_model": tmp_path / "base"} | folders | changes)

    merged = logits(load_hf(folders["export_hf"]))
    assert (merged - before).abs().max() > 0.5
    torch.testing.assert_close(logits(load_peft(base, folders["export_peft"])), merged, atol=1e-4, rtol=1e-4)
    if family == "llama":
        assert open_checkpoint(folders["save"]).architecture.lora.alpha == 5
        data = {
            "data_path": tmp_path / "ids.txt",
            "tokenizer_type": "NullTokenizer",
            "vocab_size": 130,
            "seq_length": 9,
        }
        data["data_path"].write_text(" ".join(map(str, TOKENS.flatten().tolist())))
        ours, theirs = (anyshard.evaluate(data | {"load": folders[name]}) for name in ("save", "export_hf"))
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    for kind, file in (("hf", "model.safetensors"), ("peft", "adapter_model.safetensors")):
        assert cli("checkpoint", "convert", folders["save"], tmp_path / kind, "--to", kind) == 0
        assert (tmp_path / kind / file).read_bytes() == (folders[f"export_{kind}"] / file).read_bytes()
    config = json.loads((folders["export_peft"] / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "base")
    # vLLM reads only r and lora_alpha.
    adapters = load_file(folders["export_peft"] / "adapter_model.safetensors")
    experts = getattr(open_checkpoint(folders["save"]).architecture.experts, "count", 1)
    ranks = [len(a) // (experts if ".experts." in name else 1) for name, a in adapters.items() if "lora_A" in name]
    assert config["r"] == max(ranks)
    assert config["lora_alpha"] / config["r"] == pytest.approx(5 / FLAGS["lora_rank"])


def test_added_tokens_reach_generate_and_peft(tmp_path, capsys):
    base = save_tiny_model("llama", tmp_path / "base", vocab_size=TEXT_VOCAB_SIZE)
    write_tokenizer(tmp_path / "base")
    folders = {name: tmp_path / name for name in ("save", "export_hf")}
    run(FLAGS | {"hf_model": tmp_path / "base", "add_tokens": ["<new>"]} | folders)
    for folder in folders.values():
        assert (
            cli(
                "generate", "--load", folder, "--prompt", "the cat", "--max-new-tokens", 6, "--temperature", 0, "--json"
            )
            == 0
        )
    through_base, exported = capsys.readouterr().out.splitlines()[-2:]
    assert json.loads(through_base)["tokens"] == json.loads(exported)["tokens"] != []
    assert cli("checkpoint", "convert", folders["save"], tmp_path / "peft", "--to", "peft") == 0
    base.resize_token_embeddings(TEXT_VOCAB_SIZE + 1, mean_resizing=False)
    merged = logits(load_hf(folders["export_hf"]))
    torch.testing.assert_close(logits(load_peft(base, tmp_path / "peft")), merged, atol=1e-4, rtol=1e-4)


def test_only_adapters_are_stored_and_they_resume_under_any_layout(trained, tmp_path):
    manifest = json.loads((trained["save"] / "iter_0000002/manifest.json").read_text())
    stored = [box["name"] for file in manifest["files"].values() for box in file.get("boxes", ())]
    assert stored
    assert all(".lora_" in name for name in stored)
    shutil.copytree(trained["save"], other := trained["save"].with_name("other"))
    unbroken = run(trained | {"save": None, "exit_interval": None})
    assert_identical(run(trained | {"keep_last": 1}).tensors(), unbroken.tensors())
    assert_same_steps(run(trained | {"save": other, "tp": 2}).steps, unbroken.steps[2:])
    # The checkpoint that the resumed run began with is gone, and the next one does not need it.
    assert cli("checkpoint", "verify", trained["save"]) == 0
    assert cli("checkpoint", "diff", trained["save"], trained["hf_model"]) == 1


def test_a_changed_base_is_noticed_and_a_link_mends_it(trained, tmp_path, capsys):
    trained["hf_model"].rename(tmp_path / "original")
    assert cli("checkpoint", "inspect", trained["save"]) == 2
    assert "is gone" in capsys.readouterr().err
    changed = load_hf(tmp_path / "original")
    changed.model.layers[1].mlp.up_proj.weight.data[5, 7] += 1e-3
    changed.save_pretrained(trained["hf_model"])
    for words in (["checkpoint", "verify", trained["save"]], ["train", *as_argv(trained)]):
        assert cli(*words) == 2
        assert "has changed since (layers.1.up.weight differs)" in capsys.readouterr().err
    (trained["save"] / "iter_0000002/base").symlink_to(tmp_path / "original")
    assert cli("train", *as_argv(trained)) == 0
    assert open_checkpoint(trained["save"]).base.path == tmp_path / "original"


def test_a_base_may_move_along_and_a_conversion_needs_none(trained, tmp_path, capsys):
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert cli("checkpoint", "convert", moved / "run", tmp_path / "whole", "--to", "anyshard") == 0
    assert cli("checkpoint", "diff", moved / "run", tmp_path / "whole") == 0
    shutil.rmtree(moved)
    assert open_checkpoint(tmp_path / "whole").has_optimizer
    convert = ["checkpoint", "convert", tmp_path / "whole"]
    assert cli(*convert, tmp_path / "megatron", "--to", "megatron-core") == 2
    assert "belongs to LoRA adapters" in capsys.readouterr().err
    assert cli(*convert, tmp_path / "merged", "--to", "anyshard", "--merge-lora", "--weights-only") == 0
    assert open_checkpoint(tmp_path / "merged").architecture.lora is None
    assert cli("checkpoint", "diff", tmp_path / "whole", tmp_path / "merged") == 0
    assert cli("checkpoint", "convert", tmp_path / "merged", tmp_path / "peft", "--to", "peft") == 2
    assert "has none" in capsys.readouterr().err


def test_no_checkpoint_takes_its_base_from_the_same_run(tmp_path):
    save_tiny_model("llama", tmp_path / "base")
    flags = FLAGS | {"load": tmp_path / "run", "save": tmp_path / "run", "keep_last": 1, "exit_interval": 2}
    run(flags | {"hf_model": tmp_path / "base", "lora_rank": None, "lora_alpha": None})
    run(flags)
    assert open_checkpoint(tmp_path / "run").base is None
    assert cli("checkpoint", "verify", tmp_path / "run") == 0


def test_a_version_1_checkpoint_with_a_base_and_a_companion_opens():
    folder = Path(__file__).parent / "adapters_v1"
    assert cli("checkpoint", "verify", folder / "run") == 0
    checkpoint = open_checkpoint(folder / "run")
    assert list(checkpoint.companions) == ["reference"]
    assert torch.equal(checkpoint.read("embedding.weight"), open_checkpoint(folder / "base").read("embedding.weight"))


def test_a_resume_keeps_the_adapter_settings_that_its_flags_leave_open(trained):
    expected = run(trained | {"save": None, "exit_interval": None}).steps[2:]
    assert_same_steps(run(trained | {"lora_alpha": None}).steps, expected)


@pytest.mark.parametrize("flag", [{"lora_alpha": 8}, {"lora_dropout": 0.1}, {"lora_targets": ["query"]}])
def test_adapter_flags_without_adapters_are_refused(tmp_path, flag):
    save_tiny_model("llama", tmp_path)
    flags = FLAGS | {"hf_model": tmp_path, "lora_rank": None, "lora_alpha": None} | flag
    with pytest.raises(anyshard.InputError, match=f"--{min(flag).replace('_', '-')} .* add --lora-rank"):
        run(flags)
