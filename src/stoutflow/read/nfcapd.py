"""nfcapd binary files, decoded by running nfdump."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.streams import Stream
from stoutflow.flows.ledger import ReadContext, Source
from stoutflow.read.columns import RawColumns
from stoutflow.read.format import convert_to_records
from stoutflow.read.formats.nfdump import NFDUMP
from stoutflow.read.parsers import JsonParser
from stoutflow.read.text import BLOCK_BYTES, read_blocks
from stoutflow.threads import map_in_threads

_MAX_STDERR_BYTES = 4096


class NfcapdReader:
    """Requests JSON, the only output that has NAT and firewall events in every nfdump version."""

    name = "nfcapd"
    has_pending_records = False

    def matches(self, head: bytes) -> bool:
        return head[:4] in (b"\x0c\xa5\x01\0", b"\x0c\xa5\x02\0")

    def read(self, stream: Stream, context: ReadContext, source: Source) -> Iterator[pl.DataFrame]:
        if not (program := shutil.which("nfdump")):
            raise InputError(
                f"{stream.name}: an nfcapd file, and nfdump is not installed. Install it, or run"
                f" `TZ=UTC nfdump -r {shlex.quote(stream.name)} -o json > flows.json` where it is"
            )
        with ExitStack() as stack:
            stderr = stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                [program, "-r", _get_seekable_path(stream, stack), "-o", "json"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=os.environ | {"TZ": "UTC"},  # nfdump prints local times without an offset
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdout
            parser, output = JsonParser(NFDUMP, context), Stream(process.stdout, stream.source)
            rows = (columns for block in read_blocks(output) for _, columns in parser.parse(block))
            for columns, records in map_in_threads(_convert_chunk, rows):
                context.merge(columns.context)
                yield records
            exit_code = process.wait()
            stderr.seek(0)
            message = stderr.read(_MAX_STDERR_BYTES).decode(errors="replace").strip()
        if message or exit_code:
            first_line = message.splitlines()[0][:200] if message else ""
            context.warn(f"nfdump says {first_line!r}" if message else "nfdump failed")

    def finish(self, context: ReadContext) -> Iterator[pl.DataFrame]:
        yield from ()


def _convert_chunk(columns: RawColumns) -> tuple[RawColumns, pl.DataFrame]:
    columns.context.tz = None
    return columns, convert_to_records(NFDUMP, columns)


def _get_seekable_path(stream: Stream, stack: ExitStack) -> Path:
    """Return a regular file with the stream's content, since nfdump cannot read a pipe."""
    path = stream.source.path
    if path and path.is_file() and not stream.compressed:
        return path.absolute()
    copy = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    copy.writelines(iter(lambda: stream.read(BLOCK_BYTES), b""))
    copy.flush()
    return Path(copy.name)
