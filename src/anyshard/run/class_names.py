"""A classifier's class names, which travel with it in config.json as transformers keeps them."""

import json
from collections.abc import Sequence

from anyshard.checkpoint.huggingface.files import CONFIG
from anyshard.config.train import TrainConfig
from anyshard.run.origin import Origin


def with_stored_classes(config: TrainConfig, origin: Origin) -> TrainConfig:
    """Keep a stored classifier's classes in their order, which the data may not show, unless flags name others."""
    stored = origin.checkpoint
    count = stored.architecture.num_labels if stored and stored.architecture else 0
    if stored is None or count < 2 or config.data.label_names or config.data.num_labels or config.data.choices_key:
        return config
    by_number = json.loads(stored.assets.get(CONFIG, b"{}")).get("id2label") or {}
    names = [str(by_number.get(str(number), number)) for number in range(count)]
    if all(name in (str(number), f"LABEL_{number}") for number, name in enumerate(names)):
        return config.replace(num_labels=count)
    return config.replace(label_names=names)


def with_class_names(assets: dict[str, bytes], names: Sequence[str]) -> dict[str, bytes]:
    if not names:
        return assets
    config = json.loads(assets.get(CONFIG, b"{}")) | {"id2label": dict(enumerate(names))}
    return {**assets, CONFIG: json.dumps(config, indent=2).encode()}
