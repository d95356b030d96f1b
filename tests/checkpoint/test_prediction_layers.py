"""Prediction layers in Hugging Face files, and depths that a run only keeps on their way to the export."""

import json
import logging
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.cli.main import main
from anyshard.errors import InputError
from tests.checkpoint.test_hybrid_releases import save_with_tower
from tests.support import insides
from tests.support.alignment import QUESTIONS, REWARDS, run_rl, save_chat_model, write_records
from tests.support.models import MODELS
from tests.support.runs import assert_identical, assert_same_steps, run

RUN = {"mock_data": True, "seq_length": 12, "global_batch_size": 2, "train_iters": 1, "lr": 1e-2}
RUN |= {"quiet": True, "threads": 1, "device": "cpu"}
APPENDED = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
APART = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SLOW = pytest.mark.slow


def release(folder, family="deepseek-v3"):
    """Write a model with one prediction layer, as its makers would. Returns the model, the layer and its tensors."""
    from transformers.modeling_layers import MtpLayer

    apart = family.startswith("qwen")
    sizes = HYBRID if apart else {"num_hidden_layers": 2}
    donor = save_chat_model(folder, family, seed=1, **sizes)
    start, block = ("mtp.", "mtp.layers.0.") if apart else ("model.layers.2.", "model.layers.2.")
    stored = load_file(folder / "model.safetensors")
    extra = {name.replace("model.layers.1.", block): stored[name] for name in stored if ".layers.1." in name}
    model = save_chat_model(folder, family, **sizes)
    layer = MtpLayer(model.config, lambda *_: donor.model.layers[1], type(model.model.norm), 0)
    generator = torch.Generator().manual_seed(2)
    for theirs, name in (APART if apart else APPENDED).items():
        extra[f"{start}{name}.weight"] = getattr(layer, theirs).weight.data.normal_(0.1, 0.3, generator=generator)
    if not apart:
        extra[start + "embed_tokens.weight"] = model.model.embed_tokens.weight.data.clone()
        extra[start + "shared_head.head.weight"] = model.lm_head.weight.data.clone()
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors", {"format": "pt"})
    return model, layer, extra


def exported(folder, names=None):
    tensors = load_file(folder / "model.safetensors")
    return tensors if names is None else {name: tensors[name] for name in names}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, release(folder)[2]


@pytest.fixture(scope="module")
def trained(deepseek, tmp_path_factory):
    """A checkpoint whose depth has trained, the same model without it, and the depth's tensors in an export."""
    folder, (base, extra) = tmp_path_factory.mktemp("trained"), deepseek
    run(RUN | {"hf_model": base, "mtp_num_layers": 1, "save": folder / "run", "export_hf": folder / "plain"})
    tensors = exported(folder / "plain")
    own = {name: tensors.pop(name) for name in extra}
    save_file(tensors, folder / "plain" / "model.safetensors", {"format": "pt"})
    return folder / "run", folder / "plain", {n: own[n] for n in own if not re.search("embed_tokens|head.head", n)}


@pytest.mark.parametrize(
    "family",
    ["deepseek-v3", "qwen3-next", *(pytest.param(n, marks=SLOW) for n in ("glm4-moe", "qwen3.5", "qwen3.5-moe"))],
)
def test_stored_layers_compute_what_transformers_does_and_are_written_back(tmp_path, family):
    model, layer, extra = release(tmp_path / "base", family)
    with anyshard.Trainer(RUN | {"hf_model": tmp_path / "base", "mtp_num_layers": 1}) as trainer:
        trainer.export_hf(tmp_path / "before")
        record, samples = trainer.step(), insides.plan_of(trainer).data.train
        rows = [samples[number].rows[0] for number in range(2)]
        trainer.export_hf(tmp_path / "after")
    tokens, labels = (torch.stack([torch.tensor(getattr(row, key)) for row in rows]) for key in ("tokens", "labels"))
    hidden, positions = model.model(tokens).last_hidden_state[:, :-1], torch.arange(11).expand(2, -1)
    axes = positions.expand(3, -1, -1) if family.startswith("qwen3.5") else positions
    rotation, mask = model.model.rotary_emb(hidden, axes), torch.full((2, 1, 11, 11), -torch.inf).triu(1)
    ahead = layer(model.model.embed_tokens(tokens[:, 1:]), hidden, rotation, mask, positions, None)
    weights = torch.stack([torch.tensor(row.loss_weights[1:]) for row in rows])
    losses = F.cross_entropy(model.lm_head(ahead).mT, labels[:, 1:], reduction="none")
    assert record["mtp_1_loss"] == pytest.approx(((losses * weights).sum() / weights.sum()).item(), rel=1e-5)
    assert_identical(exported(tmp_path / "before"), exported(tmp_path / "base"))
    after = exported(tmp_path / "after")
    assert [name for name in extra if torch.equal(after[name], extra[name]) and "correction" not in name] == []
    if not family.startswith("qwen"):
        assert torch.equal(after["model.layers.2.embed_tokens.weight"], after["model.embed_tokens.weight"])
        assert torch.equal(after["model.layers.2.shared_head.head.weight"], after["lm_head.weight"])


