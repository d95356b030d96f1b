"""Records and models that a script holds in memory, as files that every process can read.

The files lie in the cache under the hash of their content, so the same script resumes its run, and the flags that name
them need nothing new.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from anyshard.config.data import PATH_FLAGS
from anyshard.config.fields import dashed
from anyshard.config.train import TrainConfig
from anyshard.data.files.cache import IN_MEMORY, Cache, digest
from anyshard.errors import InputError

_ROWS_AT_ONCE = 1024


def with_objects(config: TrainConfig, model: Any, tokenizer: Any, train_data: Any, valid_data: Any) -> TrainConfig:
    """Return the flags with paths in place of those objects that are not None."""
    data, cache = config.data, Cache.at(config.data.data_cache_path)
    paths = [name for name in (*PATH_FLAGS, "mock_data") if getattr(data, name, None)]
    for name, given, clashing in (
        ("train_data", train_data, [path for path in paths if not path.startswith(("valid", "test"))]),
        ("valid_data", valid_data, [path for path in paths if path.startswith("valid")]),
        ("model", model, ["hf_model"] if config.model.hf_model else []),
        ("tokenizer", tokenizer, ["tokenizer_model"] if config.tokenizer.tokenizer_model else []),
    ):
        if given is not None and clashing:
            raise InputError(f"the argument {name} and {dashed(clashing[0])} exclude each other; keep one.")
    changes: dict[str, Any] = {}
    if train_data is not None:
        changes["data_path"] = [_records_file(cache, "train_data", train_data)]
    if valid_data is not None:
        changes["valid_data_path"] = [_records_file(cache, "valid_data", valid_data)]
    if model is not None:
        changes["hf_model"] = _pretrained_folder(cache, {"model": model, "tokenizer": tokenizer})
    elif tokenizer is not None:
        changes["tokenizer_model"] = _pretrained_folder(cache, {"tokenizer": tokenizer})
    return config.replace(**changes) if changes else config


def _records_file(cache: Cache, name: str, records: Any) -> str:
    with _writing(cache) as folder:
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for number, record in enumerate(_rows(name, records)):
                file.write(_line(f"{name}[{number}]", record) + "\n")
            if not file.tell():
                raise InputError(f"{name} has no records; give some, or leave it out.")
        return str(kept(cache, folder) / f"{name}.jsonl")


def _rows(name: str, records: Any) -> Iterator[Any]:
    if isinstance(records, str | bytes | os.PathLike | Mapping) or not hasattr(records, "__iter__"):
        raise InputError(
            f"{name} is a {type(records).__name__}; give a list of records, or one split of a datasets.Dataset. "
            "Files are named by the flags data_path and valid_data_path."
        )
    if not hasattr(records, "__len__"):
        raise InputError(f"{name} has no length, and might never end; give a list of its records.")
    if not hasattr(records, "with_format") or records.format["type"] == "custom":
        yield from records
        return
    # Read as Arrow files are, messages do not get one another's keys.
    from anyshard.data.files.columnar import rows_of

    for table in records.with_format("arrow", columns=records.format["columns"]).iter(_ROWS_AT_ONCE):
        yield from rows_of(table)


def _line(place: str, record: Any) -> str:
    if not isinstance(record, Mapping):
        raise InputError(f'{place} is a {type(record).__name__}; each record must be a dict, such as {{"text": ...}}.')
    try:
        return json.dumps(dict(record), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{place} cannot be written as JSON ({error}); drop that key.") from None


def _plain(value: Any) -> Any:
    """Arrays and tensors become lists, and dates become text, as they would be in a file."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not hasattr(value, "isoformat"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return str(value.isoformat())


def _pretrained_folder(cache: Cache, objects: Mapping[str, Any]) -> str:
    given = {name: value for name, value in objects.items() if value is not None}
    for name, value in given.items():
        if not hasattr(value, "save_pretrained"):
            other = "A module of your own trains as an anyshard.Task." if name == "model" else ""
            raise InputError(f"{name} is a {type(value).__name__}; give a {name} of transformers. {other}".rstrip())
    if "model" in given and any(parameter.is_meta for parameter in given["model"].parameters()):
        raise InputError("model has parameters on the meta device, without values; load it whole, or give hf_model.")
    with _writing(cache) as folder:
        for value in given.values():
            value.save_pretrained(folder)
        return str(kept(cache, folder))


def scratch(cache: Cache) -> tempfile.TemporaryDirectory[str]:
    cache.root.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=f"{IN_MEMORY}.", suffix=".partial", dir=cache.root)


@contextlib.contextmanager
def _writing(cache: Cache) -> Iterator[Path]:
    try:
        with scratch(cache) as folder:
            yield Path(folder)
    except OSError as error:
        fix = "set data_cache_path or $ANYSHARD_CACHE to a writable folder with room"
        raise InputError(f"the cache {cache.root} cannot be written ({error.strerror}); {fix}.") from None


def kept(cache: Cache, written: Path) -> Path:
    """Move a folder's files to the entry for their content, unless that exists."""
    files = {path.relative_to(written): path.stat().st_size for path in sorted(written.rglob("*")) if path.is_file()}
    key = digest([[str(name), cache.file_digest(written / name)] for name in files])

    def move(folder: Path) -> None:
        for path in written.iterdir():
            shutil.move(path, folder)

    def whole(folder: Path) -> bool:
        return all((folder / name).is_file() and (folder / name).stat().st_size == files[name] for name in files)

    return cache.folder(IN_MEMORY, key, move, whole)
