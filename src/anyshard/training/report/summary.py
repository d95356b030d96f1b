"""The few lines that describe a run at its start."""

from anyshard.model.transformer import Transformer
from anyshard.optim.freezing import with_frozen
from anyshard.run.freezing import describe_frozen
from anyshard.run.param_groups import describe_groups
from anyshard.run.plan import RunPlan
from anyshard.store.paths import lies_in


def summarize(plan: RunPlan, device_type: str, backend: str) -> list[str]:
    execution, parallel, progress = plan.execution, plan.execution.parallel, plan.progress
    layout, stored = execution.layout, plan.origin.checkpoint
    start = "new weights"
    if stored and stored.pieces:
        given = plan.config.checkpoint.load or plan.config.checkpoint.pretrained_checkpoint
        loaded = given and lies_in(stored.path, given)
        name = plan.config.model.hf_model if stored.format in ("hf", "peft") and not loaded else None
        start = f"weights of {name or stored.path}"
        if plan.origin.progress and plan.trains:
            start = f"resuming {stored.path} ({stored.format}, {stored.layout}) after step {progress.iteration}"
    where = f"{device_type} over {backend}" if layout.world_size > 1 else device_type
    precision = plan.config.precision.dtype_name + (" with FP8" if plan.config.precision.uses_fp8 else "")
    ways = [f"{layout} on {where}", precision, f"micro-batch {execution.micro_batch_size}"]
    if layout.num_stages > 1:
        schedule = parallel.pipeline_schedule or ("interleaved" if layout.virtual > 1 else "1f1b")
        ways.append(f"{schedule} over stages of {'+'.join(map(str, layout.layer_split))}")
    if parallel.sequence_parallel and layout.tp > 1:
        ways.append("sequence parallel")
    if (shards := parallel.shards(layout.copies)) > 1:
        sharding = "distributed optimizer" if parallel.zero == 1 else f"ZeRO stage {parallel.zero}"
        sharding += f" in groups of {shards}" if shards < layout.copies else ""
        ways.append(sharding + (" (kept gathered)" if parallel.zero > 1 and parallel.keep_gathered else ""))
    if parallel.recompute:
        ways.append(f"{parallel.recompute} recomputation")
    switches = {
        "offloaded optimizer": parallel.optimizer_cpu_offload,
        "offloaded activations": parallel.activation_cpu_offload,
    }
    ways += [name for name, on in (switches | {"bitwise": parallel.bitwise}).items() if on]
    rows = [
        ("model", plan.model.describe()),
        *(plan.model.remarks() if isinstance(plan.model, Transformer) else ()),
        ("start", start),
        ("layout", ", ".join(ways)),
        *plan.remarks,
        ("kernels", plan.kernels.describe()),
    ]
    if plan.teacher:
        gib = plan.teacher.memory_bytes(parallel, plan.batch_sizes.final * (plan.model.seq_length or 1)) / 2**30
        rows.append(("teacher", f"{plan.teacher.describe()}; about {gib:.2f} GiB more per process"))
    if plan.trains:
        optimizer, specs = plan.config.optimizer, plan.model.tensors()
        if optimizer.frozen:
            rows.append(("frozen", describe_frozen(optimizer.frozen, specs)))
        if optimizer.ema_decay:
            rows.append(("average", f"of the weights, with decay {optimizer.ema_decay}"))
        groups = describe_groups(optimizer, with_frozen(optimizer.frozen, specs))
        rows += [("groups" if index == 0 else "", line) for index, line in enumerate(groups)]
        on_host = f", and {execution.host_bytes / 2**30:.2f} GiB on its host" if execution.host_bytes else ""
        rows.append(("memory", f"about {execution.memory_bytes / 2**30:.2f} GiB per process{on_host}"))
    rows += [("data" if index == 0 else "", line) for index, line in enumerate(plan.data.summary)]
    if plan.trains:
        size, per_sample = plan.batch_sizes.final, plan.data.examples_per_sample
        examples = f", about {size * per_sample:.1f} examples" if per_sample else ""
        epochs = plan.batch_sizes.samples_after(0, plan.last_iteration) / max(plan.data.samples_per_epoch, 1)
        batch = f"{size} x {plan.model.seq_length} tokens" if plan.model.seq_length else f"{size} samples"
        steps = f"{plan.last_iteration} ({epochs:.2f} epochs), each of {batch}{examples}"
        rows.append(("steps", steps))
    return [f"{title:<8}{text}" for title, text in rows]
