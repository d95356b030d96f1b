"""The log-probabilities of given continuations: packed forward passes, with no cache and few logits at a time."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.comm.mesh import Mesh
from anyshard.config.architecture import Architecture
from anyshard.data.microbatch import MicroBatch
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.data.text.vocabularies import UnreadableTextError
from anyshard.errors import InputError, TrainingError
from anyshard.inference.requests import Score, check_scorable
from anyshard.inference.text import encode_pair
from anyshard.inference.trees import TREE_TOKENS, Episode, Tree, can_branch, collate_trees, fill_batches, grow_trees
from anyshard.kernels.drawing import likeliest
from anyshard.model.heads import Output
from anyshard.model.protocol import StagedModel
from anyshard.pipeline.executor import Executor
from anyshard.pipeline.receives import receives_before
from anyshard.pipeline.schedules import actions_of_rank

_TOKENS_PER_PASS = {"cpu": 1024, "cuda": 8192}
_MOST_LOGITS = {"cpu": 2**23, "cuda": 2**27}
_BATCHES_PER_ROUND = 64


def episodes_of(pairs: Sequence[Any], architecture: Architecture, tokenizer: Tokenizer | None) -> list[Episode]:
    """pairs: each a context and its continuation, as ids or as texts."""
    episodes = []
    for number, pair in enumerate(pairs, 1):
        if isinstance(pair, str) or len(pair) != 2 or isinstance(pair[0], str) != isinstance(pair[1], str):
            raise InputError(f"pair {number} must be a context and a continuation, both texts or both ids.")
        if isinstance(pair[0], str):
            if tokenizer is None:
                raise InputError("the model has no tokenizer; score ids, or give --tokenizer-model.")
            try:
                pair = encode_pair(tokenizer, *pair)
            except UnreadableTextError as error:
                raise InputError(f"pair {number} cannot be read: {error}.") from None
        episodes.append(Episode(list(map(int, pair[0])), list(map(int, pair[1]))))
        check_scorable(architecture, episodes[-1].prompt, episodes[-1].completion, f"pair {number}")
    return episodes


@torch.inference_mode()
def score_episodes(
    model: StagedModel, mesh: Mesh, architecture: Architecture, episodes: Sequence[Episode]
) -> list[Score]:
    """Return a score for each episode, on every rank. Equal ones are computed once."""
    keys = [(tuple(episode.prompt), tuple(episode.completion)) for episode in episodes]
    # Sorted, neighbours share the most.
    distinct = [key for key in sorted(set(keys)) if key[1]]
    ordered = [Episode(*key) for key in distinct]
    starts = [0, *itertools.accumulate(len(episode.completion) for episode in ordered)]
    found = torch.zeros(starts[-1], 2)
    batches = _own_batches(ordered, mesh, architecture)
    for first in range(0, len(batches), _BATCHES_PER_ROUND):
        part = batches[first : first + _BATCHES_PER_ROUND]
        for trees, values in zip(part, _forward(model, mesh, [collate_trees(trees).to(mesh.device) for trees in part])):
            if mesh.at.tp == 0:
                found[starts[trees[0].episodes.start] : starts[trees[-1].episodes.stop]] = values.cpu()
    if ordered and mesh.host.all_reduce(found).isnan().any():
        raise TrainingError("the model's logits are not finite; check its weights, or use a wider precision.")
    log_probs, greedy = found[:, 0].tolist(), found[:, 1].bool().tolist()
    places = {key: slice(*span) for key, span in zip(distinct, itertools.pairwise(starts))}
    spans = [places[key] if key[1] else slice(0) for key in keys]
    return [Score(log_probs[span], greedy[span]) for span in spans]


def _own_batches(episodes: Sequence[Episode], mesh: Mesh, architecture: Architecture) -> list[list[Tree]]:
    """Return this replica's micro-batches. Each replica takes a run of rows with an equal share of the tokens."""
    longest_short = [limit] if (limit := architecture.longest_short_sequence) else []
    trees = grow_trees(episodes, range(len(episodes)), TREE_TOKENS, longest_short, can_branch(architecture))
    total, replicas = sum(len(tree.tokens) for tree in trees), mesh.batch.size
    before = itertools.accumulate((len(tree.tokens) for tree in trees), initial=0)
    own = [[tree] for tree, tokens in zip(trees, before) if tokens * replicas // total == mesh.batch.rank]
    return list(fill_batches(own, _TOKENS_PER_PASS[mesh.device.type], mesh.layout.pp))


def _forward(model: StagedModel, mesh: Mesh, batches: Sequence[MicroBatch]) -> list[Tensor]:
    """Return `_read` of each micro-batch on the last stage's ranks, and nothing on the others."""
    results: list[Tensor] = []

    def finish(output: Output, batch: Any) -> None:
        results.append(_read(output, batch))

    layout = mesh.layout
    shape = "forward", layout.pp, layout.virtual, len(batches), mesh.at.pp
    posts = receives_before(*shape) if mesh.backend == "nccl" and layout.pp > 1 else ()
    actions = actions_of_rank(*shape)
    Executor(mesh, model.stages, model.weight_gradients, actions, batches, finish, not posts, posts).run()
    return results


def _read(output: Output, batch: MicroBatch) -> Tensor:
    """-> [scored, 2]: each label's log-probability, and 1 if it is the likeliest token. One product serves both."""
    vocabulary, parts = output.vocabulary, []
    rows, group = vocabulary.rows, vocabulary.group
    size = max(1, _MOST_LOGITS[batch.tokens.device.type] * group.size // vocabulary.size)
    for at, labels in zip(batch.scored.split(size), batch.labels.split(size)):
        logits, own = output.logits(at), labels - rows.start
        best = likeliest(logits)
        largest = logits.gather(1, best[:, None])[:, 0]
        of_label = logits.gather(1, own.clamp(0, len(rows) - 1)[:, None])[:, 0]
        of_label = torch.where((own >= 0) & (own < len(rows)), of_label, 0.0)
        log_sum = logits.sub_(largest[:, None]).exp_().sum(dim=1).log_() + largest
        parts.append(torch.stack([log_sum, of_label, largest, (best == own).float()]))
    log_sums, of_labels, maxima, is_best = group.stack(torch.cat(parts, dim=1)).unbind(dim=1)
    greedy = is_best.gather(0, maxima.argmax(dim=0, keepdim=True))[0]
    return torch.stack([of_labels.sum(dim=0) - log_sums.logsumexp(dim=0), greedy], dim=1)
