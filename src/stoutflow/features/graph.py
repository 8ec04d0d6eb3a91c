"""The communication graph of each time window, and seven features of each address in it.

An edge runs from client to server. A reply makes no edge of its own, or nearly every edge would be
mutual and in-degree would only repeat out-degree; its packets do count towards the weights.
"""

import numpy as np
import polars as pl

from stoutflow.features.centrality import IntArray, compute_node_features
from stoutflow.flows.attempts import estimate_reply_packets
from stoutflow.flows.schema import START_SECONDS

FEATURES = (
    "in_degree",  # clients that contacted it
    "out_degree",  # servers that it contacted
    "in_weight",  # packets received
    "out_weight",  # packets sent
    "betweenness",
    "clustering",
    "eigenvector",
)


def build_edges(flows: pl.DataFrame, window: float | None) -> pl.DataFrame:
    """One row per `window`, `src_ip` and `dst_ip`, with `src_packets` and `dst_packets`.

    `window` in the result is floor(start / window), or 0 throughout if there are no windows. Rows
    are in no set order, and the results for parts of a flow table can simply be concatenated.
    """
    index = (START_SECONDS / window).floor() if window else pl.lit(0)
    replies = estimate_reply_packets()
    return flows.group_by(index.cast(pl.Int64).alias("window"), "src_ip", "dst_ip").agg(
        src_packets=pl.coalesce("src_packets", pl.col("packets").fill_null(1) - replies)
        .clip(0)
        .sum(),
        dst_packets=replies.sum(),
    )


def compute_graph_features(edges: pl.DataFrame) -> pl.DataFrame:
    """`ip` and the seven FEATURES for the edges of one window, sorted by `ip`.

    Self-loops are ignored.
    """
    addresses, src, dst = rank_addresses(edges)
    packets = edges["src_packets"].to_numpy(), edges["dst_packets"].to_numpy()
    values = compute_node_features(src, dst, *packets, len(addresses))
    return pl.DataFrame({"ip": addresses, **dict(zip(FEATURES, values, strict=True))})


def rank_addresses(edges: pl.DataFrame) -> tuple[pl.Series, IntArray, IntArray]:
    """Return the sorted unique addresses as String, and the indices of `src_ip` and `dst_ip` in it.

    Sorting by text makes sampling and rounding independent of row order and category codes.
    """
    endpoints = pl.concat([edges["src_ip"], edges["dst_ip"]])
    if endpoints.dtype == pl.String:
        endpoints = endpoints.cast(pl.Categorical(pl.Categories.random()))
    codes = endpoints.to_physical().to_numpy()
    is_used = np.zeros(codes.max(initial=0) + 1, np.bool_)
    is_used[codes] = True
    used_codes = np.flatnonzero(is_used)
    addresses = pl.Series(used_codes, dtype=pl.UInt32).cat.to(endpoints.dtype).cast(pl.String)
    order = addresses.arg_sort().to_numpy()
    rank_by_code = np.empty(len(is_used), np.int64)
    rank_by_code[used_codes[order]] = np.arange(len(order))
    ranks = rank_by_code.take(codes)
    return addresses.gather(order), ranks[: edges.height], ranks[edges.height :]
