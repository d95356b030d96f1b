"""From a step's trajectories to its updates."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyshard.alignment import critic
from anyshard.alignment.algorithm import Algorithm
from anyshard.alignment.batches import Dealer, Episode, EpisodeBatch
from anyshard.alignment.objectives import PolicyObjective, ValueObjective, read_everywhere, with_rollouts
from anyshard.alignment.rollouts import Rollouts
from anyshard.alignment.trajectory import Trajectory
from anyshard.comm.mesh import Mesh
from anyshard.config.alignment import RlConfig
from anyshard.engine.engine import Engine
from anyshard.engine.objective import Forward
from anyshard.layout.boxes import share
from anyshard.model.choice import model_kind
from anyshard.model.heads import Output
from anyshard.run.plan import RunPlan
from anyshard.training import reference
from anyshard.training.companions import Companion
from anyshard.training.recipe import Figures, Run


class Learner:
    """Every rank holds all of a step's tokens and rewards, so each model may deal them out under its own layout."""

    def __init__(self, run: Run, config: RlConfig, algorithm: Algorithm) -> None:
        plan, engine, world, resources = run.plan, run.engine, run.world, run.resources
        self._config, self._algorithm, engine.dropout = config, algorithm, False
        self.companions: dict[str, Companion] = {}
        self._reference, self._critic = None, None
        if not config.rl.no_reference:
            layout = config.parallel_of(reference.ROLE) if config.layouts.sizes(reference.ROLE) else None
            self._reference = reference.Reference(plan, engine, world, resources, layout)
            self.companions[reference.ROLE] = self._reference.companion
        if algorithm.learns_values:
            self._critic = critic.Critic(plan, config, ValueObjective(algorithm), world, resources)
            self.companions[critic.ROLE] = self._critic.companion

        models = [plan.architecture, *(companion.architecture for companion in self.companions.values())]
        self._longest_short = tuple(limit for model in models if (limit := model.longest_short_sequence))
        self._branches = all(model_kind(model)(model, plan.model.seq_length or 1).takes_branches for model in models)

    def moved(self, run: Run, old: Engine) -> None:
        """The other models keep their layouts."""
        if self._reference and self._reference.engine is old:
            self._reference.move_to(run.engine)

    def learn(self, run: Run, drawn: Sequence[Trajectory], prompts: int) -> Figures:
        episodes = [Episode(each.prompt.ids, each.tokens) for each in drawn]
        rollouts = self._score(run, drawn, episodes)
        record = self._update(run, episodes, rollouts, prompts)
        gap = rollouts.reference_log_probs - rollouts.old_log_probs
        return record | {"kl": float((gap.expm1() - gap).sum() / rollouts.mask.sum()) if self._reference else None}

    def _dealer(self, plan: RunPlan) -> Dealer:
        algorithm = self._algorithm
        most_tokens = plan.execution.micro_batch_size * (plan.progress.seq_length or 1)
        group = algorithm.samples_per_prompt if algorithm.whole_groups else 1
        return Dealer(most_tokens, plan.config.parallel.micro_batch_size, group, self._longest_short, self._branches)

    def _score(self, run: Run, drawn: Sequence[Trajectory], episodes: Sequence[Episode]) -> Rollouts:
        rewards, temperature = torch.tensor([each.reward for each in drawn]), self._config.rollout.temperature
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
