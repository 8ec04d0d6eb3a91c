"""Detects a table's layout and column names from the head of its file."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import cast

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input, expand_inputs
from stoutflow.files.parquet import PARQUET_ERRORS, open_parquet_stream
from stoutflow.files.streams import Stream, open_stream
from stoutflow.read.delimited import (
    LINE,
    MAX_COLUMNS,
    MAX_LINES_ABOVE_HEADER,
    SEPARATORS,
    Header,
    normalize_column_name,
    split_fields,
)
from stoutflow.read.frame_conversion import FRAME_NAME, drop_index_columns
from stoutflow.read.tables.asnm import ASNM
from stoutflow.read.tables.cic import CIC_IDS
from stoutflow.read.tables.generic import GENERIC_LAYOUT
from stoutflow.read.tables.kdd import NSL_KDD
from stoutflow.read.tables.netflow import NF
from stoutflow.read.tables.table import Layout
from stoutflow.read.tables.unsw import UNSW_NB15
from stoutflow.read.text import HEAD_BYTES, peek_head_text

LAYOUTS = (ASNM, NSL_KDD, UNSW_NB15, CIC_IDS, NF)
_ATTRIBUTE = re.compile(r"""(?im)^\s*@attribute\s+(?:'([^']*)'|"([^"]*)"|([^\s{]+))""")
_SAMPLE_ROWS = 20  # rows compared with a candidate header of an unknown layout


@dataclass(frozen=True)
class TableStructure:
    """How one file stores its table."""

    layout: Layout
    header: Header  # canonical names, deduplicated
    originals: tuple[str, ...]  # names as written in the file
    preamble_lines: int = 0  # lines before the first row, including the header
    arff: bool = False

    @property
    def named_columns(self) -> dict[str, str]:
        """Original name by canonical name, without the unnamed columns."""
        pairs = zip(self.header.names, self.originals, strict=True)
        return {name: original for name, original in pairs if original}


def build_structure(
    names: Sequence[str],
    input_name: str,
    separator: str = ",",
    preamble_lines: int = 0,
    *,
    arff: bool = False,
) -> TableStructure:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{input_name}: more columns than the limit of {MAX_COLUMNS}")
    names = [name.strip() for name in names]
    layout = _find_known_layout(names) or GENERIC_LAYOUT
    renamed = deduplicate_names([layout.rename(name) for name in names])
    if len({*renamed, LINE}) <= len(renamed):
        raise InputError(f"{input_name}: the columns' names cannot be told apart")
    return TableStructure(layout, Header(renamed, separator), tuple(names), preamble_lines, arff)


def detect_frame_structure(rows: pl.DataFrame) -> TableStructure:
    """If pandas numbered the columns of a headerless file, infer their names from the first row."""
    names = drop_index_columns(rows).columns
    if rows.height and names == list(map(str, range(len(names)))) and names:
        cells = list(map(str, drop_index_columns(rows).row(0)))
        if inferred := next(filter(None, (layout.infer_header(cells) for layout in LAYOUTS)), None):
            return replace(build_structure(inferred, FRAME_NAME), originals=tuple(names))
    return build_structure(names, FRAME_NAME)


def deduplicate_names(names: Sequence[str]) -> tuple[str, ...]:
    """Append ".1", ".2" and so on to repeated names."""
    seen: Counter[str] = Counter()
    result = []
    for name in names:
        result.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return tuple(result)


def rename_conflicting_columns(names: Sequence[str], added: Sequence[str]) -> Sequence[str]:
    """Return `names`, with a suffix such as ".1" on those that also occur in `added`."""
    while len({*names, *added}) < len(names) + len(added):
        names = deduplicate_names([*added, *names])[len(added) :]
    return names


