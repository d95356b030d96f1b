"""What an export holds beside the trained model, and whether it is written as a wrapper."""

import logging
from dataclasses import dataclass

from anyshard.checkpoint.huggingface.depths import copy_views, stored_depths
from anyshard.checkpoint.huggingface.family import Family, Json
from anyshard.checkpoint.huggingface.wrapper import NEW, OLD, Wrapper, in_trunk, wrapped_name, wrapper_of
from anyshard.checkpoint.stored import CARRIED, Checkpoint
from anyshard.checkpoint.views import Part, View
from anyshard.config.architecture import Architecture
from anyshard.layout.boxes import Box


@dataclass(frozen=True)
class Carrying:
    family: Family
    views: dict[str, View]
    """Of the carried tensors, by their stored names."""
    wrapper: Wrapper | None = None
    prefix: str = NEW

    def name(self, name: str) -> str:
        """Return the export's name for a tensor of the text model."""
        return wrapped_name(self.family, name, self.prefix) if self.wrapper else name


def usable_wrapper(architecture: Architecture, family: Family, config: Json) -> Wrapper | None:
    """Return the wrapper that the model came in, if that can still hold it. config: the one that it came with."""
    wrapper = wrapper_of(config)
    if wrapper is None or family.model_type != architecture.family:
        return None
    return wrapper if (wrapper.scores if architecture.score_head else architecture.lm_head) else None


def carrying(source: Checkpoint, family: Family, config: Json) -> Carrying:
    """Carried tensors mean something only in the family and the wrapper that they came from."""
    names = [name.removeprefix(CARRIED) for name in source.carried_names]
    beside = _beside_trunk(source, family)
    wrapper = usable_wrapper(source.transformer, family, config) if beside else None
    if family.model_type != source.transformer.family or (beside and wrapper_of(config) and not wrapper):
        warn_of_loss(source, f"this model is exported as a plain {family.model_type}")
        return Carrying(family, {})
    shapes = {name: source.shape(CARRIED + name) for name in names}
    views = {name: View(shape, (Part(CARRIED + name, Box.whole(shape)),)) for name, shape in shapes.items()}
    # A prediction layer's copy of the embedding or the output matrix would not load once the vocabulary has changed.
    copies = copy_views(family, source.transformer, stored_depths(family, source.transformer.num_layers, shapes)[0])
    views |= {name: view for name, view in copies.items() if shapes.get(name, view.shape) != view.shape}
    return Carrying(family, views, wrapper, text_prefix(source, family, config) or NEW)


def text_prefix(source: Checkpoint, family: Family, config: Json) -> str | None:
    """Return the prefix that an export gives the text model's trunk; None if it is not written as a wrapper."""
    beside = _beside_trunk(source, family)
    if not beside or not (wrapper := usable_wrapper(source.transformer, family, config)):
        return None
    # The text model follows the tower, since a reader takes a file to have one style of names.
    return OLD if wrapper.old_names and not any(name.startswith("model.") for name in beside) else NEW


def _beside_trunk(source: Checkpoint, family: Family) -> list[str]:
    names = (name.removeprefix(CARRIED) for name in source.carried_names)
    return [name for name in names if not in_trunk(family, name)]


def warn_of_loss(source: Checkpoint, reason: str) -> None:
    if names := source.carried_names:
        logging.getLogger(__name__).warning(
            f"warning: {reason}, so the {len(names)} tensors that it only carries, such as "
            f"{names[0].removeprefix(CARRIED)}, are left out."
        )
