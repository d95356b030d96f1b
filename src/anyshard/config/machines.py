"""The flags, from Varuna's launcher, that say which machines a job has."""

from dataclasses import dataclass

from anyshard.config.fields import Section, flag


@dataclass(frozen=True)
class MachinesConfig(Section):
    """Machines"""

    machine_list: str | None = flag(None, "A file with one line per host: HOST [SLOTS].", form="local")
    gpus_per_node: int | None = flag(None, "Slots of a host. On one host, the default for --nproc-per-node.", low=1)
    no_morphing: bool = flag(False, "Keep the layout when the machine list changes.")
    profiling: bool = flag(False, "Write a profile for the planner under --save, and do not train.")
