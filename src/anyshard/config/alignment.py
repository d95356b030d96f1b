"""The settings of `anyshard rl`."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from anyshard.config.environments import EnvironmentConfig
from anyshard.config.fields import Section, dashed, flag
from anyshard.config.parallel import UNSPLIT, ParallelConfig
from anyshard.config.placement import PlacementConfig
from anyshard.config.policy_loss import PolicyLossConfig
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError

DEFAULT_NEW_TOKENS = 256
ROLES = ("generator", "reference", "reward", "value")
_DRAWING_ROLES = ("generator", "reward")


@dataclass(frozen=True)
class LearningConfig(Section):
    """Reinforcement learning (--global-batch-size counts prompts, and --micro-batch-size completions)"""

    algorithm: str = flag(
        "grpo",
        "ppo, grpo, dapo, gspo, dr-grpo, rloo, online-dpo, distill, or your own as FILE.py[:CLASS].",
        form="path",
    )
    reward_function: tuple[str, ...] | str | None = flag(
        None, "One or more of FILE.py:NAME, or final-number to check answers against --target-key.", form="path"
    )
    reward_model: tuple[str, ...] | str | None = flag(
        None, "One or more checkpoints or Hugging Face models with a score head.", form="path"
    )
    kl_coef: float | None = flag(
        None, "Weight of the distance from the reference. Default: GRPO 0.04, PPO and RLOO 0.05, others 0.", low=0
    )
    no_reference: bool = flag(False, "With --kl-coef 0: load no reference model, and report no KL.")
    clip_ratio: float = flag(
        0.2, "How far an update may move a token's probability ratio from 1; 0.0003 for GSPO.", low=0
    )
    minibatches: int = flag(1, "Updates that a step's prompts are shared out over.", low=1)
    rollout_epochs: int = flag(1, "Passes over a step's completions.", low=1)
    log_completions: int = flag(2, "Completions to log at every --log-interval.", low=0)
    reward_weights: tuple[float, ...] = flag(
        (), "One for each function, then for each model, then for the environment if you like. Default: all 1."
    )

    def check(self) -> None:
        # A single one is held, and so stored, as plain text.
        for name in ("reward_function", "reward_model"):
            if (given := getattr(self, name)) is not None and len(given) < 2:
                object.__setattr__(self, name, given[0] if given else None)

    @property
    def reward_functions(self) -> tuple[str, ...]:
        return _listed(self.reward_function)

    @property
    def reward_models(self) -> tuple[str, ...]:
        return _listed(self.reward_model)


def _listed(given: tuple[str, ...] | str | None) -> tuple[str, ...]:
    return () if not given else (given,) if isinstance(given, str) else given


@dataclass(frozen=True)
class ValueConfig(Section):
    """PPO's value model"""

    value_model: str | None = flag(
        None, "Where it starts. Default: the reward model, or the policy with a new head.", form="path"
    )
    value_lr: float | None = flag(None, "Its peak learning rate. Default: --lr.", low=0)
    value_clip: float = flag(0.2, "How far an update may move a value.", low=0)
    gamma: float = flag(1.0, "The discount per token.", low=0, high=1)
    gae_lambda: float = flag(0.95, "Of generalized advantage estimation.", low=0, high=1)


