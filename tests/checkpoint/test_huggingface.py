import dataclasses
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from anyshard.checkpoint.destination import check_destination, new_folder
from anyshard.checkpoint.huggingface.families import FAMILIES
from anyshard.checkpoint.huggingface.read import huggingface_assets, is_huggingface, open_huggingface
from anyshard.checkpoint.huggingface.write import check_exportable, write_huggingface
from anyshard.checkpoint.stored import Checkpoint, by_name, piece_in_memory
from anyshard.config.architecture import Architecture, RopeScaling
from anyshard.config.hosted import Implementation
from anyshard.errors import InputError
from anyshard.layout.boxes import Box
from anyshard.model.tensors import model_tensors
from tests.support.models import CLASSIC, ENCODERS, MODELS, VOCAB_SIZE, save_tiny_model, tiny_model

TOKENS = torch.randint(VOCAB_SIZE, (2, 40), generator=torch.Generator().manual_seed(0))
GPT = Architecture(2, 24, 40, 4, 4, 6, VOCAB_SIZE, 64)
NO_BIASES = {"qkv_bias": False, "attention_output_bias": False, "mlp_bias": False}
LLAMA = dataclasses.replace(
    GPT, norm="rmsnorm", gated=True, activation="silu", positions="rope", num_kv_heads=2, **NO_BIASES
)


def load_strictly(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, name).from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def weights(checkpoint):
    return {name: checkpoint.read(name) for name in checkpoint.weight_names}


def assert_identical(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def random_checkpoint(architecture, folder, **fields):
    torch.manual_seed(0)
    specs = model_tensors(architecture).values()
    pieces = (piece_in_memory(spec.name, Box.whole(spec.shape), torch.randn(spec.shape) * 0.3) for spec in specs)
    return Checkpoint("test", folder, architecture, by_name(pieces), **fields)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        *((name, None) for name in CLASSIC | ENCODERS),
        *((name, "SequenceClassification") for name in ("llama3", "gpt2", "pythia", "bert", "megatron-bert")),
        *(("bert", head) for head in ("MaskedLM", "MultipleChoice", "NextSentencePrediction")),
    ],
)
def test_import_then_export_changes_no_bit(tmp_path, name, head):
    labels = {"num_labels": 3 if "bert" in name else 1, "pad_token_id": 0} if head == "SequenceClassification" else {}
    original = save_tiny_model(name, tmp_path / "in", head, **labels)
    source = open_huggingface(str(tmp_path / "in"))
    assert set(source.pieces) == set(model_tensors(source.architecture))
    assert huggingface_assets(str(tmp_path / "in"))[0] == source.architecture
    # Without the source's config.json, the architecture alone must give the same model.
    write_huggingface(source if labels else dataclasses.replace(source, assets={}), tmp_path / "out")
    exported = load_strictly(tmp_path / "out")
    assert type(exported) is type(original)
    assert_identical(exported.state_dict(), original.state_dict())
    tokens = TOKENS[None] if head == "MultipleChoice" else TOKENS
    assert torch.equal(exported(tokens)[0], original(tokens)[0])


