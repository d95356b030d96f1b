"""From prompts to trajectories."""

import hashlib
from collections.abc import Sequence

from anyshard.alignment.plan import PromptStream
from anyshard.alignment.trajectory import Trajectory, Turn
from anyshard.config.alignment import RolloutConfig
from anyshard.data.text.tokenizer import Tokenizer
from anyshard.inference.generator import Generator, Request, Sampling


class Drawer:
    """All ranks of the generator call it together, and all get every trajectory."""

    def __init__(self, generator: Generator, tokenizer: Tokenizer, flags: RolloutConfig, seed: int | None) -> None:
        self._generator, self._tokenizer, self._flags, self._seed = generator, tokenizer, flags, seed

    def draw(self, prompts: PromptStream, numbers: Sequence[int], samples: int, temperature: float) -> list[Trajectory]:
        """Return `samples` trajectories of each numbered prompt, next to each other."""
        flags, tokenizer = self._flags, self._tokenizer
        asked = [(prompts.prompt(number), number, sample) for number in numbers for sample in range(samples)]
        requests = [
            Request(prompt.ids, _seed(self._seed, prompts.name, number, sample), prompts.new_tokens(prompt))
            for prompt, number, sample in asked
        ]
        sampling = Sampling(temperature=temperature, top_k=flags.top_k, top_p=flags.top_p, stop_ids=tokenizer.stop_ids)
        drawn = []
        for (prompt, _, _), done in zip(asked, self._generator.generate(requests, sampling)):
            turn = Turn(done.tokens, done.log_probs, tokenizer.decode(done.tokens, True), done.finished_by == "stop")
            drawn.append(Trajectory(prompt, [turn], done.finished_by))
        return drawn


def _seed(*identity: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=7).digest())