@dataclass(frozen=True)
class RolloutConfig(Section):
    """Rollouts"""

    samples_per_prompt: int | None = flag(None, "Default: 8; RLOO 4, online DPO 2, PPO and distill 1.", low=1)
    max_new_tokens: int | None = flag(None, f"Default: {DEFAULT_NEW_TOKENS}, or what --seq-length leaves.", low=1)
    temperature: float = flag(1.0, "Of sampling, and of the log-probabilities that are trained.", low=0)
    top_k: int = flag(0, "Draw from only this many tokens; 0 means all.", low=0)
    top_p: float = flag(1.0, "Draw from only the likeliest tokens that make up this share.", low=1e-9, high=1)
    eval_temperature: float | None = flag(None, "On held-out prompts; 0 is greedy. Default: --temperature.", low=0)
    generator_batch_size: int = flag(128, "The most completions that a replica, or a server, draws at once.", low=1)
    generator_cache_gib: float | None = flag(
        None, "The most memory for a rank's cache. Default: what is free on a GPU, or a quarter of a host's.", low=0
    )
    rollout_lag: int = flag(
        0, "Draw step n from the weights that step n - K started with, beside the training.", low=0, high=1024
    )
    stop_strings: tuple[str, ...] = flag((), "Texts that end a reply, such as </tool_call>. They stay in it.")
    max_sampling_rounds: int = flag(8, "Under dynamic sampling: the most times that a step draws prompts.", low=1)

    def check(self) -> None:
        if "" in self.stop_strings:
            raise InputError("--stop-strings has an empty text, which would end every reply at once; drop it.")
        if not self.temperature:
            raise InputError("--temperature is 0, which leaves nothing to explore; set it above 0, such as to 1.")

    @property
    def truncates(self) -> bool:
        """Whether some tokens are never drawn."""
        return bool(self.top_k) or self.top_p < 1

    @property
    def new_tokens(self) -> int:
        """The limit of a reply, where the context leaves as much."""
        return self.max_new_tokens or DEFAULT_NEW_TOKENS


@dataclass(frozen=True)
class RoleLayouts(Section):
    """Layouts of the other models (with neither size given, under the policy's layout)"""

    generator_tp: int | None = flag(None, "The generator's tensor-parallel size.", low=1)
    generator_pp: int | None = flag(None, "The generator's pipeline size.", low=1)
    reference_tp: int | None = flag(None, "The reference model's tensor-parallel size.", low=1)
    reference_pp: int | None = flag(None, "The reference model's pipeline size.", low=1)
    reward_tp: int | None = flag(None, "The reward model's tensor-parallel size.", low=1)
    reward_pp: int | None = flag(None, "The reward model's pipeline size.", low=1)
    value_tp: int | None = flag(None, "The value model's tensor-parallel size.", low=1)
    value_pp: int | None = flag(None, "The value model's pipeline size.", low=1)

    def sizes(self, role: str) -> tuple[int, int] | None:
        tp, pp = getattr(self, f"{role}_tp"), getattr(self, f"{role}_pp")
        return (tp or 1, pp or 1) if tp or pp else None


