"""The ranking on recorded infections and recorded clean hosts."""

from pathlib import Path

import pytest

import stoutflow


@pytest.mark.parametrize("local", [[], ["147.32.0.0/16"]])
def test_scenario_6s_bot_is_in_the_top_three(data, local):
    report = stoutflow.scan(data / "ctu13/s06-menti.binetflow.xz", local=local)
    assert "147.32.84.165" in [host.ip for host in report.hosts[:3]]
    assert report.local_networks[0] == "147.32.0.0/16"
    assert report.input.read == 558_919


def test_single_hosts_get_absolute_severities(data):
    high = {
        Path(path).name: stoutflow.scan(path).hosts[0].severity == "high"
        for path in (data / "hosts").iterdir()
    }
    assert [is_high for name, is_high in high.items() if name.startswith("normal")] == [
        False,
        False,
    ]
    assert sum(high.values()) >= 9


def test_a_log_that_starts_at_zero_gets_relative_times(data):
    summary = stoutflow.scan(data / "hosts/dridex-248_1.conn.log.xz").hosts[0].evidence[0].summary
    assert "since +00:" in summary
    assert "1970" not in summary