@SLOW
def test_a_layer_beside_a_vision_tower_is_carried_or_trained(tmp_path, monkeypatch):
    model_type, settings = MODELS["qwen3.5-moe"]
    monkeypatch.setitem(MODELS, "two layers", (model_type, settings | HYBRID))
    save_with_tower(tmp_path / "base", "two layers")
    extra = release(tmp_path / "text", "qwen3.5-moe")[2]
    save_file(exported(tmp_path / "base") | extra, tmp_path / "base" / "model.safetensors", {"format": "pt"})
    line = RUN | {"hf_model": tmp_path / "base", "tokenizer_type": "NullTokenizer", "vocab_size": 130}
    for depths in (None, 1):
        run(line | {"mtp_num_layers": depths, "export_hf": tmp_path / str(depths)})
        after = exported(tmp_path / str(depths))
        assert after.keys() == exported(tmp_path / "base").keys()
        assert torch.equal(after["mtp.fc.weight"], extra["mtp.fc.weight"]) == (depths is None)
    assert json.loads((tmp_path / "1" / "config.json").read_text())["text_config"]["mtp_num_hidden_layers"] == 1


def test_by_default_they_pass_through_a_run_unchanged_and_can_train_later(deepseek, tmp_path):
    base, extra = deepseek
    first = run(RUN | {"hf_model": base, "save": tmp_path / "run", "bf16": True, "export_hf": tmp_path / "out"})
    assert "mtp_1_loss" not in first.steps[0] and not any("layers.2." in name for name, _, _ in first.copies)
    assert_identical(exported(tmp_path / "out", extra), extra)
    longer = {"train_iters": 2, "override_opt_param_scheduler": True, "mtp_num_layers": 1}
    with anyshard.Trainer(RUN | {"load": tmp_path / "run"} | longer) as trainer:
        merge = insides.plan_of(trainer).source.read("layers.2.merge.weight")
        assert torch.equal(merge, extra["model.layers.2.eh_proj.weight"]) and trainer.step()["mtp_1_loss"] > 0


def test_copies_follow_a_vocabulary_that_grows(deepseek, tmp_path):
    run(RUN | {"hf_model": deepseek[0], "add_tokens": [f"<{n}>" for n in range(9)], "export_hf": tmp_path / "out"})
    tensors = exported(tmp_path / "out")
    assert len(tensors["lm_head.weight"]) > len(deepseek[1]["model.layers.2.embed_tokens.weight"])
    assert torch.equal(tensors["model.layers.2.shared_head.head.weight"], tensors["lm_head.weight"])


@pytest.mark.parametrize(
    "flags",
    [
        {"objective": "dpo"},
        pytest.param({"objective": "reward"}, marks=SLOW),
        pytest.param({"objective": "dpo", "lora_rank": 2, "pp": 2}, marks=SLOW),
    ],
)
def test_preferences_neither_use_nor_change_trained_depths(trained, tmp_path, flags):
    checkpoint, plain, depth = trained
    records = [{"prompt": question, "chosen": " the end", "rejected": " a thin one"} for question in QUESTIONS]
    line = RUN | flags | {"mock_data": False, "data_path": write_records(tmp_path / "data.jsonl", records)}
    line |= {"seq_length": 32, "train_iters": 2, "weight_decay": 0.1}
    expected = run(line | {"hf_model": plain}).steps
    line |= {"load": checkpoint, "finetune": True, "save": tmp_path / "run"}
    first, second = run(line | {"exit_interval": 1}), run(line | {"export_hf": tmp_path / "out"})
    assert_same_steps(first.steps + second.steps, expected, rel=1e-6)
    assert not any("layers.2." in name for name, _, _ in second.copies)
    assert_identical(exported(tmp_path / "out", depth), depth)


@SLOW
def test_generation_and_rl_do_without_the_depths(trained, tmp_path):
    checkpoint, plain, depth = trained
    with anyshard.Generator.from_flags({"load": checkpoint, "device": "cpu"}) as generator:
        assert not any("layers.2." in held.name for held in generator.weights())
    line = RUN | {"load": checkpoint, "finetune": True}
    with anyshard.Trainer(line) as trainer, anyshard.Generator.like(trainer.live_model) as generator:
        anyshard.WeightSync(trainer.live_model, generator).run()
        synced = {name: tensor for name, _, tensor in generator.weights()}
        assert torch.equal(synced["head.weight"], exported(plain)["lm_head.weight"])
    line = RUN | {"mock_data": False, "seq_length": 32, "max_new_tokens": 5, "algorithm": "ppo"}
    line |= {"data_path": write_records(tmp_path / "data.jsonl", [{"prompt": question} for question in QUESTIONS])}
    line |= {"reward_function": f"{REWARDS}:letters"}
    got, expected = run_rl(1, line | {"load": checkpoint, "export_hf": tmp_path / "out"}, line | {"hf_model": plain})
    assert_same_steps(got.steps, expected.steps, rel=1e-6)
    assert_identical(exported(tmp_path / "out", depth), depth)


