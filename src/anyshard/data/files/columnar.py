"""Parquet and Arrow files, whose rows come back as the JSON that they were made from."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet

from anyshard.store.paths import AnyPath
from anyshard.store.url import Url

_JSON = "arrow.json"


def read_batches(path: AnyPath, kind: str) -> Iterator[Any]:
    with path.open("rb") if isinstance(path, Url) else pyarrow.OSFile(str(path)) as file:
        if kind == "parquet":
            yield from pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
            return
        random_access = file.read(6) == b"ARROW1"
        file.seek(0)
        if random_access:
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)


def rows_of(batch: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = batch.to_pylist()
    for column in batch.schema:
        if "struct<" in str(column.type) or _JSON in str(column.type):
            for row in rows:
                row[column.name] = _restored(row[column.name], column.type, in_list=False)
    return rows


def _restored(value: Any, kind: Any, in_list: bool) -> Any:
    """Parse what is stored as JSON text, and drop the null keys that a list's objects got from one another.

    A chat template would otherwise print every tool's arguments, as nulls, into each tool and each call.
    """
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON:
        return json.loads(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        kept = [field for field in kind if not in_list or value[field.name] is not None]
        return {field.name: _restored(value[field.name], field.type, in_list) for field in kept}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type, in_list=True) for item in value]
    return value
