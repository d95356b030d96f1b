"""Tasks of lm-evaluation-harness, on the model of a run or on a stored one."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch

from anyshard.checkpoint.assets import tokenizer_and_assets, tokenizer_doubts
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture
from anyshard.config.generate import CapacityConfig, LayoutConfig
from anyshard.config.parallel import UNSPLIT
from anyshard.config.train import TrainConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.engine.engine import Engine
from anyshard.errors import AnyshardError, InputError, StoppedError
from anyshard.inference.generator import Generator, layout_for
from anyshard.inference.harness.answers import usable_length
from anyshard.inference.harness.leading import Leader, lead, work_of
from anyshard.inference.harness.tasks import Tasks
from anyshard.inference.requests import check_generates
from anyshard.inference.sync import WeightSync
from anyshard.run.architecture import base_architecture
from anyshard.run.origin import Origin, first_usable
from anyshard.run.weights import starting_weights
from anyshard.terminal import warn
from anyshard.training.recipe import Run
from anyshard.training.start import agreed_origins


class Benchmarks:
    """All ranks make each call together. Only rank 0 holds the tasks."""

    def __init__(self, config: TrainConfig, world: World, warn: Callable[[str], None]) -> None:
        """Load the tasks, so that an unknown one is refused before a model is fetched."""
        self._flags, self._world, self._warn = config.benchmarks, world, warn
        self._reported_at: int | None = None

        def load(leader: Leader) -> None:
            self._tasks = Tasks(self._flags, warn)

        lead(world.host, load)

    def check(self, config: TrainConfig, architecture: Architecture | None, tokenizer: Tokenizer | None) -> None:
        """Refuse a model that cannot run the tasks."""
        tokenizer, length = _checked(config, architecture, tokenizer, self._world.size)
        self._tokenizer, self._length = tokenizer, length
        lead(self._world.host, lambda leader: self._tasks.check(tokenizer, length))

    def report_if_due(self, run: Run) -> None:
        if (interval := self._flags.lm_eval_interval) and run.progress.iteration % interval == 0:
            self.report(run)

    def report(self, run: Run) -> None:
        """Put the scores of the run's present weights among its records. A failure is only reported."""
        iteration, started = run.progress.iteration, time.perf_counter()
        if self._reported_at == iteration:
            return
        self._reported_at = iteration
        try:
            scores = self.of_engine(run.plan.config, run.engine, lambda: run.load_round(list))
        except StoppedError:
            raise
        except AnyshardError as error:
            self._warn(f"the benchmarks of step {iteration} are left out, and the run goes on: {error}")
            run.emit({"event": "lm_eval_failed", "iteration": iteration, "reason": str(error)})
            return
        record = {f"lm_eval/{name}": value for name, value in scores.items()}
        run.emit({"iteration": iteration, **record, "lm_eval_seconds": time.perf_counter() - started})

    def of_engine(
        self, config: TrainConfig, engine: Engine, before_round: Callable[[], object] = list
    ) -> dict[str, float]:
        """The generator's copy of the weights, and its cache, exist only meanwhile."""
        assert engine.architecture is not None
        with contextlib.ExitStack() as resources:
            resources.callback(torch.cuda.empty_cache)
            generator = resources.enter_context(self._generator(config, engine.architecture))
            WeightSync(engine, generator, self._world).run()
            return self._run(generator, before_round)

    def of_stored(self, config: TrainConfig) -> dict[str, float]:
        """Load the model of --load or --hf-model straight into a generator."""
        host = self._world.host

        def load(origin: Origin) -> dict[str, float]:
            stored, notes = origin.checkpoint, list[str]()
            host.together(lambda: origin.checked(host.rank, host.size))
            tokenizer, _ = host.together(lambda: tokenizer_and_assets(config.tokenizer, config.model.hf_model, stored))
            architecture = host.together(lambda: base_architecture(config, origin, tokenizer))
            self.check(config, architecture, tokenizer)
            source = host.together(lambda: starting_weights(config, origin, architecture, config.run.seed or 0, notes))
            for message in (*config.warnings, *notes, *tokenizer_doubts(config.tokenizer, tokenizer, stored)):
                self._warn(message)
            with self._generator(config, architecture) as generator:
                host.together(lambda: generator.load(source))
                return self._run(generator, list)

        return first_usable(agreed_origins(config, host, self._warn), load, self._warn)

    def _run(self, generator: Generator, before_round: Callable[[], object]) -> dict[str, float]:
        work = work_of(generator, before_round)
        return lead(self._world.host, lambda leader: self._tasks.run(leader, self._tokenizer, self._length), work)

    def _generator(self, config: TrainConfig, architecture: Architecture) -> Generator:
        dtype, world = getattr(torch, config.precision.dtype_name), self._world

        def make() -> Generator | None:
            try:
                return Generator.on_ranks(architecture, dtype, _layout(config), world, range(world.size))
            except (torch.OutOfMemoryError, MemoryError):
                raise InputError(
                    "a second copy of the weights does not fit; raise --lm-eval-tp or --lm-eval-pp."
                ) from None

        generator = world.host.together(make)
        assert generator is not None
        generator.tokenizer = self._tokenizer
        return generator


def rehearse_benchmarks(
    config: TrainConfig, architecture: Architecture | None, tokenizer: Tokenizer | None, ranks: int
) -> None:
    """Refuse in one process what `Benchmarks` would on that many."""
    Tasks(config.benchmarks, warn).check(*_checked(config, architecture, tokenizer, ranks))


def _checked(
    config: TrainConfig, architecture: Architecture | None, tokenizer: Tokenizer | None, ranks: int
) -> tuple[Tokenizer, int]:
    """Return the tokenizer, and the length that prompts are cut to fit."""
    flags = config.benchmarks
    if architecture is None:
        raise InputError("--lm-eval-tasks needs a language model, and a task's own module is none; drop the flag.")
    if tokenizer is None:
        raise InputError("--lm-eval-tasks needs a tokenizer; give --tokenizer-model.")
    if flags.lm_eval_apply_chat_template and not tokenizer.has_chat_template:
        raise InputError("--lm-eval-apply-chat-template needs a chat template; give --chat-template, or drop it.")
    try:
        check_generates(architecture)
        layout_for(architecture, _layout(config).parallel, ranks)
    except InputError as error:
        raise InputError(f"--lm-eval-tasks cannot run: {error}") from None
    return tokenizer, usable_length(architecture, flags.lm_eval_max_length)


def _layout(config: TrainConfig) -> LayoutConfig:
    flags, parallel = config.benchmarks, config.parallel
    if flags.lm_eval_tp or flags.lm_eval_pp:
        tp, pp = flags.lm_eval_tp or 1, flags.lm_eval_pp or 1
        sizes: dict[str, Any] = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
        parallel = dataclasses.replace(parallel, **UNSPLIT | sizes, nproc_per_node=None)
    return LayoutConfig(CapacityConfig(cache_gib=flags.lm_eval_cache_gib), parallel)
