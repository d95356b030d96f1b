"""A generator as a model of lm-evaluation-harness."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM

from anyshard.data.text.chat.template import Message
from anyshard.inference.harness.answers import Answers, chat_text


class HarnessModel(LM):
    """To the harness it is one process, whatever the generator's layout."""

    def __init__(self, answers: Answers) -> None:
        super().__init__()
        self._answers = answers

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return self._cached("loglikelihood", requests, self._answers.loglikelihood([r.args for r in requests]))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        totals = self._answers.loglikelihood_rolling([request.args[0] for request in requests])
        return self._cached("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return self._cached("generate_until", requests, self._answers.generate_until([r.args for r in requests]))

    def apply_chat_template(self, chat_history: Sequence[Message], add_generation_prompt: bool = True) -> str:
        return chat_text(self._answers.tokenizer, chat_history, add_generation_prompt)

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of prompts by this."""
        return self._answers.tokenizer.fingerprint

    def _cached(self, kind: str, requests: Sequence[Any], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results):
            self.cache_hook.add_partial(kind, request.args, result)
        return results
