"""Loading the Python files that flags name. Nothing stored in data or a checkpoint ever leads here."""

import importlib.util
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType

from anyshard.errors import InputError

_MOST_FRAMES = 30


def split_name(given: str) -> tuple[str, str | None]:
    """Return the two parts of FILE.py:NAME, or of FILE.py."""
    path, _, name = given.rpartition(":")
    return (path, name) if path.endswith(".py") else (given, None)


def load_file(flag: str, path: str) -> ModuleType:
    """Run a file as a module. Like a script, it can import the files beside it."""
    file = Path(path).resolve()
    spec = importlib.util.spec_from_file_location(f"_anyshard_user_{zlib.crc32(bytes(file)):08x}", file)
    if not (file.is_file() and spec and spec.loader):
        raise InputError(f"{flag} {path} is not a Python file; check the path.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{flag} {path} cannot be imported: {describe_error(error, file)}.") from None
    return module


def describe_error(error: BaseException, file: Path) -> str:
    """Name the error and the last line of the user's file that it passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file]
    return f"{type(error).__name__}: {str(error).rstrip('.'):.500}" + (f" (line {lines[-1]})" if lines else "")


def users_frames(error: BaseException) -> str:
    """Return the lines of an error's traceback below the frame that caught it, each on a new line."""
    frames = traceback.extract_tb(error.__traceback__)[1:][-_MOST_FRAMES:]
    return "\n" + "".join(traceback.format_list(frames)).rstrip() if frames else ""
