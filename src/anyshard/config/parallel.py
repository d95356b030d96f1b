"""The flags of the layout. None of them changes a result.

Their tags: `process` flags hold for as long as the processes live, and `training` flags mean nothing without a backward
pass. `grid`, `stages` and `schedule` say how the model is split. The planner sets those three, and also `memory`,
`zero` and `recompute`, and turns `offload` on where nothing else fits.
"""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal

from anyshard.config.fields import Section, defaults_tagged, flag
from anyshard.errors import InputError

ScheduleName = Literal["1f1b", "gpipe", "interleaved", "zero-bubble", "varuna"]
_process, _stages = partial(flag, tags=("process",)), partial(flag, tags=("stages",))
_zero = partial(flag, tags=("zero", "training"))
_recompute = partial(flag, tags=("recompute", "training"))


@dataclass(frozen=True)
class ParallelConfig(Section):
    """Layout and execution"""

    tensor_model_parallel_size: int = flag(1, "Ranks that share each layer.", aliases=("tp",), low=1, tags=("grid",))
    pipeline_model_parallel_size: int = flag(
        1, "Ranks that share the stack of layers.", aliases=("pp",), low=1, tags=("grid",)
    )
    nproc_per_node: int | None = _process(
        None, "Local processes. Default: TP x CP x PP, or as many as --ep needs; the rest are replicas.", low=1
    )
    micro_batch_size: int | None = flag(None, "Most samples per pass. Default: chosen to fit.", low=1, tags=("memory",))
    sequence_parallel: bool = flag(False, "Share out the tokens between tensor-parallel regions.", tags=("memory",))
    use_distributed_optimizer: bool = _zero(False, "Share out the optimizer's state over the replicas: --zero-stage 1.")
    pipeline_schedule: ScheduleName | None = flag(
        None, "Default: 1f1b, or interleaved with virtual stages.", tags=("schedule", "training")
    )
    num_layers_per_virtual_pipeline_stage: int | None = _stages(None, "Interleave stages of this many layers.", low=1)
    num_virtual_stages_per_pipeline_rank: int | None = _stages(None, "Interleave this many stages per rank.", low=1)
    layer_split: tuple[int, ...] = _stages((), "Layers of each stage, such as 17,13. Default: balanced by cost.", low=0)
    decoder_first_pipeline_num_layers: int | None = _stages(None, "Layers of the first pipeline rank.", low=0)
    decoder_last_pipeline_num_layers: int | None = _stages(None, "Layers of the last pipeline rank.", low=0)
    recompute_granularity: Literal["full", "selective", "none"] | None = _recompute(
        None, "Compute whole blocks, or only norms and activation functions, again in the backward pass."
    )
    recompute_activations: bool = _recompute(False, "Short for --recompute-granularity selective.")
    recompute_method: Literal["uniform", "block"] | None = _recompute(
        None, "uniform: all blocks, in groups of --recompute-num-layers. block: only that many of each stage."
    )
    recompute_num_layers: int = _recompute(1, "See --recompute-method.", low=1)
    overlap_grad_reduce: bool = flag(True, "Reduce gradient buckets during the backward pass.", tags=("training",))
    overlap_param_gather: bool = flag(True, "Gather updated weights during the next forward pass.", tags=("training",))
    tp_comm_overlap: bool = flag(
        True, "Reduce input gradients while the weight gradient is computed.", tags=("training",)
    )
    overlap_p2p_communication: bool = flag(True, "Post pipeline receives early.")
    ddp_bucket_size: int = flag(8_000_000, "Elements in a gradient bucket.", low=1, tags=("training",))
    device: Literal["auto", "cpu", "cuda"] = _process("auto", "auto takes GPUs where there are some.")
    distributed_backend: Literal["nccl", "gloo"] | None = _process(None, "Default: NCCL if each rank has its own GPU.")
    distributed_timeout_minutes: float = _process(10.0, "Longest wait for another rank.", low=0.01)
    threads: int | None = _process(
        None, "CPU threads per process. Default: the cores, shared out; 1 with --bitwise.", low=1
    )
    compile: bool = flag(False, "Fuse what lies between the products with torch.compile, where no Triton kernel does.")
    deterministic_mode: bool = _process(False, "On GPUs, use only kernels that repeat their results exactly.")
    kernels: Literal["auto", "reference", "triton"] = flag(
        "auto", "auto takes the device's fastest, reference is plain PyTorch, and triton forces the Triton kernels."
    )
    _: KW_ONLY
    context_parallel_size: int = flag(
        1, "Ranks that share the tokens of each row.", aliases=("cp",), low=1, tags=("grid",)
    )
    expert_model_parallel_size: int = flag(
        1, "Ranks of a pipeline stage that share out its experts.", aliases=("ep",), low=1, tags=("grid",)
    )
    zero_stage: int | None = _zero(
        None, "Shard over the replicas: 1 the optimizer's state, 2 the gradients too, 3 the weights too.", low=0, high=3
    )
    fsdp: bool = _zero(False, "Short for --zero-stage 3.")
    shard_size: int | None = flag(
        None,
        "Shard within groups of this many replicas, and copy across them. Default: all.",
        low=1,
        tags=("training",),
    )
    keep_gathered: bool | None = flag(
        None,
        "At ZeRO stage 2 or 3, gather weights and reduce gradients once a step, not once a micro-batch. "
        "Default: in a pipeline, if the memory allows.",
        tags=("training",),
    )
    optimizer_cpu_offload: bool = flag(
        False, "Keep master weights and the optimizer's state in host memory.", tags=("offload", "training")
    )
    activation_cpu_offload: bool = flag(
        False, "Keep activations in host memory until the backward pass.", tags=("offload", "training")
    )
    bitwise: bool = _process(
        False, "Give the same bits under every PP, DP, schedule, recomputation, ZeRO stage and offloading."
    )

    def check(self) -> None:
        self.at_most_one("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")
        if len(self.layer_split) % self.pp:
            raise InputError(
                f"--layer-split names {len(self.layer_split)} stages; give one for each of --pp {self.pp}, "
                "or a multiple of that to interleave."
            )

    def check_processes(self) -> None:
        """For a job whose processes all run this layout."""
        if self.nproc_per_node and self.nproc_per_node % self.ranks_per_copy:
            raise InputError(
                f"--nproc-per-node {self.nproc_per_node} is no multiple of --tp {self.tp} x --pp {self.pp}; "
                "change one of them."
            )

    @property
    def tp(self) -> int:
        return self.tensor_model_parallel_size

    @property
    def pp(self) -> int:
        return self.pipeline_model_parallel_size

    @property
    def cp(self) -> int:
        return self.context_parallel_size

    @property
    def ep(self) -> int:
        return self.expert_model_parallel_size

    @property
    def fewest_ranks(self) -> int:
        """Those that allow all the sizes. So does any multiple of them."""
        return self.pp * math.lcm(self.tp * self.cp, self.ep)

    @property
    def ranks_per_copy(self) -> int:
        """The ranks that hold the weights once. The job's are a multiple of them."""
        return self.tp * self.pp

    @property
    def ranks_per_replica(self) -> int:
        """The ranks that work on the same samples, if the job has enough for --cp."""
        return self.ranks_per_copy * self.cp

    @property
    def deterministic(self) -> bool:
        return self.deterministic_mode or self.bitwise

    @property
    def zero(self) -> int:
        """The ZeRO stage."""
        return 3 if self.fsdp else max(self.zero_stage or 0, int(self.use_distributed_optimizer))

    def shards(self, copies: int, apart: int = 1) -> int:
        """Return how many copies of the weights share one state: the most up to --shard-size that divide them.

        apart: only every so-manyth replica has a copy, as with experts.
        """
        return largest_divisor(copies, self.shard_size and max(self.shard_size // apart, 1)) if self.zero else 1

    @property
    def recompute(self) -> str | None:
        granularity = self.recompute_granularity or ("selective" if self.recompute_activations else None)
        return None if granularity == "none" else granularity


def largest_divisor(number: int, most: int | None) -> int:
    return next(size for size in range(min(most or number, number), 0, -1) if number % size == 0)


UNSPLIT = defaults_tagged(ParallelConfig, "grid", "stages", "schedule")
"""The flags under which every rank is a replica."""
PLANNED = UNSPLIT | defaults_tagged(ParallelConfig, "memory", "zero", "recompute") | {"nproc_per_node": None}
"""The flags that the planner replaces, at their defaults."""
