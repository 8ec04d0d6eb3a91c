"""Measure the installed `stoutflow scan` on recorded intrusions and clean machines.

    field.py [DIR] [--only TEXT] [--keep OUT]

DIR holds cases.json and a folder for each case; by default, the real ones in data/field, with
the application captures as further controls. disguise.py writes more. Each case is scanned with
no options, from a copy without labels or alerts. The last line printed is the summary, as JSON.

A case has a `kind`. An intrusion names its `infected` hosts and what is `bad`: addresses, domains,
ADDRESS:PORT or :PORT. A finding is true when it is on an infected host and its first peer or first
domain is bad, so a host that is suspected for the wrong reason does not count. False alarms are
counted on clean cases, and beside the attack where `rest_is_clean`, except about `unsure` peers.
`move` gives a laboratory's attacker an outside address.
"""

import argparse
import gzip
import json
import lzma
import re
import socket
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from data import DATA

MEDIUM, HIGH = 0.5, 0.8
Json = dict[str, Any]


def unpacked(path: Path) -> bytes:
    unpack = {".xz": lzma.decompress, ".gz": gzip.decompress}.get(path.suffix, bytes)
    return unpack(path.read_bytes())


def without_answers(log: bytes) -> bytes:
    """Drop Suricata's alerts, and the two label columns that end a labelled Zeek log."""
    labelled = b"\tlabel\tdetailedlabel" in log[:4096]
    lines = []
    for line in log.splitlines():
        if labelled and (line[:1] != b"#" or line.startswith((b"#fields", b"#types"))):
            line = line.rsplit(b"\t", 2)[0]
        if b'"event_type":"alert"' not in line:
            lines.append(line.replace(b'"alerted":true', b'"alerted":false'))
    return b"\n".join(lines) + b"\n"


def prepare(source: Path, case: Json, out: Path) -> Path:
    for path in [source] if source.is_file() else filter(Path.is_file, source.rglob("*")):
        content = unpacked(path)
        name = re.sub(r"(\.labeled)?(\.gz|\.xz)?$", "", str(path.relative_to(source.parent)))
        is_capture = name.endswith(("cap", "pcapng"))
        for old, new in case.get("move", {}).items():
            if is_capture:
                content = content.replace(socket.inet_aton(old), socket.inet_aton(new))
            else:
                content = re.sub(rf"\b{re.escape(old)}\b".encode(), new.encode(), content)
        copy = out / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content if is_capture else without_answers(content))
    return out / source.name


def is_about(finding: Json, wanted: list[str]) -> bool:
    peer, port = (next(iter(finding.get(key) or []), "") for key in ("peers", "ports"))
    names = (finding.get("domains") or finding.get("names", {}).get(peer) or [])[:1]
    return any(
        item in (peer, f"{peer}:{port}", f":{port}")
        or any(f".{name}".endswith(f".{item}") for name in names)
        for item in wanted
    )


def scan(path: Path, scratch: Path) -> list[Json]:
    """Every finding on a local host, strongest first."""
    report = scratch / "scan.json"
    command = ["stoutflow", "scan", str(path), "--json", str(report)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(" ".join(done.stderr.split())[-200:])
    hosts = json.loads(report.read_text())["hosts"]
    findings = [item | {"host": host["ip"]} for host in hosts for item in host["evidence"]]
    return sorted(findings, key=lambda item: -item["score"])


def grade(name: str, case: Json, findings: list[Json]) -> Counter[str]:
    true = [
        f for f in findings if f["host"] in case.get("infected", []) and is_about(f, case["bad"])
    ]
    excused = case.get("unsure", []) + case.get("bad", [])
    false = [f for f in findings if f["score"] >= MEDIUM and not is_about(f, excused)]
    if "bad" in case and not case.get("rest_is_clean"):
        false = []
    tally, best = Counter[str](), true[0]["score"] if true else 0.0
    if "bad" in case:
        rivals = [f["score"] for f in findings if not is_about(f, excused)]
        kind = case["kind"]
        tally.update({"all": 1, f"all {kind}": 1, "found": best >= MEDIUM, "high": best >= HIGH})
        tally.update({f"found {kind}": best >= MEDIUM, "first": best > max(rivals, default=0)})
    group = "devices" if case["kind"] == "devices" else "computers"
    tally.update(f"{group} {'high' if f['score'] >= HIGH else 'medium'}" for f in false)
    if "bad" in case or false or case["kind"] != "application":
        print(f"{name:28} {case['kind']:9}", f"attack {best:.2f}" if "bad" in case else "")
    for finding in false:
        print(f"    false {finding['score']:.2f} {finding['summary'][:150]}")
    return tally


def count_host_days(report: Json) -> float:
    """Return the hosts with 100 flows or more a day, times the days that the input covers."""
    days = report["period"]["observed_seconds"] / 86400
    return days * sum(host["flows"] >= 100 * max(days, 1) for host in report["hosts"])


def summary(tally: Counter[str]) -> Json:
    kinds = [key.removeprefix("all ") for key in tally if key.startswith("all ")]
    return {
        "intrusions": tally["all"],
        **{key: tally[key] for key in ("found", "high", "first", "refused")},
        "by_kind": {kind: [tally[f"found {kind}"], tally[f"all {kind}"]] for kind in kinds},
        **{
            f"false_on_{group}": {level: tally[f"{group} {level}"] for level in ("high", "medium")}
            for group in ("computers", "devices")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?", default=DATA / "field")
    parser.add_argument("--only", default="", help="only cases whose name or kind holds this")
    parser.add_argument("--keep", type=Path, help="leave the prepared copies here")
    args = parser.parse_args()
    listed = json.loads((args.folder / "cases.json").read_text())
    cases = {args.folder / name: case for name, case in listed.items()}
    for capture in sorted((args.folder.parent / "captures/apps").glob("*")):
        cases[capture] = {"kind": "application"}
    tally, host_days = Counter[str](), 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for source, case in cases.items():
            if args.only in f"{source.name} {case['kind']}":
                try:
                    findings = scan(
                        prepare(source, case, args.keep or Path(scratch)), Path(scratch)
                    )
                except RuntimeError as error:
                    print(f"{source.name}: {error}")
                    findings = []
                    tally["refused"] += 1
                else:
                    if "bad" not in case or case.get("rest_is_clean"):
                        host_days += count_host_days(
                            json.loads(Path(scratch, "scan.json").read_text())
                        )
                tally.update(grade(source.name, case, findings))
    print(json.dumps(summary(tally) | {"clean_host_days": round(host_days, 1)}))


if __name__ == "__main__":
    main()
