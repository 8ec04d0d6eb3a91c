"""Hosts with anomalous graph features (Chowdhury et al., 2017).

Addresses with a single edge are filtered out, the rest are clustered on a self-organising map,
the largest cluster is assumed to be benign, and the others are inspected in ascending size.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.features.centrality import FloatArray, IntArray, compute_node_features
from stoutflow.features.graph import FEATURES, rank_addresses

# A map allocates cells by point density, so trained on every address it splits the majority and no
# cluster dominates. Addresses that quantize to the same point therefore train it only once.
_QUANTIZATION_STEPS = 14
# Degrees, weights and betweenness span orders of magnitude. On a linear scale, a host with 200
# servers lies within 2% of the majority if a hub has 10,000, and the largest cell can absorb it. So
# they are quantized by their square roots. Logarithms would split the majority.
_HEAVY_TAILED = slice(FEATURES.index("betweenness") + 1)
_MAX_TRIMMED_SHARE = 0.05  # of the largest cluster's addresses

_OUTLIER_SCHEMA = pl.Schema(
    {
        "ip": pl.String(),
        "windows_flagged": pl.Int64(),
        "windows_present": pl.Int64(),
        "first_seen": pl.Float64(),  # start of the first flagged window, in seconds
        "last_seen": pl.Float64(),  # end of the last flagged window
        "cluster_size": pl.Int64(),  # the minimum; the next columns describe that window
        "addresses": pl.Int64(),
        **dict.fromkeys(FEATURES[:4], pl.Int64()),
        **dict.fromkeys(FEATURES[4:], pl.Float64()),
        "standout": pl.String(),
        "apart": pl.Float64(),  # maximum ratio of out_degree to the local hosts' 90th percentile
    }
)

_TIE_TOLERANCE = 1e-11  # of squared distances; far above their rounding error
_GRID_SIZE = 5
_CELL_COUNT = _GRID_SIZE**2
_COORDINATES = np.indices((_GRID_SIZE, _GRID_SIZE)).reshape(2, -1).T
_SQUARED_DISTANCES = np.square(_COORDINATES[:, None] - _COORDINATES).sum(axis=2)
# One neighbourhood kernel per epoch. The radius decays from half the grid, which orders the cells,
# to a value at which a cell barely affects its neighbours, so that each fits its own points.
_KERNELS = [
    np.exp(_SQUARED_DISTANCES / (-2 * radius**2))
    for radius in np.geomspace(_GRID_SIZE / 2, 0.25, 20)
]


class _Clustering(NamedTuple):
    """One item for each node that has more than one edge, in inspection order."""

    nodes: IntArray
    cells: IntArray
    cluster_sizes: IntArray
    is_dropped: NDArray[np.bool_]
    top_features: IntArray  # index of the feature furthest from the largest cluster's mean


def compute_inspection_order(
    features: pl.DataFrame, trusted: Collection[str] = (), *, seed: int = 0, thinned: bool = True
) -> pl.DataFrame:
    """Return the addresses that have more than one edge, in inspection order.

    `row` and `column` locate an address's cell, which holds `cluster_size` addresses. `order`
    starts at 1, and is null in the largest cluster (`dropped`) and for `trusted` addresses. These
    still train the map, so that trusting one address never changes the result for another.
    `standout` is the feature furthest from the largest cluster's mean. If `thinned` is false,
    every address trains the map, with linearly scaled features as in the paper.
    """
    features = features.sort("ip")
    clustering = _cluster_nodes([features[name].to_numpy() for name in FEATURES], seed, thinned)
    addresses = features["ip"].gather(clustering.nodes)
    is_inspected = pl.lit(pl.Series(~clustering.is_dropped & ~_is_in(addresses, trusted)))
    return pl.DataFrame(
        {
            "ip": addresses,
            "row": clustering.cells // _GRID_SIZE,
            "column": clustering.cells % _GRID_SIZE,
            "cluster_size": clustering.cluster_sizes,
            "dropped": clustering.is_dropped,
            "standout": pl.Series(FEATURES).gather(clustering.top_features),
        }
    ).with_columns(order=pl.when(is_inspected).then(is_inspected.cum_sum().cast(pl.Int64)))


def find_graph_outliers(
    edges: pl.DataFrame, window: float, local: Collection[str], trusted: Collection[str] = ()
) -> tuple[pl.DataFrame, SomMap | None]:
    """Return the `local` hosts to inspect in any window, and the map of the largest window.

    `edges` comes from `features.graph.edges` with the same `window`; its addresses may be String or
    Categorical. Hosts are sorted by their minimum cluster size. The map is None if no address has
    two edges in any window.
    """
    if edges.is_empty():
        return pl.DataFrame(schema=_OUTLIER_SCHEMA), None
    addresses, src, dst = rank_addresses(edges)
    is_local, is_trusted = _is_in(addresses, local), _is_in(addresses, trusted)
    window_counts = np.zeros(len(addresses), np.int64)
    batches, som_map = [], None
    for index, ranks, features in _iter_window_features(edges, src, dst, len(addresses)):
        hosts = np.flatnonzero(is_local[ranks])
        window_counts[ranks[hosts]] += 1
        clustering = _cluster_nodes(features)
        if not len(clustering.nodes):
            continue
        start, clustered = index * window, ranks[clustering.nodes]
        is_inspected = ~clustering.is_dropped & ~is_trusted[clustered]
        is_flagged = is_inspected & is_local[clustered]
        if som_map is None or len(ranks) > som_map.addresses:
            cells = _build_cells(clustering, is_flagged, addresses.gather(clustered[is_flagged]))
            som_map = SomMap(start, start + window, len(ranks), len(ranks) - len(clustered), cells)
        nodes, out_degrees = clustering.nodes[is_flagged], features[1]
        batches.append(
            {
                "rank": ranks[nodes],
                "start": np.full(len(nodes), float(start)),
                "order": is_inspected.cumsum()[is_flagged],
                "cluster_size": clustering.cluster_sizes[is_flagged],
                "addresses": np.full(len(nodes), len(ranks)),
                "standout": clustering.top_features[is_flagged],
                "apart": out_degrees[nodes] / _get_90th_percentile(out_degrees[hosts]),
            }
            | {name: values[nodes] for name, values in zip(FEATURES, features, strict=True)}
        )
    if som_map is None:
        return pl.DataFrame(schema=_OUTLIER_SCHEMA), None
    outliers = (
        pl.DataFrame({name: np.concat([batch[name] for batch in batches]) for name in batches[0]})
        .sort("cluster_size", "order", "start")
        .group_by("rank", maintain_order=True)
        .agg(
            pl.first("cluster_size", "addresses", *FEATURES, "standout"),
            pl.max("apart"),
            windows_flagged=pl.len(),
            first_seen=pl.min("start"),
            last_seen=pl.max("start") + window,
        )
    )
    outliers = outliers.with_columns(
        ip=addresses.gather(outliers["rank"]),
        windows_present=window_counts[outliers["rank"].to_numpy()],
        standout=pl.Series(FEATURES).gather(outliers["standout"]),
    )
    return outliers.select(*_OUTLIER_SCHEMA).cast(_OUTLIER_SCHEMA), som_map


def _iter_window_features(
    edges: pl.DataFrame, src: IntArray, dst: IntArray, address_count: int
) -> Iterator[tuple[int, IntArray, list[NDArray[Any]]]]:
    """Yield each window's index, the sorted ranks of its addresses, and their FEATURES."""
    packets = edges["src_packets"].to_numpy(), edges["dst_packets"].to_numpy()
    windows = edges.select("window").with_row_index().group_by("window").agg("index").sort("window")
    node_by_rank = np.empty(address_count, np.int64)
    for index, row_indices in zip(windows["window"], windows["index"], strict=True):
        rows = row_indices.to_numpy().astype(np.intp)
        tails, heads, src_packets, dst_packets = (
            column.take(rows) for column in (src, dst, *packets)
        )
        is_present = np.zeros(address_count, np.bool_)
        is_present[tails] = is_present[heads] = True
        ranks = np.flatnonzero(is_present)
        node_by_rank[ranks] = np.arange(len(ranks))
        nodes = node_by_rank[tails], node_by_rank[heads]
        yield index, ranks, compute_node_features(*nodes, src_packets, dst_packets, len(ranks))


