"""Between the tensors of a model's files and those of its module, by transformers' own renamings and conversions."""

import copy
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshard.checkpoint.hosted.lazy import Lazy, as_lazy
from anyshard.errors import DamagedCheckpointError


@dataclass
class Loaded:
    tensors: dict[str, Lazy] = field(default_factory=dict)
    """By their keys in the module's `state_dict`."""
    keys: dict[str, str | None] = field(default_factory=dict)
    """For each stored tensor, the first key that it goes into; None if the module has no place for it."""


def loaded(module: Any, stored: Mapping[str, Lazy], wanted: Collection[str]) -> Loaded:
    """Return what `from_pretrained` would put into the `wanted` keys of the module. Nothing is read."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, state, prefix = get_model_conversion_mapping(module), module.state_dict(), module.base_model_prefix
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result, groups = Loaded(), dict[str, Any]()
    for name in sorted(stored, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if key not in state and name in state:
            key, pattern = loading.rename_source_key(name, [], [], prefix, state)
        result.keys[name] = key if key in state else None
        if key in wanted and pattern is None:
            if key in result.tensors:
                raise DamagedCheckpointError(f"it has {key} under two names, of which one is {name}")
            result.tensors[key] = stored[name]
        elif key in wanted:
            if key not in groups:
                groups[key] = copy.deepcopy(by_pattern[pattern])
            groups[key].add_tensor(key, name, pattern, lambda name=name: stored[name])
    for key, group in groups.items():
        result.tensors |= _converted(module, key, group)
    return result


def _converted(module: Any, key: str, group: Any) -> dict[str, Lazy]:
    # The conversion joins numbered tensors in their order, whatever their numbers are.
    for names in _numbered(group.layer_targets[key]):
        if (numbers := sorted(names)) != list(range(len(numbers))):
            gap = min(set(range(len(numbers))) - set(numbers))
            raise DamagedCheckpointError(f"it has {names[numbers[-1]]}, but lacks the same tensor for the number {gap}")
    try:
        made = group.convert(key, model=module, config=module.config)
    except Exception as error:  # An operation of transformers may raise anything for tensors that do not fit.
        raise DamagedCheckpointError(f"its tensors cannot be made into {key} ({error})") from None
    return {name: as_lazy(value[0] if isinstance(value, list) else value) for name, value in made.items()}


def _numbered(names: Collection[str]) -> list[dict[int, str]]:
    """Return the sets of names that differ in their last number only."""
    sets: dict[tuple[str, str], dict[int, str]] = {}
    for name in names:
        if found := re.fullmatch(r"(.*\D)(\d+)(\.[^.]+\.\D*)", name):
            sets.setdefault((found[1], found[3]), {})[int(found[2])] = name
    return [own for own in sets.values() if len(own) > 1]


def saved(module: Any, state: Mapping[str, Lazy], beside: Collection[str] = ()) -> dict[str, Lazy]:
    """Return the tensors that `save_pretrained` would write for these keys of the module.

    beside: the stored names of other tensors of the same files, whose style of names is followed.
    """
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(module, add_legacy=False)
    rules = [rule for rule in rules if not isinstance(rule, loading.PrefixChange)]
    forms = [rules, [rule for rule in rules if isinstance(rule, loading.WeightConverter)], []]
    towers = {name: tensor for name, tensor in module.state_dict().items() if name in beside}
    if towers and _reverted(module, [rule for rule in rules if rule not in forms[1]], towers).keys() != towers.keys():
        del forms[0]
    # Not every conversion can be undone. The module's own names are the last resort.
    for form in forms:
        try:
            tensors = {name: as_lazy(tensor) for name, tensor in _reverted(module, form, state).items()}
            again = loaded(module, tensors, state).tensors
        except Exception:  # The same holds for the reverse operations.
            continue
        if {key: tensor.shape for key, tensor in again.items()} == {key: tensor.shape for key, tensor in state.items()}:
            return tensors
    raise DamagedCheckpointError(f"transformers would not read back what it saves of a {type(module).__name__}.")


def _reverted(module: Any, rules: list[Any], state: Mapping[str, Any]) -> dict[str, Any]:
    from transformers.core_model_loading import revert_weight_conversion

    module._weight_conversions = rules
    return dict(revert_weight_conversion(module, dict(state)))
