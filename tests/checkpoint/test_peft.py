"""Folders that PEFT has saved, read, trained further and written again, against PEFT itself."""

import copy
import json
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.huggingface.peft.config import _IDLE, _VARIANTS, PeftConfig
from tests.checkpoint.test_lora import TOKENS, cli, load_hf, load_peft, logits
from tests.support.models import DECODERS, save_tiny_model, tiny_model
from tests.support.runs import assert_same_steps, run, run_all
from tests.support.tokenizers import VOCAB_SIZE as TEXT_VOCAB_SIZE
from tests.support.tokenizers import write_tokenizer

FLAGS = {"mock_data": True, "seq_length": 9, "global_batch_size": 3, "train_iters": 2, "lr": 0.02, "quiet": True}
FLAGS |= {"eval_iters": 0, "threads": 1}
ALL, BOTH, QV = "all-linear", ["embed_tokens", "lm_head"], ["q_proj", "v_proj"]
END = int(TOKENS[0, -1])
"""The id that ends a document, so that the data is just the first row of TOKENS."""
PATTERNS = {
    "rank_pattern": {"v_proj": 5, r"layers\.1\.self_attn\.q_proj": 1},
    "alpha_pattern": {"^model.layers.0.*": 11},
}
QUICK = {
    "patterns": ("llama", {"target_modules": QV, "use_rslora": True, **PATTERNS}),
    "fused": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "layers_to_transform": [0, 2], "bias": "lora_only"}),
    "untied by copies": ("llama", {"target_modules": r".*\.[12]\.mlp\..*_proj", "modules_to_save": [*BOTH, "norm"]}),
    "mixture": ("qwen2-moe", {"target_modules": ALL}),
}
SLOW = {
    **{family: (family, {"target_modules": ALL}) for family in DECODERS},
    "defaults": ("mistral", {}),
    "excluded": ("llama", {"target_modules": ALL, "exclude_modules": ["k_proj", "layers.0.mlp.up_proj"]}),
    "all biases": ("pythia", {"target_modules": ["query_key_value"], "bias": "all"}),
    "only the head": ("llama", {"target_modules": QV, "modules_to_save": ["lm_head"]}),
    "only the embedding": ("llama", {"target_modules": QV, "modules_to_save": ["embed_tokens"]}),
    "kept tied": ("llama", {"target_modules": QV, "modules_to_save": BOTH, "ensure_weight_tying": True}),
    "separate tables": ("pythia", {"target_modules": ALL, "modules_to_save": ["embed_in", "lm_head", "embed_out"]}),
    "a whole projection": ("llama", {"target_modules": QV, "modules_to_save": ["k_proj"]}),
    "adapters on tables": ("llama", {"target_modules": QV + BOTH}),
    "an adapter on the embedding": ("llama", {"target_modules": [*QV, "embed_tokens"]}),
    "tied adapters": ("llama", {"target_modules": [*QV, "embed_tokens"], "ensure_weight_tying": True}),
    "token rows": ("llama", {"target_modules": QV, "trainable_token_indices": [21, 7]}),
    "rows by table": ("mistral", {"trainable_token_indices": {"embed_tokens": [14, 7], "lm_head": [3, 7]}}),
    "resized": ("llama", {"target_modules": QV, "rows": 140}),
    "shrunk": ("mistral", {"target_modules": QV, "rows": 130}),
    "resized and saved": ("mistral", {"modules_to_save": BOTH, "rows": 140}),
    "resized rows": ("llama", {"trainable_token_indices": [7, 135], "rows": 140}),
    "experts": ("gpt-oss", {"target_modules": QV, "target_parameters": ["1.mlp.experts.down_proj", "gate_up_proj"]}),
    "routers whole": ("mixtral", {"target_modules": QV, "modules_to_save": ["gate"]}),
}


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


def save_adapters(family, folder, rows=None, head=None, base=None, **settings):
    """Write a base and its adapters, as they are after training, and return PEFT's model."""
    from peft import LoraConfig, get_peft_model

    if base is None:
        save_tiny_model(family, folder / "base")
        base = tiny_model(family, head, num_labels=1) if head else load_hf(folder / "base")
    base.name_or_path = base.config.name_or_path = str(folder / "base")
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"} | settings))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return model.eval()


def our_loss(**flags):
    """That of TOKENS' first row."""
    path = flags.get("load", flags.get("hf_model")).parent / "ids.txt"
    path.write_text(" ".join(map(str, TOKENS[0, :-1].tolist())))
    data = {"data_path": path, "tokenizer_type": "NullTokenizer", "vocab_size": END, "seq_length": 11, "quiet": True}
    return anyshard.evaluate(data | flags)["loss"]


def their_loss(model):
    return torch.nn.functional.cross_entropy(logits(model)[0, :-1], TOKENS[0, 1:]).item()


