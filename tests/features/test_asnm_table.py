"""Feature definitions compared with the ASNM-TUN table of Homoliak et al.

The table has no packets, but ten Fourier coefficients determine a sequence of up to ten lengths.
"""

import lzma
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

from stoutflow.features.asnm.metrics import PACKET_SCHEMA, compute_packet_features


class Direction(NamedTuple):
    name: str
    expected: pl.DataFrame
    actual: pl.DataFrame
    packets: pl.DataFrame


def get_vector(table, name):
    return table.select(pl.selectors.starts_with(f"{name}[")).to_numpy().astype(float)


@pytest.fixture(scope="module")
def table(data):
    text = lzma.decompress((data / "tables/asnm/ASNM-TUN.csv.xz").read_bytes())
    separator = ";" if b";" in text[:100] else ","
    # In rows without inbound packets, the table's columns are misaligned.
    return pl.read_csv(text, separator=separator, infer_schema_length=None).filter(
        pl.col("SumPktIn") > 0
    )


@pytest.fixture(scope="module", params=["In", "Out"])
def direction(request, table):
    name = request.param
    expected = table.filter(pl.col(f"SumPkt{name}").is_between(2, 10))
    angles = np.radians(get_vector(expected, f"FourGonAngle{name}"))
    spectra = get_vector(expected, f"FourGonModul{name}") * np.exp(1j * angles)
    sizes = expected[f"SumPkt{name}"]
    lengths = np.concatenate([np.fft.ifft(s[:n]) for s, n in zip(spectra, sizes, strict=True)])
    assert np.abs(lengths - lengths.real.round()).max() < 0.01
    packets = pl.DataFrame(
        {"connection": np.repeat(np.arange(expected.height), sizes), "length": lengths.real.round()}
    ).with_columns(seconds=0, outbound=name == "Out", flags=0, header_words=5, payload=0)
    assert expected.height > 300
    return Direction(
        name,
        expected,
        compute_packet_features(packets.cast(PACKET_SCHEMA), expected.height),
        packets,
    )


def count_mismatches(actual, expected):
    """Count the rows that differ by more than 1e-6 of their maximum value."""
    actual, expected = (np.reshape(values, (len(values), -1)) for values in (actual, expected))
    limit = 1e-6 * np.abs(expected).max(axis=1, keepdims=True) + 1e-6
    return int((np.abs(actual - expected) > limit).any(axis=1).sum())


def test_feature_names_are_in_the_table(table, direction):
    assert set(direction.actual.columns) <= set(table.columns)


def test_fourier_coefficients_match(direction):
    moduli = [get_vector(table, f"FourGonModul{direction.name}") for table in direction[1:3]]
    expected, actual = (
        get_vector(table, f"FourGonAngle{direction.name}") for table in direction[1:3]
    )
    assert count_mismatches(*moduli) == 0
    angle_error = (actual - expected + 180) % 360 - 180
    assert np.abs(angle_error[moduli[0] > 1e-6]).max() < 1e-4


@pytest.mark.parametrize("order", [3, 5, 8, 10, 13])
def test_polynomial_coefficients_match(direction, order):
    expected, actual = (
        get_vector(table, f"PolyInd{order}ord{direction.name}") for table in direction[1:3]
    )
    assert count_mismatches(actual, expected) == 0


@pytest.mark.parametrize("kind", ["Med", "Mean", "Sig", "Sum"])
def test_length_statistics_match(direction, kind):
    expected, actual = (
        table[f"{kind}PktLen{direction.name}"].to_numpy() for table in direction[1:3]
    )
    assert count_mismatches(actual, expected) == 0


def test_untied_modes_match(direction):
    modes = direction.packets.group_by("connection", maintain_order=True).agg(
        pl.col("length").mode()
    )
    has_one_mode = modes["length"].list.len() == 1
    expected, actual = (
        table[f"ModPktLen{direction.name}"].filter(has_one_mode) for table in direction[1:3]
    )
    assert has_one_mode.sum() > 100
    assert actual.to_list() == expected.to_list()


@pytest.mark.parametrize("size", [1, 2, 4])
def test_volume_bins_match(direction, size):
    is_short = direction.expected["SessDuration"] < 64
    name = f"{direction.name}Pkt64s20iTr{size}KB"
    expected, actual = (get_vector(table.filter(is_short), name) for table in direction[1:3])
    assert count_mismatches(actual, expected) == 0
