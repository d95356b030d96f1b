"""Tasks for lm-evaluation-harness over local files, of all three kinds of request."""

import json
import random
from pathlib import Path

import yaml

from tests.support import tokenizers
from tests.support.models import save_tiny_model

WORDS = ["the", "an", "inn", "other", "tin", "ant", "é", "her"]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "cloze": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{question}}",
        "doc_to_target": " {{choices[0]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "num_fewshot": 0,
        "doc_to_text": "",
        "doc_to_target": "{{page}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_target": "{{choices[0]}}",
        "gen_prefix": "So ",
        "generation_kwargs": {"until": ["e", "\n\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "chrf"}, {"metric": "exact_match"}],
    },
}


def write_tasks(folder, documents=8):
    folder, draw = Path(folder), random.Random(0)
    folder.mkdir(exist_ok=True)

    def text(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))

    rows = [
        {"question": text(5), "choices": [text(3) for _ in range(3)], "label": draw.randrange(3), "page": text(90)}
        for _ in range(documents)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "fewshot_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **source, **task}))
    return folder


def save_reader(folder, adds_start=False):
    """Write a tiny Llama with a tokenizer, and return transformers' model."""
    tokenizers.write_tokenizer(folder, adds_start=adds_start)
    return save_tiny_model("llama", folder, vocab_size=tokenizers.VOCAB_SIZE + 1, eos_token_id=0)