def assert_in_and_out(folder, expected, rows=None, **flags):
    """Evaluating, merging and writing the adapters again all give PEFT's model."""
    close, words = {"atol": 3e-4, "rtol": 3e-4}, [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    assert (logits(expected)[..., :130] - logits(load_hf(folder / "base"))[..., :130]).abs().max() > 0.05
    assert our_loss(hf_model=folder / "adapter", **flags) == pytest.approx(their_loss(expected), rel=2e-5)
    for kind in ("hf", "peft"):
        assert cli("checkpoint", "convert", folder / "adapter", folder / kind, "--to", kind, *words) == 0
    torch.testing.assert_close(logits(load_hf(folder / "hf")), logits(expected), **close)
    base = load_hf(folder / "base")
    base.resize_token_embeddings(rows, mean_resizing=False)
    torch.testing.assert_close(logits(load_peft(base, folder / "peft")), logits(expected), **close)
    assert our_loss(load=folder / "peft", **flags) == pytest.approx(their_loss(expected), rel=2e-5)


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)])
def test_a_folder_in_and_out_gives_pefts_logits(tmp_path, case):
    family, settings = (QUICK | SLOW)[case]
    assert_in_and_out(tmp_path, save_adapters(family, tmp_path, **settings), settings.get("rows"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["fused", "phi3", "falcon-40b", "patterns", "untied by copies", "kept tied", "experts"]
)
def test_training_goes_on_as_in_peft(tmp_path, case):
    family, settings = (QUICK | SLOW)[case]
    assert_trains_as_peft(tmp_path, save_adapters(family, tmp_path, **settings), {"tp": 2, "sequence_parallel": True})


def assert_trains_as_peft(folder, model, flags):
    (folder / "ids.txt").write_text(" ".join(map(str, TOKENS[0, :-1].tolist())))
    flags = flags | {"data_path": folder / "ids.txt", "tokenizer_type": "NullTokenizer", "vocab_size": END}
    flags |= {"mock_data": False, "seq_length": 11, "global_batch_size": 1, "train_iters": 1, "split": "1,0,0"}
    flags |= {"optimizer": "sgd", "lr": 0.05, "lr_decay_style": "constant", "weight_decay": 0, "clip_grad": 0}
    ours = run(FLAGS | flags | {"hf_model": folder / "adapter", "export_peft": folder / "out"})
    loss = torch.nn.functional.cross_entropy(model(TOKENS[:1, :-1]).logits[0], TOKENS[0, 1:])
    loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
    assert ours.steps[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert ours.steps[0]["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm([p.grad for p in trained]).item(), rel=1e-4
    )
    torch.optim.SGD(trained, lr=0.05).step()
    again = load_peft(load_hf(folder / "base"), folder / "out")
    torch.testing.assert_close(logits(again), logits(model), atol=5e-4, rtol=5e-4)


def test_a_fused_adapter_trains_as_in_peft_and_the_run_stores_no_base(tmp_path):
    assert_trains_as_peft(tmp_path, save_adapters("phi3", tmp_path, target_modules=ALL), {"save": tmp_path / "run"})
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["r"] == 3
    shutil.rmtree(tmp_path / "adapter")
    stored = open_checkpoint(tmp_path / "run")
    assert stored.base.path == tmp_path / "base"
    assert all(".lora_" in name for name in stored.weight_names if name not in stored.base.tensors)
    assert cli("checkpoint", "verify", tmp_path / "run") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "saved"), [("llama", ["head"]), ("mistral", ["embed_tokens", "lm_head"]), ("qwen3-next", ["head"])]
)
def test_all_linear_and_trained_tables_reach_peft(tmp_path, family, saved):
    base = save_tiny_model(family, tmp_path / "base")
    head, folders = base.lm_head.weight.clone(), {name: tmp_path / name for name in ("export_hf", "export_peft")}
    flags = FLAGS | {
        "hf_model": tmp_path / "base",
        "lora_rank": 2,
        "lora_targets": [ALL],
        "lora_modules_to_save": saved,
    }
    ours, sharded = run_all(2, [flags | folders | {"pp": 2}, flags | {"fsdp": True}])
    for each in (ours, sharded):
        assert_same_steps(each.steps, run(flags).steps)
    merged, adapted = load_hf(folders["export_hf"]), load_peft(copy.deepcopy(base), folders["export_peft"])
    assert not torch.equal(merged.lm_head.weight, head)
    torch.testing.assert_close(logits(adapted), logits(merged), atol=3e-4, rtol=3e-4)
    linears = {name for name, part in base.named_modules() if isinstance(part, torch.nn.Linear) and ".layers." in name}
    assert {name for name in linears if "shared_expert_gate" not in name} <= set(adapted.targeted_module_names)


@pytest.mark.slow
def test_a_reward_models_adapters(tmp_path):
    from transformers import AutoModelForSequenceClassification as Scorer

    expected = save_adapters("mistral", tmp_path, head="SequenceClassification", task_type="SEQ_CLS")
    expected.get_base_model().model.load_state_dict(load_hf(tmp_path / "base").model.state_dict(), strict=False)
    assert cli("checkpoint", "convert", tmp_path / "adapter", tmp_path / "hf", "--to", "hf") == 0
    torch.testing.assert_close(Scorer.from_pretrained(tmp_path / "hf")(TOKENS[:1]).logits, expected(TOKENS[:1]).logits)


