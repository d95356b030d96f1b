"""The manual's family: a Llama under other names trains as that Llama, and is exported under its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import anyshard
from tests.support.runs import assert_identical, assert_same_steps, run_all


def as_pinecone(source, folder):
    """Rename a Llama's files, by other means than the product's."""
    shutil.copytree(source, folder)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config |= {"d_model": config.pop("hidden_size"), "n_blocks": config.pop("num_hidden_layers")}
    config |= {"model_type": "pinecone", "architectures": ["PineconeForCausalLM"]}
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("self_attn.q_proj", "attn.qkv")] = torch.cat(parts)
    names = {"model.": "trunk.", "embed_tokens": "words", "layers.": "blocks.", "self_attn.o_proj": "attn.out"}
    for old, new in names.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("processes", "layout"), [(1, {}), pytest.param(4, {"tp": 2, "pp": 2}, marks=pytest.mark.slow)]
)
def test_it_trains_and_exports_as_the_family_that_it_is_like(flags, examples, tmp_path, processes, layout):
    own = {"hf_model": as_pinecone(flags["hf_model"], tmp_path / "model"), "extension": examples["pinecone"]}
    configs = [flags | own | {"export_hf": tmp_path / "ours"}, flags | {"export_hf": tmp_path / "llama"}]
    ours, llama = run_all(processes, [config | layout for config in configs])
    assert_same_steps(ours.steps, llama.steps, rel=0)
    expected = as_pinecone(tmp_path / "llama", tmp_path / "expected")
    assert_identical(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "ours", expected)))
    config, wanted = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "ours", expected))
    assert config == wanted


def test_what_the_family_cannot_read_is_refused(flags, examples, tmp_path):
    folder = as_pinecone(flags["hf_model"], tmp_path / "model")
    config = flags | {"hf_model": folder, "dry_run": True}
    with pytest.raises(anyshard.InputError, match="--extension can say so"):
        anyshard.train(config)
    (tmp_path / "typo.py").write_text(Path(examples["pinecone"]).read_text().replace("o_proj", "out_proj"))
    with pytest.raises(anyshard.InputError, match=r"Pinecone.modules maps attn.out to 'self_attn.out_proj'"):
        anyshard.train(config, extensions=[tmp_path / "typo.py"])
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"alibi": True}))
    with pytest.raises(anyshard.InputError, match="with ALiBi is no Llama"):
        anyshard.train(config, extensions=[examples["pinecone"]])
