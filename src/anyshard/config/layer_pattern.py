"""Megatron's lists with a 0 or 1 for each layer, which it evaluates as Python, such as ([0]*3+[1]*58)."""

import ast

from anyshard.config.architecture import MAX_LAYERS
from anyshard.errors import InputError


def read_layer_pattern(flag: str, text: str) -> int | list[int]:
    """Return a period, or the list. Nothing is executed."""
    try:
        value = _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        value = 0
    if not value or (isinstance(value, list) and not set(value) <= {0, 1}):
        raise InputError(
            f"{flag} is {text!r:.80}; give a number from 1, or a 0 or 1 for each layer, such as '[0]*3+[1]*58'."
        )
    return value


def check_length(flag: str, pattern: list[int], layers: int) -> None:
    if len(pattern) != layers:
        raise InputError(f"{flag} has {len(pattern)} entries; give one for each of the model's {layers} layers.")


def _value(node: ast.expr) -> int | list[int]:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.List | ast.Tuple):
        items = [item for item in map(_value, node.elts) if isinstance(item, int)]
        if len(items) == len(node.elts):
            return items
    if isinstance(node, ast.BinOp):
        left, right = _value(node.left), _value(node.right)
        if isinstance(node.op, ast.Add) and isinstance(left, list) and isinstance(right, list):
            return left + right
        if isinstance(node.op, ast.Mult) and isinstance(left, int) and isinstance(right, int):
            return min(left * right, MAX_LAYERS + 1)
        repeated, times = (left, right) if isinstance(left, list) else (right, left)
        if isinstance(node.op, ast.Mult) and isinstance(repeated, list) and isinstance(times, int):
            return repeated * min(times, MAX_LAYERS // max(len(repeated), 1) + 1)
    raise ValueError
