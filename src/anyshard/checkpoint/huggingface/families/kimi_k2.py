"""Kimi K2: DeepSeek-V3 at other sizes, under a `model_type` of its own."""

from dataclasses import replace

from anyshard.checkpoint.huggingface.families.deepseek_v3 import DEEPSEEK_V3

KIMI_K2 = replace(
    DEEPSEEK_V3,
    model_type="kimi_k2",
    # transformers knows kimi_k2 only through code in the release's folder, which an export does not carry.
    write=lambda architecture: DEEPSEEK_V3.write(architecture) | {"model_type": DEEPSEEK_V3.model_type},
)
