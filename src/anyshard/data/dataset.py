"""From the data flags to the samples of a run. Every rank calls `open_data` alone and gets the same samples."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from anyshard.config.data import PAIRWISE, SETS, DataConfig, TokenizerConfig
from anyshard.data.files.ledger import Ledger
from anyshard.data.mixture.megatron_order import FORKS, GreedyMixture, blend_sizes
from anyshard.data.mixture.order import Blend, BlendHead, Epochs, EvenMixture, Mixture
from anyshard.data.mixture.paths import MOCK, Share, doubtful_weights, requested_sets
from anyshard.data.mixture.portions import Portion, Portioner
from anyshard.data.mixture.position import Standing, Start, record_position, resume
from anyshard.data.sample import Sample
from anyshard.data.samples.formats import objective_notes, resolve_objective
from anyshard.data.samples.labelled import class_names
from anyshard.data.samples.rows import Recipe
from anyshard.data.text.sources import Source, check_exists, mock_source, open_source, own_flags
from anyshard.data.text.tokenized import Resumed
from anyshard.data.text.tokenizer import Tokenizer, load_tokenizer
from anyshard.errors import InputError

MEGATRON_SPLIT = "969,30,1"
_TITLES = {"train": "training", "valid": "validation", "test": "test"}
_NEVER = sys.maxsize
_SOURCES_SHOWN = 5


@dataclass(frozen=True)
class DataRequest:
    """What the run, rather than the data flags, decides."""

    seq_length: int
    seed: int
    vocab_size: int | None = None
    order: Literal["anyshard", "megatron"] = "anyshard"
    train_samples: int | None = None
    """With `valid_samples` and `test_samples`: the samples wanted, on which only Megatron's order depends."""
    valid_samples: int | None = 0
    test_samples: int | None = 0
    consumed_samples: int = 0
    position: dict[str, Any] | None = None
    """What `TrainingData.position` gave at the save."""
    encoder: bool = False
    dialect: str | None = None
    whole: bool = False
    """Give only `valid`: the part that the flags hold out, or else all the data."""
    resumed: Resumed = None


@dataclass
class TrainingData:
    objective: str
    label_names: list[str] = field(default_factory=list)
    train: Blend | None = None
    valid: dict[str, Sequence[Sample]] = field(default_factory=dict)
    test: dict[str, Sequence[Sample]] = field(default_factory=dict)
    portions: dict[tuple[str, str], list[Portion]] = field(default_factory=dict)
    """By set and group name. The training set's group is named ""."""
    notes: list[str] = field(default_factory=list)
    ledgers: dict[str, Ledger] = field(default_factory=dict)
    """Of each source of raw files."""
    objective_is_guessed: bool = False
    stop_ids: list[int] = field(default_factory=list)
    """The tokens that end the turns of its chats."""
    order: str = ""
    start: Start = field(default_factory=lambda: Start(0, [], [], []))

    @property
    def num_labels(self) -> int:
        """The outputs of a classification head: 1 for multiple choice, and 0 for the other objectives."""
        return len(self.label_names) or int(self.objective == "classification")

    @property
    def _training(self) -> list[Portion]:
        return self.portions.get(("train", ""), [])

    @property
    def samples_per_epoch(self) -> int:
        return sum(portion.samples_per_epoch for portion in self._training)

    @property
    def fingerprint(self) -> list[str]:
        return [portion.source.fingerprint for portion in self._training]

    @property
    def examples_per_sample(self) -> float | None:
        if not self._training or any(portion.source.kind == "documents" for portion in self._training):
            return None
        weights = _weights(self._training)
        return sum(w * p.examples / p.samples_per_epoch for w, p in zip(weights, self._training)) / sum(weights)

    def check_prompts_fit(self, config: DataConfig, seq_length: int) -> None:
        """Refuse to train if the default rule would keep the answers only by cutting into every single prompt."""
        if (
            config.truncate is None
            and self._training
            and not any(p.has_prompt_within(seq_length) for p in self._training)
        ):
            raise InputError(
                f"every prompt of {self._training[0].source.name} is longer than --seq-length {seq_length}. "
                "Raise --seq-length, or give --truncate keep-target to train on the prompts' ends."
            )

    def standings(self) -> list[Standing]:
        pairs = zip(self._training, _weights(self._training))
        return [Standing(p.source.name, p.content, weight, p.samples_per_epoch) for p, weight in pairs]

    def position(self, consumed_samples: int) -> dict[str, Any]:
        consumed = self.train.consumed(consumed_samples) if self.train else []
        return record_position(self.order, self.standings(), self.start, consumed)

    @property
    def summary(self) -> list[str]:
        lines: list[str] = []
        for (name, group), portions in self.portions.items():
            sources = ", ".join(p.source.name for p in portions[:3])
            if len(portions) > 3:
                sources += f" and {len(portions) - 3} more"
            tokens, examples = sum(len(p.tokens or ()) for p in portions), sum(p.examples for p in portions)
            held = [f"{count:,} {unit}" for count, unit in ((tokens, "tokens"), (examples, "examples")) if count]
            samples = sum(portion.samples_per_epoch for portion in portions)
            title = f"{_TITLES[name]} {group}".strip()
            line = f"{title}: {' and '.join(held)} in {samples:,} samples"
            lines.append(f"{line}, from {sources}" if group or not lines else line)
        if self.label_names:
            lines.append(f"classes: {', '.join(self.label_names)}"[:200])
        return lines + self.account()

    def account(self, whole: bool = False, other_keys: str = "unused") -> list[str]:
        """Describe what was read and what was guessed; unless `whole`, in a few lines however large the blend."""
        lines = [f"objective {self.objective}" + (", from the shape of the data" if self.objective_is_guessed else "")]
        shown = list(self.ledgers.items())[: None if whole else _SOURCES_SHOWN]
        lines += [f"{name}: {line}" for name, ledger in shown for line in ledger.lines(whole, other_keys)]
        if more := len(self.ledgers) - len(shown):
            lines.append(f"`anyshard data stats` describes {more:,} more sources")
        return lines


