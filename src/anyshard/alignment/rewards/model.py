"""Rewards from a model with a score head."""

import dataclasses
import functools
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from torch import Tensor

from anyshard.alignment.objectives import read_everywhere
from anyshard.alignment.trajectory import Trajectory
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.world import World
from anyshard.config.alignment import RlConfig
from anyshard.config.data import TokenizerConfig
from anyshard.config.hosted import AUTO, Implementation
from anyshard.data.sample import Row, Sample
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.data.text.vocabularies import UnreadableTextError
from anyshard.engine.loader import micro_batches
from anyshard.errors import InputError
from anyshard.objectives.preferences import RowScorer
from anyshard.run.plan import RunPlan
from anyshard.training.companions import load_model


def open_scorer(flag: str, path: str, *, implementation: Implementation = AUTO) -> Checkpoint:
    stored = open_checkpoint(path, implementation=implementation)
    if not (stored.architecture and stored.architecture.causal and stored.pieces):
        raise InputError(
            f"{flag} {path} is no decoder with weights; train one with `anyshard train --objective reward`."
        )
    return stored


def open_reward_model(plan: RunPlan, path: str) -> Checkpoint:
    stored = open_scorer("--reward-model", path, implementation=plan.config.model.implementation)
    if not stored.transformer.score_head:
        raise InputError(
            f"--reward-model {path} has no score head; train one with `anyshard train --objective reward`."
        )
    if load_tokenizer(TokenizerConfig(), stored.assets) is None and (
        stored.transformer.vocab_size < plan.architecture.vocab_size
    ):
        raise InputError(
            f"--reward-model {path} has no tokenizer, and only {stored.transformer.vocab_size} token ids where the "
            f"policy has {plan.architecture.vocab_size}; put its tokenizer's files in its folder."
        )
    return Initializer(0).extend(stored, dataclasses.replace(stored.transformer.trunk, lm_head=False))


class ModelReward:
    """Scores a prompt with its completion, a chat closed as in training. With another tokenizer it gets the text."""

    def __init__(self, path: str, plan: RunPlan, config: RlConfig, world: World, resources: ExitStack) -> None:
        self._path = path
        source = world.host.together(lambda: open_reward_model(plan, self._path))
        assert source.architecture and plan.tokenizer
        own = load_tokenizer(TokenizerConfig(), source.assets)
        same_ids = own is None or (
            own.fingerprint == plan.tokenizer.fingerprint
            and source.architecture.vocab_size >= plan.architecture.vocab_size
        )
        self._tokenizer, self._same_ids, self._scorer = own or plan.tokenizer, same_ids, RowScorer(source)
        self._stop_ids = plan.tokenizer.stop_ids
        self._context = source.architecture.max_positions if source.architecture.positions == "learned" else None
        self._most_tokens = plan.execution.micro_batch_size * (plan.progress.seq_length or 1)
        self._engine = load_model(plan, source, config.parallel_of("reward"), world, resources)

    def __call__(self, drawn: Sequence[Trajectory]) -> Tensor:
        """-> [n], the same on all ranks, which call it together."""
        mesh = self._engine.mesh
        rows = mesh.host.together(lambda: [self._row(each) for each in drawn])
        size = max(1, self._most_tokens // max(len(row.tokens) for row in rows))
        batches = micro_batches([Sample((row,)) for row in rows], range(len(rows)), mesh, size)
        rewards = read_everywhere(self._engine.forward, mesh, batches, self._scorer)

        def check() -> None:
            if not rewards.isfinite().all():
                raise InputError(f"--reward-model {self._path} gave a score that is not finite; check its weights.")

        mesh.host.together(check)
        return rewards

    @functools.cached_property
    def _end_of_turn(self) -> list[int]:
        return self._tokenizer.vocabulary.encode([self._tokenizer.chat.after_last_reply()])[0]

    def _row(self, drawn: Trajectory) -> Row:
        tokenizer = self._tokenizer
        chat = drawn.prompt.chat if tokenizer.has_chat_template else None
        *earlier, last = drawn.turns
        ended = last.tokens[-1] in self._stop_ids
        if self._same_ids:
            ids = [*drawn.prompt.ids, *(token for turn in earlier for token in (*turn.tokens, *turn.observation))]
            ids += last.tokens[: len(last.tokens) - ended]
        else:
            ids = self._ids_before_last_reply(drawn) + tokenizer.vocabulary.encode([last.text])[0]
        if chat or last.stopped:
            ids += self._end_of_turn if chat else [tokenizer.eos_id]
        tokens = np.array(ids[-(self._context or len(ids)) :])
        zeros = np.zeros_like(tokens)
        return Row(tokens, zeros, zeros, zeros + 1, np.arange(len(tokens)), zeros)

    def _ids_before_last_reply(self, drawn: Trajectory) -> list[int]:
        tokenizer, prompt = self._tokenizer, drawn.prompt
        before = drawn.transcript[: -1 - len(drawn.turns[-1].messages)]
        if not (prompt.chat and tokenizer.has_chat_template):
            since = before[len(prompt.chat or [prompt.text]) :]
            return tokenizer.prompt_ids(prompt.text + "".join(message["content"] for message in since))
        try:
            return tokenizer.prompt_ids(before)
        except UnreadableTextError as error:
            raise InputError(
                f"--reward-model {self._path} cannot read a rollout: {str(error).rstrip('.')}. "
                "Use a model whose chat template takes the roles of these messages."
            ) from None
