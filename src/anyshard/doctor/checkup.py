"""All the checks, in order, on one rank. They write nothing but the cache of tokenized data."""

import contextlib
import time
import zlib
from collections.abc import Iterator

import torch

from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.train import TrainConfig
from anyshard.data.dataset import check_paths
from anyshard.doctor.disks import check_cache, check_saves
from anyshard.doctor.finding import Finding, in_bytes
from anyshard.doctor.machines import check_devices, check_links
from anyshard.doctor.rehearsal import check_layout
from anyshard.layout.boxes import share
from anyshard.run.execution import Hardware
from anyshard.run.exports import check_export_folders, check_exports
from anyshard.run.kernel_choice import with_kernels
from anyshard.run.origin import Origin, first_usable
from anyshard.run.plan import RunPlan, plan_run
from anyshard.training.start import agreed_origins, hardware_of

_SAMPLES_READ = 64
_MANY_EPOCHS = 4


def examine_run(config: TrainConfig) -> Iterator[tuple[int, Finding]]:
    """Yield this process's rank with each finding. All ranks get the same verdicts, except about their own disks."""
    with contextlib.closing(World(config.parallel)) as world:
        yield from ((world.rank, finding) for finding in _findings(config, world))


def _findings(config: TrainConfig, world: World) -> Iterator[Finding]:
    devices = list(check_devices(world, getattr(torch, config.precision.dtype_name)))
    yield from devices
    if any(finding.verdict == "failed" for finding in devices):
        return
    yield from check_cache(config)
    hardware, warnings = hardware_of(world), list[str]()

    def planned(origin: Origin) -> RunPlan:
        check_exports(plan := plan_run(config, origin.checked(world.rank, world.size), hardware))
        return plan

    world.host.together(lambda: check_paths(config.data))
    world.host.together(lambda: check_export_folders(config))
    origins = agreed_origins(config, world.host, warnings.append)
    plan = first_usable(origins, lambda origin: world.host.together(lambda: planned(origin)), warnings.append)
    plan = with_kernels(plan, world.device, world.host)
    yield from (Finding("start", "warning", text) for text in warnings)
    yield from check_saves(plan, world.host)
    yield _start(plan)
    yield from (Finding("start", "ok", note) for note in plan.notes)
    yield from (Finding("start", "warning", text) for text in plan.warnings)
    yield from (Finding("data", "ok", line) for line in plan.data.summary)
    yield Finding("kernels", "ok", plan.kernels.describe())
    yield from (Finding("kernels", "warning", text) for text in plan.kernels.warnings)
    yield from _check_data(plan, world.host)
    yield _check_memory(plan, hardware)
    yield from check_links(world, plan.execution.layout)
    yield from check_layout(plan, world)


def _start(plan: RunPlan) -> Finding:
    stored, steps = plan.origin.checkpoint, f"steps {plan.progress.iteration + 1} to {plan.last_iteration}"
    source = "new weights" if stored is None else f"{'' if plan.origin.progress else 'the weights of '}{stored.path}"
    left = steps if plan.last_iteration > plan.progress.iteration else "no step is left to take"
    return Finding("start", "ok", f"{left}, from {source}")


def _check_memory(plan: RunPlan, hardware: Hardware) -> Finding:
    needed, present = plan.execution.memory_bytes, hardware.memory_per_rank
    text = f"the fullest rank needs about {in_bytes(needed)} of {in_bytes(present)}"
    if needed <= 0.9 * present:
        return Finding("memory", "ok", text)
    return Finding("memory", "failed" if needed > present else "warning", f"{text}; see what `anyshard plan` offers.")


def _check_data(plan: RunPlan, ranks: Group) -> Iterator[Finding]:
    """Read samples from all over the rest of the run, the same ones on every rank."""
    samples, first = plan.data.train, plan.progress.consumed_samples
    count = plan.batch_sizes.samples_after(first, plan.last_iteration - plan.progress.iteration) - first
    if samples is None or not count:
        return
    parts = min(count, _SAMPLES_READ)
    started = time.perf_counter()
    read = ranks.together(lambda: [samples[first + share(count, parts, part).start] for part in range(parts)])
    seconds, rows = time.perf_counter() - started, [row for sample in read for row in sample.rows]
    sums = ranks.gather_json(zlib.crc32(b"".join(row.tokens.tobytes() + row.labels.tobytes() for row in rows)))
    if strangers := [rank for rank, value in enumerate(sums) if value != sums[0]]:
        text = f"rank {strangers[0]} reads other samples than rank 0; give all hosts the same files and tokenizer."
        yield Finding("data", "failed", text)
        return
    positions = sum(len(row.tokens) for row in rows)
    real = sum(int((row.segment_ids != 0).sum()) for row in rows) / positions
    scored = sum(int((row.loss_weights != 0).sum()) for row in rows) / positions
    text = f"{parts} samples from all over the run load in {1e3 * seconds / parts:.2g} ms each, alike on all ranks"
    yield Finding("data", "ok", f"{text}; {real:.0%} of positions hold tokens and {scored:.0%} are scored")
    if (epochs := (first + count) / max(plan.data.samples_per_epoch, 1)) > _MANY_EPOCHS:
        yield Finding("data", "warning", f"the run sees each sample {epochs:.1f} times.")
    if not (plan.data.valid and plan.config.run.eval_iters):
        yield Finding("data", "warning", "nothing is held out, so overfitting will not show; give --split.")
