"""Out and back, through every writable format."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard.checkpoint.megatron import chunks_writer
from anyshard.checkpoint.megatron import export as export_module
from anyshard.checkpoint.megatron.names import Parameter
from anyshard.checkpoint.megatron.read import open_megatron
from anyshard.checkpoint.megatron.shards import Sharding
from anyshard.config.architecture import RopeScaling
from anyshard.config.progress import LossScaleState
from anyshard.errors import AnyshardError, InputError
from anyshard.layout.boxes import Box
from tests.support.megatron import (
    BERT,
    BLOOM,
    FALCON,
    GPT,
    LLAMA,
    PROGRESS,
    QWEN,
    SCHEDULE,
    assert_same_tensors,
    export,
    random_checkpoint,
    rewrite,
    torch_load,
)

FORMATS = ["megatron-legacy", "megatron-core", "megatron-dist", "epfllm"]
VIRTUAL = {"num_layers_per_virtual_pipeline_stage": 1}
DISTRIBUTED = {"use_distributed_optimizer": True}
CLASSIFIER = replace(BERT, lm_head=False, head_transform=None, sentence_head=False, num_labels=3)
CASES = {
    **{f"llama {to}": (LLAMA, to, {}) for to in FORMATS},
    **{f"gpt virtual {to}": (GPT, to, VIRTUAL) for to in FORMATS},
    "gpt tp3 pp4": (replace(GPT, ffn_hidden_size=21), "megatron-legacy", {"tp": 3, "pp": 4}),
    "gpt alone": (GPT, "megatron-core", {"tp": 1, "pp": 1}),
    "bert": (BERT, "megatron-legacy", {}),
    "bert tanh": (replace(BERT, head_transform="gelu_tanh"), "megatron-legacy", {}),
    "classifier": (CLASSIFIER, "megatron-legacy", {}),
    "multiple choice": (replace(CLASSIFIER, num_labels=1), "megatron-legacy", {}),
    "bloom": (BLOOM, "megatron-legacy", {}),
    "geglu": (replace(GPT, gated=True, activation="gelu", positions="rope"), "megatron-legacy", {}),
    "reward": (replace(LLAMA, score_head="mlp"), "megatron-legacy", {}),
    "reward core": (replace(GPT, score_head="mlp"), "megatron-dist", {}),
    "falcon 40b": (FALCON, "epfllm", {}),
    "falcon 7b": (replace(FALCON, block="parallel_shared_norm", num_kv_heads=1), "epfllm", {"tp": 1}),
    "post norm": (replace(GPT, block="post_norm", final_norm=False), "epfllm", {}),
    "mistral": (replace(LLAMA, sliding_window=5, rope_scaling=RopeScaling("linear", 2.0)), "epfllm", {}),
    "nemotron": (replace(GPT, norm_plus_one=True, activation="squared_relu", positions="none"), "megatron-core", {}),
    "qwen": (QWEN, "megatron-core", {"transformer_impl": "transformer_engine"}),
    "qwen dist": (QWEN, "megatron-dist", {}),
    "uneven": (GPT, "megatron-core", {"pp": 3, "decoder_first_pipeline_num_layers": 2}),
    "flat": (GPT, "megatron-core", DISTRIBUTED | VIRTUAL),
    "flat dist": (QWEN, "megatron-dist", DISTRIBUTED | VIRTUAL | {"transformer_impl": "transformer_engine"}),
    "flat uneven": (GPT, "megatron-dist", DISTRIBUTED | {"decoder_last_pipeline_num_layers": 1}),
    "reshardable": (LLAMA, "megatron-dist", DISTRIBUTED | {"dist_ckpt_optim_fully_reshardable": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_out_and_back_changes_no_bit(tmp_path, case, monkeypatch):
    monkeypatch.setattr(export_module, "_BLOCK_ELEMENTS", 250)
    monkeypatch.setattr(chunks_writer, "_FILE_BYTES", 50_000)
    architecture, to, flags = CASES[case]
    source = random_checkpoint(architecture)
    back = export(source, tmp_path, to, **{"tp": 2, "pp": 2} | flags)
    assert (back.format, back.architecture, back.unreadable_state) == (to, architecture, None)
    assert back.progress == source.progress
    assert_same_tensors(back, source)


@pytest.mark.parametrize("case", [case for case, (_, to, _) in CASES.items() if to != "megatron-dist"])
def test_megatrons_own_arguments_describe_the_model(tmp_path, case):
    architecture, to, flags = CASES[case]
    architecture = replace(architecture, vocab_size=48)
    export(random_checkpoint(architecture, None), tmp_path, to, **{"tp": 2, "pp": 2} | flags)
    rewrite(tmp_path, lambda saved: delattr(saved["args"], "anyshard"))
    assert open_megatron(tmp_path).architecture == architecture


@pytest.mark.parametrize("flags", [{}, DISTRIBUTED])
@pytest.mark.parametrize("to", ["megatron-core", "megatron-dist"])
def test_a_half_precision_run_keeps_its_master_weights(tmp_path, to, flags):
    progress = replace(PROGRESS, loss_scale=LossScaleState(1024.0, 3, 1))
    source = random_checkpoint(LLAMA, progress, compute_dtype=torch.float16)
    back = export(source, tmp_path, to, tp=2, **flags)
    assert (back.compute_dtype, back.progress) == (torch.float16, progress)
    assert_same_tensors(back, source)


@pytest.mark.parametrize("to", FORMATS)
def test_weights_alone_become_a_release_in_their_dtype_with_the_tokenizer(tmp_path, to):
    assets = {"tokenizer.json": b"{}", "additional_chat_templates/tools.jinja": b"{{ x }}"}
    source = random_checkpoint(replace(LLAMA, family="llama"), None, torch.bfloat16, assets=assets)
    back = export(source, tmp_path, to, tp=2)
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "release"
    assert (back.progress, back.assets, back.architecture.family) == (None, assets, "llama")
    assert_same_tensors(back, source)


@pytest.mark.parametrize("to", FORMATS[:3])
def test_sgd_a_decoupled_rate_and_the_data_position_survive(tmp_path, to):
    schedule = replace(SCHEDULE, style="WSD", wsd_decay_samples=16, warmup_init=1e-4, decoupled_lr=0.02)
    progress = replace(PROGRESS, optimizer="sgd", schedule=schedule, data_order="anyshard", data_position={"a": [3]})
    source = random_checkpoint(LLAMA, progress)
    back = export(source, tmp_path, to, pp=2)
    assert back.progress == progress
    assert_same_tensors(back, source)


def test_new_padding_is_zero_and_announced(tmp_path, caplog):
    export(random_checkpoint(LLAMA, None), tmp_path, "megatron-core", tp=2, make_vocab_size_divisible_by=64)
    assert "from 37 to 128 rows" in caplog.text
    first, second = (torch_load(tmp_path / f"release/mp_rank_0{t}/model_optim_rng.pt")["model"] for t in range(2))
    head = torch.cat([first["output_layer.weight"], second["output_layer.weight"]])
    assert head[:37].all() and head.shape == (128, 24) and not head[37:].any()


@pytest.mark.parametrize("mmap", [False, True])
def test_files_load_weights_only_as_megatron_loads_them(tmp_path, mmap):
    source = random_checkpoint(GPT)
    export(source, tmp_path, "megatron-core")
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(tmp_path / "iter_0000005/mp_rank_00/model_optim_rng.pt", weights_only=True, mmap=mmap)
    down = saved["model"]["decoder.layers.3.mlp.linear_fc2.weight"]
    assert torch.equal(down, source.read("layers.3.down.weight")) and down.data_ptr() % 64 == 0
    parameters = [torch.nn.Parameter(value) for value in saved["model"].values() if value is not None]
    adam = torch.optim.AdamW([{"params": [p for p in parameters if p.ndim == ndim]} for ndim in (2, 1)])
    adam.load_state_dict(saved["optimizer"])
    state = adam.state[next(p for p in parameters if p.data_ptr() == down.data_ptr())]
    assert torch.equal(state["exp_avg"], source.read("exp_avg/layers.3.down.weight")) and state["step"] == 4


@pytest.mark.parametrize(
    ("architecture", "to", "flags", "named"),
    [
        (FALCON, "megatron-core", {}, "block = parallel"),
        (BERT, "megatron-dist", {}, "causal = False"),
        (BLOOM, "megatron-core", {}, "positions = alibi"),
        (QWEN, "megatron-legacy", {}, "qk_norm = True"),
        (replace(LLAMA, rope_scaling=RopeScaling("llama3", 8.0)), "epfllm", {}, "rope_scaling"),
        (replace(LLAMA, rope_scaling=RopeScaling("llama3", 8.0, 64)), "megatron-core", {}, "rope_scaling"),
        (replace(LLAMA, rotary_fraction=0.5), "epfllm", {}, "rotary_fraction"),
        (replace(LLAMA, score_head="linear"), "megatron-legacy", {}, "score_head = linear"),
        (LLAMA, "megatron-core", {"tp": 3}, "--tp 3 .* 2 key-value heads and 20 MLP .* choose from 1, 2"),
        (LLAMA, "epfllm", {"pp": 3}, "--pp 3"),
        (LLAMA, "epfllm", {"pp": 10**6}, "--pp 1000000"),
        (LLAMA, "megatron-core", {"pp": 2, "num_layers_per_virtual_pipeline_stage": 3}, "virtual-pipeline-stage 3"),
    ],
)
def test_what_a_format_cannot_express_is_refused_by_name(tmp_path, architecture, to, flags, named):
    with pytest.raises(InputError, match=named):
        export(random_checkpoint(architecture, None), tmp_path / "out", to, **flags)
    assert not os.listdir(tmp_path)


def test_state_that_cannot_be_carried_needs_a_flag(tmp_path):
    lamb = random_checkpoint(GPT, replace(PROGRESS, optimizer="lamb"))
    with pytest.raises(InputError, match=r"LAMB.*--no-load-optim"):
        export(lamb, tmp_path, "megatron-core")
    back = export(lamb, tmp_path, "megatron-core", no_load_optim=True)
    assert (back.has_optimizer, back.progress.iteration, back.progress.consumed_samples) == (False, 5, 40)


@pytest.mark.parametrize("room", [0, 30_000, 100_000])
def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch, room):
    source, write = random_checkpoint(GPT), os.pwrite

    def write_until_full(descriptor, data, position):
        if position >= room:
            raise OSError(28, "No space left on device")
        return write(descriptor, data[: room - position], position)

    monkeypatch.setattr(os, "pwrite", write_until_full)
    with pytest.raises(AnyshardError, match="No space"):
        export(source, tmp_path / "out", "megatron-legacy", pp=2)
    assert not os.listdir(tmp_path)


@settings(max_examples=40)
@given(st.sampled_from([1, 2, 3, 6]), st.sampled_from([1, 2, 4]), st.sampled_from([0.0, 0.5, 1.0]), st.data())
def test_any_box_of_a_fused_shard_has_megatrons_rows(groups, tp, turned, data):
    """This includes a TP above the number of groups, where Megatron-Core cuts through heads."""
    architecture = replace(LLAMA, num_layers=1, num_kv_heads=groups, head_dim=8, rotary_fraction=turned or 1.0)
    source = random_checkpoint(architecture, None)
    q, k, v = (source.read(f"layers.0.{name}.weight").view(groups, -1, 8, 24) for name in ("query", "key", "value"))
    half = int(4 * turned)
    order = [index + offset for index in range(half) for offset in (0, half)] + list(range(2 * half, 8))
    whole = torch.cat([q[:, :, order], k[:, :, order], v], dim=1).view(-1, 24)
    rank = data.draw(st.integers(0, tp - 1))
    expected = whole.chunk(tp)[rank]
    row, column = data.draw(st.integers(0, len(expected) - 1)), data.draw(st.integers(0, 23))
    box = Box((row, column), (data.draw(st.integers(1, len(expected) - row)), 24 - column))
    shard = Sharding(architecture, 40, tp, interleaved=bool(turned)).shard(Parameter("qkv.weight", 0), rank)
    assert torch.equal(shard.view(box).assemble(source, torch.float32), expected[box.within(Box.whole(shard.shape))])


def test_an_export_with_version_1_of_the_record_still_opens():
    back = open_megatron(Path(__file__).with_name("megatron_export_v1"))
    assert (back.architecture.vocab_size, back.architecture.family, back.assets) == (
        3,
        "llama",
        {"chat_template.jinja": b"hi"},
    )
    assert (back.progress.data_order, back.progress.data_position, back.settings["clip_grad"]) == (
        "anyshard",
        {"a": 1},
        0.5,
    )
    assert back.read("head.weight").tolist() == [[0, 1], [2, 3], [4, 5]]


def test_an_export_keeps_the_place_of_the_embeddings_norm(tmp_path):
    first, second = (open_megatron(Path(__file__).with_name("samples") / f"export-norm-{n}") for n in (1, 2))
    assert (first.architecture.norm_before_positions, second.architecture.norm_before_positions) == (False, True)
    assert export(second, tmp_path / "second", "megatron-legacy").architecture == second.architecture
    with pytest.raises(InputError, match=r"cannot express .* norm_before_positions = False"):
        export(first, tmp_path / "first", "megatron-legacy")
