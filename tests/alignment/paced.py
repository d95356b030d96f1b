"""Environments whose answers depend on the replies alone, and whose timing does not repeat."""

import os
import random
import time
from pathlib import Path


class Game:
    """Up to three turns. The file that a record names under "orders" can make it misbehave."""

    def __init__(self, record):
        self._orders, self._turns = Path(record["orders"]), 0

    def step(self, reply):
        order = self._orders.read_text() if self._orders.exists() else ""
        if order == "dawdle":
            time.sleep(random.SystemRandom().random() ** 3 * 0.05)
        while order == "hang" and self._orders.exists():
            self._orders.with_suffix(".hanging").touch()
            time.sleep(0.05)
        if order == "die":
            os._exit(9)
        self._turns += 1
        reward = sum(reply.encode()) % 11 / 10
        return [{"role": "user", "content": "the cat"}], reward, self._turns == 3 or reward > 0.8


def nonsense_for_step_3(prompts, completions, trainer_state, **columns):
    return "nonsense" if trainer_state.global_step == 2 else [0.0] * len(completions)
