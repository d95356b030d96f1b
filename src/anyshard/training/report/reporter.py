"""Rank 0's voice: hands each record to the terminal and to every sink that the flags ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from anyshard.comm.world import World
from anyshard.config.progress import Progress
from anyshard.config.run import LogConfig
from anyshard.run.plan import RunPlan
from anyshard.terminal import say, warn
from anyshard.training.report.console import Console
from anyshard.training.report.sinks import MetricsFile, TensorBoard, WeightsAndBiases
from anyshard.training.report.summary import summarize


class Sink(Protocol):
    def report(self, record: dict[str, Any], progress: Progress) -> None: ...

    def close(self) -> None: ...


class Reporter:
    def __init__(self, config: LogConfig, world: World) -> None:
        self._config, self._world = config, world
        self._sinks: dict[str, Sink] = {}
        self._failed: set[str] = set()

    def warn(self, message: str) -> None:
        if self._world.rank == 0:
            warn(message)

    def announce(self, plan: RunPlan) -> None:
        if self._world.rank == 0:
            summary = [] if self._config.quiet else summarize(plan, self._world.device.type, self._world.backend)
            for line in [*summary, *(f"note: {note}" for note in plan.notes)]:
                say(line)
            for warning in plan.warnings:
                warn(warning)

    def open(self, plan: RunPlan) -> None:
        self._world.host.on_first(lambda: self._open_sinks(plan))
        if plan.origin.progress and plan.origin.checkpoint and plan.trains:
            layout, path = plan.execution.layout, str(plan.origin.checkpoint.path)
            record = {"event": "resume", "iteration": plan.progress.iteration, "path": path}
            self.report(record | layout.record(), plan.progress)

    def report(self, record: dict[str, Any], progress: Progress) -> None:
        for name, sink in self._sinks.items():
            with self._sparing_the_run(name):
                sink.report(record, progress)

    def close(self) -> None:
        while self._sinks:
            name, sink = self._sinks.popitem()
            with self._sparing_the_run(name):
                sink.close()

    @contextmanager
    def _sparing_the_run(self, name: str) -> Iterator[None]:
        """A sink that fails is named once, and still gets later records, since a full disk may gain room."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if name not in self._failed:
                self._failed.add(name)
                warn(f"{name} cannot be written ({error}). Training goes on, and it will lack some records.")

    def _open_sinks(self, plan: RunPlan) -> None:
        config = self._config
        if config.metrics_file:
            self._sinks[f"--metrics-file {config.metrics_file}"] = MetricsFile(config.metrics_file)
        if config.tensorboard_dir:
            self._sinks[f"--tensorboard-dir {config.tensorboard_dir}"] = TensorBoard(plan, self._world.device)
        if config.wandb_project:
            self._sinks[f"--wandb-project {config.wandb_project}"] = WeightsAndBiases(plan)
        if not config.quiet:
            self._sinks["the log"] = Console(plan, self._world.device)
