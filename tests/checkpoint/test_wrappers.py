"""A model with a vision tower: its text model trains, and all else reaches the export as it was."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import anyshard
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.huggingface.read import huggingface_assets
from anyshard.checkpoint.native.manifest import read_manifest
from anyshard.doctor.disks import checkpoint_bytes
from anyshard.errors import InputError
from tests.checkpoint.test_huggingface import TOKENS, assert_identical, edit_config, edit_tensors, load_strictly
from tests.checkpoint.test_lora import cli, load_peft
from tests.support.alignment import write_records
from tests.support.models import MODELS
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer

FLAGS = {"mock_data": True, "seq_length": 9, "global_batch_size": 2, "train_iters": 3, "lr": 0.02}
FLAGS |= {"eval_iters": 0, "threads": 1, "quiet": True}
PROCESSOR = {"preprocessor_config.json": b'{"size": 8}', "processor_config.json": b'{"image_seq_length": 4}'}
ODD = {
    "scalar": torch.tensor(0.25),
    "ids": torch.arange(5),
    "empty": torch.ones(0, 3),
    "norm.gamma": torch.ones(2).half(),
}


def save_gemma3(folder, old_names=True, odd=False):
    """odd: add tensors of the kinds that no weight is, and that this tower does not use."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=MODELS["gemma3"][1] | {"vocab_size": VOCAB_SIZE},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=200,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.2)
    model.save_pretrained(folder, save_original_format=old_names)
    if odd:
        edit_tensors(folder, lambda tensors: tensors | {f"vision_tower.{name}": ODD[name] for name in ODD})
    write_tokenizer(folder)
    for name, content in PROCESSOR.items():
        (folder / name).write_bytes(content)
    return model


def tensors_in(folder, text):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if ("language_model" in name) == text}


def assert_carried(folder, original):
    assert_identical(tensors_in(folder, text=False), tensors_in(original, text=False))
    assert tensors_in(folder, text=True).keys() == tensors_in(original, text=True).keys()
    assert {name: (folder / name).read_bytes() for name in PROCESSOR} == PROCESSOR
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (folder, original))
    for key in ("model_type", "architectures", "vision_config", "image_token_index"):
        assert ours[key] == theirs[key]


