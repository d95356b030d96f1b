"""Random checkpoints to convert, and plain PyTorch access to Megatron's files."""

import argparse
import math
import pickle
import types
from dataclasses import replace
from pathlib import Path

import torch

from anyshard.checkpoint.convert import convert
from anyshard.checkpoint.megatron.read import open_megatron
from anyshard.checkpoint.stored import Checkpoint, by_name, piece_in_memory
from anyshard.config.architecture import Architecture, RopeScaling, pattern_of
from anyshard.config.convert import ConvertConfig
from anyshard.config.layers import Balancing, Experts, Latent
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.progress import Progress, Schedule
from anyshard.layout.boxes import Box
from anyshard.layout.specs import state_name
from anyshard.model.tensors import model_tensors
from anyshard.optim.groups import treatment_of

GPT = Architecture(
    num_layers=4,
    hidden_size=24,
    ffn_hidden_size=20,
    num_heads=6,
    num_kv_heads=6,
    head_dim=4,
    vocab_size=37,
    max_positions=9,
)
NO_BIASES = {"qkv_bias": False, "attention_output_bias": False, "mlp_bias": False}
LLAMA = replace(
    GPT, num_kv_heads=2, norm="rmsnorm", gated=True, activation="silu", positions="rope", tied=False, **NO_BIASES
)
FALCON = replace(GPT, num_kv_heads=2, block="parallel", positions="rope", activation="gelu", **NO_BIASES)
BERT = replace(GPT, causal=False, token_types=2, head_transform="gelu", pooler=True, sentence_head=True)
BLOOM = replace(GPT, positions="alibi", embedding_norm=True)
QWEN = replace(
    LLAMA,
    head_dim=8,
    qk_norm=True,
    qkv_bias=True,
    tied=True,
    rotary_interleaved=True,
    rotary_fraction=0.5,
    sliding_window=5,
    full_attention_layers=(1,),
    rope_scaling=RopeScaling("llama3", 4.0),
)
MIXTRAL = replace(
    LLAMA,
    experts=Experts(4, 2, 6),
    block_pattern=pattern_of(["attention"], ["experts"]),
    balancing=Balancing(aux_loss=0.01, seq_aux_loss=0.02, samples=4, z_loss=1e-3),
)
DEEPSEEK = replace(
    LLAMA,
    num_kv_heads=6,
    head_dim=10,
    latent=Latent(12, 8, 4, 7, norm_eps=LLAMA.norm_eps),
    experts=Experts(8, 4, 6, "sigmoid", True, 2.5, 4, 2, 2, bias=True, shared_width=10, shared_gate=True),
    block_pattern=pattern_of(["latent"] * 4, ["mlp", "experts", "experts", "experts"]),
    balancing=Balancing(seq_aux_loss=1e-4, bias_rate=0.01),
    rope_scaling=RopeScaling("yarn", 40.0, 4096, attention_factor=1.0),
    score_scale=(1 + 0.1 * math.log(40)) ** 2 / math.sqrt(10),
    prediction_depths=2,
    prediction_loss=0.3,
)
GPT_OSS = replace(
    LLAMA,
    **dict.fromkeys(NO_BIASES, True),
    experts=Experts(4, 2, 6, groups=2, top_groups=1, group_best=2),
    block_pattern=MIXTRAL.block_pattern,
    activation="quick_gelu",
    activation_clamp=0.7,
    glu_offset=1.0,
    sinks="learned",
    rope_scaling=RopeScaling("yarn", 32.0, 64, attention_factor=1 + 0.1 * math.log(32), truncate=False),
    sliding_window=3,
    full_attention_layers=(1, 3),
)
GATED = replace(LLAMA, attention_gate=True, qk_norm=True, qkv_bias=True, sinks="zero", unrotated_layers=(1, 3))
SWITCH = replace(
    GPT,
    experts=Experts(4, 1, 6, normalized=False),
    block_pattern=pattern_of(["attention"] * 2, ["experts", "mlp"]),
    balancing=Balancing(global_aux_loss=0.1),
)
SCHEDULE = Schedule(lr=0.01, min_lr=0.001, style="cosine", warmup_samples=16, decay_samples=80, total_samples=80)
PROGRESS = Progress(
    iteration=5,
    consumed_samples=40,
    optimizer="adam",
    optimizer_steps=4,
    schedule=SCHEDULE,
    schedule_clock=32,
    seed=7,
    global_batch_size=8,
    seq_length=9,
    data_order="megatron",
)
FIXTURES = [
    *("bloom-deepspeed", "distopt-dist-llama", "distopt-torch-llama", "epfl-llama", "legacy-bert", "legacy-gpt2"),
    *("mcore-dist-bf16", "mcore-dist-llama", "mcore-torch-bf16", "mcore-torch-llama"),
]


def random_checkpoint(architecture, progress=PROGRESS, dtype=torch.float32, **fields):
    optimizer = progress and progress.optimizer and OptimizerConfig(optimizer=progress.optimizer)

    def kinds(spec):
        return treatment_of(optimizer, spec).kinds if optimizer and spec.role != "buffer" else ()

    generator = torch.Generator().manual_seed(0)
    pieces = by_name(
        piece_in_memory(name, Box.whole(spec.shape), torch.randn(spec.shape, generator=generator).to(dtype))
        for spec in model_tensors(architecture).values()
        for name in (spec.name, *(state_name(kind, spec.name) for kind in kinds(spec)))
    )
    return Checkpoint("anyshard", Path("memory"), architecture, pieces, progress, **fields)


def export(source, folder, to, **flags):
    """Convert, and open the result."""
    convert(source, folder, ConvertConfig(to=to, **{"make_vocab_size_divisible_by": 4} | flags))
    return open_megatron(folder)


def assert_same_tensors(found, expected):
    assert set(found.pieces) == set(expected.pieces)
    for name in expected.pieces:
        ours, theirs = found.read(name), expected.read(name)
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), name


class _WithoutMegatron(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("deepspeed."):
            return int if name.endswith("Enum") else argparse.Namespace
        return int if module.startswith("megatron.") else super().find_class(module, name)


def torch_load(path):
    """Read a trusted file with PyTorch's own code; enums become numbers, and DeepSpeed's objects namespaces."""
    module = types.ModuleType("pickle_module")
    module.Unpickler, module.load = _WithoutMegatron, pickle.load
    return torch.load(path, pickle_module=module, weights_only=False)


def rewrite(folder, change, pattern="*/mp_rank_*/model_optim_rng.pt", **save_options):
    """Let `change` edit the contents of each rank's file."""
    for path in sorted(folder.glob(pattern)):
        saved = torch_load(path)
        change(saved)
        torch.save(saved, path, **save_options)


def tensors_in(value, path=()):
    """Yield every tensor in nested dicts and lists with its path."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, (*path, key))


def dist_tensors(folder):
    """Read a torch_dist folder with PyTorch's own loader, and return its tensors and the keys of its other entries."""
    import torch.distributed.checkpoint as dcp

    reader = dcp.FileSystemReader(folder)
    listed = reader.read_metadata().state_dict_metadata
    tensors = {k: torch.empty(v.size, dtype=v.properties.dtype) for k, v in listed.items() if hasattr(v, "size")}
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors, set(listed) - set(tensors)
