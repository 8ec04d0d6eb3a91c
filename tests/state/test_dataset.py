from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from traffic import office, table

from stoutflow import InputError
from stoutflow.execution.flows import open_flows
from stoutflow.flows.times import parse_timestamp
from stoutflow.read.options import ReadOptions
from stoutflow.run.scanner import Scanner, ScanOptions


def test_spilled_partitions_give_the_same_flows_and_report(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    flows, scanner = table(office(hosts=12)), Scanner.load(ScanOptions())
    with open_flows(flows, ReadOptions()) as whole:
        expected_flows, expected_report = whole.collect(), scanner.scan(whole)
    monkeypatch.setattr("stoutflow.execution.executor.MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr("stoutflow.execution.dataset.PARTITION_ROWS", 500)
    with open_flows(flows, ReadOptions()) as split:
        assert len(list(split.iter_flows())) > 2
        assert any(str(tmp_path) in str(fd.resolve()) for fd in Path("/proc/self/fd").iterdir())
        assert_frame_equal(pl.concat(split.sort_by_time(split.iter_flows())), expected_flows)
        assert scanner.scan(split) == expected_report
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "tz", "expected"),
    [
        ("2024-05-17T09:30", None, (2024, 5, 17, 9, 30)),
        ("2024-05-17 09:30:00 UTC", "Asia/Tokyo", (2024, 5, 17, 9, 30)),
        ("2024-05-17 09:30", "Europe/Prague", (2024, 5, 17, 7, 30)),
        ("20240517", None, (2024, 5, 17)),
        ("1715938200", None, (2024, 5, 17, 9, 30)),
        ("+1d 02:03:04", None, (1970, 1, 2, 2, 3, 4)),
    ],
)
def test_timestamp_formats(text, tz, expected):
    assert parse_timestamp(text, tz) == datetime(*expected, tzinfo=UTC)


def test_an_ambiguous_date_is_refused():
    with pytest.raises(InputError, match="01/02/2024"):
        parse_timestamp("01/02/2024")
