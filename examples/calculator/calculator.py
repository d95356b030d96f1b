"""An environment with one tool: a reply with calc(12 * 34) gets the result, and any other reply is the answer."""

import operator
import re

CALL = re.compile(r"calc\((.*?)\)")
EXPRESSION = re.compile(r"\s*(\d{1,9})\s*([-+*])\s*(\d{1,9})\s*")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class Calculator:
    """The reward is 1 for the right answer, and only if the calculator has given that number."""

    def __init__(self, record: dict) -> None:
        self.answer = str(record["answer"])
        self.results: list[str] = []

    def step(self, reply: str) -> tuple[list[dict], float, bool]:
        if call := CALL.search(reply):
            self.results.append(calculate(call[1]))
            return [{"role": "tool", "content": self.results[-1]}], 0.0, False
        is_right = re.findall(r"-?\d+", reply) == [self.answer]
        return [], float(is_right and self.answer in self.results), True


def calculate(expression: str) -> str:
    # No eval: the model writes this text.
    if not (found := EXPRESSION.fullmatch(expression)):
        return "Error: give two numbers with +, - or * between them."
    return str(OPERATORS[found[2]](int(found[1]), int(found[3])))