def test_shards_pickles_and_bare_names_hold_the_same_model(tmp_path):
    model = save_tiny_model("gpt2", tmp_path / "single")
    model.save_pretrained(tmp_path / "sharded", max_shard_size=50_000)
    model.transformer.save_pretrained(tmp_path / "bare")
    for name, zipped in (("zip", True), ("old", False)):
        model.config.save_pretrained(tmp_path / name)
        state = model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.uint8)}
        torch.save(state, tmp_path / name / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    expected = open_huggingface(str(tmp_path / "single"))
    for name in ("sharded", "bare", "zip", "old"):
        assert is_huggingface(tmp_path / name)
        opened = open_huggingface(str(tmp_path / name))
        assert opened.architecture == expected.architecture
        assert_identical(weights(opened), weights(expected))
    box = Box((5, 7), (20, 9))
    stored = model.transformer.h[1].attn.c_attn.weight
    assert torch.equal(expected.read("layers.1.key.weight", box), stored.T[48 + 5 : 48 + 25, 7:16])


def test_sharded_export_in_another_dtype(tmp_path):
    original = save_tiny_model("qwen2", tmp_path / "in")
    written = []
    write_huggingface(open_huggingface(str(tmp_path / "in")), tmp_path / "out", torch.bfloat16, written.append, 20_000)
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 3
    assert sum(written) == 2 * original.num_parameters()
    assert_identical(load_strictly(tmp_path / "out").state_dict(), original.bfloat16().state_dict())


def test_a_head_that_differs_from_the_embedding_is_not_tied(tmp_path):
    save_tiny_model("llama3", tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert not open_huggingface(str(tmp_path)).architecture.tied


def test_both_spellings_of_rope_give_the_same_long_logits(tmp_path):
    original = save_tiny_model("llama3", tmp_path / "in", max_position_embeddings=256)
    new = open_huggingface(str(tmp_path / "in")).architecture
    assert (new.rope_base, new.rope_scaling) == (500000, RopeScaling("llama3", 8, 32))
    scaling = dict(original.config.rope_parameters)
    edit_config(tmp_path / "in", ["rope_parameters"], rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    old = open_huggingface(str(tmp_path / "in"))
    assert old.architecture == new
    write_huggingface(old, tmp_path / "out")
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (written["rope_theta"], written["rope_scaling"]) == (500000, scaling)
    tokens = torch.arange(256)[None] % VOCAB_SIZE
    assert torch.equal(load_strictly(tmp_path / "out")(tokens).logits, original(tokens).logits)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "short_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quant_method 'gptq'.*Use the release"),
        ("llama", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("llama", {"model_type": "llama4"}, "llama4 is not built in"),
        ("llama", {"num_attention_heads": 0}, "num_heads is 0"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": "2"}}, "factor"),
        ("qwen2", {"num_hidden_layers": "3"}, "config.json"),
        ("llama", {"intermediate_size": 50}, r"gate_proj.weight has shape \[52, 48\]"),
        ("llama", {"num_hidden_layers": 2}, "has a tensor model.layers.2"),
        ("llama", {"num_hidden_layers": 4}, "lacks the tensor model.layers.3"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("falcon-serial", {"alibi": True}, "alibi"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "TokenClassification"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, name, changes, message):
    save_tiny_model(name, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        open_huggingface(str(tmp_path), implementation=Implementation("native"))


def test_old_bert_norm_names_are_read(tmp_path):
    save_tiny_model("bert", tmp_path)
    expected = weights(open_huggingface(str(tmp_path)))
    edit_tensors(
        tmp_path,
        lambda tensors: {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        },
    )
    assert_identical(weights(open_huggingface(str(tmp_path))), expected)


def test_damaged_files_are_named(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size=50_000)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(InputError, match=shard.name):
        open_huggingface(str(tmp_path))
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name} is missing"):
        open_huggingface(str(tmp_path))
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(InputError, match="nor an index"):
        open_huggingface(str(tmp_path))
    with pytest.raises(InputError, match="does not exist"):
        open_huggingface(str(tmp_path / "absent"))


def test_a_config_alone_has_no_pieces_and_a_pickle_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return (type(tmp_path).mkdir, (tmp_path / "ran",))

    tiny_model("llama").config.save_pretrained(tmp_path)
    opened = open_huggingface(str(tmp_path))
    assert not opened.pieces and opened.architecture.ties_head
    torch.save({"weight": MakesFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin"):
        open_huggingface(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_cached_model_opens_without_the_network(tmp_path, monkeypatch):
    import huggingface_hub

    repository = tmp_path / "models--someone--tiny"
    save_tiny_model("llama", repository / "snapshots" / ("a" * 40))
    (repository / "snapshots" / ("a" * 40) / "tokenizer.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)

    def unreachable(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    assert open_huggingface("someone/tiny").pieces
    with pytest.raises(InputError, match=r"someone/other .*no route"):
        open_huggingface("someone/other")


def test_the_hub_is_asked_once_for_what_a_cached_model_lacks(tmp_path, monkeypatch):
    import huggingface_hub

    snapshot = tmp_path / "models--someone--tiny" / "snapshots" / ("a" * 40)
    save_tiny_model("llama", snapshot)
    (snapshot / "tokenizer.json").write_text("{}")
    (snapshot.parent.parent / "refs").mkdir()
    (snapshot.parent.parent / "refs" / "v2").write_text("a" * 40)
    asked = []

    def hub(repository, revision, **options):
        asked.append((repository, revision))
        (snapshot / "chat_template.jinja").write_text("a template")
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub)
    for _ in range(2):
        assert open_huggingface("someone/tiny@v2").assets["chat_template.jinja"] == b"a template"
    assert asked == [("someone/tiny", "v2")]


@pytest.mark.parametrize(
    ("base", "changes", "model_type"),
    [
        (GPT, {}, "gpt2"),
        (GPT, {**NO_BIASES, "tied": False, "activation": "squared_relu"}, "gpt2"),
        (GPT, {"positions": "rope", "rotary_fraction": 0.7, "rotary_interleaved": True}, "gpt_neox"),
        (GPT, {"positions": "rope", "block": "parallel", "num_kv_heads": 2, **NO_BIASES}, "falcon"),
        (GPT, {"positions": "alibi", "embedding_norm": True, "ffn_hidden_size": 96}, "bloom"),
        (GPT, {"causal": False, "token_types": 2, "head_transform": "gelu_tanh"}, "megatron-bert"),
        (LLAMA, {"norm_plus_one": True, "rope_scaling": RopeScaling("linear", 2)}, "llama"),
        (LLAMA, {"qkv_bias": True, "attention_output_bias": True, "mlp_bias": True}, "llama"),
        (LLAMA, {"hidden_size": 22}, "mistral"),
        (LLAMA, {"rotary_fraction": 0.7}, "phi3"),
        (LLAMA, {"sliding_window": 7}, "mistral"),
        (LLAMA, {"qkv_bias": True, "sliding_window": 7}, "qwen2"),
        (LLAMA, {"qk_norm": True, "family": "llama"}, "qwen3"),
    ],
)
def test_a_model_without_a_family_gets_one_that_fits(tmp_path, base, changes, model_type):
    source = random_checkpoint(dataclasses.replace(base, **changes), tmp_path)
    write_huggingface(source, tmp_path / "out")
    assert load_strictly(tmp_path / "out").config.model_type == model_type
    expected = weights(source)
    for name, tensor in weights(open_huggingface(str(tmp_path / "out"))).items():
        shift = float(source.architecture.norm_plus_one and name.endswith("norm.weight"))
        assert torch.equal(tensor, expected.pop(name, torch.zeros_like(tensor)) + shift)
    assert not expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"rotary_fraction": 0.7, "mlp_bias": True, "qkv_bias": True, "attention_output_bias": True},
            "rotary_fraction = 0.7",
        ),
        ({"positions": "none"}, "positions = none"),
        ({"score_head": "mlp"}, "score_head = mlp"),
    ],
)
def test_a_model_that_no_family_computes_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        check_exportable(dataclasses.replace(LLAMA, **changes))


def test_a_bert_with_both_gelus_is_exported_with_a_warning(tmp_path, caplog):
    architecture = dataclasses.replace(GPT, causal=False, token_types=2, head_transform="gelu")
    write_huggingface(random_checkpoint(architecture, tmp_path), tmp_path / "out")
    assert "gelu_tanh in place of gelu" in caplog.text


def test_assets_and_special_ids_are_carried(tmp_path):
    assets = {
        "tokenizer.json": json.dumps({"added_tokens": [{"id": 9, "content": "<s>"}]}).encode(),
        "tokenizer_config.json": b'{"bos_token": "<s>"}',
        "generation_config.json": b'{"eos_token_id": [3, 4]}',
        "additional_chat_templates/tools.jinja": b"{{ messages }}",
    }
    write_huggingface(random_checkpoint(GPT, tmp_path, assets=assets), tmp_path / "out")
    assert open_huggingface(str(tmp_path / "out")).assets.items() > assets.items()
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (9, [3, 4], None)


def test_a_failed_export_leaves_nothing(tmp_path):
    with pytest.raises(InputError, match="outside its folder"):
        write_huggingface(random_checkpoint(GPT, tmp_path, assets={"../stray": b""}), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_destination_is_never_overwritten(tmp_path):
    (tmp_path / "out").mkdir()
    with new_folder(tmp_path / "out") as folder:
        (folder / "file").write_text("first")
        assert not list((tmp_path / "out").iterdir())
    for path in (tmp_path / "out", tmp_path / "out" / "file", tmp_path / "out" / "file" / "below"):
        with pytest.raises(InputError, match=path.name):
            check_destination(path)
    assert (tmp_path / "out" / "file").read_text() == "first"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_a_real_model_comes_back_bit_for_bit(tmp_path, name):
    write_huggingface(open_huggingface(name), tmp_path / "out")
    original = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    exported = load_strictly(tmp_path / "out")
    assert_identical(exported.state_dict(), original.state_dict())
    assert torch.equal(exported(TOKENS).logits, original(TOKENS).logits)
    text = "Any layout, one result."
    assert (
        len({tuple(transformers.AutoTokenizer.from_pretrained(at).encode(text)) for at in (name, tmp_path / "out")})
        == 1
    )


def test_the_family_in_the_manual_works(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "families.md").read_text()
    example = {}
    exec(page.split("```python")[1].split("```")[0], example)
    monkeypatch.setitem(FAMILIES, "phi3", example["PHI3"])
    monkeypatch.setitem(MODELS, "phi3", ("phi3", MODELS["mistral"][1]))
    original = save_tiny_model("phi3", tmp_path / "in", "CausalLM")
    source = open_huggingface(str(tmp_path / "in"))
    as_mistral = dataclasses.replace(source.architecture, family=None)
    write_huggingface(dataclasses.replace(source, architecture=as_mistral), tmp_path / "out")
    exported = load_strictly(tmp_path / "out")
    assert exported.config.model_type == "mistral"
    torch.testing.assert_close(exported(TOKENS).logits, original(TOKENS).logits)