def _get_90th_percentile(degrees: IntArray) -> int:
    """Return the lower 90th percentile of the positive `degrees`, or 1 if there are none."""
    positive = np.sort(degrees[degrees > 0])
    return int(positive[int((len(positive) - 1) * 0.9)]) if len(positive) else 1


def _is_in(addresses: pl.Series, members: Collection[str]) -> NDArray[np.bool_]:
    return addresses.is_in(pl.Series(list(members), dtype=pl.String).implode()).to_numpy()


def _cluster_nodes(
    features: Sequence[NDArray[Any]], seed: int = 0, deduplicate: bool = True
) -> _Clustering:
    nodes = np.flatnonzero(features[0] + features[1] > 1)
    if not len(nodes):
        return _Clustering(nodes, nodes, nodes, np.zeros(0, np.bool_), nodes)
    columns = np.array([values[nodes] for values in features], np.float64)
    columns -= columns.min(axis=1, keepdims=True)
    # Scaling must not amplify rounding errors into differences between equal addresses.
    columns /= np.maximum(columns.max(axis=1, keepdims=True), 1e-8)
    columns = columns.round(6)
    if deduplicate:
        np.sqrt(columns[_HEAVY_TAILED], out=columns[_HEAVY_TAILED])
    points = np.ascontiguousarray(columns.T)
    if deduplicate:
        quantized = (points * _QUANTIZATION_STEPS).round().astype(np.int64)
        keys = quantized @ (_QUANTIZATION_STEPS + 1) ** np.arange(len(FEATURES))
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        distinct = quantized[first_indices] / _QUANTIZATION_STEPS
        codebook, cells = train_som(distinct, seed)
        cells = _trim_largest_cluster(distinct, np.bincount(inverse), codebook, cells)[inverse]
    else:
        cells = train_som(points, seed)[1]
    sizes = np.bincount(cells)
    is_dropped = cells == sizes.argmax()
    offsets = np.abs(points - points[is_dropped].sum(axis=0) / sizes.max())
    # Within a cluster, the node furthest from the largest cluster's mean comes first.
    order = np.lexsort((-np.square(offsets).sum(axis=1), cells, sizes[cells], is_dropped))
    cells, top_features = cells[order], offsets.argmax(axis=1)[order]
    return _Clustering(nodes[order], cells, sizes[cells], is_dropped[order], top_features)


