"""A plain scan, a state, `watch` and a cluster give the same findings for the same records."""

import json
import random
import shutil

import pytest
from command import stoutflow
from traffic import HOUR, T0, beats
from zeek import Logs

HOSTS = [f"10.0.0.{number}" for number in range(1, 13)]
DURATION, MIDNIGHT = 30 * HOUR, 16 * HOUR  # in seconds after T0
ROTATION_SECONDS = 5 * HOUR


def create_logs(seed):
    logs = Logs(seed).browse(HOSTS, DURATION)
    for time in beats(60, MIDNIGHT + HOUR, begin=MIDNIGHT - HOUR):
        logs.tls(time, "quartz-example.net", "203.0.113.9", 4444, host=HOSTS[0], ask=False)
    logs.look_up(HOUR, "quartz-example.net", "203.0.113.9", HOSTS[0])
    for time in logs.at_random(20, 12 * HOUR, 9 * HOUR):
        logs.look_up(time, f"{logs.letters(50)}.tunnel-example.org", "192.0.2.1", HOSTS[1])
    logs.tls(2 * HOUR, "held-example.com", "203.0.113.20", 8443, host=HOSTS[2], duration=20 * HOUR)
    return logs


def write_rotated_logs(logs, directory):
    """Each file has a directory of its own, so that no import reads its siblings too."""
    lines_by_path = {}
    for kind, rows in logs.rows.items():
        for row in sorted(rows, key=lambda row: row["ts"]):
            index = int(row["ts"] + row.get("duration", 0) - T0.timestamp()) // ROTATION_SECONDS
            path = directory / f"{kind}-{index}/{kind}.log"
            lines_by_path.setdefault(path, []).append(json.dumps(row) + "\n")
    for path, lines in lines_by_path.items():
        path.parent.mkdir(parents=True)
        path.write_text("".join(lines))
    return [path.parent for path in lines_by_path]


def write_flood(directory):
    """Write identical records, as an exporter with a clock of whole seconds does."""
    start = int(T0.timestamp()) + MIDNIGHT - 45
    row = ",0,udp,10.0.0.4,5000,203.0.113.30,9999,1,1200,1200\n"
    header = "StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,TotPkts,TotBytes,SrcBytes\n"
    directory.mkdir()
    rows = (f"{start + second}{row}" * 700 for second in range(90))
    (directory / "flood.csv").write_text(header + "".join(rows))
    return directory


@pytest.mark.parametrize("seed", [0, 1])
def test_four_modes_agree(tmp_path, seed):
    def run_mode(*arguments):
        stoutflow(*arguments, "--json", tmp_path / "report.json")
        report = json.loads((tmp_path / "report.json").read_text())
        # Only a state gives a status, and it keeps the id under which a finding first appeared.
        return report["flows"], [
            {key: value for key, value in finding.items() if key not in ("id", "status", "trend")}
            for host in report["hosts"] + report["outside"]
            for finding in host["evidence"]
        ]

    root, rng = tmp_path / "logs", random.Random(seed)
    directories = [*write_rotated_logs(create_logs(seed), root), write_flood(root / "flood")]
    flow_count, findings = expected = run_mode("scan", root)
    assert flow_count > 0
    assert {f["signal"] for f in findings if f["score"] >= 0.5} >= {"c2", "dns_tunnel", "flood"}

    directories += [
        shutil.copytree(root / n, root / f"copy-{n}") for n in ("dns-2", "conn-1", "flood")
    ]
    assert run_mode("scan", root) == expected
    assert run_mode("scan", root, "--cluster", "local") == expected
    assert run_mode("watch", root, "--once", "--alerts", tmp_path / "alerts") == expected

    directories.remove(late := root / "conn-0")
    rng.shuffle(directories)
    for index in range(4):
        stoutflow("scan", *directories[index::4], "--state", tmp_path / "state")
    assert run_mode("scan", late, "--state", tmp_path / "state") == expected
