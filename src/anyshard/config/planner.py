"""The flags of the profiler and the planner."""

from dataclasses import dataclass
from typing import Literal

from anyshard.config.fields import Section, flag
from anyshard.errors import InputError


@dataclass(frozen=True)
class PlannerConfig(Section):
    """Planner"""

    auto_layout: bool = flag(False, "Let the planner choose the layout, in place of all the layout flags.")
    profile_file: str | None = flag(None, "Measurements from `anyshard profile`. Default: estimates.", form="local")
    memory_gib: float | None = flag(
        None, "What the planner may use per device. Default: 90% of it.", low=1e-6, high=1e9
    )


@dataclass(frozen=True)
class ProfileOptions(Section):
    """Profile (and all the flags of `anyshard train`)"""

    output: str | None = flag(None, "The JSON file to write.", form="local")
    seconds_per_measurement: float = flag(0.3, "Repeat each timing for about this long.", low=0, high=3600)


@dataclass(frozen=True)
class PlanOptions(Section):
    """Plan (and all the flags of `anyshard train`; a layout flag that is given is kept in every plan)"""

    devices: int | None = flag(None, "Devices, or CPU processes, over all hosts.", low=1, high=1 << 20)
    json: bool = flag(False, "Print every plan as JSON.")
    top: int = flag(10, "Rows in the table.", low=1)
    timeline: str | None = flag(
        None, "Draw the best plan's step into this image, such as step.png or step.svg.", form="local"
    )
    machine: Literal["v100", "a100", "h100", "h200", "b200"] | None = flag(
        None, "Plan for hosts of 8 such GPUs, with no profile. --peak-tflops and --gpus-per-node change it."
    )
    memory_gb_per_second: float | None = flag(None, "A described device's memory bandwidth.", low=1e-6)
    within_host_gb_per_second: float | None = flag(None, "A device's link to its host's others, each way.", low=1e-6)
    between_hosts_gb_per_second: float | None = flag(None, "A device's share of the network, each way.", low=1e-6)

    def check(self) -> None:
        if self.timeline and not self.timeline.lower().endswith((".png", ".svg", ".pdf")):
            raise InputError(f"--timeline is {self.timeline}; end the name in .png, .svg or .pdf.")
