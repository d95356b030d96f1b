"""The few lines that describe a run at its start."""

from pathlib import Path

from anyshard.layout.tensors import count_parameters
from anyshard.training.plan import RunPlan
from anyshard.training.task_plan import TaskPlan


def summarize(plan: RunPlan, device_type: str, backend: str) -> list[str]:
    execution, parallel, progress = plan.execution, plan.config.parallel, plan.progress
    layout, stored = execution.layout, plan.origin.checkpoint
    start = "new weights"
    if stored and stored.pieces:
        given = plan.config.checkpoint.load or plan.config.checkpoint.pretrained_checkpoint
        loaded = given and stored.path.resolve().is_relative_to(Path(given).resolve())
        name = plan.config.model.hf_model if stored.format == "hf" and not loaded else None
        start = f"weights of {name or stored.path}"
        if plan.origin.progress and plan.trains:
            start = f"resuming {stored.path} ({stored.format}, {stored.layout}) after step {progress.iteration}"
    where = f"{device_type} over {backend}" if layout.world_size > 1 else device_type
    precision = plan.config.precision.dtype_name + (" with FP8" if plan.config.precision.uses_fp8 else "")
    ways = [f"{layout} on {where}", precision, f"micro-batch {execution.micro_batch_size}"]
    if layout.num_stages > 1:
        schedule = parallel.pipeline_schedule or ("interleaved" if layout.virtual > 1 else "1f1b")
        parts = "sections" if isinstance(plan, TaskPlan) else "layers"
        ways.append(f"{schedule} over {parts} {'+'.join(map(str, layout.layer_split))}")
    ways += ["sequence parallel"] * (parallel.sequence_parallel and layout.tp > 1)
    ways += ["distributed optimizer"] * (parallel.use_distributed_optimizer and layout.dp > 1)
    ways += [f"{parallel.recompute} recomputation"] * bool(parallel.recompute)
    rows = [
        ("model", _model(plan)),
        ("start", start),
        ("layout", ", ".join(ways)),
        ("kernels", plan.kernels.describe()),
    ]
    if plan.trains:
        rows.append(("memory", f"about {execution.memory_bytes / 2**30:.2f} GiB per process"))
    rows += [("data" if index == 0 else "", line) for index, line in enumerate(plan.data.summary)]
    if plan.trains:
        size, per_sample = plan.batch_sizes.final, plan.data.examples_per_sample
        examples = f", about {size * per_sample:.1f} examples" if per_sample else ""
        epochs = plan.batch_sizes.samples_after(0, plan.last_iteration) / max(plan.data.samples_per_epoch, 1)
        batch = f"{size} samples" if isinstance(plan, TaskPlan) else f"{size} x {progress.seq_length} tokens"
        steps = f"{plan.last_iteration} ({epochs:.2f} epochs), each of {batch}{examples}"
        rows.append(("steps", steps))
    return [f"{title:<8}{text}" for title, text in rows]


def _model(plan: RunPlan) -> str:
    if isinstance(plan, TaskPlan):
        sections, parameters = plan.describe_model()
        return f"{plan.model.name}, {_count(parameters)} parameters, {sections}"
    a = plan.architecture
    return (
        f"{a.family or 'transformer'}, {_count(count_parameters(a))} parameters, {a.num_layers} layers of "
        f"{a.hidden_size}, {a.num_heads} heads ({a.num_kv_heads} key-value), vocabulary {a.vocab_size}"
    ) + (f", LoRA rank {a.lora.rank}" if a.lora else "")


def _count(number: int) -> str:
    unit, letter = next(((u, letter) for u, letter in ((1e9, "B"), (1e6, "M"), (1e3, "K")) if number >= u), (1, ""))
    return f"{number / unit:.1f}{letter}"
