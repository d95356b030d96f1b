"""Exports against megatron-core itself. Run with `pip install --no-deps megatron-core einops` and `-m slow`."""

import os
import types
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.checkpoint.huggingface.write import write_huggingface
from anyshard.checkpoint.megatron.names import Naming
from anyshard.checkpoint.megatron.optimizer import buckets_of, rank_parameters
from anyshard.checkpoint.megatron.shards import Sharding
from anyshard.config.architecture import RopeScaling
from tests.support.generation import assert_scored_alike
from tests.support.megatron import (
    DEEPSEEK,
    GATED,
    GPT,
    GPT_OSS,
    LLAMA,
    MIXTRAL,
    SWITCH,
    export,
    random_checkpoint,
    torch_load,
)
from tests.support.megatron_core import logits_of, model_from, on_cpu, scaled

pytestmark = pytest.mark.slow
MODELS = {
    "llama3": replace(LLAMA, head_dim=16, rope_base=5e5, rope_scaling=RopeScaling("llama3", 8.0), max_positions=65536),
    "gpt2": GPT,
    "qwen2": replace(LLAMA, qkv_bias=True, tied=True),
    "qwen3 interleaved": replace(LLAMA, qk_norm=True, head_dim=8, rotary_interleaved=True),
}


@pytest.fixture(scope="module", autouse=True)
def megatron_on_cpu(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        on_cpu(patch)
        from megatron.core import parallel_state

        store = os.fspath(tmp_path_factory.mktemp("group") / "store")
        dist.init_process_group("gloo", store=dist.FileStore(store, 1), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        yield
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


@pytest.mark.parametrize("to", ["megatron-dist", "megatron-core"])
@pytest.mark.parametrize("name", MODELS)
def test_megatron_core_loads_an_export_and_gives_the_logits_of_transformers(tmp_path, name, to):
    import transformers
    from megatron.core import dist_checkpointing

    source = scaled(random_checkpoint(MODELS[name]))
    folder = export(source, tmp_path / "out", to, **{"tp": 2, "pp": 2} if to == "megatron-dist" else {}).path
    saved = torch_load(folder / ("common.pt" if to == "megatron-dist" else "mp_rank_00/model_optim_rng.pt"))
    model = model_from(saved["args"])
    if to == "megatron-dist":
        loaded = dist_checkpointing.load(model.sharded_state_dict(), str(folder))
        assert not model.load_state_dict(loaded, strict=False).missing_keys
    else:
        assert list(saved["model"]) == list(model.state_dict())
        model.load_state_dict(saved["model"])
    write_huggingface(source, tmp_path / "hf")
    tokens = torch.randint(37, (2, 9), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        found = logits_of(model, tokens)
        expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(tokens).logits
    torch.testing.assert_close(found[..., :37], expected, rtol=0, atol=1e-5)


LATER_MODELS = {
    "mixtral": MIXTRAL,
    "deepseek": DEEPSEEK,
    "no query latent, rotated by halves": replace(
        DEEPSEEK, latent=replace(DEEPSEEK.latent, query_rank=0, interleaved=False)
    ),
    "another yarn": replace(DEEPSEEK, rope_scaling=RopeScaling("yarn", 32.0, 16, beta_fast=2.0), score_scale=None),
    "scaled without yarn": replace(DEEPSEEK, rope_scaling=None, norm="layernorm"),
    "gpt-oss": GPT_OSS,
    "clamped swiglu": replace(MIXTRAL, activation_clamp=0.3, glu_offset=0.5, prediction_depths=1, tied=True),
    "gated attention": GATED,
    "switch": SWITCH,
}


@pytest.mark.parametrize("name", LATER_MODELS)
def test_megatron_core_loads_experts_and_latent_attention_and_scores_tokens_as_anyshard_does(tmp_path, name):
    from megatron.core import dist_checkpointing

    source = scaled(random_checkpoint(replace(LATER_MODELS[name], vocab_size=40)))
    folder = export(source, tmp_path, "megatron-dist", tp=2, pp=2, ep=2 if source.architecture.experts else 1).path
    model = model_from(torch_load(folder / "common.pt")["args"])
    loaded = dist_checkpointing.load(model.sharded_state_dict(), str(folder))
    assert not model.load_state_dict(loaded, strict=False).missing_keys
    requests = [anyshard.Request([seed + 1], seed, 8) for seed in range(4)]
    with anyshard.Generator.from_flags({"load": tmp_path, "device": "cpu"}) as generator:
        completions = generator.generate(requests, anyshard.Sampling(temperature=1.0))
    assert all(len(completion.tokens) == 8 for completion in completions)
    assert_scored_alike(lambda tokens: types.SimpleNamespace(logits=logits_of(model, tokens)), requests, completions)


@pytest.mark.parametrize("bucket_size", [None, 900])
@pytest.mark.parametrize("pp", [1, 2])
def test_flat_buffers_are_laid_out_as_megatron_core_lays_them_out(tmp_path, pp, bucket_size):
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer

    folder = export(random_checkpoint(GPT, None), tmp_path, "megatron-core").path
    model = model_from(torch_load(folder / "mp_rank_00/model_optim_rng.pt")["args"])
    model.embedding.word_embeddings.weight.shared_embedding = pp > 1
    names = {parameter: name for name, parameter in model.named_parameters()}
    config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    world, dtypes = dist.group.WORLD, (torch.float32, torch.float32)
    groups, indices = types.SimpleNamespace(tp=world, dp_cp=world), list(range(len(names)))
    buffer = _ParamAndGradBuffer(config, *dtypes, list(names), world, bucket_size, names, 1.0, indices, False, groups)
    expected = {
        names[parameter]: (bucket, start - buffer.bucket_indices[bucket][0])
        for parameter, (start, _, bucket) in buffer.param_index_map.items()
    }
    naming = Naming(GPT, "local")
    args = {
        "pipeline_model_parallel_size": pp,
        "overlap_grad_reduce": bool(bucket_size),
        "ddp_bucket_size": bucket_size,
    }
    (buckets,) = buckets_of(rank_parameters(naming, Sharding(GPT, 40, 1), [4], 1, 0, 0), args, 0)
    assert {naming.key(held.parameter): (i, at) for i, b in enumerate(buckets) for at, held in b.members} == expected
    assert [bucket.numel for bucket in buckets] == [bucket.numel_unpadded for bucket in buffer.buckets]
