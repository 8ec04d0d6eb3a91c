"""Captures loaded as flows, with the packets of each TCP connection."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from stoutflow.errors import InputError
from stoutflow.execution.flows import sort_flows_by_time
from stoutflow.features.asnm.metrics import PACKET_SCHEMA, compute_packet_features
from stoutflow.files.inputs import Input, expand_inputs
from stoutflow.flows.direction import IS_TCP
from stoutflow.flows.join import join_records
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import ETHERNET_HEADER
from stoutflow.meter.duplicates import DuplicateDetector
from stoutflow.meter.layout import (
    DECODED,
    LATER_FRAGMENT,
    TCP,
    Rows,
    format_addresses,
    is_capture_file,
)
from stoutflow.meter.packets import packets_of
from stoutflow.read.reader import read_records, resolve_inputs

_NEIGHBOUR_FEATURES = ("CntOfOldFlows", "CntOfNewFlows")
FEATURES = (
    *compute_packet_features(pl.DataFrame(schema=PACKET_SCHEMA), 0).columns,
    *_NEIGHBOUR_FEATURES,
)

_BATCH_SIZE = 10_000  # connections, whose features take 60 MB
_FLOW_KEY = ("start", "src_ip", "src_port", "dst_ip", "dst_port", "proto")
_NEIGHBOUR_INTERVAL = pl.duration(minutes=5)  # as in the paper
# All packets are in memory, at about 150 bytes each during the sort.
MAX_PACKET_COUNT = 20_000_000
_HEADER_FIELDS = ("time", "src_port", "dst_port", "datagram", "fragment", "flags", "tcp_header")


class Recording:
    """The meter defines the flows; each packet is then assigned to its flow."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = tuple(files)
        self.flows = sort_flows_by_time(join_records(read_records(files, Ledger())))

    def find_row_indices(self, flows: pl.DataFrame) -> pl.Series:
        """Return the indices of `flows` in `self.flows`."""
        indexed = self.flows.select(_FLOW_KEY).with_row_index("row").unique(_FLOW_KEY, keep="first")
        matches = flows.select(_FLOW_KEY).join(
            indexed, on=_FLOW_KEY, how="left", nulls_equal=True, maintain_order="left"
        )
        return matches["row"]

    def features(self, rows: pl.Series, names: Sequence[str] = FEATURES) -> pl.DataFrame:
        """Return the features `names` of the TCP connections at `rows` of `self.flows`."""
        batches = range(0, max(len(rows), 1), _BATCH_SIZE)
        return pl.concat(
            self._compute_batch(rows.slice(offset, _BATCH_SIZE)).select(names) for offset in batches
        )

    def attach(self, flows: pl.DataFrame, names: Sequence[str] = FEATURES) -> pl.DataFrame:
        """Add the features `names` to `flows` of these captures; null unless a flow is TCP."""
        is_tcp = flows.select(IS_TCP).to_series()
        features = self.features(self.find_row_indices(flows.filter(is_tcp)), names)
        indices = pl.select(pl.when(is_tcp).then(is_tcp.cum_sum().cast(pl.Int64) - 1)).to_series()
        return flows.hstack(features.select(pl.all().gather(indices)))

    def tables(self, flows: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the TCP connections in `flows` with all features, in at least one batch."""
        tcp = flows.filter(IS_TCP)
        rows = self.find_row_indices(tcp)
        for offset in range(0, max(tcp.height, 1), _BATCH_SIZE):
            batch = slice(offset, offset + _BATCH_SIZE)
            yield tcp[batch].hstack(self._compute_batch(rows[batch]))

    @cached_property
    def _segments(self) -> pl.DataFrame:
        return _read_segments(self.files, self.flows)

    @cached_property
    def _neighbour_counts(self) -> pl.DataFrame:
        return _count_neighbours(self.flows)

    def _compute_batch(self, rows: pl.Series) -> pl.DataFrame:
        connection_ids, requested = self._segments["connection"].to_numpy(), rows.to_numpy()
        starts = np.searchsorted(connection_ids, requested)
        sizes = np.searchsorted(connection_ids, requested, side="right") - starts
        indices = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        packets = self._segments[indices].with_columns(
            connection=np.repeat(np.arange(len(rows)), sizes)
        )
        return compute_packet_features(packets, len(rows)).hstack(self._neighbour_counts[rows])


def connections(inputs: str | Path | Sequence[str | Path]) -> pl.DataFrame:
    """Return one row per TCP connection of the captures, in time order: its flow and features."""
    with spool_pipes([inputs] if isinstance(inputs, str | Path) else inputs) as names:
        recording = Recording(resolve_capture_files(names))
        return pl.concat(recording.tables(recording.flows))


def _count_neighbours(flows: pl.DataFrame) -> pl.DataFrame:
    """Count TCP connections between each flow's hosts just before its start and after its end."""
    start, endpoints = pl.col("start"), ("src_ip", "dst_ip")
    end = start + pl.duration(microseconds=(pl.col("duration") * 1e6).round().cast(pl.Int64))
    pair = pl.struct(low=pl.min_horizontal(endpoints), high=pl.max_horizontal(endpoints))
    rows = flows.select(start, tcp=IS_TCP, end=end, pair=pair.rank("dense"))
    starts = rows.filter("tcp").sort("start")
    starts = starts.select("pair", time=start, cumulative_count=pl.cum_count("start").over("pair"))

    def count_starts(timestamp: pl.Expr, inclusive: bool) -> pl.Series:
        queries = rows.select("pair", time=timestamp).with_row_index().sort("time")
        matches = queries.join_asof(
            starts, on="time", by="pair", allow_exact_matches=inclusive, check_sortedness=False
        )
        return matches.sort("index")["cumulative_count"].fill_null(0).cast(pl.Float64)

    end = pl.col("end")
    earlier = count_starts(start, False) - count_starts(start - _NEIGHBOUR_INTERVAL, False)
    later = count_starts(end + _NEIGHBOUR_INTERVAL, True) - count_starts(end, True)
    return pl.DataFrame(dict(zip(_NEIGHBOUR_FEATURES, (earlier, later), strict=True)))


def _read_segments(files: Sequence[Path], flows: pl.DataFrame) -> pl.DataFrame:
    """Return PACKET_SCHEMA by connection and time; `connection` indexes the sorted `flows`."""
    tcp_flows = flows.with_row_index("connection").filter(IS_TCP)
    if (packet_count := int(tcp_flows["packets"].sum())) > MAX_PACKET_COUNT:
        raise InputError(
            f"{packet_count:,} TCP packets are more than the {MAX_PACKET_COUNT:,} that ASNM"
            " features take at once: give fewer captures, or split them"
        )
    if tcp_flows.is_empty():
        return pl.DataFrame(schema=PACKET_SCHEMA)
    tcp_flows = tcp_flows.with_columns(pl.col("src_ip", "dst_ip").hash()).select(
        "connection",
        key=_hash_endpoint("src") + _hash_endpoint("dst"),
        client=_hash_endpoint("src"),
        start_time=pl.col("start").dt.epoch("us"),
    )
    blocks = map(DuplicateDetector().mark, packets_of(files))
    return (
        _fill_fragment_ports(pl.concat(_extract_tcp_headers(block.packets) for block in blocks))
        .with_columns(
            key=_hash_endpoint("src") + _hash_endpoint("dst"), sender=_hash_endpoint("src")
        )
        .drop("src_ip", "dst_ip", "src_port", "dst_port", "datagram", "fragment")
        .sort("time", maintain_order=True)
        .join_asof(
            tcp_flows, left_on="time", right_on="start_time", by="key", check_sortedness=False
        )
        .drop_nulls("connection")
        .with_columns(
            seconds=(pl.col("time") - pl.col("start_time")) / 1e6,
            outbound=pl.col("sender") == pl.col("client"),
            # Independent of the link type and its padding, as in the ASNM tables.
            length=pl.col("ip_length") + ETHERNET_HEADER,
            header_words=pl.col("tcp_header") // 4,
            payload="payload_length",
        )
        .select(*PACKET_SCHEMA)
        .cast(PACKET_SCHEMA)
        .sort("connection", maintain_order=True)
    )


def _hash_endpoint(name: str) -> pl.Expr:
    """Combine the hashed address and the port of "src" or "dst"."""
    return (pl.col(f"{name}_ip") + pl.col(f"{name}_port").fill_null(0).cast(pl.UInt64)).hash()


def _extract_tcp_headers(rows: Rows) -> pl.DataFrame:
    rows = rows[(rows["status"] == DECODED) & (rows["proto"] == TCP)]
    ports = pl.col("src_port", "dst_port")
    fields = {name: rows[name].copy() for name in (*_HEADER_FIELDS, "ip_length", "payload_length")}
    return pl.DataFrame(fields).with_columns(
        *(format_addresses(rows, end).hash() for end in ("src", "dst")),
        pl.col("time") // 1000,
        pl.when(ports >= 0).then(ports),
    )


def _fill_fragment_ports(packets: pl.DataFrame) -> pl.DataFrame:
    """Give each later fragment the ports of its datagram's first fragment."""
    is_later, ports = pl.col("fragment") == LATER_FRAGMENT, ("src_port", "dst_port")
    later_fragments = packets.with_row_index().filter(is_later).drop(ports).sort("time")
    if later_fragments.is_empty():
        return packets
    first_fragments = packets.filter(pl.col("fragment") > 0, ~is_later).select(
        "time", "datagram", *ports
    )
    matches = later_fragments.join_asof(
        first_fragments.sort("time"),
        on="time",
        by="datagram",
        strategy="nearest",
        check_sortedness=False,
    ).sort("index")
    return packets.with_columns(
        packets[port].scatter(matches["index"], matches[port]) for port in ports
    )


InputNames = Sequence[str | Path]


@contextmanager
def spool_pipes(inputs: InputNames) -> Iterator[list[str | Path]]:
    """Yield `inputs`, with standard input and other pipes replaced by temporary copies."""
    with tempfile.TemporaryDirectory(prefix="stoutflow-") as directory:
        yield [
            _copy_if_pipe(name, Path(directory, str(index))) for index, name in enumerate(inputs)
        ]


def resolve_capture_files(inputs: InputNames) -> list[Path]:
    """Return the files of `inputs`. Raise InputError unless all are captures."""
    if not inputs:
        raise InputError("ASNM features need packet captures; a flow table will not do")
    if any(item.size is None for item in expand_inputs(inputs)):
        raise InputError("packet features need capture files: a pipe can be read only once")
    files = resolve_inputs(inputs)
    for file in files:
        if not is_capture_file(Input(file)):
            raise InputError(
                f"{file.name}: not a packet capture. ASNM features need pcap or pcapng; a flow"
                " log will not do"
            )
    if not files:
        raise InputError(f"{', '.join(map(str, inputs[:3]))}: no pcap or pcapng capture")
    return files


def are_captures(inputs: InputNames) -> bool:
    try:
        return bool(resolve_capture_files(inputs))
    except InputError:
        return False


def _copy_if_pipe(name: str | Path, directory: Path) -> str | Path:
    path = None if name == "-" else Path(name)
    if path and not (path.is_fifo() or path.is_char_device()):
        return name
    copy = directory / (path.name if path else "standard input")
    try:
        directory.mkdir()
        stream = path.open("rb") if path else nullcontext(sys.stdin.buffer)
        with stream as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
    except OSError as error:
        raise InputError(
            f"cannot copy {copy.name} to a working file ({error.strerror}); TMPDIR sets the folder"
        ) from error
    return copy
