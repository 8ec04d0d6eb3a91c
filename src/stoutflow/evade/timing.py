"""Evasions that change which flows exist, when or to where.

Each takes a flow table, a Boolean series that chooses the attacker's flows, and a generator. Other
flows and further columns stay as they are, and so does the order of rows. Flows that an attack
adds come last, and have no label.
"""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.features.flow.registry import MAX_OUTBREAK_HOSTS
from stoutflow.flows.direction import IS_ICMP, IS_LOOKUP, is_group_address
from stoutflow.flows.schema import LABELS

Attack = Callable[[pl.DataFrame, pl.Series, np.random.Generator], pl.DataFrame]

_COUNTERS = ("packets", "src_packets", "dst_packets", "src_bytes", "dst_bytes")
_POPULAR = 20  # servers
_FEWEST_PACKETS = 4  # in a piece: a connection needs about that many to open and say anything
_FRESH_BLOCKS = 1000 * 9999


def some_channels(flows: pl.DataFrame, chance: float, rng: np.random.Generator) -> pl.Series:
    """Chooses all flows from a host to a server, or none of them."""
    channel = flows.select(pl.struct("src_ip", "dst_ip").rank("dense") - 1).to_series()
    return pl.Series(rng.random(channel.n_unique()) < chance).gather(channel)


def jitter(
    flows: pl.DataFrame, chosen: pl.Series, rng: np.random.Generator, seconds: float = 120
) -> pl.DataFrame:
    """Start each flow up to `seconds` late."""
    delay = rng.uniform(0, seconds, flows.height)
    return _changed(flows, chosen, start=pl.col("start") + _lasting(pl.lit(delay)))


def slow_down(
    flows: pl.DataFrame, chosen: pl.Series, rng: np.random.Generator, keep: float = 0.25
) -> pl.DataFrame:
    """Make only the share `keep` of the flows."""
    return flows.filter(~chosen.fill_null(False) | pl.Series(rng.random(flows.height) < keep))


def cover_traffic(
    flows: pl.DataFrame, chosen: pl.Series, rng: np.random.Generator, moment: float = 1.0
) -> pl.DataFrame:
    """Start each flow within `moment` seconds of its host's nearest other flow, if it has one."""
    # A name lookup is no cover: the implant's own connections cause those.
    others = flows.filter(~chosen.fill_null(False) & ~IS_LOOKUP).select("src_ip", cover="start")
    own = flows.select("src_ip", "start").with_row_index().filter(chosen)
    found = own.sort("start").join_asof(
        others.sort("cover"),
        left_on="start",
        right_on="cover",
        by="src_ip",
        strategy="nearest",
        check_sortedness=False,
    )
    found = found.drop_nulls("cover").sort("index")
    starts = found.select(pl.col("cover") + _lasting(pl.lit(rng.uniform(0, moment, found.height))))
    return flows.with_columns(flows["start"].clone().scatter(found["index"], starts.to_series()))


def change_port(flows: pl.DataFrame, chosen: pl.Series, rng: np.random.Generator) -> pl.DataFrame:
    """Move each flow to the port that other flows of its protocol use most."""
    others = flows.filter(~chosen.fill_null(False) & ~IS_ICMP).drop_nulls("dst_port")
    usual = others.group_by("proto").agg(pl.col("dst_port").mode().min())
    port = flows.select("proto").join(usual, on="proto", how="left", maintain_order="left")
    return _changed(flows, chosen, dst_port=pl.coalesce(pl.lit(port["dst_port"]), "dst_port"))


def change_server(
    flows: pl.DataFrame, chosen: pl.Series, rng: np.random.Generator, servers: int = 8
) -> pl.DataFrame:
    """Spread each server's flows over fresh addresses, each in a neighbourhood of its own."""
    rows = (chosen & ~flows.select(is_group_address(pl.col("dst_ip"))).to_series()).arg_true()
    server = flows["dst_ip"].gather(rows).rank("dense").to_numpy().astype(np.int64)
    fresh = fresh_addresses(server * servers + rng.integers(servers, size=len(rows)))
    return flows.with_columns(flows["dst_ip"].clone().scatter(rows, fresh))


