"""Keeping what an iteration's folder holds when that iteration is saved again. All ranks share the work."""

import itertools
from collections.abc import Callable
from typing import Any

from anyshard.checkpoint.native.folder import is_native
from anyshard.checkpoint.native.in_store import sweep
from anyshard.checkpoint.native.index import Together
from anyshard.checkpoint.native.read import open_native, verify_checkpoint
from anyshard.comm.group import Group
from anyshard.errors import InputError
from anyshard.store.files import copy
from anyshard.store.paths import AnyPath
from anyshard.store.threads import for_each
from anyshard.store.url import Url


def set_aside(folder: AnyPath, group: Group, together: Together) -> str | None:
    """Return a new name for what `folder` holds already, if anything. A store gets a copy under that name now."""

    def from_first(look: Callable[[], Any]) -> Any:
        return group.broadcast_json(together(lambda: None if group.rank else look()), 0)

    def is_taken() -> bool:
        if isinstance(folder, Url):
            sweep(folder)
        return folder.exists()

    def free_name() -> str:
        damaged = not whole and (is_native(folder) or not any(folder.iterdir()))
        stem = f"{folder.name}.{'damaged' if damaged else 'replaced'}"
        names = (f"{stem}.{count}" if count else stem for count in itertools.count())
        return next(name for name in names if not folder.with_name(name).exists())

    if not from_first(is_taken):
        return None
    whole = True
    try:
        together(lambda: verify_checkpoint(open_native(folder), group.rank, group.size))
    except InputError:
        whole = False
    name = str(from_first(free_name))
    if isinstance(folder, Url):
        own = from_first(lambda: list(folder.files()))[group.rank :: group.size]
        together(lambda: for_each(folder, lambda file: copy(folder / file, folder.with_name(name) / file), own))
    return name
