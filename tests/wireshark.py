"""tshark as a test oracle. It only reads files."""

import re
import shutil
import subprocess
from collections import defaultdict

import polars as pl
import pytest

CHECKSUM_OPTIONS = ("-o", "tcp.check_checksum:TRUE", "-o", "ip.check_checksum:TRUE")


def require_program(name):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    return name


def run_tshark(capture, *options):
    command = [require_program("tshark"), "-n", "-r", capture, *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def read_fields(capture, *names, where="tcp"):
    """Return one row per packet, with checksums validated."""
    columns = [part for name in names for part in ("-e", name)]
    options = ("-Y", where, "-T", "fields", "-E", "occurrence=l", "-E", "header=y")
    no_analysis = (
        "-o",
        "tcp.analyze_sequence_numbers:FALSE",
        "-o",
        "tcp.desegment_tcp_streams:FALSE",
    )
    text = run_tshark(capture, *CHECKSUM_OPTIONS, *no_analysis, *options, *columns)
    return pl.read_csv(text.encode(), separator="\t", infer_schema_length=None)


def read_streams(capture, stream_count, *options):
    """Return the payloads of the first `stream_count` connections, by sender and receiver."""
    follow_options = [
        part for number in range(stream_count) for part in ("-z", f"follow,tcp,raw,{number}")
    ]
    text, payloads = run_tshark(capture, "-q", *options, *follow_options), defaultdict(list)
    for first, second, body in re.findall(r"Node 0: (.*)\nNode 1: (.*)\n([^=]*)", text):
        for endpoints, pattern in (((first, second), r"^(\w+)$"), ((second, first), r"^\t(\w+)$")):
            if data := bytes.fromhex("".join(re.findall(pattern, body, re.MULTILINE))):
                payloads[endpoints].append(data)
    return dict(payloads)
