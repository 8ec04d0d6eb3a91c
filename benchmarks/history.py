"""A state that is fed day by day: what it finds, and what it costs.

    history.py OFFICE OUT [--watch]

OFFICE is the output of office.py, which is synthetic. The state is left in OUT/state. With
--watch, a `watch` at its defaults is given the same days, and compared.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from timing import STOUTFLOW, counts, goal, race, run

MEDIUM, HIGH = 0.5, 0.8


def get_directory_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def read_alerts(path: Path) -> set[tuple[str, str]]:
    events = map(json.loads, path.read_text().splitlines())
    return {(e["stoutflow"]["host"], e["stoutflow"]["id"]) for e in events if "alert" in e}


def check_planted(report: Path, planted: dict[str, dict]) -> None:
    hosts = json.loads(report.read_text())["hosts"]
    best, others = {kind: dict.fromkeys(p["hosts"], 0.0) for kind, p in planted.items()}, {}
    for host in hosts:
        for item in host["evidence"]:
            kinds = (kind for kind, p in planted.items() if p["domain"] in item["domains"])
            scores = best[kind] if (kind := next(kinds, None)) else others
            scores[host["ip"]] = max(scores.get(host["ip"], 0), item["score"])
    for kind, scores in best.items():
        print(f"{kind}: from {min(scores.values()):.2f} to {max(scores.values()):.2f}")
    suspects = [score for kind in ("slow", "new", "outbreak") for score in best[kind].values()]
    goal("planted infections below medium", sum(score < MEDIUM for score in suspects), 0)
    goal("the supplier's hosts at medium", sum(s >= MEDIUM for s in best["supplier"].values()), 0)
    goal("other hosts at high", sum(score >= HIGH for score in others.values()), 0)
    goal("other hosts at medium", sum(score >= MEDIUM for score in others.values()), 3)


def compare_with_plain_scan(office: Path, state: Path) -> None:
    def measure_cpu_seconds(*options: object) -> float:
        before = os.times()
        run([*STOUTFLOW, "scan", office, *options])
        after = os.times()
        return sum(after[2:4]) - sum(before[2:4])  # user and system time of child processes

    plain, stored = measure_cpu_seconds(), measure_cpu_seconds("--state", state)
    print(f"CPU seconds: {plain:.1f} for a plain scan, {stored:.1f} with --state")
    goal("--state / plain scan", stored / plain, 1.35)


def scan_daily(days: list[Path], output_directory: Path, planted: dict[str, dict]) -> None:
    options = [
        "--state",
        output_directory / "state",
        "--alerts",
        output_directory / "scan.eve",
        "--json",
        output_directory / "last.json",
    ]
    costs = [run([*STOUTFLOW, "scan", day, *options]) for day in days]
    print("seconds a day:", " ".join(f"{cost.seconds:.1f}" for cost in costs))
    print("megabytes:", " ".join(f"{cost.megabytes:.0f}" for cost in costs))
    for day in sorted({min(7, len(days)), len(days)}):
        goal(f"day {day} / day 2", costs[day - 1].seconds / costs[1].seconds, 1.5)
    check_planted(output_directory / "last.json", planted)
    goal(
        "state / gzipped logs",
        get_directory_size(output_directory / "state") / sum(map(get_directory_size, days)),
        1,
    )
    for kind in ("slow", "supplier"):
        show = [
            *STOUTFLOW,
            "show",
            "--state",
            output_directory / "state",
            "--peer",
            planted[kind]["domain"],
        ]
        goal(f"seconds to say who contacted {kind}", race({kind: show})[kind].seconds, 1)


def watch_daily(days: list[Path], output_directory: Path) -> None:
    """One process follows a directory that gains a day whenever it has read the last."""
    (followed := output_directory / "followed").mkdir()
    options = ["--state", output_directory / "watched", "--alerts", output_directory / "watch.eve"]
    command = [*STOUTFLOW, "watch", str(followed), *map(str, options)]
    peaks, rows = [], 0
    with subprocess.Popen(command) as watch:
        status = Path(f"/proc/{watch.pid}")
        for day in days:
            (arriving := output_directory / day.name).mkdir()
            for log in day.iterdir():
                (arriving / log.name).symlink_to(log.resolve())
            conn = subprocess.run(["zgrep", "-chv", "^#", *day.glob("conn*")], capture_output=True)
            rows += sum(map(int, conn.stdout.split()))
            arriving.rename(followed / day.name)
            while counts(output_directory / "watched").get("read", 0) < rows:
                assert watch.poll() is None, "the watch has ended"
                time.sleep(0.2)
            peak = (status / "status").read_text().partition("VmHWM:")[2].split()[0]
            peaks.append(int(peak) / 1000)
            (status / "clear_refs").write_text("5")  # starts the peak afresh
        watch.terminate()
    print("watch, megabytes a day:", " ".join(f"{peak:.0f}" for peak in peaks))
    third = max(len(days) // 3, 3)
    goal("watch memory, last days / first", max(peaks[-third:]) / max(peaks[:third]), 1.25)
    watch_alerts, scan_alerts = (
        read_alerts(output_directory / "watch.eve"),
        read_alerts(output_directory / "scan.eve"),
    )
    goal(
        f"alerts of one but not the other, of {len(scan_alerts)}",
        len(watch_alerts ^ scan_alerts),
        0,
    )


if __name__ == "__main__":
    office, output_directory = map(Path, sys.argv[1:3])
    output_directory.mkdir(parents=True)
    days = sorted(path for path in office.iterdir() if path.is_dir())
    compare_with_plain_scan(office, output_directory / "single-import")
    scan_daily(days, output_directory, json.loads((office / "planted.json").read_text()))
    if "--watch" in sys.argv:
        watch_daily(days, output_directory)