@pytest.mark.slow
def test_adapters_on_single_experts_as_transformers_4_had_them(tmp_path):
    save_tiny_model("mixtral", tmp_path / "base")
    weights, tensors = load_file(tmp_path / "base/model.safetensors"), {}
    for name, weight in weights.items():
        if "block_sparse_moe" in name and "experts.1.w3" not in name:
            module, rank = name.removesuffix(".weight"), 2 if ".w1" in name else 3
            down, up = 0.1 * torch.randn(rank, weight.shape[1]), 0.1 * torch.randn(len(weight), rank)
            tensors |= {
                f"base_model.model.{module}.lora_A.weight": down,
                f"base_model.model.{module}.lora_B.weight": up,
            }
            weight += 5 / rank * up @ down
    shutil.copytree(tmp_path / "base", tmp_path / "expected")
    save_file(weights, tmp_path / "expected/model.safetensors", {"format": "pt"})
    (tmp_path / "adapter").mkdir()
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "target_modules": ["w1", "w2", "w3", "gate"]}
    config |= {"rank_pattern": {"w1": 2}, "base_model_name_or_path": str(tmp_path / "base")}
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(config))
    assert_in_and_out(tmp_path, load_hf(tmp_path / "expected"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    return folder, their_loss(save_adapters("llama", folder, target_modules=QV))


def edited(saved, tmp_path, **changes):
    folder = shutil.copytree(saved[0] / "adapter", tmp_path / "adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | changes))
    return folder


def test_every_key_that_peft_writes_is_accounted_for(saved):
    written = json.loads((saved[0] / "adapter/adapter_config.json").read_text())
    checked = {"peft_type", "task_type", "init_lora_weights"}
    assert set(written) <= {*checked, *_IDLE, *_VARIANTS, *PeftConfig.__dataclass_fields__}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora .* DoRA"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"task_type": "SEQ_2_SEQ_LM"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "base that PEFT has changed"),
        ({"use_something_new": True}, "use_something_new .* not known"),
        ({"r": 4}, "has rank 3, but .* says 4"),
        ({"r": "3"}, "r cannot be '3'"),
        ({"target_modules": "(q"}, "target_modules cannot be"),
        ({"target_modules": ["q_proj"]}, "v_proj, which the targets .* leave out"),
        ({"layers_to_transform": 0}, "layers.1.* leave out"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(saved, tmp_path, changes, message):
    with pytest.raises(anyshard.InputError, match=message):
        open_checkpoint(edited(saved, tmp_path, **changes))


def test_an_unknown_key_that_is_off_is_mentioned(saved, tmp_path, caplog):
    open_checkpoint(edited(saved, tmp_path, use_something_new=False))
    assert "use_something_new" in caplog.text


def test_a_base_that_has_moved_can_be_named_or_linked(saved, tmp_path):
    folder, base = edited(saved, tmp_path, base_model_name_or_path="/content/drive/llama"), saved[0] / "base"
    with pytest.raises(anyshard.InputError, match="Give it as --hf-model beside --load"):
        open_checkpoint(folder)
    assert our_loss(load=folder, hf_model=base) == pytest.approx(saved[1], rel=1e-5)
    save_tiny_model("llama", tmp_path / "other", num_key_value_heads=3)
    with pytest.raises(anyshard.InputError, match="check that the base is the right one"):
        our_loss(load=folder, hf_model=tmp_path / "other")
    (folder / "base").symlink_to(base)
    assert open_checkpoint(folder).base.path == base


class _Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_file_is_read_without_running_code(saved, tmp_path):
    folder = edited(saved, tmp_path)
    tensors = load_file(folder / "adapter_model.safetensors")
    torch.save(tensors, folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    assert our_loss(load=folder) == pytest.approx(saved[1], rel=1e-5)
    (folder / "adapter_model.bin").unlink()
    torch.save({"extra": _Runs(tmp_path / "ran")}, folder / "adapter_model.bin")
    with pytest.raises(anyshard.InputError, match="holds more than named tensors"):
        open_checkpoint(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "bits"), [("llama", 16), ("llama", 4), ("deepseek-v3", 4)])
def test_generation_follows_the_merged_model(tmp_path, capsys, family, bits):
    base = save_tiny_model(family, tmp_path / "base", vocab_size=TEXT_VOCAB_SIZE)
    save_adapters(family, tmp_path, base=base, target_modules=ALL)
    write_tokenizer(tmp_path / "adapter")
    flags = {"hf_model": tmp_path / "adapter", "lora_base_bits": bits, "save": tmp_path / "run"}
    run(FLAGS | flags | {"lr": 0, "export_hf": tmp_path / "merged"})
    sources = [("--load", "merged"), ("--load", "run"), *([("--hf-model", "adapter")] if bits == 16 else [])]
    for flag, name in sources:
        words = "--prompt", "the cat", "--max-new-tokens", 40, "--temperature", 0, "--json"
        assert cli("generate", flag, tmp_path / name, *words) == 0
    expected, *others = (json.loads(line)["tokens"] for line in capsys.readouterr().out.splitlines()[-len(sources) :])
    assert expected
    assert all(tokens == expected for tokens in others)
