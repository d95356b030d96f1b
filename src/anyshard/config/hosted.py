"""A model whose layers are those of `transformers`, and not the built-in ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from anyshard.config.fields import Section, flag
from anyshard.config.records import unstored_field
from anyshard.errors import InputError
from anyshard.extension.bundle import NO_EXTENSIONS, Extensions


@dataclass(frozen=True, eq=False)
class Hosted:
    """What builds the class again. Of the rest of its `Architecture`, only the sizes, heads and adapters hold."""

    config: Mapping[str, Any]
    """The text model's config.json. Its `architectures` names the class."""
    remote_code: str | None = None
    """The model whose own files define the class. Being stored allows nothing: only --trust-remote-code runs them."""

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hosted) and (self.config, self.remote_code) == (other.config, other.remote_code)

    def __hash__(self) -> int:
        return hash(self.model_type)


class Trusted(Hosted):
    """One whose own code this process may run. No file can give one, since reading a record makes a plain `Hosted`."""


@dataclass(frozen=True)
class Implementation(Section):
    """Implementation"""

    model_impl: Literal["auto", "native", "transformers"] = flag(
        "auto", "Whose layers run. auto: the built-in ones where they can, else the class of transformers."
    )
    trust_remote_code: bool = flag(False, "Run the Python files that come with a Hugging Face model.")
    extension: tuple[str, ...] = flag(
        (),
        "Run a Python file of your own objectives, update rule, layers, families or callbacks. The flag repeats.",
        form="local",
    )
    extensions: Extensions = unstored_field(NO_EXTENSIONS)
    """What those files define, and what a script has given."""

    def check(self) -> None:
        object.__setattr__(self, "extensions", self.extensions.with_files(self.extension))
        if self.trust_remote_code and self.model_impl == "native":
            raise InputError("--model-impl native runs no code of the model's; drop it, or --trust-remote-code.")


AUTO = Implementation()
