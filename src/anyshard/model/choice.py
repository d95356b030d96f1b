"""Which implementation runs an architecture."""

from anyshard.config.architecture import Architecture
from anyshard.config.train import TrainConfig
from anyshard.model.hosted.model import HostedModel
from anyshard.model.transformer import Transformer


def model_kind(architecture: Architecture) -> type[Transformer]:
    return HostedModel if architecture.hosted else Transformer


def model_of(config: TrainConfig, architecture: Architecture, seq_length: int) -> Transformer:
    return model_kind(architecture).of(config, architecture, seq_length)
