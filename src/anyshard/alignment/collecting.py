"""Gathering a step's trajectories with their rewards, without ever waiting for long."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from anyshard.alignment.algorithm import Algorithm
from anyshard.alignment.collected import Collected
from anyshard.alignment.drawing import Drawing, Setting
from anyshard.alignment.environments.dialogue import Environment
from anyshard.alignment.plan import PromptStream
from anyshard.alignment.rewards.scoring import Rewards, Scoring
from anyshard.alignment.trajectory import Trajectory
from anyshard.alignment.user_threads import UserThreads
from anyshard.comm.world import World
from anyshard.config.alignment import RlConfig
from anyshard.errors import InputError, TrainingError
from anyshard.inference.requests import Sampling
from anyshard.inference.session import Sampler
from anyshard.run.plan import RunPlan
from anyshard.training.watchdog import Watchdog

_ROUND_STRIDE = 1 << 40
"""What each round adds to the numbers of a step's prompts. No run reaches these numbers by itself."""


@dataclass(frozen=True)
class Order:
    """What a collection is to gather."""

    prompts: PromptStream
    numbers: Sequence[int]
    samples: int
    sampling: Sampling
    iteration: int
    """The steps before the one that it is for."""
    keeps: Callable[[Sequence[float]], bool] | None = None
    """Of dynamic sampling: whether a prompt whose samples have these rewards is worth training on."""
    most_rounds: int = 1


class Collector:
    """What its collections return depends only on the sampler's weights and the prompts' numbers."""

    def __init__(
        self,
        plan: RunPlan,
        config: RlConfig,
        algorithm: Algorithm,
        world: World,
        resources: ExitStack,
        watchdog: Watchdog,
    ) -> None:
        """world: the ranks that draw, which all make this call."""
        assert plan.tokenizer is not None
        tokenizer, flags = plan.tokenizer, config.environments
        self._config, self._algorithm, self._is_first = config, algorithm, world.host.rank == 0
        self._threads = UserThreads()
        resources.callback(self._threads.close)
        makes = flags.environment and self._is_first
        environment = world.host.together(
            lambda: Environment(flags, tokenizer, self._threads, watchdog) if makes else None
        )
        self._setting = Setting(tokenizer, plan.progress.seed, flags, environment)
        self._rewards = Rewards(plan, config, world, resources, self._threads, watchdog)
        self._open: list[Collection] = []
        resources.callback(self._hang_up)

    def start(
        self, sampler: Sampler, prompts: PromptStream, numbers: Sequence[int], iteration: int = 0
    ) -> "Collection":
        """iteration: the steps before the one that will train on these prompts, which reward functions may ask for."""
        flags, algorithm = self._config.rollout, self._algorithm
        sampling = self._sampling(flags.temperature, self._config.policy_loss.replay_routing)
        keeps = algorithm.keeps if algorithm.samples_dynamically else None
        samples, rounds = algorithm.samples_per_prompt, flags.max_sampling_rounds
        return self._start(sampler, Order(prompts, numbers, samples, sampling, iteration, keeps, rounds))

    def start_validation(
        self, sampler: Sampler, prompts: PromptStream, numbers: Sequence[int], iteration: int = 0
    ) -> "Collection":
        """One rollout for each prompt."""
        flags = self._config.rollout
        sampling = self._sampling(flags.temperature if flags.eval_temperature is None else flags.eval_temperature)
        return self._start(sampler, Order(prompts, numbers, 1, sampling, iteration))

    def wait(self, seconds: float) -> None:
        """Sleep until users' code has an answer, at most that long. The other ranks wait in the next `advance`."""
        if self._is_first:
            self._threads.wait(seconds)

    def _sampling(self, temperature: float, routing: bool = False) -> Sampling:
        flags = self._config.rollout
        return Sampling(
            temperature=temperature, top_k=flags.top_k, top_p=flags.top_p, stop_ids=self._setting.tokenizer.stop_ids,
            stop_strings=flags.stop_strings, record_routing=routing,
        )  # fmt: skip

    def _start(self, sampler: Sampler, order: Order) -> "Collection":
        collection = Collection(self._setting, self._rewards, sampler, order)
        self._open = [each for each in self._open if not each.done] + [collection]
        return collection

    def _hang_up(self) -> None:
        while self._open:
            self._open.pop().hang_up()