def test_depths_can_rest_for_a_while(trained, tmp_path):
    checkpoint, _, _ = trained
    line = RUN | {"load": checkpoint, "finetune": True, "save": tmp_path, "train_iters": 3, "exit_interval": 1}
    rested, still, woken = run(line | {"mtp_num_layers": 0}), run(line), run(line | {"mtp_loss_scaling_factor": 0.2})
    assert ["mtp_1_loss" in each.steps[0] for each in (rested, still, woken)] == [False, False, True]
    before = open_checkpoint(checkpoint).read("layers.2.merge.weight").numpy()
    assert [(each.saved["layers.2.merge.weight"] == before).all() for each in (still, woken)] == [True, False]


@SLOW
def test_adapters_train_in_stored_layers_and_peft_does_without_them(deepseek, tmp_path):
    base, extra = deepseek
    line = RUN | {"hf_model": base, "lora_rank": 2, "train_iters": 3, "save": tmp_path / "run"}
    run(line | {"exit_interval": 1})
    line |= {"mtp_num_layers": 1}
    run(line | {"exit_interval": 2, "tp": 2})
    run(line | {"export_hf": tmp_path / "out", "export_peft": tmp_path / "peft"})
    after, merge = exported(tmp_path / "out"), "model.layers.2.eh_proj.weight"
    assert torch.equal(after[merge], extra[merge])
    assert not torch.equal(after[name := "model.layers.2.self_attn.o_proj.weight"], extra[name])
    adapters = load_file(tmp_path / "peft" / "adapter_model.safetensors")
    assert {re.search(r"layers\.(\d)", name)[1] for name in adapters} == {"0", "1"}


def test_files_that_only_declare_them_get_new_ones(tmp_path):
    save_chat_model(tmp_path / "base", "glm4-moe", num_hidden_layers=2, num_nextn_predict_layers=1)
    assert open_checkpoint(tmp_path / "base").transformer.prediction_depths == 0
    last = run(RUN | {"hf_model": tmp_path / "base", "mtp_num_layers": 2, "export_hf": tmp_path / "out"})
    assert json.loads((tmp_path / "out" / "config.json").read_text())["num_nextn_predict_layers"] == 2
    with anyshard.Trainer(RUN | {"hf_model": tmp_path / "out", "mtp_num_layers": 2}) as trainer:
        source = insides.plan_of(trainer).source
        assert_identical(*({n: read(n) for n in source.weight_names} for read in (source.read, last.tensors().get)))
    with pytest.raises(InputError, match="has 2 prediction layers; give 2"):
        anyshard.Trainer(RUN | {"hf_model": tmp_path / "out", "mtp_num_layers": 1})
    with pytest.raises(InputError, match="LoRA would freeze new prediction depths"):
        anyshard.Trainer(RUN | {"hf_model": tmp_path / "base", "mtp_num_layers": 1, "lora_rank": 2})


def test_a_family_without_them_says_that_it_leaves_them_out(tmp_path, caplog):
    save_chat_model(tmp_path / "base", num_hidden_layers=1)
    line = RUN | {"hf_model": tmp_path / "base", "mtp_num_layers": 1, "export_hf": tmp_path / "unused"}
    with anyshard.Trainer(line) as trainer:
        assert any("llama has no prediction layers" in warning for warning in insides.plan_of(trainer).warnings)
        saved = trainer.save(tmp_path / "run")
    with caplog.at_level(logging.WARNING):
        assert main(["checkpoint", "convert", str(saved), str(tmp_path / "out"), "--to", "hf"]) == 0
    assert "leaves the prediction depths out" in caplog.text
    assert_identical(exported(tmp_path / "out"), exported(tmp_path / "base"))


def test_an_incomplete_layer_is_carried_but_not_trained(tmp_path):
    release(tmp_path)
    tensors = exported(tmp_path)
    del tensors["model.layers.2.hnorm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert "carried/model.layers.2.enorm.weight" in open_checkpoint(tmp_path).pieces
    with pytest.raises(InputError, match=r"cannot be trained: .* lacks the tensor model.layers.2.hnorm.weight"):
        anyshard.Trainer(RUN | {"hf_model": tmp_path, "mtp_num_layers": 1})
