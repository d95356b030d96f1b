"""The flags of learning from preferences."""

from dataclasses import dataclass
from typing import Literal

from anyshard.config.fields import Section, flag
from anyshard.errors import InputError


@dataclass(frozen=True)
class PreferenceConfig(Section):
    """DPO"""

    dpo_beta: float = flag(0.1, "How strongly the policy is held to the reference model.", low=1e-9)
    dpo_loss: Literal["sigmoid", "ipo"] = flag("sigmoid", "DPO's logistic loss, or IPO's squared one.")
    dpo_label_smoothing: float = flag(0.0, "The chance that a pair is ranked the wrong way round.", low=0, high=0.499)
    reference_model: str | None = flag(
        None, "A checkpoint or model name. Default: the model that the run began with.", form="path"
    )

    def check(self) -> None:
        if self.dpo_loss == "ipo" and self.dpo_label_smoothing:
            raise InputError("--dpo-label-smoothing has no meaning for --dpo-loss ipo; drop one.")
