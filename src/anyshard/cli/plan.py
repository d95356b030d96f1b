"""anyshard plan"""

import gc
import json
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anyshard.cli.usage import Usage, print_help, wants_help
from anyshard.config.flags import argv_layers, normalize, take_flags
from anyshard.config.parallel import ParallelConfig, largest_divisor
from anyshard.config.planner import PlanOptions
from anyshard.config.train import TrainConfig
from anyshard.cost.machine import Machine
from anyshard.errors import InputError
from anyshard.launch.planning import describe_job
from anyshard.planner import display
from anyshard.planner.candidates import Fixed
from anyshard.planner.choice import Recompute
from anyshard.planner.machines import described_machine
from anyshard.planner.profile import Profile, check_writable, read_profile
from anyshard.planner.search import Plan
from anyshard.terminal import warn

if TYPE_CHECKING:
    from anyshard.planner.job import Job

USAGE = Usage(
    "plan (--profile-file FILE | TRAIN_FLAGS) --devices N [--memory-gib G] [FLAGS]",
    (PlanOptions,),
    borrowed={"profile_file", "memory_gib", "peak_tflops", "gpus_per_node"},
)


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    options, rest = take_flags(PlanOptions, argv)
    config = TrainConfig.from_argv(rest)
    devices = options.devices or config.parallel.nproc_per_node
    if not devices:
        raise InputError("plan needs --devices, the number of devices to plan for.")
    if options.timeline:
        check_writable(Path(options.timeline))
        display.check_can_draw("--timeline")
    from anyshard.planner.choose import as_flags_say
    from anyshard.planner.job import given_layout_flags

    profile = read_profile(config.planner.profile_file) if config.planner.profile_file else None
    job = _job(config, profile, devices)
    machine = as_flags_say(described_machine(options, config, job.model.dtype, profile), config)
    gc.freeze()  # The search makes millions of tuples, and each collection would walk all of PyTorch's objects.
    plans = job.plans(
        machine, devices, profile, _fixed(config.parallel, rest, devices), None if options.json else options.top
    )
    if (used := plans[0].choice.layout.world_size) < devices:
        warn(f"no layout fits {devices} devices; these plans use {used}.")
    overruled = {*given_layout_flags(config.parallel), *(profile.layout_flags if profile else ())}
    if options.json:
        print(json.dumps([display.as_json(plan, job.kept_flags, overruled) for plan in plans]))
    else:
        _print(job, machine, plans, overruled, measured=profile is not None)
    if options.timeline:
        display.draw_timeline(plans[0].timeline(), f"{job.name}, {plans[0].choice.layout}", Path(options.timeline))
    return 0


def _job(config: TrainConfig, profile: Profile | None, devices: int) -> "Job":
    loads = config.checkpoint.load and not (profile and profile.needs_script)
    if config.model.hf_model or config.model.num_layers or loads:
        return describe_job(config, devices)
    if profile is None:
        raise InputError("plan needs a model; give --profile-file, --hf-model, --load or a new model's flags.")
    from anyshard.planner.profiled import profiled_job

    return profiled_job(config, profile)


def _fixed(parallel: ParallelConfig, argv: Sequence[str], devices: int) -> Fixed:
    """A flag that is given at its default value, such as --tp 1, also counts."""
    given = {normalize(name) for layer in argv_layers(argv) for name in layer}
    recompute = Recompute(parallel.recompute, parallel.recompute_method, parallel.recompute_num_layers)
    cp = largest_divisor(max(1, devices // parallel.ranks_per_copy), parallel.cp)
    if cp < parallel.cp:
        warn(f"{devices} devices do not allow --cp {parallel.cp}; planning for {cp}.")
    return Fixed(
        tp=parallel.tp if parallel.tp > 1 or given & {"tp", "tensor_model_parallel_size"} else None,
        pp=parallel.pp if parallel.pp > 1 or given & {"pp", "pipeline_model_parallel_size"} else None,
        cp=cp if parallel.cp > 1 or given & {"cp", "context_parallel_size"} else None,
        ep=parallel.ep if parallel.ep > 1 or given & {"ep", "expert_model_parallel_size"} else None,
        micro_batch_size=parallel.micro_batch_size,
        schedule=parallel.pipeline_schedule,
        zero=(parallel.zero,) if parallel.zero or given & {"use_distributed_optimizer", "zero_stage"} else Fixed.zero,
        sequence_parallel=parallel.sequence_parallel if "sequence_parallel" in given else None,
        recompute=recompute if parallel.recompute or parallel.recompute_granularity else None,
    )


def _print(job: "Job", machine: Machine, plans: list[Plan], overruled: Collection[str], measured: bool) -> None:
    from rich.console import Console

    best, console = plans[0], Console(highlight=False, soft_wrap=True)
    devices, source = best.choice.layout.world_size, "measured" if measured else "estimated"
    where = f"{devices} processes on {machine.name}" if machine.on_cpu else f"{devices} x {machine.name}"
    length = job.model.seq_length
    batch = f"{job.global_batch_size} x {length} tokens" if length else f"{job.global_batch_size} samples"
    flags = [display.flags_of(plan, job.kept_flags, overruled) for plan in plans]
    lines = [
        f"{job.name}, {batch} a step in {job.model.dtype}",
        f"{where}, up to {machine.memory_limit(devices) / 2**30:.3g} GiB each ({source})",
        "",
        display.table(plans, length and job.global_batch_size * length),
        "",
        *(f"{number:>2}  {shlex.join(words)}" for number, words in enumerate(flags, 1)),
        "",
    ]
    console.print("\n".join(lines), markup=False, emoji=False)
    piped = next((number for number, plan in enumerate(plans) if plan.choice.layout.pp > 1), 0)
    console.print(f"A step of plan {piped + 1}:")
    console.print(display.text_timeline(plans[piped].timeline(), max(20, min(console.width, 160) - 8)))
