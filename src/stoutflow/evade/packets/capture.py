"""A whole capture, with its TCP packets sorted into the connections to rewrite."""

import mmap
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.errors import InputError
from stoutflow.evade.packets.segments import FRAME, SEGMENT
from stoutflow.flows.direction import compute_direction_confidence
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.networks import Network, is_in_networks
from stoutflow.flows.schema import ACK, FIN, RST, SYN
from stoutflow.meter.layout import (
    BAD_RECORD,
    DECODED,
    TCP,
    UNSUPPORTED_LINK,
    PacketBlock,
    Rows,
    format_addresses,
)
from stoutflow.meter.packets import packets_of

# These keep a rewrite to a few gigabytes of working file and of memory.
MAX_BYTES = 2 * 2**30
MAX_PACKETS = 10_000_000

SOURCE, DESTINATION = ("src_high", "src_low", "src_port"), ("dst_high", "dst_low", "dst_port")
_HEADERS = (*SOURCE, *DESTINATION, "time", "seq", "ack", "flags", "fragment")
_NFLOG = 239
_SNAP_HEADER = (0xAA, 0xAA, 0x03)


@dataclass(frozen=True)
class Capture:
    data: mmap.mmap  # of a working file that has no name
    frames: Rows  # of FRAME, in file order
    tcp: pl.DataFrame  # the headers of TCP packets by time, each with its `frame` number


def refuse_beyond_limits(source: Path, packets: int, size: int = 0) -> None:
    if packets > MAX_PACKETS or size > MAX_BYTES:
        raise InputError(
            f"{source}: a rewrite holds at most {MAX_BYTES / 2**30:g} GiB and {MAX_PACKETS:,} "
            "packets, new ones included; split the capture with editcap -c"
        )


def load_capture(source: Path, ledger: Ledger) -> Capture:
    try:
        with tempfile.TemporaryFile(prefix="stoutflow-") as file:
            frames, tcp = _read_into(file, source, ledger)
            file.write(b"\0")  # an empty file cannot be mapped
            file.flush()
            return Capture(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), frames, tcp)
    except OSError as error:
        raise InputError(
            f"cannot write working files ({error}): set TMPDIR to a folder with more room"
        ) from error


def _read_into(file: IO[bytes], source: Path, ledger: Ledger) -> tuple[Rows, pl.DataFrame]:
    frames, tcp, count = [np.empty(0, FRAME)], [], 0
    for block in packets_of([source], ledger):
        unreadable = block.packets["status"] == BAD_RECORD
        ledger.skip("a bad length or interface", int(unreadable.sum()))
        rows = block.packets[~unreadable]
        if rows["bad_time"].any():
            ledger.warn(f"{source}: packets with impossible times take that of the packet before.")
        for link in np.unique(rows["link_type"][rows["status"] == UNSUPPORTED_LINK]):
            ledger.warn(f"{source}: link type {link} is not supported; its packets are copied.")
        is_tcp = (
            (rows["status"] == DECODED)
            & (rows["proto"] == TCP)
            & (rows["tcp_header"] >= 20)
            & (rows["transport"] + 20 <= rows["frame"] + rows["captured"])
            & (rows["transport"] + rows["tcp_header"] <= rows["ip"] + rows["ip_length"])
        )
        frames.append(_frames(block, rows, is_tcp, file.tell()))
        headers = {name: rows[name][is_tcp] for name in _HEADERS}
        tcp.append(pl.DataFrame({"frame": count + np.flatnonzero(is_tcp), **headers}))
        file.write(block.data.data)
        count += len(rows)
        refuse_beyond_limits(source, count, file.tell())
    by_time = pl.concat(tcp).sort("time", maintain_order=True) if tcp else pl.DataFrame()
    return np.concatenate(frames), by_time


