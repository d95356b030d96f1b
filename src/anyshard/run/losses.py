"""Refusing the flags that a run's objective would ignore, and warning of those that suit its data badly."""

from anyshard.config.train import TrainConfig
from anyshard.data.dataset import TrainingData
from anyshard.data.samples.verdicts import Verdicts
from anyshard.errors import InputError

_WITHOUT_VOCABULARY = ("reward", "classification")
_WITH_REFERENCE = ("dpo", "kto")


def check_loss_flags(config: TrainConfig, objective: str | None) -> None:
    """objective: None while it is still to follow from the data."""
    if not config.distills and (given := config.distillation.given):
        fix = "drop it" if objective == "rl" else "add that, or drop the flag"
        raise InputError(f"{given[0]} is only for --objective distill; {fix}.")
    if objective in _WITHOUT_VOCABULARY and config.losses.z_loss_coeff:
        raise InputError(f"--z-loss-coeff acts on a vocabulary's logits, which {objective} has none of; drop it.")
    if objective not in (None, "rl"):
        own = (f"{objective}_", "reference_") if objective in _WITH_REFERENCE else (f"{objective}_",)
        config.preference.check_used(own, f"--objective {objective}")


def check_verdicts(config: TrainConfig, data: TrainingData, smallest_batch: int) -> list[str]:
    """Return a warning if KTO's good and bad answers are far from carrying the same weight."""
    pools = [each.pool for each in data.portions.get(("train", ""), []) if isinstance(each.pool, Verdicts)]
    if not pools:
        return []
    if smallest_batch < 2:
        raise InputError(
            "KTO measures its baseline on each prompt with another sample's answer; give --global-batch-size 2 or more."
        )
    flags, good = config.preference, sum(pool.desirable for pool in pools)
    bad = sum(map(len, pools)) - good
    counts = f"the training data has {good:,} good and {bad:,} bad answers"
    if not (good and bad):
        return [f"{counts}; KTO learns best from both kinds."]
    gains, losses = flags.kto_desirable_weight * good, flags.kto_undesirable_weight * bad
    if max(gains, losses) <= 1.5 * min(gains, losses):
        return []
    rarer, ratio = ("desirable", bad / good) if good < bad else ("undesirable", good / bad)
    return [f"{counts}, so one kind outweighs the other; --kto-{rarer}-weight {ratio:.3g} alone would even them out."]
