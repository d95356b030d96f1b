"""Scale on paper: one rank of a 70B Llama on 1,024 devices, with meta tensors and a fake process group."""

import resource
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.config.optimizer import OptimizerConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.engine.engine import Engine
from anyshard.kernels.reference import REFERENCE
from anyshard.layout.reshard import plan_reshard
from anyshard.model.tensors import count_parameters
from anyshard.model.transformer import Transformer
from anyshard.pipeline.schedules import actions_of_rank
from benchmarks.placing import placed_weights

RANK, WORLD = 333, 1024
LLAMA_70B = Architecture(
    *(80, 8192, 28672, 64, 8, 128, 128256, 8192),
    **dict.fromkeys(("qkv_bias", "attention_output_bias", "mlp_bias", "tied"), False),
    norm="rmsnorm",
    activation="silu",
    gated=True,
    positions="rope",
)


def main() -> None:
    started = time.perf_counter()
    dist.init_process_group("fake", rank=RANK, world_size=WORLD, store=FakeStore())
    config = ParallelConfig(8, 8, sequence_parallel=True, use_distributed_optimizer=True)
    before = Transformer(LLAMA_70B, 8192).layout(config, WORLD)
    after = Transformer(LLAMA_70B, 8192).layout(ParallelConfig(4, 16), WORLD // 2)
    mesh = Mesh(before, torch.device("meta"), backend="fake", sharding=config)
    engine = Engine(Transformer(LLAMA_70B, 8192, "bfloat16"), mesh, config, OptimizerConfig(), REFERENCE)
    actions = actions_of_rank("1f1b", before.pp, before.virtual, 128, mesh.at.pp)
    moves = plan_reshard(placed_weights(LLAMA_70B, before), placed_weights(LLAMA_70B, after))
    seconds, memory = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    held = sum(part.box.numel for part in engine.weights())
    own = sum(RANK in (move.source.rank, move.target.rank) for move in moves)
    print(f"{count_parameters(LLAMA_70B) / 1e9:.1f}B parameters, from {before} to {after}")
    print(f"rank {RANK}: {held / 1e9:.2f}B parameters, {len(actions)} actions, {own} of the job's {len(moves)} moves")
    print(f"{seconds:.1f} s, {memory:.2f} GiB")


if __name__ == "__main__":
    main()
