"""The training loop."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from torch.profiler import record_function

from anyshard.comm.group import is_shared
from anyshard.comm.world import World
from anyshard.config.train import TrainConfig
from anyshard.data.dataset import check_paths
from anyshard.data.sample import Samples
from anyshard.errors import AnyshardError, InputError, StoppedError
from anyshard.training.ballot import Ballot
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
from anyshard.training.watchdog import Watchdog

T = TypeVar("T")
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
        self._watchdog = Watchdog(60 * config.parallel.distributed_timeout_minutes, lambda: self._stopper.signalled_at)
        with contextlib.ExitStack() as resources:
            self._world = resources.enter_context(contextlib.closing(World(config.parallel)))
            self._reporter = resources.enter_context(contextlib.closing(Reporter(config.log, self._world)))
            self._storage = resources.enter_context(contextlib.closing(Storage(config, self._world)))
            self._world.host.together(lambda: self._check_early(config))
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
            self._ballot = Ballot(self._world.host, self._questions())
            self._updater = Updater(self.config, self._ballot)
            self._profiler = resources.enter_context(contextlib.closing(StepProfiler(config.log, self._world)))
            self._prefetcher: Prefetcher | None = None
            resources.callback(lambda: self._prefetcher.close() if self._prefetcher else None)
            self._validated_at: int | None = None
            self._kept_at = self.iteration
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
        """Run until the end or a reason to stop, validating, saving and exporting as the flags say.

        An error that leaves the weights sound, such as one in a callback or a data file, is raised after a save.
        """
        with self._stopper.catching_signals(), self._saving_after_errors():
            try:
                reason = self._take_steps()
            except StoppedError:
                reason = "signal"
            self._profiler.finish()
            self._updater.check_health(self.finished)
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
            for folder in self._storage.deliver_exports(self._plan, self._engine):
                self._emit({"event": "export", "iteration": self.iteration, "path": folder})

    def step(self) -> Record:
        """Train on the next global batch, and return the step's record."""
        if not self._plan.trains:
            raise InputError("this trainer was made with --skip-train; drop it to take steps.")
        self._supervisor.before_step()
        if self._ballot.carried("launcher"):
            self._keep_progress()
            self._emit({"event": "stop", "iteration": self.iteration, "reason": "launcher"})
        with self._saving_after_errors():
            record = self._advance()
            self._emit(record)
            if record.get("skipped"):
                reason = "non-finite loss or gradient"
                self._emit({"event": "skipped_step", "iteration": self.iteration, "reason": reason})
        self._updater.check_health()
        return record

    def evaluate(self) -> dict[str, float]:
        """Validate now. Returns "valid_loss" and any other metric; a named set's keys start with "NAME/"."""
        results: dict[str, float] = {}
        count, first = self._plan.samples_per_validation, 0
        if self._progress.data_order == "megatron" and self._plan.data.valid and not self.config.run.full_validation:
            first = self._progress.consumed_valid_samples
            self._progress = dataclasses.replace(self._progress, consumed_valid_samples=first + count)
        for name, samples in self._plan.data.valid.items() if count else ():
            numbers = [(first + index) % len(samples) for index in range(min(count, len(samples)))]
            metrics = self._measure(samples, numbers)
            record = {f"valid_{key}": value for key, value in metrics.items() if key != "tokens"}
            self._emit({"iteration": self.iteration, **record} | ({"set": name} if name else {}))
            results |= {f"{name}/{key}" if name else key: value for key, value in record.items()}
        return results

    def save(self, folder: str | Path | None = None) -> Path:
        """Write a checkpoint under `folder` (default: --save), and return its own folder."""
        path = self._storage.save(self._plan, self._engine, self._progress, folder)
        self._ballot.expire()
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

    def _questions(self) -> dict[str, Callable[[], object]]:
        return self._stopper.questions | {
            "launcher": self._supervisor.wants_pause,
            "callbacks": lambda: self.callbacks,
            "no next batch": lambda: self._prefetcher and self._prefetcher.failed(),
        }

    def _take_steps(self) -> str | None:
        """Return the reason to stop, if there was one."""
        run, flags, reason = self.config.run, self.config.checkpoint, None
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
            reason = self._stopper.reason(self.iteration, self._ballot)
        return reason

    def _advance(self) -> Record:
        before, numbers = self.iteration, self._next_numbers(self._progress.consumed_samples)
        record: Record = {"event": "skipped_data"}
        with self._profiler.step(before + 1):
            started = time.perf_counter()
            if before + 1 in self.config.run.iterations_to_skip:
                self._ballot.expire()
            else:
                record = self._learn(numbers)
            seconds = time.perf_counter() - started
            self._progress = dataclasses.replace(self._progress, iteration=before + 1, consumed_samples=numbers.stop)
            self._engine.changed = False
        layout = self._plan.execution.layout
        record = {"iteration": self.iteration, **record, "consumed_samples": numbers.stop, "step_seconds": seconds}
        return record | {"tp": layout.tp, "pp": layout.pp, "dp": layout.dp} | self._extra_measures()

    def _keep_progress(self, interrupted: bool = False) -> None:
        """The one way out of a run. One that was to end in an export, and will not, is saved even without --save."""
        if self.config.checkpoint.save and self._plan.trains:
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
            sound = not (self._engine.changed or self._updater.diverged)
            took_steps = self.iteration != self._plan.progress.iteration
            if sound and took_steps and (self._world.size == 1 or is_shared(error)):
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

    def _load_others(self, plan: RunPlan, engine: Engine, resources: contextlib.ExitStack) -> None:
        """Set up all that learning needs beside the model. It is called again if a checkpoint proves damaged."""
        self._objective, companions = start_objective(plan, engine, self._world, resources)
        self._storage.open(plan, companions)

    def _move_others(self, plan: RunPlan, engine: Engine) -> None:
        """Have what `_load_others` set up follow the model to a new engine."""
        if isinstance(self._objective, Dpo):
            follow_policy(self._objective.reference, plan, self._engine, engine, self._world, self._resources)

    def _measure(self, samples: Samples, numbers: Sequence[int]) -> dict[str, float]:
        return evaluate_set(self._plan, self._engine, self._objective, samples, numbers, self._between_rounds)

    def _between_rounds(self, load: Callable[[], T]) -> T:
        """Load the next part of a validation, unless a signal has asked for a stop."""
        self._ballot.expire()
        if self._ballot.carried("signal"):
            raise StoppedError("a stop signal has cut the validation short.")
        return self._world.host.together(load, users_code=True)

    def _learn(self, numbers: range) -> Record:
        """Update the model from the samples with these global numbers, and return what to report."""
        with record_function("anyshard.data"):
            batches = self._batches(numbers)
        self._progress, record = self._updater.update(
            self._engine, self._progress, batches, self._objective, len(numbers)
        )
        return record

    def _check_early(self, config: TrainConfig) -> None:
        check_paths(config.data)

    def _announce(self, plan: RunPlan) -> None:
        self._storage.check(plan)
        self._reporter.announce(plan)

    def _emit(self, record: Record) -> None:
        self._reporter.report(record, self._progress)
        # Only the user's code can fail or ask for a stop on one rank alone, so only it costs a meeting of the hosts.
        if self._ballot.carried("callbacks"):
            self._world.host.together(lambda: self._call_back(record), users_code=True)
            self._ballot.expire()
        else:
            self._call_back(record)
        self._supervisor.observe(record)

    def _call_back(self, record: Record) -> None:
        for callback in self.callbacks:
            # Among several ranks it may be in the middle of a collective, and at an event it may be uploading a save.
            if self._world.size == 1 and "event" not in record:
                self._watchdog.run("a callback", functools.partial(callback, self, record), limited=False)
            else:
                callback(self, record)

    def _next_numbers(self, consumed: int) -> range:
        return range(consumed, consumed + self._plan.batch_sizes.at(consumed))

    def _batches(self, numbers: range) -> list[Any]:
        plan = self._plan
        if self._prefetcher is None:
            assert plan.data.train is not None
            size, seed = plan.execution.micro_batch_size, self._progress.dropout_seed or 0
            self._prefetcher = Prefetcher(plan.data.train, self._engine.mesh, size, seed)
        then = self._next_numbers(numbers.stop) if self.iteration + 1 < plan.last_iteration else None
        load = functools.partial(self._prefetcher.get, numbers, self.iteration, then)
        if self._prefetcher.holds(numbers, self.iteration) and not self._ballot.carried("no next batch"):
            return load()
        return self._world.host.together(load, users_code=True)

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
        count = self._plan.samples_per_validation
        for name, samples in self._plan.data.test.items() if count else ():
            metrics = self._measure(samples, range(min(count, len(samples))))
            record = {f"test_{key}": value for key, value in metrics.items() if key != "tokens"}
            self._emit({"event": "test", "iteration": self.iteration, **record} | ({"set": name} if name else {}))

    def _save_once(self) -> None:
        if self._storage.saved_at != self.iteration:
            self.save()