def _frames(block: PacketBlock, rows: Rows, is_tcp: NDArray[np.bool_], start: int) -> Rows:
    frames = np.zeros(len(rows), FRAME)
    frames["time"], frames["link"] = rows["time"], rows["link_type"]
    frames["start"] = start + rows["frame"].astype(np.int64)
    frames["captured"], frames["wire"] = rows["captured"], rows["wire"]
    frames["ip"], frames["tcp"] = rows["ip"] - rows["frame"], rows["transport"] - rows["frame"]
    frames["data"], frames["size"] = frames["tcp"] + rows["tcp_header"], rows["payload_length"]
    # NFLOG and 802.3 with SNAP state the packet's length in headers of their own.
    before_ip = block.data.take(rows["ip"][:, None] + np.arange(-8, -5), mode="clip")
    frames["editable"] = (
        is_tcp
        & (rows["tunnels"] == 0)
        & (rows["transport"] - rows["ip"] == np.where(rows["version"] == 4, 20, 40))
        & (rows["link_type"] != _NFLOG)
        & ~((frames["ip"] >= 22) & (before_ip == _SNAP_HEADER).all(axis=1))
    )
    return frames


def chosen_segments(capture: Capture, hosts: Sequence[Network], unchanged: Counter[str]) -> Rows:
    """The segments to rewrite, connection by connection. The others are counted in `unchanged`."""
    if capture.tcp.is_empty():
        return np.empty(0, SEGMENT)
    packets = _connections(capture.tcp)
    openers = _clients(packets.filter("opens"))
    connection = packets["opens"].cum_sum() - 1
    wanted = (
        is_in_networks(openers["client"], hosts) if hosts else openers["client"].is_not_null()
    ).gather(connection)
    # Later fragments name no ports, so they could not move with the first.
    fragmented = packets.select((pl.col("fragment") > 0).any().over(connection)).to_series()
    unchanged["of other clients"] += int((~wanted).sum())
    unchanged["of connections with IP fragments"] += int((wanted & fragmented).sum())
    packets = packets.with_columns(
        from_client=pl.col("upward") == openers["client_upward"].gather(connection)
    ).filter(wanted & ~fragmented)

    segments = np.zeros(len(packets), SEGMENT)
    for name in ("time", "frame", "seq", "ack", "flags", "from_client", "opens"):
        segments[name] = packets[name].to_numpy()
    segments["reuses"][1:] = np.diff(packets["pair"].to_numpy()) == 0
    segments["size"] = capture.frames["size"][segments["frame"]]
    return segments


def _connections(tcp: pl.DataFrame) -> pl.DataFrame:
    """Group by the `pair` of ends, and mark the packet that `opens` each connection."""
    upward = pl.lit(True)
    for src, dst in zip(SOURCE, DESTINATION, strict=True):
        upward = (pl.col(src) < pl.col(dst)) | ((pl.col(src) == pl.col(dst)) & upward)
    ends = [
        pl.when("upward").then(this).otherwise(other)
        for this, other in zip(SOURCE + DESTINATION, DESTINATION + SOURCE, strict=True)
    ]
    pair, flags, seq = pl.col("pair"), pl.col("flags"), pl.col("seq")
    asks = flags & (SYN | ACK | FIN | RST) == SYN
    asked_before = pl.when(asks).then(seq).forward_fill().shift().over(pair)
    return (
        tcp.with_columns(upward=upward)
        .with_columns(pair=pl.col("frame").first().over(ends))
        .sort("pair", maintain_order=True)
        .with_columns(opens=pair.ne_missing(pair.shift()) | (asks & seq.ne_missing(asked_before)))
    )


def _clients(openers: pl.DataFrame) -> pl.DataFrame:
    """Each connection's client, by the rule that the flow table follows."""
    rows = openers.select(*SOURCE, *DESTINATION).to_numpy(structured=True)
    ends = openers.with_columns(
        src_ip=format_addresses(rows, "src"),
        dst_ip=format_addresses(rows, "dst"),
        proto=pl.lit("tcp"),
        src_flags="flags",
        dst_flags=pl.lit(0),
        opened=False,
        one_way=False,
    )
    answers = pl.col("flags") & (SYN | ACK) == SYN | ACK
    from_client = (compute_direction_confidence() >= 0) & ~answers
    return ends.select(
        client=pl.when(from_client).then("src_ip").otherwise("dst_ip"),
        client_upward=pl.col("upward") == from_client,
    )
