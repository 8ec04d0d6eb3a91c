"""Splits key=value lines into columns. Compiled, because one regex per key is much slower."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.jit import njit
from stoutflow.read.text import Block, scan_delimited

ByteArray = NDArray[np.uint8]
IntArray = NDArray[np.int64]
_LINE_FEED, _TAB, _SPACE, _QUOTE, _COMMA, _EQUALS, _ANGLE, _BACKSLASH = b'\n\t ",=>\\'
_SLOT_COUNT = 1024
# The kernels allocate nothing, so reference counting is disabled.
_compile_kernel = njit(cache=True, nogil=True, boundscheck=True, _nrt=False)


def split_pairs(block: Block, keys: Sequence[str]) -> pl.DataFrame:
    """Return each key's first value in each line, unquoted. Quoted text is never a key.

    The column `prefix` holds the text before the line's first value.
    """
    hashes, slot_columns = np.full(_SLOT_COUNT, -1), np.zeros(_SLOT_COUNT, np.int64)
    for column, key in enumerate(keys):
        slot = _find_slot(hashes, key_hash := reduce(_update_hash, key.encode(), 0))
        hashes[slot], slot_columns[slot] = key_hash, column
    schema = dict.fromkeys([*keys, "prefix"], pl.String)
    output = np.empty(len(block.data) + block.height * len(schema), np.uint8)
    spans = np.zeros((len(schema), 2), np.int64)
    size = _write_tsv(block.codes, hashes, slot_columns, spans, output)
    rows = scan_delimited(output[:size].tobytes(), separator="\t", quote_char=None, schema=schema)
    return rows.collect()


@_compile_kernel
def _write_tsv(
    data: ByteArray, hashes: IntArray, slot_columns: IntArray, spans: IntArray, output: ByteArray
) -> int:
    """Write one tab-separated row per line to `output`, and return the byte count."""
    width, key = len(spans), 0
    offset = size = line_start = 0
    while offset < len(data):
        byte = data[offset]
        offset += 1
        if byte == _EQUALS:
            if spans[width - 1, 1] == 0:
                spans[width - 1, 0], spans[width - 1, 1] = line_start, offset
            start, stop, offset = _scan_value(data, offset)
            slot = _find_slot(hashes, key)
            if hashes[slot] == key and spans[slot_columns[slot], 1] == 0:
                spans[slot_columns[slot], 0], spans[slot_columns[slot], 1] = start, stop
            key = 0
        elif byte == _LINE_FEED:
            for column in range(width):
                for index in range(spans[column, 0], spans[column, 1]):
                    output[size] = max(data[index], _SPACE)
                    size += 1
                output[size] = _TAB if column < width - 1 else _LINE_FEED
                size += 1
                spans[column, 0] = spans[column, 1] = 0
            key, line_start = 0, offset
        else:
            key = 0 if byte <= _SPACE or byte in (_COMMA, _ANGLE) else _update_hash(key, byte)
    return size


@_compile_kernel
def _update_hash(key: int, byte: int) -> int:
    return (key * 131 + byte) & ((1 << 55) - 1)


@_compile_kernel
def _find_slot(hashes: IntArray, key: int) -> int:
    slot = (key ^ key >> 13) & (_SLOT_COUNT - 1)
    while hashes[slot] != key and hashes[slot] != -1:
        slot = (slot + 1) & (_SLOT_COUNT - 1)
    return slot


@_compile_kernel
def _scan_value(data: ByteArray, start: int) -> tuple[int, int, int]:
    """Return the value's start and stop, and the next offset. A line feed ends any value."""
    offset = start
    if data[offset] != _QUOTE:
        while data[offset] > _SPACE and data[offset] != _COMMA:
            offset += 1
        return start, offset, offset
    offset += 1
    while data[offset] != _QUOTE and data[offset] != _LINE_FEED:
        offset += 2 if data[offset] == _BACKSLASH and data[offset + 1] != _LINE_FEED else 1
    return start + 1, offset, offset + (data[offset] == _QUOTE)
