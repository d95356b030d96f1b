"""The training loop, learning from its own completions."""

import functools
import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from anyshard.alignment import critic
from anyshard.alignment.algorithm import load_algorithm
from anyshard.alignment.batches import Dealer, Episode, EpisodeBatch
from anyshard.alignment.objectives import PolicyObjective, ValueObjective, read_everywhere, with_rollouts
from anyshard.alignment.plan import PromptStream, plan_rl
from anyshard.alignment.rewards import Drawn, FunctionReward, ModelReward, Reward
from anyshard.alignment.rollouts import Rollouts
from anyshard.checkpoint.stored import Base
from anyshard.comm.group import Group
from anyshard.comm.mesh import Mesh
from anyshard.config.alignment import RlConfig
from anyshard.config.layers import Balancing
from anyshard.config.train import TrainConfig
from anyshard.data.sample import Samples
from anyshard.engine.engine import Engine
from anyshard.engine.objective import Forward
from anyshard.inference.generator import Generator, Request, Sampling
from anyshard.inference.sync import WeightSync
from anyshard.layout.boxes import share
from anyshard.model.heads import Output
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import RunPlan
from anyshard.training import reference
from anyshard.training.companions import Companion, base_for
from anyshard.training.recipe import Figures, Recipe, Run
from anyshard.training.trainer import Callback, Trainer

_PROMPTS_PER_ROUND = 64


class RlTrainer(Trainer):
    """One rank of `anyshard rl`. A step syncs the generator, draws and scores completions, and updates from them."""

    def __init__(self, config: RlConfig | Mapping[str, Any], callbacks: Sequence[Callback] = ()) -> None:
        config = config if isinstance(config, RlConfig) else RlConfig.from_dict(config)
        config.check()
        super().__init__(config, callbacks, recipe=Reinforcement())

    @property
    def config(self) -> RlConfig:
        return cast(RlConfig, super().config)


