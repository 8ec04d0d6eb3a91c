"""Small logs with the same header are concatenated, because each file costs more than its rows."""

import io
import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from stoutflow.errors import InputError
from stoutflow.files.inputs import Input
from stoutflow.files.streams import Stream, open_stream
from stoutflow.read.logs import ConcatenationError
from stoutflow.read.text import (
    BLOCK_BYTES,
    HEAD_BYTES,
    Block,
    detect_document,
    peek_head_text,
    replace_long_lines,
    split_into_blocks,
)

_DEFAULT_COMPRESSION_RATIO = 8  # an estimate that only sizes the groups
_MAX_GROUP_BYTES = 4 * BLOCK_BYTES  # of text, for when that estimate is wrong
_PEEK_BYTES = 4096
_ZEEK_HEADER = re.compile(
    rb"#separator[^\n]*\n(?:#[^\n]*\n)*?(#fields\t[^\n]*\n)(?:#types[^\n]*\n)?"
)
_COLUMN_NAMES = re.compile(rb"[A-Za-z][\w ]*([,;\t][A-Za-z][\w. -]*){3,}\r?\n")


def group_small_logs(
    items: Sequence[Input], get_key: Callable[[Input], Hashable]
) -> Iterator[list[Input]]:
    """Yield groups of several small files that have the same layout and `get_key`."""
    groups: dict[Hashable, tuple[list[Input], int]] = {}
    for item in items:
        if not 0 < (size := item.size or 0) <= BLOCK_BYTES:
            continue
        with suppress(InputError), open_stream(item) as stream:
            layout, ratio = _get_layout(stream.peek(_PEEK_BYTES))[0], stream.compression_ratio
            if stream.compressed:
                size = int(size * (ratio if ratio > 1 else _DEFAULT_COMPRESSION_RATIO))
            if size > BLOCK_BYTES or not layout:
                continue
            key = (layout, get_key(item))
            group, total = groups.get(key, ([], 0))
            if total + size > BLOCK_BYTES:
                yield from [group] * (len(group) > 1)
                group, total = [], 0
            group.append(item)
            groups[key] = (group, total + size)
    yield from (group for group, _ in groups.values() if len(group) > 1)


class Concatenation(NamedTuple):
    head: str  # for format detection
    blocks: list[Block]  # the first file's header, then the rows of all files
    segments: list[tuple[int, str, int]]  # see `ReadContext.segments`


def concatenate_logs(items: Sequence[Input]) -> Concatenation:
    """Raises ConcatenationError if the files might be parsed differently one by one."""
    headers, offsets, buffer, layouts = list[bytes](), list[int](), io.BytesIO(), set()
    remaining_bytes = _MAX_GROUP_BYTES
    for item in items:
        with open_stream(item) as stream:
            text = stream.read(remaining_bytes)
        remaining_bytes -= len(text)
        layout, header_size = _get_layout(text[:_PEEK_BYTES])
        layouts.add(layout)
        last_line = text.rfind(b"\n", 0, -1) + 1
        end = last_line if text.startswith(b"#close", last_line) else len(text)
        # A later header would apply to the following files too. One byte is faster to search for.
        has_comment = text.find(b"#", header_size, end) >= 0
        has_second_header = has_comment and text.find(b"\n#fields", max(header_size - 1, 0)) >= 0
        is_complete = remaining_bytes and not stream.broken and text.endswith(b"\n")
        if has_second_header or not is_complete or len(layouts) > 1:
            raise ConcatenationError
        headers.append(text[:header_size])
        offsets.append(buffer.tell())
        buffer.write(memoryview(text)[header_size:end])
    header, body = Block(headers[0]), buffer.getvalue()
    start = Stream(io.BytesIO(header.data + body[: HEAD_BYTES + 1]), items[0])
    rows = next(split_into_blocks(body, header.height + 1), None)
    if not rows or len(rows.data) < len(body) or detect_document(start):
        raise ConcatenationError
    first_lines = (rows.first_line + rows.bounds.searchsorted(offsets)).tolist()
    segments = [
        (line, item.name, text.count(b"\n") + 1)
        for line, item, text in zip(first_lines, items, headers, strict=True)
    ]
    blocks = [block for block in (header, replace_long_lines(rows)) if block.data]
    return Concatenation(peek_head_text(start), blocks, segments)


def _get_layout(start: bytes) -> tuple[Hashable, int]:
    """Return a value that files of one format share, or None, and the size of their header."""
    if match := _ZEEK_HEADER.match(start):
        return match[1], match.end()
    if match := _COLUMN_NAMES.match(start):
        return match[0], match.end()
    with suppress(ValueError, RecursionError):
        if start.startswith(b"{") and (keys := json.loads(start.partition(b"\n")[0])):
            return ("EVE" if "event_type" in keys else frozenset(keys)), 0
    return None, 0
