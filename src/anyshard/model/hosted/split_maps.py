"""A config's `base_model_tp_plan` as maps for `split_modules`: ways to split each attention, MLP or set of experts.

The plan names no granules and no counts of heads, so those are read from the modules. All of it is a guess until
`probes/tensor_parallel.py` has tried it.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.layout.specs import Dim
from anyshard.model.hosted.anatomy import anatomy_of
from anyshard.model.hosted.classes import build_on_meta, config_of
from anyshard.model.split_modules.check import without_numbers
from anyshard.model.split_modules.cuts import Cut
from anyshard.model.split_modules.plan import Split, SplitPlan, plan_of
from anyshard.model.split_modules.splitter import Splitter, Team

_COLUMN, _ROW = ("colwise", "unit_colwise"), ("rowwise",)
_WHOLE_COLUMN, _WHOLE_ROW = ("colwise_gather_output", "colwise_rep"), ("rowwise_split_input", "rowwise_rep")
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads")
GROUPS = "num_key_value_groups"
EXPERT_INPUTS, EXPERT_OUTPUT = ("gate_up_proj", "up_proj"), "down_proj"
_ALIGNED = 8
"""Grouped products need rows of a multiple of 16 bytes. If whole rows are, a rank's part of them must be too."""


@dataclass(frozen=True)
class Way:
    """One way to split a module. The names are relative to it."""

    splits: Mapping[str, Split]
    heads: tuple[int, int] | None = None
    """Query heads and key-value heads, if it deals those out."""

    @property
    def hides_the_split(self) -> bool:
        """Whether the module's own code sees only whole tensors."""
        return all(split.whole for split in self.splits.values())

    def plan(self, part: nn.Module) -> SplitPlan:
        return plan_of(part, self.splits)

    def set_groups(self, part: nn.Module, splitter: Splitter, team: Team) -> None:
        """Tell the module how many of this rank's query heads each of its key-value heads serves."""
        if self.heads and isinstance(getattr(part, GROUPS, None), int):
            queries = Dim(self.heads[0], "tp")
            keys = Cut(0, (Dim(self.heads[1], "tp", follows=queries),)).in_use(team.size, team.rank)
            splitter.set(part, GROUPS, len(queries.span(team.size, team.rank)) // len(keys))


@functools.lru_cache(maxsize=8)
def ways_of(hosted: Hosted) -> dict[str, list[tuple[Way, SplitPlan]]]:
    """Return the ways, best first, by the path of each module in a block that the plan says something about."""
    config = config_of(hosted).get_text_config()
    declared = getattr(config, "base_model_tp_plan", None)
    if not (declared and isinstance(declared, Mapping)):
        return {}
    anatomy, found = anatomy_of(hosted), {}
    for path, part in build_on_meta(hosted).named_modules():
        if anatomy.layer_of(path) is None or path in anatomy.blocks or isinstance(part, nn.ModuleList):
            continue
        styles = {key: style for key in (*part._modules, *part._parameters) if (style := _style(declared, path, key))}
        ways = _for_experts(part) or _for_layers(part, styles, config)
        if fitting := [(way, plan) for way in ways if (plan := _fitting(way, part))]:
            found[path] = fitting
    return found


def _fitting(way: Way, part: nn.Module) -> SplitPlan | None:
    try:
        return way.plan(part)
    except InputError:
        return None


def _style(declared: Mapping[str, Any], path: str, key: str) -> Any:
    """The plan's names begin at the base model."""
    words = without_numbers(f"{path}.{key}").split(".")
    endings = (".".join(words[start:]) for start in range(len(words) - 1))
    return next((declared[ending] for ending in endings if ending in declared), None)


def _for_layers(part: nn.Module, styles: Mapping[str, Any], config: Any) -> list[Way]:
    linears = {key: style for key, style in styles.items() if isinstance(getattr(part, key), nn.Linear)}
    columns = [key for key, style in styles.items() if style in _COLUMN and (key in linears or key in part._parameters)]
    rows = [key for key, style in linears.items() if style in _ROW]
    dims = {key: 0 for key, style in linears.items() if style in _COLUMN + _WHOLE_COLUMN}
    dims |= {key: 1 for key, style in linears.items() if style in _ROW + _WHOLE_ROW}
    # With the ranks meeting at every layer, the code between the layers sees nothing of the split.
    apart = [Way({key: Split(dim, whole=True) for key, dim in dims.items()})] if dims else []
    if not (columns and rows):
        return apart
    if not any(hasattr(part, name) for name in (*_HEAD_WIDTHS, *_HEAD_COUNTS, GROUPS)):
        return [Way({"": Split(None)} | {key: Split(int(key in rows)) for key in columns + rows}), *apart]
    return [*_by_heads(part, columns, rows, config), *apart]


def _by_heads(part: Any, columns: list[str], rows: list[str], config: Any) -> list[Way]:
    sizes = {
        key: getattr(getattr(part, key), "weight", getattr(part, key)).shape[key in rows] for key in columns + rows
    }
    width = next((value for name in _HEAD_WIDTHS if type(value := getattr(part, name, None)) is int), None)
    heads = max(sizes[key] for key in rows) // width if width else getattr(config, "num_attention_heads", 0)
    group = getattr(part, GROUPS, 1)
    if not (type(heads) is type(group) is int and 0 < group <= heads and heads % group == 0):
        return []
    splits = {"": Split(None)}
    for key, size in sizes.items():
        serves = group if key.startswith(("k_", "v_")) else 1
        if size * serves % heads:
            return []
        splits[key] = Split(int(key in rows), granule=size * serves // heads, serves=serves)
    splits |= {name: Split(0) for name in _HEAD_COUNTS if vars(part).get(name) == heads}
    splits |= {name: Split(0, serves=group) for name in _KV_HEAD_COUNTS if vars(part).get(name) == heads // group}
    return [Way(splits, (heads, heads // group))]


def _for_experts(part: nn.Module) -> list[Way]:
    """Stacked experts, [experts, out, in], are each split like an MLP. Plans leave them to expert parallelism."""
    stacks = {key: p for key, p in part._parameters.items() if isinstance(p, Tensor)}
    first = next((key for key in EXPERT_INPUTS if key in stacks), None)
    # With any further tensor, such as a bias, the ranks' parts would not add up.
    if first is None or stacks.keys() != {first, EXPERT_OUTPUT} or any(p.ndim != 3 for p in stacks.values()):
        return []
    channels = stacks[EXPERT_OUTPUT].shape[2]
    if stacks[first].shape[1] not in (channels, 2 * channels):
        return []
    granule, parts = math.gcd(channels, _ALIGNED), stacks[first].shape[1] // channels
    splits = {first: Split(1, granule=granule, parts=parts), EXPERT_OUTPUT: Split(2, granule=granule)}
    return [Way({"": Split(None, summed=True), **splits})]
