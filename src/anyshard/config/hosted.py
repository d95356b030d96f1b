"""A model whose layers are those of `transformers`, and not the built-in ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Hosted:
    """What builds the class again. Of the rest of its `Architecture`, only the sizes, heads and adapters hold."""

    config: Mapping[str, Any] = field(hash=False)
    """The text model's config.json."""
    remote_code: str | None = None
    """The model whose own files define the class. Being stored allows nothing: only --trust-remote-code runs them."""
