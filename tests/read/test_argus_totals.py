"""Argus exports that have only the total bytes of both directions."""

import pytest
from zeek import HOST, serious

import stoutflow

HEADER = "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes\n"
SERVER = "203.0.113.9"


def scan_rows(tmp_path, rows):
    lines = (f"{1_700_000_000 + index},1.0,{row}\n" for index, row in enumerate(rows))
    (tmp_path / "flows.csv").write_text(HEADER + "".join(lines))
    return stoutflow.scan(tmp_path / "flows.csv")


@pytest.mark.parametrize(
    "row",
    [
        f"tcp,{HOST},50000,->,{SERVER},443,FSPA_FSPA",
        f"tcp,{SERVER},443,<?>,{HOST},50000,PA_PA",
        f"tcp,{SERVER},7000,<?>,{HOST},50000,PA_PA",
        f"udp,{SERVER},443,<->,{HOST},50000,CON",
    ],
)
def test_total_is_never_an_upload(tmp_path, row):
    report = scan_rows(tmp_path, [f"{row},4000000,5000000000"])
    assert [host.ip for host in report.hosts] == [HOST]
    assert not serious(report)
    assert "one total" in [gap.kind for gap in report.blind_spots]


def test_unanswered_attempts_are_still_a_scan(tmp_path):
    rows = [f"tcp,{HOST},50000,->,10.0.1.{number},445,S_,1,62" for number in range(1, 250)]
    assert [finding.selector.host for finding in serious(scan_rows(tmp_path, rows))] == [HOST]
