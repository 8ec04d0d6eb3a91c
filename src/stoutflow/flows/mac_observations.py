"""When each address was observed with each MAC address."""

from collections.abc import Iterable

import polars as pl

from stoutflow.flows.direction import is_group_address
from stoutflow.flows.encoding import decode_text
from stoutflow.flows.schema import START_SECONDS, conform_to_schema

# A DHCP server leased the address, or it was the client's or the server's in a frame.
SEEN_AS = pl.Enum(["lease", "client", "server"])
MAC_OBSERVATION_SCHEMA = pl.Schema(
    {
        "address": pl.String(),
        "mac": pl.UInt64(),
        "seen_as": SEEN_AS,
        "first": pl.Float64(),  # seconds; `first` and `last` are in the same clock hour
        "last": pl.Float64(),
    }
)
NO_MAC_OBSERVATIONS = pl.DataFrame(schema=MAC_OBSERVATION_SCHEMA)
LOCATED_MAC_SCHEMA = {**MAC_OBSERVATION_SCHEMA, "sensor": pl.String(), "zone": pl.String()}
# This many addresses in an hour identify a router, which may have the whole Internet behind it.
_MAX_ADDRESSES_PER_HOUR = 8


def parse_mac_address(text: pl.Expr) -> pl.Expr:
    """Parse one MAC address in any usual notation. Anything else gives null."""
    digits = text.str.replace_all(r'[-:.\[\]" ]', "")
    number = digits.str.to_integer(base=16, strict=False)
    return pl.when(digits.str.len_bytes() == 12, number > 0).then(number).cast(pl.UInt64)


def build_mac_observations(rows: pl.DataFrame) -> pl.DataFrame:
    """Build them from rows of `address`, `mac`, `seen_as` and `time`."""
    rows = rows.drop_nulls(["address", "mac", "time"]).with_columns(first="time", last="time")
    return merge_mac_observations([rows])


def extract_mac_observations(records: pl.DataFrame) -> pl.DataFrame:
    if "src_mac" not in records or not records["src_mac"].count():
        return merge_mac_observations([])
    endpoints = (
        records.group_by("sensor", "zone", address=f"{end}_ip", mac=f"{end}_mac", hour=hour)
        .agg(first=START_SECONDS.min(), last=START_SECONDS.max(), seen_as=pl.lit(role))
        .drop_nulls("mac")
        for end, role in (("src", "client"), ("dst", "server"))
        for hour in [START_SECONDS // 3600]
    )
    return merge_mac_observations(endpoints)


def merge_mac_observations(tables: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return LOCATED_MAC_SCHEMA, with one row for each sensor, address, MAC address and hour."""
    empty = pl.DataFrame(schema=LOCATED_MAC_SCHEMA)
    rows = pl.concat(
        [empty, *(conform_to_schema(decode_text(t), LOCATED_MAC_SCHEMA) for t in tables)]
    )
    if rows.is_empty():
        return empty
    address, key = pl.col("address"), ("mac", "seen_as", "hour", "sensor", "zone")
    rows = rows.with_columns(hour=pl.col("first") // 3600)
    rows = rows.group_by("address", *key).agg(pl.min("first"), pl.max("last"))
    rows = rows.filter(~is_group_address(address), ~address.is_in(["0.0.0.0", "::"]))
    rank = pl.int_range(pl.len()).over(key)
    rows = rows.sort("first", "address").filter(rank < _MAX_ADDRESSES_PER_HOUR)
    return rows.select(*LOCATED_MAC_SCHEMA)
