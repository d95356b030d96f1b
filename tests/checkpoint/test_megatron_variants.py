"""The variants that no fixture has: an export is edited, with plain PyTorch, into what those releases wrote."""

import io
import itertools
import pickle
import re
import sys
import types
from argparse import Namespace
from dataclasses import replace

import pytest
import torch

from anyshard.checkpoint.megatron.read import open_megatron
from anyshard.config.progress import LossScaleState
from anyshard.errors import InputError
from tests.support.megatron import (
    BLOOM,
    FALCON,
    GPT,
    LLAMA,
    assert_same_tensors,
    dist_tensors,
    export,
    random_checkpoint,
    rewrite,
    torch_load,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
PADDED_GPT, PADDED_LLAMA = (replace(architecture, vocab_size=48) for architecture in (GPT, LLAMA))


def renamed(mapping, *substitutions):
    for old, new in substitutions:
        mapping = {re.sub(old, new, key): value for key, value in mapping.items()}
    return mapping


@pytest.mark.parametrize("version", [0, 1.0])
def test_a_checkpoint_of_2020(tmp_path, monkeypatch, version):
    """Its QKV order, names, fp16 optimizer, scheduler and file format all differ from later ones."""
    source = random_checkpoint(PADDED_GPT, compute_dtype=torch.float16)
    export(source, tmp_path, "megatron-legacy", tp=2)
    scaler = type("DynamicLossScaler", (), {"__module__": "fp16.loss_scaler"})
    for name in ("fp16", "fp16.loss_scaler"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(DynamicLossScaler=scaler))

    def reorder(tensor):
        by_head = tensor.view(3, 3, 4, -1)
        old = by_head.transpose(0, 1) if version == 0 else by_head.transpose(1, 2)
        return old.reshape(tensor.shape)

    def age(saved):
        model, optimizer = saved["model"]["language_model"], saved["optimizer"]
        encoder, inner = model.pop("encoder"), optimizer["optimizer"]
        states = [tensor for entry in inner["state"].values() for tensor in entry.values()]
        for tensor in (*encoder.values(), *states, *itertools.chain(*optimizer["fp32_from_fp16_params"])):
            if len(tensor) == 36:
                tensor.copy_(reorder(tensor).clone())
        model["transformer"] = renamed(encoder, ("self_attention", "attention"))
        inner["param_groups"] = [{key: group[key] for key in ("step", "params")} for group in inner["param_groups"]]
        loss_scaler = scaler()
        vars(loss_scaler).update(cur_scale=512.0, cur_iter=5, last_overflow_iter=1, scale_window=1000, cur_hysteresis=1)
        masters = optimizer["fp32_from_fp16_params"]
        saved["optimizer"] = {"optimizer_state_dict": inner, "fp32_from_fp16": masters, "loss_scaler": loss_scaler}
        sizes = {"num_layers": 4, "hidden_size": 24, "ffn_hidden_size": 20, "num_attention_heads": 6}
        saved["args"] = Namespace(**sizes, max_position_embeddings=9, model_parallel_size=2, world_size=8, batch_size=2)
        saved["lr_scheduler"] = {"start_lr": 0.1, "warmup_iter": 1.5, "num_iters": 4, "end_iter": 10}
        saved["lr_scheduler"] |= {"decay_style": "linear", "min_lr": 0.0}
        del saved["opt_param_scheduler"], saved["checkpoint_version"]
        saved |= {"checkpoint_version": version} if version else {}

    rewrite(tmp_path, age, _use_new_zipfile_serialization=False)
    back = open_megatron(tmp_path)
    assert_same_tensors(back, source)
    progress = back.progress
    assert (back.layout.dp, progress.consumed_samples, progress.schedule_clock) == (4, 40, 32)
    assert (progress.schedule.warmup_samples, progress.schedule.varuna_batch_size) == (12, 8)
    assert (back.compute_dtype, progress.loss_scale) == (torch.float16, LossScaleState(512.0, 3, 1))


def test_the_names_of_late_2023_and_gate_before_up(tmp_path):
    source = random_checkpoint(PADDED_LLAMA)
    export(source, tmp_path, "megatron-legacy", tp=2)

    def rename(saved):
        model = saved["model"]["language_model"]
        model["encoder"] = renamed(model["encoder"], ("_layernorm", "_norm"))

    rewrite(tmp_path, rename)
    assert_same_tensors(open_megatron(tmp_path), source)
    model = torch_load(tmp_path / "iter_0000005/mp_rank_01/model_optim_rng.pt")["model"]["language_model"]
    gate_then_up = torch.cat([source.read(f"layers.1.{name}.weight")[10:] for name in ("gate", "up")])
    assert torch.equal(model["encoder"]["layers.1.mlp.dense_h_to_4h.weight"], gate_then_up)
    assert torch.equal(model["output_layer"]["weight"], source.read("head.weight")[24:])


def test_virtual_stages_are_dealt_chunk_by_chunk(tmp_path):
    source = random_checkpoint(replace(GPT, num_layers=8))
    export(source, tmp_path, "megatron-legacy", pp=2, num_layers_per_virtual_pipeline_stage=2)
    for stage, chunk, layer in itertools.product(range(2), repeat=3):
        saved = torch_load(tmp_path / f"iter_0000005/mp_rank_00_00{stage}/model_optim_rng.pt")[f"model{chunk}"]
        stored = saved["language_model"]["encoder"][f"layers.{layer}.mlp.dense_4h_to_h.weight"]
        assert torch.equal(stored, source.read(f"layers.{4 * chunk + 2 * stage + layer}.down.weight"))
        assert ("word_embeddings_for_head" in saved) == (stage == chunk == 1)


def test_what_epfllms_importer_writes(tmp_path):
    source = random_checkpoint(replace(FALCON, vocab_size=48), None)
    export(source, tmp_path, "epfllm")

    def as_imported(saved):
        model = saved["model"]["language_model"]
        assert "layers.0.mlp_layernorm.bias" in model["encoder"]
        model["transformer"] = renamed(model.pop("encoder"), ("self_attention", "attention"))
        model["embedding"] = {"word_embeddings.weight": model["embedding"]["word_embeddings"]["weight"]}
        kept = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_attention_heads_kv")
        args = {name: getattr(saved["args"], name) for name in (*kept, "max_position_embeddings")}
        saved["args"] = Namespace(**args, parallel_attn=True, parallel_layernorm=True, position_embedding_type="rotary")

    rewrite(tmp_path, as_imported)
    back = open_megatron(tmp_path)
    dropouts = dict.fromkeys(("embedding_dropout", "attention_dropout", "hidden_dropout"), 0.1)
    assert (back.format, back.architecture) == ("epfllm", replace(source.architecture, **dropouts))
    assert_same_tensors(back, source)


def test_epfllms_untied_head_is_first_in_its_optimizer(tmp_path):
    source = random_checkpoint(PADDED_LLAMA)
    export(source, tmp_path, "epfllm")

    def head_last(saved):
        model = saved["model"]["language_model"]
        model["lm_head"] = model.pop("lm_head")
        assert torch.equal(saved["optimizer"]["state"][0]["exp_avg"], source.read("exp_avg/head.weight"))

    rewrite(tmp_path, head_last)
    assert_same_tensors(open_megatron(tmp_path), source)


def test_transformer_engine_data_and_groups_in_the_order_of_first_use(tmp_path):
    source = random_checkpoint(PADDED_LLAMA)
    export(source, tmp_path, "megatron-core", pp=2, transformer_impl="transformer_engine")

    def change(saved):
        assert "decoder.layers.0.mlp.linear_fc1.layer_norm_weight" in saved["model"]
        extras = itertools.cycle([io.BytesIO(b"fp8"), torch.ones(3, dtype=torch.uint8), torch.empty(0)])
        saved["model"] |= {key: next(extras) for key in saved["model"] if key.endswith("_extra_state")}
        saved["model"]["decoder.layers.0.self_attention.core_attention._extra_state"] = next(extras)
        saved["optimizer"]["param_groups"].reverse()
        saved["args"].use_rms_norm = True  # epfLLM's word must not bring epfLLM's row order.
        for entry in saved["optimizer"]["state"].values():
            del entry["step"]

    rewrite(tmp_path, change)
    back = open_megatron(tmp_path)
    assert_same_tensors(back, source)
    assert back.progress.optimizer_steps == 4


def save_chunks(folder, chunks, shapes, objects=(), **attributes):
    """Replace a torch_dist folder's data. chunks: {key: {offset: tensor}}."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    described, places = dict.fromkeys(objects, dcp.BytesStorageMetadata()), {}
    for key, parts in chunks.items():
        listed = [dcp.ChunkStorageMetadata(torch.Size(offset), tensor.shape) for offset, tensor in parts.items()]
        described[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(torch.float32), torch.Size(shapes[key]), listed)
    values = [(key, offset, tensor.clone()) for key, parts in chunks.items() for offset, tensor in parts.items()]
    with (folder / "__0_0.distcp").open("wb") as file:
        for key, offset, value in values + [(key, None, [objects[key]]) for key in objects]:
            torch.save(value, buffer := io.BytesIO())
            places[dcp.MetadataIndex(key, offset)] = _StorageInfo(
                "__0_0.distcp", file.tell(), file.write(buffer.getvalue())
            )
    metadata = dcp.Metadata(described, storage_data=places)
    vars(metadata).update(attributes)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_the_flattened_optimizer_of_releases_0_12_to_0_14(tmp_path):
    source = random_checkpoint(replace(PADDED_LLAMA, num_layers=2))
    folder = export(source, tmp_path, "megatron-dist", tp=2).path
    chunks, shapes, original = {}, {}, {}
    for key, tensor in dist_tensors(folder)[0].items():
        chunks[key], shapes[key] = {(0,) * tensor.ndim: tensor}, tensor.shape
        if key.startswith("optimizer.") and tensor.ndim > 1:
            grid = [2, 1] if "layers" not in key or tensor.ndim == 2 else [2, 2, 1]
            grid = [2, 4, 1] if "fc1.weight" in key else [2, 1, 2] if re.search("fc2|proj", key) else grid
            chunks[key], original[key] = {}, {"nd_reformulated_orig_global_shape": tuple(tensor.shape)}
            for position in itertools.product(*map(range, grid)):
                shard = tensor
                for axis, index in enumerate(position):
                    shard = shard.chunk(grid[axis], axis)[index]
                flat, shapes[key] = shard.reshape(*[1] * len(grid), -1), (*grid, shard.numel())
                chunks[key] |= {(*position, 0): flat[..., :17], (*position, 17): flat[..., 17:]}
    save_chunks(folder, chunks, shapes, mcore_data=original)
    assert_same_tensors(open_megatron(tmp_path), source)


def test_layers_that_are_not_stacked_and_common_state_as_an_entry(tmp_path):
    source = random_checkpoint(replace(PADDED_LLAMA, num_layers=2))
    folder, tensors = export(source, tmp_path, "megatron-dist").path, {}
    for key, tensor in dist_tensors(folder)[0].items():
        layers = {key.replace("layers.", f"layers.{layer}."): tensor[layer] for layer in range(2)}
        tensors |= layers if "layers." in key else {key: tensor}
    chunks = {key: {(0,) * tensor.ndim: tensor} for key, tensor in tensors.items()}
    common = {"common_state/shard_0_1": torch_load(folder / "common.pt")}
    save_chunks(folder, chunks, {key: tensor.shape for key, tensor in tensors.items()}, common)
    (folder / "common.pt").unlink()
    back = open_megatron(tmp_path)
    assert_same_tensors(back, source)
    assert back.progress == source.progress


def save_deepspeed(source, folder, stages):
    """Write BLOOM's layout at TP 1, with the slots that `stages` lists for each pipeline rank."""
    layers = source.architecture.num_layers
    saved = torch_load(export(source, folder / "legacy", "megatron-legacy").path / "mp_rank_00/model_optim_rng.pt")
    model, state = saved.pop("model")["language_model"], saved["optimizer"]["state"]
    slots = {1: {f"{name}.{key}": value for name, part in model["embedding"].items() for key, value in part.items()}}
    prefixes = {3 + layer: f"layers.{layer}." for layer in range(layers)} | {layers + 4: "final_layernorm."}
    for slot, prefix in prefixes.items():
        slots[slot] = {k.removeprefix(prefix): v for k, v in model["encoder"].items() if k.startswith(prefix)}
    (step := folder / "global_step5").mkdir()
    (folder / "latest").write_text(step.name)
    for slot, tensors in slots.items():
        torch.save(tensors, step / f"layer_{slot:02d}-model_00-model_states.pt")
    ordered = sorted((t for tensors in slots.values() for t in tensors.values()), key=lambda t: -t.ndim)
    moments = {id(tensor): state[index] for index, tensor in enumerate(ordered)}
    saved["args"].pipeline_model_parallel_size = len(stages)
    for rank, owned in enumerate(stages):
        held = [tensor for tensor in slots[1].values() if tensor.ndim == 2 and rank == len(stages) - 1 > 0]
        held = sorted(held + [tensor for slot in owned for tensor in slots[slot].values()], key=lambda t: -t.ndim)
        matrices = sum(tensor.ndim == 2 for tensor in held)
        edges = itertools.pairwise([0, matrices // 2, matrices, len(held)])
        groups = [{"step": 4, "params": list(range(*edge))} for edge in edges]
        saved["optimizer"] = {"state": {i: moments[id(t)] for i, t in enumerate(held)}, "param_groups": groups}
        torch.save(saved | {"module": None}, step / f"mp_rank_{rank:02d}_model_states.pt")


@pytest.mark.parametrize("positions", ["alibi", "learned"])
@pytest.mark.parametrize("stages", [[[1, 3, 4, 5, 6, 8]], [[1], [3, 4, 5], [6, 8]], [[1, 3], [4, 5, 6, 8], []]])
def test_deepspeed_stages_are_found_from_the_optimizers_groups(tmp_path, stages, positions):
    source = random_checkpoint(replace(BLOOM, positions=positions, norm_before_positions=positions == "learned"))
    save_deepspeed(source, tmp_path, stages)
    back = open_megatron(tmp_path)
    assert (back.format, back.architecture, back.progress) == (
        "megatron-deepspeed",
        source.architecture,
        source.progress,
    )
    assert_same_tensors(back, source)


def assert_only_weights_are_read(folder, source, reason):
    back = open_megatron(folder)
    assert reason in back.unreadable_state and not back.has_optimizer
    assert_same_tensors(back, replace(source, pieces={name: source.pieces[name] for name in source.weight_names}))
    with pytest.raises(InputError, match=f"{reason}.*--no-load-optim"):
        export(back, folder / "again", "megatron-legacy")


def test_the_distributed_optimizer_of_2022_is_named_as_unreadable(tmp_path):
    folder = export(source := random_checkpoint(GPT), tmp_path, "megatron-legacy").path
    rewrite(tmp_path, lambda saved: saved.pop("optimizer"))
    (folder / "mp_rank_00/model_optim_rng.pt").rename(folder / "mp_rank_00/model_rng.pt")
    (folder / "mp_rank_00_000").mkdir()
    (folder / "mp_rank_00_000/optim.pt").touch()
    assert_only_weights_are_read(tmp_path, source, "optim.pt")


def test_flat_buffers_in_another_order_are_not_misread(tmp_path):
    export(source := random_checkpoint(GPT), tmp_path, "megatron-dist", use_distributed_optimizer=True)
    rewrite(tmp_path, lambda saved: setattr(saved["args"], "transformer_impl", "transformer_engine"), "*/common.pt")
    assert_only_weights_are_read(tmp_path, source, "unknown order")


@pytest.mark.parametrize(
    "args",
    [{"moe_latent_size": 8}, {"is_hybrid_model": True}, {"position_embedding_type": "yarn"}, {"use_post_ln": True}],
)
def test_other_kinds_of_model_are_refused_by_name(tmp_path, args):
    export(random_checkpoint(LLAMA, None), tmp_path, "megatron-core")
    rewrite(tmp_path, lambda saved: vars(saved["args"]).update(args))
    with pytest.raises(InputError, match=f"does not support: it has {next(iter(args))}"):
        open_megatron(tmp_path)
