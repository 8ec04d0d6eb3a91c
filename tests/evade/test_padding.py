import polars as pl
import pytest
from traffic import UNANSWERED, flow, table

from stoutflow.evade.padding import Amounts, grid, impossible, padded, padded_flows
from stoutflow.features.flow.basic import RAW_SIZES, add_derived_sizes, select_raw_sizes


def sizes(*row):
    return pl.DataFrame([row], schema=dict.fromkeys(RAW_SIZES, pl.Float64), orient="row")


def test_grid_is_the_papers():
    attacks = {(group, step): amounts for group, step, amounts in grid()}
    assert len(set(attacks.values())) == 135
    assert attacks["1c", "V"] == (0, 0, 64, 0)
    assert attacks["3b", "III"] == (5, 8, 0, 5)
    assert attacks["4a", "IX"] == (120, 1024, 1024, 100)


def test_derived_features_follow():
    grown = padded(add_derived_sizes(sizes(1, 100, 300, 4)), Amounts(1, 100, 100, 2))
    assert grown["bytes"].item() == 600
    assert grown["bytes_per_packet"].item() == pytest.approx(100, rel=1e-3)


@pytest.mark.parametrize(
    ("row", "amounts", "expected"),
    [
        ((3, 132, 0, 2), Amounts(received=1), True),
        ((3, 132, 0, 2), Amounts(packets=1), True),
        ((3, 132, 0, 2), Amounts(sent=48, packets=1), False),
        ((0, 66, 0, 1), Amounts(duration=1), True),
        ((0, 66, 0, 1), Amounts(duration=1, sent=60, packets=1), False),
        ((0, 1000, 0, 1), Amounts(sent=515), True),
        ((0, 1000, 0, 1), Amounts(sent=514), False),
        ((1, 54, 54, 2), Amounts(duration=5), False),  # short frames as recorded
        ((1, 9000, 9000, 2), Amounts(duration=5), False),  # offloading as recorded
    ],
)
def test_impossible(row, amounts, expected):
    assert impossible(sizes(*row), amounts).item() is expected


def test_padding_flows_is_padding_their_features():
    unset = {"duration": None, "packets": None}
    flows = table(
        [flow(0), flow(1, byte_layer="ip", src_bytes=240), flow(2, **UNANSWERED), flow(3) | unset]
    )
    for _, _, amounts in grid():
        expected = padded(flows.select(select_raw_sizes()), amounts)
        assert padded_flows(flows, amounts).select(select_raw_sizes()).equals(expected)
    assert padded_flows(flows, Amounts()).equals(flows)
