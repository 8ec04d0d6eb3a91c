"""Degrees, weights and centralities of a graph's nodes, as NetworkX defines them.

Most nodes of a flow graph are structurally equivalent: pure clients of the same servers, or pure
servers of the same clients. Each equivalence class is contracted to one node with a multiplicity,
which changes no result and makes the graph many times smaller.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

type IntArray = NDArray[np.int64]
type FloatArray = NDArray[np.float64]

# Betweenness is exact while sources * nodes is below this: a few milliseconds of work.
_MAX_EXACT_PAIR_COUNT = 200_000
# Above it, at least this many sources are sampled, for errors near 2% of the maximum value.
_MIN_SOURCE_COUNT = 64
# Sources * edges in one batch, at up to about 50 bytes each.
_MAX_BATCH_PAIR_COUNT = 3_000_000
# Above this many two-edge paths, SciPy's sparse products save more time than importing it costs.
_MAX_PATH_COUNT = 1_000_000
# Flow graphs converge in under 30 steps; only long chains of hosts approach the limit.
_MAX_LANCZOS_STEPS = 120
_LANCZOS_TOLERANCE = 1e-10


def compute_node_features(
    src: IntArray, dst: IntArray, src_packets: IntArray, dst_packets: IntArray, node_count: int
) -> list[NDArray[Any]]:
    """Return one array for each of `graph.FEATURES`. Edges may repeat; self-loops are ignored."""
    if not (is_edge := src != dst).all():
        src, dst, src_packets, dst_packets = (
            values[is_edge] for values in (src, dst, src_packets, dst_packets)
        )
    received, sent = (
        (np.bincount(src, by_src, node_count) + np.bincount(dst, by_dst, node_count)).astype(int)
        for by_src, by_dst in ((dst_packets, src_packets), (src_packets, dst_packets))
    )
    tails, heads = _sort_unique_edges(src, dst)
    degrees = (np.bincount(nodes, minlength=node_count) for nodes in (heads, tails))
    return [*degrees, received, sent, *compute_centralities(tails, heads, node_count)]


def compute_centralities(tails: IntArray, heads: IntArray, node_count: int) -> list[FloatArray]:
    """Return betweenness, clustering and eigenvector centrality, given unique edges and no loops.

    Only betweenness is directed: few flow graphs are strongly connected, and on the others a
    directed eigenvector is zero nearly everywhere.
    """
    if not len(tails):
        return list(np.zeros((3, node_count)))
    classes, is_representative = _find_equivalence_classes(tails, heads, node_count)
    multiplicity = np.bincount(classes).astype(np.float64)
    retained = np.flatnonzero(is_representative[tails] & is_representative[heads])
    tails, heads = _sort_unique_edges(classes[tails[retained]], classes[heads[retained]])
    undirected = _sort_unique_edges(np.append(tails, heads), np.append(heads, tails))
    centralities = (
        _compute_betweenness(tails, heads, multiplicity)
        / max((node_count - 1) * (node_count - 2), 1),
        _compute_clustering(*undirected, multiplicity),
        _compute_eigenvector(*undirected, multiplicity),
    )
    return [values[classes] for values in centralities]


def _sort_unique_edges(tails: IntArray, heads: IntArray) -> tuple[IntArray, IntArray]:
    keys = np.sort(tails << 32 | heads)
    keys = keys[_is_run_start(keys)]
    return keys >> 32, keys & 0xFFFFFFFF


def _is_run_start(values: NDArray[Any]) -> NDArray[np.bool_]:
    is_start = np.ones(len(values), np.bool_)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def _find_equivalence_classes(
    tails: IntArray, heads: IntArray, node_count: int
) -> tuple[IntArray, NDArray[np.bool_]]:
    """Return each node's class, and a mask that selects one node of each class."""
    # A set of neighbours is hashed as the sum of their random 64-bit tokens.
    tokens = np.random.default_rng(0).integers(2**64, size=(3, node_count), dtype=np.uint64)
    servers, clients = np.zeros((2, node_count), np.uint64)
    np.add.at(servers, tails, tokens[0][heads])
    np.add.at(clients, heads, tokens[1][tails])
    keys = np.where((servers != 0) & (clients != 0), tokens[2], servers + clients)
    # Sorting keys with the node in their low bits is several times faster than argsort.
    node_mask = np.uint64((1 << node_count.bit_length()) - 1)
    packed = np.sort(keys & ~node_mask | np.arange(node_count, dtype=np.uint64))
    order = (packed & node_mask).view(np.int64)
    is_start = _is_run_start(keys[order])
    classes, is_representative = np.empty(node_count, np.int64), np.zeros(node_count, np.bool_)
    classes[order], is_representative[order[is_start]] = is_start.cumsum() - 1, True
    return classes, is_representative


