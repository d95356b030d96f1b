"""A model that generates, under any layout."""

import contextlib
import dataclasses
import functools
import hashlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from anyshard.checkpoint.huggingface.write import wrapper_prefix
from anyshard.checkpoint.quantized_base import with_codes
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Group
from anyshard.comm.mesh import Mesh
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture
from anyshard.config.fields import defaults_tagged
from anyshard.config.flags import from_values
from anyshard.config.generate import CapacityConfig, GeneratorConfig, LayoutConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError, TrainingError
from anyshard.inference.capacity import Budget
from anyshard.inference.decoding import Decoder, OnToken, Setup
from anyshard.inference.graph_check import with_checked_graphs
from anyshard.inference.graphs import recorder_for
from anyshard.inference.harness.answers import Answers, usable_length
from anyshard.inference.harness.tasks import require_harness
from anyshard.inference.hosted.choice import hosted_model
from anyshard.inference.hosted.replica import HostedReplica
from anyshard.inference.loading import open_model
from anyshard.inference.packing import has_room_to_pack, pack_matrices
from anyshard.inference.replicas import Replica, ReplicatedSession
from anyshard.inference.requests import Completion, Request, Sampling, Score, check_generates, final_lengths
from anyshard.inference.rows import Row
from anyshard.inference.scoring import episodes_of, score_episodes
from anyshard.inference.session import Session
from anyshard.inference.stops import Stops
from anyshard.kernels.choice import choose_kernels
from anyshard.kernels.demands import Demands
from anyshard.layout.grid import Layout
from anyshard.model.builder import StageBuilder
from anyshard.model.hosted.stages import HostedStages
from anyshard.model.stages import TransformerStages
from anyshard.model.tensors import model_tensors
from anyshard.model.transformer import Transformer
from anyshard.state.param import Held
from anyshard.state.parameters import Parameters
from anyshard.terminal import warn

__all__ = ["Completion", "Generator", "Request", "Sampling"]

_TYPICAL_LENGTH = 256
_PASSES_WORTH_PACKING = 32


def layout_for(architecture: Architecture, config: ParallelConfig, ranks: int) -> Layout:
    """The ranks that share rows or experts in training are replicas here."""
    config = dataclasses.replace(config, context_parallel_size=1, expert_model_parallel_size=1)
    if architecture.hosted:
        return hosted_model(architecture.trunk).layout(config, ranks)
    return Transformer(architecture.trunk, _TYPICAL_LENGTH).layout(config, ranks)


