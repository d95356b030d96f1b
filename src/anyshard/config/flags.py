"""From a command line, a YAML file or a dict to a typed config."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import yaml

from anyshard.config.advice import advice_for
from anyshard.config.fields import Setting, build, dashed, settings_of
from anyshard.config.trl_flags import OTHER_VALUES
from anyshard.errors import InputError
from anyshard.store.paths import path_of
from anyshard.terminal import warn

T = TypeVar("T")
MAX_CONFIG_BYTES = 1 << 20
_FLAG = re.compile(r"--[A-Za-z][\w-]*(=|$)")
_REPEATABLE = ("config", "prompt", "extension")

Translate = Callable[[dict[str, Any], list[str]], dict[str, Any]]
"""Rewrites other systems' flags into a config's own names, appending what it refuses to the list."""


class Words(list[str]):
    """The words that followed a flag on the command line; empty for a bare switch."""


def split_flags(argv: Sequence[str]) -> tuple[list[str], list[tuple[str, Words]]]:
    """Return the words before the first flag, and each flag as typed with the words after it."""
    leading: list[str] = []
    flags: list[tuple[str, Words]] = []
    for word in argv:
        if _FLAG.match(word):
            name, equals, value = word.partition("=")
            flags.append((name, Words([value] if equals else [])))
        else:
            (flags[-1][1] if flags else leading).append(word)
    return leading, flags


def split_paths(argv: Sequence[str]) -> tuple[list[str], list[tuple[str, Words]]]:
    """As `split_flags`, for a command that starts with paths. A flag such as -o would pass for one."""
    paths, flags = split_flags(argv)
    for word in paths:
        if re.match(r"-[A-Za-z]", word) and not path_of(word).exists():
            raise InputError(f"unexpected argument {word!r}; flags start with two dashes.")
    return paths, flags


def normalize(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


class _AsTyped(yaml.SafeLoader):
    """Leaves all but null as text, to be read as a command line is. YAML takes 0100 for 64, and 3:50 for 230."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def repeated_flags(config: type, argv: Sequence[str]) -> list[str]:
    """Return a warning for each flag that a later one of the same name overrules."""
    names = {name: setting.name for setting in settings_of(config) for name in setting.aliases}
    given: dict[str, Words] = {}
    warnings = {}
    for spelling, words in split_flags(argv)[1]:
        name = names.get(normalize(spelling), normalize(spelling))
        if given.get(name, words) != words and name not in _REPEATABLE:
            lost, kept = (" ".join(each)[:100] for each in (given[name], words))
            warnings[name] = f"{spelling} is given more than once; the last, {kept!r}, counts and {lost!r} does not."
        given[name] = words
    return list(warnings.values())


def read_yaml(path: str) -> dict[str, Any]:
    try:
        with path_of(path).open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"--config {path} is over {MAX_CONFIG_BYTES} bytes; it should hold only flags.")
        values = yaml.load(content, _AsTyped)
    except OSError as error:
        raise InputError(f"--config {path} cannot be read ({error.strerror}); check the path.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"--config {path} must hold `flag: value` lines, such as `num-layers: 12`.")
    values = values or {}
    for name, value in values.items():
        if normalize(str(name)) == "chat_template_kwargs" and isinstance(value, dict):
            value = values[name] = yaml.safe_load(content)[name]
            value = list(value.values())
        # YAML aliases can nest a small file into a value too large even to print.
        if any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value])):
            raise InputError(f"--config {path}: `{name}` is nested; write flat `flag: value` lines.")
    return {str(name): value for name, value in values.items()}


def from_values(
    config: type[T],
    *layers: Mapping[str, Any],
    translate: Translate | None = None,
    translated: Collection[str] = (),
    unknown: list[str] | None = None,
) -> T:
    """Build `config` from flags in any spelling; later layers win. All problems come in one InputError.

    Unknown flags are appended to `unknown` if it is given, and are problems otherwise.
    `translated` names the flags that `translate` understands, which a mistyped flag may also have meant.
    """
    settings = {name: setting for setting in settings_of(config) for name in (setting.name, *setting.aliases)}
    problems: list[str] = []
    given: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for layer in layers:
        for spelling, value in layer.items():
            name = normalize(spelling)
            name = settings[name].name if name in settings else name
            # `translate` relies on the order to let the last of two spellings win.
            given.pop(name, None)
            given[name], spelled[name] = value, spelling if spelling.startswith("--") else dashed(spelling)
    values: dict[str, Any] = {}
    for name, value in (translate(given, problems) if translate else given).items():
        if name in settings:
            try:
                values[settings[name].name] = parse_value(settings[name], value)
            except InputError as error:
                problems.append(str(error))
        elif unknown is not None:
            unknown += [spelled[name], *(value if isinstance(value, Words) else [str(value)])]
        else:
            hint = advice_for(name, [*settings, *translated])
            problems.append(f"unknown flag {spelled.get(name, dashed(name))}; {hint}")
    result = build(config, values, problems)
    if problems or result is None:
        raise InputError(
            problems[0] if len(problems) == 1 else "\n  - ".join([f"{len(problems)} problems:", *problems])
        )
    return result


def from_argv(
    config: type[T],
    argv: Sequence[str],
    defaults: Mapping[str, Any] | None = None,
    *,
    translate: Translate | None = None,
    unknown: list[str] | None = None,
) -> T:
    """Build `config` from a command line, over the files named by --config, over `defaults`."""
    for warning in repeated_flags(config, argv):
        warn(warning)
    return from_values(config, defaults or {}, *argv_layers(argv, unknown), translate=translate, unknown=unknown)


def argv_layers(argv: Sequence[str], unknown: list[str] | None = None) -> list[Mapping[str, Any]]:
    """Return a command line as layers for `from_values`: the files named by --config, then each flag."""
    leading, flags = split_flags(argv)
    if unknown is not None:
        unknown += leading
    elif leading:
        raise InputError(f"unexpected argument {leading[0]!r}; flags start with two dashes.")
    if any(name == "--config" and not words for name, words in flags):
        raise InputError("--config needs the path of a YAML file.")
    files = [read_yaml(path) for name, words in flags if name == "--config" for path in words]
    typed = [{name: words} for name, words in flags if name != "--config"]
    if extensions := [words for name, words in flags if name == "--extension"]:
        typed.append({"--extension": Words(word for words in extensions for word in words)})
    return [*files, *typed]


def parse_value(setting: Setting, value: Any) -> Any:
    """Return a setting's typed value, from the words on a command line or from a value in a file or dict."""
    try:
        return setting.coerce(_from_words(setting, value) if isinstance(value, Words) else value)
    except InputError as error:
        if setting.name in OTHER_VALUES:
            raise InputError(f"{error} {OTHER_VALUES[setting.name]}") from None
        raise


def _from_words(setting: Setting, words: Words) -> Any:
    if not words:
        if setting.kind is bool:
            return True
        raise InputError(f"{dashed(setting.name)} needs a value.")
    if setting.is_list:
        return list(words)
    if len(words) > 1:
        raise InputError(
            f"{dashed(setting.name)} takes one value but got {' '.join(words)}; quote it if it has spaces."
        )
    return words[0]


def take_flags(section: type[T], argv: Sequence[str]) -> tuple[T, list[str]]:
    """Build a command's own section from its flags, and return the rest of the command line with it."""
    names = {setting.name for setting in settings_of(section)}
    rest, flags = split_flags(argv)
    rest += [word for name, words in flags if normalize(name) not in names for word in (name, *words)]
    return from_values(section, {name: words for name, words in flags if normalize(name) in names}), rest