def detect_text_structure(head: str, input_name: str) -> TableStructure | None:
    """Detect the table at the start of `head`. An unknown table gets the generic layout."""
    if data := re.search(r"(?im)^[ \t]*@data\b", head):
        names = ["".join(groups) for groups in _ATTRIBUTE.findall(head, 0, data.start())]
        preamble_lines = head.count("\n", 0, data.start()) + 1
        return build_structure(names, input_name, ",", preamble_lines, arff=True) if names else None
    lines = head.split("\n")
    for index, separator, cells in _iter_candidate_splits(lines):
        if _find_known_layout(cells):
            return build_structure(cells, input_name, separator, index + 1)
        for layout in LAYOUTS:
            if inferred := _infer_header(layout, cells):
                # A malformed first row must be counted as skipped, not treated as a title.
                rows = (n for n in range(index) if _is_data_row(split_fields(lines[n], separator)))
                return build_structure(inferred, input_name, separator, next(rows, index))
    for index, separator, cells in _iter_candidate_splits(lines):
        if _is_header(cells, lines[index + 1 :], separator):
            return build_structure(cells, input_name, separator, index + 1)
    return None


def _infer_header(layout: Layout, cells: list[str]) -> Sequence[str] | None:
    if not cells[-1] and (names := layout.infer_header(cells[:-1])):  # trailing separator
        return (*names, "")
    return layout.infer_header(cells)


def _find_known_layout(names: Sequence[str]) -> Layout | None:
    normalized = [normalize_column_name(name) for name in names]
    return next((layout for layout in LAYOUTS if layout.matches_header(normalized)), None)


def _iter_candidate_splits(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    for index, line in enumerate(lines[:MAX_LINES_ABOVE_HEADER]):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            if len(cells := split_fields(line, separator)) > 1:
                yield index, separator, cells


def _is_data_row(cells: Sequence[str]) -> bool:
    """Return whether a cell is numeric, unless the numbers are pandas's 0, 1, 2 column names."""
    numbers = [cell for cell in cells if re.fullmatch(r"[-+]?\d[\d.,]*", cell)]
    return len(numbers) == 1 or numbers != [str(index) for index in range(len(numbers))]


def _is_header(cells: Sequence[str], following: Sequence[str], separator: str) -> bool:
    """Return whether `cells` are not data, are mostly non-empty, and match the rows' width."""
    if cells[0].startswith(("# ", "{")) or "\0" in "".join(cells):
        return False
    if _is_data_row(cells) or 2 * sum(map(bool, cells)) <= len(cells):
        return False
    sample = filter(str.strip, following[:_SAMPLE_ROWS])
    widths = [len(split_fields(line, separator)) for line in sample]
    if 2 * widths.count(len(cells)) < len(widths):  # quoted cells may contain line breaks
        with suppress(csv.Error):
            rows = csv.reader(filter(str.strip, following), delimiter=separator)
            widths = list(map(len, islice(rows, _SAMPLE_ROWS)))
    return 2 * widths.count(len(cells)) >= len(widths)


def is_parquet(stream: Stream) -> bool:
    return stream.peek(4) == b"PAR1"


def detect_layout(path: str | Path) -> Layout | None:
    """Return the file's layout if it is known, reading only its head."""
    with open_stream(Input(Path(path))) as stream:
        return _detect_stream_layout(stream)


def _detect_stream_layout(stream: Stream) -> Layout | None:
    if is_parquet(stream):
        try:
            return _find_known_layout(open_parquet_stream(stream).table.collect_schema().names())
        except (*PARQUET_ERRORS, InputError):  # the reader reports the error later
            return None
    structure = detect_text_structure(peek_head_text(stream), stream.name)
    return structure.layout if structure and structure.layout is not GENERIC_LAYOUT else None


def is_table(inputs: str | Path | Sequence[str | Path] | pl.DataFrame) -> bool:
    """Return whether `inputs` are tables of a known layout, without consuming a pipe.

    The first explicitly named file decides. In a directory, any one table suffices.
    """
    if isinstance(inputs, pl.DataFrame):
        return detect_frame_structure(inputs).layout is not GENERIC_LAYOUT
    for item in expand_inputs([inputs] if isinstance(inputs, str | Path) else inputs):
        if item.path is None:
            return _detect_stream_layout(Stream(io.BytesIO(_peek_stdin()), item)) is not None
        known = item.path.is_file() and detect_layout(item.path) is not None
        if known or item.named:
            return known
    return False


def _peek_stdin() -> bytes:
    """Return the head of standard input without consuming it."""
    file = cast(io.BufferedReader, sys.stdin.buffer)
    if not file.seekable():
        return file.peek(HEAD_BYTES)
    offset, head = file.tell(), file.read(4 * HEAD_BYTES)  # bzip2 needs a full 900 KB block
    file.seek(offset)
    return head
