"""A job in two parts, each of which works at its own pace."""

import contextlib

import torch.distributed as dist

from anyshard.comm.handles import new_handle, unbound_default_group
from anyshard.comm.line import Line
from anyshard.comm.world import World


class Sides:
    """The job's first ranks and its last. All ranks make it together."""

    def __init__(self, job: World, last: int, resources: contextlib.ExitStack) -> None:
        cut, self.job = job.size - last, job
        job.device_group()
        resources.enter_context(unbound_default_group())
        world = next(filter(None, [job.part(range(cut)), job.part(range(cut, job.size))]))
        self.world = resources.enter_context(contextlib.closing(world))
        """This rank's side."""
        self.is_last = job.rank >= cut
        self._stranger = 0 if self.is_last else cut
        self.line: Line | None = None
        """Between the first ranks of the two sides."""
        if pair := job.part((0, cut)):
            resources.callback(pair.close)
            self.line = resources.enter_context(contextlib.closing(Line(pair.host, job.timeout.total_seconds())))

    @property
    def groups_made(self) -> int:
        return int(dist.get_pg_count())

    def catch_up(self, groups_made: int) -> None:
        """Count the groups that the other side has made for itself.

        PyTorch names a group by its number. So the sides make groups in turns, each after it has caught up.
        """
        while self.groups_made < groups_made:
            new_handle([self._stranger], self.job.timeout, "gloo")
