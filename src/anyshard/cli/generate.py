"""anyshard generate"""

import sys
from collections.abc import Sequence

from anyshard.cli.usage import ONLY_FOR_TRAINING, Usage, names_of, print_help, wants_help
from anyshard.config.data import TokenizerConfig
from anyshard.config.flags import from_argv, split_flags
from anyshard.config.generate import CapacityConfig, GenerateConfig, PromptConfig, SourceConfig
from anyshard.config.parallel import ParallelConfig
from anyshard.errors import InputError
from anyshard.launch.local import on_all_ranks
from anyshard.store.paths import path_of

USAGE = Usage(
    "generate (--load DIR | --hf-model NAME) --prompt TEXT [--json] FLAGS",
    (PromptConfig, SourceConfig, CapacityConfig),
    borrowed=names_of(TokenizerConfig, ParallelConfig) - ONLY_FOR_TRAINING - {"micro_batch_size"},
)


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    config = from_argv(GenerateConfig, argv)
    repeated = [words for name, words in split_flags(argv)[1] if name == "--prompt"]
    if any(len(words) != 1 for words in repeated):
        raise InputError("each --prompt takes one value; quote it if it has spaces.")
    prompts = [words[0] for words in repeated] or ([] if config.prompts.prompt is None else [config.prompts.prompt])
    prompts += _read_prompts(config.prompts.prompt_file) if config.prompts.prompt_file else []
    if not prompts:
        raise InputError("there is nothing to continue; give --prompt, or a --prompt-file with text in it.")
    USAGE.warn_of_idle_flags(argv)
    on_all_ranks(_generate_on_rank, config.generator.layout.parallel, config, prompts)
    return 0


def _read_prompts(path: str) -> list[str]:
    try:
        text = sys.stdin.read() if path == "-" else path_of(path).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"--prompt-file {path} cannot be read ({error.strerror}); check the path.") from None
    except UnicodeError:
        raise InputError(f"--prompt-file {path} is not UTF-8 text; convert it.") from None
    return [line for line in text.split("\n") if line.strip()]


def _generate_on_rank(config: GenerateConfig, prompts: Sequence[str]) -> None:
    from anyshard.inference.prompting import answer_prompts

    answer_prompts(config, prompts)
