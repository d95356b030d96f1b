"""Whether a run trains its model's extra prediction depths, or only keeps them for its checkpoints and exports."""

from anyshard.checkpoint.huggingface.write import lost_depths
from anyshard.config.architecture import Architecture
from anyshard.config.train import TrainConfig
from anyshard.objectives.causal import NEXT_TOKEN_OBJECTIVES


def with_depths(config: TrainConfig, a: Architecture, objective: str | None, warnings: list[str]) -> Architecture:
    """Return the model as the run stores it. objective: None if the run does not train."""
    flags = config.model.prediction
    if objective in NEXT_TOKEN_OBJECTIVES:
        return flags.applied_to(a)
    if objective and (flags.mtp_num_layers or flags.mtp_loss_scaling_factor):
        warnings.append(
            f"the --mtp flags have no effect: {objective} trains no prediction depths, and keeps any as they are."
        )
    return a


def export_warnings(config: TrainConfig, a: Architecture) -> list[str]:
    """Say at the start which of the run's exports will lack the depths."""
    flags, warnings = config.checkpoint, []
    if a.prediction_depths and flags.export_hf and (warning := lost_depths(a)):
        warnings.append(warning)
    if a.prediction_depths and a.prediction_loss and flags.export_peft:
        warnings.append("PEFT has no prediction layers, so --export-peft leaves their adapters out.")
    return warnings


def on_devices(a: Architecture, objective: str | None) -> Architecture:
    """Return the model as it runs."""
    return a if objective in NEXT_TOKEN_OBJECTIVES and a.prediction_loss else a.trunk
