"""The flags of `anyshard launch`."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from anyshard.config.fields import Section, flag
from anyshard.errors import InputError

HOST_NAME = re.compile(r"(?:[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}@)?[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
"""No such name can pass for an option of ssh, or mean anything to a shell."""
MAX_SLOTS = 4096
_DEFAULT_PORTS = {"c10d": 29400, "etcd": 2379}


class Endpoint(NamedTuple):
    host: str
    port: int
    tls: bool = False

    def __str__(self) -> str:
        return f"{'https://' * self.tls}{self.host}:{self.port}"


@dataclass(frozen=True)
class LaunchConfig(Section):
    """Elastic jobs"""

    machine_list: str | None = flag(
        None, "A file with one line per host: HOST [SLOTS]. Edit it to change the job.", form="local"
    )
    gpus_per_node: int | None = flag(
        None, "Slots of a host whose line gives none. Default: its GPUs, or 1.", low=1, high=MAX_SLOTS
    )
    min_slots: int = flag(1, "With fewer slots than this, wait.", low=1)
    no_morphing: bool = flag(False, "Keep the first layout: wait while slots are missing, and hold others as spares.")
    max_restarts: int = flag(3, "Failures, with no new checkpoint between them, that the job survives.", low=0)
    host_timeout: float = flag(10.0, "Seconds of silence after which a host is lost.", low=1)
    worker_timeout: float = flag(120.0, "Seconds without a sign of life after which a worker is frozen.", low=2)
    rdzv_backend: Literal["c10d", "etcd"] = flag(
        "c10d", "Where hosts meet. c10d is a store inside the launcher; etcd outlives it."
    )
    rdzv_endpoint: tuple[str, ...] = flag(
        (),
        "HOST[:PORT] of that store, or of each etcd member. Default: the launcher's address towards the first other "
        "host, and a free port.",
        aliases=("manager_ip",),
    )
    rdzv_id: str | None = flag(None, "Tells jobs in one store apart. Default: derived from the command and its folder.")
    ssh: str = flag("ssh", "The program, with any options, that starts agents on other hosts.")
    no_ssh: bool = flag(False, "Start no agents: run this same command on every host instead.")
    host: str | None = flag(None, "This host's name in the machine list. Default: its host name or address.")
    join: bool = flag(False, "Join another launcher's store. Implied if --rdzv-endpoint names another machine.")
    started_for: str | None = flag(None, "Set on the agents that ssh starts, which end with that job.")
    code_dir: str | None = flag(
        None, "The folder in which the command runs, on every host. Default: this one.", form="local"
    )
    env_file: str | None = flag(
        None, "NAME=VALUE lines to add to the workers' environment, on every host.", form="local"
    )
    nstages: int | None = flag(None, "Varuna's name for the command's --pp.", low=1)
    chunk_size: int | None = flag(None, "Varuna's name for the command's --micro-batch-size.", low=1)
    batch_size: int | None = flag(None, "Varuna's name for the command's --global-batch-size.", low=1)
    resume: bool = flag(False, "Varuna's; without effect, as a checkpoint under --save is always resumed.")

    def check(self) -> None:
        if self.host and not HOST_NAME.fullmatch(self.host):
            raise InputError(f"--host is {self.host!r:.200}; give a host name as the machine list has it.")
        if self.rdzv_id and not re.fullmatch(r"\w[\w.-]{0,99}", self.rdzv_id, re.ASCII):
            raise InputError(f"--rdzv-id is {self.rdzv_id!r:.200}; use letters, digits, dots and dashes.")
        needs_endpoint = {"--rdzv-backend etcd": self.uses_etcd, "--join": self.join, "--no-ssh": self.no_ssh}
        if not self.endpoints and (name := next((name for name, given in needs_endpoint.items() if given), None)):
            raise InputError(f"{name} needs --rdzv-endpoint HOST:PORT, the place where the hosts meet.")
        if len(self.endpoints) > 1 and not self.uses_etcd:
            raise InputError("only etcd has several endpoints; give one, or add --rdzv-backend etcd.")

    @property
    def uses_etcd(self) -> bool:
        return self.rdzv_backend == "etcd"

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self._endpoint(text) for words in self.rdzv_endpoint for text in words.split(",")]

    @property
    def command_flags(self) -> dict[str, int]:
        """What Varuna's launcher flags say about the command that is launched."""
        flags = {"pp": self.nstages, "micro_batch_size": self.chunk_size, "global_batch_size": self.batch_size}
        return {name: value for name, value in flags.items() if value}

    def _endpoint(self, text: str) -> Endpoint:
        found = re.fullmatch(r"(?:http(s?)://)?([A-Za-z0-9_][A-Za-z0-9_.-]{0,252})(?::([0-9]{1,5}))?/?", text)
        if not found or int(found[3] or 0) > 65535:
            raise InputError(f"--rdzv-endpoint is {text!r:.200}; give HOST:PORT, with a name or an IPv4 address.")
        return Endpoint(found[2], int(found[3] or _DEFAULT_PORTS[self.rdzv_backend]), bool(found[1]))
