"""Link-layer metadata of a capture: encapsulation and MAC addresses. Numba is loaded lazily."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.flows.bpf import Framing
from stoutflow.flows.mac_observations import (
    MAC_OBSERVATION_SCHEMA,
    NO_MAC_OBSERVATIONS,
    SEEN_AS,
    merge_mac_observations,
)
from stoutflow.flows.schema import ACK, SYN
from stoutflow.meter.layout import DECODED, SECOND, UDP, PacketBlock, format_addresses
lazy from stoutflow.meter.decode import scan_encapsulation

_ETHERNET = 1
_MAC_WEIGHTS = 256 ** np.arange(5, -1, -1)
_CLIENT_FIELDS = ("time", "src_high", "src_low", "dst_high", "dst_low", "dst_mac", "src_mac")
ClientPackets = NDArray[np.int64]  # one row for each of _CLIENT_FIELDS, one column for each packet


def get_framing(block: PacketBlock) -> Framing:
    offsets = np.empty(len(block.packets), np.int64)
    count, tag_count, is_encapsulated, *flags = scan_encapsulation(
        block.data, block.packets, offsets
    )
    ip_headers = frozenset(divmod(value, 8) for value in set(offsets[:count].tolist()))
    return Framing(tag_count, is_encapsulated, ip_headers, *flags)


def select_client_packets(block: PacketBlock) -> ClientPackets:
    """Return the addresses of packets whose sender is certainly a client: SYNs and DNS queries."""
    packets = block.packets
    is_syn = packets["flags"] & (SYN | ACK) == SYN
    rows = packets.compress(is_syn | ((packets["proto"] == UDP) & (packets["dst_port"] == 53)))
    is_ethernet = (rows["link_type"] == _ETHERNET) & (rows["tunnels"] == 0)
    rows = rows.compress(is_ethernet & (rows["status"] == DECODED))
    macs = block.data[rows["frame"][:, None] + np.arange(12)].reshape(-1, 2, 6) @ _MAC_WEIGHTS
    return np.stack([*(rows[name] for name in _CLIENT_FIELDS[:-2]), *macs.T])


def build_mac_observations(batches: Sequence[ClientPackets]) -> pl.DataFrame:
    """Return MAC observations. Pass many `batches`: a call costs as much as decoding a block."""
    if not any(batch.size for batch in batches):
        return NO_MAC_OBSERVATIONS
    rows = pl.DataFrame(dict(zip(_CLIENT_FIELDS, np.hstack(batches), strict=True)))
    seconds = pl.Series(rows["time"].to_numpy() / SECOND)
    endpoints = pl.concat(
        rows.select(
            src_high=f"{side}_high",
            src_low=f"{side}_low",
            mac=f"{side}_mac",
            seen_as=pl.lit(role, SEEN_AS),
            time=seconds,
        )
        for side, role in (("src", "client"), ("dst", "server"))
    )
    # Aggregating the integers first leaves far fewer addresses to format.
    hourly = (
        endpoints.filter(pl.col("mac") > 0)
        .group_by("src_high", "src_low", "mac", "seen_as", hour=pl.col("time") // 3600)
        .agg(first=pl.min("time"), last=pl.max("time"))
    )
    words = {name: hourly[name].to_numpy() for name in ("src_high", "src_low")}
    hourly = hourly.with_columns(address=format_addresses(words, "src")).select(
        *MAC_OBSERVATION_SCHEMA
    )
    return merge_mac_observations([hourly.cast(MAC_OBSERVATION_SCHEMA)])
