"""The training loop."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from anyshard.checkpoint.huggingface.write import wrapper_prefix
from anyshard.comm.group import is_shared
from anyshard.comm.world import World
from anyshard.config.train import Extension, TrainConfig
from anyshard.engine.ballot import Ballot
from anyshard.engine.engine import Engine
from anyshard.engine.updates import Updater
from anyshard.errors import AnyshardError, InputError, StoppedError
from anyshard.run.plan import RunPlan
from anyshard.state.sums import LARGEST_EXACT_GRADIENT
from anyshard.store.paths import AnyPath, path_of
from anyshard.training.averaged import averaged_metrics
from anyshard.training.benchmarks import Benchmarks
from anyshard.training.live import TrainedModel
from anyshard.training.recipe import Figures, Recipe, Run
from anyshard.training.relayout import moved, plan_relayout
from anyshard.training.report.logged import Logged
from anyshard.training.report.profiling import StepProfiler
from anyshard.training.report.reporter import Reporter
from anyshard.training.start import engine_for, start_run
from anyshard.training.stopping import Stopper
from anyshard.training.storage import Storage
from anyshard.training.supervised import Supervised
from anyshard.training.supervision import SUPERVISOR, Supervisor
from anyshard.training.watchdog import Watchdog

Callback = Callable[["Trainer", Figures], object]


class Trainer:
    """One rank of a run. In a job of several processes, all of them make the same calls in the same order.

    It joins the process group that the caller, torchrun or srun made, if there is one. Each callback gets every
    record of the metrics file, on every rank. Use it as a context manager, or call `close`.
    """

    def __init__(
        self,
        config: TrainConfig | Mapping[str, Any],
        callbacks: Sequence[Callback] = (),
        *,
        extensions: Sequence[Extension] = (),
        recipe: Recipe | None = None,
    ) -> None:
        """`recipe` is how the other trainers differ, and no part of the public API."""
        config = config if isinstance(config, TrainConfig) else TrainConfig.from_dict(config)
        self._supervisor, self._recipe = SUPERVISOR.get(Supervisor()), recipe or Supervised()
        config = self._supervisor.admit(config.with_extensions(extensions))
        self.callbacks = list(callbacks)
        self._stopper = Stopper(config.run)
        with contextlib.ExitStack() as resources:
            self._start(config, resources.enter_context(contextlib.closing(World(config.parallel))), resources)
            self._resources = resources.pop_all()

    @property
    def config(self) -> TrainConfig:
        return self._run.plan.config

    @property
    def iteration(self) -> int:
        """The steps done so far, those before a resume included."""
        return self._run.progress.iteration

    @property
    def finished(self) -> bool:
        return self.iteration >= self._run.plan.last_iteration

    @property
    def live_model(self) -> TrainedModel:
        """The weights being trained, as `WeightSync`, `Generator.like` and `stream_weights` take them."""
        plan = self._run.plan
        return TrainedModel(lambda: self._run.engine, self._run.world, plan.tokenizer, wrapper_prefix(plan.source))

    def train(self) -> None:
        """Run until the end or a reason to stop, validating, saving and exporting as the flags say.

        An error that leaves the weights sound, such as one in a callback or a data file, is raised after a save.
        """
        with self._stopper.catching_signals(), self._saving_after_errors():
            try:
                reason = self._take_steps()
            except StoppedError:
                reason = "signal"
            self._profiler.finish()
            self._run.updater.check_health(self.finished)
            if self.finished and reason != "signal":
                with contextlib.suppress(StoppedError):
                    self._validate()
            self._keep_progress(interrupted=not self.finished)
            if not self.finished:
                self._emit({"event": "stop", "iteration": self.iteration, "reason": reason})
                return
            if reason != "signal":
                with contextlib.suppress(StoppedError):
                    self._test()
            for folder in self._storage.deliver_exports(self._run.plan, self._run.engine):
                self._emit({"event": "export", "iteration": self.iteration, "path": folder})
            if self._benchmarks and reason != "signal":
                with contextlib.suppress(StoppedError):
                    self._benchmarks.report(self._run)

    def step(self) -> Figures:
        """Train on the next global batch, and return the step's record."""
        if not self._run.plan.trains:
            raise InputError("this trainer was made with --skip-train; drop it to take steps.")
        self._supervisor.before_step()
        if self._run.ballot.carried("launcher"):
            self._keep_progress()
            self._emit({"event": "stop", "iteration": self.iteration, "reason": "launcher"})
        with self._saving_after_errors():
            record = self._advance()
            self._emit(record)
            if self.config.parallel.bitwise:
                self._check_exactness(record.get("grad_norm", 0.0))
            if record.get("skipped"):
                reason = "non-finite loss or gradient"
                self._emit({"event": "skipped_step", "iteration": self.iteration, "reason": reason})
        self._run.updater.check_health()
        return record

    def evaluate(self) -> dict[str, float]:
        """Validate now. Returns "valid_loss" and any other metric; a named set's keys start with "NAME/"."""
        results: dict[str, float] = {}
        count, first = self._run.plan.samples_per_validation, 0
        if (
            self._run.progress.data_order == "megatron"
            and self._run.plan.data.valid
            and not self.config.run.full_validation
        ):
            first = self._run.progress.consumed_valid_samples
            self._run.progress = dataclasses.replace(self._run.progress, consumed_valid_samples=first + count)
        if count:
            for name, samples in self._run.plan.data.valid.items():
                numbers = [(first + index) % len(samples) for index in range(min(count, len(samples)))]
                metrics = self._recipe.evaluate(self._run, samples, numbers)
                record = {f"valid_{key}": value for key, value in metrics.items() if key != "tokens"}
                record |= averaged_metrics(self._run, self._recipe, samples, numbers, "valid")
                self._emit({"iteration": self.iteration, **record} | ({"set": name} if name else {}))
                results |= {f"{name}/{key}" if name else key: value for key, value in record.items()}
        return results

    def save(self, folder: str | AnyPath | None = None) -> AnyPath:
        """Write a checkpoint under `folder` (default: --save), and return its own folder."""
        run = self._run
        path = self._storage.save(run.plan, run.engine, run.progress, folder, lambda: self._recipe.attachments(run))
        self._run.ballot.expire()
        self._emit({"event": "save", "iteration": self.iteration, "path": str(path)})
        return path

    def export_hf(self, folder: str | AnyPath, *, ema: bool = False) -> None:
        """Write a folder that transformers loads, in the precision that the run trains in. ema: the moving average."""
        self._storage.export_hf(self._run.plan, self._run.engine, path_of(folder), ema=ema)
        self._emit({"event": "export", "iteration": self.iteration, "path": str(folder)})

    def export_peft(self, folder: str | AnyPath, *, ema: bool = False) -> None:
        """Write the LoRA adapters, or their moving average, as a folder that PEFT loads."""
        self._storage.export_peft(self._run.plan, self._run.engine, path_of(folder), ema=ema)
        self._emit({"event": "export", "iteration": self.iteration, "path": str(folder)})

    def relayout(self, **layout_flags: Any) -> None:
        """Go on under other layout flags, such as `tp=2, pp=1`. The state moves from rank to rank, in memory."""
        started, run, old = time.perf_counter(), self._run, self._run.engine
        plan = plan_relayout(run.plan, run.world, layout_flags)
        for warning in set(plan.kernels.warnings) - set(run.plan.kernels.warnings):
            self._reporter.warn(warning)
        run.plan, run.engine = plan, moved(old, engine_for(plan, run.world), run.world)
        self._recipe.moved(run, old)
        old.close()
        layout, seconds = plan.execution.layout, time.perf_counter() - started
        record = {"event": "relayout", "iteration": self.iteration, "seconds": seconds}
        self._emit(record | layout.record())

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a record of your own to the metrics file, TensorBoard, Weights & Biases and the terminal.

        A callback may call it on any ranks; of several values for one key, the lowest rank's counts.
        Elsewhere, only rank 0's call does.
        """
        self._logged.add(values, self._report_logged)

    def stop(self) -> None:
        """Have `train` save and return after the current step. One rank's call is enough."""
        self._stopper.requested = True

    def close(self) -> None:
        with self._resources:
            self._run.engine.parameters.settle()
            self._storage.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        # After an error the other ranks may be gone, so nothing more is waited for.
        self._resources.close() if kind else self.close()

    def _start(self, config: TrainConfig, world: World, resources: contextlib.ExitStack) -> None:
        self._reporter = resources.enter_context(contextlib.closing(Reporter(config.log, world)))
        self._storage = resources.enter_context(contextlib.closing(Storage(config, world)))
        self.callbacks += world.host.together(lambda: config.extensions.loaded.callbacks)
        self._logged = Logged(world.host)
        world.host.together(lambda: self._recipe.check(config))
        self._benchmarks = Benchmarks(config, world, self._reporter.warn) if config.benchmarks.task_names else None
        planner = self._supervisor.fitting(functools.partial(self._recipe.plan, ranks=world.host), world.host)
        opener = functools.partial(self._open, world, resources.enter_context(contextlib.ExitStack()))
        start_run(config, world, self._reporter.warn, self._announce, planner, opener)
        resources.callback(lambda: self._run.engine.mesh.close())
        self._profiler = resources.enter_context(contextlib.closing(StepProfiler(config.log, world)))
        self._validated_at: int | None = None
        self._kept_at, self._exact = self.iteration, True
        self._reporter.open(self._run.plan)

    def _announce(self, plan: RunPlan) -> None:
        self._storage.check(plan)
        self._reporter.announce(plan)

    def _open(self, world: World, resources: contextlib.ExitStack, plan: RunPlan, engine: Engine) -> None:
        if self._benchmarks:
            self._benchmarks.check(plan.config, plan.model.architecture, plan.tokenizer)
        questions = self._stopper.questions | {
            "launcher": self._supervisor.wants_pause,
            "callbacks": lambda: self.callbacks,
            "no next batch": self._recipe.lacks_next_batch,
        }
        ballot = Ballot(world.host, questions)
        watchdog = Watchdog(60 * plan.config.parallel.distributed_timeout_minutes, lambda: self._stopper.signalled_at)
        updater = Updater(plan.config, ballot)
        self._run = Run(
            plan, engine, plan.progress, world, resources, ballot, updater, self._stopper, watchdog, self._emit
        )
        self._storage.open(plan, *self._recipe.open(self._run))

    def _take_steps(self) -> str | None:
        """Return the reason to stop, if there was one."""
        run, flags, reason = self.config.run, self.config.checkpoint, None
        if self.iteration == 0 and self._run.progress.data_order != "megatron":
            self._validate()
        if self._benchmarks and self.iteration == 0:
            self._benchmarks.report_if_due(self._run)
        while not (self.finished or reason):
            self.step()
            if run.eval_interval and self.iteration % run.eval_interval == 0:
                self._validate()
            due = flags.save and flags.save_interval and self.iteration % flags.save_interval == 0
            # The last checkpoint must record whether the closing validation finds it the best.
            if due and not (self.finished and flags.keep_best):
                self._save_once()
            # The last step's wait until its checkpoint and its exports are safe.
            if self._benchmarks and not self.finished:
                self._benchmarks.report_if_due(self._run)
            reason = self._stopper.reason(self.iteration, self._run.ballot)
        return reason

    def _advance(self) -> Figures:
        before, numbers = self.iteration, self._run.numbers_from(self._run.progress.consumed_samples)
        record: Figures = {"event": "skipped_data"}
        with self._profiler.step(before + 1):
            started = time.perf_counter()
            if before + 1 in self.config.run.iterations_to_skip:
                self._run.ballot.expire()
            else:
                record = self._recipe.step(self._run, numbers)
            seconds = time.perf_counter() - started
            self._run.progress = dataclasses.replace(
                self._run.progress, iteration=before + 1, consumed_samples=numbers.stop
            )
            self._run.engine.changed = False
        layout = self._run.plan.execution.layout
        record = {"iteration": self.iteration, **record, "consumed_samples": numbers.stop, "step_seconds": seconds}
        return record | layout.record() | self._extra_measures()

    def _check_exactness(self, norm: float) -> None:
        if LARGEST_EXACT_GRADIENT < norm < math.inf and self._exact:
            self._exact = False
            self._reporter.warn(
                f"the gradient norm of step {self.iteration} is {norm:.3g}, and --bitwise adds gradients exactly only "
                f"up to {LARGEST_EXACT_GRADIENT:g}; from here on, another layout may give other bits."
            )

    def _keep_progress(self, interrupted: bool = False) -> None:
        """The one way out of a run. One that was to end in an export, and will not, is saved even without --save."""
        if self.config.checkpoint.save and self._run.plan.trains:
            self._save_once()
        elif interrupted and self.iteration != self._kept_at and (folder := self._storage.folder_for_rescue()):
            self._kept_at = self.iteration
            self.save(folder)
            self._reporter.warn(f"there is no --save, so the run is kept in {folder}; --load takes it from there.")
        self._storage.wait()

    @contextlib.contextmanager
    def _saving_after_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            sound = not (self._run.engine.changed or self._run.updater.diverged)
            took_steps = self.iteration != self._run.plan.progress.iteration
            if sound and took_steps and (self._run.world.size == 1 or is_shared(error)):
                self._save_after(error)
            raise

    def _save_after(self, error: BaseException) -> None:
        try:
            self._keep_progress(interrupted=True)
        except AnyshardError as second:
            if str(second) != str(error):
                self._reporter.warn(str(second))
        except (Exception, SystemExit):
            # The callback that ended the run may fail again on hearing of the save.
            self._storage.wait()

    def _emit(self, record: Figures) -> None:
        self._reporter.report(record, self._run.progress)
        # Only the user's code can fail or ask for a stop on one rank alone, so only it costs a meeting of the hosts.
        if self._run.ballot.carried("callbacks"):
            with self._logged.from_all_ranks(self._report_logged):
                self._run.world.host.together(lambda: self._call_back(record), users_code=True)
            self._run.ballot.expire()
        else:
            self._call_back(record)
        self._supervisor.observe(record)

    def _report_logged(self, values: Figures) -> None:
        self._reporter.report({"event": "log", "iteration": self.iteration, **values}, self._run.progress)

    def _call_back(self, record: Figures) -> None:
        for callback in self.callbacks:
            # Among several ranks it may be in the middle of a collective, and at an event it may be uploading a save.
            if self._run.world.size == 1 and "event" not in record:
                self._run.watchdog.run("a callback", functools.partial(callback, self, record), limited=False)
            else:
                callback(self, record)

    def _extra_measures(self) -> Figures:
        log = self.config.log
        norm = {"params_norm": self._run.engine.weight_norm()} if log.log_params_norm else {}
        return norm | ({"num_zeros": self._run.engine.zeros_in_gradient()} if log.log_num_zeros_in_grad else {})

    def _validate(self) -> None:
        if self._validated_at == self.iteration and self._run.progress.data_order != "megatron":
            return
        self._validated_at, best = self.iteration, self._run.progress.best_valid_loss
        loss = next((value for key, value in self.evaluate().items() if key.endswith("valid_loss")), None)
        if (
            self.config.checkpoint.keep_best
            and self._run.plan.trains
            and loss is not None
            and (best is None or loss < best)
        ):
            self._run.progress = dataclasses.replace(
                self._run.progress, best_valid_loss=loss, best_iteration=self.iteration
            )
            self._save_once()

    def _test(self) -> None:
        count = self._run.plan.samples_per_validation
        if count:
            for name, samples in self._run.plan.data.test.items():
                metrics = self._recipe.evaluate(self._run, samples, range(min(count, len(samples))))
                record = {f"test_{key}": value for key, value in metrics.items() if key != "tokens"}
                record |= averaged_metrics(self._run, self._recipe, samples, range(min(count, len(samples))), "test")
                self._emit({"event": "test", "iteration": self.iteration, **record} | ({"set": name} if name else {}))

    def _save_once(self) -> None:
        if self._storage.saved_at != self.iteration:
            self.save()
