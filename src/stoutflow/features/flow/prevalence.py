"""Network-wide counts for each window: the only context that spans clients.

A flow's window is the time bucket of its start and the two adjacent buckets. Buckets are aligned to
the Unix epoch, so a feature means the same in a two-hour file as in a month of logs. As in stored
models, `pane` names the bucket: its index in a column, its length in a field.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from stoutflow.flows.addresses import get_subnet
from stoutflow.flows.direction import IS_ICMP
from stoutflow.flows.networks import LocalNetworks

BUCKET_SECONDS = 3600  # default bucket length in seconds; each model stores its own
_MIN_OBSERVED_SECONDS = 600.0  # rates over a shorter time would be noise
SERVER_PORT = pl.when(~IS_ICMP).then("dst_port").fill_null(0)
SUBNET_COLUMNS = ("network", "wide")  # a /24 or /48, and a /16 or /32
_BUCKET_KEY = pl.col("pane").cast(pl.UInt64, wrap_numerical=True)  # bucket 0 is adjacent to -1


def get_key_expressions(bucket_seconds: int) -> dict[str, pl.Expr]:
    """Return expressions for a flow's hashed client, server and service, its bucket and time."""
    return {
        "client": pl.col("src_ip").hash(),
        "server": pl.col("dst_ip").hash(),
        "service": (pl.col("proto").hash() + SERVER_PORT).hash(),
        "pane": pl.col("start").dt.epoch("s") // bucket_seconds,
        # Some exporters give only whole seconds, and a feature must mean the same for all.
        "time": pl.col("start").dt.epoch("s").cast(pl.Float64),
    }


def collect_observations(flows: pl.DataFrame, bucket_seconds: int) -> pl.DataFrame:
    """Return one row per client, server, service and bucket. Results can be concatenated."""
    groups = flows.select("dst_ip", **get_key_expressions(bucket_seconds)).group_by(
        "client", "server", "service", "pane"
    )
    return add_subnet_keys(
        groups.agg(pl.first("dst_ip"), first=pl.min("time"), last=pl.max("time"))
    )


def add_subnet_keys(table: pl.DataFrame) -> pl.DataFrame:
    """Replace `dst_ip` with hashes of its subnets, computed once per `server`."""
    # Stored models read `block`, a text prefix that can split a /48. For IPv4 they read `network`.
    prefix = pl.col("dst_ip").str.extract(r"^([^:]*:[^:]*:[^:]*)")
    servers = table.unique("server").select(
        "server",
        block=pl.when(prefix.is_not_null()).then(prefix.hash()),
        network=get_subnet(pl.col("dst_ip")).hash(),
        wide=get_subnet(pl.col("dst_ip"), wide=True).hash(),
    )
    return table.drop("dst_ip").join(servers, on="server", maintain_order="left")


@dataclass(frozen=True)
class NetworkPrevalence:
    """Client and server counts by server, subnet and service, for each window."""

    local: LocalNetworks
    pane: int
    client_counts: dict[str, pl.DataFrame]
    server_counts: dict[str, pl.DataFrame]
    buckets: pl.DataFrame  # columns: pane, observed (seconds in its window)
    one_way: bool = False  # the exporter logs each direction separately

    @classmethod
    def of(
        cls, flows: pl.DataFrame, local: LocalNetworks, bucket_seconds: int = BUCKET_SECONDS
    ) -> NetworkPrevalence:
        return cls.combine([collect_observations(flows, bucket_seconds)], local, bucket_seconds)

    @classmethod
    def combine(
        cls,
        parts: Iterable[pl.DataFrame],
        local: LocalNetworks,
        bucket_seconds: int,
        one_way: bool = False,
    ) -> NetworkPrevalence:
        observations = pl.concat(parts)
        buckets = observations.group_by("pane").agg(observed=pl.max("last") - pl.min("first"))
        buckets = (
            expand_to_windows(buckets)
            .group_by("pane")
            .agg(pl.sum("observed").clip(_MIN_OBSERVED_SECONDS))
        )
        client_counts = {
            column: _count_unique(observations, column, "client")
            for column in ("server", "block", "network", "service")
        }
        server_counts = {
            column: _count_unique(observations, column, "server") for column in SUBNET_COLUMNS
        }
        return cls(local, bucket_seconds, client_counts, server_counts, buckets, one_way)

    def get_client_counts(self, column: str, table: pl.DataFrame) -> pl.Series:
        """Count the clients of each row's `column`, such as "server", in the row's window."""
        return _get_counts(self.client_counts[column], column, table)

    def get_server_counts(self, column: str, table: pl.DataFrame) -> pl.Series:
        """Count the servers in each row's subnet, one of SUBNET_COLUMNS, in the row's window."""
        return _get_counts(self.server_counts[column], column, table)


def _get_counts(counts: pl.DataFrame, column: str, table: pl.DataFrame) -> pl.Series:
    lookup_keys = table.select(key=pl.col(column) + _BUCKET_KEY)
    matches = lookup_keys.join(counts, on="key", how="left", maintain_order="left")
    return matches["len"].fill_null(0).cast(pl.Int64)


def expand_to_windows(table: pl.DataFrame) -> pl.DataFrame:
    """Repeat each row for every bucket whose window contains it."""
    return pl.concat(table.with_columns(pl.col("pane") + step) for step in (-1, 0, 1))


def _count_unique(observations: pl.DataFrame, column: str, counted_column: str) -> pl.DataFrame:
    """Count by the sum of a hash and the bucket: one key groups and joins faster than two."""
    pair = (pl.col(column).hash() + pl.col(counted_column)).hash() + _BUCKET_KEY
    pairs = (
        observations.drop_nulls(column)
        .select(pair=pair, key=pl.col(column) + _BUCKET_KEY)
        .unique("pair")
    )
    expanded = pl.concat(pairs.select(pl.all() + step - 1) for step in range(3))
    return expanded.unique("pair").group_by("key").len()
