"""`anyshard launch` on one host, from its flags to the job's exit status."""

import dataclasses
import hashlib
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from anyshard.comm.network import can_listen_on, listening_address, names_this_machine
from anyshard.config.launch import LaunchConfig
from anyshard.errors import InputError, TrainingError
from anyshard.launch.elastic.machine_list import MachineList, Machines
from anyshard.launch.elastic.tether import tied_to_ssh
from anyshard.launch.pool import await_fork_server, start_fork_server
from anyshard.signals import handling_stop_signals
from anyshard.terminal import warn

if TYPE_CHECKING:
    from anyshard.launch.elastic.rendezvous import Rendezvous
    from anyshard.launch.elastic.stores import RendezvousStore


class Command(NamedTuple):
    words: Sequence[str]
    """As typed after `--`, for the agents of other hosts."""
    entry: Callable[[], object]
    """Runs it on one rank. It must pickle."""
    modules: Sequence[str] = ()
    """What it will import, to be loaded once for all rounds."""
    metrics_file: str | None = None


def launch(config: LaunchConfig, command: Command) -> None:
    """Take part in the job until it ends or this host leaves. Raises the error that ended the job, if one did."""
    machine_list = MachineList(str(config.machine_list), warn)
    machines = _read(machine_list, config)
    config = _completed(config, command, machines)
    os.environ.update(_read_environment(config.env_file))
    signals: list[int] = []
    with handling_stop_signals(signals.append), tied_to_ssh(config):
        start_fork_server(["anyshard.launch.elastic.supervisor", *command.modules])
        meeting = _meet(config, command, machine_list, machines)
        from anyshard.launch.elastic.agent import Agent
        from anyshard.launch.elastic.supervisor import scratch_folder

        threading.Thread(target=_get_ready, args=(meeting,), daemon=True).start()
        with handling_stop_signals(lambda number: _heed(number, meeting, config)):
            for number in signals:
                _heed(number, meeting, config)
            try:
                Agent(config, meeting, command.entry).run()
            finally:
                meeting.shutdown()
        job = meeting.job
        if meeting.leads and job.exit_status is not None and not job.stopping:
            shutil.rmtree(scratch_folder(config), ignore_errors=True)
        if job.exit_status and (meeting.leads or not config.started_for):
            raise (InputError if job.exit_status == InputError.exit_status else TrainingError)(job.message)


def _read(machine_list: MachineList, config: LaunchConfig) -> Machines:
    try:
        return machine_list.read()
    except InputError:
        # A joining host has its orders from the leader, and may find the file in the middle of an edit.
        if config.join:
            return {}
        raise


def _completed(config: LaunchConfig, command: Command, machines: Machines) -> LaunchConfig:
    """Fill in this host's name and role, and the job's id."""
    endpoint = config.endpoints[0] if config.endpoints and not config.uses_etcd else None
    join = config.join or bool(endpoint and not can_listen_on(endpoint.host))
    own = [host for host in machines if names_this_machine(host) and not (join and host == "localhost")]
    digest = hashlib.sha256(json.dumps([os.getcwd(), *command.words]).encode()).hexdigest()[:16]
    host = config.host or next(iter(own), socket.gethostname())
    return dataclasses.replace(config, join=join, host=host, rdzv_id=config.rdzv_id or digest)


def _read_environment(path: str | None) -> dict[str, str]:
    if path is None:
        return {}
    try:
        words = shlex.split(Path(path).read_text(), comments=True)
    except (OSError, ValueError) as error:
        raise InputError(f"--env-file {path} cannot be read ({error}); check the path and the quotes.") from None
    found = {word: re.fullmatch(r"([A-Za-z_]\w*)=([^\0]*)", word) for word in words if word != "export"}
    if wrong := [word for word, match in found.items() if not match]:
        raise InputError(f"--env-file {path} holds {wrong[0]!a:.80}; write NAME=VALUE, with quotes around any spaces.")
    return {match[1]: match[2] for match in found.values() if match}


def _meet(config: LaunchConfig, command: Command, machine_list: MachineList, machines: Machines) -> "Rendezvous":
    """Import torch, which the fork server is doing too just now, and set up this host's side of the rendezvous."""
    # The store's client would log a stack trace at each lost connection. Workers keep their own level.
    quiet = {} if "TORCH_CPP_LOG_LEVEL" in os.environ else {"TORCH_CPP_LOG_LEVEL": "ERROR"}
    os.environ.update(quiet)
    try:
        from anyshard.launch.elastic.leader import Leader
        from anyshard.launch.elastic.rendezvous import Rendezvous
        from anyshard.launch.elastic.state import JobState
    finally:
        for name in quiet:
            del os.environ[name]
    store = _store(config, machines)
    facts: dict[str, Any] = {"metrics_file": str(Path(command.metrics_file).absolute())} if command.metrics_file else {}
    leader = Leader(config, command.words, store, machine_list)
    return Rendezvous(config, store, leader, JobState(secrets.token_hex(4), facts=facts), machines)


def _store(config: LaunchConfig, machines: Machines) -> "RendezvousStore":
    from anyshard.launch.elastic.etcd import EtcdStore
    from anyshard.launch.elastic.stores import HostedStore, RemoteStore

    if config.uses_etcd:
        return EtcdStore(config.endpoints, config.host_timeout / 4)
    if config.join:
        return RemoteStore(config.endpoints[0], config.host_timeout / 2)
    store = HostedStore()
    for host, port, _ in config.endpoints:
        store.listen(listening_address(host, machines), port)
    return store


def _get_ready(meeting: "Rendezvous") -> None:
    import torch

    meeting.report.devices = torch.cuda.device_count() or 1
    await_fork_server()
    meeting.report.ready = True


def _heed(number: int, meeting: "Rendezvous", config: LaunchConfig) -> None:
    """SIGTERM says that this host is going away. That ends the job only if the store goes with it."""
    if number == signal.SIGTERM and (config.uses_etcd or config.join):
        meeting.report.wish = "leave"
    else:
        meeting.set_closed()
