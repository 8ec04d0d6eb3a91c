import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from stoutflow.features import som
from stoutflow.features.graph import FEATURES, compute_graph_features
from stoutflow.features.som import compute_inspection_order, find_graph_outliers

HOSTS = [f"host{n}" for n in range(60)]
LOCAL = [*HOSTS, "dns"]


def build_office_edges(window=0, victim_count=0):
    """Synthetic hosts that use the same two servers; host0 also contacts victims."""
    pairs = [(host, server) for host in HOSTS for server in ("dns", "web")]
    pairs += [("host0", f"victim{n}") for n in range(victim_count)]
    return pl.DataFrame(pairs, ["src_ip", "dst_ip"], orient="row").with_columns(
        window=window, src_packets=5, dst_packets=5 * ~pl.col("dst_ip").str.contains("victim")
    )


@pytest.mark.parametrize("seed", range(3))
def test_largest_cluster_is_dropped_and_smallest_is_first(seed):
    order = compute_inspection_order(
        compute_graph_features(build_office_edges(victim_count=200)), seed=seed
    )
    assert set(order["ip"]) == {*HOSTS, "dns", "web"}  # the victims have one edge each
    assert set(order.filter("dropped")["ip"]) == set(HOSTS[1:])
    inspected = order.drop_nulls("order").select("ip", "cluster_size", "order")
    assert inspected.rows() == [("host0", 1, 1), ("dns", 2, 2), ("web", 2, 3)]


def build_campus_features():
    """Return heavy-tailed features of 5,000 hosts, a hub, and a bot with 2% of its servers."""
    rng = np.random.default_rng(0)
    count = 5000
    columns = {name: rng.pareto(1.5, count).astype(int) + 1 for name in FEATURES[:2]}
    columns |= {name: (2000 * rng.pareto(1.5, count)).astype(int) for name in FEATURES[2:4]}
    columns["betweenness"] = rng.pareto(1.5, count) / 1e4
    columns["clustering"] = rng.random(count) * (rng.random(count) < 0.02)
    columns["eigenvector"] = rng.random(count) / 1000
    rows = [("hub", 25_000, 10_000, 10**6, 10**6, 0.2, 0, 0.7), ("bot", 1, 200, 900, 900, 0, 0, 0)]
    features = pl.DataFrame({"ip": [f"host{n}" for n in range(count)], **columns})
    return pl.concat([features, pl.DataFrame(rows, features.schema, orient="row")])


@pytest.mark.parametrize("seed", range(10))
def test_hub_does_not_hide_a_bot_in_the_largest_cluster(seed):
    order = compute_inspection_order(build_campus_features(), seed=seed)
    assert not order.filter(ip="bot")["dropped"].item()


def test_trusted_address_is_skipped_without_changing_clusters():
    features = compute_graph_features(build_office_edges(victim_count=200))
    order = compute_inspection_order(features, trusted={"dns"})
    assert order.drop_nulls("order").select("ip", "order").rows() == [("host0", 1), ("web", 2)]
    assert_frame_equal(order.drop("order"), compute_inspection_order(features).drop("order"))


def test_equal_addresses_leave_nothing_to_inspect():
    ring = build_office_edges().head(9).with_columns(src_ip=pl.Series(HOSTS[:9]))
    ring = ring.with_columns(dst_ip=pl.Series(np.roll(HOSTS[:9], 1)))
    assert compute_inspection_order(compute_graph_features(ring))["dropped"].to_list() == [True] * 9


def test_outliers_are_merged_over_windows():
    table = pl.concat(
        [
            build_office_edges(10),
            build_office_edges(11, 200),
            build_office_edges(12),
            build_office_edges(13, 150),
        ]
    )
    outliers, som_map = find_graph_outliers(table, 60, LOCAL)
    assert outliers.select(pl.nth(range(7)), "out_degree").rows() == [
        ("host0", 2, 4, 660, 840, 1, 262, 202),
        ("dns", 4, 4, 600, 840, 2, 62, 0),
    ]
    assert outliers["standout"][0] in ("out_degree", "out_weight")
    assert (som_map.start, som_map.end) == (660, 720)
    assert (som_map.addresses, som_map.single_degree) == (262, 200)
    assert len(som_map.cells) == 25
    filled = [(cell.size, cell.dropped, cell.local_hosts) for cell in som_map.cells if cell.size]
    assert sorted(filled) == [(1, False, ("host0",)), (2, False, ("dns",)), (59, True, ())]

    reordered, reordered_map = find_graph_outliers(table.reverse(), 60, LOCAL)
    assert_frame_equal(outliers, reordered)
    assert som_map == reordered_map
    assert find_graph_outliers(table, 60, LOCAL, trusted=["dns"])[0]["ip"].to_list() == ["host0"]


def test_outliers_do_not_depend_on_category_codes():
    table = pl.concat([build_office_edges(10), build_office_edges(11, 200)])
    # Codes in descending text order, with an unused category between them.
    addresses = pl.Series([*table["src_ip"], *table["dst_ip"], "unused"]).sort(descending=True)
    dtype = addresses.cast(pl.Categorical).dtype
    encoded = table.cast({"src_ip": dtype, "dst_ip": dtype})
    expected, expected_map = find_graph_outliers(table, 60, LOCAL)
    outliers, som_map = find_graph_outliers(
        encoded.sample(fraction=1, shuffle=True, seed=0), 60, LOCAL
    )
    assert_frame_equal(outliers, expected, check_exact=True)
    assert som_map == expected_map
    assert_frame_equal(
        compute_graph_features(encoded), compute_graph_features(table), check_exact=True
    )


@pytest.mark.parametrize("row_count", [0, 1])
def test_no_map_without_an_address_of_two_edges(row_count):
    outliers, som_map = find_graph_outliers(build_office_edges().head(row_count), 60, LOCAL)
    assert som_map is None
    assert outliers.is_empty()
    assert outliers.schema == find_graph_outliers(build_office_edges(), 60, LOCAL)[0].schema


def test_codebook_covers_unit_square_and_preserves_topology():
    points = np.random.default_rng(0).random((2000, 2))
    codebook, cells = som.train_som(points, seed=0)
    distances = np.linalg.norm(points[:, None] - codebook, axis=2)
    assert distances.min(axis=1).mean() < 0.085  # a perfect 5x5 lattice gives 0.077
    best, second = distances.argsort(axis=1)[:, :2].T
    assert (cells == best).all()
    grid_distance = np.maximum(abs(best // 5 - second // 5), abs(best % 5 - second % 5))
    assert (grid_distance == 1).mean() > 0.95
