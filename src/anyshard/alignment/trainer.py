"""The training loop, learning from its own completions."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar, cast

from anyshard.alignment.recipe import Reinforcement
from anyshard.alignment.supply.places import grace_seconds
from anyshard.alignment.supply.remote import RemoteQueue
from anyshard.alignment.supply.service import Service
from anyshard.comm.sides import Sides
from anyshard.comm.world import World
from anyshard.config.alignment import RlConfig
from anyshard.config.train import Extension, TrainConfig
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath, path_of
from anyshard.training.live import TrainedModel
from anyshard.training.recipe import Figures
from anyshard.training.trainer import Callback, Trainer

T = TypeVar("T")


class RlTrainer(Trainer):
    """One rank of `anyshard rl`. A step syncs the generator, draws and scores completions, and updates from them.

    The ranks of --rollout-ranks make the same calls as the others. They draw until those have finished each call, and
    return what rank 0 does. They run no callbacks.
    """

    def __init__(
        self,
        config: RlConfig | Mapping[str, Any],
        callbacks: Sequence[Callback] = (),
        *,
        extensions: Sequence[Extension] = (),
    ) -> None:
        config = config if isinstance(config, RlConfig) else RlConfig.from_dict(config)
        config.check()
        self._reinforcement = Reinforcement()
        self._service: Service | None = None
        self._in_call = self._closed = False
        super().__init__(config, callbacks, extensions=extensions, recipe=self._reinforcement)

    @property
    def draws_only(self) -> bool:
        """Whether this is one of --rollout-ranks, which hold no part of the model that is trained."""
        return self._service is not None

    @property
    def config(self) -> RlConfig:
        return self._service.config if self._service else cast(RlConfig, super().config)

    @property
    def iteration(self) -> int:
        return self._service.iteration if self._service else super().iteration

    @property
    def finished(self) -> bool:
        return self._service.finished if self._service else super().finished

    @property
    def live_model(self) -> TrainedModel:
        if self._service:
            raise InputError("the ranks of --rollout-ranks have no live model; ask only where `draws_only` is False.")
        return super().live_model

    def train(self) -> None:
        with self._stopper.catching_signals() if self._service else contextlib.nullcontext():
            self._on_both_sides("train", super().train)

    def step(self) -> Figures:
        return self._on_both_sides("step", super().step)

    def evaluate(self) -> dict[str, float]:
        return self._on_both_sides("evaluate", super().evaluate)

    def save(self, folder: str | AnyPath | None = None) -> AnyPath:
        return path_of(self._on_both_sides("save", lambda: str(Trainer.save(self, folder))))

    def export_hf(self, folder: str | AnyPath, *, ema: bool = False) -> None:
        self._on_both_sides("export_hf", lambda: Trainer.export_hf(self, folder, ema=ema))

    def export_peft(self, folder: str | AnyPath, *, ema: bool = False) -> None:
        self._on_both_sides("export_peft", lambda: Trainer.export_peft(self, folder, ema=ema))

    def relayout(self, **layout_flags: Any) -> None:
        """As `Trainer.relayout`, for the policy. The other models keep their layouts and their ranks."""
        self._on_both_sides("relayout", lambda: Trainer.relayout(self, **layout_flags))

    def log(self, values: Mapping[str, Any]) -> None:
        if not self._service:
            super().log(values)

    def close(self) -> None:
        if not self._service:
            super().close()
        elif not self._closed:
            self._closed = True
            with self._resources:
                self._service.serve("close")

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind and self._service:
            self._closed = True
            self._service.tell_failure(details[0])
        elif kind and (remote := self._reinforcement.remote):
            remote.tell_end("close", details[0])
        super().__exit__(kind, *details)

    def _start(self, config: TrainConfig, world: World, resources: contextlib.ExitStack) -> None:
        assert isinstance(config, RlConfig)
        if apart := config.placement.rollout_ranks:
            if world.size <= apart:
                config.check_ranks(world.size)
            sides, grace = Sides(world, apart, resources), grace_seconds(config)
            world = sides.world
            if sides.is_last:
                self._service = Service(sides, config, self._stopper, self._supervisor.wants_pause)
                resources.callback(self._service.close)
            else:
                self._reinforcement.remote = RemoteQueue(sides, self._hear, lambda: self._stopper.signalled_at + grace)
                resources.callback(self._reinforcement.remote.tell_end, "close", {})
        self._on_both_sides("start", lambda: Trainer._start(self, config, world, resources))

    def _on_both_sides(self, call: str, action: Callable[[], T]) -> T:
        """Run `action` on the ranks that train. Those that only draw get its result, which must be JSON."""
        if self._service:
            if call in ("train", "step"):
                self._supervisor.before_step()
            return cast(T, self._service.serve(call))
        if self._in_call or (remote := self._reinforcement.remote) is None:
            return action()
        self._in_call = True
        try:
            result = action()
        except BaseException as error:
            remote.tell_end(call, error)
            raise
        finally:
            self._in_call = False
        state = {"iteration": self.iteration, "finished": self.finished, "flags": self.config.to_dict()}
        remote.tell_end(call, {"result": result, "state": state})
        return result

    def _hear(self, wishes: Collection[str]) -> None:
        if "signal" in wishes:
            self._stopper.note_signal()
        if "request" in wishes:
            self.stop()
        if "launcher" in wishes:
            self._supervisor.pause()
