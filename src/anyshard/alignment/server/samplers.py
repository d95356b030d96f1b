"""A server as the one place for weights, and as what draws from them."""

import contextlib
import functools
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from anyshard.alignment.server import nccl
from anyshard.alignment.server.carriers import ByFolder, ByNccl, Carrier
from anyshard.alignment.server.client import Client, ServerFailure
from anyshard.alignment.server.completions import completion_of
from anyshard.alignment.server.session import ServerSession
from anyshard.comm.group import Group
from anyshard.config.alignment import RlConfig
from anyshard.inference.requests import Sampling
from anyshard.inference.stream import stream_weights
from anyshard.inference.sync import LiveModel
from anyshard.training.recipe import Run

_PAUSES_FOR_THE_CACHE = (0, 0.1, 0.5, 2.0)


class Server:
    """Every rank of the job has one. Only the first talks to the server."""

    slots = 1
    on_devices = False

    def __init__(self, run: Run, config: RlConfig, source: LiveModel, ranks: Group) -> None:
        """ranks: those that draw together."""
        self.ranks, self._job, self._source = ranks, run.world.host, source
        self._client = Client(config.placement, run.watchdog)
        self._dtype, self._vocab_size = run.plan.dtype, run.plan.architecture.vocab_size
        self._most_open = config.rollout.generator_batch_size
        self._label = ""
        self._session: ServerSession | None = None
        self._carrier = self._job.together(lambda: None if self._job.rank else self._choose_carrier(run, config))
        run.resources.callback(self._close)

    def sampler(self, slot: int) -> "Server":
        return self

    def session(self, sampling: Sampling, ranks: Group | None = None) -> ServerSession:
        """ranks: in place of those that usually draw."""
        read = functools.partial(completion_of, label=self._label, vocab_size=self._vocab_size)
        self._session = ServerSession(self._client, ranks or self.ranks, sampling, read, self._most_open)
        return self._session

    def sync(self, slot: int) -> None:
        """After a failure the server stays paused, since its weights may be a mixture. The next sync mends that."""
        self._job.on_first(self._pause)
        stream_weights(self._source, self._send, self._dtype)
        self._job.on_first(self._resume)

    def moved(self) -> None:
        """A stream asks the trainer anew for its weights each time."""

    def _choose_carrier(self, run: Run, config: RlConfig) -> Carrier:
        if folder := config.placement.rollout_server_folder:
            return ByFolder(self._client, Path(folder))
        return ByNccl(self._client, nccl.load_library(run.world.device.type == "cpu"), run.world.device)

    def _pause(self) -> None:
        with self._naming_the_server():
            # Whatever still runs there has been given up, by this run or by one that was killed.
            self._client.call("POST", "/pause?mode=abort")

    def _send(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        assert self._carrier is not None
        # No other run and no other step has this label, and every completion must come back with it.
        self._label = f"anyshard-{uuid.uuid4().hex[:16]}"
        try:
            with self._naming_the_server():
                self._carrier.send(tensors, self._label)
        except BaseException:
            self._carrier.close()
            raise

    def _resume(self) -> None:
        with self._naming_the_server():
            for pause in _PAUSES_FOR_THE_CACHE:
                time.sleep(pause)
                if self._client.call("POST", "/reset_prefix_cache") == {"success": True}:
                    self._client.call("POST", "/resume")
                    return
            raise ServerFailure("does not empty its prefix cache, which the old weights have filled; restart it.")

    @contextlib.contextmanager
    def _naming_the_server(self) -> Iterator[None]:
        try:
            yield
        except ServerFailure as failure:
            raise self._client.error(failure) from None

    def _close(self) -> None:
        if self._session:
            self._session.close()
        if self._carrier:
            self._carrier.close()
