"""A run does what its flags ask, says where it differs from its checkpoint, and refuses at once what cannot fit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anyshard
from anyshard.checkpoint.native.manifest import read_manifest, write_manifest
from anyshard.cli.main import main
from anyshard.config.architecture import Architecture
from anyshard.config.environment import usable_memory
from anyshard.model.transformer import Transformer
from anyshard.run.length import BatchSizes
from tests.support.alignment import PLAIN_SGD, write_records
from tests.support.models import save_tiny_model, tiny_model
from tests.support.runs import AWKWARD, as_argv, assert_same_steps, run, run_all
from tests.support.tokenizers import CHAT_TEMPLATE, VOCAB_SIZE, write_tokenizer

SMALL = AWKWARD | {"num_layers": 2, "train_iters": 4}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chat_flags(template=CHAT_TEMPLATE, **changes):
    """A base model, whose generation config knows only the end of a text."""
    save_tiny_model("llama", "model", vocab_size=VOCAB_SIZE, eos_token_id=0, num_hidden_layers=2, **changes)
    write_tokenizer("model", chat_template=template)
    chats = [[{"role": "user", "content": f"Deck {n}?"}, {"role": "assistant", "content": "aye"}] for n in range(8)]
    data = write_records(Path("chats.jsonl").absolute(), [{"messages": chat} for chat in chats])
    flags = {"hf_model": Path("model").absolute(), "data_path": data, "seq_length": 48, "global_batch_size": 2}
    return flags | {"lr": 1e-2, "train_iters": 2, "quiet": True, "threads": 1, "device": "cpu"}


def answer(capfd, *flags):
    assert main(["generate", *flags, "--chat", "--prompt", "Deck 3?", "--max-new-tokens", "9", "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def test_the_token_that_ends_a_trained_turn_stops_the_checkpoint_and_the_export(capfd):
    run(chat_flags() | {"train_iters": 30, "save": "run", "export_hf": "out"})
    for folder in ("out", "run/iter_0000030/assets"):
        assert json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"] == [0, 2]
    assert answer(capfd, "--hf-model", "out")["text"] == "aye"


NEW_TOKEN = {"add_tokens": ["<end>"], "chat_template": "new.jinja", "lora_rank": 4}


def lora_flags(tied):
    Path("new.jinja").write_text(CHAT_TEMPLATE.replace("<|im_end|>", "<end>"))
    return chat_flags(None, tie_word_embeddings=tied) | NEW_TOKEN | {"chat_template": Path("new.jinja").absolute()}


@pytest.mark.parametrize("tied", [True, False])
def test_under_lora_a_new_token_is_learned_and_both_exports_hold_it(capfd, tied):
    import peft
    import transformers

    run(lora_flags(tied) | {"train_iters": 40, "lr": 3e-2, "save": "run", "export_hf": "out", "export_peft": "peft"})
    for source in (["--hf-model", "out"], ["--load", "run"]):
        reply = answer(capfd, *source)
        assert (reply["text"], reply["tokens"][-1]) == ("aye", VOCAB_SIZE)
    base, merged = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("model", "out"))
    assert torch.equal(merged.model.embed_tokens.weight[:VOCAB_SIZE], base.model.embed_tokens.weight)
    base.resize_token_embeddings(VOCAB_SIZE + 1)
    ids = torch.tensor([[5, VOCAB_SIZE, 7, 9]])
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, "peft")(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("tied", [True, False])
def test_the_rows_of_new_tokens_get_the_gradient_of_full_training_under_any_layout(tied):
    flags = lora_flags(tied) | PLAIN_SGD
    lora, full = (run(flags | {"train_iters": 1, "lora_rank": rank}) for rank in (4, None))
    found, expected = ({name: torch.from_numpy(values) for name, _, values in each.gradients} for each in (lora, full))
    for table in ("embedding",) if tied else ("embedding", "head"):
        assert expected[f"{table}.weight"][VOCAB_SIZE].norm() > 1e-3
        torch.testing.assert_close(found[f"{table}.lora_rows"], expected[f"{table}.weight"][VOCAB_SIZE:])
    layouts = [{"tp": 2, "sequence_parallel": True}, {"pp": 2}, {"use_distributed_optimizer": True}]
    for parallel in run_all(2, [flags | layout for layout in layouts]):
        assert_same_steps(parallel.steps, run(flags).steps)
        parallel.tensors()


def test_a_new_end_token_is_in_all_three_files_of_the_export():
    run(chat_flags() | {"eos_token": "<|im_end|>", "train_iters": 1, "export_hf": "out"})
    files = [json.loads(Path(f"out/{name}config.json").read_text()) for name in ("", "generation_", "tokenizer_")]
    assert (files[0]["eos_token_id"], files[1]["eos_token_id"][0], files[2]["eos_token"]) == (2, 2, "<|im_end|>")


@pytest.mark.parametrize(
    "held_out", [{"split": "3,1"}, {"valid_data_path": "some.jsonl"}, {"split": "1,1", "eval_iters": 1}]
)
def test_eval_measures_what_train_holds_out(capfd, held_out):
    flags = chat_flags() | held_out | {"no_packing": True}
    Path("some.jsonl").write_text(Path("chats.jsonl").read_text().splitlines()[0])
    expected = run(flags).validations[0]["valid_loss"]
    assert main(["eval", *as_argv(flags), "--json"]) == 0
    output = capfd.readouterr()
    assert json.loads(output.out)["loss"] == pytest.approx(expected, rel=1e-6)
    assert "--lr --train-iters: no effect on `anyshard eval`" in output.err
    assert main(["eval", *as_argv(flags), "--dry-run"]) == 0 and "validation: " in capfd.readouterr().out


def test_a_resume_lists_every_setting_that_differs(capfd):
    flags = SMALL | {"split": "9,1", "eval_iters": 0}
    run(flags | {"save": "run", "exit_interval": 1})
    run(flags | {"load": "run", "exit_interval": 2, "micro_batch_size": 2})
    assert capfd.readouterr().err == ""
    changes = {"bf16": True, "adam_beta2": 0.9, "clip_grad": 0, "hidden_dropout": 0.2, "objective": "prefix-lm"}
    changes |= {"eod_mask_loss": True, "lora_rank": 2, "split": None}
    run(flags | changes | {"load": "run", "exit_interval": 2})
    errors = capfd.readouterr().err
    assert [name for name in changes if f"--{name.replace('_', '-')} was" not in errors] == []
    assert "--clip-grad was 1.0 and is 0.0" in errors and "held out may now be trained on" in errors


def test_another_tokenizer_of_the_same_size_is_named(capfd):
    flags = chat_flags() | {"save": "run", "exit_interval": 1}
    run(flags)
    content = json.loads((write_tokenizer("other") / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["y"], ids["z"] = ids["z"], ids["y"]
    Path("other/tokenizer.json").write_text(json.dumps(content))
    with anyshard.Trainer(flags | {"tokenizer_model": "other", "load": "run"}):
        assert "gives its ids other meanings" in capfd.readouterr().err


def test_a_run_of_the_first_readers_goes_on_whatever_todays_readers_see(capfd):
    flags = chat_flags() | {"data_path": "data", "save": "run", "train_iters": 3, "exit_interval": 1}
    Path("data").mkdir()
    write_records(Path("data/a.jsonl"), [{"prompt": "Q", "completion": "A"}])
    run(flags)
    manifest = read_manifest(folder := Path("run/iter_0000001"))
    del manifest["progress"]["run"]["readers"], manifest["checksum"], manifest["format"]
    write_manifest(folder, manifest)
    # The first readers passed over all of this.
    write_records(Path("data/a.jsonl"), [{"system": "S", "prompt": "Q", "completion": "A", "passage": "P"}])
    write_records(Path("data/metadata-v2.jsonl"), [{"author": "someone"}])
    Path("data/gone.jsonl").symlink_to("nowhere")
    assert [step["iteration"] for _ in range(2) for step in run(flags).steps] == [2, 3]
    errors = capfd.readouterr().err
    assert all(word in errors for word in ("'passage'", "metadata-v2", "gone.jsonl", "changed since the checkpoint"))
    shutil.rmtree("run")
    assert main(["train", *as_argv(flags)]) == 2


def test_a_missing_data_file_is_found_before_the_model_is_fetched(monkeypatch, capfd):
    monkeypatch.setattr("anyshard.checkpoint.huggingface.files._from_hub", lambda *_: pytest.fail("it was fetched"))
    for command in ("train", "train --dry-run", "eval", "data show", "doctor"):
        assert main(f"{command} --hf-model some/model --data-path absent.jsonl".split()) == 2
        assert "absent.jsonl does not exist" in capfd.readouterr().err


def test_dpo_logs_its_own_loss(capfd):
    data = write_records(Path("pairs.jsonl"), [{"prompt": "Q", "chosen": "A", "rejected": "B"}] * 4)
    run(chat_flags() | {"data_path": data, "split": "1,1", "quiet": False})
    errors = capfd.readouterr().err
    assert "dpo loss value" in errors and "lm loss" not in errors


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"num_layers": 126, "hidden_size": 16380, "ffn_hidden_size": 53248}, "billion parameters would fit"),
        ({"vocab_size": 2 * 10**9}, "billion parameters would fit"),
        (
            {"seq_length": 1 << 22, "global_batch_size": 1, "hidden_size": 3072},
            "it would fit with --micro-batch-size 1",
        ),
        ({"global_batch_size": 6 * 10**7, "seq_length": 999}, "lower one of them"),
        *(({name: 2 * 10**9}, " or less") for name in ("seq_length", "global_batch_size", "vocab_extra_ids")),
        ({"epochs": 1e308, "train_iters": None}, " or less"),
    ],
)
def test_what_cannot_fit_gets_one_message(capfd, monkeypatch, flags, words):
    for module in ("execution", "limits"):
        monkeypatch.setattr(f"anyshard.run.{module}.usable_memory", lambda: 16 << 30)
    assert main(["train", *as_argv(SMALL | flags)]) == 2
    [message] = capfd.readouterr().err.splitlines()
    assert words in message


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")],
)
def test_the_limit_of_a_control_group_above_the_process_counts(tmp_path, membership, file):
    for name, text in (("proc/self/cgroup", f"3:cpu:/b\n{membership}\n"), (f"sys/fs/cgroup/{file}", "1048576\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == 1 << 20


def test_layers_without_the_window_count_in_full():
    def flops(layers, **window):
        return Transformer(Architecture(layers, 8, 8, 2, 2, 4, 9, 999, lm_head=False, **window), 999).flops_per_token

    assert flops(3, sliding_window=5, full_attention_layers=(0, 2)) == pytest.approx(
        flops(2) + flops(1, sliding_window=5)
    )


def test_yarn_is_that_of_transformers():
    import transformers

    flags = chat_flags() | {
        "rope_type": "yarn",
        "rotary_scaling_factor": 4,
        "yarn_original_max_position_embeddings": 16,
    }
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}
    sizes = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 2}
    tiny_model("llama", rope_parameters=rope, **sizes).save_pretrained(write_tokenizer("yarn"))
    expected = run(chat_flags() | {"hf_model": "yarn"}).steps
    assert_same_steps(run(flags | {"export_hf": "out"}).steps, expected, rel=1e-6)
    assert transformers.AutoConfig.from_pretrained("out").rope_parameters["rope_type"] == "yarn"
    assert run(chat_flags()).steps[0]["loss"] != pytest.approx(expected[0]["loss"], rel=1e-4)


def test_raising_the_context_of_dynamic_scaling_gets_a_warning(capfd):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 2.0}
    with anyshard.Trainer(chat_flags(rope_parameters=rope) | {"max_position_embeddings": 128}):
        assert "turns it off" in capfd.readouterr().err


def test_the_batch_size_follows_megatrons_step_schedule_across_a_resume():
    flags = SMALL | {"global_batch_size": None, "save": "run", "train_iters": None, "train_samples": 20}
    steps = run(flags | {"step_batch_size_schedule": "0:2 0.1K:4", "exit_interval": 2}).steps + run(flags).steps
    assert [step["consumed_samples"] for step in steps] == [2, 4, 6, 10, 14, 18]


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 4), st.integers(1, 60), st.integers(0, 40))
def test_a_ramp_is_counted_as_step_by_step(start, increment, rises, samples, steps):
    sizes, consumed = BatchSizes(start + increment * rises, (start, increment, samples)), 0
    for _ in range(steps):
        assert sizes.at(consumed) == start + increment * min(rises, consumed * rises // samples)
        consumed += sizes.at(consumed)
    assert sizes.samples_after(0, steps) == consumed and sizes.steps_until(0, consumed, finish=True) == steps


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [
            each.untyped_storage().nbytes() // each.itemsize for each in tree_leaves(result) if torch.is_tensor(each)
        ]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("flags", [{"position_embedding_type": "alibi"}, {"prefixlm": True}, {"window_size": "99,0"}])
def test_no_tensor_of_a_step_has_the_square_of_the_length(flags):
    long = {"num_layers": 1, "seq_length": 4096, "global_batch_size": 1, "attention_dropout": 0.0}
    with anyshard.Trainer(SMALL | long | flags) as trainer, LargestTensor() as largest:
        trainer.step()
    assert 4096 * 24 <= largest.elements <= 4096**2 // 2
