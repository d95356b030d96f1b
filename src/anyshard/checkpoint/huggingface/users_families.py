"""A user's family as one of the package's own: that which it is like, under other names."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from anyshard.checkpoint.huggingface.families import FAMILIES
from anyshard.checkpoint.huggingface.family import Family, Json, Module
from anyshard.config.architecture import Architecture
from anyshard.errors import InputError
from anyshard.extension import kinds
from anyshard.extension.bundle import Extensions, as_users_mistake


@dataclass(frozen=True, kw_only=True)
class _Renamed(Family):
    own: kinds.Family

    def read_config(self, config: Json) -> Json:
        renamed = _with_keys(config, self.own.keys)
        return super().read_config(self._through(self.own.read_config, renamed))

    def write_config(self, architecture: Architecture) -> Json:
        config = self._through(self.own.write_config, super().write_config(architecture))
        return _with_keys(config, {theirs: ours for ours, theirs in self.own.keys.items()})

    def _through(self, method: Callable[[Json], Json], config: Json) -> Json:
        name = f"{type(self.own).__name__}.{method.__name__}"
        try:
            result = method(config)
        except (Exception, SystemExit) as error:
            raise as_users_mistake(name, error) from None
        if not isinstance(result, dict):
            raise InputError(f"{name} returned {result!r:.80}; return the config, as a dict.")
        return result


def families_with(extensions: Extensions) -> Mapping[str, Family]:
    """Return the families by `model_type`. A user's takes the place of a built-in one of the same type."""
    return FAMILIES | {own.model_type: _translated(own) for own in extensions.loaded.families}


def _with_keys(config: Json, names: Mapping[str, str]) -> Json:
    kept = {key: value for key, value in config.items() if key not in names}
    return kept | {names[key]: value for key, value in config.items() if key in names}


def _translated(own: kinds.Family) -> Family:
    if own.like not in FAMILIES:
        raise kinds.mistake(type(own), "like", f"choose one of {', '.join(FAMILIES)}")
    like = FAMILIES[own.like]
    blocks = like.base + like.layer_prefix
    trunk = {like.base + name: source for name, source in like.trunk.items()}
    known = [*trunk, blocks, *like.heads, *like.layer]
    theirs = {name: (given,) if isinstance(given, str) else tuple(given) for name, given in own.modules.items()}
    for name, given in theirs.items():
        stackable = all(isinstance(like.layer.get(each), str) for each in given)
        if not given or not set(given) <= set(known) or (len(given) > 1 and not stackable):
            raise InputError(
                f"{type(own).__name__}.modules maps {name} to {own.modules[name]!r}. {own.like} has "
                f"{', '.join(known)}; only those within a block can be stacked."
            )

    def renamed(modules: Mapping[str, Any]) -> dict[str, Any]:
        taken = {each for given in theirs.values() for each in given}
        result = {name: source for name, source in modules.items() if name not in taken}
        for name, given in theirs.items():
            if given[0] in modules:
                result[name] = modules[given[0]] if len(given) == 1 else Module(tuple(map(modules.__getitem__, given)))
        return result

    (layer_prefix,), trunk = renamed({blocks: None}), renamed(trunk)
    base = layer_prefix.partition(".")[0] + "."
    if not all(name.startswith(base) for name in (*trunk, layer_prefix)):
        base = ""
    changes: dict[str, Any] = {
        "model_type": own.model_type,
        "class_name": own.class_name,
        "class_infix": "",
        "base": base,
        "trunk": {name.removeprefix(base): source for name, source in trunk.items()},
        "layer_prefix": layer_prefix.removeprefix(base),
        "layer": renamed(like.layer),
        "heads": renamed(like.heads),
    }
    return _Renamed(**{field.name: getattr(like, field.name) for field in dataclasses.fields(like)} | changes, own=own)
