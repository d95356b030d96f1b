"""The model that a run trains, from its flags, its checkpoint and its tokenizer."""

import dataclasses

from anyshard.checkpoint.megatron.run_state import BALANCES_MICRO_BATCHES
from anyshard.config.architecture import Architecture
from anyshard.config.model import ModelConfig
from anyshard.config.train import TrainConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError
from anyshard.layout.stages import split_with_given_ends
from anyshard.model.transformer import Transformer
from anyshard.objectives.encoder import as_new_encoder
from anyshard.run.hosted import adapted
from anyshard.run.origin import Origin

DEFAULT_SEQ_LENGTH = 1024


def base_architecture(config: TrainConfig, origin: Origin, tokenizer: Tokenizer | None) -> Architecture:
    """Return the model before an objective chooses its heads."""
    checkpoint = origin.checkpoint
    if checkpoint is None:
        if config.model.implementation.model_impl == "transformers":
            raise InputError("--model-impl transformers needs a class; give --hf-model a folder with a config.json.")
        vocab_size = tokenizer.vocab_size if tokenizer else config.tokenizer.vocab_size
        architecture = config.model.new_architecture(vocab_size or 1, config.data.seq_length)
        if not vocab_size:
            raise InputError("a new model needs a vocabulary; give --tokenizer-model, or --vocab-size.")
        return _with_balancing(config, as_new_encoder(architecture, config))
    with_optimizer = origin.load_optimizer and origin.progress is not None
    checkpoint.check_understood(config.checkpoint.ignore_checkpoint_args, with_optimizer)
    stored_wins = config.checkpoint.use_checkpoint_args
    adapt = adapted if checkpoint.transformer.hosted else ModelConfig.adapt_architecture
    architecture = adapt(config.model, checkpoint.transformer, str(checkpoint.path), stored_wins)
    # Only added tokens grow the embedding. Any other excess means the wrong tokenizer, which the data will show.
    beyond = range(architecture.vocab_size, tokenizer.vocab_size if tokenizer else 0)
    if tokenizer and beyond and set(tokenizer.vocabulary.added().values()).issuperset(beyond):
        architecture = dataclasses.replace(architecture, vocab_size=tokenizer.vocab_size)
    if checkpoint.settings.get(BALANCES_MICRO_BATCHES) and (size := config.parallel.micro_batch_size):
        architecture = dataclasses.replace(
            architecture, balancing=dataclasses.replace(architecture.balancing, samples=size)
        )
    return _with_balancing(config, architecture)


def _with_balancing(config: TrainConfig, architecture: Architecture) -> Architecture:
    return config.model.experts.with_balancing(architecture, config.parallel.micro_batch_size)


def with_trained_tokens(
    architecture: Architecture, origin: Origin, tokenizer: Tokenizer, warnings: list[str]
) -> Architecture:
    """Under LoRA, the rows of new tokens must train: a frozen model could never learn to end a turn with one."""
    lora, stored = architecture.lora, origin.checkpoint and origin.checkpoint.architecture
    if not (lora and stored):
        return architecture
    new = {*tokenizer.new_ids, *range(stored.vocab_size, architecture.vocab_size)}
    tokens = tuple(sorted(number for number in new if number < architecture.vocab_size))
    if not stored.lora:
        return dataclasses.replace(architecture, lora=dataclasses.replace(lora, tokens=tokens))
    if frozen := [str(tokenizer.vocabulary.token_of(number)) for number in tokens if number not in lora.tokens]:
        warnings.append(
            f"the stored adapters leave the rows of {', '.join(frozen[:5])} frozen, so those tokens cannot be learned. "
            "Merge the adapters with `anyshard checkpoint convert --merge-lora`, and start new ones from the result."
        )
    return architecture


def check_no_prefix(model: Transformer, has_prefixes: bool) -> None:
    if has_prefixes and model.reads_in_order:
        layers = "gated-delta layers" if model.architecture.delta else "layers"
        raise InputError(
            f"prefix-lm lets a prefix see its later tokens, which this model's {layers} cannot do; "
            "use --objective sft or causal, without --prefixlm."
        )


def flags_without_effect(config: TrainConfig, origin: Origin, architecture: Architecture) -> list[str]:
    parallel, scaling, warnings = (
        config.parallel,
        architecture.rope_scaling,
        config.model.delta.without_effect(architecture)
        + config.model.experts.without_effect(architecture)
        + config.model.attention.without_effect(architecture),
    )
    ends = (parallel.decoder_first_pipeline_num_layers, parallel.decoder_last_pipeline_num_layers)
    if ends != (None, None) and (parallel.layer_split or not split_with_given_ends(parallel, architecture.num_layers)):
        why = "the split is already set" if parallel.layer_split else f"--pp {parallel.pp} cannot split the layers so"
        warnings.append(f"--decoder-first-pipeline-num-layers and its twin for the last rank have no effect: {why}.")
    stored = origin.checkpoint and origin.checkpoint.architecture
    if stored and scaling and scaling.kind == "dynamic" and architecture.max_positions > stored.max_positions:
        warnings.append(
            f"the model's dynamic rope scaling acts beyond --max-position-embeddings, so raising that from "
            f"{stored.max_positions} turns it off here and in the export. --rope-type yarn stretches positions instead."
        )
    return warnings


def seq_length_of(config: TrainConfig, origin: Origin, architecture: Architecture | None) -> int:
    stored = origin.checkpoint.progress.seq_length if origin.checkpoint and origin.checkpoint.progress else None
    limit = architecture.max_positions if architecture else DEFAULT_SEQ_LENGTH
    length = config.data.seq_length or stored or min(limit, DEFAULT_SEQ_LENGTH)
    if architecture and length > limit and architecture.positions != "alibi":
        fix = "lower it" if architecture.positions == "learned" else "lower it, or raise --max-position-embeddings"
        raise InputError(f"--seq-length {length} is more than the model's {limit} positions; {fix}.")
    return length
