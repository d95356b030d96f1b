"""Turning a run that drills/features.py has drawn into one of a class of transformers, with all that it can keep."""

import random
from pathlib import Path
from typing import Any

from anyshard.checkpoint.huggingface.read import huggingface_assets
from anyshard.config.hosted import Implementation
from anyshard.model.hosted.model import HostedModel
from tests.support.hosted import saved
from tests.support.tokenizers import VOCAB_SIZE, write_tokenizer

Flags = dict[str, Any]
TYPES = {
    "llama": "plain",
    "gpt2": "learned positions, Conv1D, dropout",
    "gemma2": "a window, capped scores and logits, a scaled embedding",
    "cohere2": "parallel branches, scaled logits",
    "phi": "a head with a bias",
    "minimax_m2": "fused experts with a bias",
    "gpt_oss": "sinks",
    "deepseek_v3": "latent attention",
    "lfm2": "convolutions, so one example a row",
    "mamba2": "no attention",
    "bloom": "an attention of its own",
}
_BUILT_IN_ONLY = ("moe_", "mtp_", "num_experts")


def as_hosted(draw: random.Random, folder: Path, config: Flags, layouts: tuple[Flags, Flags]) -> None:
    """Change the flags in place. The ranks that a layout loses to CP, EP or TP become replicas."""
    model_type = draw.choice(list(TYPES))
    path = folder / f"hosted-{model_type}"
    if not path.exists():
        write_tokenizer(saved(model_type, path, vocab_size=VOCAB_SIZE))
    architecture = huggingface_assets(str(path), implementation=Implementation("transformers"))[0]
    model = HostedModel(architecture, config["seq_length"])
    for name in [name for name in config if name.startswith(_BUILT_IN_ONLY)]:
        del config[name]
    config |= {"hf_model": path, "model_impl": "transformers"}
    config["extension"] = [path for path in config["extension"] if Path(path).stem != "gated_conv"]
    config["param_groups"] = [group.replace("*.query.*,", "") for group in config["param_groups"]]
    if "freeze" in config:
        config["freeze"] = [pattern for pattern in config["freeze"] if "[" not in pattern]
    rates = [key for key in model.hosted.config if "drop" in key and not key.startswith("summary")]
    for name, of_attention in (("attention_dropout", True), ("hidden_dropout", False)):
        if not any(("att" in key) == of_attention for key in rates):
            config[name] = 0
    if model.reads_in_order:
        config.pop("prefixlm", None)
        if config.get("objective") in ("prefix-lm", "span-corruption"):
            for name in ("objective", "loss_on_targets_only", "vocab_extra_ids"):
                config.pop(name, None)
    for layout in layouts:
        layout |= {"cp": 1, "ep": 1, "sequence_parallel": False}
        layout["recompute_granularity"] = layout["recompute_granularity"] and "full"
        if layout["tp"] > model.largest_tp:
            layout["tp"] = 1