def _compute_betweenness(tails: IntArray, heads: IntArray, multiplicity: FloatArray) -> FloatArray:
    node_count = len(multiplicity)
    # Only a relay, which is both a client and a server, can be an interior node of a path.
    to_relay = np.bincount(tails, minlength=node_count)[heads] > 0
    candidates = np.flatnonzero(np.bincount(tails[to_relay]))
    sample_size = max(_MIN_SOURCE_COUNT, _MAX_EXACT_PAIR_COUNT // node_count)
    sampled, weights = _sample_by_priority(multiplicity[candidates], sample_size)
    order = np.argsort(~to_relay, kind="stable")
    tails, heads = tails[order], heads[order]
    betweenness = np.zeros(node_count)
    batch_size = max(1, _MAX_BATCH_PAIR_COUNT // len(tails))
    for start in range(0, len(sampled), batch_size):
        batch = slice(start, start + batch_size)
        dependencies = _compute_dependencies(tails, heads, candidates[sampled[batch]], multiplicity)
        dependencies *= weights[batch]
        betweenness += dependencies.sum(axis=1)
    return betweenness


def _compute_dependencies(
    tails: IntArray, heads: IntArray, sources: IntArray, multiplicity: FloatArray
) -> FloatArray:
    """Run Brandes's algorithm for all `sources` at once; return a nodes * sources matrix."""
    shape = node_count, source_count = len(multiplicity), len(sources)
    frontier, frontier_nodes = np.zeros(shape, np.bool_), sources
    frontier[sources, np.arange(source_count)] = True
    unvisited, path_counts = ~frontier, frontier.ravel().astype(np.float64)
    levels = []  # the edges on shortest paths, as flat indices into the matrix
    while len(frontier_nodes):
        edges = np.flatnonzero(np.bincount(frontier_nodes, minlength=node_count)[tails] > 0)
        level_tails, level_heads = tails[edges], heads[edges]
        pairs = np.flatnonzero(frontier.take(level_tails, 0) & unvisited.take(level_heads, 0))
        rows, row_offsets = pairs // source_count, np.arange(len(edges))
        parents = pairs + ((level_tails - row_offsets) * source_count)[rows]
        children = pairs + ((level_heads - row_offsets) * source_count)[rows]
        np.add.at(path_counts, children, path_counts[parents])
        frontier[:], frontier_nodes = False, level_heads[rows]
        frontier.ravel()[children] = True
        unvisited ^= frontier
        levels.append((parents, children, frontier_nodes))

    per_path = np.zeros(len(path_counts))
    for parents, children, nodes in levels[:0:-1]:
        counts = path_counts[children]
        np.add.at(per_path, parents, (multiplicity[nodes] + counts * per_path[children]) / counts)
    per_path *= path_counts
    return per_path.reshape(shape)


def _sample_by_priority(sizes: FloatArray, sample_size: int) -> tuple[IntArray, FloatArray]:
    """Return sampled indices, and weights that keep sums unbiased. Large sizes count exactly."""
    if len(sizes) <= sample_size:
        return np.arange(len(sizes)), sizes
    priority = sizes / (1 - np.random.default_rng(0).random(len(sizes)))
    order = np.argsort(-priority, kind="stable")
    sampled = order[:sample_size]
    return sampled, np.maximum(sizes[sampled], priority[order[sample_size]])


def _compute_clustering(tails: IntArray, heads: IntArray, multiplicity: FloatArray) -> FloatArray:
    """The edges are sorted, and listed in both directions."""
    node_count = len(multiplicity)
    degree = np.bincount(tails, multiplicity[heads], node_count)
    # With each edge directed to its end of higher degree, no hub's neighbours are paired up.
    rank = np.bincount(tails, minlength=node_count) << 32 | np.arange(node_count)
    ascending = np.flatnonzero(rank[tails] < rank[heads])
    triangle_counts = _count_triangles(tails[ascending], heads[ascending], multiplicity)
    return np.asarray(2 * triangle_counts / np.maximum(degree * (degree - 1), 1))


def _count_triangles(tails: IntArray, heads: IntArray, multiplicity: FloatArray) -> FloatArray:
    """Count each node's triangles, given the sorted edges of an acyclic orientation."""
    node_count = len(multiplicity)
    out_degree = np.bincount(tails, minlength=node_count)
    path_counts = out_degree[heads]
    if path_counts.sum() > _MAX_PATH_COUNT:
        graph = sparse.csr_array((np.ones(len(tails)), (tails, heads)), shape=(node_count,) * 2)
        weighted = sparse.diags_array(multiplicity) @ graph
        outer, upper = (graph @ weighted) * graph, (graph.T @ weighted) * graph
        return np.asarray((outer + outer.T + upper) @ multiplicity)
    first = np.repeat(np.arange(len(tails)), path_counts)
    second = (out_degree.cumsum()[heads] - path_counts.cumsum())[first] + np.arange(len(first))
    keys, closing_keys = tails << 32 | heads, tails[first] << 32 | heads[second]
    is_closed = keys.take(keys.searchsorted(closing_keys), mode="clip") == closing_keys
    first, second = first[is_closed], second[is_closed]
    corners = np.stack([tails[first], heads[first], heads[second]])
    weights = multiplicity[corners].prod(axis=0) / multiplicity[corners]
    return np.bincount(corners.ravel(), weights.ravel(), node_count).astype(np.float64)


def _compute_eigenvector(tails: IntArray, heads: IntArray, multiplicity: FloatArray) -> FloatArray:
    """Run Lanczos iteration from a uniform vector, so that equal components get equal values.

    ARPACK would break such ties with a random vector, and power iteration is slow on stars.
    """
    scale = np.sqrt(multiplicity)
    basis = np.empty((_MAX_LANCZOS_STEPS + 1, len(scale)))
    basis[0] = scale / np.sqrt(multiplicity.sum())
    projected = np.zeros((_MAX_LANCZOS_STEPS + 1,) * 2)
    for size in range(1, _MAX_LANCZOS_STEPS + 1):
        krylov = basis[:size]
        vector = scale * np.bincount(heads, (scale * krylov[-1]).take(tails), len(scale))
        for _ in range(2):  # one orthogonalization pass leaves rounding error
            overlap = np.einsum("ij,j->i", krylov, vector)
            vector -= np.einsum("ij,i->j", krylov, overlap)
            projected[size - 1, :size] += overlap
        norm = np.sqrt(np.square(vector).sum())
        eigenvalues, eigenvectors = np.linalg.eigh(projected[:size, :size])
        if norm * abs(eigenvectors[-1, -1]) <= _LANCZOS_TOLERANCE * eigenvalues[-1]:
            break
        basis[size] = vector / norm
    return np.asarray(np.abs(np.einsum("ij,i->j", krylov, eigenvectors[:, -1])) / scale)
