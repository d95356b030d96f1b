"""`anyshard data show` and `anyshard data stats`"""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from anyshard.cli.usage import Usage, names_of, print_help, wants_help
from anyshard.config.data import DataConfig, TokenizerConfig
from anyshard.config.fields import Section, flag
from anyshard.config.flags import from_argv, normalize, split_flags
from anyshard.config.run import DEFAULT_GLOBAL_BATCH_SIZE
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.signals import interruptible
from anyshard.terminal import for_stdout, printable, say, scored_marks, warn

if TYPE_CHECKING:
    from anyshard.data.dataset import TrainingData
    from anyshard.data.sample import Row, Sample
    from anyshard.data.text.tokenizer import Tokenizer

_ARRAYS = ("tokens", "labels", "loss_weights", "segment_ids", "position_ids", "prefix")
_BAR = 40


@dataclass(frozen=True)
class ShowConfig(Section):
    """Output"""

    samples: int = flag(3, "How many samples to show.", low=0)
    set: Literal["train", "valid", "test"] = flag("train", "The set to show.")
    json: bool = flag(False, "Print one JSON object per line.")


USAGE = Usage(
    "data show|stats TRAIN_FLAGS\n\nThe samples that `anyshard train FLAGS` feeds, or their statistics.",
    (ShowConfig,),
    borrowed=names_of(TokenizerConfig, DataConfig) | {"hf_model", "load", "seed"},
)


def run(argv: Sequence[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    action, flags = split_flags(argv)
    if action not in (["show"], ["stats"]):
        raise InputError("write `anyshard data show FLAGS` or `anyshard data stats FLAGS`.")
    own: list[str] = []
    others: list[str] = []
    for name, words in flags:
        typed = [f"{name}={words[0]}"] if len(words) == 1 else [name, *words]
        (own if normalize(name) in ShowConfig.__dataclass_fields__ else others).extend(typed)
    show, config = from_argv(ShowConfig, own), TrainConfig.from_argv(others)
    from anyshard.run.plan import plan_data

    with interruptible():
        tokenizer, data = plan_data(config)
    for warning in (*config.warnings, *data.notes):
        warn(warning)
    if action == ["show"]:
        for line in data.account():
            say(line)
        _show(data, tokenizer, show)
    else:
        _stats(data, config, show.json)
    return 0


def _show(data: "TrainingData", tokenizer: "Tokenizer | None", show: ShowConfig) -> None:
    groups: dict[str, Any] = (
        ({"": data.train} if data.train else {}) if show.set == "train" else getattr(data, show.set)
    )
    if not groups:
        raise InputError(f"the {show.set} set is empty; give it a share in --split, or --{show.set}-data-path.")
    for group, samples in groups.items():
        for number in range(show.samples if show.set == "train" else min(show.samples, len(samples))):
            sample = samples[number]
            if show.json:
                print(json.dumps(_as_json(sample) | ({"group": group} if group else {})))
                continue
            for place, row in enumerate(sample.rows):
                facts = [f"{group} sample {number}".strip()]
                if len(sample.rows) > 1:
                    facts.append(f"row {place}")
                facts += [f"{(row.segment_ids > 0).sum()} tokens", f"{(row.loss_weights > 0).sum()} scored"]
                print(f"=== {', '.join([*facts, *(f'{name} {value}' for name, value in sample.fields.items())])}")
                text = _as_text(row, tokenizer, data.objective)
                print(for_stdout(text), end="\n\n")


def _as_json(sample: "Sample") -> dict[str, Any]:
    """The first row's lists stand at the top; a sample of several rows has them all under "rows" too."""
    rows = [
        {name: getattr(row, name).tolist() for name in _ARRAYS} | {name: v.tolist() for name, v in row.extras.items()}
        for row in sample.rows
    ]
    return {**rows[0], **sample.fields, **({"rows": rows} if len(rows) > 1 else {})}


def _as_text(row: "Row", tokenizer: "Tokenizer | None", objective: str) -> str:
    """Scored tokens are green on a terminal, and in ⟦brackets⟧ elsewhere."""
    tokens, segments, scored = row.tokens.tolist(), row.segment_ids.tolist(), (row.loss_weights > 0).tolist()
    if objective == "classification":
        scored = [False] * len(tokens)
    elif objective != "masked-lm":
        last = sum(segment > 0 for segment in segments) - 1
        scored = [False, *scored]
        if scored[last + 1]:
            tokens, segments = [*tokens[: last + 1], int(row.labels[last])], [*segments[: last + 1], segments[last]]
    opening, closing = scored_marks()
    parts = []
    for segment, members in itertools.groupby(zip(segments, scored, tokens), lambda entry: entry[0]):
        text = ""
        for marked, entries in itertools.groupby(members if segment else (), lambda entry: entry[1]):
            ids = [token for _, _, token in entries]
            piece = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
            piece = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in piece)
            text += opening + piece + closing if marked else piece
        if segment > 0:
            parts.append(text)
    return "\n--- next segment\n".join(parts)


def _run_samples(data: "TrainingData", config: TrainConfig) -> int | None:
    """Return the length of the run, where the flags alone settle it."""
    from anyshard.run.length import BatchSizes

    run = config.run
    if run.train_iters is None:
        return run.train_samples if run.epochs is None else round(run.epochs * data.samples_per_epoch)
    if run.final_batch_size is None and (config.checkpoint.load or config.parallel.micro_batch_size):
        return None
    sizes = BatchSizes.of(run, run.final_batch_size or DEFAULT_GLOBAL_BATCH_SIZE, config.data.seq_length)
    return sizes.samples_after(0, run.train_iters)


def _stats(data: "TrainingData", config: TrainConfig, as_json: bool) -> None:
    from anyshard.data.stats import statistics

    sources = statistics(data, _run_samples(data, config))
    if as_json:
        ledgers = {name: ledger.to_json() for name, ledger in data.ledgers.items()}
        print(json.dumps({"objective": data.objective, "sources": sources, "ledgers": ledgers}))
        return
    print(f"objective: {data.objective}" + (" (from the shape of the data)" if data.objective_is_guessed else ""))
    for line in data.account(whole=True)[1:]:
        print(printable(line))
    for source in sources:
        about = "about " if source["estimated"] else ""
        print(f"\n{source['set']} {source['group']}".rstrip() + f": {printable(source['source'])}")
        print(
            f"  {source['documents']:,} documents, {source['tokens']:,} tokens, {source['samples']:,} samples an epoch"
        )
        print(f"  packing efficiency {about}{source['packing_efficiency']:.1%}")
        print(f"  scored share {about}{source['scored_share']:.1%}")
        if source["epochs"] is not None:
            print(f"  seen for {source['epochs']:.2f} epochs")
        print(f"  lengths: median {source['median_length']:,}, longest {source['longest']:,}")
        most = max(entry["count"] for entry in source["histogram"])
        for entry in source["histogram"]:
            print(f"    up to {entry['up_to']:>9,} {entry['count']:>12,} {'#' * -(-_BAR * entry['count'] // most)}")