@dataclass(frozen=True)
class RlConfig(TrainConfig):
    """The flags of `anyshard rl`: those of `train`, which describe the policy, and these."""

    rl: LearningConfig = field(default_factory=LearningConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    value: ValueConfig = field(default_factory=ValueConfig)
    layouts: RoleLayouts = field(default_factory=RoleLayouts)
    placement: PlacementConfig = field(default_factory=PlacementConfig, kw_only=True)
    environments: EnvironmentConfig = field(default_factory=EnvironmentConfig, kw_only=True)
    policy_loss: PolicyLossConfig = field(default_factory=PolicyLossConfig, kw_only=True)

    def _check_processes(self) -> None:
        # With --rollout-ranks, only the job's size tells what is left for the policy.
        if not self.placement.rollout_ranks:
            super()._check_processes()

    def check(self) -> None:
        """Raise InputError for flags that are missing, or that a reinforcement-learning run would ignore."""
        self._check_teacher()
        self._check_rewards()
        flags = self.to_dict()
        for name in ("attention_dropout", "hidden_dropout", "lora_dropout"):
            if flags[name]:
                raise InputError(f"rl trains without dropout, to score tokens as they were drawn; drop {dashed(name)}.")
        for name in ("objective", "mock_data", "prefixlm"):
            if flags[name]:
                raise InputError(f"{dashed(name)} has no meaning for rl, which learns from prompts; drop it.")
        if self.parallel.bitwise:
            raise InputError("--bitwise does not cover rl, whose batches of rollouts follow the replicas; drop it.")
        if self.policy_loss.overlong_buffer > self.rollout.new_tokens:
            raise InputError(f"--overlong-buffer is longer than a reply's {self.rollout.new_tokens} tokens; lower it.")
        if not self.rollout.rollout_lag:
            self.placement.check_without_lag()
            self.policy_loss.check_without_lag()
        if self.placement.rollout_server:
            self._check_beside_a_server()
        self.preference.check_used(("dpo_", "reference_"), "anyshard rl")
        if self.rl.no_reference and self.preference.reference_model:
            raise InputError("--no-reference and --reference-model exclude each other; keep one.")

    def _check_beside_a_server(self) -> None:
        flags, rollout = self.to_dict(), self.rollout
        replaced = ("rollout_ranks", "generator_tp", "generator_pp", "generator_copies", "generator_cache_gib")
        if given := [name for name in replaced if flags[name]]:
            raise InputError(f"{dashed(given[0])} is for the generator, which --rollout-server replaces; drop it.")
        if self.policy_loss.replay_routing:
            raise InputError("--replay-routing needs anyshard's own generator; drop it, or --rollout-server.")
        if rollout.temperature != 1 and rollout.truncates:
            raise InputError(
                "--rollout-server cannot give log-probabilities that have --temperature in them but not --top-k and "
                "--top-p, as the trainer's do; drop --temperature, or those two."
            )
        if rollout.temperature < 0.01:
            raise InputError("--rollout-server would raise a --temperature below 0.01 to that; set it to 0.01 or more.")

    def _check_rewards(self) -> None:
        count, weights = len(self.rl.reward_functions) + len(self.rl.reward_models), len(self.rl.reward_weights)
        if not (count or self.environments.environment or self.distills):
            raise InputError(
                "there is no reward; give --reward-function FILE.py:NAME, --reward-model DIR or "
                "--environment FILE.py:NAME."
            )
        if weights not in (0, count, count + bool(self.environments.environment)):
            last = ", and then one for the environment if you like" if self.environments.environment else ""
            raise InputError(
                f"--reward-weights has {weights} numbers for {count} reward functions and models; "
                f"give one for each function, then one for each model{last}."
            )

    def _check_teacher(self) -> None:
        flags = self.distillation
        if not self.distills and (flags.given or self.rl.algorithm.lower() == "distill"):
            raise InputError("on-policy distillation needs both --algorithm distill and --teacher-model; give them.")
        other_loss = flags.distill_loss != "reverse-kl" and self.was_given("distill_loss")
        if other_loss or flags.distill_loss == "jsd" or flags.distill_temperature != 1 or flags.distill_ce_weight:
            raise InputError(
                "rl distils by the reverse KL of the drawn tokens, at --temperature; drop the --distill-* flags, "
                "or use `anyshard train --objective distill`."
            )

    @property
    def distills(self) -> bool:
        return self.distillation.teacher_model is not None

    def check_ranks(self, job: int) -> None:
        """Raise InputError unless --rollout-ranks leaves the policy a fitting number of the job's processes."""
        apart, parallel = self.placement.rollout_ranks, self.parallel
        if apart and (job <= apart or (job - apart) % parallel.ranks_per_copy):
            raise InputError(
                f"--rollout-ranks {apart} leaves {max(job - apart, 0)} of the job's {job} processes to train, where "
                f"--tp {parallel.tp} x --pp {parallel.pp} needs a multiple of {parallel.ranks_per_copy}. Change them, "
                f"or start {self.fewest_processes} processes, with --nproc-per-node, anyshard.spawn or torchrun."
            )

    def ranks_apart(self, role: str) -> int:
        """Return the role's ranks if they are not the policy's, and else 0."""
        return self.placement.rollout_ranks if role in _DRAWING_ROLES else 0

    def parallel_of(self, role: str) -> ParallelConfig:
        sizes = self.layouts.sizes(role)
        if sizes is None and (ranks := self.ranks_apart(role)):
            tp = math.gcd(self.parallel.tp, ranks)
            sizes = tp, math.gcd(self.parallel.pp, ranks // tp)
        if sizes is None:
            return (
                dataclasses.replace(self.parallel, context_parallel_size=1, expert_model_parallel_size=1)
                if role == "generator"
                else self.parallel
            )
        grid: dict[str, Any] = {"tensor_model_parallel_size": sizes[0], "pipeline_model_parallel_size": sizes[1]}
        return dataclasses.replace(self.parallel, **UNSPLIT | grid, nproc_per_node=None)

    @property
    def fewest_processes(self) -> int:
        layouts = [self.parallel, *(self.parallel_of(role) for role in ROLES if not self.ranks_apart(role))]
        return math.lcm(*(layout.fewest_ranks for layout in layouts)) + self.placement.rollout_ranks
