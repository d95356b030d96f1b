"""The `Architecture` of a class of `transformers`."""

from anyshard.config.architecture import Architecture
from anyshard.config.hosted import Hosted
from anyshard.errors import InputError
from anyshard.model.hosted.anatomy import EMBEDDING, HEAD, anatomy_of, kind_of
from anyshard.model.hosted.classes import config_of
from anyshard.model.hosted.probes.trace import trace_of

_UNLIMITED = 2**31
"""The positions of a model whose config.json sets no limit, such as Mamba."""


def architecture_of(hosted: Hosted) -> Architecture:
    """Return the language model, or refuse it with the reason."""
    anatomy, config = anatomy_of(hosted), config_of(hosted).get_text_config()
    vocab_size, width = anatomy.weights[EMBEDDING if anatomy.tied else HEAD].shape
    logits = trace_of(hosted).logits
    if logits.rows != vocab_size:
        raise InputError(
            f"{kind_of(hosted)} takes logits from only {logits.rows} of the {vocab_size} rows of its output matrix, "
            "which the chunked loss cannot follow; train it as a Task."
        )
    positions = getattr(config, "max_position_embeddings", None)
    return Architecture(
        num_layers=len(anatomy.blocks),
        hidden_size=width,
        ffn_hidden_size=1,
        num_heads=1,
        num_kv_heads=1,
        head_dim=1,
        vocab_size=vocab_size,
        max_positions=positions if isinstance(positions, int) and 0 < positions < _UNLIMITED else _UNLIMITED,
        family=hosted.config.get("model_type"),
        positions="none",
        tied=anatomy.tied,
        logit_scale=logits.scale,
        logit_cap=logits.cap,
        hosted=hosted,
    )
