"""From prompts to trajectories, each advancing on its own through one session."""

import dataclasses
import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from anyshard.alignment.environments.dialogue import Answer, Dialogue, Environment
from anyshard.alignment.news import from_first
from anyshard.alignment.plan import PromptStream
from anyshard.alignment.trajectory import Ending, Trajectory, Turn
from anyshard.comm.group import Group
from anyshard.config.environments import EnvironmentConfig
from anyshard.data.prompts import Prompt
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.inference.requests import Completion, Request
from anyshard.inference.session import Session


@dataclass(frozen=True)
class Setting:
    """What all rollouts of a run are drawn under."""

    tokenizer: Tokenizer
    seed: int | None
    flags: EnvironmentConfig
    environment: Environment | None
    """On the first rank only."""


@dataclass
class _Rollout:
    prompt: Prompt
    identity: tuple[object, ...]
    context: list[int]
    turns: list[Turn] = field(default_factory=list)
    ending: Ending | None = None
    failure: str = ""
    routed: int = 0
    """The positions whose routing the turns hold."""
    dialogue: Dialogue | None = None


class Drawing:
    """Some samples of some prompts. All of `ranks` make the same calls, and all get every trajectory."""

    def __init__(
        self,
        setting: Setting,
        session: Session,
        ranks: Group,
        prompts: PromptStream,
        numbers: Sequence[int],
        samples: int,
    ) -> None:
        self._setting, self._session, self._ranks, self._prompts = setting, session, ranks, prompts
        self._rollouts = [
            _Rollout(prompt, (setting.seed, prompts.name, number, sample), list(prompt.ids))
            for number, prompt in zip(numbers, map(prompts.prompt, numbers))
            for sample in range(samples)
        ]
        self._unopened = deque(range(len(self._rollouts)))
        self._replying: dict[int, int] = {}
        """The rollout of each of the session's tickets."""
        self._waiting: set[int] = set()
        self._open_more()

    @property
    def done(self) -> bool:
        return not (self._unopened or self._replying or self._waiting)

    @property
    def draws_more(self) -> bool:
        unfinished = (len(self._rollouts[index].turns) < self._setting.flags.max_turns for index in self._waiting)
        return bool(self._unopened or self._replying) or any(unfinished)

    def advance(self) -> bool:
        """Return False if there was nothing to do but wait for environments."""
        answers = self._answers() if self._waiting else []
        for index, answer in answers:
            self._go_on(index, answer)
        self._open_more()
        if not self._replying:
            return bool(answers)
        for ticket, completion in sorted(self._session.advance().items()):
            self._replied(self._replying.pop(ticket), completion)
        return True

    def trajectories(self) -> list[Trajectory]:
        """Return the samples of each prompt next to each other. They have no rewards yet but those of their turns."""
        return [
            Trajectory(each.prompt, each.turns, each.ending, left_out=bool(each.failure), failure=each.failure)
            for each in self._rollouts
            if each.ending
        ]

    def close(self) -> None:
        for rollout in self._rollouts:
            _hang_up(rollout)

    def _open_more(self) -> None:
        flags, environment = self._setting.flags, self._setting.environment
        most = flags.max_open_environments if flags.environment else len(self._rollouts)
        while self._unopened and len(self._replying) + len(self._waiting) < most:
            index = self._unopened.popleft()
            if environment:
                self._rollouts[index].dialogue = Dialogue(environment, self._rollouts[index].prompt)
            self._ask(index)

    def _ask(self, index: int) -> None:
        rollout = self._rollouts[index]
        seed = _seed(*rollout.identity, *([len(rollout.turns)] if rollout.turns else []))
        room = min(self._prompts.most_new_tokens, self._prompts.seq_length - len(rollout.context))
        self._replying[self._session.submit(Request(list(rollout.context), seed, room))] = index

    def _replied(self, index: int, reply: Completion) -> None:
        rollout, flags = self._rollouts[index], self._setting.flags
        text = self._setting.tokenizer.decode(reply.tokens, True)
        routing = b""
        if reply.routing is not None:
            routing, rollout.routed = reply.routing[rollout.routed :].astype("<i2").tobytes(), len(reply.routing)
        rollout.turns.append(Turn(reply.tokens, reply.log_probs, text, reply.finished_by == "stop", routing=routing))
        if not flags.environment:
            rollout.ending = reply.finished_by
            return
        rollout.context += reply.tokens
        self._waiting.add(index)
        if rollout.dialogue:
            rollout.dialogue.send(text, reply.tokens[-1], len(rollout.turns) == flags.max_turns)

    def _answers(self) -> list[tuple[int, Answer]]:
        dialogues = ((index, self._rollouts[index].dialogue) for index in self._waiting)
        ready = {index: dialogue for index, dialogue in dialogues if dialogue and dialogue.ready}
        told = from_first(self._ranks, bool(ready), lambda: [(i, ready[i].answer()) for i in sorted(ready)])
        return [(index, Answer(*answer)) for index, answer in told or ()]

    def _go_on(self, index: int, answer: Answer) -> None:
        rollout = self._rollouts[index]
        self._waiting.remove(index)
        full = len(rollout.context) + len(answer.observation) >= self._prompts.seq_length
        rollout.ending, rollout.failure = answer.ending or ("context" if full else None), answer.failure
        observation = [] if rollout.ending else list(answer.observation)
        rollout.turns[-1] = dataclasses.replace(
            rollout.turns[-1], observation=observation, messages=tuple(answer.messages), reward=answer.reward
        )
        if rollout.ending:
            _hang_up(rollout)
        else:
            rollout.context += observation
            self._ask(index)


def _hang_up(rollout: _Rollout) -> None:
    if rollout.dialogue:
        rollout.dialogue.close()
        rollout.dialogue = None


def _seed(*identity: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=7).digest())
