"""CSV and TSV as spreadsheets save them: any common delimiter, and a header that need not be the first line."""

import csv
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple, TextIO

from anyshard.config.data import ReadConfig
from anyshard.data.files.ledger import Ledger
from anyshard.data.files.opening import open_text
from anyshard.data.files.record import Record, Rejects, folded
from anyshard.errors import InputError
from anyshard.store.paths import AnyPath

_HEADER_LINES, _LONGEST_HEADER = 50, 1 << 17


class _Table(NamedTuple):
    header: int
    """Its line, counted from 0."""
    delimiter: str
    spaced: bool
    width: int
    """The columns up to the last that has a name."""
    columns: int
    limit: int
    """The bytes that a row may have."""

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.width and not "".join(cells[self.columns :]).strip()


def read_delimited(
    path: AnyPath, file: TextIO, keys: Set[str], config: ReadConfig, rejects: Rejects, ledger: Ledger
) -> Iterator[Record]:
    limit = config.max_record_bytes
    csv.field_size_limit(max(csv.field_size_limit(), min(limit + 2, (1 << 31) - 1)))
    lines = _lines(file, limit)
    head = _head(lines)
    if not any(map(str.strip, head)):
        return
    first, delimiter = _find_header(path, head, keys)
    header = _header(head[first], delimiter)
    names = [folded(name) for name in header]
    if doubled := [name for name in names if name in keys and names.count(name) > 1]:
        raise InputError(f"{path}, line {first + 1}: the header names {doubled[0]!r} twice; rename one column.")
    width = max(place for place, name in enumerate(header) if name or not place) + 1
    # A space that opens a value is meant, unless the header shows that it belongs to the delimiter.
    table = _Table(first, delimiter, f"{delimiter} " in head[first], width, len(header), limit)
    quoted = config.data_quoting != "none"
    if config.data_quoting is None and delimiter == "\t" and path.is_file():
        quoted = _is_quoted(path, table, config, ledger)
    ledger.guess(f"tables have {delimiter!r} between their cells, and {'' if quoted else 'no '}quoting")
    if any(line.strip(f" \t\n{delimiter}") for line in head[:first]):
        ledger.warnings.append(f"the header of {path} is taken to be line {first + 1}; the lines above it are skipped.")
    for line, cells in _rows(itertools.chain(head[first + 1 :], lines), table, quoted):
        if isinstance(cells, str):
            rejects.add(f"{path}, line {line}", cells)
        elif _is_blank(cells) or [folded(cell) for cell in cells[:width]] == names[:width]:
            continue
        elif not table.fits(cells):
            fix = f"; put quotes around text that holds {delimiter!r}" if len(cells) > width else ""
            rejects.add(f"{path}, line {line}", f"it has {len(cells)} fields where the header has {width}{fix}")
        else:
            yield Record(path, line, dict(zip(header, cells)), sum(map(len, cells)))


def _lines(file: TextIO, limit: int) -> Iterator[str]:
    return iter(lambda: file.readline(limit + 1), "")


def _head(lines: Iterator[str]) -> list[str]:
    head: list[str] = []
    for line in lines:
        head.append(line)
        if len(head) == _HEADER_LINES or len(line) > _LONGEST_HEADER:
            break
    return head


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(" \t\x1a")


def _is_quoted(path: AnyPath, table: _Table, config: ReadConfig, ledger: Ledger) -> bool:
    """Many tab-separated files use no quoting, and a cell may just begin with a quote. Try both ways on all rows."""
    misfits, rows = {True: 0, False: 0}, {True: 0, False: 0}
    for quoted in (True, False):
        with open_text(path, config.data_encoding, lambda _: None) as (file, _):
            for _, cells in _rows(itertools.islice(_lines(file, table.limit), table.header + 1, None), table, quoted):
                if isinstance(cells, str) or not _is_blank(cells):
                    rows[quoted] += 1
                    misfits[quoted] += isinstance(cells, str) or not table.fits(cells)
    if misfits[True] != misfits[False] or rows[True] == rows[False]:
        return misfits[True] <= misfits[False]
    if table.width == 1:
        ledger.warnings.append(
            f"quotes in {path} join its {rows[False]:,} lines into {rows[True]:,} rows; "
            "if they are part of the text, give --data-quoting none."
        )
    return table.width == 1


def _header(line: str, delimiter: str) -> list[str]:
    try:
        return [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))] or [""]
    except csv.Error:
        return [""]


def _delimiters_for(path: AnyPath) -> str:
    """The likeliest comes first: it is taken where the header has one column, and so shows none."""
    return "\t,;|" if {".tsv", ".tab"} & {suffix.lower() for suffix in path.suffixes} else ",\t;|"


def _find_header(path: AnyPath, head: list[str], keys: Set[str]) -> tuple[int, str]:
    """Return the first line that names a key and is as wide as the line that names the most, and its delimiter."""
    filled = [number for number, line in enumerate(head) if line.strip() and len(line) <= _LONGEST_HEADER]
    if not filled:
        raise InputError(f"{path} begins with a line of over {_LONGEST_HEADER:,} characters, which is no header.")
    names = {
        (number, delimiter): [folded(name) for name in _header(head[number], delimiter) if name]
        for number, delimiter in itertools.product(filled, _delimiters_for(path))
    }
    best = max(names, key=lambda line: (len(keys & set(names[line])), -line[0], len(names[line])))
    alike = (line for line in names if line[1] == best[1] and len(names[line]) >= len(names[best]))
    return next((line for line in alike if keys & set(names[line])), best)


def _rows(lines: Iterable[str], table: _Table, quoted: bool) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each row's first line, and its cells or what is wrong with it."""
    source, again, taken = iter(lines), deque[str](), list[str]()
    number, limit, size = table.header + 2, table.limit, 0
    dialect: dict[str, Any] = {"delimiter": table.delimiter, "skipinitialspace": table.spaced, "strict": True}
    dialect["quoting"] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE

    def feed() -> Iterator[str]:
        nonlocal size
        while size <= limit + 1 and (line := again.popleft() if again else next(source, "")):
            taken.append(line)
            size += len(line.encode(errors="replace"))
            yield line

    while True:
        taken.clear()
        size = 0
        row: list[str] | str | None
        try:
            row = next(csv.reader(feed(), **dialect), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            row = "a quote is not closed, or not doubled inside quoted text; see --data-quoting"
        if row is None:
            return
        if size > limit + 1 or (size > limit and not taken[-1].endswith("\n")):
            row = f"the record is over the size limit of {limit:,} bytes; raise --max-record-bytes"
            tail = taken[-1]
            while tail and not tail.endswith("\n"):
                tail = next(source, "")
        yield number, row
        number += len(taken)
