"""`anyshard preprocess`"""

import dataclasses
import json
import os
from collections.abc import Sequence

from anyshard.cli.usage import Usage, names_of, print_help, wants_help
from anyshard.config.data import ReadConfig, TokenizerConfig
from anyshard.config.flags import from_argv
from anyshard.config.preprocess import PreprocessConfig
from anyshard.signals import interruptible
from anyshard.terminal import say, warn

_SHARED = names_of(TokenizerConfig, ReadConfig)
USAGE = Usage(
    "preprocess --input FILE... --output-prefix PREFIX [FLAGS]",
    (PreprocessConfig,),
    borrowed=_SHARED - {"chat_template", "chat_template_kwargs"},
    idle=_SHARED,
)


def run(argv: Sequence[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    config = from_argv(PreprocessConfig, argv)
    USAGE.warn_of_idle_flags(argv)
    from anyshard.data.preprocess import preprocess

    # Otherwise each of --workers would fan out over every core.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    notes, account = list[str](), list[str]()
    with interruptible():
        outputs = preprocess(config, notes, account)
    for line in account:
        say(line)
    for written in outputs:
        if written.empty > 0:
            notes.append(f"{written.prefix}: skipped {written.empty:,} empty documents.")
        line = f"{written.prefix}: {written.documents:,} documents, {written.tokens:,} tokens"
        print(json.dumps(dataclasses.asdict(written)) if config.json else line)
    for note in notes:
        warn(note)
    return 0
