"""The launcher's presence inside a worker: it fits each trainer to the round, and pauses it between steps.

Rank 0 tells the job these facts: "metrics_file"; "trained" once a step is done; "saved", which changes with each new
checkpoint; "usable" and "unusable" if no layout fills the round; and "fixed_size" under --no-morphing. For the script's
Nth trainer, "batch/N" and "layout/N" hold what later rounds must keep.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from anyshard.checkpoint.native.save import lock_folder
from anyshard.comm.group import Group
from anyshard.config.environment import Seat, seat_from_environment
from anyshard.config.launch import LaunchConfig
from anyshard.config.parallel import UNSPLIT
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.launch.elastic.fitting import layout_for, unfit_roles
from anyshard.launch.worker import Facts, LauncherPipe
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import Planner, RunPlan
from anyshard.signals import STOP_SIGNALS, on_main_thread
from anyshard.store.paths import path_of
from anyshard.terminal import say
from anyshard.training.supervision import SUPERVISOR, RoundOver, Supervisor

_LOCK_LEASE_SECONDS = 120
"""NFS keeps a dead host's locks for about 90 seconds."""


@dataclass(frozen=True)
class Briefing:
    config: LaunchConfig
    facts: dict[str, Any]
    host_was_lost: bool
    minutes_so_far: float


def scratch_folder(config: LaunchConfig) -> Path:
    """Return where a job without --save keeps the checkpoint that carries it from one round to the next."""
    return Path(f".anyshard-{config.rdzv_id}").absolute()


def run_supervised(link: LauncherPipe, briefing: Briefing, entry: Callable[[], object]) -> bool:
    """Run the command on this rank, and return whether it ran to its end."""
    seat = seat_from_environment(os.environ)
    assert seat is not None
    SUPERVISOR.set(_Elastic(link, briefing, seat))
    try:
        entry()
    except RoundOver:
        return False
    # A script without a trainer was asked to pause by SIGTERM, and has returned because of that.
    return link.has_work_to_save or not link.pause_requested


class _Elastic(Supervisor):
    def __init__(self, link: LauncherPipe, briefing: Briefing, seat: Seat) -> None:
        self._link, self._briefing, self._seat = link, briefing, seat
        self._scratch = scratch_folder(briefing.config)
        self._trainers, self._trained = 0, False

    def admit(self, config: TrainConfig) -> TrainConfig:
        self._trainers += 1
        changes: dict[str, Any] = {"nproc_per_node": None, **self._briefing.config.command_flags}
        changes |= unfit_roles(config, self._seat.size)
        if "rollout_ranks" in changes and self._seat.rank == 0:
            say(f"note: --rollout-ranks leaves none of the {self._seat.size} to train, so all both draw and train.")
        if batch := self._recall("batch"):
            changes["global_batch_size"] = batch
        if not (config.checkpoint.save or config.run.skip_train):
            changes |= {"save": self._scratch / str(self._trainers), "keep_last": 1}
        if (minutes := config.run.exit_duration_in_mins) is not None:
            changes["exit_duration_in_mins"] = max(0.0, minutes - self._briefing.minutes_so_far)
        config = config.replace(**changes)
        if config.log.metrics_file:
            self._tell(metrics_file=str(Path(config.log.metrics_file).absolute()))
        if self._seat.rank == 0:
            self._check_saving(config)
        # Made here, the group outlives each trainer. A second one would find the first one's addresses in the store.
        if self._seat.size > 1 and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=timedelta(minutes=config.parallel.distributed_timeout_minutes))
        return config

    def fitting(self, planner: Planner, ranks: Group) -> Planner:
        def plan_fitted(config: TrainConfig, origin: Origin, hardware: Hardware) -> RunPlan:
            def plan_with(flags: Any) -> RunPlan:
                on = replace(hardware, must_fit=hardware.must_fit and flags is not UNSPLIT)
                return ranks.together(lambda: planner(config.replace(**flags), origin, on))

            fixed = self._briefing.config.no_morphing or config.machines.no_morphing
            flags = self._recall("layout")
            if flags is None:
                flags = self._choose(config, ranks, fixed, plan_with)
            plan = plan_with(flags)
            self._tell(**{f"batch/{self._trainers}": plan.batch_sizes.final})
            if fixed:
                self._tell(fixed_size=self._seat.size, **{f"layout/{self._trainers}": flags})
            return plan

        return plan_fitted

    def before_step(self) -> None:
        self._link.has_work_to_save = True
        # A script's own loop over `step` has no handlers, as `train` has.
        if on_main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    signal.signal(number, lambda *_: self.pause())

    def wants_pause(self) -> bool:
        return self._link.pause_requested

    def pause(self) -> None:
        self._link.pause_requested = True

    def observe(self, record: dict[str, Any]) -> None:
        event = record.get("event")
        if event == "save":
            self._tell(saved=f"{self._trainers}/{record['iteration']}")
        elif event == "stop" and record["reason"] in ("signal", "launcher"):
            raise RoundOver
        elif "step_seconds" in record and not self._trained:
            self._trained = True
            self._tell(trained=True)

    def _choose(self, config: TrainConfig, ranks: Group, fixed: bool, plan_with: Callable[[Any], RunPlan]) -> Any:
        """Return the layout flags for this round: none if the user's own fill it. Ends the round if no layout can."""
        parallel = config.parallel
        given = (
            parallel.fewest_ranks
            if parallel.bitwise or ranks.size >= parallel.fewest_ranks
            else parallel.ranks_per_copy
        )
        given = 1 if config.planner.auto_layout else given
        if given > 1 and ranks.size % given == 0:
            return {}
        flags: dict[str, Any]
        if given > 1 and fixed:
            flags = {"nproc_per_node": ranks.size - ranks.size % given, "why": f"--no-morphing needs {given}."}
        else:
            plan = plan_with(UNSPLIT | {"nproc_per_node": None})
            on_hosts = config.replace(gpus_per_node=self._seat.local_size)
            # Hosts may differ, so one rank decides for all.
            chosen = ranks.together(lambda: layout_for(on_hosts, plan, ranks.size) if ranks.rank == 0 else None)
            flags = ranks.broadcast_json(chosen, 0)
        if flags["nproc_per_node"] < ranks.size:
            # Those of --rollout-ranks are in the job, but not among the trainer's.
            usable = flags["nproc_per_node"] and flags["nproc_per_node"] + self._seat.size - ranks.size
            self._tell(usable=usable, unusable=flags.get("why", ""))
            raise RoundOver
        return flags | {"nproc_per_node": None, "auto_layout": False}

    def _check_saving(self, config: TrainConfig) -> None:
        flags = config.checkpoint
        if flags.save and not flags.save_interval and not self._briefing.facts.get("trained"):
            say("note: without --save-interval, a crash loses all steps since the machines last changed.")
        deadline = time.monotonic() + min(_LOCK_LEASE_SECONDS, 30 * config.parallel.distributed_timeout_minutes)
        while flags.save and self._briefing.host_was_lost and time.monotonic() < deadline:
            with contextlib.suppress(InputError):
                lock_folder(path_of(flags.save)).close()
                return
            time.sleep(0.2)

    def _recall(self, what: str) -> Any:
        return self._briefing.facts.get(f"{what}/{self._trainers}")

    def _tell(self, **facts: Any) -> None:
        if self._seat.rank == 0:
            self._link.send(Facts(facts))
