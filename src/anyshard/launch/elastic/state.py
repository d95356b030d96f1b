"""All that hosts tell each other: the leader's `JobState`, and each agent's `Report`. Both travel as JSON."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from anyshard.errors import InputError
from anyshard.launch.elastic.machine_list import Machines

VERSION = 1
Order = Literal["run", "pause", "kill"]


@dataclass
class _Document:
    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)}).encode()

    @classmethod
    def decode(cls, content: bytes) -> Self | None:
        """Return None for a key that nobody has written yet."""
        if not content:
            return None
        try:
            values = json.loads(content)
            if 1 <= values.pop("version") <= VERSION:
                return cls(**values)
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise InputError(
            "the rendezvous store holds the state of another version of anyshard; "
            "install the same one on every host, or choose another --rdzv-id."
        )


@dataclass
class Report(_Document):
    life: str
    """Tells this agent from earlier ones on its host."""
    beat: int = 0
    ready: bool = False
    devices: int = 1
    address: str = ""
    port: int = 0
    """Where the workers of the next round meet, should this host come first in it."""
    wish: Literal["stay", "leave", "stop"] = "stay"
    gone: bool = False
    round: int = 0
    """The last round that gave this host seats. The fields below are about that round."""
    busy: bool = False
    """Some worker's process still exists."""
    outcome: Literal["finished", "paused"] | None = None
    failure: dict[str, Any] | None = None
    """Its kind, time, message and exit status."""
    straggler: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class JobState(_Document):
    id: str
    leader: str = ""
    """The life of the leading agent."""
    beat: int = 0
    listed: Machines = field(default_factory=dict)
    round: int = 0
    seats: dict[str, int] = field(default_factory=dict)
    """Each host's workers in this round, in the order of ranks. Empty between rounds."""
    lives: dict[str, str] = field(default_factory=dict)
    address: str = ""
    port: int = 0
    order: Order = "run"
    reason: str = "start"
    """Why this round began or, once it has ended, why the next will."""
    lost: list[str] = field(default_factory=list)
    announced: bool = False
    """The round was asked to pause."""
    stopping: bool = False
    waiting: str | None = None
    failures: int = 0
    """Since the last new checkpoint."""
    usable: dict[str, int] = field(default_factory=dict)
    """For a number of slots that no layout can fill, the most that one can."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What rank 0 has told, over all rounds; see `supervisor`."""
    exit_status: int | None = None
    message: str = ""

    @property
    def size(self) -> int:
        return sum(self.seats.values())

    def wants(self, host: str) -> bool:
        return self.listed.get(host, 0) != 0

    def ranks_of(self, host: str) -> range:
        first = sum(list(self.seats.values())[: list(self.seats).index(host)])
        return range(first, first + self.seats[host])
