"""PEFT's folders of LoRA adapters."""

from anyshard.checkpoint.huggingface.peft.config import ADAPTER_CONFIG
from anyshard.checkpoint.huggingface.peft.read import adapter_folder, open_peft
from anyshard.checkpoint.huggingface.peft.write import check_peft_exportable, write_peft

__all__ = ["ADAPTER_CONFIG", "adapter_folder", "check_peft_exportable", "open_peft", "write_peft"]
