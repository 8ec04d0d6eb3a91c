"""Features of a single flow: the sizes that padding can raise, their ratios, and AppCon's set."""

from typing import NamedTuple

import polars as pl

from stoutflow.flows.direction import IS_ICMP
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.schema import get_frame_bytes

RAW_SIZES = ("duration", "sent", "received", "packets")


class Ratio(NamedTuple):
    """sum(over) / (sum(under) + offset), in float64. Each term is a raw size.

    It is non-decreasing in `over` and non-increasing in `under`, so its bounds over a box of raw
    values lie at two corners. `offset` keeps it finite.
    """

    over: tuple[str, ...]
    under: tuple[str, ...] = ()
    offset: float = 1.0


DERIVED_SIZES = {
    "bytes": Ratio(("sent", "received")),
    "bytes_per_second": Ratio(("sent", "received"), ("duration",), 0.001),
    "bytes_per_packet": Ratio(("sent", "received"), ("packets",), 0.001),
    "packets_per_second": Ratio(("packets",), ("duration",), 0.001),
    "sent_per_received": Ratio(("sent",), ("received",)),
}


def select_raw_sizes() -> list[pl.Expr]:
    """Return expressions for `RAW_SIZES`: seconds, frame bytes each way, and packets. Null is 0."""
    values = (pl.col("duration"), get_frame_bytes("src"), get_frame_bytes("dst"), pl.col("packets"))
    return [
        value.fill_null(0).cast(pl.Float64).alias(name)
        for name, value in zip(RAW_SIZES, values, strict=True)
    ]


def add_derived_sizes(features: pl.DataFrame) -> pl.DataFrame:
    """Add or recompute the `DERIVED_SIZES` columns from the `RAW_SIZES` columns."""
    return features.with_columns(
        (
            sum(map(pl.col, over), pl.lit(0.0)) / (sum(map(pl.col, under), pl.lit(0.0)) + offset)
        ).alias(name)
        for name, (over, under, offset) in DERIVED_SIZES.items()
    )


APPCON_SIZES = (*RAW_SIZES, *DERIVED_SIZES)
APPCON_NUMERIC = (
    "src_local",
    "dst_local",
    "src_port",
    "dst_port",
    "two_way",
    "src_tos",
    "dst_tos",
    *APPCON_SIZES,
)
APPCON_CATEGORICAL = ("state", "proto", "src_port_type", "dst_port_type")
APPCON_FEATURES = (*APPCON_NUMERIC, *APPCON_CATEGORICAL)  # Table 3 of the paper

_MISSING = -1  # 0 is a valid port and type of service
_MIN_REGISTERED_PORT, _MIN_DYNAMIC_PORT = 1024, 49152  # IANA's port ranges


def compute_appcon_features(flows: pl.DataFrame, local: LocalNetworks) -> pl.DataFrame:
    """Return AppCon's features, except those that `with_derived` adds."""
    # Only Argus writes a direction. It marks answered flows as two-way, except those of TCP.
    is_answered = (pl.col("proto") != "tcp") & (pl.col("outcome") != "unanswered")
    return flows.select(
        *(local.holds(flows[f"{end}_ip"]).alias(f"{end}_local") for end in ("src", "dst")),
        pl.col("src_port", "dst_port", "src_tos", "dst_tos").cast(pl.Int32).fill_null(_MISSING),
        *select_raw_sizes(),
        "proto",
        two_way=pl.coalesce(pl.col("direction").str.contains("<.*>"), is_answered),
        state=pl.coalesce("state", pl.col("outcome").cast(pl.String)),
        src_port_type=_classify_port(pl.col("src_port")),
        dst_port_type=_classify_port(pl.col("dst_port")),
    )


def _classify_port(port: pl.Expr) -> pl.Expr:
    return (
        pl.when(IS_ICMP | port.is_null())
        .then(pl.lit("none"))
        .when(port < _MIN_REGISTERED_PORT)
        .then(pl.lit("well-known"))
        .when(port < _MIN_DYNAMIC_PORT)
        .then(pl.lit("registered"))
        .otherwise(pl.lit("dynamic"))
    )
