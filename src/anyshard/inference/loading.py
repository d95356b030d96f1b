"""Finding the model and the tokenizer that a generator's flags name."""

from anyshard.checkpoint.assets import tokenizer_and_assets
from anyshard.checkpoint.ema import averaged_weights
from anyshard.checkpoint.formats import open_checkpoint, open_hf_model
from anyshard.checkpoint.stored import Checkpoint
from anyshard.config.architecture import Architecture
from anyshard.config.generate import GeneratorConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError
from anyshard.inference.requests import check_generates
from anyshard.store.paths import path_of


def open_model(config: GeneratorConfig) -> tuple[Checkpoint, Architecture, Tokenizer | None]:
    """Open and check the model, reading none of its weights yet."""
    flags = config.source
    if flags.load and not path_of(flags.load).exists():
        raise InputError(f"--load {flags.load} does not exist; check the path. For a model's name, use --hf-model.")
    if flags.load:
        checkpoint = open_checkpoint(
            flags.load, flags.ckpt_step, implementation=flags.implementation, base=flags.hf_model
        )
    else:
        checkpoint = open_hf_model(flags.hf_model or "", implementation=flags.implementation)
    checkpoint = averaged_weights(checkpoint) if flags.use_ema else checkpoint
    checkpoint.check_understood(flags.ignore_checkpoint_args)
    rows = checkpoint.transformer.vocab_size
    if not checkpoint.pieces:
        raise InputError(f"{checkpoint.path} holds no weights; name a model that has some.")
    if size := flags.true_vocab_size:
        if size > rows:
            raise InputError(f"--true-vocab-size {size} is more than the {rows} rows in {checkpoint.path}; lower it.")
        checkpoint = checkpoint.with_vocab_size(size)
    check_generates(checkpoint.transformer)
    return checkpoint, checkpoint.transformer, tokenizer_and_assets(config.tokenizer, flags.hf_model, checkpoint)[0]
