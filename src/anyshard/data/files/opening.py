"""Opening raw files, however they are compressed and encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from anyshard.errors import InputError
from anyshard.retry import retried
from anyshard.store.paths import AnyPath

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".raw"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    ".arrow": "arrow",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_OPENERS: tuple[tuple[bytes, Callable[[Any], Any]], ...] = (
    (rb"\x1f\x8b", gzip.open),
    (rb"BZh.1AY&SY", bz2.open),
    (rb"\xfd7zXZ\0", lzma.open),
    # pzstd begins with a skippable frame, and `zstd --long=31` needs the largest window.
    (
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
    ),
)
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
Advance = Callable[[int], None]
"""Told of each number of bytes read from the disk."""


def format_of(path: AnyPath) -> str | None:
    """Return the format that a file's name gives, if any."""
    name = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return FORMATS.get(name.suffix.lower())


class _Stored(io.RawIOBase):
    """A file's bytes, counted as they are read. After a passing error it is opened again where it stood."""

    def __init__(self, path: AnyPath, advance: Advance) -> None:
        self._path, self._advance, self._place = path, advance, 0
        self._file: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = retried(self._path, lambda: self._read(buffer))
        self._place += count
        self._advance(count)
        return count

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()

    def _read(self, buffer: Any) -> int:
        try:
            if self._file is None:
                self._file = self._path.open("rb")
                if self._place:
                    self._file.seek(self._place)
            return int(self._file.readinto(buffer))
        except OSError:
            self._file = None
            raise


@contextmanager
def open_text(path: AnyPath, encoding: str | None, advance: Advance) -> Iterator[tuple[TextIO, str]]:
    """Yield the text, with every line ending as a newline, and its first characters.

    Bytes that the encoding lacks become lone surrogates, so that the reader can name their line.
    """
    try:
        with ExitStack() as stack:
            stored = io.BufferedReader(stack.enter_context(_Stored(path, advance)), 1 << 16)
            plain = io.BufferedReader(stack.enter_context(_decompressed(stored)), 1 << 16)
            head = plain.peek(4096)[:4096]
            encoding = next((name for mark, name in _BOMS if head.startswith(mark)), encoding) or _encoding_of(head)
            start = head.decode(encoding, "replace")
            if head.startswith(b"PK\x03\x04"):
                raise InputError(f"{path} is a zip archive or a spreadsheet; unpack it, or save it as CSV.")
            if start.count("\0") > len(start) // 100:
                raise InputError(f"{path} is not text. Give a Megatron dataset by its prefix, with its .idx beside it.")
            if start.startswith("version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`.")
            yield io.TextIOWrapper(plain, encoding, "surrogateescape"), start
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding} text; save it as UTF-8 or give --data-encoding.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short: {error}"
        raise InputError(f"{path} cannot be read ({cause}).") from None


def _decompressed(file: Any) -> Any:
    head = file.peek(10)
    return next((opener(file) for magic, opener in _OPENERS if re.match(magic, head, re.DOTALL)), file)


def _encoding_of(head: bytes) -> str:
    """UTF-16 without a byte-order mark shows in the zero bytes beside its spaces and punctuation."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 32 and min(even, odd) <= max(even, odd) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
