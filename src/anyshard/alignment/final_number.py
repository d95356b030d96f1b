"""A reward for problems whose answer is a number, such as GSM8K's."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

FINAL_NUMBER = "final-number"
# A hyphen after a digit or a letter joins or subtracts; it is no sign.
_NUMBER = re.compile(r"((?<![\w)])[-−]\$?)?((?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<!\w)\.[0-9]+)")


def final_number(text: str) -> Decimal | None:
    """Return the first number after the last ####, which marks GSM8K's answers, or else the text's last number."""
    _, marked, tail = text.rpartition("####")
    if not (found := _NUMBER.findall(tail)):
        return None
    sign, digits = found[0 if marked else -1]
    return Decimal(("-" if sign else "") + digits.replace(",", ""))


def expected_number(record: Mapping[str, Any], key: str) -> Decimal | None:
    """A dot in the key reaches into a nested object."""
    value: Any = record
    for part in [key] if key in record else key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    if isinstance(value, str):
        return final_number(value)
    try:
        return number if (number := Decimal(repr(value))).is_finite() else None
    except InvalidOperation:
        return None


def final_number_reward(
    prompts: Sequence[str], completions: Sequence[str], records: Sequence[Mapping[str, Any]], key: str = "answer"
) -> list[float]:
    """1 if a completion's final number is that of its record's `key`, else 0."""
    found = map(final_number, completions)
    return [float(n is not None and n == expected_number(record, key)) for n, record in zip(found, records)]
