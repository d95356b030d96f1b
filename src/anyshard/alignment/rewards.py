"""Where rewards come from: the user's function, or a model."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from anyshard.alignment.final_number import final_number_reward
from anyshard.alignment.objectives import read_everywhere
from anyshard.alignment.trajectory import Trajectory
from anyshard.checkpoint.formats import open_checkpoint
from anyshard.checkpoint.initial import Initializer
from anyshard.checkpoint.stored import Checkpoint
from anyshard.comm.group import Group
from anyshard.comm.world import World
from anyshard.config.alignment import RlConfig
from anyshard.config.data import TokenizerConfig
from anyshard.config.hosted import AUTO, Implementation
from anyshard.data.sample import Row, Sample
from anyshard.data.text.tokenizer import load_tokenizer
from anyshard.engine.loader import micro_batches
from anyshard.errors import InputError
from anyshard.extension.user_code import describe_error, load_file, split_name, users_frames
from anyshard.objectives.preferences import RowScorer
from anyshard.run.plan import RunPlan
from anyshard.training.companions import load_model
from anyshard.training.watchdog import Watchdog

FINAL_NUMBER = "final-number"
_LARGEST_REWARD = 1e15


class Reward(Protocol):
    def __call__(self, drawn: Sequence[Trajectory]) -> Tensor:
        """-> [n], the same on all ranks, which call it together."""


def find_reward_function(config: RlConfig) -> Callable[..., Any]:
    given = config.rl.reward_function or ""
    if given == FINAL_NUMBER:
        return functools.partial(final_number_reward, key=config.data.target_key or "answer")
    path, name = split_name(given)
    if not name:
        raise InputError(f"--reward-function is {given!r}; give FILE.py:NAME, or {FINAL_NUMBER}.")
    if not callable(function := getattr(load_file("--reward-function", path), name, None)):
        raise InputError(f"--reward-function {given}: the file has no function {name}; check the name.")
    return function


class FunctionReward:
    """Rank 0 alone calls the function, with the whole step's completions, so the layout cannot matter to it."""

    def __init__(self, config: RlConfig, group: Group, watchdog: Watchdog) -> None:
        self._name, self._group, self._watchdog = config.rl.reward_function or "", group, watchdog
        self._function = group.together(lambda: find_reward_function(config) if group.rank == 0 else None)

    def __call__(self, drawn: Sequence[Trajectory]) -> Tensor:
        rewards = self._group.together(lambda: self._call(drawn) if self._function else torch.empty(len(drawn)))
        return self._group.broadcast(rewards, 0)

    def _call(self, drawn: Sequence[Trajectory]) -> Tensor:
        assert self._function is not None
        prompts, records = [each.prompt.text for each in drawn], [copy.deepcopy(each.prompt.record) for each in drawn]
        function, file = self._function, Path(split_name(self._name)[0]).resolve()

        def call() -> Any:
            try:
                return function(prompts, [each.text for each in drawn], records)
            except (Exception, SystemExit) as error:
                raise self._error(f"raised {describe_error(error, file)}", users_frames(error)) from None

        result = self._watchdog.run(f"--reward-function {self._name}", call)
        values = result.tolist() if isinstance(result, Tensor | np.ndarray) else result
        if not isinstance(values, list | tuple):
            raise self._error(f"returned {values!r:.80}, not a list with a number for each completion")
        if len(values) != len(drawn):
            raise self._error(f"returned {len(values)} rewards for {len(drawn)} completions")
        numbers = [_as_number(value) for value in values]
        for value, number, each in zip(values, numbers, drawn):
            if not abs(number) <= _LARGEST_REWARD:
                need = f"a finite number within ±{_LARGEST_REWARD:g}"
                raise self._error(f"returned {value!r:.80} for the completion {each.text!r:.200}; a reward is {need}")
        return torch.tensor(numbers)

    def _error(self, problem: str, frames: str = "") -> InputError:
        return InputError(f"--reward-function {self._name} {problem}. Mend it and start again.{frames}")


def _as_number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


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

    def __init__(self, plan: RunPlan, config: RlConfig, world: World, resources: ExitStack) -> None:
        self._path = config.rl.reward_model or ""
        source = world.host.together(lambda: open_reward_model(plan, self._path))
        assert source.architecture and plan.tokenizer
        own = load_tokenizer(TokenizerConfig(), source.assets)
        same_ids = own is None or (
            own.fingerprint == plan.tokenizer.fingerprint
            and source.architecture.vocab_size >= plan.architecture.vocab_size
        )
        self._tokenizer, self._same_ids, self._scorer = own or plan.tokenizer, same_ids, RowScorer(source)
        self._context = source.architecture.max_positions if source.architecture.positions == "learned" else None
        self._most_tokens = plan.execution.micro_batch_size * (plan.progress.seq_length or 1)
        self._engine = load_model(plan, source, config.parallel_of("reward"), world, resources)

    def __call__(self, drawn: Sequence[Trajectory]) -> Tensor:
        rows, mesh = [self._row(each) for each in drawn], self._engine.mesh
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
        if self._same_ids:
            ids = [*drawn.prompt.ids, *drawn.tokens[: len(drawn.tokens) - drawn.stopped]]
        else:
            ids = tokenizer.prompt_ids(chat or drawn.prompt.text) + tokenizer.vocabulary.encode([drawn.text])[0]
        if chat or drawn.stopped:
            ids += self._end_of_turn if chat else [tokenizer.eos_id]
        tokens = np.array(ids[-(self._context or len(ids)) :])
        zeros = np.zeros_like(tokens)
        return Row(tokens, zeros, zeros, zeros + 1, np.arange(len(tokens)), zeros)
