"""A run's model as a weight sync or a generator sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from anyshard.comm.mesh import Mesh
from anyshard.comm.world import World
from anyshard.config.architecture import Architecture
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.engine.engine import Engine
from anyshard.state.param import Held


@dataclass(frozen=True)
class TrainedModel:
    """It asks for the engine each time, and so follows a change of layout."""

    engine: Callable[[], Engine]
    world: World
    tokenizer: Tokenizer | None
    wrapper_prefix: str | None = None
    """What the files of a model with a vision tower put before the names of its text model."""

    @property
    def architecture(self) -> Architecture | None:
        return self.engine().architecture

    @property
    def mesh(self) -> Mesh:
        return self.engine().mesh

    def weights(self) -> list[Held]:
        return self.engine().weights()
