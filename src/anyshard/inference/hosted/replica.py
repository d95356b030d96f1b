"""Running a replica's rows through the stages of a class of `transformers`."""

import warnings
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from anyshard.inference.hosted.choice import way_of
from anyshard.inference.hosted.feeds import Batch, Feed, Limits
from anyshard.inference.requests import Sampling
from anyshard.inference.rows import Row
from anyshard.inference.sampler import draw_key, sample_split
from anyshard.inference.stops import Stops
from anyshard.model.heads import Heads
from anyshard.model.hosted.anatomy import kind_of
from anyshard.model.hosted.classes import config_of
from anyshard.model.hosted.long_rope import short_length
from anyshard.model.hosted.stages import HostedStages

_PROMPT_TOKENS_PER_PASS = {"cpu": 1024, "cuda": 8192}


class HostedReplica:
    """A `Replica`. It has one batch, so the ranks of a pipeline take turns."""

    def __init__(
        self,
        model: HostedStages,
        most_rows: int,
        room: Callable[[], int],
        sampling: Sampling,
        stops: Stops,
        on_token: Callable[[int, int], object] | None,
    ) -> None:
        self._model, self._mesh, self.room = model, model.builder.mesh, room
        self._sampling, self._stops, self._on_token = sampling, stops, on_token
        hosted, device, in_stages = model.hosted, self._mesh.device, self._mesh.layout.num_stages > 1
        self._way = way_of(hosted, model.seq_length, in_stages)
        if not self._way.cached and self._mesh.rank == 0:
            can = in_stages and way_of(hosted, model.seq_length, False).cached
            fix = "generate without a pipeline to use its cache" if can else "keep the sequences short"
            message = f"{kind_of(hosted)} computes each sequence anew for every token, which is slow; {fix}."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        context, short = model.builder.architecture.max_positions, short_length(config_of(hosted))
        self._limits = Limits(device, most_rows, 0, _PROMPT_TOKENS_PER_PASS[device.type], context, short)
        self._bytes_per_token = _cache_per_position(model) * model.weight_dtype.itemsize
        self._waiting: deque[Row] = deque()
        self._batch: Batch[Row] = self._way.batch(self._limits)

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def remove(self, row: Row) -> None:
        row.finished = True
        if row in self._waiting:
            self._waiting.remove(row)

    @torch.inference_mode()
    def run(self, room: int, passes: float) -> list[Row]:
        self._limits.cached_tokens, finished = room // self._bytes_per_token, list[Row]()
        while passes > 0 and (feed := self._batch.next_feed(self._waiting)):
            for row, (token, log_prob) in zip(feed.drawing, self._drawn(feed).tolist()):
                row.add(int(token), log_prob, self._stops)
                if self._on_token:
                    self._on_token(row.ticket, int(token))
            finished += [row for row in feed.drawing if row.finished]
            passes -= 1
        return finished

    def release(self) -> None:
        self._waiting.extendleft(row for row in reversed(self._batch.rows) if not row.finished)
        self._batch = self._way.batch(self._limits)

    def _drawn(self, feed: Feed[Row]) -> Tensor:
        """-> [drawing rows, 2], float64: ids and log-probabilities, on all ranks of the replica."""
        mesh, hidden, waits = self._mesh, None, []
        pipeline = [mesh.layout.rank(mesh.at._replace(pp=pp)) for pp in range(mesh.layout.pp)]
        before, after = (mesh.at.pp - 1) % len(pipeline), (mesh.at.pp + 1) % len(pipeline)
        drawn = torch.empty(len(feed.drawing), 2, dtype=torch.float64)
        for number, stage in self._model.stages.items():
            if number and len(pipeline) > 1:
                hidden = stage.empty(stage.sections.own.start, feed.shape)
                mesh.link(before, 1).start_receive(hidden, before)()
            hidden = feed.run(stage.sections, hidden)
            if stage.heads:
                drawn = self._draw(stage.heads, feed.last_states(hidden), feed)
                waits.append(mesh.host.start_exchange([(drawn, rank) for rank in pipeline[:-1]], []))
            elif len(pipeline) > 1:
                waits.append(mesh.link(mesh.at.pp, 1).start_send(hidden.contiguous(), after))
        if mesh.at.pp < len(pipeline) - 1:
            waits.append(mesh.host.start_receive(drawn, pipeline[-1]))
        for wait in waits:
            wait()
        return drawn

    def _draw(self, heads: Heads, states: Tensor, feed: Feed[Row]) -> Tensor:
        vocabulary = heads.vocabulary
        assert vocabulary is not None
        keys = torch.tensor([draw_key(row.seed, len(row.log_probs)) for row in feed.drawing], dtype=torch.int32)
        logits, keys = vocabulary.logits(states.to(self._model.weight_dtype)), keys.to(states.device)
        return sample_split(logits, vocabulary.size, vocabulary.group, keys, self._sampling).cpu()


def _cache_per_position(model: HostedStages) -> int:
    """Return the elements on the fullest rank. For a class's own attention, assume as many as it could have."""
    a, layout = model.builder.architecture, model.builder.mesh.layout
    by_rank, ranks = [0] * layout.pp, layout.tp if model.split.deals_heads else 1
    for (section, _), call in model.manner.calls.items():
        even = call.kv_heads % ranks == 0 or (ranks % call.kv_heads == 0 and call.heads % ranks == 0)
        heads = -(-(call.kv_heads if even else call.heads) // ranks)
        layer = model.trace.calls[min(max(section, 0), len(model.trace.calls) - 1)]
        by_rank[layout.stage_of(layer) % layout.pp] += heads * (call.width + call.value_width)
    return max(by_rank) or 2 * a.hidden_size * -(-a.num_layers // layout.pp)
