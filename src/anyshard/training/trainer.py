"""The training loop."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch.profiler import record_function

from anyshard.comm.world import World
from anyshard.config.train import TrainConfig
from anyshard.data.sample import Samples
from anyshard.errors import InputError
from anyshard.training.engine import Engine
from anyshard.training.evaluation import evaluate_set
from anyshard.training.live import TrainedModel
from anyshard.training.loader import Prefetcher
from anyshard.training.plan import RunPlan, plan_run
from anyshard.training.preferences import Dpo, start_objective
from anyshard.training.profiling import StepProfiler
from anyshard.training.relayout import follow_policy, moved, plan_relayout, release
from anyshard.training.report.reporter import Reporter
from anyshard.training.start import build_engine, start_run
from anyshard.training.stopping import Stopper
from anyshard.training.storage import Storage
from anyshard.training.supervision import SUPERVISOR, Planner, Supervisor
from anyshard.training.updates import Updater

Record = dict[str, Any]
Callback = Callable[["Trainer", Record], object]


class Trainer:
    """One rank of a run. In a job of several processes, all of them make the same calls in the same order.

    It joins the process group that the caller, torchrun or srun made, if there is one. Each callback gets every
    record of the metrics file, on every rank. Use it as a context manager, or call `close`.
    """

    _planner: Planner = staticmethod(plan_run)

    def __init__(self, config: TrainConfig | Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> None:
        config = config if isinstance(config, TrainConfig) else TrainConfig.from_dict(config)
        self._supervisor = SUPERVISOR.get(Supervisor())
        config = self._supervisor.admit(config)
        self.callbacks = list(callbacks)
        self._stopper = Stopper(config.run)
        with contextlib.ExitStack() as resources:
            self._world = resources.enter_context(contextlib.closing(World(config.parallel)))
            self._reporter = resources.enter_context(contextlib.closing(Reporter(config.log, self._world)))
            self._storage = resources.enter_context(contextlib.closing(Storage(config.checkpoint, self._world)))
            self._plan, self._engine = start_run(
                config,
                self._world,
                self._reporter.warn,
                self._announce,
                planner=self._supervisor.fitting(self._planner, self._world.host),
                load_others=lambda plan, engine: self._load_others(plan, engine, resources),
            )
            resources.callback(lambda: self._engine.mesh.close())
            self._progress = self._plan.progress
            self._updater = Updater(self.config)
            self._profiler = resources.enter_context(contextlib.closing(StepProfiler(config.log, self._world)))
            self._prefetcher: Prefetcher | None = None
            resources.callback(lambda: self._prefetcher.close() if self._prefetcher else None)
            self._validated_at: int | None = None
            self._reporter.open(self._plan)
            self._resources = resources.pop_all()

    @property
    def config(self) -> TrainConfig:
        return self._plan.config

    @property
    def iteration(self) -> int:
        """The steps done so far, those before a resume included."""
        return self._progress.iteration

    @property
    def finished(self) -> bool:
        return self.iteration >= self._plan.last_iteration

    @property
    def live_model(self) -> TrainedModel:
        """The weights being trained, as `WeightSync`, `Generator.like` and `stream_weights` take them."""
        return TrainedModel(lambda: self._engine, self._world, self._plan.tokenizer)

    def train(self) -> None:
        """Run until the end or a reason to stop, validating, saving and exporting as the flags say."""
        run, flags, reason = self.config.run, self.config.checkpoint, None
        with self._stopper.catching_signals():
            if self.iteration == 0 and self._progress.data_order != "megatron":
                self._validate()
            while not (self.finished or reason):
                self.step()
                if run.eval_interval and self.iteration % run.eval_interval == 0:
                    self._validate()
                due = flags.save and flags.save_interval and self.iteration % flags.save_interval == 0
                # The last checkpoint must record whether the closing validation finds it the best.
                if due and not (self.finished and flags.keep_best):
                    self._save_once()
                reason = self._stopper.reason(self.iteration, self._world.host)
            self._profiler.finish()
            self._updater.check_health(self.finished)
            if self.finished and reason != "signal":
                self._validate()
            if flags.save and self._plan.trains:
                self._save_once()
            self._storage.wait()
            if not self.finished:
                self._emit({"event": "stop", "iteration": self.iteration, "reason": reason})
            elif reason != "signal":
                self._test()
            if self.finished and flags.export_hf:
                self.export_hf(flags.export_hf)
            if self.finished and flags.export_peft:
                self.export_peft(flags.export_peft)

    def step(self) -> Record:
        """Train on the next global batch, and return the step's record."""
        plan, before = self._plan, self._progress
        if not plan.trains:
            raise InputError("this trainer was made with --skip-train; drop it to take steps.")
        if self._supervisor.wants_pause(self._world.host):
            self._save_once()
            self._storage.wait()
            self._emit({"event": "stop", "iteration": self.iteration, "reason": "launcher"})
        numbers = self._next_numbers(before.consumed_samples)
        record: Record = {"event": "skipped_data"}
        with self._profiler.step(before.iteration + 1):
            started = time.perf_counter()
            if before.iteration + 1 not in self.config.run.iterations_to_skip:
                record = self._learn(numbers)
            seconds = time.perf_counter() - started
        self._progress = dataclasses.replace(
            self._progress, iteration=before.iteration + 1, consumed_samples=numbers.stop
        )
        layout = plan.execution.layout
        record = {"iteration": self.iteration, **record, "consumed_samples": numbers.stop, "step_seconds": seconds}
        self._emit(record := record | {"tp": layout.tp, "pp": layout.pp, "dp": layout.dp} | self._extra_measures())
        if record.get("skipped"):
            self._emit({"event": "skipped_step", "iteration": self.iteration, "reason": "non-finite loss or gradient"})
        self._updater.check_health()
        return record

    def evaluate(self) -> dict[str, float]:
        """Validate now. Returns "valid_loss" and any other metric; a named set's keys start with "NAME/"."""
        results: dict[str, float] = {}
        count = self.config.run.eval_iters * self._plan.batch_sizes.final
        first = self._progress.consumed_valid_samples if self._progress.data_order == "megatron" else 0
        for name, samples in self._plan.data.valid.items() if count else ():
            numbers = [(first + index) % len(samples) for index in range(min(count, len(samples)))]
            metrics = self._measure(samples, numbers)
            record = {f"valid_{key}": value for key, value in metrics.items() if key != "tokens"}
            self._emit({"iteration": self.iteration, **record} | ({"set": name} if name else {}))
            results |= {f"{name}/{key}" if name else key: value for key, value in record.items()}
        if results and self._progress.data_order == "megatron":
            self._progress = dataclasses.replace(self._progress, consumed_valid_samples=first + count)
        return results

    def save(self, folder: str | Path | None = None) -> Path:
        """Write a checkpoint under `folder` (default: --save), and return its own folder."""
        path = self._storage.save(self._plan, self._engine, self._progress, folder)
        self._emit({"event": "save", "iteration": self.iteration, "path": str(path)})
        return path

    def export_hf(self, folder: str | Path) -> None:
        """Write a folder that transformers loads, in the precision that the run trains in."""
        self._storage.export_hf(self._plan, self._engine, Path(folder))
        self._emit({"event": "export", "iteration": self.iteration, "path": str(folder)})

    def export_peft(self, folder: str | Path) -> None:
        """Write the LoRA adapters as a folder that PEFT loads."""
        self._storage.export_peft(self._plan, self._engine, Path(folder))
        self._emit({"event": "export", "iteration": self.iteration, "path": str(folder)})

    def relayout(self, **layout_flags: Any) -> None:
        """Go on under other layout flags, such as `tp=2, pp=1`. The state moves from rank to rank, in memory."""
        started, old = time.perf_counter(), self._engine
        plan = plan_relayout(self._plan, self._world, layout_flags)
        for warning in set(plan.kernels.warnings) - set(self._plan.kernels.warnings):
            self._reporter.warn(warning)
        engine = moved(old, build_engine(plan, self._world), self._world)
        self._move_others(plan, engine)
        if self._prefetcher:
            self._prefetcher.close()
        self._plan, self._engine, self._prefetcher = plan, engine, None
        release(old)
        layout, seconds = plan.execution.layout, time.perf_counter() - started
        record = {"event": "relayout", "iteration": self.iteration, "seconds": seconds}
        self._emit(record | {"tp": layout.tp, "pp": layout.pp, "dp": layout.dp})

    def stop(self) -> None:
        """Have `train` save and return after the current step. One rank's call is enough."""
        self._stopper.requested = True

    def close(self) -> None:
        with self._resources:
            self._engine.settle()
            self._storage.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        # After an error the other ranks may be gone, so nothing more is waited for.
        self._resources.close() if kind else self.close()

    def _load_others(self, plan: RunPlan, engine: Engine, resources: contextlib.ExitStack) -> None:
        """Set up all that learning needs beside the model. It is called again if a checkpoint proves damaged."""
        self._objective, companions = start_objective(plan, engine, self._world, resources)
        self._storage.open(plan, companions)

    def _move_others(self, plan: RunPlan, engine: Engine) -> None:
        """Have what `_load_others` set up follow the model to a new engine."""
        if isinstance(self._objective, Dpo):
            follow_policy(self._objective.reference, plan, self._engine, engine, self._world, self._resources)

    def _measure(self, samples: Samples, numbers: Sequence[int]) -> dict[str, float]:
        return evaluate_set(self._plan, self._engine, self._objective, samples, numbers)

    def _learn(self, numbers: range) -> Record:
        """Update the model from the samples with these global numbers, and return what to report."""
        with record_function("anyshard.data"):
            batches = self._batches(numbers)
        self._progress, record = self._updater.update(
            self._engine, self._progress, batches, self._objective, len(numbers)
        )
        return record

    def _announce(self, plan: RunPlan) -> None:
        self._storage.check(plan)
        self._reporter.announce(plan)

    def _emit(self, record: Record) -> None:
        self._reporter.report(record, self._progress)
        for callback in self.callbacks:
            callback(self, record)
        self._supervisor.observe(record)

    def _next_numbers(self, consumed: int) -> range:
        return range(consumed, consumed + self._plan.batch_sizes.at(consumed))

    def _batches(self, numbers: range) -> list[Any]:
        plan = self._plan
        if self._prefetcher is None:
            assert plan.data.train is not None
            size, seed = plan.execution.micro_batch_size, self._progress.dropout_seed or 0
            self._prefetcher = Prefetcher(plan.data.train, self._engine.mesh, size, seed)
        then = self._next_numbers(numbers.stop) if self.iteration + 1 < plan.last_iteration else None
        return self._prefetcher.get(numbers, self.iteration, then)

    def _extra_measures(self) -> Record:
        log = self.config.log
        norm = {"params_norm": self._engine.weight_norm()} if log.log_params_norm else {}
        return norm | ({"num_zeros": self._engine.zeros_in_gradient()} if log.log_num_zeros_in_grad else {})

    def _validate(self) -> None:
        if self._validated_at == self.iteration and self._progress.data_order != "megatron":
            return
        self._validated_at, best = self.iteration, self._progress.best_valid_loss
        loss = next((value for key, value in self.evaluate().items() if key.endswith("valid_loss")), None)
        if (
            self.config.checkpoint.keep_best
            and self._plan.trains
            and loss is not None
            and (best is None or loss < best)
        ):
            self._progress = dataclasses.replace(self._progress, best_valid_loss=loss, best_iteration=self.iteration)
            self._save_once()

    def _test(self) -> None:
        count = self.config.run.eval_iters * self._plan.batch_sizes.final
        for name, samples in self._plan.data.test.items() if count else ():
            metrics = self._measure(samples, range(min(count, len(samples))))
            record = {f"test_{key}": value for key, value in metrics.items() if key != "tokens"}
            self._emit({"event": "test", "iteration": self.iteration, **record} | ({"set": name} if name else {}))

    def _save_once(self) -> None:
        if self._storage.saved_at != self.iteration:
            self.save()
