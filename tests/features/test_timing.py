import polars as pl
import pytest

from stoutflow.features.channel.timing import measure_concurrency, measure_presence


def test_presence_merges_overlaps_and_caps_gaps_within_each_group():
    rows = [(2, 50.0, 5.0), (1, 1000.0, 10.0), (1, 0.0, 100.0), (1, 20.0, 10.0), (2, 50.0, 0.0)]
    flows = pl.DataFrame(rows, ["group", "time", "duration"], orient="row")
    presence = measure_presence(flows, seconds=60).sort("group")
    assert presence.select("contacts", "seconds").rows() == [(3, 170.0), (1, 5.0)]


def test_concurrency_compares_only_flows_of_the_same_client():
    times = [1.7e9 + 600 * n for n in range(10)]
    flows = pl.DataFrame({"client": [1] * 10 + [3] * 10, "time": times * 2})
    others = pl.DataFrame({"client": [1] * 10 + [2] * 10, "time": [time + 2 for time in times] * 2})
    result = measure_concurrency(flows.with_columns(group="client"), others).sort("group")
    assert result["concurrency"].to_list() == pytest.approx([1 / 1.01, 0])