class Reinforcement(Recipe):
    """Every rank holds all of a step's tokens and rewards, so each model may deal them out under its own layout."""

    def plan(self, config: TrainConfig, origin: Origin, hardware: Hardware, ranks: Group) -> RunPlan:
        return plan_rl(config, origin, hardware)

    def open(self, run: Run) -> tuple[Base | None, Mapping[str, Companion]]:
        plan, engine, world, resources = run.plan, run.engine, run.world, run.resources
        self._config = config = cast(RlConfig, plan.config)
        engine.dropout = False
        self._algorithm = algorithm = load_algorithm(config)
        self._reward: Reward = (
            ModelReward(plan, config, world, resources)
            if config.rl.reward_model
            else FunctionReward(config, world.host, run.watchdog)
        )
        self._reference, self._critic, companions = None, None, {}
        if not config.rl.no_reference:
            layout = config.parallel_of(reference.ROLE) if config.layouts.sizes(reference.ROLE) else None
            self._reference = reference.Reference(plan, engine, world, resources, layout)
            companions[reference.ROLE] = self._reference.companion
        if algorithm.learns_values:
            self._critic = critic.Critic(plan, config, ValueObjective(algorithm), world, resources)
            companions[critic.ROLE] = self._critic.companion

        models = [plan.architecture, *(companion.architecture for companion in companions.values())]
        self._longest_short = tuple(limit for model in models if (limit := model.longest_short_sequence))
        self._branches = not any(model.delta or model.balancing != Balancing() for model in models)
        parallel = config.parallel_of("generator")
        mesh = world.mesh(plan.model.layout(parallel, world.size))
        resources.callback(mesh.close)
        flags = config.rollout
        size, gib = flags.generator_batch_size, flags.generator_cache_gib
        self._generator = Generator(plan.architecture, mesh, plan.dtype, parallel, max_batch_size=size, cache_gib=gib)
        self._sync = WeightSync(engine, self._generator, world)
        return base_for(plan, plan.origin.checkpoint, plan.architecture, world), companions

    def moved(self, run: Run, old: Engine) -> None:
        """The other models keep their layouts."""
        if self._reference and self._reference.engine is old:
            self._reference.move_to(run.engine)
        self._sync = WeightSync(run.engine, self._generator, run.world)

    def _dealer(self, plan: RunPlan) -> Dealer:
        algorithm = self._algorithm
        most_tokens = plan.execution.micro_batch_size * (plan.progress.seq_length or 1)
        group = algorithm.samples_per_prompt if algorithm.whole_groups else 1
        return Dealer(most_tokens, plan.config.parallel.micro_batch_size, group, self._longest_short, self._branches)

    def step(self, run: Run, numbers: range) -> Figures:
        prompts, started = cast(PromptStream, run.plan.data.train), time.perf_counter()
        self._sync.run()
        synced = time.perf_counter()
        drawn = self._draw(run, prompts, numbers, self._algorithm.samples_per_prompt, self._config.rollout.temperature)
        generated = time.perf_counter()
        episodes = [Episode(each.prompt.ids, each.tokens) for each in drawn]
        rollouts = self._score(run, drawn, episodes)
        self._log_completions(run, drawn, rollouts.rewards)
        record = self._update(run, episodes, rollouts, len(numbers))
        gap = rollouts.reference_log_probs - rollouts.old_log_probs
        record |= {"kl": float((gap.expm1() - gap).sum() / rollouts.mask.sum())} if self._reference else {"kl": None}
        seconds = {"sync_seconds": synced - started, "generation_seconds": generated - synced}
        return record | _describe(drawn, rollouts.rewards) | seconds

    def evaluate(self, run: Run, samples: Samples, numbers: Sequence[int]) -> dict[str, float]:
        """One completion for each held-out prompt. The loss is minus the reward, so that lower is better as ever."""
        self._sync.run()
        flags = self._config.rollout
        temperature = flags.temperature if flags.eval_temperature is None else flags.eval_temperature
        drawn, size = [], max(_PROMPTS_PER_ROUND, flags.generator_batch_size * run.world.size)
        for start in range(0, len(numbers), size):
            part: list[int] = run.load_round(functools.partial(list, numbers[start : start + size]))
            drawn += self._draw(run, cast(PromptStream, samples), part, 1, temperature)
        metrics = _describe(drawn, self._reward(drawn))
        return {"loss": -metrics["reward"], **metrics}

    def _draw(
        self, run: Run, prompts: PromptStream, numbers: Sequence[int], samples: int, temperature: float
    ) -> list[Drawn]:
        flags, tokenizer = self._config.rollout, run.plan.tokenizer
        assert tokenizer is not None
        asked = [(prompts.prompt(number), number, sample) for number in numbers for sample in range(samples)]
        requests = [
            Request(prompt.ids, _seed(run.progress.seed, prompts.name, number, sample), prompts.new_tokens(prompt))
            for prompt, number, sample in asked
        ]
        sampling = Sampling(temperature=temperature, top_k=flags.top_k, top_p=flags.top_p, stop_ids=tokenizer.stop_ids)
        return [
            Drawn(prompt, done.tokens, done.log_probs, tokenizer.decode(done.tokens, True), done.finished_by == "stop")
            for (prompt, _, _), done in zip(asked, self._generator.generate(requests, sampling))
        ]

    def _score(self, run: Run, drawn: Sequence[Drawn], episodes: Sequence[Episode]) -> Rollouts:
        rewards, temperature = self._reward(drawn), self._config.rollout.temperature
        lengths = torch.tensor([len(each.tokens) for each in drawn])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]

        def padded(by_token: Tensor) -> Tensor:
            return torch.zeros(mask.shape).masked_scatter_(mask, by_token)

        def read(forward: Forward, mesh: Mesh, what: Callable[[Output, EpisodeBatch], Tensor]) -> Tensor:
            return padded(
                read_everywhere(forward, mesh, self._dealer(run.plan).batches(episodes, range(len(drawn)), mesh), what)
            )

        held_to = old = padded(torch.tensor([value for each in drawn for value in each.log_probs]))
        values = torch.zeros(mask.shape)
        if frozen := self._reference:
            held_to = read(frozen.forward, frozen.engine.mesh, lambda o, b: o.log_probs(temperature))
        if self._critic:
            values = read(self._critic.engine.forward, self._critic.engine.mesh, lambda o, b: o.scores(b.scored))
        rollouts = Rollouts(mask.float(), old, held_to, values, rewards)
        prepared = run.world.host.together(lambda: self._algorithm.prepare(rollouts), users_code=True)
        return Rollouts(mask.float(), old, held_to, values, rewards, prepared)

    def _update(self, run: Run, episodes: Sequence[Episode], rollouts: Rollouts, prompts: int) -> Figures:
        """Make the step's updates, all at one learning rate, and return the mean of their records."""
        flags, size, mesh = self._config.rl, self._algorithm.samples_per_prompt, run.engine.mesh

        def dealt(part: range, mesh: Mesh) -> list[EpisodeBatch]:
            batches = self._dealer(run.plan).batches(episodes, range(part.start * size, part.stop * size), mesh)
            return [with_rollouts(batch, rollouts, self._algorithm.count) for batch in batches]

        parts = [part for index in range(flags.minibatches) if (part := share(prompts, flags.minibatches, index))]
        objective = PolicyObjective(self._algorithm, self._config.rollout.temperature, mesh.device)
        # The first update measures its own gap. The later parts must be measured before it changes the weights.
        if rest := range(parts[0].stop, prompts):
            run.engine.forward(dealt(rest, mesh), objective.compare)
        records, gap, updates = [], None, parts * flags.rollout_epochs
        for number, part in enumerate(updates, 1):
            record = self._critic.update(dealt(part, self._critic.engine.mesh), run.progress) if self._critic else {}
            # The value model is now a step ahead of the policy, so the run cannot be saved until that follows.
            run.engine.changed |= self._critic is not None
            own = run.update(dealt(part, mesh), objective, prompts * (number == len(updates)))
            records.append(own | record)
            gap = objective.gap if gap is None else gap
        assert gap is not None
        means = {
            name: sum(record[name] for record in records) / len(records) for name in own | record if name != "skipped"
        }
        tokens = sum(len(episode.prompt) + len(episode.completion) for episode in episodes)
        means |= {"learning_rate": own["learning_rate"], "tokens": tokens}
        means |= {"skipped": True} if any(record.get("skipped") for record in records) else {}
        return means | {"logprob_gap": float(run.world.host.stack(gap.cpu()[None]).max())}

    def _log_completions(self, run: Run, drawn: Sequence[Drawn], rewards: Tensor) -> None:
        iteration, count = run.progress.iteration + 1, self._config.rl.log_completions
        if count and (iteration == 1 or iteration % self._config.log.log_interval == 0):
            shown = range(0, len(drawn), max(1, len(drawn) // count))[:count]
            samples = [
                {"prompt": drawn[i].prompt.text, "completion": drawn[i].text, "reward": float(rewards[i])}
                for i in shown
            ]
            run.emit({"event": "completions", "iteration": iteration, "samples": samples})


def _describe(drawn: Sequence[Drawn], rewards: Tensor) -> dict[str, float]:
    return {
        "reward": float(rewards.double().mean()),
        "reward_std": float(rewards.double().std(correction=0)),
        "completion_length": sum(len(each.tokens) for each in drawn) / len(drawn),
        "stop_fraction": sum(each.stopped for each in drawn) / len(drawn),
    }


def _seed(*identity: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=7).digest())
