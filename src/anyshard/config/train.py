"""All the settings of a training run."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from anyshard.config.benchmarks import BenchmarkConfig
from anyshard.config.data import DataConfig, TokenizerConfig
from anyshard.config.fields import flatten
from anyshard.config.flags import argv_layers, from_values, normalize, repeated_flags
from anyshard.config.losses import DistillationConfig, LossConfig
from anyshard.config.machines import MachinesConfig
from anyshard.config.megatron.reading import ACCEPTED, LaunchLine
from anyshard.config.model import ModelConfig
from anyshard.config.optimizer import OptimizerConfig, PrecisionConfig, ScheduleConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.config.planner import PlannerConfig
from anyshard.config.preference import PreferenceConfig
from anyshard.config.run import CheckpointConfig, LogConfig, RunConfig
from anyshard.extension.bundle import Callback, Extensions

Extension = type | str | os.PathLike[str]
"""A user's class, or a file of them."""


@dataclass(frozen=True)
class TrainConfig:
    """The flags of `anyshard train`, in sections. Flag names are unique across the sections."""

    model: ModelConfig = field(default_factory=ModelConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    data: DataConfig = field(default_factory=DataConfig)
    preference: PreferenceConfig = field(default_factory=PreferenceConfig)
    losses: LossConfig = field(default_factory=LossConfig, kw_only=True)
    distillation: DistillationConfig = field(default_factory=DistillationConfig, kw_only=True)
    run: RunConfig = field(default_factory=RunConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    planner: PlannerConfig = field(default_factory=PlannerConfig)
    machines: MachinesConfig = field(default_factory=MachinesConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    benchmarks: BenchmarkConfig = field(default_factory=BenchmarkConfig, kw_only=True)
    notes: tuple[str, ...] = ()
    """What the user should be told at start-up about how the flags were read."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    _given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    """The flags that were named, even if with their default value."""
    _open_layers: tuple[Mapping[str, Any], ...] | None = field(default=None, repr=False, compare=False)
    """The flags as given, kept only while nothing has decided the dialect."""

    def __post_init__(self) -> None:
        self._check_processes()
        if self.optimizer.extensions is not self.extensions:
            object.__setattr__(self, "optimizer", dataclasses.replace(self.optimizer, extensions=self.extensions))

    def _check_processes(self) -> None:
        self.parallel.check_processes()

    @property
    def extensions(self) -> Extensions:
        """The files of --extension, and what a script has given."""
        return self.model.implementation.extensions

    @property
    def distills(self) -> bool:
        return self.data.objective == "distill"

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build from flag names, with dashes or underscores. Values are coerced, so "5e-5" will do."""
        return cls._read([dict(values)])

    @classmethod
    def from_argv(
        cls, argv: Sequence[str], defaults: Mapping[str, Any] | None = None, unknown: list[str] | None = None
    ) -> Self:
        """Build from a command line. If `unknown` is given, flags that anyshard lacks are appended to it."""
        config = cls._read([dict(defaults or {}), *argv_layers(argv, unknown)], unknown)
        return dataclasses.replace(config, warnings=tuple(repeated_flags(cls, argv)))

    @classmethod
    def _read(
        cls, layers: Sequence[Mapping[str, Any]], unknown: list[str] | None = None, dialect: str | None = None
    ) -> Self:
        line = LaunchLine(cls, {spelling for layer in layers for spelling in layer}, dialect)
        config = from_values(cls, *layers, translate=line.translate, translated=ACCEPTED, unknown=unknown)
        open_layers = tuple(layers) if line.dialect_is_open else None
        given = frozenset(normalize(spelling) for layer in layers for spelling in layer)
        return dataclasses.replace(config, notes=tuple(line.notes), _given=given, _open_layers=open_layers)

    def in_dialect(self, name: str) -> Self:
        """Read the flags again as those of the fork that wrote the checkpoint, unless they settle that themselves."""
        if self._open_layers is None:
            return self if self.run.dialect else self.replace(dialect=name)
        first, second = (self._read(self._open_layers, [], dialect) for dialect in (None, name))
        now, before = self.to_dict(), first.to_dict()
        # What the caller has changed since the first reading stays.
        changes = {flag: value for flag, value in second.to_dict().items() if now[flag] == before[flag]}
        notes = (*second.notes, *(note for note in self.notes if note not in first.notes))
        return dataclasses.replace(self.replace(**changes), notes=notes, _open_layers=None)

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """Return a copy that takes these values for the flags that the user left alone."""
        now, defaults = self.to_dict(), type(self)().to_dict()
        return self.replace(**{n: v for n, v in values.items() if n not in self._given and now[n] == defaults[n]})

    def with_extensions(self, given: Iterable[Extension], callbacks: Sequence[Callback] = ()) -> Self:
        """Return a copy that has these too."""
        if not (given or callbacks):
            return self
        return self._holding(self.extensions.including(given, callbacks))

    def was_given(self, name: str) -> bool:
        return name in self._given

    def to_dict(self) -> dict[str, Any]:
        return flatten(self)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some flags changed."""
        changed = from_values(type(self), self.to_dict(), changes)
        kept = {name: getattr(self, name) for name in ("notes", "warnings", "_given", "_open_layers")}
        return dataclasses.replace(changed, **kept)._holding(self.extensions.with_files(changed.extensions.files))

    def _holding(self, extensions: Extensions) -> Self:
        if extensions is self.extensions:
            return self
        own = dataclasses.replace(self.model.implementation, extension=extensions.files, extensions=extensions)
        return dataclasses.replace(self, model=dataclasses.replace(self.model, implementation=own))