def _trim_largest_cluster(
    points: FloatArray, counts: IntArray, codebook: FloatArray, cells: IntArray
) -> IntArray:
    """Move the largest cluster's outliers to their next best cells.

    A point of `counts` addresses trains the map once, so nothing centres the largest cell on its
    majority, and whether it also covers an outlier depends on the seed.
    """
    largest = np.bincount(cells, counts).argmax()
    members = np.flatnonzero(cells == largest)
    weights = counts[members] / counts[members].sum()
    distances = np.abs(points[members] - points[members[weights.argmax()]]).max(axis=1)
    steps = (distances * _QUANTIZATION_STEPS).round().astype(np.int64)
    tail_shares = np.bincount(steps, weights)[::-1].cumsum()[::-1]
    outliers = members[(steps > 1) & (tail_shares[steps] <= _MAX_TRIMMED_SHARE)]
    if len(outliers):
        others = np.flatnonzero(np.arange(_CELL_COUNT) != largest)
        cells[outliers] = others[_find_best_cells(points[outliers], codebook[others])]
    return cells


def _build_cells(
    clustering: _Clustering, is_flagged: NDArray[np.bool_], flagged_addresses: pl.Series
) -> tuple[SomCell, ...]:
    """Return every cell of the map, including the empty ones."""
    sizes = np.bincount(clustering.cells, minlength=_CELL_COUNT).tolist()
    hosts: list[list[str]] = [[] for _ in sizes]
    for cell, address in zip(clustering.cells[is_flagged], flagged_addresses, strict=True):
        hosts[cell].append(address)
    dropped_cell = int(clustering.cells[-1])
    return tuple(
        SomCell(*divmod(cell, _GRID_SIZE), size, cell == dropped_cell, tuple(hosts[cell]))
        for cell, size in enumerate(sizes)
    )


def train_som(points: FloatArray, seed: int) -> tuple[FloatArray, IntArray]:
    """Fit `points` in the unit cube by Kohonen's batch rule; return the codebook and their cells.

    The rounding of matrix products varies with the BLAS and with a row's position, so an epoch in
    which it could decide a point's cell is repeated with einsum, which is several times slower.
    """
    codebook = np.random.default_rng(seed).random((_CELL_COUNT, points.shape[1])) / 10
    cells = _find_best_cells(points, codebook)
    columns = np.ascontiguousarray(points.T)
    for kernel in _KERNELS:
        weights = kernel.take(cells, axis=0)
        totals = kernel @ np.bincount(cells, minlength=_CELL_COUNT)
        codebook = weights.T @ points / totals[:, None]
        scores = -2 * codebook @ columns
        scores += np.square(codebook).sum(axis=1, keepdims=True)
        matches = np.flatnonzero(scores <= scores.min(axis=0) + _TIE_TOLERANCE)
        if len(matches) == len(points):
            cells[matches % len(points)] = matches // len(points)
        else:
            codebook = np.einsum("pc,pf->cf", weights, points) / weights.sum(axis=0)[:, None]
            cells = _find_best_cells(points, codebook)
    return codebook, cells


def _find_best_cells(points: FloatArray, codebook: FloatArray) -> IntArray:
    products = np.einsum("pf,cf->pc", points, codebook)
    return np.asarray((np.square(codebook).sum(axis=1) - 2 * products).argmin(axis=1))


@dataclass(frozen=True)
class SomCell:
    """One cell of the self-organising map."""

    row: int
    column: int
    size: int  # address count
    dropped: bool  # the largest cluster, which the method assumes to be benign
    local_hosts: tuple[str, ...]  # empty for the dropped cell


@dataclass(frozen=True)
class SomMap:
    """The graph method's clusters for one time window."""

    start: float
    end: float
    addresses: int  # node count of the window's graph
    single_degree: int  # count of the nodes that were filtered out before clustering
    cells: tuple[SomCell, ...]
