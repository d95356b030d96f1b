"""From a step's trajectories to its updates."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyshard.alignment import critic
from anyshard.alignment.algorithm import Algorithm
from anyshard.alignment.batches import Dealer, Episode, EpisodeBatch
from anyshard.alignment.episodes import episode_of, padded, rollouts_of, stand_in, with_routing
from anyshard.alignment.figures import describe
from anyshard.alignment.objectives import PolicyObjective, ValueObjective, read_everywhere, with_rollouts
from anyshard.alignment.rollouts import Rollouts
from anyshard.alignment.trajectory import Trajectory
from anyshard.comm.mesh import Mesh
from anyshard.config.alignment import RlConfig
from anyshard.engine.engine import Engine
from anyshard.engine.objective import Forward
from anyshard.errors import InputError
from anyshard.layout.boxes import share
from anyshard.model.choice import model_kind
from anyshard.model.heads import Output
from anyshard.model.router import routed_layers
from anyshard.run import teacher
from anyshard.run.plan import RunPlan
from anyshard.training import reference
from anyshard.training.companions import Companion, base_for, load_model
from anyshard.training.recipe import Figures, Run


class Learner:
    """Every rank holds all of a step's tokens and rewards, so each model may deal them out under its own layout."""

    def __init__(self, run: Run, config: RlConfig, algorithm: Algorithm) -> None:
        plan, engine, world, resources = run.plan, run.engine, run.world, run.resources
        self._config, self._algorithm, engine.dropout = config, algorithm, False
        self.companions: dict[str, Companion] = {}
        self._reference, self._critic, self._teacher = None, None, None
        if not config.rl.no_reference:
            layout = config.parallel_of(reference.ROLE) if config.layouts.sizes(reference.ROLE) else None
            self._reference = reference.Reference(plan, engine, world, resources, layout)
            self.companions[reference.ROLE] = self._reference.companion
        if algorithm.learns_values:
            self._critic = critic.Critic(plan, config, ValueObjective(algorithm), world, resources)
            self.companions[critic.ROLE] = self._critic.companion
        if plan.teacher:
            source, own_plan = plan.teacher.source, dataclasses.replace(plan, kernels=plan.teacher.kernels)
            self._teacher = load_model(own_plan, source, plan.teacher.parallel, world, resources)
            base = base_for(plan, plan.teacher.stored, source.transformer, world, frozen=True)
            self.companions[teacher.ROLE] = Companion(self._teacher, source.transformer, base)

        models = [plan.architecture, *(companion.architecture for companion in self.companions.values())]
        self._longest_short = tuple(limit for model in models if (limit := model.longest_short_sequence))
        self._branches = all(model_kind(model)(model, plan.model.seq_length or 1).takes_branches for model in models)

    def moved(self, run: Run, old: Engine) -> None:
        """The other models keep their layouts."""
        if self._reference and self._reference.engine is old:
            self._reference.move_to(run.engine)

    def learn(self, run: Run, drawn: Sequence[Trajectory], prompts: int, lag: int = 0) -> Figures:
        """lag: by how many steps the weights that drew them are older than the policy's."""
        drawn, flags = _readable(run.plan, drawn), self._config.rl
        rollouts = rollouts_of(drawn, self._algorithm.samples_per_prompt, self._config, run.progress.seq_length or 1)
        episodes = [episode_of(each) if n else stand_in(each) for each, n in zip(drawn, rollouts.lengths.tolist())]
        parts = [part for index in range(flags.minibatches) if (part := share(prompts, flags.minibatches, index))]
        updates, corrects = parts * flags.rollout_epochs, self._config.policy_loss.corrects(lag)

        rollouts = self._score(run, episodes, rollouts)
        episodes = self._replayed(run.plan, drawn, episodes, rollouts)
        # A step's only update finds the policy as the step began, and needs no pass before it.
        needs = self._algorithm.prepare_needs
        reads_first = "entropy" in needs or (corrects and (len(updates) > 1 or "old_log_probs" in needs))
        if reads_first:
            rollouts = self._with_policy(run, episodes, rollouts, corrects)
        targets = run.world.host.together(lambda: self._algorithm.prepare(rollouts), users_code=True)
        rollouts = dataclasses.replace(rollouts, targets=targets)

        objective = PolicyObjective(self._algorithm, self._config, run.engine.mesh.device, corrects, reads_first)
        # The first update measures its own gap. The later parts must be measured before it changes the weights.
        if corrects:
            objective.gap += (rollouts.old_log_probs - rollouts.drawn_log_probs).abs().max()
        elif rest := range(parts[0].stop, prompts):
            run.engine.forward(self._dealt(run, episodes, rollouts, rest, run.engine.mesh), objective.compare)
        record = self._update(run, episodes, rollouts, updates, objective)
        gap = rollouts.reference_log_probs - rollouts.drawn_log_probs
        kl = float((gap.expm1() - gap).sum() / rollouts.mask.sum().clamp(min=1))
        return record | {"kl": kl if self._reference else None, "lag": lag}

    def evaluate(self, run: Run, drawn: Sequence[Trajectory]) -> dict[str, float]:
        """Return a validation's figures. The loss is minus the reward, or the divergence from the teacher."""
        metrics = describe(drawn)
        episodes = [episode_of(each) for each in _readable(run.plan, drawn) if not each.left_out]
        if not (self._teacher and episodes):
            return {"loss": -metrics["reward"], **metrics}
        own, theirs = (
            self._read(run, engine.forward, engine.mesh, episodes, self._log_probs)
            for engine in (run.engine, self._teacher)
        )
        return {"loss": float((own - theirs).mean()), **metrics}

    def _dealer(self, plan: RunPlan, group: int = 1) -> Dealer:
        most_tokens = plan.execution.micro_batch_size * (plan.progress.seq_length or 1)
        return Dealer(most_tokens, plan.config.parallel.micro_batch_size, group, self._longest_short, self._branches)

    def _log_probs(self, output: Output, batch: EpisodeBatch) -> Tensor:
        return output.log_probs(self._config.rollout.temperature)

    def _read(
        self,
        run: Run,
        forward: Forward,
        mesh: Mesh,
        episodes: Sequence[Episode],
        what: Callable[[Output, EpisodeBatch], Tensor],
    ) -> Tensor:
        if not episodes:
            return torch.zeros(0)
        batches = self._dealer(run.plan).batches(episodes, range(len(episodes)), mesh)
        return read_everywhere(forward, mesh, batches, what)

    def _score(self, run: Run, episodes: Sequence[Episode], rollouts: Rollouts) -> Rollouts:
        """Add what the models beside the policy make of the drawn tokens."""
        learned = _learned(episodes, rollouts)

        def read(forward: Forward, mesh: Mesh, what: Callable[[Output, EpisodeBatch], Tensor]) -> Tensor:
            return padded(self._read(run, forward, mesh, learned, what), rollouts.mask)

        if frozen := self._reference:
            held_to = read(frozen.forward, frozen.engine.mesh, self._log_probs)
            rollouts = dataclasses.replace(rollouts, reference_log_probs=held_to)
        if self._teacher:
            taught = read(self._teacher.forward, self._teacher.mesh, self._log_probs)
            rollouts = dataclasses.replace(rollouts, teacher_log_probs=taught)
        if self._critic:
            values = read(self._critic.engine.forward, self._critic.engine.mesh, lambda o, b: o.scores(b.scored))
            rollouts = dataclasses.replace(rollouts, values=values)
        return rollouts

    def _replayed(
        self, plan: RunPlan, drawn: Sequence[Trajectory], episodes: list[Episode], rollouts: Rollouts
    ) -> list[Episode]:
        if not self._config.policy_loss.replay_routing:
            return episodes
        assert plan.architecture.experts is not None
        layers, top_k = len(routed_layers(plan.architecture)), plan.architecture.experts.top_k
        replayed = []
        for each, episode, length in zip(drawn, episodes, rollouts.lengths.tolist()):
            recorded = b"".join(turn.routing for turn in each.turns) if length else b""
            if length and not recorded:
                raise InputError("the rollouts came without their routing; drop --replay-routing.")
            replayed.append(with_routing(episode, recorded, layers, top_k))
        return replayed

    def _with_policy(self, run: Run, episodes: Sequence[Episode], rollouts: Rollouts, corrects: bool) -> Rollouts:
        """Add what the policy makes of the drawn tokens as the step begins."""

        def both(output: Output, batch: EpisodeBatch) -> Tensor:
            found = output.statistics(self._config.rollout.temperature)
            return torch.stack([found.log_probs, found.entropy], dim=1).flatten()

        found = self._read(run, run.engine.forward, run.engine.mesh, _learned(episodes, rollouts), both)
        log_probs, entropy = (padded(column, rollouts.mask) for column in found.view(-1, 2).T)
        old = log_probs if corrects else rollouts.old_log_probs
        return dataclasses.replace(rollouts, old_log_probs=old, entropy=entropy)

    def _dealt(
        self, run: Run, episodes: Sequence[Episode], rollouts: Rollouts, prompts: range, mesh: Mesh
    ) -> list[EpisodeBatch]:
        """Return this rank's micro-batches of the completions of some of the step's prompts."""
        size = self._algorithm.samples_per_prompt
        group, lengths = size if self._algorithm.whole_groups else 1, rollouts.lengths.tolist()
        units = [range(start, start + group) for start in range(prompts.start * size, prompts.stop * size, group)]
        # With nothing to learn from, the update still happens, as it does when all rewards are equal.
        units = [unit for unit in units if any(lengths[row] for row in unit)] or units[:1]
        rows = [row for unit in units for row in unit]
        own = rollouts.map(lambda tensor: tensor[rows])
        batches = self._dealer(run.plan, group).batches([episodes[row] for row in rows], range(len(rows)), mesh)
        return [with_rollouts(batch, own, self._algorithm.count) for batch in batches]

    def _update(
        self,
        run: Run,
        episodes: Sequence[Episode],
        rollouts: Rollouts,
        updates: Sequence[range],
        objective: PolicyObjective,
    ) -> Figures:
        """Make the step's updates, all at one learning rate, and return the mean of their records."""
        records, gap, prompts = [], None, updates[-1].stop
        unrouted = [episode._replace(routing=None) for episode in episodes]
        for number, part in enumerate(updates, 1):
            record = {}
            if self._critic:
                batches = self._dealt(run, unrouted, rollouts, part, self._critic.engine.mesh)
                record = self._critic.update(batches, run.progress)
                # The value model is now a step ahead of the policy, so the run cannot be saved until that follows.
                run.engine.changed = True
            batches = self._dealt(run, episodes, rollouts, part, run.engine.mesh)
            own = run.update(batches, objective, prompts * (number == len(updates)))
            records.append(own | record)
            gap = objective.gap if gap is None else gap
        assert gap is not None
        means = {
            name: sum(record[name] for record in records) / len(records) for name in own | record if name != "skipped"
        }
        tokens = sum(len(episode.prompt) + len(episode.completion) for episode in _learned(episodes, rollouts))
        means |= {"learning_rate": own["learning_rate"], "tokens": tokens}
        means |= {"skipped": True} if any(record.get("skipped") for record in records) else {}
        return means | {"logprob_gap": float(run.world.host.stack(gap.cpu()[None]).max())}


def _learned(episodes: Sequence[Episode], rollouts: Rollouts) -> list[Episode]:
    return [episode for episode, length in zip(episodes, rollouts.lengths.tolist()) if length]


def _readable(plan: RunPlan, drawn: Sequence[Trajectory]) -> Sequence[Trajectory]:
    """Leave out any that drew an id from the padding of the policy's vocabulary, where the teacher's has ended."""
    if plan.teacher is None:
        return drawn
    size = plan.teacher.source.transformer.vocab_size
    return [dataclasses.replace(t, left_out=True) if max(t.tokens, default=0) >= size else t for t in drawn]
