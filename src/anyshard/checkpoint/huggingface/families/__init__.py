"""One module per model family. A model with no family of its own is exported as the first here that fits."""

from anyshard.checkpoint.huggingface.families.bert import BERT
from anyshard.checkpoint.huggingface.families.bloom import BLOOM
from anyshard.checkpoint.huggingface.families.deepseek_v3 import DEEPSEEK_V3
from anyshard.checkpoint.huggingface.families.falcon import FALCON
from anyshard.checkpoint.huggingface.families.gemma2 import GEMMA2
from anyshard.checkpoint.huggingface.families.gemma3_text import GEMMA3_TEXT
from anyshard.checkpoint.huggingface.families.glm4_moe import GLM4_MOE
from anyshard.checkpoint.huggingface.families.glm4_moe_lite import GLM4_MOE_LITE
from anyshard.checkpoint.huggingface.families.gpt2 import GPT2
from anyshard.checkpoint.huggingface.families.gpt_neox import GPT_NEOX
from anyshard.checkpoint.huggingface.families.gpt_oss import GPT_OSS
from anyshard.checkpoint.huggingface.families.granite import GRANITE
from anyshard.checkpoint.huggingface.families.granitemoe import GRANITEMOE
from anyshard.checkpoint.huggingface.families.kimi_k2 import KIMI_K2
from anyshard.checkpoint.huggingface.families.llama import LLAMA
from anyshard.checkpoint.huggingface.families.megatron_bert import MEGATRON_BERT
from anyshard.checkpoint.huggingface.families.mistral import MISTRAL
from anyshard.checkpoint.huggingface.families.mixtral import MIXTRAL
from anyshard.checkpoint.huggingface.families.olmo2 import OLMO2
from anyshard.checkpoint.huggingface.families.olmo3 import OLMO3
from anyshard.checkpoint.huggingface.families.olmoe import OLMOE
from anyshard.checkpoint.huggingface.families.phi3 import PHI3
from anyshard.checkpoint.huggingface.families.qwen2 import QWEN2
from anyshard.checkpoint.huggingface.families.qwen2_moe import QWEN2_MOE
from anyshard.checkpoint.huggingface.families.qwen3 import QWEN3
from anyshard.checkpoint.huggingface.families.qwen3_5 import QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from anyshard.checkpoint.huggingface.families.qwen3_moe import QWEN3_MOE
from anyshard.checkpoint.huggingface.families.qwen3_next import QWEN3_NEXT
from anyshard.checkpoint.huggingface.families.smollm3 import SMOLLM3

FAMILIES = {
    family.model_type: family
    for family in (
        *(LLAMA, MISTRAL, QWEN2, QWEN3, GPT2, GPT_NEOX, FALCON, BLOOM, BERT, MEGATRON_BERT),
        *(GEMMA2, GEMMA3_TEXT, PHI3, OLMO2, OLMO3, SMOLLM3, GRANITE),
        MIXTRAL,
        QWEN3_MOE,
        QWEN2_MOE,
        OLMOE,
        GRANITEMOE,
        DEEPSEEK_V3,
        KIMI_K2,
        GLM4_MOE,
        GLM4_MOE_LITE,
        GPT_OSS,
        *(QWEN3_NEXT, QWEN3_5_TEXT, QWEN3_5_MOE_TEXT),
    )
}
