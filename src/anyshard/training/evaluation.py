"""Measuring a model on a set of samples."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from anyshard.comm.world import World
from anyshard.config.train import TrainConfig
from anyshard.data.dataset import check_paths
from anyshard.data.sample import Samples
from anyshard.errors import InputError
from anyshard.training.engine import Engine
from anyshard.training.loader import micro_batches
from anyshard.training.objectives import Objective
from anyshard.training.plan import RunPlan
from anyshard.training.preferences import start_objective
from anyshard.training.report.reporter import Reporter
from anyshard.training.start import start_run


def evaluate_set(
    plan: RunPlan,
    engine: Engine,
    objective: Objective,
    samples: Samples,
    numbers: Sequence[int],
    loading: Callable[[Callable[[], Any]], Any],
) -> dict[str, float]:
    """Count each numbered sample once, however unevenly they fall on the replicas. `loading` runs each round's load."""
    size, layout = plan.execution.micro_batch_size, engine.mesh.layout
    per_round = size * layout.dp * 4 * layout.pp
    rounds = (
        loading(functools.partial(micro_batches, samples, numbers[start : start + per_round], engine.mesh, size))
        for start in range(0, len(numbers), per_round)
    )
    return engine.evaluate(rounds, objective)


def evaluate_everything(config: TrainConfig) -> dict[str, float] | None:
    """Make one pass over the held-out data, or else over all. Returns the metrics on rank 0, and None on the others."""
    config = for_evaluation(config)
    with contextlib.closing(World(config.parallel)) as world:
        reporter, results = Reporter(config.log, world), dict[str, float]()
        world.host.together(lambda: check_paths(config.data))
        plan, engine = start_run(config, world, reporter.warn, reporter.announce, whole=True)
        with contextlib.closing(engine.mesh), contextlib.ExitStack() as resources:
            objective, _ = start_objective(plan, engine, world, resources)
            capped = config.data.holds_out or config.was_given("eval_iters")
            for name, samples in plan.data.valid.items():
                count = min(len(samples), plan.samples_per_validation) if capped else len(samples)
                if count < len(samples) and plan.progress.data_order != "megatron":
                    reporter.warn(
                        f"--eval-iters stops at {count:,} of {len(samples):,} samples; see --full-validation."
                    )
                metrics = evaluate_set(plan, engine, objective, samples, range(count), world.host.together)
                perplexity = math.exp(min(metrics.get("lm_loss", metrics["loss"]), 700))
                metrics = {"loss": metrics["loss"], "perplexity": perplexity, **metrics}
                # Of several named sets, the first also stands at the top.
                results = (results or metrics) | {f"{name}/{key}": value for key, value in metrics.items() if name}
        return results if world.rank == 0 else None


def for_evaluation(config: TrainConfig) -> TrainConfig:
    if not (config.checkpoint.load or config.model.hf_model):
        raise InputError("there is no model to evaluate; give --load or --hf-model.")
    if not (config.run.eval_iters or config.run.full_validation):
        # A line of `train` turns validation off so, which cannot be what this command is asked for.
        config = config.replace(full_validation=True)
    if config.checkpoint.load:
        config = config.replace(save=None, async_save=False, keep_last=None, keep_best=False)
    return config.replace(export_hf=None, export_peft=None)
