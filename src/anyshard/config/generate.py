"""The flags of a generator, and of `anyshard generate`."""

from dataclasses import dataclass, field

from anyshard.config.data import TokenizerConfig
from anyshard.config.fields import Section, flag
from anyshard.config.hosted import Implementation
from anyshard.config.parallel import ParallelConfig
from anyshard.config.run import CheckpointStep, ignored_arguments_flag, step_flag, use_ema_flag
from anyshard.errors import InputError


@dataclass(frozen=True)
class SourceConfig(Section):
    """Model"""

    load: str | None = flag(None, "A checkpoint of any format and layout.", form="path")
    hf_model: str | None = flag(
        None, "A Hugging Face model, by name or folder. With --load, only its tokenizer.", form="path"
    )
    ckpt_step: CheckpointStep | None = step_flag("The iteration of --load to take, if not the newest.")
    ignore_checkpoint_args: tuple[str, ...] = ignored_arguments_flag()
    true_vocab_size: int | None = flag(None, "Drop a Megatron checkpoint's padding: the rows from this one on.", low=1)
    use_ema: bool = use_ema_flag()
    implementation: Implementation = field(default_factory=Implementation, kw_only=True)

    def check(self) -> None:
        if not (self.load or self.hf_model):
            raise InputError("there is no model to generate with; give --load or --hf-model.")
        if self.ckpt_step is not None and not self.load:
            raise InputError("--ckpt-step picks an iteration of --load; give that too, or drop it.")


@dataclass(frozen=True)
class CapacityConfig(Section):
    """Precision and memory"""

    bf16: bool = flag(False, "Compute in bfloat16.")
    fp16: bool = flag(False, "Compute in float16.")
    max_batch_size: int = flag(128, "Most prompts in one pass; the rest wait their turn.", low=1)
    cache_gib: float | None = flag(
        None, "The most memory for a rank's cache. Default: what is free on a GPU, or a quarter of a host's.", low=0
    )

    def check(self) -> None:
        self.at_most_one("bf16", "fp16")

    @property
    def dtype_name(self) -> str | None:
        return "bfloat16" if self.bf16 else "float16" if self.fp16 else None


@dataclass(frozen=True)
class LayoutConfig:
    """How a generator runs, whatever its model."""

    capacity: CapacityConfig = field(default_factory=CapacityConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)


@dataclass(frozen=True)
class GeneratorConfig:
    source: SourceConfig
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)


@dataclass(frozen=True)
class PromptConfig(Section):
    """Prompts and sampling"""

    prompt: str | None = flag(None, "The text to continue. Repeat the flag for several.")
    prompt_file: str | None = flag(None, "A UTF-8 file with one prompt on each line; - is standard input.", form="path")
    chat: bool = flag(False, "Make each prompt a user's message, in the tokenizer's chat template.")
    system_prompt: str | None = flag(None, "A system message to put first. Implies --chat.")
    max_new_tokens: int = flag(128, "Most tokens to add to a prompt.", low=1)
    temperature: float | None = flag(
        None, "0 is greedy. Default: sample as the model's generation config says, else greedy.", low=0
    )
    top_k: int | None = flag(None, "Draw from only this many tokens; 0 means all.", low=0)
    top_p: float | None = flag(None, "Draw from only the likeliest tokens that make up this share.", low=1e-9, high=1)
    stop_tokens: tuple[str, ...] = flag((), "Tokens that end a completion, beside the model's own.")
    ignore_eos: bool = flag(False, "Go on after the model's own end tokens.")
    seed: int = flag(1234, "The first prompt's seed; each further prompt takes the next number.")
    json: bool = flag(False, 'Print one {"text", "tokens"} line for each prompt.')
    log_probs: bool = flag(False, 'Add "log_probs" and "finished_by" to those lines. Implies --json.')
    stop_strings: tuple[str, ...] = flag((), "Texts that end a completion. They stay in it.")


@dataclass(frozen=True)
class GenerateConfig:
    prompts: PromptConfig
    generator: GeneratorConfig
