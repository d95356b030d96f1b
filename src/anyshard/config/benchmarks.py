"""The flags that run tasks of lm-evaluation-harness."""

from dataclasses import dataclass

from anyshard.config.fields import Section, dashed, flag
from anyshard.config.generate import CapacityConfig
from anyshard.errors import InputError


@dataclass(frozen=True)
class BenchmarkConfig(Section):
    """Benchmarks (lm-evaluation-harness)"""

    lm_eval_tasks: tuple[str, ...] = flag((), "Tasks, groups or tags by name or pattern, or a task's YAML file.")
    lm_eval_interval: int | None = flag(
        None, "Run them at the start and at each multiple of this step, besides the end.", low=1
    )
    lm_eval_include_path: str | None = flag(None, "A folder with task files of your own.", form="local")
    lm_eval_num_fewshot: int | None = flag(None, "Solved examples in each prompt. Default: the task's.", low=0)
    lm_eval_limit: int | None = flag(None, "Take only this many documents of each task.", low=1)
    lm_eval_apply_chat_template: bool = flag(False, "Put the prompts in the tokenizer's chat template.")
    lm_eval_system_instruction: str | None = flag(
        None, "Text to put before each prompt; in a chat, the system message."
    )
    lm_eval_max_length: int | None = flag(
        None, "Cut prompts to fit this many tokens. Default: the model's context.", low=2
    )
    lm_eval_tp: int | None = flag(None, "The tensor-parallel size for benchmarks. Default: that of training.", low=1)
    lm_eval_pp: int | None = flag(None, "The pipeline size for benchmarks. Default: that of training.", low=1)
    lm_eval_cache_gib: float | None = flag(
        CapacityConfig.cache_gib, "The most memory for a rank's cache when generating. Default: as --cache-gib.", low=0
    )

    def check(self) -> None:
        given = [name for name, value in vars(self).items() if value != getattr(BenchmarkConfig, name)]
        if given and not self.task_names:
            raise InputError(f"{dashed(given[0])} needs tasks; name some with --lm-eval-tasks.")

    @property
    def task_names(self) -> list[str]:
        """The harness's own command separates them by commas."""
        names = (name.strip() for word in self.lm_eval_tasks for name in word.split(","))
        return list(dict.fromkeys(name for name in names if name))
