"""Settling a reinforcement-learning run: the plan of any run, with prompts for its data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from anyshard.alignment.algorithm import load_algorithm
from anyshard.alignment.checks import check_learner
from anyshard.alignment.critic import find_value_model
from anyshard.alignment.final_number import FINAL_NUMBER, expected_number
from anyshard.alignment.rewards.model import open_reward_model
from anyshard.config.alignment import DEFAULT_NEW_TOKENS, ROLES, RlConfig, ValueConfig
from anyshard.config.architecture import Architecture
from anyshard.config.data import SETS, DataConfig
from anyshard.config.fields import dashed, flatten
from anyshard.config.train import TrainConfig
from anyshard.data.dataset import DataRequest, TrainingData
from anyshard.data.files.cache import digest
from anyshard.data.files.ledger import Ledger
from anyshard.data.mixture.order import permuted
from anyshard.data.prompts import Prompt, read_prompts
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError
from anyshard.inference.requests import check_generates
from anyshard.model.choice import model_kind
from anyshard.run.execution import Hardware
from anyshard.run.origin import Origin
from anyshard.run.plan import RunPlan, plan_run
from anyshard.store.paths import lies_in
from anyshard.training.reference import find_reference


@dataclass(frozen=True)
class PromptStream:
    """One set's prompts by their global number, pass after pass."""

    name: str
    prompts: Sequence[Prompt]
    seq_length: int
    most_new_tokens: int
    seed: int | None
    """Of each pass's order; None keeps that of the files."""

    def __len__(self) -> int:
        return len(self.prompts)

    def prompt(self, number: int) -> Prompt:
        epoch, index = divmod(number, len(self))
        return self.prompts[index if self.seed is None else permuted(index, len(self), self.seed, epoch)]

    def new_tokens(self, prompt: Prompt) -> int:
        return min(self.most_new_tokens, self.seq_length - len(prompt.ids))


@dataclass
class PromptData(TrainingData):
    streams: dict[str, PromptStream] = field(default_factory=dict)

    @property
    def samples_per_epoch(self) -> int:
        return len(self.streams.get("train", ()))

    @property
    def fingerprint(self) -> list[str]:
        train = self.streams.get("train")
        return [digest([prompt.text for prompt in train.prompts])] if train else []

    def position(self, consumed_samples: int) -> dict[str, Any]:
        """There is one stream, so the count of consumed samples says it all."""
        return {}

    @property
    def summary(self) -> list[str]:
        return [
            f"{name}: {len(stream):,} prompts of up to {max(len(prompt.ids) for prompt in stream.prompts)} tokens"
            for name, stream in self.streams.items()
        ] + self.account(other_keys="left to rewards and environments")[1:]


def record_keys(plan: RunPlan) -> list[str]:
    """Return the keys that any prompt's record has."""
    assert isinstance(plan.data, PromptData)
    records = (prompt.record for stream in plan.data.streams.values() for prompt in stream.prompts)
    return list(dict.fromkeys(str(key) for record in records for key in record))


def plan_rl(config: TrainConfig, origin: Origin, hardware: Hardware) -> RunPlan:
    assert isinstance(config, RlConfig)
    _check_roles(config, hardware.world_size)
    if (stored := origin.checkpoint) and origin.progress and "algorithm" not in stored.settings:
        save = config.checkpoint.save
        if save and lies_in(stored.path, save):
            raise InputError(f"--save {save} holds a run of `anyshard train`; give it as --load, and save elsewhere.")
        # The steps, schedule and moments of supervised training mean nothing here.
        origin = Origin(stored)
    if stored and stored.architecture:
        check_generates(stored.architecture)
    plan = plan_run(config, origin, hardware, opener=partial(_open_prompts, config))
    _check_others(config, plan, hardware)
    return plan


def _check_others(config: RlConfig, plan: RunPlan, hardware: Hardware) -> None:
    """Open all that the run loads beside the policy, before any of it takes time."""
    check_learner(config, plan)
    _check_layout(config, "generator", plan.architecture, plan, hardware)
    models = {} if config.rl.no_reference else {"reference": find_reference(plan)[1]}
    for path in config.rl.reward_models:
        _check_layout(config, "reward", open_reward_model(plan, path).transformer, plan, hardware)
    if load_algorithm(config).learns_values:
        models["value"] = find_value_model(plan, config)[1]
    for role, model in models.items():
        _check_layout(config, role, model.transformer, plan, hardware)


