"""Which heads a stored model has, and the transformers class that goes with them."""

from collections.abc import Mapping

from anyshard.checkpoint.huggingface.family import Family, Json, unsupported
from anyshard.config.architecture import Architecture
from anyshard.layout.boxes import Shape

_ENCODER_HEADS = {
    "ForPreTraining": ("head_transform", "pooler", "sentence_head"),
    "ForMaskedLM": ("head_transform",),
    "ForNextSentencePrediction": ("pooler", "sentence_head"),
    "ForSequenceClassification": ("pooler", "classifier"),
    "ForMultipleChoice": ("pooler", "classifier"),
    "Model": ("pooler",),
}


def read_heads(family: Family, config: Json, fields: Json, shapes: Mapping[str, Shape] | None) -> Json:
    """Return the heads' Architecture fields: from the stored tensors, or without them from the config's class."""
    kind = str((config.get("architectures") or [""])[0]).removeprefix(family.class_name)
    kind = kind.removeprefix(family.class_infix)
    if kind.endswith(("ForTokenClassification", "ForQuestionAnswering")):
        raise unsupported("architectures", config["architectures"])
    if shapes is not None:
        modules = {**{family.base + name: source for name, source in family.trunk.items()}, **family.heads}
        rows = {source: shape[0] for name, source in modules.items() if (shape := shapes.get(name + ".weight"))}
    else:
        labels = 1 if kind == "ForMultipleChoice" else len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if fields.get("causal", True):
            rows = {"score": labels} if kind == "ForSequenceClassification" else {"head": 1}
        else:
            rows = dict.fromkeys(_ENCODER_HEADS.get(kind, _ENCODER_HEADS["ForPreTraining"]), labels)
    if not fields.get("causal", True):
        return {
            "lm_head": "head_transform" in rows,
            "head_transform": fields["activation"] if "head_transform" in rows else None,
            "pooler": not rows.keys().isdisjoint(("pooler", "sentence_head", "classifier")),
            "sentence_head": "sentence_head" in rows,
            "num_labels": rows.get("classifier", 0),
        }
    if rows.get("score", 1) != 1:
        raise unsupported("a decoder's num_labels", rows["score"])
    return {
        "lm_head": "head" in rows or (fields["tied"] and "score" not in rows),
        "score_head": "linear" if "score" in rows else None,
    }


def write_heads(family: Family, architecture: Architecture, original: Json) -> Json:
    """Return the keys that name the class and its labels. `original` is the config that the model came with."""
    a = architecture
    if labels := a.num_labels or int(a.score_head is not None):
        # One output serves both regression and multiple choice; only the source's class tells them apart.
        regression = original.get("architectures") == [family.class_name + "ForSequenceClassification"]
        regression &= len(original.get("id2label") or ()) == 1
        kind = "ForMultipleChoice" if a.num_labels == 1 and not regression else "ForSequenceClassification"
        names = original.get("id2label") or {}
        names = names if len(names) == labels else {str(index): f"LABEL_{index}" for index in range(labels)}
        ids = {name: int(index) for index, name in names.items()}
        return {"architectures": [family.class_name + family.class_infix + kind], "id2label": names, "label2id": ids}
    if a.causal:
        kind = family.causal_class if a.lm_head else family.class_infix + "Model"
    elif a.sentence_head:
        kind = "ForPreTraining" if a.lm_head else "ForNextSentencePrediction"
    else:
        kind = "ForMaskedLM" if a.lm_head else "Model"
    return {"architectures": [family.class_name + kind]}
