"""BERT's objectives: masked words with the sentence-pair head, classification and multiple choice."""

import dataclasses
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anyshard.config.architecture import Architecture
from anyshard.config.train import TrainConfig
from anyshard.data.microbatch import MicroBatch
from anyshard.errors import InputError
from anyshard.model.heads import Output

ENCODER_OBJECTIVES = ("masked-lm", "classification")


class MaskedWords:
    """Cross-entropy on the masked positions, plus that of the sentence-pair head if the model has one."""

    def __init__(self, sentence_head: bool) -> None:
        self.losses = ("lm_loss", "sop_loss") if sentence_head else ("lm_loss",)
        self.metrics = (*self.losses, "accuracy")

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return {"lm_loss": batch.weight_sum, "accuracy": batch.weight_sum, "sop_loss": len(batch.rows_per_sample)}

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        shares = {
            "lm_loss": output.cross_entropy(batch.weights * per["lm_loss"], loss_scale),
            "accuracy": ((output.most_likely() == batch.labels) * batch.weights).sum() * per["accuracy"],
        }
        if "sop_loss" in self.losses:
            logits = output.pooled_logits(batch.first_tokens, "sentence_head")
            shares["sop_loss"] = (
                F.cross_entropy(logits, batch.fields["sentence_label"], reduction="sum") * per["sop_loss"]
            )
        return shares


class Classification:
    """A class for each sample. With one output per row, a sample's rows are the choices, and may vary in number."""

    metrics, losses = ("loss", "accuracy"), ("loss",)

    def counts(self, batch: MicroBatch) -> Mapping[str, float]:
        return dict.fromkeys(self.metrics, len(batch.rows_per_sample))

    def shares(
        self, output: Output, batch: MicroBatch, per: Mapping[str, Tensor], loss_scale: float
    ) -> Mapping[str, Tensor]:
        logits, labels = output.pooled_logits(batch.first_tokens, "classifier"), batch.fields["label"]
        if logits.shape[1] == 1:
            choices = list(logits[:, 0].split(batch.rows_per_sample))
            logits = pad_sequence(choices, batch_first=True, padding_value=-torch.inf)
        return {
            "loss": F.cross_entropy(logits, labels, reduction="sum") * per["loss"],
            "by_sample": F.cross_entropy(logits.detach(), labels, reduction="none"),
            "accuracy": (logits.argmax(dim=1) == labels).sum() * per["accuracy"],
        }


def as_new_encoder(architecture: Architecture, config: TrainConfig) -> Architecture:
    """Return Megatron's BERT in place of a new decoder, if the flags ask for BERT's objectives or tokenizer."""
    has_bert_tokenizer = (config.tokenizer.tokenizer_type or "").startswith("BertWordPiece")
    if config.data.objective not in ENCODER_OBJECTIVES and (config.data.objective or not has_bert_tokenizer):
        return architecture
    if architecture.sliding_window or architecture.positions == "alibi":
        raise InputError("--window-size and ALiBi are for decoders; drop them to train an encoder.")
    return dataclasses.replace(
        architecture,
        causal=False,
        token_types=0 if config.data.bert_no_binary_head else 2,
        # Megatron's head ignores the fusion flag that gives its blocks the tanh form.
        head_transform="gelu_tanh" if config.model.openai_gelu else "gelu",
    )


def with_encoder_heads(objective: str, architecture: Architecture, num_labels: int, pairs: bool) -> Architecture:
    """pairs: whether masked-lm samples are sentence pairs with a label."""
    a = architecture
    if a.causal:
        raise InputError(f"--objective {objective} needs an encoder such as BERT, but this model is a decoder.")
    if objective == "classification":
        without_words = dataclasses.replace(a, lm_head=False, head_transform=None, sentence_head=False)
        return dataclasses.replace(without_words, pooler=True, num_labels=num_labels, token_types=a.token_types or 2)
    return dataclasses.replace(
        a,
        lm_head=True,
        head_transform=a.head_transform or a.activation,
        pooler=pairs,
        sentence_head=pairs,
        num_labels=0,
        token_types=a.token_types or 2 * pairs,
    )
