"""Finding the harness's tasks, loading them once, and running them as often as wanted."""

import contextlib
import difflib
import importlib.util
import io
import logging
import numbers
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anyshard.config.benchmarks import BenchmarkConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.errors import InputError
from anyshard.inference.harness.answers import Answering, Answers, chat_text, sampling_of

# The seeds are those of the harness's own command, so that it draws the same examples.
_SEED, _FEWSHOT_SEED = 0, 1234
_BOOTSTRAP_DRAWS = 1000
_MOST_WARNINGS = 5


def require_harness() -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError("benchmarks need lm-evaluation-harness; run `pip install 'lm-eval>=0.4.13'`.")


class Tasks:
    def __init__(self, config: BenchmarkConfig, warn: Callable[[str], None]) -> None:
        """Load the tasks and their data sets."""
        require_harness()
        self._config, self._warn, self._warned = config, warn, set[str]()
        with self._contained():
            manager, names = _find(config)
            try:
                self._loaded = manager.load(names)
            except Exception as error:
                raise InputError(f"--lm-eval-tasks cannot be loaded: {_described(error)}") from None
        for task in self._loaded["tasks"].values():
            own = task.get_config("num_fewshot")
            # As in the harness, a task that says 0 stays so.
            wanted = own if own == 0 or config.lm_eval_num_fewshot is None else config.lm_eval_num_fewshot
            task.set_config(key="num_fewshot", value=wanted or 0)
            if own == 0 and config.lm_eval_num_fewshot:
                self._warn_once(f"--lm-eval-num-fewshot has no effect on {task.task_name}, whose file says 0.")

    def check(self, tokenizer: Tokenizer, max_length: int) -> None:
        """Refuse the tasks that this model cannot run, or that fail on their first document."""
        config = self._config

        def template(chat: Any, add_generation_prompt: bool = True) -> str:
            return chat_text(tokenizer, chat, add_generation_prompt)

        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise InputError(f"task {name} executes what the model writes; run it from Python, in a sandbox.")
            if getattr(task, "MULTIMODAL", False):
                raise InputError(f"task {name} needs images or sound, and anyshard's models read text; drop it.")
            try:
                with self._contained():
                    task.build_all_requests(limit=1, chat_template=template, **self._prompting(config))
                for request in task.instances:
                    if request.request_type == "generate_until":
                        sampling_of(request.args[1], tokenizer, max_length)
            except Exception as error:
                raise InputError(f"task {name} cannot run: {_described(error)}") from None

    def run(self, model: Answering, tokenizer: Tokenizer, max_length: int) -> dict[str, float]:
        """Return the scores as "TASK/METRIC", or as "TASK/METRIC/FILTER" where a task names its filters."""
        config, answers = self._config, Answers(model, tokenizer, max_length)
        with self._contained():
            from lm_eval.evaluator import evaluate

            from anyshard.inference.harness.adapter import HarnessModel

            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(seed=_FEWSHOT_SEED)
            options = {"limit": config.lm_eval_limit, "bootstrap_iters": _BOOTSTRAP_DRAWS, "log_samples": False}
            found: Any = evaluate(lm=HarnessModel(answers), task_dict=self._loaded, **options | self._prompting(config))
        if answers.cut_prompts:
            self._warn_once(
                f"{answers.cut_prompts:,} prompts of the benchmarks lose their start, to fit {max_length} tokens."
            )
        return {
            "/".join([task, *key.removesuffix(",none").split(",")]): float(value)  # type: ignore[arg-type]
            for task, scores in found["results"].items()
            for key, value in scores.items()
            if "," in key and isinstance(value, numbers.Real)
        }

    @staticmethod
    def _prompting(config: BenchmarkConfig) -> dict[str, Any]:
        chat, system = config.lm_eval_apply_chat_template, config.lm_eval_system_instruction
        return {"apply_chat_template": chat, "fewshot_as_multiturn": True, "system_instruction": system}

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)

    def _pass_on(self, heard: "_Heard") -> None:
        for text in list(heard.texts)[:_MOST_WARNINGS]:
            self._warn_once(f"lm-eval: {text}")

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        """Keep the harness's seeds, progress bars and pools of processes out of the run. Its warnings are passed on."""
        heard = _Heard(logging.WARNING)
        with contextlib.ExitStack() as stack:
            stack.callback(self._pass_on, heard)
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            random.seed(_SEED)
            np.random.seed(_FEWSHOT_SEED)
            logging.getLogger("lm_eval").addHandler(heard)
            stack.callback(logging.getLogger("lm_eval").removeHandler, heard)
            if "DISABLE_MULTIPROC" not in os.environ:
                os.environ["DISABLE_MULTIPROC"] = "1"
                stack.callback(os.environ.pop, "DISABLE_MULTIPROC")
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            yield


class _Heard(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.texts: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.texts[record.getMessage()] = None


def _find(config: BenchmarkConfig) -> tuple[Any, list[str]]:
    """Return the harness's task manager, and the names or files that the flags stand for."""
    from lm_eval.tasks import TaskManager

    folder, wanted = config.lm_eval_include_path, config.task_names
    if folder and not Path(folder).is_dir():
        raise InputError(f"--lm-eval-include-path {folder} is no folder; check the path.")
    files = [name for name in wanted if name.endswith((".yaml", ".yml"))]
    for name in files:
        if not Path(name).is_file():
            raise InputError(f"--lm-eval-tasks {name} does not exist; check the path.")
    patterns = [name for name in wanted if name not in files]
    # Reading the harness's own thousands of task files takes long. A group may name some of them.
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(patterns) <= set(manager.all_subtasks) or any(map(_is_group, files)):
        manager = TaskManager(include_path=folder)
    names = [
        name for pattern in patterns for name in manager.match_tasks([pattern]) or _refuse(pattern, manager.all_tasks)
    ]
    return manager, [*dict.fromkeys(names), *files]


def _is_group(path: str) -> bool:
    return any(line.startswith(b"group:") for line in Path(path).read_bytes().splitlines())


def _refuse(name: str, known: Sequence[str]) -> list[str]:
    close = difflib.get_close_matches(name, known, n=3)
    hint = f"did you mean {' or '.join(close)}? " if close else ""
    raise InputError(
        f"--lm-eval-tasks names {name}, which the harness does not know; {hint}`lm-eval ls tasks` lists its own. "
        "For one of yours, give its YAML file, or its folder as --lm-eval-include-path."
    )


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
