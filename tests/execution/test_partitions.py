"""Partitioning and spilling change no result. The flows are synthetic."""

from pathlib import Path

import pytest
from polars.testing import assert_frame_equal
from traffic import office, records

import stoutflow
from stoutflow.execution import dataset, executor
from stoutflow.flows.join import join_records


@pytest.mark.parametrize("partition_rows", [40, 500])
def test_spilled_partitions_give_the_same_result(tmp_path, monkeypatch, partition_rows):
    rows = join_records(records(*office(hosts=12)))
    expected_flows, expected_report = stoutflow.read_flows(rows), stoutflow.scan(rows)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(dataset, "PARTITION_ROWS", partition_rows)
    monkeypatch.setattr(executor, "MAX_RESIDENT_BYTES", 0)
    open_paths, close = [], executor.ThreadExecutor.close

    def record_and_close(self):
        open_paths.extend(str(path.resolve()) for path in Path("/proc/self/fd").iterdir())
        close(self)

    monkeypatch.setattr(executor.ThreadExecutor, "close", record_and_close)
    assert_frame_equal(stoutflow.read_flows(rows), expected_flows)
    assert stoutflow.scan(rows) == expected_report
    assert any(path.startswith(str(tmp_path)) for path in open_paths)
    assert not list(tmp_path.iterdir())
