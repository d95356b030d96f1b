"""Finding the raw files that a path means, and naming those that are passed over."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from anyshard.data.files.ledger import Ledger, listed
from anyshard.data.files.opening import FORMATS, format_of
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath, entries_in, lies_in, path_of
from anyshard.store.url import Url

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|metadata)(\.|\Z)", re.IGNORECASE)
_NOTICE = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)
_HUB_NAME = re.compile(r"(hf:[^:]+|\w[\w.-]*/\w[\w.-]*)(?::([\w.-]*))?(?::([\w.-]+))?")
_EXAMPLES, _SHIPPED = Path("examples/data"), Path(__file__).with_name("examples")
_HIDDEN, _NOT_DATA = "hidden", "not data"
_NO_FORMAT, _UNDERSCORE, _DANGLING = "of no known format", "named with a leading _", "links to nothing"


def find_files(name: str, ledger: Ledger | None = None, resumed: bool = False) -> list[AnyPath]:
    """Return the files of a file, a folder, a glob or a Hugging Face dataset, in a fixed order."""
    ledger = ledger or Ledger()
    files = _named_by(name, ledger)
    ledger.files = len(files)
    for reason in (_DANGLING, _NO_FORMAT, _UNDERSCORE):
        if not (names := listed(path for path, why in ledger.skipped.items() if why == reason)):
            continue
        if reason == _DANGLING and not resumed:
            raise InputError(f"{names}: the link leads to nothing; restore its target, or remove it.")
        fix = "" if reason == _DANGLING else "; a glob reads whatever it matches"
        ledger.warnings.append(f"skipped, as {reason}: {names}{fix}.")
    return files


def is_hub_name(name: str) -> bool:
    if isinstance(path := path_of(name), Url):
        return False
    local = path.parent.exists() or format_of(path) or path.suffix == ".bin"
    return bool(_HUB_NAME.fullmatch(name)) and (name.startswith("hf:") or not local)


def _named_by(name: str, ledger: Ledger) -> list[AnyPath]:
    path = path_of(name)
    if path.is_dir():
        return _files_in(path, ledger)
    if path.exists():
        return [path]
    if isinstance(path, Path) and path.parent == _EXAMPLES and (shipped := _SHIPPED / path.name).is_file():
        ledger.guess("there is no such file here, so it is the example that comes with anyshard")
        return [shipped]
    if re.search(r"[*?[]", name):
        return _matches(name, ledger)
    if (hub := _HUB_NAME.fullmatch(name)) and is_hub_name(name):
        return _hub_files(hub[1].removeprefix("hf:"), hub[2], hub[3] or "train")
    made = _glob(f"{glob.escape(str(path))}*.idx")
    hint = f"did you mean {made[0].with_suffix('')}?" if made else "check the path."
    raise InputError(f"{name} does not exist, as a file, a folder or a .bin/.idx pair; {hint}")


def _glob(pattern: str) -> list[AnyPath]:
    if isinstance(url := path_of(pattern), Url):
        return sorted(Url(url.origin).glob(url.key), key=str)
    return list(map(Path, sorted(glob.glob(os.path.expanduser(pattern.removeprefix("file://")), recursive=True))))


def _matches(pattern: str, ledger: Ledger) -> list[AnyPath]:
    files = []
    for match in _glob(pattern):
        if not match.exists():
            ledger.skip(match, _DANGLING)
        elif not match.is_dir():
            files.append(match)
        elif "**" not in pattern:
            files += _files_in(match, ledger)
    if indexed := [file for file in files if file.suffix in (".bin", ".idx")]:
        raise InputError(
            f"{pattern} matches Megatron datasets; name each by its prefix, as {indexed[0].with_suffix('')}."
        )
    if not files:
        raise InputError(f"no file matches {pattern}; check the pattern.")
    return files


def _files_in(folder: AnyPath, ledger: Ledger) -> list[AnyPath]:
    if (folder / "dataset_dict.json").is_file():
        if not (folder / "train").is_dir():
            raise InputError(f"{folder} holds several splits and none is train; name one, as {folder}/SPLIT.")
        for split in entries_in(folder, "*/"):
            if split.name != "train":
                ledger.skip(split, "another split than train")
        return _files_in(folder / "train", ledger)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _saved_dataset(folder)
    if files := sorted(_walk(folder, ledger, ())):
        return files
    if indexes := [name for name in ledger.skipped if name.endswith(".idx")]:
        raise InputError(f"{folder} holds Megatron datasets; name each by its prefix, as {indexes[0][:-4]}.")
    raise InputError(f"{folder} holds no data files ({', '.join(FORMATS)}); for other names give a glob.")


def _walk(folder: AnyPath, ledger: Ledger, above: tuple[AnyPath, ...]) -> Iterator[AnyPath]:
    """above: the real paths of the folders that lead here."""
    above = (*above, folder.resolve())
    try:
        entries = entries_in(folder)
    except OSError as error:
        raise InputError(f"{folder} cannot be read ({error.strerror}).") from None
    for path in entries:
        if reason := _why_skipped(path, above):
            ledger.skip(path, reason)
        elif path.is_dir():
            yield from _walk(path, ledger, above)
        else:
            yield path


def _why_skipped(path: AnyPath, above: tuple[AnyPath, ...]) -> str | None:
    if path.name.startswith("."):
        return _HIDDEN
    if path.name.startswith("_"):
        # Spark and its like keep their own files so.
        return _UNDERSCORE if path.is_dir() or format_of(path) else _NOT_DATA
    if isinstance(path, Path) and not os.path.exists(path):
        return _DANGLING
    if path.is_dir():
        inside = path.is_symlink() and (lies_in(path, above[0]) or path.resolve() in above)
        return "a link to a folder that is read anyway" if inside else None
    if _ABOUT_THE_DATA.match(path.name) or (_NOTICE.match(path.name) and format_of(path) in ("text", None)):
        return _NOT_DATA
    return None if format_of(path) and path.is_file() else _NO_FORMAT


def _saved_dataset(folder: AnyPath) -> list[AnyPath]:
    try:
        names = [Path(entry["filename"]) for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{folder}/state.json does not list the dataset's files; save it again.") from None
    if outside := [name for name in names if name.is_absolute() or ".." in name.parts]:
        raise InputError(f"{folder}/state.json names {outside[0]}, which is outside its folder; save it again.")
    return [folder / str(name) for name in names]


def _hub_files(name: str, subset: str | None, split: str) -> list[AnyPath]:
    try:
        import datasets
    except ImportError:
        fix = "for a Hugging Face dataset of that name, run `pip install datasets`"
        raise InputError(f"{name} does not exist; check the path, or {fix}.") from None
    try:
        dataset = datasets.load_dataset(name, subset or None, split=split)
    except Exception as error:  # The library raises its HTTP client's errors too.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{name} does not exist here, and failed as a Hugging Face dataset ({cause}).") from None
    return [Path(entry["filename"]) for entry in dataset.cache_files]
