"""The user's environment, and its side of one rollout. Only the first of the ranks that draw has them."""

import copy
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from anyshard.alignment.environments.answers import read_answer
from anyshard.alignment.environments.observations import observation_ids
from anyshard.alignment.rewards.values import NonsenseError
from anyshard.alignment.user_threads import Call, UserThreads
from anyshard.config.environments import DEFAULT_TIMEOUT_SECONDS, EnvironmentConfig
from anyshard.data.prompts import Prompt
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.data.text.vocabularies import UnreadableTextError
from anyshard.errors import InputError, StoppedError
from anyshard.extension.user_code import describe_error, load_file, split_name
from anyshard.terminal import warn
from anyshard.training.watchdog import Watchdog


class Answer(NamedTuple):
    """What follows a reply. It travels to the other ranks as JSON."""

    messages: Sequence[dict[str, Any]] = ()
    reward: float = 0.0
    observation: Sequence[int] = ()
    ending: Literal["stop", "turns", "timeout", "error"] | None = None
    failure: str = ""


def find_environment(given: str) -> Callable[[dict[str, Any]], Any]:
    path, name = split_name(given)
    if not name:
        raise InputError(f"--environment is {given!r}; give FILE.py:NAME.")
    if not callable(make := getattr(load_file("--environment", path), name, None)):
        raise InputError(f"--environment {given}: the file has no class or function {name}; check the name.")
    try:
        inspect.signature(make).bind({})
    except TypeError as error:
        raise InputError(f"--environment {given} cannot be called as {name}(record): {error}.") from None
    except ValueError:
        pass
    return make


class Environment:
    """What all rollouts share."""

    def __init__(self, flags: EnvironmentConfig, tokenizer: Tokenizer, threads: UserThreads, watchdog: Watchdog):
        self.name, self.make = f"--environment {flags.environment}", find_environment(flags.environment or "")
        self.file = Path(split_name(flags.environment or "")[0]).resolve()
        self.limit = flags.environment_timeout or min(DEFAULT_TIMEOUT_SECONDS, watchdog.limit)
        self.tokenizer, self.threads, self.watchdog = tokenizer, threads, watchdog
        self._warned: set[object] = set()

    def warn_once(self, kind: object, words: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(f"{self.name} {words}")


class Dialogue:
    """Makes one environment, and passes replies to it. None of its methods waits."""

    def __init__(self, environment: Environment, prompt: Prompt) -> None:
        self._environment, self._prompt, self._worker = environment, prompt, environment.threads.worker()
        record = copy.deepcopy(prompt.record)
        self._making = self._call = self._worker.call(lambda: environment.make(record))
        self._reply, self._last_token, self._is_last = "", 0, False

    def send(self, reply: str, last_token: int, is_last: bool) -> None:
        self._reply, self._last_token, self._is_last = reply, last_token, is_last
        self._call = self._worker.call(lambda: self._making.error or self._making.value.step(reply))

    @property
    def ready(self) -> bool:
        """Whether `answer` has something to say of the reply that was sent."""
        call, environment = self._current, self._environment
        if call.started is None:
            return False
        return bool(call.finished or call.overdue(environment.limit) or environment.watchdog.stops(call.started))

    def answer(self) -> Answer:
        call, environment = self._current, self._environment
        doing = "while being made" if call is self._making else "in a step"
        if call.overdue(environment.limit):
            failure = f"timed out {doing} after {environment.limit:g} s{call.place(environment.file)}"
            fix = "If it is only slow, raise --environment-timeout."
            environment.warn_once(doing, f"{failure}. Such rollouts are left out, and counted as `timeouts`. {fix}")
            return Answer(ending="timeout", failure=failure)
        if call.finished is None:
            raise StoppedError(f"{environment.name} was given up{call.place(environment.file)}, after a stop signal.")
        if not (self._making.error or callable(getattr(self._making.value, "step", None))):
            raise self._refusal(f"made {self._making.value!r:.100}, which has no method step(reply)")
        if call.error:
            failure = f"raised {describe_error(call.error, environment.file)}"
            environment.warn_once(type(call.error), f"{failure}. Such rollouts are left out, and counted as `errors`.")
            return Answer(ending="error", failure=failure)
        try:
            return self._observed(*read_answer(call.value))
        except NonsenseError as error:
            raise self._refusal(f"{error}, after the reply {self._reply!r:.200}") from None

    def close(self) -> None:
        """Have the environment's own `close` called, if it has one."""
        hangs = self._current.started is not None and self._current.finished is None
        self._call.cancel()
        threads, worker = self._environment.threads, self._worker
        if hangs and self._making.finished:
            # Closing may be just what frees the call, so it does not wait for that.
            worker.retire()
            worker = threads.worker()
        elif hangs:
            self._making.cancel()
        closing = worker.call(self._close_environment)
        worker.retire()
        if self._making.finished:
            threads.finish_before_closing(closing)

    def _close_environment(self) -> Any:
        close = None if self._making.error else getattr(self._making.value, "close", None)
        try:
            closed = close() if callable(close) else None
        except Exception as error:
            return self._warn_of_closing(error)
        return self._await_closing(closed) if inspect.isawaitable(closed) else None

    async def _await_closing(self, closed: Any) -> None:
        try:
            await closed
        except Exception as error:
            self._warn_of_closing(error)

    def _warn_of_closing(self, error: Exception) -> None:
        self._environment.warn_once("close", f"raised {describe_error(error, self._environment.file)} in close().")

    @property
    def _current(self) -> Call:
        making = self._making
        return (
            self._call if making.finished and not (making.error or making.overdue(self._environment.limit)) else making
        )

    def _observed(self, messages: list[dict[str, Any]], reward: float, done: bool) -> Answer:
        if done or self._is_last:
            return Answer(messages, reward, ending="stop" if done else "turns")
        try:
            ids = observation_ids(self._environment.tokenizer, self._prompt, self._last_token, messages)
        except UnreadableTextError as error:
            roles = [message["role"] for message in messages]
            raise InputError(
                f"{self._environment.name} returned messages of the roles {roles!r:.100}, which the model cannot be "
                f'shown: {str(error).rstrip(".")}. Answer with one message of the role "user", or give another '
                "--chat-template."
            ) from None
        return Answer(messages, reward, ids)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self._environment.name} {problem}. Mend it and start again.")
