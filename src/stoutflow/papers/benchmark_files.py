"""A benchmark's official files under a folder, told apart by their content."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from stoutflow.errors import InputError
from stoutflow.files.inputs import expand_inputs
from stoutflow.read.tables import Table, read_table
from stoutflow.read.tables.detect import detect_layout
from stoutflow.read.tables.table import Layout

# The official splits are under 35 MB. The raw UNSW-NB15 files and KDD Cup 1999 are far larger.
_LARGEST_BYTES = 64 << 20


def tables_under(folder: Path, layout: Layout, passed_over: list[str]) -> Iterator[Table]:
    """Each file of the layout. `passed_over` gets a line for each file that cannot be read."""
    for item in expand_inputs([folder]):
        try:
            if not item.path or detect_layout(item.path) is not layout:
                continue
            if (item.size or 0) > _LARGEST_BYTES:
                raise InputError(
                    f"{item.name}: no official split is over {_LARGEST_BYTES >> 20} MB"
                )
            yield read_table(item.path)
        except InputError as error:
            passed_over.append(str(error).partition("; name ")[0])  # there is no --label here


def nearest_in_size(tables: Iterable[Table], rows: int) -> Table:
    return min(tables, key=lambda table: abs(len(table.classes) - rows))


def file_name(table: Table) -> str:
    return Path(table.ledger.sources[0].name).name
