"""Environments that the tests pass by path."""

import time

FAULT = None


class Echo:
    """Answers with the reply's length, until the record's turns are over."""

    def __init__(self, record):
        self.left, self.fault = record["turns"], record.get("fault")

    def step(self, reply):
        self.left -= 1
        if self.fault == "raise":
            raise RuntimeError("the sandbox is down")
        reward = sum(character.isascii() for character in reply) / 4
        return [{"role": "tool", "content": str(len(reply))}], reward, not self.left


class BreaksLater(Echo):
    """Works for the 8 rollouts of two steps."""

    made = []  # noqa: RUF012

    def __init__(self, record):
        super().__init__(record)
        self.made.append(self)

    def step(self, reply):
        if len(self.made) <= 8:
            return super().step(reply)
        if FAULT == "hang":
            time.sleep(999)
        return "nonsense"
