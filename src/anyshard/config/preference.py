"""The flags of learning from preferences."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from anyshard.config.fields import Section, dashed, flag, settings_of
from anyshard.errors import InputError


@dataclass(frozen=True)
class PreferenceConfig(Section):
    """Preferences"""

    dpo_beta: float = flag(0.1, "How strongly the policy is held to the reference model.", low=1e-9)
    dpo_loss: Literal["sigmoid", "ipo"] = flag("sigmoid", "DPO's logistic loss, or IPO's squared one.")
    dpo_label_smoothing: float = flag(0.0, "The chance that a pair is ranked the wrong way round.", low=0, high=0.499)
    reference_model: str | None = flag(
        None, "A checkpoint or model name. Default: the model that the run began with.", form="path"
    )
    _: KW_ONLY
    orpo_beta: float = flag(0.1, "The weight of ORPO's odds ratio, beside the chosen answer's cross-entropy.", low=0)
    simpo_beta: float = flag(2.0, "Turns an answer's mean log-probability into SimPO's reward.", low=1e-9)
    simpo_gamma: float = flag(1.0, "By how much the chosen answer's reward should exceed the other's.", low=0)
    kto_beta: float = flag(0.1, "How strongly KTO holds the policy to the reference model.", low=1e-9)
    kto_desirable_weight: float = flag(1.0, "Multiplies KTO's loss on good answers.", low=0)
    kto_undesirable_weight: float = flag(1.0, "Multiplies KTO's loss on bad answers.", low=0)

    def check(self) -> None:
        if self.dpo_loss == "ipo" and self.dpo_label_smoothing:
            raise InputError("--dpo-label-smoothing has no meaning for --dpo-loss ipo; drop one.")

    def check_used(self, used: tuple[str, ...], by: str) -> None:
        """Refuse the flags that are given, unless their names begin with one of `used`."""
        for setting in settings_of(self):
            if getattr(self, setting.name) != setting.default and not setting.name.startswith(used):
                raise InputError(f"{dashed(setting.name)} has no meaning for {by}; drop it.")
