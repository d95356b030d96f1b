"""The extensions of one run. They travel with its config, and nothing stored ever adds to them."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from anyshard.errors import AnyshardError, InputError
from anyshard.extension.kinds import Family, Objective, UpdateRule
from anyshard.extension.user_code import describe_error, load_file, users_frames

if TYPE_CHECKING:
    from anyshard.extension.layer import Layer

Callback = Callable[..., object]
FLAG = "--extension"
_KINDS = "anyshard.Objective, UpdateRule, Layer or Family"


class Loaded(NamedTuple):
    objectives: Sequence[Objective] = ()
    rule: UpdateRule | None = None
    layers: Sequence[type["Layer"]] = ()
    families: Sequence[Family] = ()
    callbacks: Sequence[Callback] = ()


class Extensions:
    """Each process runs the files once, when it first asks what is in them."""

    def __init__(
        self, files: Iterable[str] = (), classes: Iterable[type] = (), callbacks: Iterable[Callback] = ()
    ) -> None:
        self.files, self.classes, self.callbacks = tuple(files), tuple(classes), tuple(callbacks)

    def __bool__(self) -> bool:
        return bool(self.files or self.classes or self.callbacks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Extensions, (self.files, self.classes, self.callbacks)

    def with_files(self, files: tuple[str, ...]) -> "Extensions":
        return self if files == self.files else Extensions(files, self.classes, self.callbacks)

    def including(self, given: Iterable[type | str | os.PathLike[str]], callbacks: Iterable[Callback]) -> "Extensions":
        items = [given] if isinstance(given, type | str | os.PathLike) else list(given)
        if strange := [item for item in items if not isinstance(item, type | str | os.PathLike)]:
            raise InputError(f"extensions has {strange[0]!r:.100}; give a class itself, or the path of a file.")
        files = [os.fspath(item) for item in items if not isinstance(item, type)]
        classes = [item for item in items if isinstance(item, type)]
        more = _functions("callbacks", callbacks)
        return Extensions([*self.files, *files], [*self.classes, *classes], [*self.callbacks, *more])

    @cached_property
    def loaded(self) -> Loaded:
        if not self:
            return Loaded()
        from anyshard.extension.layer import Layer

        bases = Objective, UpdateRule, Layer, Family
        classes: list[Any] = list(dict.fromkeys(self.classes))
        callbacks = list(self.callbacks)
        for file in {Path(file).resolve(): file for file in self.files}.values():
            own, own_callbacks = _contents(file, bases)
            classes += [kind for kind in own if kind not in classes]
            callbacks += own_callbacks
        for number, kind in enumerate(classes):
            if not issubclass(kind, bases):
                raise InputError(f"the extension {kind.__name__} must be a subclass of {_KINDS}.")
            if kind.__name__ in (earlier.__name__ for earlier in classes[:number]):
                raise InputError(f"two extensions are called {kind.__name__}; rename one, or give it only once.")
            kind._check()
        objectives, rules, layers, families = ([kind for kind in classes if issubclass(kind, base)] for base in bases)
        if len(rules) > 1:
            raise InputError(f"{rules[0].__name__} and {rules[1].__name__} are both update rules; keep one.")
        rule = _instance(rules[0]) if rules else None
        return Loaded(list(map(_instance, objectives)), rule, layers, list(map(_instance, families)), callbacks)

    def layer(self, name: str) -> type["Layer"]:
        for kind in self.loaded.layers:
            if kind.__name__ == name:
                return kind
        raise missing("the model has layers of the kind", name)


NO_EXTENSIONS = Extensions()


def missing(what: str, name: str, otherwise: str = "") -> InputError:
    """The name comes from a checkpoint, which holds no code."""
    return InputError(f"{what} {name!r:.80}; give the file that defines that class as {FLAG} FILE.py{otherwise}.")


def as_users_mistake(what: str, error: BaseException) -> AnyshardError:
    """Return the message for an error that was caught around a call of the user's code, before the first step."""
    if isinstance(error, AnyshardError):
        return error
    return InputError(f"{what} failed: {describe_error(error, Path())}{users_frames(error)}")


def _instance(kind: type) -> Any:
    try:
        return kind()
    except (Exception, SystemExit) as error:
        raise as_users_mistake(f"{kind.__name__}()", error) from None


def _contents(file: str, bases: tuple[type, ...]) -> tuple[list[type], list[Callback]]:
    """Return the classes that a file defines or imports, apart from the bases of others, and its callbacks."""
    names = vars(load_file(FLAG, file))
    public = [value for name, value in names.items() if inspect.isclass(value) and not name.startswith("_")]
    found = [kind for kind in dict.fromkeys(public) if issubclass(kind, bases) and kind not in bases]
    classes = [kind for kind in found if not any(kind in other.__mro__[1:] for other in found)]
    callbacks = _functions(f"{FLAG} {file}: `callbacks`", names.get("callbacks", []))
    if not (classes or callbacks):
        raise InputError(f"{FLAG} {file} has no subclass of {_KINDS}, and no `callbacks`; see docs/extending.md.")
    return classes, callbacks


def _functions(what: str, given: object) -> list[Callback]:
    if not (isinstance(given, list | tuple) and all(map(callable, given))):
        raise InputError(f"{what} is {given!r:.100}; give a list of functions.")
    return list(given)
