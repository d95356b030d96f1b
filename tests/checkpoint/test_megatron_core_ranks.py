"""Exports loaded by megatron-core's ranks and optimizers, and what those save in each of their formats.

Run as test_megatron_core_package.py. The optimizer's state is a function of the weights, so that state which lands on
the wrong weight shows on either side.
"""

import argparse
import importlib.util
import multiprocessing
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard.checkpoint.megatron.read import TRACKER, open_megatron
from anyshard.checkpoint.stored import piece_in_memory
from tests.support.megatron import (
    DEEPSEEK,
    GPT_OSS,
    MIXTRAL,
    assert_same_tensors,
    export,
    random_checkpoint,
    torch_load,
)
from tests.support.megatron_core import model_from, on_cpu

pytestmark = pytest.mark.slow
RANKS = 4
OF_WEIGHT = {"exp_avg": lambda weight: 2 * weight, "exp_avg_sq": torch.square}
# Megatron saves a bucket wrongly, or not at all, if it ends beside an embedding's copy at an odd multiple of 64.
# These widths and vocabularies avoid that.
EXPERTS = replace(DEEPSEEK.experts, count=4, groups=1, top_groups=1, shared_width=14)
SHORT = replace(DEEPSEEK, prediction_depths=1, experts=EXPERTS, vocab_size=40)
STACKED = replace(MIXTRAL, num_layers=2, vocab_size=40)
SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
CASES = {
    "deepseek, ETP below TP": (SHORT, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}, {}),
    "mixtral, ETP": (STACKED, {"tp": 2, "pp": 1, "ep": 2, "etp": 2}, {}),
    "legacy grouped": (
        STACKED,
        {"tp": 2, "pp": 1, "ep": 2, "etp": 2},
        {"moe_grouped_gemm": True},
    ),
    "biases, replicas": (replace(GPT_OSS, tied=True, vocab_size=48), {"tp": 1, "pp": 2, "ep": 2, "etp": 1}, {}),
    "no EP": (STACKED, {"tp": 2, "pp": 1, "ep": 1, "etp": 2}, {}),
}
FORMATS = {
    "ordinary": {},
    "dp_reshardable": {"use_distributed_optimizer": True},
    "fully_reshardable": {"use_distributed_optimizer": True, "dist_ckpt_optim_fully_reshardable": True},
}


def source_of(architecture):
    source = random_checkpoint(architecture)
    for name, (piece,) in list(source.pieces.items()):
        kind, _, weight = name.rpartition("/")
        if kind:
            source.pieces[name] = [piece_in_memory(name, piece.box, OF_WEIGHT[kind](source.read(weight)))]
    return source


