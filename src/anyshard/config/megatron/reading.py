"""Rewriting a Megatron launch line into anyshard's settings."""

import os
from collections.abc import Collection
from typing import Any

from anyshard.config.environment import seat_from_environment
from anyshard.config.fields import Setting, dashed, settings_of
from anyshard.config.flags import Words, parse_value
from anyshard.config.megatron.deepspeed import read_deepspeed_config
from anyshard.config.megatron.dialect import dialect_signs, missing_for_model_name, model_defaults, run_defaults
from anyshard.config.megatron.execution import ALWAYS_ON, REMARKED, SWITCHES, WITH_VALUES
from anyshard.config.megatron.spellings import SHARDING_STRATEGIES, SPELLINGS, Spelling
from anyshard.config.megatron.unsupported import is_off, why_unsupported
from anyshard.errors import InputError

ACCEPTED = {
    **dict.fromkeys((*SWITCHES, *ALWAYS_ON), Spelling(bool, "")),
    **dict.fromkeys((*WITH_VALUES, *REMARKED), Spelling(tuple[str, ...], "")),
    **SPELLINGS,
}
"""Every flag that is understood without being a setting."""

_VARUNA_LAUNCHER = ("nstages", "gpus_per_node", "no_morphing", "machine_list")


class LaunchLine:
    """One reading of a line. `translate` is the hook for `from_values`, and leaves the attributes behind."""

    def __init__(self, config: type, spellings: Collection[str], checkpoint_dialect: str | None = None) -> None:
        self.notes: list[str] = []
        self.dialect_is_open = False
        """Whether nothing on the line decided the dialect."""
        self._settings = {setting.name: setting for setting in settings_of(config)}
        self._spellings = spellings
        self._checkpoint_dialect = checkpoint_dialect
        self._flags: dict[str, Any] = {}
        self._problems: list[str] = []

    def translate(self, given: dict[str, Any], problems: list[str]) -> dict[str, Any]:
        self._problems = problems
        unknown = {name: value for name, value in given.items() if not self._take(name, value)}
        self._note_flags_without_effect()
        dialect = self._settle_dialect()
        self._read_batch_size()
        self._read_deepspeed()
        self._read_rope_scaling(dialect)
        self._read_small_dependencies()
        self._apply_defaults(dialect)
        return {name: value for name, value in self._flags.items() if name in self._settings} | unknown

    def _take(self, name: str, value: Any) -> bool:
        """Parse one flag into `_flags`. Return whether it is a flag of ours or of Megatron's."""
        spelling = None if name in self._settings else ACCEPTED.get(name)
        setting: Setting | None = spelling.setting(name) if spelling else self._settings.get(name)
        if setting is None:
            if (reason := why_unsupported(name)) and not is_off(name, value):
                self._problems.append(f"{dashed(name)} is unsupported: {reason}.")
            return reason is not None
        try:
            if spelling and name not in SPELLINGS and setting.is_list and not isinstance(value, Words):
                value = str(value)
            parsed = None if spelling and value is None else parse_value(setting, value)
            if spelling is None or (parsed is not None and parsed is not False):
                self._flags[name] = parsed
                self._flags |= spelling.becomes(parsed) if spelling and spelling.becomes else {}
        except InputError as error:
            self._problems.append(str(error))
        return True

    def _note_flags_without_effect(self) -> None:
        foreign = [name for name in self._flags if name not in self._settings]
        if idle := [dashed(name) for name in foreign if name in SWITCHES | WITH_VALUES or name in ALWAYS_ON]:
            self.notes.append(f"accepted as execution-only, with no effect here: {' '.join(idle)}")
        self.notes += [f"{dashed(name)} has no effect: {REMARKED[name]}" for name in foreign if name in REMARKED]

    def _settle_dialect(self) -> str:
        signs = dialect_signs(self._flags, self._spellings)
        if dialect := self._flags.get("dialect"):
            reason = "as given"
        elif len(signs) == 1:
            ((dialect, sign),) = signs.items()
            reason = f"inferred from {sign}"
        elif self._checkpoint_dialect:
            dialect, reason = self._checkpoint_dialect, "inferred from the checkpoint"
        else:
            self.dialect_is_open = True
            mixed = " and ".join(f"{fork}'s {sign}" for fork, sign in signs.items())
            dialect, reason = "nvidia", f"the default, as the line mixes {mixed}" if signs else "the default"
            if "epfllm" in signs and "rope_scaling_factor" in self._flags:
                self._problems.append(
                    f"--rope-scaling-factor has two meanings and the line mixes {mixed}; add --dialect."
                )
        if not self.dialect_is_open or self._flags.keys() - self._settings.keys():
            self.notes.append(f"dialect {dialect} ({reason})")
        self._flags["dialect"] = dialect
        return str(dialect)

    def _replicas(self) -> int:
        flags = self._flags
        if "stage_to_rank_map" in flags:
            return len(flags["stage_to_rank_map"].strip(";").split(";")[0].split(","))
        seat = seat_from_environment(os.environ)
        world = seat.size if seat else flags.get("nproc_per_node") or 1
        return max(1, world // (self._model_ranks() * flags.get("context_parallel_size", 1)))

    def _model_ranks(self) -> int:
        return int(
            self._flags.get("tensor_model_parallel_size", 1) * self._flags.get("pipeline_model_parallel_size", 1)
        )

    def _read_batch_size(self) -> None:
        flags = self._flags
        if not (size := flags.get("batch_size")):
            return
        for_launcher = any(flags.get(name) for name in _VARUNA_LAUNCHER)
        if not (for_launcher or flags.keys() & {"varuna", "chunk_size", "stage_to_rank_map"}):
            name = "micro_batch_size"
        else:
            name = "global_batch_size"
            per_replica = "stage_to_rank_map" in flags or (not for_launcher and "--batch-size" in self._spellings)
            size *= self._replicas() if per_replica else 1
        if flags.get(name) not in (None, size):
            self.notes.append(f"--batch-size replaces {dashed(name)} {flags[name]} with {size}")
        flags[name] = size

    def _read_deepspeed(self) -> None:
        flags = self._flags
        if path := flags.get("deepspeed_config"):
            try:
                stated = read_deepspeed_config(
                    path, self._replicas(), flags.get("micro_batch_size"), self._problems, self.notes
                )
            except InputError as error:
                stated = {}
                self._problems.append(str(error))
            for name, value in stated.items():
                if flags.get(name) not in (None, value):
                    self.notes.append(f"{path} replaces {dashed(name)} {flags[name]} with {value}")
                before = len(self._problems)
                self._take(name, value)
                self._problems[before:] = [f"--deepspeed_config {path}: {text}" for text in self._problems[before:]]
        if (flags.get("num_experts") or 1) > 1 and flags.get("deepspeed"):
            self._problems.append(
                "--num-experts with --deepspeed asks for Megatron-DeepSpeed's experts, which drop tokens by rank and "
                "are unsupported; drop --deepspeed for Megatron-Core's."
            )
        if flags.get("zero_stage") == 1:
            flags |= {"use_distributed_optimizer": True, "zero_stage": None}

    def _read_rope_scaling(self, dialect: str) -> None:
        flags = self._flags
        if "rope_scaling_factor" not in flags or flags.get("use_rope_scaling"):
            return
        if "rotary_seq_len_interpolation_factor" in flags:
            return
        if dialect == "epfllm":
            flags["rotary_seq_len_interpolation_factor"] = flags.pop("rope_scaling_factor")
        else:
            self.notes.append("--rope-scaling-factor has no effect without --use-rope-scaling or --dialect epfllm")

    def _read_small_dependencies(self) -> None:
        """Settle the flags whose meaning depends on one other flag."""
        flags = self._flags
        if flags.get("no_position_embedding"):
            flags.setdefault("position_embedding_type", "none")
        if flags.get("use_megatron_fsdp") or flags.get("use_custom_fsdp"):
            strategy = flags.get("data_parallel_sharding_strategy", "optim_grads_params")
            flags |= SHARDING_STRATEGIES[strategy]
        elif "data_parallel_sharding_strategy" in flags:
            self.notes.append("--data-parallel-sharding-strategy has no effect without --use-megatron-fsdp")
        if flags.get("wandb_logger"):
            flags.setdefault("wandb_project", "anyshard")
        if (flags.get("num_query_groups") or 1) > 1 and not flags.get("group_query_attention"):
            del flags["num_query_groups"]
            self.notes.append("--num-query-groups has no effect without --group-query-attention, as in Megatron")
        if "sliding_window_size" in flags and "use_flash_attn" not in flags:
            self.notes.append("--sliding_window_size applies, though epfLLM ignores it without --use_flash_attn")
        if (slots := flags.get("gpus_per_node")) and not flags.get("machine_list") and slots >= self._model_ranks():
            flags.setdefault("nproc_per_node", slots - slots % self._model_ranks())
        if flags.get("context_parallel_size", 1) > 1 and flags.get("micro_batch_size"):
            # Where the ranks do not allow --cp, more of them are replicas, which must not enlarge the default batch.
            flags.setdefault("global_batch_size", flags["micro_batch_size"] * self._replicas())
        if tokens := flags.get("lr_decay_tokens"):
            if not flags.get("seq_length"):
                self._problems.append("--lr-decay-tokens needs --seq-length, to count samples.")
                return
            flags.pop("lr_decay_iters", None)
            flags["lr_decay_samples"] = max(1, round(tokens / flags["seq_length"]))

    def _apply_defaults(self, dialect: str) -> None:
        flags = self._flags
        defaults = run_defaults(dialect, flags)
        if self._checkpoint_dialect:
            # What the line leaves open about the schedule and a restart does not depend on who wrote the checkpoint.
            defaults = {name: value for name, value in defaults.items() if not name.startswith(("lr_", "finetune_"))}
        if "finetune_keeps" not in flags and (kept := defaults.get("finetune_keeps")):
            self.notes.append(f"--finetune-keeps {kept}, as BigScience's --finetune does")
        # A stored model knows its own biases and activation, whichever fork the line comes from.
        stored = flags.get("hf_model") or (flags.get("load") not in (None, flags.get("save")))
        if flags.get("num_layers") and not (stored or flags.get("pretrained_checkpoint") or self._checkpoint_dialect):
            defaults |= model_defaults(dialect, flags)
            if not flags.get("use_checkpoint_args") and (missing := missing_for_model_name(flags)):
                self._problems.append(f"--model_name {flags['model_name']} needs {', '.join(missing)}.")
        self._flags = defaults | flags
