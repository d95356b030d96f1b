"""The flags of `anyshard plot`."""

from dataclasses import dataclass
from typing import Literal

from anyshard.config.fields import Section, flag
from anyshard.errors import InputError


@dataclass(frozen=True)
class PlotConfig(Section):
    """Plot"""

    output: str = flag("metrics.png", "The picture to write: .png, .svg or .pdf.", form="local")
    x: Literal["iteration", "samples", "tokens", "seconds"] = flag("iteration", "What runs along the horizontal axis.")
    smooth: int | None = flag(None, "Steps in the running mean; 1 for none. Default: a hundredth of the run.", low=1)
    labels: tuple[str, ...] = flag((), "A name for each file. Default: from their paths.")
    title: str | None = flag(None, "A heading.")
    log_loss: bool = flag(False, "A logarithmic axis for the loss.")
    dpi: int = flag(100, "Pixels per inch; the picture is 11 inches wide.", low=30, high=600)

    def check(self) -> None:
        if not self.output.lower().endswith((".png", ".svg", ".pdf")):
            raise InputError(f"--output is {self.output}; end the name in .png, .svg or .pdf.")
