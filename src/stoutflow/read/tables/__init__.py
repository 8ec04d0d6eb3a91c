"""Benchmark tables: labelled rows of precomputed features, with one module per known layout."""

from stoutflow.read.tables.detect import is_table
from stoutflow.read.tables.reader import load_table, read_table
from stoutflow.read.tables.table import SizeColumns, Table, TableOptions

__all__ = ["SizeColumns", "Table", "TableOptions", "is_table", "load_table", "read_table"]
