"""What a GPU would be asked to do, on meta tensors, which fail on any host synchronisation or stray CPU tensor."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Lora, pattern_of
from anyshard.config.layers import Delta, Experts, Latent
from anyshard.config.parallel import ParallelConfig
from anyshard.data.microbatch import VISIBLE_UNTIL
from anyshard.layout.grid import Layout
from benchmarks import traffic
from benchmarks.meta_step import H100, meta_batch, meta_engine, step, training, triton_launches
from tests.support.kernels import LATENT, LLAMA

A100, BF16 = (8, 0), torch.bfloat16
NOISY = dataclasses.replace(LLAMA, attention_dropout=0.1, hidden_dropout=0.1, positions="alibi")
ROW = 2048
WHOLE, PACKED = [ROW], [5, 1500, 43, 500]


class Watching(traffic.Counting):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(function, types, args, kwargs)
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))])
        return result


def watch(architecture, lengths, dtype=BF16, card=H100, layout=None, prefix=0, trees=False, fp8=False, **flags):
    """Return the launches of a step by name, and its largest tensor."""
    demands = training(architecture, dtype, ROW, fp8, prefixes=bool(prefix), trees=trees)
    engine, counts = meta_engine(demands, ParallelConfig(**flags), card, layout), traffic.Traffic()
    batch = meta_batch(2, lengths, prefix, **({VISIBLE_UNTIL: np.ones(sum(lengths), dtype=int)} if trees else {}))

    def dense(*args, **options):
        counts.add("cuDNN" if torch.backends.cuda.cudnn_sdp_enabled() else "other dense attention", 0)
        return traffic.fused_attention(*args, **options)

    with (
        mock.patch("torch.nn.functional.scaled_dot_product_attention", dense),
        triton_launches(counts.add_triton),
        Watching(counts) as watching,
    ):
        step(engine, [batch] * 2)
    assert counts.waits == 0 and all(p.written or p.steps for p in engine.parameters.params if p.buffer is not None)
    return counts.launches, watching.largest


@pytest.fixture
def fake_world():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=7, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()


ROUTES = {"cuDNN", "_flash_attention_forward", "attention_forward", "other dense attention", "bmm"}
WINDOWED = dataclasses.replace(LLAMA, sliding_window=100)


@pytest.mark.parametrize(
    ("architecture", "lengths", "settings", "route"),
    [
        (LLAMA, WHOLE, {}, "cuDNN"),
        (LLAMA, WHOLE, {"card": A100}, "_flash_attention_forward"),
        # cuDNN would build a plan for this length, and for the next.
        (LLAMA, [ROW - 1], {}, "_flash_attention_forward"),
        (LLAMA, PACKED, {}, "_flash_attention_forward"),
        (WINDOWED, WHOLE, {}, "_flash_attention_forward"),
        (NOISY, PACKED, {}, "attention_forward"),
        (LLAMA, PACKED, {"prefix": 4}, "attention_forward"),
        (WINDOWED, PACKED, {"trees": True}, "attention_forward"),
        (LLAMA, WHOLE, {"dtype": torch.float32}, "attention_forward"),
        (LLAMA, WHOLE, {"deterministic_mode": True}, "attention_forward"),
        (LLAMA, WHOLE, {"kernels": "triton"}, "attention_forward"),
    ],
)
def test_each_mask_takes_one_launch_of_its_own_kernel(architecture, lengths, settings, route):
    launches, largest = watch(architecture, lengths, **settings)
    assert {name: count for name, count in launches.items() if name in ROUTES} == {route: 2 * LLAMA.num_layers}
    assert largest < 1500**2 / 4


SINKS = dataclasses.replace(LLAMA, num_layers=1, sinks="learned", head_dim=64)
WIDE = dataclasses.replace(LLAMA, num_layers=1, head_dim=256, qk_norm=True, qk_norm_whole=True, attention_gate=True)
DEEPSEEK = dataclasses.replace(LATENT, num_layers=1, head_dim=192, latent=Latent(16, 16, 64, 128))
CUDNN_ITSELF = "_scaled_dot_product_cudnn_attention"


@pytest.mark.parametrize(
    ("architecture", "lengths", "card", "route"),
    [
        (SINKS, WHOLE, H100, CUDNN_ITSELF),
        (dataclasses.replace(SINKS, sliding_window=128), PACKED, H100, "_flash_attention_forward"),
        (dataclasses.replace(WIDE, score_cap=50.0), WHOLE, H100, "attention_forward"),
        (WIDE, WHOLE, H100, "cuDNN"),
        (WIDE, WHOLE, (10, 0), "_flash_attention_forward"),
        (DEEPSEEK, WHOLE, (10, 0), "cuDNN"),
        (DEEPSEEK, PACKED, H100, "_flash_attention_forward"),
    ],
)
def test_sinks_caps_and_wide_heads_take_a_fused_kernel(architecture, lengths, card, route):
    launches, _ = watch(architecture, lengths, card=card)
    assert launches[route] == 2 and ROUTES & launches.keys() <= {route}


@pytest.mark.parametrize("architecture", [SINKS, WIDE, DEEPSEEK])
def test_attentions_variants_never_wait_for_the_device(fake_world, architecture):
    watch(architecture, PACKED, layout=Layout(2, 1, 2, (1,), cp=2), sequence_parallel=True, fsdp=True)


def test_the_fallback_makes_no_mask_of_length_squared_and_avoids_cudnn(monkeypatch):
    monkeypatch.setattr("anyshard.kernels.triton.attention._LARGEST_HEAD_BYTES", 0)
    one_head = dataclasses.replace(NOISY, num_layers=1, num_heads=1, num_kv_heads=1)
    launches, largest = watch(one_head, [8192])
    assert launches["bmm"] and largest <= 2 * 512 * 8192
    launches, _ = watch(dataclasses.replace(LLAMA, num_layers=1), PACKED, torch.float32)
    assert ROUTES & launches.keys() == {"other dense attention"}


@pytest.mark.parametrize("flags", [{"recompute_granularity": "full"}, {"pipeline_schedule": "zero-bubble"}])
def test_a_split_step_never_waits_for_the_device(fake_world, flags):
    flags |= {"sequence_parallel": True, "use_distributed_optimizer": True}
    launches, _ = watch(NOISY, PACKED, layout=Layout(2, 2, 2, (1, 1, 1, 1)), **flags)
    assert launches["adamw_update"] and not launches["_fused_adamw_"]


@pytest.mark.parametrize(
    "flags",
    [
        {"fsdp": True, "recompute_granularity": "selective"},
        {"zero_stage": 2, "shard_size": 2, "bitwise": True},
        {"use_distributed_optimizer": True, "optimizer_cpu_offload": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(("architecture", "route"), [(LLAMA, "_flash_attention_forward"), (NOISY, "attention_forward")])
def test_a_sharded_step_with_shared_rows_never_waits_for_the_device(fake_world, flags, architecture, route):
    launches, _ = watch(architecture, PACKED, layout=Layout(1, 1, 2, (4,), cp=4), **flags)
    assert ROUTES & launches.keys() == {"attention_forward" if flags.get("bitwise") else route}


@pytest.mark.parametrize("layout", [Layout(1, 1, 8, (1,)), Layout(2, 1, 2, (1,), cp=2)], ids=["whole", "split"])
def test_a_gated_delta_layer_takes_as_many_launches_for_any_row(fake_world, layout):
    pattern = pattern_of(["delta"], ["mlp"])
    model = dataclasses.replace(LLAMA, num_layers=1, delta=Delta(3, 6, 16, 16), block_pattern=pattern)
    short, long = (watch(model, lengths, layout=layout)[0] for lengths in ([70], PACKED))
    assert short == long and long["delta_scan_backward"] == 2


@pytest.mark.parametrize("lora", [None, Lora(4, 8)])
def test_fp8_weights_are_cast_once_a_step(lora):
    wide = dataclasses.replace(LLAMA, num_layers=1, hidden_size=1024, ffn_hidden_size=1030, head_dim=256, lora=lora)
    launches, _ = watch(wide, WHOLE, fp8=True)
    # Four matrices and two micro-batches. A frozen first product has no gradient to cast.
    assert launches["cast_to_fp8"] == 4 + 2 * (4 + 4 - bool(lora))
    assert launches["_scaled_mm"] == 2 * (4 + 3 if lora else 4 * 3)


def test_a_1b_step_moves_under_four_tenths_of_the_first_releases_bytes():
    counted = traffic.count("1b")
    assert 300e9 < counted.between_products().total() < 0.4 * 930e9
    assert counted.launches.total() < 4200 and counted.waits == 0


def mixture(count, width=24, **more):
    experts = {"experts": Experts(count, 2, width), "block_pattern": pattern_of(["attention"], ["experts"])}
    return dataclasses.replace(LLAMA, num_layers=1, **experts, **more)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"_grouped_mm": 4, "grouped_weight_product": 2}),
        ({"card": A100}, {"grouped_product": 4, "grouped_weight_product": 2}),
        (
            {"fp8": True},
            {"grouped_product": 4, "grouped_fp8_weight_product": 2, "grouped_cast": 5, "grouped_scales": 5},
        ),
    ],
    ids=str,
)
def test_an_expert_layer_takes_as_many_launches_for_any_number_of_experts(settings, expected):
    few, many = (watch(mixture(count, 1024, hidden_size=1024), WHOLE, **settings)[0] for count in (3, 64))
    del few["adamw_update"], few["linalg_vector_norm"], many["adamw_update"], many["linalg_vector_norm"]
    assert few == many
    # For each of two micro-batches, which share one cast of the two weights.
    assert {name: count / 2 for name, count in many.items() if "grouped" in name} == expected
    assert many["tokens_to_rows"] == many["rows_to_tokens"] == 4


def test_the_counter_counts_each_read_and_write():
    counts, x = traffic.Traffic(), torch.empty(1000, device="meta")
    with traffic.Counting(counts):
        (x + x.view(10, 100)[0, :1].expand(1000)).mul_(2).copy_(x)
        torch.exp(x, out=torch.empty_like(x))
        with pytest.raises(RuntimeError):
            x[0].item()
    assert counts.bytes == {"add": 8004, "mul_": 8000, "copy_": 8000, "exp": 8000} and counts.waits == 1


def test_a_failing_rank_does_not_wait_to_destroy_nccl_groups(fake_world, monkeypatch):
    mesh, destroyed = Mesh(Layout(8), torch.device("meta"), backend="fake"), []
    mesh.backend = "nccl"
    with monkeypatch.context() as patch:
        patch.setattr(dist, "destroy_process_group", destroyed.append)
        with pytest.raises(MemoryError), contextlib.closing(mesh):
            raise MemoryError
        assert not destroyed
        mesh.close()
        assert destroyed
