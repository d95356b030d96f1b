"""Running a chat template as `transformers` does, in Jinja's sandbox and within limits on time and memory."""

import json
from collections.abc import Callable, Mapping, Sized
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from anyshard.data.text.vocabularies import UnreadableTextError
from anyshard.errors import InputError

OPEN, CLOSE = "\ud801", "\ud802"
"""What a {% generation %} block is rendered between. No text that can be tokenized holds a lone surrogate."""
# Templates that print the date would change the samples from one day of a run to the next.
_TODAY = datetime(2024, 7, 26)
_STEPS, _LONGEST = 1_000_000, 1 << 28
_BUDGET = "anyshard budget"


class _GenerationMarks(Extension):
    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    def _mark(self, caller: Callable[[], str]) -> str:
        return OPEN + caller() + CLOSE


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _spend(context: Context, steps: int) -> None:
    budget = context.get(_BUDGET)
    if budget is None:
        _refuse("it is being compiled")  # Jinja then leaves the expression to run time.
    budget[0] -= steps
    if budget[0] < 0:
        _refuse("it loops far more often than any chat needs")


@jinja2.pass_context
def _counted(context: Context, items: Any) -> Any:
    items = items if isinstance(items, Sized) else list(items)
    _spend(context, 1 + len(items))
    return items


def _bounded(value: Any, times: int = 1) -> Any:
    if isinstance(value, str | list | tuple) and len(value) * times > _LONGEST:
        _refuse("it builds a far longer text than any chat needs")
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, times in ((left, right), (right, left)):
            if isinstance(times, int):
                _bounded(value, times)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 1 << 16:
                _refuse("it computes a far larger number than any chat needs")
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _spend(context, 1)
        return _bounded(super().call(context, function, *map(_bounded, args), **kwargs))


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, "jinja2.ext.loopcontrols"]
        )
        environment.filters.update(tojson=_to_json, anyshard_counted=_counted, anyshard_bounded=_bounded)
        environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
        try:
            tree = environment.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = _filtered(loop.iter, "anyshard_counted")
            for assignment in list(tree.find_all(nodes.Assign)):
                assignment.node = _filtered(assignment.node, "anyshard_bounded")
            self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
        self.names = {node.name for node in tree.find_all(nodes.Name)}
        """Every variable, attribute and constant that the template mentions."""
        self.names |= {node.attr for node in tree.find_all(nodes.Getattr)}
        self.names |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}

    def render(self, variables: Mapping[str, Any]) -> str:
        # Some templates look through the whole chat again at each turn.
        budget = [_STEPS + 16 * len(variables["messages"]) ** 2]
        try:
            return self._template.render({**variables, _BUDGET: budget})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise UnreadableTextError(f"the chat template refuses it ({str(error) or type(error).__name__})") from None


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)