@pytest.mark.parametrize(("old_names", "prefix"), [(True, "language_model.model."), (False, "model.language_model.")])
def test_import_then_export_changes_no_bit(tmp_path, old_names, prefix):
    model = save_gemma3(tmp_path / "in", old_names)
    assert prefix + "norm.weight" in tensors_in(tmp_path / "in", text=True)
    assert huggingface_assets(str(tmp_path / "in"))[0] == open_checkpoint(tmp_path / "in").architecture
    assert cli("checkpoint", "convert", tmp_path / "in", tmp_path / "own", "--to", "anyshard") == 0
    assert cli("checkpoint", "convert", tmp_path / "own", tmp_path / "out", "--to", "hf") == 0
    assert_carried(tmp_path / "out", tmp_path / "in")
    exported = load_strictly(tmp_path / "out")
    assert_identical(exported.state_dict(), model.state_dict())
    tokens = torch.cat([torch.full((1, 4), 200), TOKENS[:1]], dim=1)
    inputs = {"input_ids": tokens, "pixel_values": torch.ones(1, 3, 8, 8)}
    assert torch.equal(exported(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("old_names", [True, False])
def test_the_stream_has_the_names_of_the_wrappers_files(tmp_path, old_names):
    save_gemma3(tmp_path, old_names)
    with (
        anyshard.Trainer(FLAGS | {"hf_model": tmp_path}) as trainer,
        anyshard.Generator.like(trainer.live_model) as synced,
        anyshard.Generator.from_flags({"hf_model": tmp_path, "threads": 1}) as loaded,
    ):
        anyshard.WeightSync(trainer.live_model, synced).run()
        for model in (trainer.live_model, synced, loaded):
            anyshard.stream_weights(model, (streamed := {}).update)
            assert_identical(streamed, tensors_in(tmp_path, text=True))


def test_the_disk_estimate_counts_the_tower(tmp_path):
    save_gemma3(tmp_path / "in")
    with anyshard.Trainer(FLAGS | {"hf_model": tmp_path / "in"}) as trainer:
        saved, estimate = open_checkpoint(trainer.save(tmp_path / "run")), checkpoint_bytes(trainer._run.plan)
    assert estimate == sum(saved.read(name).nbytes for name in saved.pieces)


def train_and_move(flags, folder):
    """Return how many carried tensors this rank held."""
    with anyshard.Trainer(flags | {"tp": 2, "exit_interval": 1}) as trainer:
        trainer.train()
    # This run deletes the checkpoint that it began from.
    with anyshard.Trainer(flags | {"zero_stage": 3, "async_save": True, "export_hf": folder}) as trainer:
        trainer.relayout(pp=2, zero_stage=0)
        trainer.train()
        return len(trainer._storage._carried)


@pytest.mark.slow
def test_the_tower_outlives_its_files_through_resumes_and_layouts(tmp_path):
    save_gemma3(tmp_path / "in", odd=True)
    flags = FLAGS | {"hf_model": tmp_path / "in", "save": tmp_path / "run", "save_interval": 1, "keep_last": 1}
    shares = anyshard.spawn(train_and_move, 2, flags | {"bf16": True}, tmp_path / "out")
    assert sum(shares) == len(tensors_in(tmp_path / "in", text=False)) and max(shares) - min(shares) <= 1
    assert_carried(tmp_path / "out", tmp_path / "in")
    (tmp_path / "in").rename(tmp_path / "moved")
    assert read_manifest(tmp_path / "run" / "iter_0000003")["version"] == 4
    assert cli("checkpoint", "verify", tmp_path / "run") == 0
    assert cli("checkpoint", "convert", tmp_path / "run", tmp_path / "own", "--to", "anyshard", "--weights-only") == 0
    assert cli("checkpoint", "convert", tmp_path / "own", tmp_path / "again", "--to", "hf") == 0
    assert_carried(tmp_path / "again", tmp_path / "moved")
    assert cli("checkpoint", "diff", tmp_path / "out", tmp_path / "again") == 0
    edit_tensors(tmp_path / "again", lambda tensors: tensors | {"vision_tower.scalar": torch.tensor(1.0)})
    assert cli("checkpoint", "diff", tmp_path / "out", tmp_path / "again") == 1


def test_adapters_leave_the_tower_in_their_base_and_out_of_their_targets(tmp_path):
    base = save_gemma3(tmp_path / "in")
    before = base(TOKENS).logits
    flags = FLAGS | {"hf_model": tmp_path / "in", "lora_rank": 2, "save": tmp_path / "run"}
    for more in ({"exit_interval": 1}, {"export_hf": tmp_path / "out", "export_peft": tmp_path / "peft"}):
        with anyshard.Trainer(flags | more) as trainer:
            trainer.train()
    assert not list((tmp_path / "run").glob("*/carried-*"))
    assert cli("checkpoint", "convert", tmp_path / "run", tmp_path / "again", "--to", "hf") == 0
    for name in ("out", "again"):
        assert_carried(tmp_path / name, tmp_path / "in")
    merged, adapted = load_strictly(tmp_path / "out")(TOKENS).logits, load_peft(base, tmp_path / "peft")
    assert (merged - before).abs().max() > 0.1
    torch.testing.assert_close(adapted(TOKENS).logits, merged, atol=1e-4, rtol=1e-4)
    assert not [name for name, _ in adapted.named_parameters() if "vision" in name and "lora" in name]


@pytest.mark.slow
def test_a_reward_model_keeps_its_wrapper_and_without_a_tower_is_a_text_model(tmp_path):
    save_gemma3(tmp_path / "in")
    data = write_records(tmp_path / "pairs.jsonl", [{"prompt": "the", "chosen": " a", "rejected": " no"}] * 4)
    flags = FLAGS | {"mock_data": False, "data_path": data, "objective": "reward", "train_iters": 1}
    shutil.copytree(tmp_path / "in", tmp_path / "untrained", ignore=shutil.ignore_patterns("*.safetensors"))
    for name, kind in (("in", "Gemma3ForSequenceClassification"), ("untrained", "Gemma3TextForSequenceClassification")):
        with anyshard.Trainer(flags | {"hf_model": tmp_path / name, "export_hf": tmp_path / kind}) as trainer:
            trainer.train()
        model = load_strictly(tmp_path / kind)
        assert type(model).__name__ == kind and model(TOKENS).logits.shape == (2, 1)
        assert open_checkpoint(tmp_path / kind).architecture.score_head == "linear"


@pytest.mark.slow
def test_new_tokens_leave_the_processor_its_own(tmp_path):
    save_gemma3(tmp_path / "in")
    path, named = tmp_path / "in" / "tokenizer_config.json", {"boi_token": "<|im_start|>", "eoi_token": "<|im_end|>"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"extra_special_tokens": named}))
    flags = FLAGS | {"hf_model": tmp_path / "in", "add_tokens": ["<new>"], "train_iters": 1}
    with anyshard.Trainer(flags | {"export_hf": tmp_path / "out"}) as trainer:
        trainer.train()
    assert_carried(tmp_path / "out", tmp_path / "in")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (tokenizer.boi_token_id, tokenizer.eoi_token_id, tokenizer.encode("<new>")) == (1, 2, [VOCAB_SIZE])
    assert load_strictly(tmp_path / "out")(TOKENS).logits.shape[-1] > VOCAB_SIZE


@pytest.mark.slow
@pytest.mark.parametrize(("old_names", "text_type"), [(True, "kimi_k2"), (False, "deepseek_v3")])
def test_kimi_k25_wraps_a_mixture(tmp_path, old_names, text_type):
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = next(settings for kind, settings in MODELS.values() if kind == "deepseek_v3") | {"vocab_size": VOCAB_SIZE}
    config = transformers.Kimi_K25Config(
        text_config=copy.deepcopy(text), vision_config=vision, projection_hidden_size=16, tie_word_embeddings=False
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "in", save_original_format=old_names)
    edit_config(tmp_path / "in", text_config=config.text_config.to_dict() | {"model_type": text_type})
    assert cli("checkpoint", "convert", tmp_path / "in", tmp_path / "out", "--to", "hf") == 0
    exported = load_strictly(tmp_path / "out")
    assert_identical(exported.state_dict(), model.state_dict())
    assert torch.equal(exported(TOKENS).logits, load_strictly(tmp_path / "in")(TOKENS).logits)


def test_a_wrapper_that_cannot_be_trained_is_refused_by_name(tmp_path):
    text = save_gemma3(tmp_path).config.text_config.to_dict()
    for wrong, message in (
        (text | {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (3, "text_config is 3"),
    ):
        edit_config(tmp_path, text_config=wrong)
        with pytest.raises(InputError, match=message):
            open_checkpoint(tmp_path)
    edit_config(tmp_path, text_config=text)
    edit_tensors(tmp_path, lambda tensors: tensors | {"language_model.model.stray": torch.ones(1)})
    with pytest.raises(InputError, match="stray, which is no part"):
        open_checkpoint(tmp_path)
    edit_tensors(tmp_path, lambda tensors: {name: tensors[name] for name in tensors if "language" not in name})
    with pytest.raises(InputError, match="no tensors of a language_model"):
        open_checkpoint(tmp_path)
