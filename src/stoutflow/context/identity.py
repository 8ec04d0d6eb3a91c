"""Which machine had an address at a time, from DHCP leases and MAC addresses."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from stoutflow.flows.addresses import get_subnet
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.zones import ZONE_SEPARATOR

_ADDRESS, _FIRST = pl.col("address"), pl.col("first")
_TENURES = {"address": pl.String, "since": pl.Float64, "until": pl.Float64, "host": pl.String}
_EARLY = 2.0  # seconds by which a machine's first flow may be dated before its lease
_HANDOVER = 60.0  # seconds for which it may go on using its old address
_MOST_MOVES_A_DAY = 4


@dataclass(frozen=True)
class HostIdentityMap:
    """Those that had several addresses. Each is known by one of them, as its `host`."""

    # An address is a machine's from its first sighting until another machine's.
    tenures: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_TENURES))

    def __bool__(self) -> bool:
        return not self.tenures.is_empty()

    @classmethod
    def of(
        cls, sightings: pl.DataFrame, local: LocalNetworks, named: Collection[str] = ()
    ) -> HostIdentityMap:
        """A machine is known by one of the `named` addresses if it had any."""
        if sightings.is_empty():
            return cls()
        rows = _of_hosts(sightings, local).sort("address", "first", "mac")
        rows = rows.filter(pl.struct("address", "mac").rle_id().is_first_distinct())
        rows = rows.with_columns(since=_FIRST - _EARLY)
        rows = rows.with_columns(until=pl.col("since").shift(-1).over("address"))
        moved = pl.n_unique("address").over("mac") > 1
        rows = rows.with_columns(moved=moved).filter(pl.col("moved").any().over("address"))
        if rows.is_empty():
            return cls()
        hosts = pl.col("mac").replace_strict(_hosts(rows, named), return_dtype=pl.String)
        return cls(rows.select("address", "since", "until", host=hosts).sort("since"))

    @cached_property
    def _hosts(self) -> frozenset[str]:
        return frozenset(self.tenures["host"])

    def at(self, rows: pl.DataFrame, column: str, seconds: pl.Expr) -> pl.Series:
        """The host that had each row's address at its time. Works on any table that has both."""
        asked = rows.select(address=column, time=seconds).with_row_index("row")
        moving = asked.filter(_ADDRESS.is_in(self.tenures["address"].implode())).sort("time")
        moving = moving.cast({"address": pl.String})
        found = moving.join_asof(
            self.tenures, left_on="time", right_on="since", by="address", check_sortedness=False
        )
        found = found.drop_nulls("host").sort("row")
        return rows[column].clone().scatter(found["row"], found["host"].cast(rows[column].dtype))

    def map_endpoints(self, rows: pl.DataFrame, seconds: pl.Expr) -> pl.DataFrame:
        """Replace the endpoints by their hosts, and keep them as `logged_src` and `logged_dst`."""
        if not self:
            return rows
        hosts = (self.at(rows, end, seconds) for end in ("src_ip", "dst_ip"))
        return rows.with_columns(*hosts, logged_src="src_ip", logged_dst="dst_ip")

    def map_name_clients(self, names: pl.DataFrame) -> pl.DataFrame:
        """Replace the clients of hostname rows by their hosts. A row may span a lease change."""
        if not self:
            return names
        ends = (names.with_columns(self.at(names, "src_ip", pl.col(t))) for t in ("first", "last"))
        return pl.concat(ends).unique(maintain_order=True)

    def addresses(self, host: str, first: float, last: float) -> tuple[str, ...]:
        """Those that were the host's between two times, oldest first."""
        if host not in self._hosts:
            return (host,)
        overlaps = (pl.col("since") <= last) & (pl.col("until") > first).fill_null(True)
        held = self.tenures.filter(overlaps, host=host)["address"]
        return tuple(held.unique(maintain_order=True)) or (host,)


def _of_hosts(sightings: pl.DataFrame, local: LocalNetworks) -> pl.DataFrame:
    """The leases, and the clients' sightings but for those with a router's MAC address."""
    role = pl.col("seen_as")
    rows = sightings.with_columns(local=local.holds(sightings["address"]))
    rows = rows.filter(~_ADDRESS.str.contains(r"^(169\.254\.|fe80:)"))
    leases = rows.filter("local", role == "lease").sort("first")
    leases = leases.filter(~pl.col("mac").is_in(_shared(leases).implode()))
    clients = rows.filter(role == "client").sort("first")
    leased = clients.join_asof(
        leases.select("address", "first", holder="mac"),
        on="first",
        by="address",
        tolerance=3600,
        check_sortedness=False,
    )
    networks = get_subnet(_ADDRESS, wide=True).filter(~_ADDRESS.str.contains(":")).n_unique()
    routers = [
        rows.filter(role != "lease", ~pl.col("local"))["mac"],
        leased.filter(pl.col("holder") != pl.col("mac"))["mac"],
        clients.group_by("mac").agg(networks=networks).filter(pl.col("networks") > 1)["mac"],
        _shared(clients),
    ]
    return pl.concat([leases, clients.filter(~pl.col("mac").is_in(pl.concat(routers).implode()))])


def _shared(rows: pl.DataFrame) -> pl.Series:
    """MAC addresses that stand for several machines, from sightings in time order.

    A machine starts its connections from one address at a time, in each scope (RFC 6724).
    """
    scope = ("mac", _ADDRESS.str.contains(":").alias("v6"), _ADDRESS.str.contains("^f[cd]"))
    rows = rows.with_columns(
        moves=(_ADDRESS.shift() != _ADDRESS).over(scope),
        overlaps=(pl.col("last").cum_max().shift() - _HANDOVER > _FIRST).over(scope),
    )
    restless = pl.sum("moves").over(*scope, _FIRST // 86400) > _MOST_MOVES_A_DAY
    return rows.filter(pl.col("overlaps") | restless)["mac"]


def _hosts(tenures: pl.DataFrame, named: Collection[str]) -> dict[int, str]:
    """Each machine's earliest address that no other is known by. IPv4 comes first."""
    bare_address = _ADDRESS.str.replace(f"{ZONE_SEPARATOR}.*", "")
    unnamed = ~bare_address.is_in(pl.Series(list(named), dtype=pl.String).implode())
    choices = tenures.sort(unnamed, _ADDRESS.str.contains(":"), "since", "address")
    machines = choices.group_by("mac").agg("address", pl.first("moved"), pl.min("since"))
    hosts, taken = dict[int, str](), set[str]()
    # One that had a single address has no choice, so it goes first.
    for mac, addresses, *_ in machines.sort("moved", "since", "mac").iter_rows():
        hosts[mac] = next((ip for ip in addresses if ip not in taken), addresses[0])
        taken.add(hosts[mac])
    return hosts
