"""What a reinforcement-learning algorithm is: the arithmetic between rewards and a loss, with no layout in it."""

import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor

from anyshard.alignment.rollouts import Rollouts
from anyshard.config.alignment import LearningConfig, RlConfig, RolloutConfig
from anyshard.errors import InputError
from anyshard.extension.user_code import load_file, split_name

SHIPPED = ("ppo", "grpo", "dapo", "gspo", "dr-grpo", "rloo", "online-dpo", "distill")


class Algorithm(ABC):
    """`prepare` sees a whole step. The losses see one micro-batch and return sums, which the trainer divides."""

    samples_per_prompt = 1
    """The default of the flag, whose value replaces it. So too for `kl_coef` and `clip_ratio`."""
    kl_coef = 0.0
    clip_ratio = LearningConfig.clip_ratio
    clip_asymmetry = 1.0
    """The default of --clip-ratio-high, over `clip_ratio`."""
    compares_samples = False
    """It needs at least two completions of each prompt."""
    whole_groups = False
    """`loss` needs all completions of a prompt in one micro-batch."""
    has_teacher = False
    """It reads `teacher_log_probs`, and so needs --teacher-model and no reward."""
    prepare_needs: tuple[str, ...] = ("old_log_probs",)
    """What `prepare` reads of the policy, at the price of a pass: "entropy", and under a lag "old_log_probs"."""
    metrics: tuple[str, ...] = ()
    """The keys that `loss` returns beside "loss"."""
    metrics_per_token: tuple[str, ...] = ()
    """Those of them that are divided by the number of tokens, whatever `count` says."""

    def __init__(self, config: RlConfig) -> None:
        self.config = config
        self.samples_per_prompt = config.rollout.samples_per_prompt or self.samples_per_prompt
        self.kl_coef = self.kl_coef if config.rl.kl_coef is None else config.rl.kl_coef
        if config.was_given("clip_ratio") or config.rl.clip_ratio != LearningConfig.clip_ratio:
            self.clip_ratio = config.rl.clip_ratio
        if config.distills and not self.has_teacher:
            raise InputError(f"{config.rl.algorithm} has no use for --teacher-model; give --algorithm distill.")
        if self.has_teacher and not config.distills:
            raise InputError(f"{config.rl.algorithm} learns from a teacher; give --teacher-model.")
        if self.compares_samples and self.samples_per_prompt < 2:
            raise InputError(f"{config.rl.algorithm} compares completions; set --samples-per-prompt to 2 or more.")
        if config.rollout.max_sampling_rounds != RolloutConfig.max_sampling_rounds and not self.samples_dynamically:
            raise InputError(f"{config.rl.algorithm} keeps every prompt that it draws; drop --max-sampling-rounds.")
        if self.kl_coef and config.rl.no_reference:
            raise InputError(f"--kl-coef {self.kl_coef} needs a reference model; set it to 0, or drop --no-reference.")

    def keeps(self, rewards: Sequence[float]) -> bool:
        """Given the rewards of one prompt's completions, return False to have another prompt drawn in its place."""
        return True

    def prepare(self, rollouts: Rollouts) -> Mapping[str, Tensor]:
        """Return tensors of [n, ...], such as advantages, which the losses find in `rollouts.targets`."""
        return {}

    def count(self, rollouts: Rollouts) -> float:
        """Return what a micro-batch adds to the number that the sums of `loss` are divided by."""
        return float(rollouts.mask.sum())

    @abstractmethod
    def loss(self, log_probs: Tensor, rollouts: Rollouts) -> Mapping[str, Tensor]:
        """log_probs: [n, T], of the policy being trained. Return the sum of "loss" and of each of `metrics`."""

    def value_loss(self, values: Tensor, rollouts: Rollouts) -> Tensor:
        """values: [n, T]. Return the sum over tokens. An algorithm that overrides this gets a value model."""
        raise NotImplementedError

    def clipped_loss(self, ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Return PPO's clipped loss of each probability ratio, and whether the clipping holds it back."""
        high = self.config.policy_loss.clip_ratio_high
        high = self.clip_ratio * self.clip_asymmetry if high is None else high
        free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - self.clip_ratio, 1 + high)
        return free.maximum(clipped), clipped > free

    @property
    def samples_dynamically(self) -> bool:
        return type(self).keeps is not Algorithm.keeps

    @property
    def learns_values(self) -> bool:
        return type(self).value_loss is not Algorithm.value_loss


def load_algorithm(config: RlConfig) -> Algorithm:
    given = config.rl.algorithm
    path, name = split_name(given)
    if (shipped := given.lower().replace("_", "-")) in SHIPPED:
        module = importlib.import_module(f"anyshard.alignment.algorithms.{shipped.replace('-', '_')}")
    elif path.endswith(".py"):
        module = load_file("--algorithm", path)
    else:
        raise InputError(f"--algorithm is {given!r}; choose one of {', '.join(SHIPPED)}, or give a FILE.py.")
    found = [
        kind
        for key, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, Algorithm) and not inspect.isabstract(kind)
        if (key == name if name else kind.__module__ == module.__name__)
    ]
    if len(found) != 1:
        raise InputError(
            f"--algorithm {given} names {len(found)} subclasses of anyshard.Algorithm with a `loss`; "
            "name exactly one, as FILE.py:CLASS."
        )
    return found[0](config)