def check_paths(config: DataConfig) -> None:
    """Refuse a mistake in the paths at once, before a model is downloaded."""
    if config.mock_data or not config.has_paths:
        return
    sets = requested_sets(config, "1", whole=False)
    paths = dict.fromkeys(share.path for groups in sets.values() for shares in groups.values() for share in shares)
    for path in paths:
        check_exists(path)
    config.check_source_flags(paths)


def open_data(config: DataConfig, tokenizer: Tokenizer | None, request: DataRequest) -> TrainingData:
    megatron = request.order == "megatron"
    sets = requested_sets(config, MEGATRON_SPLIT if megatron else "1", request.whole)
    if config.mock_data and tokenizer is None:
        if request.vocab_size is None or request.vocab_size < 2:
            raise InputError("--mock-data needs a vocabulary; give --tokenizer-type NullTokenizer --vocab-size N.")
        tokenizer = load_tokenizer(TokenizerConfig("NullTokenizer", vocab_size=request.vocab_size - 1), {})
    paths = dict.fromkeys(share.path for groups in sets.values() for shares in groups.values() for share in shares)
    sources = {path: _open(path, config, tokenizer, request) for path in paths}
    every = list(sources.values())
    objective = resolve_objective(config, every, request.encoder)
    data = TrainingData(objective, class_names(every, config) if every[0].kind == "classes" else [])
    data.ledgers = {source.name: source.ledger for source in every if source.ledger}
    data.objective_is_guessed = config.objective is None
    data.stop_ids = list(dict.fromkeys(number for source in every for number in source.stop_ids))
    data.notes += [f"{name}: {note}" for name, ledger in data.ledgers.items() for note in ledger.notes()]
    data.notes += doubtful_weights(config)
    data.notes += objective_notes(config, every, objective)
    if megatron and objective in ("masked-lm", "classification", "kto", *PAIRWISE):
        data.notes.append(f"Megatron's order is not reproduced for {objective}; the samples follow anyshard's.")
        megatron = False
    recipe = Recipe(config, tokenizer, objective, request.seq_length, request.seed, request.vocab_size, request.encoder)
    builder = _Builder(config, request, sources, Portioner(recipe, data.label_names, request.dialect), data)
    for name, groups in sets.items():
        for group, shares in groups.items():
            (builder.add_megatron if megatron else builder.add_own)(name, "" if name == "train" else group, shares)
    return data


def _open(path: str, config: DataConfig, tokenizer: Tokenizer | None, request: DataRequest) -> Source:
    if config.mock_data and tokenizer:
        size = min(tokenizer.vocab_size, request.vocab_size or tokenizer.vocab_size)
        return mock_source(MOCK, size, min(tokenizer.eos_id, size - 1), request.seq_length, request.seed)
    return open_source(path, *own_flags(path, config, tokenizer), request.encoder, request.vocab_size, request.resumed)


def _weights(portions: Sequence[Portion]) -> list[float]:
    if len(portions) == 1:
        return [1]
    return [portion.samples_per_epoch if portion.weight is None else portion.weight for portion in portions]


