"""The flags of the z-loss and of distillation."""

from dataclasses import dataclass
from typing import Literal

from anyshard.config.fields import Section, dashed, flag, settings_of
from anyshard.errors import InputError


@dataclass(frozen=True, kw_only=True)
class LossConfig(Section):
    """Extra losses"""

    z_loss_coeff: float = flag(
        0.0, "Keeps the logits small: adds this times the mean of logsumexp(logits) squared to the gradient.", low=0
    )


@dataclass(frozen=True, kw_only=True)
class DistillationConfig(Section):
    """Distillation"""

    teacher_model: str | None = flag(
        None, "For --objective distill: a checkpoint or model name, with the student's tokenizer.", form="path"
    )
    distill_loss: Literal["forward-kl", "reverse-kl", "jsd"] = flag(
        "forward-kl", "KL(teacher, student), KL(student, teacher), or the generalised Jensen-Shannon divergence."
    )
    distill_beta: float | None = flag(
        None, "For jsd: the teacher's share of the mixture. Default: 0.5.", low=1e-6, high=1 - 1e-6
    )
    distill_temperature: float = flag(1.0, "Divides both models' logits in the divergence.", low=1e-3)
    distill_ce_weight: float = flag(
        0.0, "The loss is this times the cross-entropy, plus the rest of 1 times the divergence.", low=0, high=1
    )
    teacher_tp: int | None = flag(None, "The teacher's tensor-parallel size. Default: the student's grid.", low=1)
    teacher_pp: int | None = flag(None, "The teacher's pipeline size.", low=1)
    teacher_ep: int | None = flag(None, "Ranks of a stage that share out the teacher's experts.", low=1)
    teacher_fsdp: bool | None = flag(None, "Shard the teacher's weights over its replicas. Default: as the student's.")

    def check(self) -> None:
        if self.distill_beta is not None and self.distill_loss != "jsd":
            raise InputError(
                f"--distill-beta has no meaning for --distill-loss {self.distill_loss}; add --distill-loss jsd."
            )

    @property
    def beta(self) -> float:
        """All three losses as one number, as TRL gives them: 0 is the forward KL, and 1 the reverse one."""
        return {"forward-kl": 0.0, "reverse-kl": 1.0, "jsd": self.distill_beta or 0.5}[self.distill_loss]

    @property
    def given(self) -> list[str]:
        return [dashed(each.name) for each in settings_of(self) if getattr(self, each.name) != each.default]


TEACHER_LAYOUT_FLAGS = ("teacher_tp", "teacher_pp", "teacher_ep", "teacher_fsdp")
