import networkx as nx
import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from stoutflow.features import centrality
from stoutflow.features.graph import FEATURES, build_edges, compute_graph_features
from stoutflow.flows.schema import FLOW_SCHEMA, conform_to_schema


def build_edge_table(pairs):
    rows = [(str(a), str(b), 1 + n % 7, n % 3) for n, (a, b) in enumerate(pairs)]
    return pl.DataFrame(rows, ["src_ip", "dst_ip", "src_packets", "dst_packets"], orient="row")


def generate_flow_graph(seed, host_count, external_count):
    """A random core, and pure clients or servers of one or two of its nodes."""
    rng = np.random.default_rng(seed)
    pairs = list(nx.gnm_random_graph(host_count, 3 * host_count, seed, directed=True).edges)
    for external in range(host_count, host_count + external_count):
        for host in rng.zipf(1.5, rng.integers(1, 3)) % host_count:
            pairs.append((external, host) if external % 2 else (host, external))
    return pairs


def compute_networkx_features(table):
    graph = nx.DiGraph(table.select("src_ip", "dst_ip").rows())
    packets = nx.MultiDiGraph()
    for src, dst, src_packets, dst_packets in table.rows():
        packets.add_weighted_edges_from([(src, dst, src_packets), (dst, src, dst_packets)])
    return (
        graph.in_degree,
        graph.out_degree,
        packets.in_degree(weight="weight"),
        packets.out_degree(weight="weight"),
        nx.betweenness_centrality(graph),
        nx.clustering(graph.to_undirected()),
        nx.eigenvector_centrality(graph.to_undirected(), max_iter=100_000, tol=1e-13),
    )


GRAPHS = {
    "one edge": [(0, 1)],
    "mutual": [(0, 1), (1, 0)],
    "chain": list(nx.path_graph(12).edges),
    "ring": list(nx.cycle_graph(9, nx.DiGraph).edges),
    "star": list(nx.star_graph(20).edges),
    "equal stars": [(hub, f"{hub}{n}") for hub in "ab" for n in range(5)],
    "complete": list(nx.complete_graph(6, nx.DiGraph).edges),
    "equivalent nodes in triangles": [
        ("a", "b"),
        *((n, hub) for n in range(4) for hub in "ab"),
        ("b", "c"),
    ],
    **{f"random {seed}": generate_flow_graph(seed, 5 + 5 * seed, 150) for seed in range(8)},
}


@pytest.mark.parametrize("name", GRAPHS)
def test_features_agree_with_networkx(name):
    table = build_edge_table(GRAPHS[name])
    actual = compute_graph_features(table)
    assert set(actual["ip"]) == {*table["src_ip"], *table["dst_ip"]}
    for feature, reference in zip(FEATURES, compute_networkx_features(table), strict=True):
        expected = [reference[ip] for ip in actual["ip"]]
        assert actual[feature].to_list() == pytest.approx(expected, abs=1e-7), feature


def test_sampled_betweenness_is_close_and_ignores_row_order():
    table = build_edge_table(generate_flow_graph(0, 300, 1200))
    actual = compute_graph_features(table)
    assert_frame_equal(actual, compute_graph_features(table.reverse()), check_exact=True)
    exact = nx.betweenness_centrality(nx.DiGraph(table.select("src_ip", "dst_ip").rows()))
    exact = np.array([exact[ip] for ip in actual["ip"]])
    error = np.abs(actual["betweenness"].to_numpy() - exact).max() / exact.max()
    assert 1e-6 < error < 0.1


def test_self_loops_are_ignored_and_empty_edges_give_no_rows():
    table = build_edge_table([("a", "b"), ("a", "a"), ("c", "c")])
    actual = compute_graph_features(table)
    assert_frame_equal(actual.head(2), compute_graph_features(table.head(1)))
    assert actual.row(2) == ("c", 0, 0, 0, 0, 0, 0, 0)
    assert compute_graph_features(table.clear()).shape == (0, 8)


def build_flows(seconds, **columns):
    frame = pl.DataFrame({"start": [int(s * 1e6) for s in seconds], **columns})
    return conform_to_schema(
        frame.with_columns(src_ip=pl.lit("a"), dst_ip=pl.lit("b")), FLOW_SCHEMA
    )


def test_edges_sum_packets_in_fixed_windows():
    table = build_flows([10, 59.9, 60], src_packets=[1, 2, 4], dst_packets=[10, 20, 0])
    assert sorted(build_edges(table, 60).rows()) == [(0, "a", "b", 3, 30), (1, "a", "b", 4, 0)]
    assert build_edges(table, None).rows() == [(0, "a", "b", 7, 30)]


@pytest.mark.parametrize(
    ("total", "sent", "received", "expected"),
    [
        (10, 300, 700, (3, 7)),
        (3, 180, 0, (3, 0)),
        (2, 60, 1500, (1, 1)),
        (2, 1500, 60, (1, 1)),
        (4, None, None, (4, 0)),
        (None, None, None, (1, 0)),
    ],
)
def test_total_packet_count_is_split_by_bytes(total, sent, received, expected):
    table = build_flows([0], packets=[total], src_bytes=[sent], dst_bytes=[received])
    assert build_edges(table, None).select("src_packets", "dst_packets").row(0) == expected


@pytest.mark.parametrize("limit", ["_MAX_BATCH_PAIR_COUNT", "_MAX_PATH_COUNT"])
def test_features_do_not_depend_on_memory_limits(limit, monkeypatch):
    table = build_edge_table(generate_flow_graph(0, 60, 200))
    expected = compute_graph_features(table)
    assert min(expected["betweenness"].max(), expected["clustering"].max()) > 0
    monkeypatch.setattr(centrality, limit, 10)
    assert_frame_equal(compute_graph_features(table), expected, rel_tol=1e-12)