@dataclass(frozen=True)
class _Builder:
    """Adds one group of one set at a time to `data`."""

    config: DataConfig
    request: DataRequest
    sources: dict[str, Source]
    portioner: Portioner
    data: TrainingData

    def add_own(self, name: str, group: str, shares: list[Share]) -> None:
        made = [self.portioner.own(self.sources[share.path], share, name == "train") for share in shares]
        if not (portions := self._keep(name, group, shares, made)):
            return
        if name == "train":
            self._train(f"anyshard's, with seed {self.request.seed}", 0, lambda _: EvenMixture(_weights(portions)))
        else:
            sizes = [len(portion.pool) for portion in portions]
            self._held_out(name, group, EvenMixture(sizes), sum(sizes))

    def add_megatron(self, name: str, group: str, shares: list[Share]) -> None:
        request, config, fork = self.request, self.config, self.request.dialect in FORKS
        wanted = [request.train_samples, request.valid_samples, request.test_samples][: SETS.index(name) + 1]
        size = wanted[-1]
        if size == 0 and name != "train":
            return
        weights = [share.weight for share in shares if share.weight is not None]
        each: list[Sequence[int | None]] = [wanted if len(shares) == 1 else [None] * len(wanted)] * len(shares)
        # Megatron builds spare samples even for a lone path with a weight, but only under --data-path.
        if len(weights) > 1 or (weights and shares[0].shares):
            surplus = config.mid_level_dataset_surplus
            sizes = [[None] * len(shares) if n is None else blend_sizes(weights, n, surplus, fork) for n in wanted]
            each = list(zip(*sizes))
        made = [self.portioner.megatron(self.sources[share.path], share, n) for share, n in zip(shares, each)]
        if not (portions := self._keep(name, group, shares, made)):
            return

        def mixture(known: Sequence[int] | None = None) -> Mixture:
            if len(portions) == 1:
                return EvenMixture([1])
            return GreedyMixture(weights or [len(portion.pool) for portion in portions], bool(weights), known)

        if name != "train":
            once = (
                sum(len(portion.pool) for portion in portions)
                if size is None or (len(portions) > 1 and not weights)
                else _NEVER
            )
            self._held_out(name, group, mixture(), min(size or _NEVER, once))
            return
        cyclic = config.dataloader_type == "cyclic"
        if cyclic:
            self.data.notes.append(
                "Megatron's cyclic loader depends on the layout; each pass is shuffled anyshard's way."
            )
        order = f"megatron's, with seed {request.seed}, for {'one epoch' if size is None else f'{size} samples'}"
        self._train(order, 0 if cyclic else 1, mixture)

    def _keep(self, name: str, group: str, shares: list[Share], portions: list[Portion]) -> list[Portion]:
        """An empty portion is an error, unless it is one of many unweighted files or the split is only a default."""
        title, config = _TITLES[name], self.config
        kept = [portion for portion in portions if len(portion.pool)]
        for portion in portions:
            where = (
                portion.source.name
                if self.request.whole and not config.holds_out
                else f"{portion.source.name}, {title} set"
            )
            self.data.notes += [f"{where}: {note}" for note in portion.notes]
            if len(portion.pool):
                continue
            if (kept and portion.weight is None) or (name != "train" and config.split is None and shares[0].shares):
                self.data.notes.append(f"{where}: it is empty.")
            elif portion.notes:
                raise InputError(
                    f"{where}: no example is left. {portion.notes[0]} Raise --seq-length, or see --truncate."
                )
            else:
                unit = "documents" if portion.source.kind == "documents" else "examples"
                raise InputError(
                    f"the {title} split of {portion.source.name} is empty: of {portion.source.count():,} {unit} and "
                    f"{len(portion.source.corpus.tokens):,} tokens it gets too few. Change --split."
                )
        if kept and (len(kept) == len(portions) or portions[0].weight is None):
            self.data.portions[name, group] = kept
            return kept
        return []

    def _train(self, order: str, first_shuffled: int, mixture: Callable[[Sequence[int] | None], Mixture]) -> None:
        data, request = self.data, self.request
        data.order = order
        data.start = resume(request.position, order, data.standings(), request.consumed_samples)
        data.notes += data.start.notes
        streams = [
            Epochs(p.pool, request.seed, first_shuffled, p.source.check_unchanged) for p in data.portions["train", ""]
        ]
        sources = [portion.source.name for portion in data.portions["train", ""]]
        data.train = Blend(streams, mixture(data.start.consumed), data.start.origin, data.start.counts, sources)

    def _held_out(self, name: str, group: str, mixture: Mixture, size: int) -> None:
        streams = [
            Epochs(p.pool, self.request.seed, _NEVER, p.source.check_unchanged) for p in self.data.portions[name, group]
        ]
        sources = [portion.source.name for portion in self.data.portions[name, group]]
        getattr(self.data, name)[group] = BlendHead(Blend(streams, mixture, 0, [0] * len(streams), sources), size)