class Collection:
    """The rollouts of one step or validation, in progress. All ranks of the sampler make the same calls.

    It works in rounds, each of which draws and then scores. Only dynamic sampling takes more than one.
    """

    def __init__(self, setting: Setting, rewards: Rewards, sampler: Sampler, order: Order) -> None:
        self._setting, self._rewards, self._ranks, self._order = setting, rewards, sampler.ranks, order
        self._session, self._has_session = sampler.session(order.sampling), True
        self._kept: list[list[Trajectory]] = []
        self._dropped: list[list[Trajectory]] = []
        self._metrics: list[tuple[str, float]] = []
        self._rounds = 0
        self._scoring: Scoring | None = None
        self._result: Collected | None = None
        self._start_round(len(order.numbers))

    @property
    def done(self) -> bool:
        return self._result is not None

    @property
    def draws_more(self) -> bool:
        """Once this is False, the sampler's weights may be replaced."""
        return self._has_session

    def advance(self, scores: bool = True) -> bool:
        """Work for a moment. Return False if there was nothing to do but wait for users' code.

        Without `scores` it only draws, which another thread than the main one may do.
        """
        if self.done or (self._scoring and not scores):
            return False
        worked = False
        if self._scoring is None:
            worked = self._drawing.advance()
            may_repeat = self._order.keeps and self._rounds < self._order.most_rounds
            if not (may_repeat or self._drawing.draws_more):
                self._close_session()
            if not (self._drawing.done and scores):
                return worked
            drawn = self._drawing.trajectories()
            if self._rounds == 1:
                self._ranks.together(lambda: self._check_not_all_failed(drawn))
            self._scoring = Scoring(self._rewards, self._ranks, drawn, self._order.iteration)
        if (scored := self._scoring.result()) is None:
            return worked
        self._metrics += self._scoring.metrics
        self._end_round(scored)
        return True

    def release(self) -> None:
        """Give the memory of the session's cache back, as before a trainer on the same devices takes a step."""
        if self._has_session:
            self._session.release()

    def result(self) -> Collected:
        assert self._result is not None
        return self._result

    def close(self) -> None:
        """Abandon what is unfinished."""
        self.hang_up()
        self._close_session()

    def hang_up(self) -> None:
        """Stop the users' code that works for it. This involves no other rank."""
        self._drawing.close()
        if self._scoring:
            self._scoring.close()

    def _start_round(self, count: int) -> None:
        order = self._order
        numbers = [number + self._rounds * _ROUND_STRIDE for number in order.numbers[:count]]
        self._drawing = Drawing(self._setting, self._session, self._ranks, order.prompts, numbers, order.samples)
        self._scoring = None
        self._rounds += 1

    def _end_round(self, scored: list[Trajectory]) -> None:
        order, wanted = self._order, len(self._order.numbers)
        groups = [scored[start : start + order.samples] for start in range(0, len(scored), order.samples)]
        verdicts = [True] * len(groups)
        if keeps := order.keeps:
            rewards = [[each.reward for each in group if not each.left_out] for group in groups]
            verdicts = self._ranks.together(lambda: [bool(keeps(each)) for each in rewards], users_code=True)
        for group, keep in zip(groups, verdicts):
            (self._kept if keep else self._dropped).append(group)
        if (missing := wanted - len(self._kept)) > 0 and self._rounds < order.most_rounds:
            # As many as should yield the missing ones, if the same share is kept as so far.
            needed = math.ceil(missing * (len(self._kept) + len(self._dropped)) / max(len(self._kept), 1))
            self._start_round(min(needed, wanted))
            return
        self._close_session()
        chosen = [*self._kept, *self._dropped][:wanted]
        self._result = Collected([each for group in chosen for each in group], self._figures())

    def _figures(self) -> dict[str, float]:
        values: dict[str, list[float]] = {}
        for name, value in self._metrics:
            values.setdefault(f"logged/{name}", []).append(value)
        figures = {name: statistics.fmean(each) for name, each in values.items()}
        if self._order.keeps:
            drawn = [each for group in (*self._kept, *self._dropped) for each in group]
            figures |= {"sampling_rounds": self._rounds, "dropped_groups": len(self._dropped)}
            if rewards := [each.reward for each in drawn if not each.left_out]:
                figures["drawn_reward"] = statistics.fmean(rewards)
            if self._setting.flags.environment:
                figures["drawn_failures"] = sum(bool(each.failure) for each in drawn)
        return figures

    def _check_not_all_failed(self, drawn: Sequence[Trajectory]) -> None:
        if not (drawn and all(each.failure for each in drawn)):
            return
        first, name = drawn[0], self._order.prompts.name
        words = (
            f"--environment {self._setting.flags.environment} failed in all {len(drawn)} rollouts of "
            f"{'a step' if name == 'train' else f'the {name} set'}. In the first, it {first.failure}."
        )
        if first.ending == "timeout":
            raise TrainingError(f"{words} If it is only slow, raise --environment-timeout.")
        raise InputError(f"{words} Mend it and start again.")

    def _close_session(self) -> None:
        if self._has_session:
            self._has_session = False
            self._session.close()
