"""What `anyshard eval` does on one rank."""

import contextlib
import functools
import math

from anyshard.comm.world import World
from anyshard.config.train import TrainConfig
from anyshard.data.dataset import check_paths
from anyshard.errors import InputError
from anyshard.run.plan import plan_run
from anyshard.training.benchmarks import Benchmarks
from anyshard.training.report.reporter import Reporter
from anyshard.training.start import start_run
from anyshard.training.supervised import evaluate_set, start_objective


def evaluate_everything(config: TrainConfig) -> dict[str, float] | None:
    """Make one pass over the held-out data, or else over all, and run any benchmarks. Only rank 0 gets metrics."""
    config = for_evaluation(config)
    with contextlib.closing(World(config.parallel)) as world:
        reporter, results = Reporter(config.log, world), dict[str, float]()
        world.host.together(lambda: check_paths(config.data))
        benchmarks = Benchmarks(config, world, reporter.warn) if config.benchmarks.task_names else None
        if benchmarks and only_benchmarks(config):
            results = benchmarks.of_stored(config)
            return results if world.rank == 0 else None
        plan, engine = start_run(
            config, world, reporter.warn, reporter.announce, functools.partial(plan_run, whole=True)
        )
        with contextlib.closing(engine.mesh), contextlib.ExitStack() as resources:
            if benchmarks:
                benchmarks.check(plan.config, plan.model.architecture, plan.tokenizer)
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
            results |= benchmarks.of_engine(plan.config, engine) if benchmarks else {}
        return results if world.rank == 0 else None


def only_benchmarks(config: TrainConfig) -> bool:
    return bool(config.benchmarks.task_names) and not (config.data.has_paths or config.data.mock_data)


def for_evaluation(config: TrainConfig) -> TrainConfig:
    if not (config.checkpoint.load or config.model.hf_model):
        raise InputError("there is no model to evaluate; give --load or --hf-model.")
    if config.run.dry_run and only_benchmarks(config):
        raise InputError("--dry-run needs --data-path; to try the tasks, give --lm-eval-limit 1 instead.")
    if not (config.run.eval_iters or config.run.full_validation):
        # A line of `train` turns validation off so, which cannot be what this command is asked for.
        config = config.replace(full_validation=True)
    if config.checkpoint.load:
        config = config.replace(save=None, async_save=False, keep_last=None, keep_best=False)
    return config.replace(export_hf=None, export_peft=None)