def fresh_addresses(numbers: NDArray[np.int64]) -> pl.Series:
    """An address for each number, in a /32 of its own in IPv6's unassigned 4000::/3."""
    block = pl.Series(numbers % _FRESH_BLOCKS)
    text = pl.format("{}:{}::1", 4000 + block // 9999, 1 + block % 9999)  # digits are hex digits
    return pl.select(text).to_series()


def add_decoys(flows: pl.DataFrame, chosen: pl.Series, rng: np.random.Generator) -> pl.DataFrame:
    """Within a second of each flow, its host also uses one of the most popular servers."""
    others = flows.filter(~chosen.fill_null(False) & ~IS_LOOKUP)
    own = flows.filter(chosen)
    others = others.filter(~pl.col("dst_ip").is_in(own["dst_ip"].unique().implode()))
    if others.is_empty():
        return flows
    servers = others.group_by("dst_ip").agg(pl.n_unique("src_ip")).sort("src_ip", "dst_ip")
    pages = others.filter(pl.col("dst_ip").is_in(servers["dst_ip"].tail(_POPULAR).implode()))
    decoys = pages[rng.integers(pages.height, size=own.height)].with_columns(
        own["src_ip"],
        start=pl.lit(own["start"]) + _lasting(pl.lit(rng.uniform(-1, 1, own.height))),
    )
    return _with_unlabelled(flows, decoys)


def spread_to_hosts(
    flows: pl.DataFrame,
    chosen: pl.Series,
    rng: np.random.Generator,
    hosts: int = MAX_OUTBREAK_HOSTS,
) -> pl.DataFrame:
    """Further hosts use the same servers and ports, once in each hour in which those are used."""
    key = ["dst_ip", "proto", "dst_port", "hour"]
    uses = flows.filter(chosen).with_columns(hour=pl.col("start").dt.truncate("1h"))
    uses = uses.unique(key, keep="first", maintain_order=True).drop("hour")
    copies = (uses.with_columns(src_ip=pl.lit(ip)) for ip in fresh_addresses(np.arange(hosts)))
    return _with_unlabelled(flows, pl.concat(copies))


def _with_unlabelled(flows: pl.DataFrame, added: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([flows, added.drop(LABELS)], how="diagonal")


def split_flows(
    flows: pl.DataFrame, chosen: pl.Series, rng: np.random.Generator, pieces: int = 4
) -> pl.DataFrame:
    """Send each flow as up to `pieces` shorter ones in a row, with the same totals."""
    most = (flows["packets"].fill_null(0) // _FEWEST_PACKETS).clip(1, pieces).to_numpy()
    counts = np.where(chosen.fill_null(False).to_numpy(), most, 1)
    rows = np.repeat(np.arange(flows.height), counts)
    count = pl.lit(counts[rows])
    place = pl.lit(np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows])
    new_port = pl.lit(rng.integers(49152, 65536, len(rows), np.uint16))
    shares = {name: (pl.col(name) + count - 1 - place) // count for name in _COUNTERS}
    shares["packets"] = pl.coalesce(
        shares["src_packets"] + shares["dst_packets"], shares["packets"]
    )
    return _changed(
        flows[rows],
        pl.Series(counts[rows] > 1),
        start=pl.col("start") + _lasting(pl.col("duration").fill_null(0) * place / count),
        duration=pl.col("duration") / count,
        src_port=pl.when((place > 0) & ~IS_ICMP).then(new_port).otherwise("src_port"),
        **shares,
    )


def _changed(flows: pl.DataFrame, chosen: pl.Series, **columns: pl.Expr) -> pl.DataFrame:
    return flows.with_columns(
        pl.when(chosen).then(value).otherwise(name).alias(name) for name, value in columns.items()
    )


def _lasting(seconds: pl.Expr) -> pl.Expr:
    return (seconds * 1e6).cast(pl.Int64).cast(pl.Duration("us"))
