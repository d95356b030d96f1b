"""How Megatron deals the layers out to the stages of a pipeline."""

import re

from anyshard.checkpoint.megatron.arguments import MAX_STORED_LAYERS, Args, count, parallel_sizes

_LAYOUT = "pipeline_model_parallel_layout"


def layer_split(args: Args) -> list[int]:
    """Return the layers of each stage, virtual ones included."""
    if args.get(_LAYOUT):
        return [stage.count("t") for stage in _spelled_out(args[_LAYOUT])]
    pp, chunks = parallel_sizes(args)[1], count(args, "virtual_pipeline_model_parallel_size", default=1)
    ends = {0: args.get("decoder_first_pipeline_num_layers"), pp - 1: args.get("decoder_last_pipeline_num_layers")}
    fixed = {rank: int(layers) for rank, layers in ends.items() if layers is not None}
    embedding, loss = (bool(args.get(f"account_for_{end}_in_pipeline_split")) for end in ("embedding", "loss"))
    if pp * chunks > MAX_STORED_LAYERS:
        raise ValueError(f"it has {pp * chunks} pipeline stages")
    rest = (count(args, "num_layers") + embedding + loss - sum(fixed.values())) // max(1, pp - len(fixed))
    split = [fixed.get(rank, rest) // chunks for rank in range(pp)] * chunks
    split[0] -= embedding
    split[-1] -= loss
    return split


def depth_stage(args: Args) -> int:
    """Return the stage with the extra prediction depths; -1 for the last."""
    stages = _spelled_out(args[_LAYOUT]) if args.get(_LAYOUT) else []
    return next((number for number, stage in enumerate(stages) if "m" in stage), -1)


def _spelled_out(layout: object) -> list[str]:
    """Return each stage's letters in a layout such as Et*3|(tt|)*29,m|L. None if it is not written in that way."""
    if not isinstance(layout, str):
        return []
    letters = ""
    for part in re.finditer(r"(?:\(([^()]+)\)|(.))(?:\*(\d{1,4}))?", layout.replace(",", "")[: MAX_STORED_LAYERS * 2]):
        letters += (part[1] or part[2]) * int(part[3] or 1)
        if len(letters) > 3 * MAX_STORED_LAYERS:
            return []
    return letters.split("|") if set(letters) <= set("EtmL|") else []
