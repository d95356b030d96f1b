"""Rank 0's voice: hands each record to the terminal and to every sink that the flags ask for."""

from typing import Any, Protocol

from anyshard.comm.world import World
from anyshard.config.progress import Progress
from anyshard.config.run import LogConfig
from anyshard.training.plan import RunPlan
from anyshard.training.report.console import Console, say
from anyshard.training.report.sinks import MetricsFile, TensorBoard, WeightsAndBiases
from anyshard.training.report.summary import summarize


class Sink(Protocol):
    def report(self, record: dict[str, Any], progress: Progress) -> None: ...

    def close(self) -> None: ...


class Reporter:
    def __init__(self, config: LogConfig, world: World) -> None:
        self._config, self._world = config, world
        self._sinks: list[Sink] = []

    def warn(self, message: str) -> None:
        if self._world.rank == 0:
            say(f"anyshard: warning: {message}")

    def announce(self, plan: RunPlan) -> None:
        if self._world.rank == 0:
            summary = [] if self._config.quiet else summarize(plan, self._world.device.type, self._world.backend)
            for line in [*summary, *(f"note: {note}" for note in plan.notes)]:
                say(line)

    def open(self, plan: RunPlan) -> None:
        self._world.host.on_first(lambda: self._open_sinks(plan))
        if plan.origin.progress and plan.origin.checkpoint and plan.trains:
            layout, path = plan.execution.layout, str(plan.origin.checkpoint.path)
            record = {"event": "resume", "iteration": plan.progress.iteration, "path": path}
            self.report(record | {"tp": layout.tp, "pp": layout.pp, "dp": layout.dp}, plan.progress)

    def report(self, record: dict[str, Any], progress: Progress) -> None:
        for sink in self._sinks:
            sink.report(record, progress)

    def close(self) -> None:
        while self._sinks:
            self._sinks.pop().close()

    def _open_sinks(self, plan: RunPlan) -> None:
        if self._config.metrics_file:
            self._sinks.append(MetricsFile(self._config.metrics_file))
        if self._config.tensorboard_dir:
            self._sinks.append(TensorBoard(plan, self._world.device))
        if self._config.wandb_project:
            self._sinks.append(WeightsAndBiases(plan))
        if not self._config.quiet:
            self._sinks.append(Console(plan, self._world.device))
