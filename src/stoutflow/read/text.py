"""Splits a byte stream into blocks of complete, numbered lines."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.files.streams import Stream
from stoutflow.files.text import decode_chunks
from stoutflow.flows.ledger import ReadContext
from stoutflow.read.documents import DOCUMENT_HEAD_BYTES, DocumentSplitter

BLOCK_BYTES = 16 << 20  # from 32 MB, each buffer is newly mapped, and page faults add 20%
HEAD_BYTES = 256 << 10  # searched for a header
MAX_LINE_BYTES = 1 << 20  # a flow is under 2 KB; Suricata's other events reach hundreds of KB
MAX_BLOCK_LINES = 1 << 20  # bounds memory when lines are very short
SCAN_BYTES = 1 << 19  # searched at a time, so that the masks stay in the cache
_MAX_SLICE_COUNT = 1000
# Polars would try to decompress text that starts as zlib, gzip or zstd does.
_COMPRESSION_MAGIC = (b"x", b"\x1f\x8b", b"(\xb5")
_PADDING = " \t\r\ufeff"
NEWLINE = ord("\n")
LONG_LINE_PLACEHOLDER = b"\x1f(a line that is too long)\n"  # no format parses it


@dataclass(frozen=True)
class Block:
    """UTF-8 lines, each ending in a line feed."""

    data: bytes
    first_line: int = 1
    unfinished: bool = False  # the input ended within the last line; its line feed was added

    @staticmethod
    def of(lines: pl.DataFrame, *, unfinished: bool = False) -> Block:
        """Build a block from the `line` and `text` of selected or joined lines."""
        data = join_lines(lines["text"])
        return _SelectedLines(
            data, lines["line"][0] if data else 1, unfinished, lines[["line", "text"]]
        )

    @property
    def codes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8)

    @cached_property
    def bounds(self) -> NDArray[np.intp]:
        """The start offset of each line, and the end offset of the last."""
        return np.concatenate([[0], np.flatnonzero(self.codes == NEWLINE) + 1])

    @cached_property
    def first_bytes(self) -> NDArray[np.uint8]:
        """The first byte of each line."""
        return self.codes[self.bounds[:-1]]

    @cached_property
    def has_quotes(self) -> bool:
        return b'"' in self.data

    @property
    def height(self) -> int:
        return len(self.bounds) - 1

    def get_line_numbers(self) -> pl.Series:
        return pl.Series("line", np.arange(self.first_line, self.first_line + self.height))

    def get_texts(self) -> pl.Series:
        data = self.data if self.data.isascii() else self.data.decode(errors="replace").encode()
        if data.startswith(_COMPRESSION_MAGIC):
            return Block(b"\n" + data).get_texts()[1:]
        return pl.read_lines(data, name="text").to_series().rechunk()

    def slice_lines(self, start: int, stop: int) -> Block:
        if stop - start == self.height:
            return self
        bounds = self.bounds[start : stop + 1]
        part = Block(self.data[bounds[0] : bounds[-1]], self.first_line + start)
        return part.with_bounds(bounds - bounds[0])

    def filter_lines(self, mask: NDArray[np.bool_]) -> Block:
        """Return the lines in `mask`, which keep their line numbers."""
        texts = Block(self.select_bytes(mask)).get_texts()
        return Block.of(pl.DataFrame([self.get_line_numbers().filter(mask), texts]))

    def with_bounds(self, bounds: NDArray[np.intp]) -> Block:
        """Set the cached `bounds`, to avoid a search."""
        vars(self)["bounds"] = bounds
        return self

    def select_bytes(self, mask: NDArray[np.bool_]) -> bytes:
        if mask.all():
            return self.data
        edges = self.bounds[np.flatnonzero(np.diff(mask, prepend=False, append=False))]
        if len(edges) < _MAX_SLICE_COUNT:  # as when only Zeek's comments are excluded
            data = memoryview(self.data)
            return b"".join(data[start:stop] for start, stop in edges.reshape(-1, 2))
        return self.codes[np.repeat(mask, np.diff(self.bounds))].tobytes()


@dataclass(frozen=True)
class _SelectedLines(Block):
    lines: pl.DataFrame = field(default_factory=pl.DataFrame)

    def get_line_numbers(self) -> pl.Series:
        return self.lines["line"].cast(pl.Int64)

    def get_texts(self) -> pl.Series:
        return self.lines["text"]

    def slice_lines(self, start: int, stop: int) -> Block:
        return Block.of(self.lines[start:stop])


def get_nonblank_lines(block: Block) -> pl.DataFrame:
    """The `line` and `text` of each line that is not blank, without its padding."""
    texts = block.get_texts()
    if any(texts.str.contains(end).any() for end in (f"^[{_PADDING}]", f"[{_PADDING}]$")):
        texts = texts.str.strip_chars(_PADDING)  # which copies all the text
    return pl.DataFrame([block.get_line_numbers(), texts]).filter(texts != "")


def join_lines(texts: pl.Series) -> bytes:
    """Concatenate `texts`, each followed by a line feed."""
    data: bytes = pl.concat([texts, pl.Series([""])]).str.join("\n").cast(pl.Binary).item()
    return data


def scan_delimited(data: bytes, **options: Any) -> pl.LazyFrame:
    """Scan delimited text without a header. `options` are those of `pl.scan_csv`."""
    return pl.scan_csv(
        BOM_UTF8 + data if data.startswith(_COMPRESSION_MAGIC) else data,
        has_header=False,
        encoding="utf8" if data.isascii() else "utf8-lossy",
        truncate_ragged_lines=True,
        **options,
    )


def detect_document(stream: Stream) -> DocumentSplitter | None:
    return DocumentSplitter.of("".join(decode_chunks([stream.peek(DOCUMENT_HEAD_BYTES)])))


def extract_document_head(start: bytes, name: str) -> str | None:
    """Return the first records of a JSON or XML document, one per line."""
    text = "".join(decode_chunks([start]))
    if not (document := DocumentSplitter.of(text[:DOCUMENT_HEAD_BYTES])):
        return None
    return Block.of(document.lines(text, name, last=len(start) < HEAD_BYTES)).data.decode()


def peek_head_text(stream: Stream) -> str:
    """Return the start of the text without consuming it."""
    for size in (HEAD_BYTES, BLOCK_BYTES) if detect_document(stream) else ():
        if records := extract_document_head(stream.peek(size), stream.name):
            return records
    start = stream.peek(HEAD_BYTES)
    if start.startswith(b"{") and start.rfind(b"\n") < len(start) - HEAD_BYTES // 2:
        start = extract_head(stream.peek(BLOCK_BYTES)) or start  # one huge event hides the others
    text = start.decode() if start.isascii() else "".join(decode_chunks([start]))
    if "\r" not in text:
        return text
    return text.replace("\r\n", "\n").replace("\r", "\n")


def extract_head(data: bytes) -> bytes:
    """Return the first complete lines, replacing any that exceeds half of HEAD_BYTES."""
    lines = replace_long_lines(Block(data[: data.rfind(b"\n") + 1]), HEAD_BYTES // 2).data
    return lines[: lines.rfind(b"\n", 0, HEAD_BYTES) + 1]


def replace_long_lines(block: Block, max_bytes: int = MAX_LINE_BYTES) -> Block:
    """Replace each line over `max_bytes` by LONG_LINE_PLACEHOLDER."""
    if len(block.data) <= max_bytes or not (is_long := np.diff(block.bounds) > max_bytes).any():
        return block
    indices = np.flatnonzero(is_long)
    starts, stops = [0, *block.bounds[indices + 1]], [*block.bounds[indices], len(block.data)]
    chunks = (block.data[start:stop] for start, stop in zip(starts, stops, strict=True))
    return replace(block, data=LONG_LINE_PLACEHOLDER.join(chunks))


def skip_long_lines(block: Block, context: ReadContext) -> Block:
    """Count the lines that `replace_long_lines` replaced as skipped, and blank them."""
    if LONG_LINE_PLACEHOLDER[:1] not in block.data or LONG_LINE_PLACEHOLDER not in block.data:
        return block
    context.skip(
        "line is too long",
        block.get_line_numbers().filter(block.get_texts() == LONG_LINE_PLACEHOLDER[:-1].decode()),
    )
    return replace(
        block,
        data=block.data.replace(b"\n" + LONG_LINE_PLACEHOLDER[:-1], b"\n").removeprefix(
            LONG_LINE_PLACEHOLDER[:-1]
        ),
    )


def read_blocks(stream: Stream) -> Iterator[Block]:
    if document := detect_document(stream):
        yield from _read_document_blocks(document, stream)
        return
    remainder, line = b"", 1
    for chunk in _read_utf8_chunks(stream):
        end = chunk.rfind(b"\n") + 1
        complete, remainder = (
            (remainder + memoryview(chunk)[:end], chunk[end:]) if end else (b"", remainder + chunk)
        )
        del chunk
        remainder = remainder[: MAX_LINE_BYTES + 1]  # enough to know that it is too long
        for block in split_into_blocks(complete, line):
            line += block.height
            yield replace_long_lines(block)
    if remainder.strip(b"\0\x1a \t\r"):
        yield replace_long_lines(Block(remainder + b"\n", line, unfinished=True))


def _read_document_blocks(document: DocumentSplitter, stream: Stream) -> Iterator[Block]:
    texts = decode_chunks(iter(lambda: stream.read(BLOCK_BYTES), b""))
    for text, last in chain(zip(texts, repeat(False)), [("", True)]):
        lines = document.lines(text, stream.name, last=last)
        yield from map(Block.of, lines.iter_slices(MAX_BLOCK_LINES))
    if line := document.unfinished():
        yield Block(b"{\n", line, unfinished=True)


def split_into_blocks(data: bytes, line: int) -> Iterator[Block]:
    """Yield blocks that end soon after MAX_BLOCK_LINES lines, numbered from `line`."""
    codes, start, line_count, ends = np.frombuffer(data, np.uint8), 0, 0, []
    for offset in range(0, len(data), SCAN_BYTES):
        ends.append(np.flatnonzero(codes[offset : offset + SCAN_BYTES] == NEWLINE) + (offset + 1))
        line_count += len(ends[-1])
        if line_count >= MAX_BLOCK_LINES or offset + SCAN_BYTES >= len(data):
            bounds = np.concatenate([[start], *ends])
            yield Block(data[start : bounds[-1]], line).with_bounds(bounds - start)
            start, line, line_count, ends = bounds[-1], line + line_count, 0, []


def _read_utf8_chunks(stream: Stream) -> Iterator[bytes]:
    chunks: Iterator[bytes] = iter(lambda: stream.read(BLOCK_BYTES), b"")
    head = stream.peek(HEAD_BYTES)
    # Without a byte-order mark it is UTF-8 already, and transcoding takes 1 s per GB.
    if not head[:1].isascii():
        chunks = map(str.encode, decode_chunks(chunks))
    if b"\n" not in head and b"\r" in head:  # as Excel for Mac saves CSV
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
    return chunks