def _check_roles(config: RlConfig, world_size: int) -> None:
    has = {"generator": True, "reference": not config.rl.no_reference, "reward": bool(config.rl.reward_model)}
    has["value"] = load_algorithm(config).learns_values
    for role in ROLES:
        if (sizes := config.layouts.sizes(role)) and not has[role]:
            raise InputError(f"this run has no {role} model; drop --{role}-tp and --{role}-pp.")
        if sizes and (apart := config.ranks_apart(role)) and apart % (sizes[0] * sizes[1]):
            raise InputError(
                f"--{role}-tp {sizes[0]} x --{role}-pp {sizes[1]} does not divide --rollout-ranks {apart}; change them."
            )
        if sizes and not config.ranks_apart(role) and world_size % (sizes[0] * sizes[1]):
            raise InputError(
                f"--{role}-tp {sizes[0]} x --{role}-pp {sizes[1]} does not divide the job's {world_size} processes"
                f"{' that train' if config.placement.rollout_ranks else ''}; change them, or --nproc-per-node."
            )
    defaults = flatten(ValueConfig())
    if not has["value"] and (given := [n for n, value in flatten(config.value).items() if value != defaults[n]]):
        raise InputError(f"{dashed(given[0])} has no meaning for {config.rl.algorithm}, which has no value model.")


def _check_layout(config: RlConfig, role: str, architecture: Architecture, plan: RunPlan, hardware: Hardware) -> None:
    try:
        model = model_kind(architecture)(architecture, plan.model.seq_length or 1)
        model.layout(config.parallel_of(role), config.ranks_apart(role) or hardware.world_size)
    except InputError as error:
        raise InputError(f"for the {role}, whose layout --{role}-tp and --{role}-pp set: {error}") from None


def _open_prompts(
    config: RlConfig, data: DataConfig, tokenizer: Tokenizer | None, request: DataRequest
) -> TrainingData:
    if tokenizer is None:
        raise InputError("rl needs a tokenizer, and the model has none; give --tokenizer-model.")
    if request.order != "anyshard":
        raise InputError("--data-order megatron has no meaning for rl; drop it.")
    if config.environments.environment and tokenizer.has_chat_template and data.prompt_template is None:
        data = replace(data, apply_chat_template=True)
    ledgers: dict[str, Ledger] = {}
    streams: dict[str, Any] = {}
    for name in SETS:
        if prompts := read_prompts(data, tokenizer, name, ledgers, request.resumed):
            _check_prompts(config, name, prompts, request)
            new_tokens = config.rollout.max_new_tokens or DEFAULT_NEW_TOKENS
            seed = request.seed if name == "train" else None
            streams[name] = PromptStream(name, prompts, request.seq_length, new_tokens, seed)
    valid, test = ({"": streams[name]} if name in streams else {} for name in SETS[1:])
    notes = [f"{path}: {note}" for path, ledger in ledgers.items() for note in ledger.notes()]
    chats = any(prompt.chat for stream in streams.values() for prompt in stream.prompts)
    if config.environments.environment and not all(p.chat for stream in streams.values() for p in stream.prompts):
        fix = "--apply-chat-template" if tokenizer.has_chat_template else "--chat-template chatml"
        notes.append(
            f"prompts that are no chats get the environment's messages as plain text, without roles; {fix} makes chats."
        )
    return PromptData(
        "rl", train=streams.get("train"), valid=valid, test=test, notes=notes, ledgers=ledgers,
        stop_ids=tokenizer.turn_end_ids if chats else [], streams=streams,
    )  # fmt: skip


def _check_prompts(config: RlConfig, name: str, prompts: Sequence[Prompt], request: DataRequest) -> None:
    new_tokens, key = config.rollout.max_new_tokens, config.data.target_key or "answer"
    for number, prompt in enumerate(prompts, 1):
        which = f"prompt {number} of the {name} set ({prompt.text[:40]!r})"
        if len(prompt.ids) + (new_tokens or 1) > request.seq_length:
            room = f"--max-new-tokens {new_tokens}" if new_tokens else "a completion"
            raise InputError(
                f"{which} has {len(prompt.ids)} tokens, too long to leave room for {room} in a context of "
                f"{request.seq_length}; shorten it, or raise --seq-length if the model allows."
            )
        if request.vocab_size and max(prompt.ids) >= request.vocab_size:
            raise InputError(
                f"{which} has the id {max(prompt.ids)}, but the model has only {request.vocab_size}; "
                "use the model's own tokenizer."
            )
        if FINAL_NUMBER in config.rl.reward_functions and expected_number(prompt.record, key) is None:
            raise InputError(f"{which} has no number under {key!r}; name the answer's key with --target-key.")