class Generator:
    """One rank's part of a model that generates. Make one with `from_flags` or `like`, and `close` it when done.

    All of its ranks make the same calls. It has no weights until a load or a sync.
    """

    def __init__(
        self,
        architecture: Architecture,
        mesh: Mesh,
        dtype: torch.dtype,
        config: ParallelConfig,
        *,
        max_batch_size: int = CapacityConfig.max_batch_size,
        cache_gib: float | None = CapacityConfig.cache_gib,
    ) -> None:
        check_generates(architecture := architecture.trunk)
        self.architecture, self.mesh, self.dtype = architecture, mesh, dtype
        self._capacity = CapacityConfig(max_batch_size=max_batch_size, cache_gib=cache_gib)
        # A pass changes its shape at every token, which would have compiled kernels compiled again.
        config = dataclasses.replace(
            config, **defaults_tagged(config, "training"), compile=False, sequence_parallel=False
        )
        hosted = hosted_model(architecture, dtype) if architecture.hosted else None
        demands = hosted.demands() if hosted else Demands(architecture, dtype)
        kernels = choose_kernels(demands, mesh.device, config, mesh.host)
        for warning in kernels.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        builder = StageBuilder(architecture, model_tensors(architecture), mesh, config, kernels)
        self._model = (
            HostedStages(builder, hosted.seq_length, dtype, trains=False)
            if hosted
            else TransformerStages(builder, dtype)
        )
        self._parameters = Parameters(self._model.units, mesh, dtype, config, trainable=False)
        self._pack_matrix = kernels.pack
        for stage in self._model.stages.values():
            stage.eval()
        self._budget = budget = Budget(architecture, mesh.layout, dtype, mesh.device, self._capacity)
        if isinstance(self._model, TransformerStages):
            recorder = recorder_for(mesh, kernels, config)
            self._setup = Setup(self._model, architecture, mesh, kernels, budget, recorder is not None, recorder)
        self._sessions: weakref.WeakSet[ReplicatedSession] = weakref.WeakSet()
        self._whole = self._graphs_checked = False
        self._passes = 0
        """About how many have been asked of the present weights."""
        self.tokenizer: Tokenizer | None = None
        self.wrapper_prefix: str | None = None
        self.world: World | None = None
        self._resources = contextlib.ExitStack()

    @classmethod
    def from_flags(cls, flags: GeneratorConfig | Mapping[str, Any]) -> Self:
        """Load the model that flags such as `hf_model`, `load`, `tp`, `pp` and `bf16` name, on all ranks of the job."""
        config = flags if isinstance(flags, GeneratorConfig) else from_values(GeneratorConfig, flags)
        with contextlib.ExitStack() as resources:
            world = resources.enter_context(contextlib.closing(World(config.layout.parallel)))
            checkpoint, architecture, tokenizer = world.host.together(lambda: open_model(config))
            for note in checkpoint.notes if world.rank == 0 else ():
                warn(note)
            generator = cls.on_ranks(architecture, torch.float32, config.layout, world, range(world.size))
            assert generator is not None
            resources.push(generator._resources)
            world.host.together(lambda: generator.load(checkpoint))
            generator.wrapper_prefix = None if architecture.hosted else wrapper_prefix(checkpoint)
            generator.tokenizer, generator._resources = tokenizer, resources.pop_all()
        return generator

    @classmethod
    def like(cls, model: Any, ranks: Sequence[int] | None = None, **flags: Any) -> Self | None:
        """Return a generator for a trainer's `live_model`, in its precision, to be filled by a `WeightSync`.

        flags: its own layout, such as `tp=2`. ranks: where it runs; by default all. Other ranks call too, and get None.
        """
        world, chosen = model.world, sorted(set(range(model.world.size) if ranks is None else ranks))
        if world is None or model.architecture is None:
            raise InputError("a generator can be made only like a trainer's transformer, or like another generator.")
        if not chosen or chosen[0] < 0 or chosen[-1] >= world.size:
            raise InputError(f"a generator cannot run on ranks {chosen}; choose from 0 to {world.size - 1}.")
        check_generates(model.architecture)
        dtype = model.weights()[0].tensor.dtype
        generator = cls.on_ranks(model.architecture, dtype, from_values(LayoutConfig, flags), world, chosen)
        if generator:
            generator.tokenizer, generator.wrapper_prefix = model.tokenizer, model.wrapper_prefix
        return generator

    @classmethod
    def on_ranks(
        cls, architecture: Architecture, dtype: torch.dtype, config: LayoutConfig, world: World, ranks: Sequence[int]
    ) -> Self | None:
        """Return a generator without weights, or None on the other ranks. No part of the public API."""
        mesh = world.mesh(layout_for(architecture, config.parallel, len(ranks)), ranks=ranks)
        if not mesh.member:
            return None
        limits = config.capacity
        dtype = getattr(torch, limits.dtype_name) if limits.dtype_name else dtype
        generator = cls(
            architecture, mesh, dtype, config.parallel, max_batch_size=limits.max_batch_size, cache_gib=limits.cache_gib
        )
        generator.world = world
        generator._resources.callback(mesh.close)
        return generator

    def close(self) -> None:
        # NCCL's groups cannot be destroyed under graphs that use them.
        self.release()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        self.close()

    def weights(self) -> list[Held]:
        """Return this rank's boxes. Write to them only within `updating`."""
        return self._parameters.weights()

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Refuse to generate from now until such a block has ended without an error."""
        self._whole, self._passes = False, 0
        self.release()
        for param in self._parameters.params:
            param.packed = None
        yield
        self._whole = True

    def load(self, source: Checkpoint) -> None:
        """Read just this rank's boxes from a checkpoint of any format and layout."""
        with self.updating():
            with_codes(source, self.architecture).read_all(self.weights())

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_token: OnToken | None = None
    ) -> list[Completion]:
        """Return a completion for each request, on every rank. The replicas share out the work.

        on_token(request's index, token) is called as tokens are drawn, on the ranks of the replica that draws them.
        """

        def check() -> None:
            self._check_whole()
            final_lengths(self.architecture, requests, sampling)
            Stops(sampling, self.tokenizer)

        self.mesh.host.together(check)
        with contextlib.closing(self._open(sampling, on_token, keeps=False)) as session:
            tickets = [session.submit(request) for request in requests]
            completions = session.finish()
        return [completions[ticket] for ticket in tickets]

    @property
    def ranks(self) -> Group:
        """The hosts that call it together."""
        return self.mesh.host

    def session(self, sampling: Sampling) -> Session:
        """Return a running batch, which requests join and leave. It has a cache of its own until it is closed."""
        return self._open(sampling, None, keeps=True)

    def release(self) -> None:
        """Give the memory of its sessions' caches back. Their pending requests go on at the next `advance`."""
        for session in self._sessions:
            session.release()

    def score(self, pairs: Sequence[tuple[Sequence[int], Sequence[int]] | tuple[str, str]]) -> list[Score]:
        """Return the score of each (context, continuation), as ids or as texts, on every rank.

        The replicas share out the work, and what contexts have in common is computed once.
        """
        self.mesh.host.together(self._check_whole)
        episodes = self.mesh.host.together(lambda: episodes_of(pairs, self.architecture, self.tokenizer))
        self._check_same_on_all_ranks(episodes)
        return score_episodes(self._model, self.mesh, self.architecture, episodes)

    def for_lm_eval(self, *, max_length: int | None = None) -> Any:
        """Return a model for `lm_eval.simple_evaluate`, which all ranks then call alike.

        max_length: the tokens that prompts are cut to fit; by default the model's context.
        """
        require_harness()
        from anyshard.inference.harness.adapter import HarnessModel

        if self.tokenizer is None:
            raise InputError("benchmarks need a tokenizer, and the model has none; give --tokenizer-model.")
        return HarnessModel(Answers(self, self.tokenizer, usable_length(self.architecture, max_length)))

    def _check_whole(self) -> None:
        if not self._whole:
            raise TrainingError("the generator has no whole set of weights; finish a load or a weight sync first.")

    def _check_same_on_all_ranks(self, asked: object) -> None:
        """Ranks that were asked different things would wait for each other for ever."""
        if self.mesh.host.size > 1:
            own = int.from_bytes(hashlib.blake2b(repr(asked).encode(), digest_size=5).digest())
            if self.mesh.host.all_reduce(torch.tensor([own])).item() != own * self.mesh.host.size:
                raise InputError("the ranks of a generator were given different requests; pass the same on all.")

    def _open(self, sampling: Sampling, on_token: OnToken | None, keeps: bool) -> ReplicatedSession:
        stops = Stops(sampling, self.tokenizer)
        replica = functools.partial(self._replica, sampling, stops, on_token, keeps)
        session = ReplicatedSession(replica, self.mesh, self.architecture, sampling, self._prepare)
        self._sessions.add(session)
        return session

    def _replica(self, sampling: Sampling, stops: Stops, on_token: OnToken | None, keeps: bool) -> Replica:
        if isinstance(self._model, HostedStages):
            room = functools.partial(self._budget.room, 0)
            return HostedReplica(self._model, self._capacity.max_batch_size, room, sampling, stops, on_token)
        return Decoder(self._setup, sampling, stops, on_token, keeps)

    @torch.inference_mode()
    def _prepare(self, rows: Sequence[Row]) -> None:
        """Do what needs the weights. rows: those that are about to join this replica."""
        self.mesh.host.together(self._check_whole)
        if not self.architecture.hosted and self._setup.recorder and not self._graphs_checked:
            self._setup, self._graphs_checked = with_checked_graphs(self._setup), True
        before, new_tokens = self._passes, [row.final_length - len(row.tokens) for row in rows]
        self._passes += max([*new_tokens, sum(new_tokens) // self._capacity.max_batch_size])
        if before < _PASSES_WORTH_PACKING <= self._passes and self._pack_matrix:
            held = sum(bucket.weights.nbytes for bucket in self._parameters.buckets) * self.mesh.layout.world_size
            if has_room_to_pack(self.architecture, held, self.dtype.itemsize):
                pack_matrices(self._model, self._pack_matrix)