def build(args):
    """Return this rank's model and its optimizers, whose state exists."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    sizes = {name: getattr(args, name) for name in SIZES.values()}
    model = model_from(args, **sizes)
    distributed = {"use_distributed_optimizer": args.use_distributed_optimizer}
    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(**distributed), model)
    chain = get_megatron_optimizer(OptimizerConfig(lr=args.lr, min_lr=args.min_lr, **distributed), [wrapped])
    for inner, weight in weights_in(chain):
        inner.state[weight] = {kind: torch.zeros_like(weight) for kind in OF_WEIGHT} | {"step": torch.tensor(4.0)}
    return model, chain


def weights_in(chain):
    inners = [link.optimizer for link in chain.chained_optimizers]
    return [(inner, weight) for inner in inners for group in inner.param_groups for weight in group["params"]]


def load_and_save(exported, out):
    from megatron.core import dist_checkpointing, parallel_state

    common = torch_load(exported / "common.pt")
    args, metadata = common["args"], common["content_metadata"]
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    model, chain = build(args)

    def sharded(metadata):
        weights = model.sharded_state_dict(metadata=metadata)
        return {"model": weights, "optimizer": chain.sharded_state_dict(weights, metadata=metadata)}

    loaded = dist_checkpointing.load(sharded(metadata), str(exported))
    model.load_state_dict(loaded["model"])
    with torch.no_grad():
        chain.load_state_dict(loaded["optimizer"])
    for inner, weight in weights_in(chain):
        assert all(torch.equal(inner.state[weight][kind], of(weight)) for kind, of in OF_WEIGHT.items())
        inner.state[weight]["step"] = torch.tensor(4.0)

    header = {name: common[name] for name in ("checkpoint_version", "iteration", "opt_param_scheduler")}
    header["args"] = argparse.Namespace(**{name: value for name, value in vars(args).items() if name != "anyshard"})
    for name, singleton in (("dist", False), ("singleton", True)):
        (folder := out / name / exported.name).mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(header | sharded(metadata | {"singleton_local_shards": singleton}), str(folder))
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if args.pipeline_model_parallel_size > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if args.expert_model_parallel_size > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    (folder := out / "ranks" / exported.name / name).mkdir(parents=True, exist_ok=True)
    if args.use_distributed_optimizer:
        chain.save_parameter_state(str(folder / "distrib_optim.pt"))
    if parallel_state.get_expert_data_parallel_rank() == 0:
        torch.save(
            header | {"model": model.state_dict(), "optimizer": chain.state_dict()}, folder / "model_optim_rng.pt"
        )


def cuda_name(tensor, *arguments, plain=torch.Tensor.type):
    """The distributed optimizer takes only tensors whose type has this name."""
    return plain(tensor, *arguments) if arguments else plain(tensor).replace("torch.", "torch.cuda.")


def on_each_rank(root):
    with multiprocessing.get_context("fork").Manager() as manager, pytest.MonkeyPatch.context() as patch:
        on_cpu(patch, ("empty", "zeros", "ones", "tensor"))
        from megatron.core import parallel_state
        from megatron.core.dist_checkpointing.strategies import filesystem_async
        from megatron.core.optimizer import DistributedOptimizer

        # Its own manager would outlive the rank.
        patch.setattr(filesystem_async, "_get_write_results_queue", manager.Queue)
        patch.setattr(torch.Tensor, "type", cuda_name)
        # It expects a fused Adam, which has no count for each parameter.
        fill = DistributedOptimizer._set_main_param_and_optimizer_states
        patch.setattr(
            DistributedOptimizer, fill.__name__, lambda *args: fill(*args[:2], {"step": torch.tensor(4.0)} | args[2])
        )
        for case, (_, sizes, _) in CASES.items():
            parallel_state.initialize_model_parallel(**{SIZES[name]: size for name, size in sizes.items()})
            for name in FORMATS:
                load_and_save(root / case / name / "export" / "iter_0000005", root / case / name)
            dist.barrier()
            parallel_state.destroy_model_parallel()


def test_megatron_core_resumes_exports_and_what_it_saves_is_read(tmp_path):
    if not importlib.util.find_spec("megatron"):
        pytest.skip("megatron-core is not installed")
    sources = {case: source_of(architecture) for case, (architecture, _, _) in CASES.items()}
    for (case, (_, sizes, flags)), (name, optimizer) in product(CASES.items(), FORMATS.items()):
        layout = {"expert_tensor_parallel_size" if axis == "etp" else axis: size for axis, size in sizes.items()}
        export(sources[case], tmp_path / case / name / "export", "megatron-dist", **layout | flags | optimizer)
    anyshard.spawn(on_each_rank, RANKS, tmp_path)
    for case, name, kind in product(CASES, FORMATS, ("dist", "singleton", "ranks")):
        (tmp_path / case / name / kind / TRACKER).write_text("5")
        back = open_megatron(tmp_path / case / name / kind)
        assert (back.unreadable_state, back.architecture) == (None, sources[case].architecture), back.path
        assert back.progress.optimizer_steps == 4
        assert_same_tensors(back, sources[case])
