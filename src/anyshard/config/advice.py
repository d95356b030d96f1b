"""What to tell a user whose flag does not exist."""

import difflib
from collections.abc import Collection

from anyshard.config.fields import dashed

_BATCH = "--global-batch-size is the whole step's, over all devices and accumulation"
FROM_TRANSFORMERS = {
    "model_name_or_path model base_model": "use --hf-model",
    "dataset_name dataset train_file": "use --data-path",
    "validation_file eval_dataset": "use --valid-data-path",
    "dataset_text_field": "use --text-key",
    "output_dir": "use --save for checkpoints, and --export-hf for the finished model",
    "resume_from_checkpoint": "the same command resumes from --save; --load names another checkpoint",
    "max_steps": "use --train-iters",
    "num_train_epochs num_epochs": "use --epochs",
    "learning_rate": "use --lr",
    "lr_scheduler_type lr_scheduler": "use --lr-decay-style",
    "warmup_steps": "use --lr-warmup-iters",
    "warmup_ratio": "use --lr-warmup-fraction",
    "max_grad_norm": "use --clip-grad",
    "adam_epsilon": "use --adam-eps",
    "optim": "use --optimizer",
    "gradient_accumulation_steps": f"accumulation is automatic: {_BATCH}",
    "per_device_train_batch_size per_device_eval_batch_size": f"use --micro-batch-size; {_BATCH}",
    "gradient_checkpointing": "use --recompute-granularity full",
    "max_length max_seq_length block_size cutoff_len sequence_len": "use --seq-length",
    "packing": "examples are packed unless --no-packing is given",
    "assistant_only_loss completion_only_loss": "only answers are scored, unless --objective causal is given",
    "logging_steps": "use --log-interval",
    "save_steps": "use --save-interval",
    "save_total_limit": "use --keep-last",
    "load_best_model_at_end": "use --keep-best",
    "eval_steps eval_strategy": "use --eval-interval",
    "report_to": "use --tensorboard-dir, --wandb-project or --metrics-file",
    "torch_compile": "use --compile",
    "torch_dtype dtype": "use --bf16 or --fp16",
    "lora_r use_peft": "use --lora-rank",
    "lora_target_modules": "use --lora-targets",
    "load_in_4bit load_in_8bit": "use --lora-base-bits",
    "beta": "use --dpo-beta, or for rl --kl-coef",
    "num_generations": "use --samples-per-prompt",
    "max_completion_length": "use --max-new-tokens",
}
"""By the names that transformers, TRL and their relatives have: what to write here."""


def advice_for(name: str, known: Collection[str]) -> str:
    """A flag that only resembles the given one would change the run, so only a slip of the finger gets a guess."""
    for names, advice in FROM_TRANSFORMERS.items():
        named = (word.strip(",;:") for word in advice.split() if word.startswith("--"))
        if name in names.split() and any(word[2:].replace("-", "_") in known for word in named):
            return f"{advice}."
    close = (other for other in difflib.get_close_matches(name, known, n=5, cutoff=0.75) if _is_slip(name, other))
    meant = next(close, None)
    return f"did you mean {dashed(meant)}?" if meant else "--help lists the flags."


def _is_slip(typed: str, known: str) -> bool:
    words, known_words = typed.split("_"), known.split("_")
    if len(words) != len(known_words):
        return "".join(words) == "".join(known_words)
    return all(
        b.startswith(a) or difflib.SequenceMatcher(None, a, b).ratio() >= 0.75 for a, b in zip(words, known_words)
    )
